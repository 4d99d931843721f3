"""The settings of a stage, and what can be computed from them without running it."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from streamshard.pipeline.chunks import Chunk, Rows, copy_container
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.nesting import derive_shared_seed, derive_unique_seed
from streamshard.pipeline.state import InputState, State, wrap_state
from streamshard.pipeline.stream import Node, SeedScope, Stream, open_input


class Stage:
    """The settings of a built-in stage. It also works as a plain function from iterator to iterator.

    The defaults describe a stage that emits some of its parent's items, with their keys.
    """

    name = "stage"
    stream_type: ClassVar[type[Stream[Any]]]
    seed: int | None = None
    """A stage with a seed gets the same random numbers on all readers, in case user code splits after it."""

    changes_count = False
    """It may emit more or fewer items than it reads."""
    regroups = False
    """Its items are not single items of its parent, or depend on their positions in the stream."""
    creates_items = False
    """Its items are new objects, such as collated batches."""
    calls_user_code = False
    uses_global_rng = False
    is_resumable = True
    """It has a state. Otherwise the pipeline resumes by replay."""
    can_change_layout = True

    def expand(self) -> list[Stage]:
        """Return the stages that run in place of this one."""
        return [self]

    def describe_structure(self) -> str:
        """Return what must be equal in two stages for one to load the state of the other."""
        return type(self).__name__

    def open(self, node: Node, context: Context, state: State) -> Stream[Any]:
        return self.stream_type(node, context, state)

    def trace(self, keys: Keys) -> dict[int, Keys]:
        """Return, for each input label, the keys of the items from which the items with `keys` were made."""
        return {0: keys}

    def is_reversible(self, keys: Keys) -> np.ndarray:
        """Return which of these emitted items a layout change may replace with the items that they were made from."""
        return np.ones(len(keys), bool)

    def rewind_counters(self, counters: dict[str, Any], keys: Keys) -> dict[str, Any]:
        """Return the counters as they would be if the items with `keys` had not been emitted."""
        return counters

    def get_input_state(self, state: State, label: int) -> InputState:
        return state.get_input(label)

    def count_items(self, node: Node, context: Context) -> int:
        """Return how many items the reader emits. Like `compute_state`, it is called only where that is computable."""
        parent = node.parents[0]
        return parent.stage.count_items(parent, context)

    def compute_state(self, node: Node, context: Context, count: int) -> State:
        """Return the state after `count` emitted items. It is called only if no stage changes the count or buffers."""
        parent = node.parents[0]
        return wrap_state(parent.stage.compute_state(parent, context, count))

    def __call__(self, samples: Iterable[Any]) -> Iterator[Any]:
        node = Node(_Items(samples))
        for stage in self.expand():
            node = Node(stage, (node,), SeedScope(0))
        context = Context(seed=derive_unique_seed() if self.seed is None else derive_shared_seed(self))
        return _iterate_node(node, context)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _iterate_node(node: Node, context: Context) -> Iterator[Any]:
    with closing(open_input(node, context)) as items:
        yield from items.iterate_rows()


class _ItemsStream(Stream["_Items"]):
    def read(self, count: int) -> Chunk | None:
        items = [copy_container(item) for item in islice(self.stage.items, count)]
        start = self.counters.get("emitted_count", 0)
        self.counters["emitted_count"] = start + len(items)
        return Rows(items, Keys.create(np.arange(start, start + len(items)), 0)) if items else None


class _Items(Stage):
    """The input of a stage that is called as a function."""

    stream_type = _ItemsStream
    calls_user_code = True

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = iter(items)


def describe_function(stage_name: str, function: object) -> str:
    return f"{stage_name}({getattr(function, '__name__', type(function).__name__)})"
