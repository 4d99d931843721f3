"""From the argument of `load_state_dict` to the schedule and the position at which a loader continues."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from streamshard.datasets.identity import adopt_seeds, check_and_adopt, check_version, read_options
from streamshard.datasets.version1_identity import check_version1_identity
from streamshard.distributed.channel import Channel
from streamshard.errors import StateError
from streamshard.loader.changed_mix import restore_changed_mix
from streamshard.loader.checkpoint import parse_checkpoint, read_cursor, report_damage
from streamshard.loader.migration import migrate_cursor
from streamshard.loader.position import Position
from streamshard.loader.repetition import compute_config_fingerprint
from streamshard.loader.restore import restore_position
from streamshard.loader.schedule import Schedule
from streamshard.pipeline.nesting import PlanOptions

States = dict[str, Any] | Sequence[dict[str, Any]]


class LoadedState:
    """A state that no iteration has used up yet.

    Args:
        states: One rank's state, or the states of all ranks.
        rank: This process's data-parallel rank.
        compile_schedule: Compiles the loader with the options that the states record.
        sync_timeout: The seconds for which `count_votes` waits for the other ranks.
    """

    def __init__(
        self, states: States, rank: int, compile_schedule: Callable[[PlanOptions], Schedule], sync_timeout: float
    ) -> None:
        state_list = list(states) if isinstance(states, Sequence) else [states]
        self.schedule, self.position = _restore_states(state_list, rank, compile_schedule)
        self._vote = self._post_vote(sync_timeout)
        self._is_exhausted = False

    def consume(self, start: Position, *, is_empty: bool) -> LoadedState | None:
        """Record an iteration from `start`, and return the state if it also applies to the next one.

        An empty iteration may have been a peek. The loop that follows must then not repeat the saved epoch.
        """
        if start.epoch < self.position.epoch and not self._is_exhausted:
            message = f"The loaded state is of epoch {self.position.epoch}, so epoch {start.epoch} begins afresh."
            warnings.warn(message, stacklevel=5)
        if not is_empty or self._is_exhausted or start.epoch != self.position.epoch:
            return None
        self.position, self._is_exhausted = replace(self.position, is_finished=True), True
        return self

    def _post_vote(self, sync_timeout: float) -> Channel | None:
        """Ranks that send one another batches must all replay if one has to."""
        position, loader_plan = self.position, self.schedule.loader_plan
        context = self.schedule.create_context(position)
        if not position.repetition_step or position.is_finished or not loader_plan.needs_balancing(context):
            return None
        config = "the state of " + compute_config_fingerprint(loader_plan, context, position.repetition_step)
        vote = Channel(context.rank, config, sync_timeout)
        vote.post(0, "replay", "yes" if position.state is None else "")
        vote.count_iteration()
        return vote

    def count_votes(self) -> None:
        """Wait for the other ranks to load their states, and choose a replay if one of them needs it."""
        vote, self._vote = self._vote, None
        if vote is not None:
            if vote.gather(0, "replay", "to load their states"):
                self.position = replace(self.position, state=None)
            vote.close(has_left_early=False)


def _restore_states(
    states: list[dict[str, Any]], rank: int, compile_schedule: Callable[[PlanOptions], Schedule]
) -> tuple[Schedule, Position]:
    if not states:
        raise StateError("The list of states is empty.")
    if len(versions := set(map(check_version, states))) > 1:
        raise StateError(f"The states have the different format versions {sorted(versions)}.")
    with report_damage():
        cursors = list(map(read_cursor, states))
        local_cursor = next((cursor for cursor in cursors if cursor["rank"] == rank), cursors[0])
        options = PlanOptions(is_version1=True) if versions == {1} else read_options(local_cursor)
    schedule = compile_schedule(options)
    plan = schedule.loader_plan.plan
    with report_damage():
        if versions == {1}:
            adopt_seeds(plan, local_cursor["seeds"][:1])
            context = schedule.create_context(Position(0))
            for cursor in cursors:
                check_version1_identity(cursor, plan)
            checkpoints = [migrate_cursor(cursor, schedule.loader_plan, context) for cursor in cursors]
        else:
            is_mix_changed = [check_and_adopt(cursor, plan) for cursor in (*cursors, local_cursor)][-1]
            checkpoints = list(map(parse_checkpoint, cursors))
    if versions != {1} and is_mix_changed:
        return schedule, restore_changed_mix(checkpoints, schedule)
    return schedule, restore_position(checkpoints, schedule)
