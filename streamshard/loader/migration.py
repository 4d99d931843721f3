"""Converting a loader's version 1 state to a checkpoint that continues with the same batches.

Version 1 had three forms. `given` is the item count of each worker of a seekable pipeline. `record` has the progress of
each worker's source, the count of its one shuffle buffer, and the samples that the training process had received. A
state with neither is replayed.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamshard.datasets.identity import describe_structure
from streamshard.loader.checkpoint import (
    Checkpoint,
    check_checkpoint,
    check_count,
    check_optional_count,
    parse_source_layout,
)
from streamshard.loader.loader_plan import LoaderPlan
from streamshard.loader.merge import Merge
from streamshard.loader.position import Position
from streamshard.loader.rebatch import ShuffleArrays
from streamshard.order.ids import create_ids, get_ordinals, get_partitions, get_workers
from streamshard.order.partitioning import Layout
from streamshard.order.progress import ALL, Progress
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS, Keys, concatenate_keys, create_origin
from streamshard.pipeline.state import InputState, LayoutSegment, State, wrap_state
from streamshard.pipeline.state_codec import decode_integers, decompress_text
from streamshard.pipeline.stream import Node
from streamshard.sources.source import encode_progress
from streamshard.stages.batch import Batcher, SingleItems, create_uncollated_keys
from streamshard.stages.repeat import Repeat
from streamshard.stages.shuffle import Shuffle


@dataclass(frozen=True)
class _ReaderRecord:
    progress: Progress
    """With partitions numbered across all repetitions."""
    layout: Layout
    repetition: int | None = None
    shuffled_count: int = 0
    emitted_count: int = 0


def migrate_cursor(cursor: dict[str, Any], loader_plan: LoaderPlan, context: Context) -> Checkpoint:
    segment, history = (
        _convert_segment(cursor["stint"], loader_plan),
        [_convert_segment(item, loader_plan) for item in cursor["history"]],
    )
    repetition, repetition_step = map(check_count, cursor["lap"])
    position = Position(
        check_count(cursor["epoch"], 1 << 63),
        check_count(cursor["step"]),
        bool(cursor["ended"]),
        repetition,
        repetition_step,
        tuple(history),
        check_optional_count(cursor["limit"], 1 << 63),
        check_optional_count(cursor["digest"], 1 << 64),
    )
    rank, layout = check_count(cursor["rank"]), segment.sources[""].layout
    if cursor["record"] is not None:
        origin = create_origin(len(history), rank)
        state = _convert_record(cursor["record"], loader_plan, layout, origin, cursor["steps_are"][0])
        needs_consumed_samples = loader_plan.tail == "pad" and not any(map(decompress_text, cursor["record"]["held"]))
        if not (
            needs_consumed_samples
            and repetition_step + 1 == loader_plan.count_steps(replace(context, history=position.history))
        ):
            position = replace(position, state=state)
    if layout == context.layout and not history:  # Version 1 did not record the layouts of nested datasets.
        segment = segment._replace(sources={**loader_plan.plan.get_source_layouts(context), **segment.sources})
    step_config = dict(zip(loader_plan.get_step_config(), cursor["steps_are"], strict=True))
    counts = None if cursor["given"] is None else list(map(check_count, cursor["given"]))
    structure, ranks_per_node = describe_structure(loader_plan.template), check_count(cursor.get("ranks_per_node", 0))
    return check_checkpoint(Checkpoint(position, rank, segment, step_config, structure, counts, ranks_per_node))


def _convert_segment(stint: dict[str, Any], loader_plan: LoaderPlan) -> LayoutSegment:
    blocks = stint["blocks"] and [stint["blocks"]["length"], stint["blocks"]["lanes"]]
    source = parse_source_layout([stint["layout"][name] for name in ("ranks", "workers", "batch")], blocks)
    records = [_ReaderRecord(_convert_progress(progress), source.layout) for progress in stint["progress"]]
    larger, smaller = map(check_count, stint["taken"])
    return LayoutSegment(
        {"": source}, tuple(_create_state(loader_plan.plan.root, record) for record in records), (larger, smaller)
    )


def _unpack_ids(text: str) -> np.ndarray:
    return decode_integers(decompress_text(text))


def _unpack_set(saved: list[Any]) -> tuple[int, np.ndarray]:
    """Return the floor of a set of integers, and which of the integers from there on it contains."""
    floor, bitmap = saved
    return check_count(floor), np.trim_zeros(np.unpackbits(np.frombuffer(decompress_text(bitmap), np.uint8)), "b") > 0


def _convert_progress(saved: dict[str, Any]) -> Progress:
    finished_count, is_finished = _unpack_set(saved["finished"])
    unread_ids = _unpack_ids(saved["again"])
    pending_ids, cursors = [create_ids(0, get_partitions(unread_ids), get_ordinals(unread_ids))], {}
    for partition, ordinals in saved["started"].items():
        floor, is_read = _unpack_set(ordinals)
        cursors[int(partition)] = floor + len(is_read)
        pending_ids.append(create_ids(0, int(partition), floor + np.flatnonzero(~is_read)))
    cursors.update(dict.fromkeys((finished_count + np.flatnonzero(is_finished)).tolist(), ALL))
    return Progress(finished_count, cursors, np.unique(np.concatenate(pending_ids)))


def _select_partitions(progress: Progress, first: int, count: int) -> Progress:
    """Return the progress of `count` partitions from `first` on, numbered from 0."""
    cursors = {
        partition - first: cursor
        for partition, cursor in progress.cursors.items()
        if first <= partition < first + count
    }
    partitions = get_partitions(progress.pending_ids)
    is_selected = (first <= partitions) & (partitions < first + count)
    pending_ids = create_ids(0, partitions[is_selected] - first, get_ordinals(progress.pending_ids[is_selected]))
    return Progress(min(max(progress.finished_count - first, 0), count), cursors, pending_ids)


def _count_partitions(node: Node, layout: Layout) -> int:
    """Return the partitions in one repetition of the node's source."""
    source = next(node.iterate_nodes()).stage
    return ALL if source.is_infinite else source.count_partitions(layout)


