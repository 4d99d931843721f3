"""Changing the layout of an epoch that has begun. It works on states alone, for any tree of stages."""

from collections.abc import Sequence

import numpy as np

from streamshard.pipeline.keys import NO_KEYS, Keys, concatenate_keys
from streamshard.pipeline.state import InputState, State
from streamshard.pipeline.stream import Node


def rewind_input(parent: Node, state: InputState, keys: Keys = NO_KEYS) -> InputState:
    """Return the state with its pending items and `keys` returned to the parent, as far as that is reversible.

    Samples thus become unread in their source, and batches are dissolved. What stays pending is a part of another item,
    such as the second half of a document.
    """
    pending = concatenate_keys((keys, state.pending))
    is_reversible = parent.stage.is_reversible(pending) if len(pending) else np.empty(0, bool)
    parent_state = _rewind(parent, state.parent, pending.take(np.flatnonzero(is_reversible)))
    return InputState(parent_state, (pending.take(np.flatnonzero(~is_reversible)),))


def _rewind(node: Node, state: State, keys: Keys) -> State:
    stage = node.stage
    parent_keys = stage.trace(keys) if len(keys) else {}
    inputs = {
        label: rewind_input(
            node.get_parent(label), stage.get_input_state(state, label), parent_keys.get(label, NO_KEYS)
        )
        for label in sorted(state.inputs.keys() | parent_keys.keys())
    }
    return State(stage.rewind_counters(dict(state.counters), keys) if len(keys) else state.counters, inputs)


def divide_pending(states: Sequence[InputState], index: int, count: int) -> InputState:
    """Return the initial state of new reader `index` of `count`: no counters, and its share of the pending keys."""
    inputs = {}
    for label in sorted({label for state in states for label in state.parent.inputs}):
        parents = [state.parent.inputs[label] for state in states if label in state.parent.inputs]
        parent_share = divide_pending(parents, index, count)
        if parent_share.pending_parts or parent_share.parent.inputs:
            inputs[label] = parent_share
    return InputState(State({}, inputs), get_pending_share(states, index, count))


def get_pending_share(states: Sequence[InputState], index: int, count: int) -> tuple[Keys, ...]:
    pending = concatenate_keys(state.pending for state in states)
    share = pending.slice(index * len(pending) // count, (index + 1) * len(pending) // count)
    return (share,) if len(share) else ()


def has_pending(state: InputState) -> bool:
    return bool(len(state.pending)) or any(map(has_pending, state.parent.inputs.values()))


def remove_pending(state: State) -> State:
    """Return only the counters, which are what sources need to know of an earlier layout."""
    return State(
        state.counters, {label: InputState(remove_pending(item.parent)) for label, item in state.inputs.items()}
    )
