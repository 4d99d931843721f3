"""Where a loader continues from saved states, on their layout or on another."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from streamshard.datasets.identity import describe_structure
from streamshard.errors import StateError
from streamshard.loader.checkpoint import Checkpoint
from streamshard.loader.loader_plan import LoaderPlan
from streamshard.loader.merge import Merge
from streamshard.loader.position import Position
from streamshard.loader.schedule import Schedule
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS
from streamshard.pipeline.repartition import (
    divide_pending,
    get_pending_share,
    has_pending,
    remove_pending,
    rewind_input,
)
from streamshard.pipeline.state import INITIAL_STATE, InputState, State
from streamshard.pipeline.stream import Node

_REMEDY = "Resume on the saved layout, or begin the next epoch with set_epoch and no state."


def restore_position(checkpoints: Sequence[Checkpoint], schedule: Schedule) -> Position:
    """Return where this rank continues, given any one rank's checkpoint or those of all ranks."""
    loader_plan, context = schedule.loader_plan, schedule.create_context(Position(0))
    _check_same(checkpoints, "epochs", [checkpoint.position.epoch for checkpoint in checkpoints])
    _check_same(checkpoints, "layouts", [checkpoint.layout for checkpoint in checkpoints])
    if loader_plan.is_even:
        _check_same(checkpoints, "steps", [checkpoint.position.step for checkpoint in checkpoints])
    by_rank = {checkpoint.rank: checkpoint for checkpoint in checkpoints}
    checkpoint = by_rank.get(context.rank.rank, checkpoints[0])
    position, is_own = checkpoint.position, checkpoint.rank == context.rank.rank
    if any(segment.states for segment in position.history):
        _check_structure(checkpoint, loader_plan)
    if (difference := _describe_difference(checkpoint, loader_plan, context)) is None:
        stage_difference = _describe_stage_difference(checkpoint, loader_plan)
        if is_own and stage_difference is None:
            return position
        digest = position.digest if is_own else None
        return replace(position, digest=digest, state=None, padding_keys=NO_KEYS, stage_difference=stage_difference)
    # Where the old ranks partitioned the data, the progress of all counts. Otherwise each was a separate job.
    rank_count = checkpoint.layout.rank_count
    peers = [by_rank.get(rank) for rank in range(rank_count)] if rank_count > 1 else [checkpoint]
    is_separate = rank_count == 1 and not is_own and not loader_plan.plan.source.splits
    return _change_layout(checkpoint, peers, schedule, context, difference, is_separate)


def _check_same(checkpoints: Sequence[Checkpoint], name: str, values: list[object]) -> None:
    for checkpoint, value in zip(checkpoints, values):
        if value != values[0]:
            raise StateError(
                f"The states are from different {name}: rank {checkpoints[0].rank} has {values[0]}, and rank "
                f"{checkpoint.rank} has {value}. Save them all at the same step."
            )


def _describe_stage_difference(checkpoint: Checkpoint, loader_plan: LoaderPlan) -> str | None:
    if checkpoint.structure == (structure := describe_structure(loader_plan.template)):
        return None
    return f"The state was saved with the stages {checkpoint.structure}, and this loader has {structure}."


def _check_structure(checkpoint: Checkpoint, loader_plan: LoaderPlan) -> None:
    if (difference := _describe_stage_difference(checkpoint, loader_plan)) is not None:
        raise StateError(
            f"{difference} Across a change of layout they must be the same. Use the saved stages, or begin the next "
            "epoch with set_epoch."
        )


