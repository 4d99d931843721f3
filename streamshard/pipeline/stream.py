"""A running stage, and its connection to its parent. This is the only code that saves and restores pending items."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, repeat
from operator import length_hint
from typing import Any

from streamshard.distributed.ranks import Rank
from streamshard.errors import StateError
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, Rows, concatenate_chunks, copy_mutable_parts
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS, Keys, concatenate_keys, split_origin
from streamshard.pipeline.nesting import ParentContext
from streamshard.pipeline.rng import preserve_rng, preserve_rng_around_each
from streamshard.pipeline.state import INITIAL_STATE, InputState, State


@dataclass(frozen=True)
class SeedScope:
    """What a stage's seeds depend on, beside the context."""

    index: int = -1
    """The stage's index in its pipeline, or -1 for the source."""
    is_shared_by_ranks: bool = False
    is_shared_by_workers: bool = False
    """A splitter comes later, so all readers that it splits among must get the same random numbers."""

    def derive_seed(self, context: Context, purpose: str, stage_seed: int | None = None) -> int:
        """Return a seed that differs between epochs, repetitions and readers."""
        worker = 0 if self.is_shared_by_workers else context.reader.worker
        epoch = context.order_epoch if purpose in (purposes.SHUFFLE, purposes.MIX) else context.epoch
        seeds = (context.seed,) if stage_seed is None else (context.seed, stage_seed)
        rank = 0 if self.is_shared_by_ranks else context.rank.rank
        return derive_seed(*seeds, purpose, epoch, len(context.history), context.repetition, rank, worker, self.index)

    def derive_item_seed(self, context: Context, purpose: str, origin: int) -> int:
        """Return the seed to combine with the ids of items from `origin`. Any reader gets the same result."""
        segment, rank = split_origin(origin)
        rank = 0 if self.is_shared_by_ranks else rank
        return derive_seed(context.seed, purpose, context.epoch, segment, 0, rank, 0, self.index)

    def create_parent_context(self, context: Context) -> ParentContext:
        """Return the context of pipelines that user code iterates here. Before a splitter they do not split."""
        worker, worker_count = context.reader.worker, context.layout.worker_count
        if self.is_shared_by_workers:
            worker, worker_count = 0, 1
        rank = Rank() if self.is_shared_by_ranks else context.rank
        iteration = (context.iteration_seed, context.repetition)
        return ParentContext(context.epoch, rank, worker, worker_count, iteration, context.stats, context.options)


@dataclass(frozen=True, eq=False)
class Node:
    """A stage and its parents in a compiled pipeline. A source has no parents, and a mix has several."""

    stage: Any
    parents: tuple[Node, ...] = ()
    scope: SeedScope = SeedScope()
    feeds_user_code: bool = False
    """The consumer is user-defined code, which gets the very objects that this stage returns."""

    def get_parent(self, label: int) -> Node:
        return self.parents[label if len(self.parents) > 1 else 0]

    def iterate_nodes(self) -> Iterator[Node]:
        """Yield the ancestors, and then this node."""
        for parent in self.parents:
            yield from parent.iterate_nodes()
        yield self

    @cached_property
    def has_user_code(self) -> bool:
        """Whether reading runs user-defined code, which must then not run ahead of the consumer."""
        return any(node.stage.calls_user_code for node in self.iterate_nodes())

    @cached_property
    def may_reuse_items(self) -> bool:
        """Whether an item may be an object that user code refills for a later item."""
        if self.stage.calls_user_code or self.stage.creates_items:
            return bool(self.stage.calls_user_code)
        return any(parent.may_reuse_items for parent in self.parents)

    @cached_property
    def uses_global_rng(self) -> bool:
        return any(node.stage.uses_global_rng for node in self.iterate_nodes())

    def create_input_context(self, context: Context, label: int) -> Context:
        """Return the context of a parent, whose history has that parent's states."""
        if not context.history:
            return context
        history = tuple(
            segment._replace(states=tuple(self.stage.get_input_state(state, label).parent for state in segment.states))
            for segment in context.history
        )
        return replace(context, history=history)

    def open(self, context: Context, state: State = INITIAL_STATE) -> Stream[Any]:
        return self.stage.open(self, context, state)


