"""What all sources have in common, and the state of those that partition their samples among the readers."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.distributed.ranks import Rank
from streamshard.domain.split import DomainSplit
from streamshard.errors import StateError
from streamshard.order.ids import NO_IDS, get_ordinals, get_partitions, get_workers, make_relative
from streamshard.order.partitioning import Blocks, Layout, Partitioning, Reader
from streamshard.order.progress import ALL, Progress
from streamshard.order.remainder import SourceSegment
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys, split_origin
from streamshard.pipeline.lazy_columns import READ_STAGE_NAME
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Node, Stream, check_restored_count
from streamshard.tar.sidecars import DeclaredCounts


class Source(Stage):
    """The first stage of a dataset. Each plan has its own instance."""

    name = READ_STAGE_NAME
    seed: int = 0
    has_default_seed = False
    """The user has given no seed, so that of a loaded state replaces it."""
    explicit_rank: Rank | None = None
    explicit_epoch: int | None = None
    """From `set_epoch` on a dataset that is nested in another."""
    domain: DomainSplit | None = None
    splits = False
    """It partitions its samples among the ranks."""
    is_shuffled = True
    """Each epoch may have another order."""
    is_infinite = False
    reads_shards = False
    total: int | None = None
    """The number of samples in a repetition, where that is known and none can be skipped."""
    buffer_seeds: Sequence[int | None] = ()
    """The `seed` of each shuffle stage that follows, even if the source's order has replaced it."""
    ranks_per_node = 0
    """0 unless the order depends on it."""

    def create_node(self, scope: Any) -> Node:
        return Node(self, (), scope)

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {}

    def compute_fingerprint(self) -> str:
        """Return a hash that distinguishes this data, in this order, from any other."""
        raise NotImplementedError

    def describe_data(self) -> dict[str, Any]:
        """Return the settings behind the fingerprint, so that an error can name the one that differs."""
        return {"source": self.name}

    def probe_content(self) -> str | None:
        """Return a hash of some stored bytes, where the fingerprint covers only names."""
        return None

    def count_remaining(self, context: Context) -> int:
        """Return `total`, less what the context's history has read."""
        raise NotImplementedError

    def choose_blocks(self, context: Context) -> Blocks | None:
        return None

    def count_partitions(self, layout: Layout) -> int:
        """Return the number of partitions of each reader in one repetition."""
        return 1

    def find_declared_counts(self) -> DeclaredCounts | None:
        """Return the shards' counts from sidecar files, if no sample can be skipped."""
        return None

    def prepare_for_threads(self, context: Context, *, is_looped: bool) -> None:
        """Do in the main thread what worker threads cannot."""


@dataclass(frozen=True)
class Assignment:
    """One reader on the current or an earlier layout, and what had been read before that layout."""

    origin: int
    layout: Layout
    blocks: Blocks | None
    reader: Reader
    history: tuple[SourceSegment, ...]

    @property
    def first_layout(self) -> Layout:
        return self.history[0].layout if self.history else self.layout


def encode_progress(progress: Progress) -> dict[str, Any]:
    counters: dict[str, Any] = {"finished_count": progress.finished_count, "cursors": list(progress.cursors.items())}
    return {**counters, "pending_ids": progress.pending_ids} if len(progress.pending_ids) else counters


def decode_progress(counters: Mapping[str, Any]) -> Progress:
    finished_count = ALL if "is_finished" in counters else counters.get("finished_count", 0)
    return Progress(finished_count, dict(counters.get("cursors", ())), counters.get("pending_ids", NO_IDS))


class PartitionedSource(Source):
    """A source whose state is a `Progress`, and whose keys are ids from `order.ids`."""

    def get_first_partition(self, layout: Layout, repetition: int) -> int:
        """Return the partition number in the ids of a repetition's first partition."""
        return repetition * self.count_partitions(layout)

    def rewind_counters(self, counters: dict[str, Any], keys: Keys) -> dict[str, Any]:
        return counters if self.is_infinite else {**counters, "returned_ids": np.sort(keys.ids)}

    def count_items(self, node: Node, context: Context) -> int:
        return Partitioning(self.total or 0, context.layout).count_samples(context.reader)

    def compute_state(self, node: Node, context: Context, count: int) -> State:
        return State(encode_progress(Progress(cursors={0: count})), {})

    def get_history(self, context: Context) -> tuple[SourceSegment, ...]:
        segments = []
        for segment in () if context.is_replicated else context.history:
            layout, blocks = segment.sources[context.path]
            first_partition = self.get_first_partition(layout, context.repetition)
            states = () if self.is_infinite else segment.states
            progress = tuple(_get_rewound_progress(state, first_partition) for state in states)
            segments.append(SourceSegment(layout, blocks, progress, segment.consumed_counts))
        return tuple(segments)

    def get_assignment(self, context: Context) -> Assignment:
        history = self.get_history(context)
        blocks = history[0].blocks if history else self.choose_blocks(context)
        return Assignment(context.origin, context.layout, blocks, context.reader, history)


