"""From a stream of batches and its last, uncollated samples to the steps of one rank."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamshard.errors import ShardError
from streamshard.order.tails import compute_next_batch_size
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, Rows, Uncollated, concatenate_chunks, interleave_chunks
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys, concatenate_keys
from streamshard.pipeline.rng import preserve_rng
from streamshard.pipeline.state import InputState, State
from streamshard.pipeline.stream import Input, Node, SeedScope, Stream
from streamshard.sources.source import Source
from streamshard.stages.sample_stage import SampleProcessor, SampleStage

_UNLIMITED_BATCH_SIZE = 1 << 30


class Step(NamedTuple):
    batch: Any
    keys: Keys
    key_index: int
    """The batch's key is `keys[key_index]`."""
    is_grouped: bool
    """The members of that key are the batch's samples."""
    padding_count: int = 0
    """How many samples at the end of the batch are repeats."""

    @property
    def sample_ids(self) -> np.ndarray:
        if self.is_grouped and self.keys.members is not None:
            return self.keys.members[self.key_index].ids
        return self.keys.ids[self.key_index : self.key_index + 1]


class TailCollator:
    """Collates a group of `Uncollated` samples, and applies the stages that follow the batching."""

    def __init__(
        self, stages: Sequence[tuple[SampleStage, SeedScope]], context: Context, batch_size: int | None
    ) -> None:
        self._processor = SampleProcessor(stages, context)
        self._uses_global_rng = any(stage.uses_global_rng for stage, _ in stages)
        self.batch_size = batch_size

    def collate(self, samples: Chunk, padding_count: int = 0) -> Step | None:
        """Return the step, or None if a stage has dropped the batch."""
        keys = Keys.create_groups([samples.keys], 1)
        group = Rows([item.sample for item in samples.to_rows()], samples.keys)
        with preserve_rng(self._uses_global_rng):
            batches = self._processor.process_all(Rows([group], keys))
        return Step(batches[0], keys, 0, True, padding_count) if batches else None

    def collate_required(self, samples: Chunk, padding_count: int = 0) -> Step:
        if (step := self.collate(samples, padding_count)) is None:
            raise ShardError(
                "A stage after `batched` dropped one of the epoch's last batches, which the ranks needed to stay in "
                "step. Drop samples before they are batched."
            )
        return step


class BatchQueue:
    """The collated batches of an input, and after them its `tail`: samples that can still be split into batches."""

    def __init__(self, batches: Input, collator: TailCollator, *, is_grouped: bool) -> None:
        self._input, self.collator, self._is_grouped = batches, collator, is_grouped
        self.steps: deque[Step] = deque()
        self.tail: Chunk = EMPTY_CHUNK
        """Complete once `fill` has returned false."""
        self.padding_source: Chunk = EMPTY_CHUNK
        """The whole tail, from which a last step without samples of its own is padded."""
        self._key_parts: deque[Keys] = deque()

    @property
    def is_exhausted(self) -> bool:
        return self._input.is_exhausted and not len(self._input)

    @property
    def max_batch_size(self) -> int:
        sizes = [item.max_batch_size for item in self.tail.to_rows()]
        return min(sizes, default=self.collator.batch_size or _UNLIMITED_BATCH_SIZE)

    def fill(self, count: int) -> bool:
        """Read until `count` steps are queued, and return whether they are."""
        while len(self.steps) < count:
            if (chunk := self._input.read(1)) is None:
                is_remainder = [item.is_remainder for item in self.tail.to_rows()]
                self.tail = self.tail.take(np.argsort(is_remainder, kind="stable"))
                return False
            rows = chunk.to_rows()
            if Uncollated in set(map(type, rows)):
                chunk, is_tail = Rows(rows, chunk.keys), np.array([type(row) is Uncollated for row in rows])
                self.tail = concatenate_chunks([self.tail, chunk.take(np.flatnonzero(is_tail))])
                chunk = chunk.take(np.flatnonzero(~is_tail))
                rows = chunk.to_rows()
            if rows:
                self._key_parts.append(chunk.keys)
                self.steps.extend([Step(row, chunk.keys, index, self._is_grouped) for index, row in enumerate(rows)])
        return True

    def pop_step(self) -> Step:
        step = self.steps.popleft()
        if not self.steps or self.steps[0].key_index == 0:
            self._key_parts.popleft()
        return step

    def pop_samples(self, count: int) -> Chunk:
        samples, self.tail = self.tail.slice(0, count), self.tail.slice(count, len(self.tail))
        return samples

    def get_retained_keys(self) -> list[Keys]:
        key_parts = list(self._key_parts)
        if key_parts:
            key_parts[0] = key_parts[0].slice(self.steps[0].key_index)
        return [self.tail.keys, *key_parts]

    def get_state(self) -> InputState:
        return self._input.get_state(self.get_retained_keys())


