"""User-defined stages from iterator to iterator: functions, and objects with `run`."""

import functools
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from streamshard.errors import StateError
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed, generate_scalar_bits
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, Rows, copy_container, copy_mutable_parts
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.nesting import ParentContext, parent_context
from streamshard.pipeline.rng import RngStream
from streamshard.pipeline.stage import Stage, describe_function
from streamshard.pipeline.state import INITIAL_STATE, State
from streamshard.pipeline.stream import Node, Stream

_CHECKPOINT_INTERVAL = 64


class PipelineStage:
    """A base class for stages that are objects. `run` takes an iterator of samples, and returns another.

    A stage that also has `state_dict()` and `load_state_dict(state)` resumes without a replay. Its state must be JSON,
    and must cover all that it has read from its input and not yet yielded.
    """

    def run(self, *args: Any, **kwargs: Any) -> Iterable[Any]:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Iterable[Any]:
        # webdataset's DataPipeline calls whatever is not one of its stages.
        return self.run(*args, **kwargs)


class _BoundFilter:
    def __init__(self, function: Callable[..., Iterable[Any]], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def __call__(self, samples: Iterable[Any]) -> Iterable[Any]:
        return self.function(samples, *self.args, **self.kwargs)


class pipelinefilter:
    """Turn the function `f(samples, *args)` into a factory of stages: `pipelinefilter(f)(*args)`."""

    def __init__(self, f: Callable[..., Iterable[Any]]) -> None:
        self._function = f
        functools.update_wrapper(self, f)

    def __call__(self, *args: Any, **kwargs: Any) -> Callable[[Iterable[Any]], Iterable[Any]]:
        return _BoundFilter(self._run, args, kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Iterable[Any]:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        # As a decorator it has taken the function's name, and pickle finds functions by name.
        function = self._function
        is_shadowed = getattr(function, "__globals__", {}).get(getattr(function, "__qualname__", "")) is self
        return function.__qualname__ if is_shadowed else (pipelinefilter, (function,))


def get_entry_point(stage: Any) -> Callable[..., Iterable[Any]]:
    function = getattr(stage, "run", stage)
    if not callable(function):
        raise TypeError(f"{stage!r} is not a stage: a function from iterator to iterator, or an object with `run`.")
    return function


def has_json_state(user_object: Any) -> bool:
    """Return whether an object has a position that `state_dict` saves as JSON and `load_state_dict` restores."""
    has_methods = hasattr(user_object, "state_dict") and hasattr(user_object, "load_state_dict")
    # The state of a module is its weights, and that of a loader is also its epoch.
    if not has_methods or isinstance(user_object, (torch.nn.Module, torch.utils.data.DataLoader)):
        return False
    try:
        state = user_object.state_dict()
        return bool(json.loads(json.dumps(state)) == state)
    except TypeError, ValueError:
        return False


def add_grouping_remedy(error: Exception) -> None:
    """Explain the error that a copy of `group_by_keys` from webdataset 0.2.86 raises under later releases."""
    if type(error) is KeyError and error.args == ("fname",) and not hasattr(error, "__notes__"):
        error.add_note(
            "After 0.2.86, webdataset's tar_file_expander yields {} at the end of each shard. Replace the stage that "
            "opens and groups the shards with tarfile_to_samples(), or make it skip empty dicts."
        )


def compute_content_ids(seed: int, first_ordinal: int, items: list[Any]) -> np.ndarray:
    """Return ids that depend on the items' positions and identities, so that they reveal a replay that differs."""
    ids = [
        (generate_scalar_bits(seed, ordinal) ^ _hash_identity(item)) >> 1
        for ordinal, item in enumerate(items, first_ordinal)
    ]
    return np.array(ids, np.int64)


def _hash_identity(item: Any) -> int:
    """Hash an item's key or, without one, the text and integers at its top level."""
    if isinstance(item, dict):
        name = item.get("__key__", item.get("url"))
        if type(name) is str:
            # A shard may move to another directory.
            return xxh3_64_intdigest(ascii(name if "__key__" in item else name.rpartition("/")[2]).encode())
        item = name if isinstance(name, list) else [value for field, value in item.items() if field != "__url__"]
    parts = item[:16] if isinstance(item, (tuple, list)) else [item]
    scalars = [part if type(part) is int else part[:64] for part in parts if type(part) in (int, str, bytes)]
    return xxh3_64_intdigest(ascii(scalars).encode())


class GeneratorStream(Stream["GeneratorStage"]):
    """The detail of a key is the item's ordinal.

    For an object with a state, the stream takes a checkpoint of that state and of its input at regular intervals. Each
    key has the checkpoint before it as its member, and restoring runs the object again from the earliest of them.
    """

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, INITIAL_STATE)
        self._saved_counters = state.counters
        self._items: Iterator[Any] | None = None
        self._ordinal, self._last_id, self._is_exhausted = 0, 0, False
        self._checkpoint = self._first_checkpoint = INITIAL_STATE
        self._id_seed = self.derive_seed(purposes.GENERATOR_IDS)
        self._rng = RngStream(self.derive_seed(purposes.GENERATOR_RNG))
        self._parent_context = self.stage.create_parent_context(self)

    def read(self, count: int) -> Chunk | None:
        if self.stage.is_resumable:
            if self._ordinal % _CHECKPOINT_INTERVAL == 0:
                self._take_checkpoint()
            count = min(count, _CHECKPOINT_INTERVAL - self._ordinal % _CHECKPOINT_INTERVAL)
        items: list[Any] = []
        token = parent_context.set(self._parent_context)
        try:
            self._install_rng()
            if self._items is None:
                self._items = iter(self.stage.start(self._iterate_input() if self.node.parents else None))
            results = islice(self._items, count)
            items.extend(results if self.node.feeds_user_code else map(copy_container, results))
        except Exception as error:
            add_grouping_remedy(error)
            if not items:
                raise
            self.deferred_error = error
        finally:
            parent_context.reset(token)
        if not items:
            self._is_exhausted = True
            return None
        ids = compute_content_ids(self._id_seed, self._ordinal, items)
        ordinals = np.arange(self._ordinal, self._ordinal + len(items))
        self._ordinal, self._last_id = self._ordinal + len(items), int(ids[-1])
        members = [self._checkpoint] * len(items) if self.stage.is_resumable else None
        return Rows(items, Keys.create(ids, self.context.origin, ordinals, members=members))

    def _install_rng(self) -> None:
        if self.stage.uses_global_rng:
            self._rng.install()

    def _iterate_input(self) -> Iterator[Any]:
        rows = self.get_input().iterate_rows()
        return map(self._pass_to_user_code, rows) if self.node.parents[0].uses_global_rng else rows

    def _pass_to_user_code(self, item: Any) -> Any:
        self._install_rng()
        return item

    def _take_checkpoint(self) -> None:
        counters = {"ordinal": self._ordinal, "state": json.dumps(self.stage.user_object.state_dict())}
        self._checkpoint = State(counters, {label: item.get_state() for label, item in self.inputs.items()})
        if not self._ordinal:
            self._first_checkpoint = self._checkpoint
        else:
            self._rng = RngStream(derive_seed(self.derive_seed(purposes.GENERATOR_RNG), self._ordinal))

    def get_state(self) -> State:
        counters = {"ordinal": self._ordinal, "last_id": self._last_id, "is_exhausted": self._is_exhausted}
        return State({**counters, "checkpoint": self._checkpoint, "first_checkpoint": self._first_checkpoint}, {})

    def restore(self, keys: Keys) -> Chunk:
        saved = self._saved_counters
        expected_ids = dict(zip(keys.get_detail().tolist(), keys.ids.tolist())) if len(keys) else {}
        checkpoints = keys.get_members()
        if saved.get("ordinal"):
            expected_ids[saved["ordinal"] - 1] = saved["last_id"]
            checkpoints.append(saved["checkpoint"])
        if not checkpoints:
            return EMPTY_CHUNK
        earliest = min(checkpoints, key=lambda checkpoint: checkpoint.counters["ordinal"])
        first = saved.get("first_checkpoint", earliest)
        # The state of some datasets omits a shuffle buffer, and only their first checkpoint is exact.
        for checkpoint in (earliest, first):
            if (items := self._run_from(checkpoint, expected_ids)) is not None:
                self._first_checkpoint = first
                if saved.get("is_exhausted"):
                    self.read(1)  # The code after its last yield may prepare the next epoch.
                ordinals = keys.get_detail().tolist() if len(keys) else []
                return Rows([items[ordinal] for ordinal in ordinals], keys)
        raise StateError(
            f"{self.stage.name} yields other samples after load_state_dict than it did after state_dict. Its state "
            "must cover its position, its buffers, and any random generator that it has created."
        )

    def _run_from(self, checkpoint: State, expected_ids: dict[int, int]) -> dict[int, Any] | None:
        """Run through the last ordinal of `expected_ids`, and return those items, or None if any has another id."""
        self.close()
        self.inputs, self._items, self._ordinal = {}, None, checkpoint.counters["ordinal"]
        self._initial_state = checkpoint
        self._rng = RngStream(self.derive_seed(purposes.GENERATOR_RNG))
        self._parent_context = self.stage.create_parent_context(self)
        self.stage.user_object.load_state_dict(json.loads(checkpoint.counters["state"]))
        if self.node.parents:
            self.get_input().restore()
        items, stop = {}, max(expected_ids) + 1
        while self._ordinal < stop and (chunk := self.read(1)) is not None:
            if expected_ids.get(self._ordinal - 1) == self._last_id:
                items[self._ordinal - 1] = copy_mutable_parts(chunk.to_rows()[0])
        return items if len(items) == len(expected_ids) else None

    def close(self) -> None:
        if isinstance(self._items, Generator) and self._items is not self.stage.user_object:
            self._items.close()
        self._items = iter(())
        super().close()


class GeneratorStage(Stage):
    stream_type = GeneratorStream
    changes_count = regroups = calls_user_code = True
    can_change_layout = False

    def __init__(self, user_object: Any, *, uses_rng: bool = True) -> None:
        get_entry_point(user_object)
        self.user_object, self.uses_global_rng = user_object, uses_rng
        self.name = describe_function("compose", user_object)

    @staticmethod
    def wrap(stage: Any, *, uses_rng: bool) -> Stage:
        return stage if isinstance(stage, Stage) else GeneratorStage(stage, uses_rng=uses_rng)

    @functools.cached_property
    def is_resumable(self) -> bool:  # type: ignore[override]
        return has_json_state(self.user_object)

    def start(self, samples: Iterator[Any] | None) -> Iterable[Any]:
        return get_entry_point(self.user_object)(samples)

    def create_parent_context(self, stream: Stream[Any]) -> ParentContext:
        return stream.node.scope.create_parent_context(stream.context)