def _describe_difference(checkpoint: Checkpoint, loader_plan: LoaderPlan, context: Context) -> str | None:
    """Return the first setting that makes this loader's steps differ from the saved ones, with both values."""
    # Blocks depend on where the shards are, and they may have moved between a disk and a server.
    sources = loader_plan.plan.get_source_layouts(replace(context, history=checkpoint.position.history))
    saved_layout, layout = checkpoint.layout, context.layout
    comparisons = [
        ("number of ranks", saved_layout.rank_count, layout.rank_count),
        ("number of workers", saved_layout.worker_count, layout.worker_count),
        *((name, checkpoint.step_config.get(name), value) for name, value in loader_plan.get_step_config().items()),
        ("number of ranks on each node", checkpoint.ranks_per_node, loader_plan.plan.source.ranks_per_node),
        *(("partitioning", checkpoint.segment.sources.get(path), source) for path, source in sources.items()),
    ]
    for name, saved_value, value in comparisons:
        if saved_value != value:
            return f"The state's {name} is {saved_value!r}, and this loader's is {value!r}."
    return None


def _change_layout(
    checkpoint: Checkpoint,
    peers: Sequence[Checkpoint | None],
    schedule: Schedule,
    context: Context,
    difference: str,
    is_separate: bool,
) -> Position:
    loader_plan, position = schedule.loader_plan, checkpoint.position
    known = [peer for peer in peers if peer is not None]
    is_carried = schedule.carries_state and position.state is not None
    is_finished = (
        position.is_finished if loader_plan.is_even else all(peer and peer.position.is_finished for peer in peers)
    )
    can_change = None not in peers and not is_separate and loader_plan.explain_fixed_layout() is None
    if is_finished and not (is_carried and can_change):
        return Position(position.epoch, position.step, is_finished=True)
    is_unstarted = (
        checkpoint.emitted_counts is None and not position.history and not any(peer.position.step for peer in known)
    )
    if is_unstarted and not (is_carried and can_change):
        return schedule.get_start(position.epoch)
    _check_same(known, "repetitions of the loader", [peer.position.repetition for peer in known])
    has_begun = any(peer.position.repetition_step for peer in known) or not position.can_replay
    if (has_begun or position.history) and checkpoint.ranks_per_node != loader_plan.plan.source.ranks_per_node:
        raise StateError(
            f"The state was saved with {checkpoint.ranks_per_node} ranks on each node, and this job has "
            f"{loader_plan.plan.source.ranks_per_node}. With node_affinity the epoch's order depends on that. {_REMEDY}"
        )
    changed = Position(position.epoch, position.step, is_finished, position.repetition, history=position.history)
    emitted_count = 0
    if has_begun:
        if checkpoint.emitted_counts is not None:
            states, emitted_count = _compute_reader_states(checkpoint, peers, schedule)
        else:
            rank_states = _rewind_ranks(checkpoint, [None] if is_separate else peers, loader_plan, difference)
            reader_states = [
                state
                for rank_state in rank_states
                for state in _get_reader_states(loader_plan.template, rank_state, checkpoint)
            ]
            states, emitted_count = (
                tuple(remove_pending(state.parent) for state in reader_states),
                _count_emitted(reader_states, loader_plan),
            )
            state = _divide_state(loader_plan.template, rank_states, reader_states, context)
            changed = replace(changed, state=state, can_replay=not any(map(has_pending, rank_states)))
        changed = replace(changed, history=(*position.history, checkpoint.segment._replace(states=states)))
    return replace(changed, item_limit=_compute_item_limit(checkpoint, emitted_count, loader_plan, context))


def _compute_reader_states(
    checkpoint: Checkpoint, peers: Sequence[Checkpoint | None], schedule: Schedule
) -> tuple[tuple[State, ...], int]:
    """Return the old readers' states of a seekable pipeline, unless its segment suffices, and their item count."""
    # A new layout often comes with a new batch size and epoch length, but the old ones determine the progress.
    plan = schedule.loader_plan.plan.resize(checkpoint.step_config["batch size"], checkpoint.step_config["with_epoch"])
    is_in_step = all(peer.emitted_counts == checkpoint.emitted_counts for peer in peers if peer)
    if not is_in_step and None in peers:
        raise StateError("The ranks had taken different numbers of steps. Pass the list of all their states.")
    counts = [(peer or checkpoint).emitted_counts or [] for peer in peers]
    total = sum(map(sum, counts))
    if plan.source.is_infinite or (is_in_step and not plan.is_looped):
        return (), total
    if not plan.is_counted:
        _check_structure(checkpoint, schedule.loader_plan)
    old_context = replace(schedule.create_context(checkpoint.position), layout=checkpoint.layout)
    readers = checkpoint.layout.iterate_readers()
    return tuple(
        plan.compute_state(replace(old_context, reader=reader), counts[reader.rank][reader.worker])
        for reader in readers
    ), total


