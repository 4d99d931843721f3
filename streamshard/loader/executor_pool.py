"""Starting a loader's workers, and keeping them between its iterations."""

from typing import Any

from streamshard.executors.executor import Executor, WorkerSettings
from streamshard.executors.process import ProcessExecutor
from streamshard.executors.thread import ThreadExecutor
from streamshard.loader.position import Position
from streamshard.loader.schedule import Schedule


class ExecutorPool:
    """Holds at most one idle executor, which only the schedule that it ran can use again."""

    def __init__(self) -> None:
        self._idle: tuple[Schedule, Executor] | None = None

    def acquire_processes(self, schedule: Schedule, dataset: Any, settings: WorkerSettings) -> Executor | None:
        """Return an executor of worker processes, or None if `settings.num_workers` is 0."""
        if self._idle is not None and self._idle[0] is schedule and not self._idle[1].is_inherited:
            (_, executor), self._idle = self._idle, None
            return executor
        self.close()
        if not settings.num_workers:
            return None
        plan = schedule.loader_plan.plan
        return ProcessExecutor(plan.root, dataset, settings, allocates_shared_memory=not plan.user_code_sees_batches)

    def release(self, schedule: Schedule, executor: Executor, *, has_failed: bool) -> None:
        is_reusable = not has_failed and self._idle is None and not executor.is_inherited
        executor.stop(terminate=not is_reusable)
        if is_reusable:
            self._idle = schedule, executor

    def close(self) -> None:
        idle, self._idle = self._idle, None
        if idle is not None:
            idle[1].stop(terminate=True)


def create_thread_executor(schedule: Schedule, start: Position, settings: WorkerSettings) -> Executor:
    plan = schedule.loader_plan.plan
    is_looped = plan.is_looped or schedule.looping.repetition_count != 1
    for nested, context in plan.iterate_contexts(schedule.create_context(start)):
        nested.source.prepare_for_threads(context, is_looped=nested.is_looped or is_looped)
    return ThreadExecutor(plan.root, settings)
