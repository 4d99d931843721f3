"""Computing a loader's position at any step, and the keys of the samples of that step."""

import copy
import operator
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from streamshard.datasets.plan import Plan
from streamshard.datasets.planned import PlannedStream
from streamshard.errors import StateError
from streamshard.executors.device import DeviceTransfer
from streamshard.loader.loader_plan import LoaderPlan
from streamshard.loader.position import Position
from streamshard.loader.repetition import Repetition, Runtime
from streamshard.loader.schedule import Schedule
from streamshard.order.progress import Progress
from streamshard.pipeline.chunks import Chunk, Rows
from streamshard.pipeline.state import INITIAL_STATE
from streamshard.sources.indexed import IndexedSource, IndexedStream
from streamshard.sources.source import iterate_ordinal_ranges
from streamshard.stages.batch import Batched, Convert
from streamshard.stages.mix import Mix
from streamshard.stages.shuffle import Shuffle
from streamshard.storage.urls import redact_url
from streamshard.tar.indexed import IndexedShards

_POSITION_CHUNK_SIZE = 256


@dataclass(frozen=True, eq=False)
class SeekRequest:
    """One call of `seek`, which the next iteration uses up."""

    step: int


def compute_position(schedule: Schedule, start: Position, step: int) -> Position:
    """Return the position before `step`, in the epoch and on the layout of `start`."""
    step, first = operator.index(step), schedule.get_start(start.epoch)
    start = first if start.is_finished else start
    if not schedule.loader_plan.is_seekable(schedule.create_context(start)):
        raise StateError(
            f"The position at step {step:,} cannot be computed, because {_explain_unseekable(schedule.loader_plan)}. "
            "Load a saved state, and iterate from there."
        )
    limits = [limit for limit in (schedule.compute_length(start), schedule.looping.limit) if limit is not None]
    if step < 0 or any(step >= limit for limit in limits):
        length = f"{min(limits):,}" if limits else "infinitely many"
        raise IndexError(f"step={step:,} is not in epoch {start.epoch}, which has {length} steps from 0.")
    if step >= start.step - start.repetition_step:
        return _advance_position(schedule, start, step)
    recomputed = _advance_position(schedule, first, start.step)
    if start.history or (recomputed.repetition, recomputed.repetition_step) != (
        start.repetition,
        start.repetition_step,
    ):
        raise StateError(
            f"step={step:,} of epoch {start.epoch} comes before a change of layout. Use a loader with the earlier "
            "numbers of ranks and workers and the earlier batch size."
        )
    return _advance_position(schedule, first, step)


def _advance_position(schedule: Schedule, start: Position, step: int) -> Position:
    repetition_step = start.repetition_step + step - start.step
    step_count = schedule.loader_plan.count_steps(schedule.create_context(start))
    if step_count is None or repetition_step < step_count:
        return replace(start, step=step, repetition_step=repetition_step)
    later_step_count = schedule.loader_plan.count_steps(schedule.create_context(Position(start.epoch)))
    if not later_step_count:
        raise IndexError(f"step={step:,} is not in epoch {start.epoch}, because the dataset yields no batch.")
    skipped_count, repetition_step = divmod(repetition_step - step_count, later_step_count)
    return Position(start.epoch, step, repetition=start.repetition + 1 + skipped_count, repetition_step=repetition_step)


def _explain_unseekable(loader_plan: LoaderPlan) -> str:
    plan = loader_plan.plan
    if loader_plan.stage_groups:
        return "stages after the loader regroup or drop its batches"
    if isinstance(plan.source, Mix):
        return "its source is a mix or a nested dataset"
    if plan.source.total is None:
        return 'the sample count is unknown: it needs indexed shards, no split="shard" and no handler that skips'
    for stage in plan.stages:
        if stage.changes_count:
            return f"the stage {stage.name} may change the sample count"
        if isinstance(stage, Shuffle):
            return "samples pass through a shuffle buffer"
    if not plan.keeps_all:
        return "samples are batched twice, or in batches of varying size"
    return "the dataset's repeat or with_epoch is finite, has changed its layout, or leaves a reader without a batch"


class _PositionStream(IndexedStream):
    """Emits the position of each sample in the catalog, or those of each planned row's samples, in their place."""

    def read_chunks(self, progress: Progress) -> Generator[tuple[range, Chunk]]:
        stream = type(self.stage).stream_type(self.node, self.context, INITIAL_STATE)
        assert isinstance(stream, IndexedStream)
        locate, count = stream.create_locator(self.assignment)
        for ordinals in iterate_ordinal_ranges(progress, count, _POSITION_CHUNK_SIZE):
            items = locate(ordinals).tolist()
            if isinstance(stream, PlannedStream):
                packing, _ = stream.select_rows(np.array(items))
                items = [row.tolist() for row in np.split(packing.segments.indices, packing.bounds[1:-1])]
            yield range(1), Rows(items, self.create_keys(ordinals))


def _create_position_plan(loader_plan: LoaderPlan, source: IndexedSource) -> LoaderPlan:
    """Return a loader with the same steps, whose batches are lists of positions."""
    plan, source = loader_plan.plan, copy.copy(source)
    vars(source).update(stream_type=_PositionStream, domain=None)
    batcher = Batched(plan.batcher.size or 1, None, plan.batcher.partial)
    stages, loader_stage = ([batcher], Convert()) if plan.batches_in_dataset else ([], batcher)
    position_plan = Plan(source, list(stages), plan.looping, plan.options, loader_stage, has_consumer=True)
    return LoaderPlan(position_plan, [], loader_plan.tail if loader_plan.is_even else "uneven")


def read_step_keys(schedule: Schedule, start: Position, step: int) -> list[tuple[str, str]]:
    """Return the URL and the key of each sample of this rank's batch at `step`. Only indexes are read."""
    position, source = compute_position(schedule, start, step), schedule.loader_plan.plan.source
    assert isinstance(source, IndexedSource)
    # The loader's own code makes the step, so that split and padded last batches need no second implementation.
    runtime = Runtime(None, DeviceTransfer(None, False, None), 0.0, None, reads_ahead=False, communicates=False)
    loader_plan = _create_position_plan(schedule.loader_plan, source)
    with closing(Repetition(loader_plan, schedule.create_context(position), position, runtime)) as repetition:
        positions = np.hstack(next(repetition.iterate_steps(may_be_peek=False, requires_all_ranks=False)).batch)
    shards, ordinals = source.catalog.locate(positions)
    with closing(IndexedShards(source.catalog, source.settings.storage, share=0.0)) as indexes:
        keys = indexes.read_table(shards, ordinals).get_keys()
    return [(redact_url(source.catalog.urls[shard]), key) for shard, key in zip(shards.tolist(), keys)]
