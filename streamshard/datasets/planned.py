"""`packed(column=)`: a source whose items are rows that have been planned from metadata.

It contains the stages up to `packed`. To the rest of the pipeline a row is thus a sample of an indexed dataset, which
gives it an exact length, the same global batches on any layout, and a position that follows from the step.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from streamshard.datasets.plan import build_chain
from streamshard.errors import ShardError
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed, permute
from streamshard.order.ids import create_ids, get_ordinals
from streamshard.order.packing import Packing
from streamshard.order.partitioning import Partitioning
from streamshard.order.planned_rows import RowPlan, balance_steps
from streamshard.order.progress import Progress
from streamshard.order.remainder import Remainder, check_ordinals
from streamshard.order.sample_order import Order
from streamshard.pipeline.chunks import Chunk, concatenate_chunks
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.stream import Node, SeedScope, Stream, open_input
from streamshard.sources.fetcher import Fetcher
from streamshard.sources.indexed import IndexedSource, IndexedStream
from streamshard.sources.reading import LoadResult, ReadSettings, choose_chunk_bytes, prefetch_results
from streamshard.sources.source import Assignment, Source, iterate_ordinal_ranges
from streamshard.stages.pack import Packed, convert_to_columns
from streamshard.stages.packed_rows import ExtractDocuments, describe_sample
from streamshard.stages.sample_stage import SampleStage

_FIRST_STAGE_INDEX = 3000
"""The scopes of the stages within the source, which give them other random numbers than the later stages."""
_PREFETCH_DEPTH = 2


def plan_packing(source: Source, stages: list[Stage]) -> tuple[Source, list[Stage]]:
    """Move the stages up to a `packed` with a column into the source, if there is one."""
    for index, stage in enumerate(stages):
        if isinstance(stage, Packed) and stage.column is not None:
            if (cause := _explain_unplannable(source, stages[:index])) is not None:
                raise ValueError(f"packed(column={stage.column!r}) cannot plan its rows, because {cause}.")
            assert isinstance(source, IndexedSource)
            return PlannedSource(source, stages[:index], stage), stages[index + 1 :]
    return source, stages


def _explain_unplannable(source: Source, stages: list[Stage]) -> str | None:
    if type(source) is not IndexedSource or source.shard_list.split not in ("auto", "none"):
        return 'it needs one dataset of indexed shards with split="auto" or "none". To mix, pack each dataset first'
    if source.sampler is not None or source.shard_list.node_affinity or source.domain is not None:
        return "a sampler, node_affinity or a domain split decides the order"
    if source.total is None:
        return "the dataset's handler may skip samples"
    for stage in stages:
        if not isinstance(stage, SampleStage) or stage.changes_count:
            return f"the stage {stage.name} before it may drop or reorder samples. Filter with where="
    return None


class _LoadedSamplesStream(Stream["_LoadedSamples"]):
    def read(self, count: int) -> Chunk | None:
        return next(self.stage.chunks, None)


class _LoadedSamples(Source):
    stream_type = _LoadedSamplesStream

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = iter(chunks)


class _LoadedRows(NamedTuple):
    keys: Keys
    packing: Packing
    """Its indices refer to `samples` and `lengths`."""
    samples: LoadResult
    lengths: np.ndarray


class PlannedStream(IndexedStream):
    stage: PlannedSource

    def create_locator(self, assignment: Assignment) -> tuple[Order, int]:
        """Return a function from the reader's ordinals to rows of the plan, and the reader's row count."""
        order, total, costs = self.stage.create_order(self.context, assignment), self.stage.size, self.stage.plan.costs
        # An earlier layout's progress refers to the rows as they were balanced for that layout.
        for segment in assignment.history:
            remainder = Remainder(total, segment)
            order = _chain_orders(remainder.compute_positions, balance_steps(order, total, segment.layout, costs))
            total = remainder.total
        partitioning = Partitioning(total, assignment.layout)
        balanced_order = balance_steps(order, total, assignment.layout, costs)
        locate = _chain_orders(partial(partitioning.compute_positions, assignment.reader), balanced_order)
        return locate, partitioning.count_samples(assignment.reader)

    def select_rows(self, rows: np.ndarray) -> tuple[Packing, np.ndarray]:
        context = self.context
        seed = derive_seed(context.seed, context.order_epoch, context.repetition, purposes.PLANNED_ROWS)
        return self.stage.plan.select_rows(rows, seed if self.stage.is_shuffled else None)

    def read_chunks(self, progress: Progress) -> Generator[tuple[range, Chunk]]:
        locate, count = self.create_locator(self.assignment)
        settings, opened_fetcher = self._open_fetcher(1 / self.assignment.layout.reader_count)
        with opened_fetcher as fetcher:
            tasks: Iterator[Callable[[], _LoadedRows]] = (
                partial(self._load_rows, fetcher, self.create_keys(ordinals), locate(ordinals))
                for ordinals in iterate_ordinal_ranges(progress, count, self.stage.load_size)
            )
            is_remote = self.stage.catalog.remote
            for rows in prefetch_results(tasks, _PREFETCH_DEPTH) if is_remote else (task() for task in tasks):
                yield range(1), self._create_rows(rows, settings)

    def _fetch_chunks(self, requests: Any, settings: ReadSettings, fetcher: Fetcher) -> Iterator[Chunk]:
        for assignment, keys in requests:
            (locate, count), ordinals = self.create_locator(assignment), get_ordinals(keys.ids)
            check_ordinals(ordinals, count)
            yield self._create_rows(self._load_rows(fetcher, keys, locate(ordinals)), settings)

    def _load_rows(self, fetcher: Fetcher, keys: Keys, rows: np.ndarray) -> _LoadedRows:
        packing, lengths = self.select_rows(rows)
        positions, firsts, indices = np.unique(packing.segments.indices, return_index=True, return_inverse=True)
        # These keys seed user code, so every part of a split sample gets the same result, on any layout.
        _, samples = fetcher.load_all(Keys.create(create_ids(0, self.context.repetition, positions), 0), positions)
        packing = packing._replace(segments=packing.segments._replace(indices=indices))
        return _LoadedRows(keys, packing, samples, lengths[firsts])

    def _create_rows(self, rows: _LoadedRows, settings: ReadSettings) -> Chunk:
        chunks, row_format = list(settings.handle_errors(rows.samples, self.context.stats)), self.stage.row_format
        node = build_chain(Node(_LoadedSamples(chunks)), self.stage.sample_stages)
        with closing(open_input(node, replace(self.context, history=(), requires_counts=True))) as stage_input:
            stage_input.fill(len(rows.lengths))
            documents = convert_to_columns(stage_input.pop(len(rows.lengths)))
        differences = row_format.measure_lengths(documents) - rows.lengths
        if differences.any():
            index = int(np.flatnonzero(differences)[0])
            expected = rows.lengths[index] - row_format.has_eos
            sample = concatenate_chunks(chunks).slice(index, index + 1).to_rows()[0]
            raise ShardError(
                f"The column {self.stage.column!r} gives {describe_sample(sample)} {expected:,} tokens, and packed got "
                f"{expected + differences[index]:,}. Index the lengths that the stages before packed return."
            )
        return row_format.create_rows(documents, rows.packing, rows.keys)


def _chain_orders(first: Order, second: Order) -> Order:
    return lambda positions: second(first(positions))


class PlannedSource(IndexedSource):
    """Its positions are the rows of `plan`."""

    stream_type = PlannedStream

    def __init__(self, source: IndexedSource, stages: list[Stage], packed: Packed) -> None:
        assert packed.column is not None
        vars(self).update(vars(source))
        self.column, self.row_format = packed.column, packed.row_format
        stages = [*stages, ExtractDocuments(packed.row_format, packed.overlong)]
        self.sample_stages = [(stage, SeedScope(index)) for index, stage in enumerate(stages, _FIRST_STAGE_INDEX)]
        self.calls_user_code = any(stage.calls_user_code for stage in stages)
        self.uses_global_rng = any(stage.uses_global_rng for stage in stages)
        column = self.shard_list.read_column(packed.column, self.settings.storage)
        settings = f"{source.compute_fingerprint()}/{packed.describe_structure()}"
        self._fingerprint = f"{xxh3_64_hexdigest(settings.encode())}{xxh3_64_hexdigest(np.ascontiguousarray(column))}"
        if self._fingerprint not in packed.row_plans:
            packed.row_plans[self._fingerprint] = self._create_plan(column, packed)
        self.plan = packed.row_plans[self._fingerprint]
        load_bytes = choose_chunk_bytes(self.catalog.sample_size)
        self.load_size = max(load_bytes * self.plan.row_count // (self.catalog.sample_size * self.size), 1)
        """How many rows are read at once."""
        self.subset = None
        self.size = self.position_count = self.total = self.plan.row_count

    def _create_plan(self, column: np.ndarray, packed: Packed) -> RowPlan:
        positions = np.arange(self.size)
        if self.is_shuffled:  # Not by the dataset's seed, which a loaded state may replace.
            positions = permute(derive_seed(purposes.PLANNED_ROWS), self.size, positions)
        positions = positions if self.subset is None else self.subset[positions].astype(np.int64)
        values = column[positions]
        if len(invalid := values[(values < 0) | (values % 1 != 0)]):
            raise ValueError(f"column={self.column!r} must count tokens, and it has the value {invalid[0]}.")
        lengths = values.astype(np.int64) + packed.row_format.has_eos
        if not lengths.any():
            raise ShardError(f"column={self.column!r} gives the {self.size:,} selected samples no token to pack.")
        return RowPlan(positions[lengths > 0], lengths[lengths > 0], packed.pack_pool, packed.pool_tokens)

    def compute_fingerprint(self) -> str:
        return self._fingerprint

    def describe_data(self) -> dict[str, Any]:
        return {"column of planned rows": self.column, **super().describe_data()}

    def choose_blocks(self, context: Context) -> None:
        return None