def _get_rewound_progress(state: State, first_partition: int) -> Progress:
    progress = decode_progress(state.counters)
    returned_ids = state.counters.get("returned_ids")
    return progress if returned_ids is None else progress.add_pending(make_relative(returned_ids, first_partition))


class PartitionedStream[S: PartitionedSource](Stream[S]):
    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self.assignment = self.stage.get_assignment(context)
        self._progress = decode_progress(state.counters)
        self._chunks: Generator[tuple[range, Chunk]] | None = None
        self.last_emitted: tuple[range, np.ndarray] | None = None

    def read_chunks(self, progress: Progress) -> Generator[tuple[range, Chunk]]:
        """Yield the samples that `progress` has not read, each chunk with the partitions that are interleaved in it."""
        raise NotImplementedError

    def fetch(self, requests: Sequence[tuple[Assignment, Keys]]) -> Chunk:
        """Return the samples with these keys, in the order of the requests."""
        raise NotImplementedError

    def read(self, count: int) -> Chunk | None:
        if self._chunks is None:
            self._chunks = self.read_chunks(self._progress)
        for group, chunk in self._chunks:
            self.last_emitted = group, chunk.keys.ids[-1:]
            return chunk
        self._progress, self.last_emitted = Progress(ALL), None
        return None

    def get_counters(self) -> dict[str, Any]:
        if self.last_emitted is None:
            return encode_progress(self._progress)
        group, last_id = self.last_emitted
        first_partition = self.stage.get_first_partition(self.assignment.layout, self.context.repetition)
        partition = group.start + int(get_partitions(make_relative(last_id, first_partition + group.start))[0])
        return encode_progress(self._progress.advance(group, partition, int(get_ordinals(last_id)[0])))

    def restore(self, keys: Keys) -> Chunk:
        if not len(keys):
            return EMPTY_CHUNK
        readers = np.stack((keys.origins, get_workers(keys.ids)), axis=1)
        distinct_readers, labels = np.unique(readers, return_inverse=True, axis=0)
        order = np.lexsort((keys.ids, labels.reshape(-1)))
        requests = [
            (self._find_assignment(origin, worker), keys.take(order[labels.reshape(-1)[order] == label]))
            for label, (origin, worker) in enumerate(distinct_readers.tolist())
        ]
        chunk = self.fetch(requests)
        check_restored_count(self.stage.name, len(chunk), len(keys))
        return chunk.take(np.argsort(order)).with_keys(keys)

    def _find_assignment(self, origin: int, worker: int) -> Assignment:
        current, (segment, rank) = self.assignment, split_origin(origin)
        if self.context.is_replicated:
            return Assignment(origin, current.layout, current.blocks, current.reader, ())
        if not 0 <= segment <= len(current.history):
            raise StateError(f"The state is damaged: it refers to layout {segment} of {len(current.history) + 1}.")
        layout = current.history[segment].layout if segment < len(current.history) else current.layout
        reader = Reader(rank if layout.rank_count > 1 else 0, worker)
        return Assignment(origin, layout, current.blocks, reader, current.history[:segment])

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()


def iterate_ordinal_ranges(progress: Progress, count: int, step: int, alignment: int = 1) -> Iterator[np.ndarray]:
    """Yield the unread ordinals of a reader with one partition of `count` samples, up to `step` at a time."""
    pending_ordinals, start = progress.get_remaining(0)
    for index in range(0, len(pending_ordinals), step):
        yield pending_ordinals[index : index + step]
    while start < (count if start < ALL else 0):
        stop = min(start // alignment * alignment + step, count)
        yield np.arange(start, stop)
        start = stop
