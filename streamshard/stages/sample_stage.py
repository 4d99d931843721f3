"""Stages that turn each sample into one result, or none, independently of the other samples."""

from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from streamshard.domain.parts import create_unskippable_error
from streamshard.errors import ShardError
from streamshard.order import purposes
from streamshard.order.hashing import generate_scalar_bits
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, Columns, Rows, Uncollated, copy_mutable_parts
from streamshard.pipeline.context import Context
from streamshard.pipeline.handlers import Handler, reraise_exception, translate_handler
from streamshard.pipeline.keys import Keys, concatenate_keys
from streamshard.pipeline.lazy_columns import LazyColumn, get_lazy_columns
from streamshard.pipeline.rng import is_main_thread, seed_global_rng
from streamshard.pipeline.sizes import ChunkSizer
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Node, SeedScope, Stream

MAX_CONSECUTIVE_DROPS = 100_000
"""An infinite stream from which a stage has dropped this many samples, and emitted none, is an error."""
_MAX_LAZY_ROW_COUNT = 16
"""How many samples with large, unread fields are read at once for user code."""

DROP = object()
"""What `SampleStage.process_sample` returns to leave a sample out."""


class SampleStage(Stage):
    may_grow = False
    """Its results may be much larger than its samples, so it processes few at a time until it has measured them."""
    takes_rng = False
    """`process_sample` has a second parameter, a numpy Generator that is seeded for the sample."""

    def __init__(self, handler: Handler = reraise_exception) -> None:
        self.handler = translate_handler(handler)
        self.changes_count = self.handler is not reraise_exception

    def declare_user_code(self, uses_rng: bool) -> None:
        self.calls_user_code, self.uses_global_rng = True, uses_rng

    def process_sample(self, sample: Any) -> Any:
        raise NotImplementedError

    def process_columns(self, columns: Columns) -> Chunk | None:
        """Return the results for a whole chunk, or None to leave it to `process_sample`. Not used for user code."""
        return None

    def get_function(self, context: Context) -> Callable[..., Any]:
        return self.process_sample

    def check_drop(self, sample: Any, context: Context) -> None:
        """Raise if `process_sample` must not have dropped `sample`."""

    def describe_structure(self) -> str:
        return "map"

    def open(self, node: Node, context: Context, state: State) -> Stream[Any]:
        return SampleStream(node, context, state, [(self, node.scope)])


class FusedStages(Stage):
    """Consecutive sample stages, the first of which calls user code. A sample passes through all before the next."""

    calls_user_code = True

    def __init__(self, members: Sequence[tuple[SampleStage, SeedScope]]) -> None:
        self.members = members
        self.name = members[0][0].name
        self.uses_global_rng = any(stage.uses_global_rng for stage, _ in members)

    def describe_structure(self) -> str:
        return "map"

    def open(self, node: Node, context: Context, state: State) -> Stream[Any]:
        return SampleStream(node, context, state, self.members)


class _StopRequested(Exception):
    """An error handler has asked to end the iteration."""