def _rewind_ranks(
    checkpoint: Checkpoint, peers: Sequence[Checkpoint | None], loader_plan: LoaderPlan, difference: str
) -> list[InputState]:
    if (cause := loader_plan.explain_fixed_layout()) is not None:
        raise StateError(f"{difference} This pipeline cannot change its layout within an epoch: {cause}. {_REMEDY}")
    if any(peer.position.state is None and peer.position.repetition_step for peer in peers if peer):
        raise StateError(
            f"{difference} The state has no positions of its stages, so it resumes only by replay. {_REMEDY}"
        )
    if None in peers:
        raise StateError(
            f"{difference} Each rank of this pipeline knows only its own progress: save every rank's state_dict(), as "
            "gather_state_dict() does, and pass the list of them to load_state_dict."
        )
    _check_structure(checkpoint, loader_plan)
    states = [peer.position.state or InputState(INITIAL_STATE) for peer in peers if peer]
    return [rewind_input(loader_plan.template, state) for state in states]


def _get_reader_states(node: Node, state: InputState, checkpoint: Checkpoint) -> list[InputState]:
    while not isinstance(node.stage, Merge):
        node, state = node.parents[0], state.parent.get_input()
    return [state.parent.get_input(worker) for worker in range(checkpoint.layout.worker_count)]


def _divide_state(
    node: Node, rank_states: list[InputState], reader_states: list[InputState], context: Context
) -> InputState:
    """Divide the pending items of the loader's stages among the ranks, and those of the dataset's among the readers."""
    layout, rank = context.layout, context.reader.rank
    if isinstance(node.stage, Merge):
        first_reader = rank * layout.worker_count
        workers = range(layout.worker_count)
        inputs = {
            worker: divide_pending(reader_states, first_reader + worker, layout.reader_count) for worker in workers
        }
    else:
        inputs = {
            0: _divide_state(
                node.parents[0], [state.parent.get_input() for state in rank_states], reader_states, context
            )
        }
    return InputState(State({}, inputs), get_pending_share(rank_states, rank, layout.rank_count))


def _count_emitted(reader_states: list[InputState], loader_plan: LoaderPlan) -> int:
    """Return how many items the readers have emitted toward the dataset's `with_epoch`."""
    if loader_plan.plan.looping.limit is None:
        return 0
    for _ in range(loader_plan.plan.find_dataset_node()[1]):
        reader_states = [state.parent.get_input() for state in reader_states]
    return sum(state.parent.counters.get("emitted_count", 0) for state in reader_states)


def _compute_item_limit(
    checkpoint: Checkpoint, emitted_count: int, loader_plan: LoaderPlan, context: Context
) -> int | None:
    """Return the `with_epoch` limit of each reader after a layout change, or None to keep the configured limit.

    `emitted_count` is the number of items emitted by all readers of the saved layout.
    """
    position, plan = checkpoint.position, loader_plan.plan
    old_limit = checkpoint.step_config["with_epoch"] if position.item_limit is None else position.item_limit
    if old_limit is None or not (emitted_count or position.history):
        return None
    old_item_size = checkpoint.layout.batch_size if plan.batches_in_dataset else 1
    remaining_samples = max(old_limit * checkpoint.layout.reader_count - emitted_count, 0) * old_item_size
    return min(-(-remaining_samples // (context.layout.reader_count * plan.item_size)), sys.maxsize)
