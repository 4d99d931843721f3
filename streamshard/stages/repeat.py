"""`repeat` and `with_epoch`: traversing a pipeline several times, or only in part."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamshard.errors import ShardError
from streamshard.order.partitioning import Layout, Reader
from streamshard.order.progress import ALL
from streamshard.pipeline.chunks import Chunk, interleave_chunks
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import FINISHED_STATE, INITIAL_STATE, InputState, State
from streamshard.pipeline.stream import Node, Stream

_MAX_EMPTY_SHUFFLED_REPETITIONS = 32
_REPLICATED_REPETITION_BITS = 40


@dataclass(frozen=True)
class Looping:
    """The settings of `repeat` and `with_epoch`, which count at the end of the pipeline wherever they were called."""

    repetition_count: int | None = 1
    """None is infinite."""
    limit: int | None = None
    """The number of items after which an epoch ends."""


def _get_current_repetition(state: State, default: int) -> int:
    """Return the first repetition that a reader has not finished, or `default` if it has not begun."""
    if state.is_finished or state.counters.get("is_replicated"):
        return ALL
    return state.counters.get("repetition", default)


class RepeatStream(Stream["Repeat"]):
    """Has one input for each repetition, whose label is also the detail of its items' keys.

    Negative labels are repetitions in which the reader reads the whole dataset, because its partition was empty.
    """

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        first, self._last_begun = 0, -1
        for segment in context.history:
            starts = [_get_current_repetition(reader_state, first) for reader_state in segment.states]
            labels = [label for reader_state in segment.states for label in reader_state.inputs if label >= 0]
            first = min(starts + labels, default=first)
            self._last_begun = max([self._last_begun, *labels, *(start for start in starts if start < ALL)])
        first = min([first, *state.inputs])
        self._skip_count = 0
        if "repetition" not in self.counters:
            self.counters["repetition"] = 0 if first == ALL and self.stage.looping.repetition_count is None else first
            self._skip_count = 0 if context.history else self.stage.count_skipped_items(context)
        if state.inputs:
            self._last_begun = max(self._last_begun, self.counters["repetition"])
        self._item_count = self._empty_count = 0

    @property
    def _label(self) -> int:
        repetition = self.counters["repetition"]
        if not self.counters.get("is_replicated"):
            return repetition
        reader_index = self.context.layout.get_reader_index(self.context.reader)
        return -((reader_index + 1 << _REPLICATED_REPETITION_BITS) + repetition)

    def read(self, count: int) -> Chunk | None:
        repetition_count, limit = self.stage.looping.repetition_count, self.stage.get_limit(self.context)
        emitted_count = self.counters.get("emitted_count", 0)
        remaining_count = ALL if limit is None else limit - emitted_count
        while remaining_count > 0 and self.counters["repetition"] < (repetition_count or ALL):
            label = self._label
            max_count = self._skip_count or remaining_count
            chunk = self.get_input(label).read(min(max(count, self._skip_count), max_count, 1024), max_count)
            if chunk is None:
                self._finish_repetition(label)
                continue
            self._item_count += len(chunk)
            if self._skip_count:
                self._skip_count -= len(chunk)
                continue
            self.counters["emitted_count"] = emitted_count + len(chunk)
            return chunk.with_keys(chunk.keys.annotate(label))
        return None

    def _finish_repetition(self, label: int) -> None:
        self.inputs.pop(label).close()
        is_empty = not self._item_count and self.counters["repetition"] > self._last_begun
        skipped_repetitions, self._skip_count = divmod(self._skip_count, self._item_count or ALL)
        self.counters["repetition"] += 1 + skipped_repetitions
        self._empty_count, self._item_count = self._empty_count + 1 if is_empty else 0, 0
        max_empty_count = _MAX_EMPTY_SHUFFLED_REPETITIONS if self.stage.is_shuffled else 1
        if self.stage.looping.repetition_count is None and self._empty_count >= max_empty_count:
            self._handle_empty_partition()

    def _handle_empty_partition(self) -> None:
        context = self.context
        if self.stage.must_emit and context.layout.reader_count > 1 and not self.counters.get("is_replicated"):
            self.counters["is_replicated"], self._empty_count = True, 0
        elif self.stage.must_emit or context.stats.samples:
            raise ShardError(
                f"Worker {context.reader.worker} of rank {context.rank.rank} has no sample to repeat: "
                f"{context.stats.explain_empty_output()} Check the shards and the stages."
            )
        else:
            self.counters["repetition"] = ALL

    def create_input_context(self, label: int) -> Context:
        context = replace(super().create_input_context(label), repetition=abs(label))
        if label < 0:
            context = replace(context, layout=Layout(), reader=Reader(), is_replicated=True)
        if label + 1 == self.stage.looping.repetition_count and self.stage.looping.limit is None:
            return context
        return replace(context, reserved_batch_count=None, keeps_short_batch=False)

    def restore(self, keys: Keys) -> Chunk:
        chunk = super().restore(keys)
        for label in [label for label in self.inputs if label not in self._initial_state.inputs]:
            self.inputs.pop(label).close()
        return chunk

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        return interleave_chunks(parent_chunks.values(), keys.get_detail())


class Repeat(Stage):
    """Traverses its parent as `looping` says.

    Args:
        looping: The number of repetitions, and of items.
        is_shuffled: A repetition without items does not imply that the next has none.
        continues: Each epoch begins where the previous one ended, so the items of earlier epochs are skipped.
        must_emit: The consumer relies on an infinite stream from every reader.
    """

    name = "repeat"
    stream_type = RepeatStream

    def __init__(self, looping: Looping, *, is_shuffled: bool, continues: bool, must_emit: bool) -> None:
        self.looping, self.is_shuffled, self.continues, self.must_emit = looping, is_shuffled, continues, must_emit

    def get_limit(self, context: Context) -> int | None:
        return self.looping.limit if context.item_limit is None else context.item_limit

    def count_skipped_items(self, context: Context) -> int:
        return context.epoch * (self.looping.limit or 0) if self.continues else 0

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {label: part.remove_annotation() for label, part in keys.split_by_detail().items()}

    def is_reversible(self, keys: Keys) -> np.ndarray:
        return keys.get_detail() >= 0

    def rewind_counters(self, counters: dict[str, Any], keys: Keys) -> dict[str, Any]:
        return {**counters, "emitted_count": counters.get("emitted_count", 0) - len(keys)}

    def get_input_state(self, state: State, label: int) -> InputState:
        if label in state.inputs:
            return state.inputs[label]
        return InputState(FINISHED_STATE if 0 <= label < _get_current_repetition(state, 0) else INITIAL_STATE)

    def compute_state(self, node: Node, context: Context, count: int) -> State:
        parent, position = node.parents[0], count + self.count_skipped_items(context)
        repetition, position = divmod(position, parent.stage.count_items(parent, context) or position + 1)
        parent_state = parent.stage.compute_state(parent, context, position)
        return State({"repetition": repetition, "emitted_count": count}, {repetition: InputState(parent_state)})
