"""Cooperative cancellation of running tasks, which executors do not provide. Tasks are grouped by job id."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor
from contextvars import ContextVar

_current_job: ContextVar[str | None] = ContextVar("job", default=None)
_cancelled_jobs: set[str] = set()
_running_jobs: list[str] = []
_condition = threading.Condition()


def run_task[T, R](job_id: str, task: Callable[[T], R], item: T) -> R:
    """Return `task(item)`, registered under `job_id` so that `cancel_job` can stop it and wait for it."""
    with _condition:
        if job_id in _cancelled_jobs:
            raise CancelledError
        _running_jobs.append(job_id)
    token = _current_job.set(job_id)
    try:
        return task(item)
    finally:
        _current_job.reset(token)
        with _condition:
            _running_jobs.remove(job_id)
            _condition.notify_all()


def iterate_until_cancelled[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, and raise `CancelledError` between two of them once the current job is cancelled."""

    def iterate(job_id: str) -> Iterator[T]:
        for item in items:
            if job_id in _cancelled_jobs:
                raise CancelledError
            yield item

    return iter(items) if (job_id := _current_job.get()) is None else iterate(job_id)


def cancel_job(job_id: str, executor: Executor) -> None:
    """Cancel the tasks of `job_id` in this process and on the workers of a Dask `executor`, and wait for them."""
    _cancel_in_process(job_id)
    # Dask's futures never report that they are running: `cancel` succeeds while the task continues.
    if any(executor_class.__module__ == "distributed.cfexecutor" for executor_class in type(executor).__mro__):
        client = executor._client  # type: ignore[attr-defined]
        # If the scheduler or a worker is unreachable, report the original error instead.
        with contextlib.suppress(Exception):
            if client.status == "running":
                client.run(_cancel_on_dask_worker, job_id, on_error="ignore")


def _cancel_in_process(job_id: str) -> None:
    with _condition:
        _cancelled_jobs.add(job_id)
        _condition.wait_for(lambda: job_id not in _running_jobs)


async def _cancel_on_dask_worker(job_id: str) -> None:
    import asyncio

    await asyncio.to_thread(_cancel_in_process, job_id)  # The worker's event loop must keep sending heartbeats.