class Stream[S]:
    """One run of a stage. A subclass implements `read`, and `rebuild` if it changes or regroups its parent's items.

    Its state is `counters` and the states of its inputs.
    """

    def __init__(self, node: Node, context: Context, state: State) -> None:
        self.node, self.context = node, context
        self.stage: S = node.stage
        self.counters: dict[str, Any] = dict(state.counters)
        self.inputs: dict[int, Input] = {}
        self.deferred_error: Exception | None = None
        """An error to raise at the next read, once the items before it have been emitted."""
        self._initial_state = state
        context.stats.seconds.setdefault(node.stage.name, 0.0)

    def read(self, count: int) -> Chunk | None:
        """Return the next items, at least one, or None at the end.

        The consumer needs `count` items. User-defined code must not run for more, but other stages may return more.
        """
        raise NotImplementedError

    def iterate_rows(self) -> Iterator[Any] | None:
        """Return a faster way than `read(1)` to get the items one by one without their keys, if there is one."""
        return None

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        """Return the items with these keys, from the parents' items with the keys that `stage.trace(keys)` gave."""
        return parent_chunks[0]

    def get_retained_keys(self) -> Sequence[Keys]:
        """Return the keys of the items that the stage has removed from its input and not yet emitted, in order."""
        return ()

    def get_counters(self) -> dict[str, Any]:
        return dict(self.counters)

    def get_state(self) -> State:
        retained_keys = self.get_retained_keys()
        inputs = {label: stage_input.get_state(retained_keys) for label, stage_input in self.inputs.items()}
        return State(self.get_counters(), inputs)

    def restore(self, keys: Keys) -> Chunk:
        """Recompute the pending items of this stage and its ancestors, and return the items with these `keys`.

        Each stage adds its pending keys to the request, so the source is asked only once.
        """
        parent_keys = self.node.stage.trace(keys) if len(keys) else {}
        labels = sorted(parent_keys.keys() | self._initial_state.inputs.keys())
        parent_chunks = {label: self.get_input(label).restore(parent_keys.get(label, NO_KEYS)) for label in labels}
        if not len(keys):
            return EMPTY_CHUNK
        chunk = self.rebuild(keys, {label: parent_chunks[label] for label in parent_keys})
        check_restored_count(self.node.stage.name, len(chunk), len(keys))
        return chunk.with_keys(keys)

    def get_input(self, label: int = 0) -> Input:
        if label not in self.inputs:
            input_state = self.node.stage.get_input_state(self._initial_state, label)
            self.inputs[label] = Input(self.open_parent(label, input_state.parent), input_state)
        return self.inputs[label]

    def open_parent(self, label: int, state: State) -> Stream[Any]:
        return self.node.get_parent(label).open(self.create_input_context(label), state)

    def create_input_context(self, label: int) -> Context:
        return self.node.create_input_context(self.context, label)

    def derive_seed(self, purpose: str, stage_seed: int | None = None) -> int:
        return self.node.scope.derive_seed(self.context, purpose, stage_seed)

    def close(self) -> None:
        for stage_input in self.inputs.values():
            stage_input.close()


def check_restored_count(stage_name: str, count: int, expected_count: int) -> None:
    if count != expected_count:
        raise StateError(
            f"The stage {stage_name} returned {count:,} items on resume, and {expected_count:,} when the state was "
            "saved. Functions must return the same result for the same sample: use only the global generators of "
            "random, numpy and torch, or random_map, and check that the shards are intact."
        )