def pad_samples(samples: Chunk, size: int) -> Chunk:
    return samples.take(np.arange(size) % len(samples))


def iterate_local_steps(
    queue: BatchQueue, tail: str, step_count: int | None, *, is_only_padding: bool = False
) -> Iterator[Step]:
    """Yield the steps of a rank that need not communicate. `step_count` is their number, where that is known."""
    while queue.steps or queue.fill(1):
        if step_count == 0:
            return
        step_count = step_count and step_count - 1
        yield queue.pop_step()
    if tail == "pad" and not len(queue.padding_source):
        queue.padding_source = queue.tail
    if is_only_padding:
        queue.pop_samples(len(queue.tail))
    if step_count is not None:
        _check_tail_length(len(queue.tail), step_count, queue.max_batch_size, tail)
    while remaining_count := _count_tail_steps(queue, tail) if step_count is None else step_count:
        size, sample_count = queue.max_batch_size, len(queue.tail)
        count = (
            compute_next_batch_size(sample_count, remaining_count, size) if tail == "exact" else min(sample_count, size)
        )
        samples = queue.tail.slice(0, count)
        step: Step | None
        if tail == "pad" and count < size:
            step = queue.collator.collate_required(
                pad_samples(samples if count else queue.padding_source, size), size - count
            )
        else:
            step = queue.collator.collate(samples) if step_count is None else queue.collator.collate_required(samples)
        queue.pop_samples(count)
        step_count = step_count and step_count - 1
        if step is not None:
            yield step


def _count_tail_steps(queue: BatchQueue, tail: str) -> int:
    sample_count, size = len(queue.tail), queue.max_batch_size
    return sample_count // size if tail == "drop" else -(-sample_count // size)


def _check_tail_length(sample_count: int, step_count: int, size: int, tail: str) -> None:
    min_count = {"pad": 0, "drop": step_count * size, "exact": step_count}[tail]
    if step_count and not min_count <= sample_count <= (sample_count if tail == "drop" else step_count * size):
        raise ShardError(
            f"{sample_count:,} samples are left for the last {step_count:,} steps, so the loader's counts were wrong. "
            "A stage may not change the number of samples, unless it says so: map(f, drops=True)."
        )


class CollateTailStream(Stream["CollateTail"]):
    """The detail of a key is 1 for a batch that this stage has collated, whose members are its samples."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._queue = BatchQueue(self.get_input(), self.stage.collator, is_grouped=False)
        self._steps = iterate_local_steps(self._queue, self.stage.tail, None)

    def create_input_context(self, label: int) -> Context:
        return self.stage.parent_context

    def get_retained_keys(self) -> Sequence[Keys]:
        return self._queue.get_retained_keys()

    def read(self, count: int) -> Chunk | None:
        if (step := next(self._steps, None)) is None:
            return None
        keys = step.keys.slice(step.key_index, step.key_index + 1)
        return Rows([step.batch], keys if step.is_grouped else keys.annotate(0))

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        is_collated_here, items = keys.get_detail(), parent_chunks[0]
        start = passed_count = int((is_collated_here == 0).sum())
        batches = []
        for members in keys.take(np.flatnonzero(is_collated_here)).get_members():
            batches.append(self.stage.collator.collate_required(items.slice(start, start + len(members))).batch)
            start += len(members)
        collated = Rows(batches, keys.slice(0, len(batches)))
        return interleave_chunks([items.slice(0, passed_count), collated], is_collated_here)


class CollateTail(Source):
    """Collates the last samples of its parent, for loader stages that need whole batches. It is their source."""

    name = "collate"
    stream_type = CollateTailStream

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def attach(self, parent: Node, parent_context: Context, collator: TailCollator, tail: str) -> CollateTail:
        self.parent, self.parent_context, self.collator, self.tail = parent, parent_context, collator, tail
        return self

    def create_node(self, scope: SeedScope) -> Node:
        return Node(self, (self.parent,), scope)

    def trace(self, keys: Keys) -> dict[int, Keys]:
        passed = keys.take(np.flatnonzero(keys.get_detail() == 0)).remove_annotation()
        return {0: concatenate_keys([passed, *keys.take(np.flatnonzero(keys.get_detail())).get_members()])}
