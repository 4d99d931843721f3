"""The state of a stage: a few counters, and the keys of the items that it has read and not yet emitted."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from streamshard.order.partitioning import Blocks, Layout
from streamshard.pipeline.keys import NO_KEYS, Keys, concatenate_keys


class State(NamedTuple):
    """Immutable, so that consecutive states share the parts that have not changed."""

    counters: Mapping[str, Any]
    inputs: Mapping[int, InputState]
    """By label: 0 for a single parent, a dataset's index in a mix, a repetition, or a worker."""

    def get_input(self, label: int = 0) -> InputState:
        return self.inputs.get(label) or InputState(FINISHED_STATE if self.is_finished else INITIAL_STATE)

    @property
    def is_finished(self) -> bool:
        """Whether the stage and its ancestors have read everything, apart from what `inputs` lists."""
        return "is_finished" in self.counters


class InputState(NamedTuple):
    parent: State
    pending_parts: tuple[Keys, ...] = ()
    is_exhausted: bool = False

    @property
    def pending(self) -> Keys:
        """The keys of the items that the parent has emitted and the stage has not."""
        return concatenate_keys(self.pending_parts) if self.pending_parts else NO_KEYS


INITIAL_STATE = State({}, {})
FINISHED_STATE = State({"is_finished": True}, {})


def wrap_state(parent: State, **counters: Any) -> State:
    """Return the state of a stage with a single parent and no pending items."""
    return State(counters, {0: InputState(parent)})


class SourceLayout(NamedTuple):
    """How one source partitioned its samples."""

    layout: Layout
    blocks: Blocks | None = None


class LayoutSegment(NamedTuple):
    """The part of an epoch that was read on an earlier layout."""

    sources: Mapping[str, SourceLayout]
    """By the path of the source's dataset."""
    states: tuple[State, ...] = ()
    """The counters of each reader, for the stage that is given this segment. Empty if `consumed_counts` suffices."""
    consumed_counts: tuple[int, int] = (0, 0)
    """See `SourceSegment`."""