def _create_state(node: Node, record: _ReaderRecord, repetition: int = 0) -> State:
    stage = node.stage
    if not node.parents:
        count = _count_partitions(node, record.layout)
        return State(encode_progress(_select_partitions(record.progress, repetition * count, count)), {})
    if not isinstance(stage, Repeat):
        is_current_buffer = isinstance(stage, Shuffle) and repetition == record.repetition
        counters = {"emitted_count": record.shuffled_count} if is_current_buffer else {}
        return wrap_state(_create_state(node.parents[0], record, repetition), **counters)
    progress, count = record.progress, _count_partitions(node, record.layout)
    first = progress.first_unfinished // count if record.repetition is None else record.repetition
    last = max(first, max([progress.finished_count, *progress.cursors]) // count)
    inputs = {label: InputState(_create_state(node.parents[0], record, label)) for label in range(first, last + 1)}
    return State({"repetition": first, "emitted_count": record.emitted_count}, inputs)


def _convert_record(
    saved: dict[str, Any], loader_plan: LoaderPlan, layout: Layout, origin: int, batch_size: int
) -> InputState:
    if len(saved["workers"]) != layout.worker_count:
        raise ValueError(f"its record has {len(saved['workers'])} workers, and its layout {layout.worker_count}")
    root, readers = loader_plan.plan.root, {}
    batched_ids, sizes, full_tail_ids, remainder_ids = map(_unpack_ids, saved["held"])
    if sizes.sum() != len(batched_ids) or (sizes < 1).any():
        raise ValueError(
            f"its record has {len(batched_ids):,} batched samples, and batch sizes that sum to {sizes.sum():,}"
        )
    limit = loader_plan.plan.looping.limit
    for worker, (progress, repetition, shuffled_count, emitted_count, is_exhausted) in enumerate(saved["workers"]):
        emitted_count = limit if is_exhausted and limit else check_count(emitted_count)
        record = _ReaderRecord(
            _convert_progress(progress), layout, check_count(repetition), check_count(shuffled_count), emitted_count
        )
        readers[worker] = InputState(_create_state(root, record), is_exhausted=bool(is_exhausted))

    def create_keys(ids: np.ndarray, full_count: int | None = None) -> Keys:
        keys = _create_keys(root, Keys.create(ids, origin), layout, batch_size, full_count)
        return keys.annotate(get_workers(keys.ids)) if len(ids) else NO_KEYS

    tail_ids = np.concatenate((full_tail_ids, remainder_ids))
    batches = map(create_keys, np.split(batched_ids, np.cumsum(sizes)[:-1]))
    pending = concatenate_keys([create_keys(tail_ids, len(full_tail_ids)), *batches])
    merge = State({"next_worker": check_count(saved["turn"], layout.worker_count)}, readers)
    return _attach_loader_stages(loader_plan.template, merge, pending, check_count(saved["used"]))


def _create_keys(node: Node, samples: Keys, layout: Layout, batch_size: int, full_count: int | None) -> Keys:
    """Return the keys that `node` gives a batch of these samples or, with `full_count`, the uncollated samples."""
    if not node.parents or not len(samples):
        return samples
    keys = _create_keys(node.parents[0], samples, layout, batch_size, full_count)
    if isinstance(node.stage, Repeat):
        return keys.annotate(get_partitions(keys.ids) // _count_partitions(node, layout))
    if isinstance(node.stage, SingleItems):
        return keys.annotate(int(full_count is not None))
    if not isinstance(node.stage, Batcher):
        return keys
    return Keys.create_groups([keys], 0) if full_count is None else create_uncollated_keys(keys, batch_size, full_count)


def _attach_loader_stages(node: Node, merge: State, pending: Keys, consumed_count: int) -> InputState:
    """The samples that the training process had received are pending directly after the merge."""
    if isinstance(node.stage, Merge):
        return InputState(merge, (pending,))
    counters = {"emitted_count": consumed_count} if isinstance(node.stage, ShuffleArrays) else {}
    return InputState(State(counters, {0: _attach_loader_stages(node.parents[0], merge, pending, consumed_count)}))