class Input:
    """A queue of the items that a parent has emitted and its consumer has not yet removed."""

    def __init__(self, parent: Stream[Any], state: InputState, *, preserves_rng: bool = False) -> None:
        """With `preserves_rng`, the global generators are restored after each read."""
        self.parent, self._preserves_rng = parent, preserves_rng
        self.is_exhausted = state.is_exhausted
        self.copies_items = False
        """Set where the loader reads ahead of its consumer, and user code may refill an item in the meantime."""
        self._initial_state = state
        self._parent_state: State | None = state.parent
        """Valid until the parent is read."""
        self._chunks: deque[Chunk] = deque()
        self._offset = 0
        """How many items of the first chunk have been removed."""
        self._count = 0
        self._unyielded = repeat(True, 0)
        """Has one element for each item of `_yielding_keys` that `iterate_rows` has not yielded."""
        self._yielding_keys = NO_KEYS

    def __len__(self) -> int:
        return self._count

    @property
    def first_chunk(self) -> Chunk:
        """The chunk that contains the next queued item."""
        return self._chunks[0]

    def restore(self, keys: Keys = NO_KEYS) -> Chunk:
        """Queue the pending items of the initial state, and return the parent's items with these `keys`."""
        with preserve_rng(self._preserves_rng):
            chunk = self.parent.restore(self.get_keys_to_restore(keys))
        if len(chunk) > len(keys):
            self.push(chunk.slice(len(keys), len(chunk)))
        return chunk.slice(0, len(keys)) if len(keys) else EMPTY_CHUNK

    def get_keys_to_restore(self, keys: Keys) -> Keys:
        return concatenate_keys((keys, *self._initial_state.pending_parts))

    def get_state(self, retained_keys: Sequence[Keys] = ()) -> InputState:
        """Return the state. `retained_keys` are those of removed items that the consumer has not emitted."""
        if self._parent_state is None:
            self._parent_state = self.parent.get_state()
        pending_parts = [chunk.keys for chunk in self._chunks]
        if self._offset:
            pending_parts[0] = pending_parts[0].slice(self._offset)
        if unyielded_count := length_hint(self._unyielded):
            pending_parts.insert(0, self._yielding_keys.slice(len(self._yielding_keys) - unyielded_count))
        return InputState(self._parent_state, (*retained_keys, *pending_parts), self.is_exhausted)

    def fill(self, count: int) -> bool:
        """Read from the parent until `count` items are queued, and return whether they are."""
        while self._count < count and self.read_ahead(count - self._count):
            pass
        return self._count >= count

    def pop(self, count: int) -> Chunk:
        """Remove and return the first `count` queued items, or all if there are fewer."""
        parts = []
        count = min(count, self._count)
        while count:
            parts.append(self._pop_from_first_chunk(count))
            count -= len(parts[-1])
        return parts[0] if len(parts) == 1 else concatenate_chunks(parts)

    def read(self, count: int, max_count: int | None = None) -> Chunk | None:
        """Remove and return the next chunk, or its first `max_count` items. `count` is passed to `Stream.read`."""
        if not self._count and not self.read_ahead(count):
            return None
        return self._pop_from_first_chunk(self._count if max_count is None else max_count)

    def push(self, chunk: Chunk) -> None:
        """Return removed items to the front of the queue."""
        if self._offset:
            self._chunks[0], self._offset = self._chunks[0].slice(self._offset, len(self._chunks[0])), 0
        if len(chunk):
            self._chunks.appendleft(chunk)
            self._count += len(chunk)

    @contextmanager
    def push_on_error(self, chunk: Chunk) -> Iterator[None]:
        """Keep `chunk` pending if the block fails, so that a state after the error loses none of its items."""
        try:
            yield
        except Exception:
            self.push(chunk)
            raise

    def get_queued_keys(self) -> Keys:
        return concatenate_keys(chunk.keys for chunk in self._chunks).slice(self._offset)

    def iterate_rows(self) -> Iterator[Any]:
        """Remove and yield the items one by one."""
        return chain.from_iterable(self._iterate_row_iterators())

    def _iterate_row_iterators(self) -> Iterator[Iterator[Any]]:
        while True:
            if self.parent.deferred_error is not None and not self._count:
                raise self.parent.deferred_error
            if not self._count and not self.is_exhausted and (rows := self.parent.iterate_rows()) is not None:
                yield self._invalidate_after_each(preserve_rng_around_each(rows) if self._preserves_rng else rows)
                return
            if (chunk := self.read(1)) is None:
                return
            self._yielding_keys, self._unyielded = chunk.keys, repeat(True, len(chunk))
            yield compress(chunk.iterate_rows(), self._unyielded)
            del chunk
            if length_hint(self._unyielded):  # Creating an item raised an error, and the later ones must not follow.
                return

    def _invalidate_after_each(self, rows: Iterator[Any]) -> Iterator[Any]:
        for row in rows:
            self._parent_state = None
            yield row
        self._parent_state, self.is_exhausted = None, True

    def read_ahead(self, count: int) -> bool:
        """Queue the next chunk of the parent, and return whether there was one."""
        parent = self.parent
        if self.is_exhausted:
            return False
        if parent.deferred_error is not None:
            raise parent.deferred_error
        self._parent_state, count = None, 1 if self.copies_items else count
        if self._preserves_rng:
            with preserve_rng():
                chunk = parent.context.stats.measure(parent.node.stage.name, parent.read, count)
        else:
            chunk = parent.context.stats.measure(parent.node.stage.name, parent.read, count)
        if chunk is None:
            self.is_exhausted = True
            return False
        if self.copies_items:
            chunk = Rows(list(map(copy_mutable_parts, chunk.to_rows())), chunk.keys)
        self._chunks.append(chunk)
        self._count += len(chunk)
        return True

    def _pop_from_first_chunk(self, max_count: int) -> Chunk:
        chunk, start = self._chunks[0], self._offset
        size = len(chunk)
        stop = min(start + max_count, size)
        self._count -= stop - start
        if stop == size:
            self._chunks.popleft()
        self._offset = stop % size
        return chunk if stop - start == size else chunk.slice(start, stop)

    def close(self) -> None:
        """Release the parent's resources. The state stays readable."""
        self.parent.close()


def open_input(node: Node, context: Context, state: InputState | None = None) -> Input:
    """Start a pipeline at `state`, and return the queue of its items."""
    state = state or InputState(INITIAL_STATE)
    stage_input = Input(node.open(context, state.parent), state, preserves_rng=node.uses_global_rng)
    try:
        stage_input.restore()
    except BaseException:
        stage_input.close()
        raise
    return stage_input
