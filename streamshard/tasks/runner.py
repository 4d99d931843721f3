"""Running tasks on an executor, with a bounded number in flight and a progress bar."""

import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import SimpleQueue

from tqdm import tqdm

from streamshard.interrupts import defer_interrupts
from streamshard.storage.urls import get_scheme
from streamshard.tasks.cancellation import cancel_job, run_task
from streamshard.tasks.pool import WorkerPool, run_in_pool

_MAX_PENDING_ON_EXECUTOR = 1024


class _ProgressBar(tqdm):
    monitor_interval = 0  # Disable the monitor thread, because this process forks.


_ProgressBar.set_lock(threading.RLock())  # The default is a named semaphore, which a killed process leaves behind.


@dataclass(frozen=True)
class Runner:
    """Runs tasks on `executor`, at most `max_pending` at a time, and shows progress bars if `progress` is true."""

    executor: Executor | None
    """None runs the tasks in this process."""
    max_pending: int
    progress: bool

    def create_progress_bar(self, label: str, unit: str, total: int | None = None) -> tqdm:
        """Return a progress bar called `label` that counts `unit` up to `total`."""
        return _ProgressBar(desc=label, unit=f" {unit}", total=total, disable=not self.progress)

    def map_shards[T, R](self, label: str, task: Callable[[T], R], items: list[T]) -> list[R]:
        """Return `task(item)` for each of `items`, with a progress bar called `label` that counts shards."""
        with self.create_progress_bar(label, "shards", len(items)) as progress_bar:
            return self.map(task, items, lambda _: progress_bar.update())

    def map[T, R](self, task: Callable[[T], R], items: Iterable[T], on_result: Callable[[R], object]) -> list[R]:
        """Return `task(item)` for each of `items`, in order. `on_result` is called with each result as it arrives."""
        indexed_items = enumerate(items)
        executor = self.executor
        job_id = uuid.uuid4().hex
        results: dict[int, R] = {}
        if executor is None:
            for index, item in indexed_items:
                results[index] = task(item)
                on_result(results[index])
            return list(results.values())
        run = partial(run_in_pool, task) if isinstance(executor, WorkerPool) else partial(run_task, job_id, task)
        pending: dict[Future[R], int] = {}
        # Ctrl-C in `wait` or in a future's method can leave the future locked, which deadlocks the executor.
        completed: SimpleQueue[Future[R]] = SimpleQueue()
        try:
            while True:
                for index, item in islice(indexed_items, self.max_pending - len(pending)):
                    with defer_interrupts():
                        future = executor.submit(run, item)
                        pending[future] = index
                        future.add_done_callback(completed.put)
                if not pending:
                    return [results[index] for index in range(len(results))]
                future = completed.get()
                with defer_interrupts():
                    results[pending.pop(future)] = result = future.result()
                on_result(result)
        except BaseException as error:
            # No task may write after this call returns. For a `WorkerPool`, `open_runner` ensures that.
            if not isinstance(executor, WorkerPool):
                started = [future for future in reversed(pending) if not future.cancel()]
                cancel_job(job_id, executor)
                wait(started)
            if isinstance(error, BrokenExecutor):
                raise ChildProcessError(
                    "A worker process was killed, possibly because memory ran out. Run this again with fewer workers."
                ) from None
            raise


@contextlib.contextmanager
def open_runner(
    executor: Executor | None, workers: int | None, progress: bool, output_urls: Iterable[str] = ()
) -> Iterator[Runner]:
    """Yield a `Runner`, and stop its local processes at the end of the block.

    Args:
        executor: The executor for the tasks, or None for local processes.
        workers: The number of local processes. None is one for each core, up to 32.
        progress: Whether to show progress bars.
        output_urls: The URLs that the tasks write to. fsspec's memory:// exists only in this process, so such tasks run
            here.
    """
    if workers is not None and (workers < 1 or executor is not None):
        raise ValueError(f"workers={workers} must be at least 1, and must be None if executor is passed.")
    workers = workers or min(os.process_cpu_count() or 1, 32)
    if "memory" in map(get_scheme, output_urls):
        executor, workers = None, 1
    if executor is not None or workers == 1:
        yield Runner(executor, _MAX_PENDING_ON_EXECUTOR, progress)
        return
    with WorkerPool(workers) as pool:
        try:
            runner = Runner(pool, 2 * workers, progress)
            runner.map(int, [0], id)  # Fork now, while this process is small and has started no threads.
            yield runner
        except BaseException:
            pool.stop()
            raise