class SampleProcessor:
    """Applies sample stages to one sample at a time, with their seeds, error handlers and statistics."""

    def __init__(self, members: Sequence[tuple[SampleStage, SeedScope]], context: Context) -> None:
        self._members, self._context = members, context
        self.is_timed = len(members) > 1
        self._calls_user_code = any(stage.calls_user_code for stage, _ in members)
        self._steps_by_origin: dict[int, list[tuple[SampleStage, Callable[..., Any], int | None, int | None]]] = {}

    def _create_steps(self, origin: int) -> list[tuple[SampleStage, Callable[..., Any], int | None, int | None]]:
        """Return each stage with its function, and its seeds for the global generators and for `rng`, if it has any."""
        steps = []
        for stage, scope in self._members:
            is_random = stage.uses_global_rng or stage.takes_rng
            seed = scope.derive_item_seed(self._context, purposes.USER_FUNCTION, origin) if is_random else None
            global_seed = seed if stage.uses_global_rng else None
            steps.append((stage, stage.get_function(self._context), global_seed, seed if stage.takes_rng else None))
        return self._steps_by_origin.setdefault(origin, steps)

    def process(self, sample: Any, item_id: int, origin: int) -> Any:
        """Return the result, or `DROP`."""
        if type(sample) is Uncollated:
            return sample
        is_timed = self.is_timed
        for stage, function, global_seed, rng_seed in self._steps_by_origin.get(origin) or self._create_steps(origin):
            start = perf_counter() if is_timed else 0.0
            if global_seed is not None and is_main_thread():
                seed_global_rng(generate_scalar_bits(global_seed, item_id))
            try:
                if rng_seed is None:
                    result = function(sample)
                else:
                    result = function(sample, np.random.default_rng(generate_scalar_bits(rng_seed, item_id)))
            except Exception as error:
                self._handle_error(stage, sample, error)
                return DROP
            if is_timed:
                self._context.stats.record_time(stage.name, perf_counter() - start)
            if result is DROP:
                stage.check_drop(sample, self._context)
                self._context.stats.record_skip(stage.name, "", sample)
                return DROP
            sample = result
        return sample

    def _handle_error(self, stage: SampleStage, sample: Any, error: Exception) -> None:
        if isinstance(error, StopIteration):  # It would pass for the end of the data.
            raise RuntimeError(f"{stage.name} raised StopIteration.") from error
        if self._context.is_lockstep and stage.calls_user_code and stage.handler is not reraise_exception:
            raise create_unskippable_error(error) from error
        if not stage.handler(error):
            raise _StopRequested
        self._context.stats.record_skip(stage.name, type(error).__name__, sample)

    def process_all(self, chunk: Chunk) -> list[Any]:
        """Return the results that are not dropped."""
        results = []
        try:
            for sample, (item_id, origin) in zip(chunk.to_rows(), chunk.keys.table[:, :2].tolist()):
                if (result := self.process(sample, item_id, origin)) is not DROP:
                    results.append(copy_mutable_parts(result) if self._calls_user_code else result)
        except _StopRequested:
            pass
        return results


class SampleStream(Stream[Stage]):
    def __init__(
        self, node: Node, context: Context, state: State, members: Sequence[tuple[SampleStage, SeedScope]]
    ) -> None:
        super().__init__(node, context, state)
        self._first_stage = members[0][0]
        self._processor = SampleProcessor(members, context)
        self._sizer = ChunkSizer() if self._first_stage.may_grow else None
        self._is_columnar = not self.stage.calls_user_code and not self._first_stage.takes_rng
        self._copies_results = self.stage.calls_user_code and not node.feeds_user_code
        self._keys = EMPTY_CHUNK.keys
        self._rows: list[Any] = []
        self._ids_and_origins: list[list[int]] = []
        self._index = 0
        """Of the next sample to process in `_rows`."""
        self._dropped_count: float = 0
        for stage, _ in members:
            context.stats.seconds.setdefault(stage.name, 0.0)

    def get_retained_keys(self) -> Sequence[Keys]:
        return (self._keys.slice(self._index),) if self._index < len(self._rows) else ()

    def read(self, count: int) -> Chunk | None:
        if self.stage.calls_user_code:
            return self._read_rows(count, may_load=True)
        while not self.counters.get("is_stopped"):
            chunk = self.get_input().read(count, None if self._sizer is None else self._sizer.chunk_size)
            if chunk is None:
                return None
            if (result := self._process_columns(chunk)) is None:
                self._load_rows(chunk)
                result = self._read_rows(len(chunk), may_load=False)
            if result is not None:
                if self._sizer is not None:
                    self._sizer.update(_get_example(result))
                return result
        return None

    def _process_columns(self, chunk: Chunk) -> Chunk | None:
        if not self._is_columnar or type(self._first_stage).process_columns is SampleStage.process_columns:
            return None
        try:
            columns = chunk.to_columns()
            return None if columns is None else self._first_stage.process_columns(columns)
        except Exception:
            return None  # `process_sample` finds the sample that fails, and describes the error.

    def _read_rows(self, count: int, *, may_load: bool) -> Chunk | None:
        """Process samples until there are `count` results. Those before an error are returned first."""
        results: list[Any] = []
        key_parts = []
        try:
            while len(results) < count and (self._index < len(self._rows) or (may_load and self._load_next_rows())):
                indices: list[int] = []
                try:
                    self._process_rows(results, indices, count)
                finally:
                    key_parts.append(_select_keys(self._keys, indices))
        except _StopRequested:
            self._stop()
        except Exception as error:
            if not results:
                raise
            self.deferred_error = error
        return Rows(results, concatenate_keys(key_parts)) if results else None

    def _process_rows(self, results: list[Any], indices: list[int], count: int) -> None:
        rows, ids_and_origins, process = self._rows, self._ids_and_origins, self._processor.process
        for index in range(self._index, len(rows)):
            result = process(rows[index], *ids_and_origins[index])
            rows[index], self._index = None, index + 1
            if result is DROP:
                self._count_drop()
                continue
            self._dropped_count = -np.inf
            results.append(result.copy() if self._copies_results and type(result) is dict else result)
            indices.append(index)
            if len(results) == count:
                return

    def iterate_rows(self) -> Iterator[Any] | None:
        return self._iterate_results() if self.stage.calls_user_code else None

    def _iterate_results(self) -> Iterator[Any]:
        process, stats = self._processor.process, self.context.stats
        try:
            while self._index < len(self._rows) or self._load_next_rows():
                index, start = self._index, perf_counter()
                result = process(self._rows[index], *self._ids_and_origins[index])
                self._rows[index], self._index = None, index + 1
                if not self._processor.is_timed:
                    stats.record_time(self.stage.name, perf_counter() - start)
                if result is DROP:
                    self._count_drop()
                else:
                    self._dropped_count = -np.inf
                    yield result
        except _StopRequested:
            self._stop()

    def _load_next_rows(self) -> bool:
        stage_input = self.get_input()
        if self.counters.get("is_stopped") or not stage_input.fill(1):
            return False
        is_lazy = bool(get_lazy_columns(stage_input.first_chunk))
        self._load_rows(stage_input.read(1, _MAX_LAZY_ROW_COUNT if is_lazy else None) or EMPTY_CHUNK)
        return True

    def _load_rows(self, chunk: Chunk) -> None:
        try:
            self._rows = list(chunk.to_rows())
        except Exception:  # Not `push_on_error`, because this may run for every sample.
            self.get_input().push(chunk)
            raise
        self._keys, self._ids_and_origins, self._index = chunk.keys, chunk.keys.table[:, :2].tolist(), 0

    def _stop(self) -> None:
        self.counters["is_stopped"] = True
        self._rows, self._index = [], 0

    def _count_drop(self) -> None:
        self._dropped_count += 1
        if self._dropped_count >= MAX_CONSECUTIVE_DROPS and self.context.is_infinite:
            raise ShardError(f"The pipeline would never emit a sample: {self.context.stats.explain_empty_output()}")

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        if (result := self._process_columns(parent_chunks[0])) is not None:
            return result
        results = self._processor.process_all(parent_chunks[0])
        return Rows(results, keys.slice(0, len(results)))


def _select_keys(keys: Keys, indices: list[int]) -> Keys:
    if indices and indices[-1] - indices[0] == len(indices) - 1:
        return keys.slice(indices[0], indices[-1] + 1)
    return keys.take(np.array(indices, np.int64))


def _get_example(chunk: Chunk) -> Any:
    if isinstance(chunk, Columns):
        return [column[0] for column in chunk.values if not isinstance(column, LazyColumn)]
    return chunk.to_rows()[-1]
