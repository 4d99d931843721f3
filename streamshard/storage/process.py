"""Process-local state and threads. Threads, locks, connections and clients must not be used after a fork."""

import os
import queue
import resource
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any

# A child keeps its parent's entries without using them: their finalizers could wait for a lock of another thread.
_process_locals: dict[tuple[int, Hashable], Any] = {}


def get_process_local[T](key: Hashable, factory: Callable[[], T]) -> T:
    """Return this process's object for `key`, which `factory` creates on first use."""
    key = (os.getpid(), key)
    if key in _process_locals:
        return _process_locals[key]
    return _process_locals.setdefault(key, factory())


class ProcessLocalLock:
    """A lock that is released in a forked child, even if a thread of the parent held it during the fork."""

    def __init__(self) -> None:
        self._locks_by_pid: dict[int, threading.Lock] = {}

    def __enter__(self) -> None:
        self._locks_by_pid.setdefault(os.getpid(), threading.Lock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks_by_pid[os.getpid()].release()


def get_max_request_count() -> int:
    """Return the limit on concurrent requests. Each has a socket, and most descriptors are left to the application."""
    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptor_limit == resource.RLIM_INFINITY:
        return 128
    return max(4, min(128, descriptor_limit // 6))


def start_daemon_thread(name: str, function: Callable[..., object], *args: Any) -> threading.Thread:
    """Run `function(*args)` in a new thread called `name`, which does not delay the interpreter's exit."""
    thread = threading.Thread(target=function, args=args, name=name, daemon=True)
    thread.start()
    return thread


def run_task[T](future: Future[T], function: Callable[..., T], args: tuple[Any, ...] = ()) -> None:
    """Complete `future` with the result or the exception of `function(*args)`, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)


class _DaemonThreadPool:
    """A pool of daemon threads. `ThreadPoolExecutor` would finish every queued download before Python could exit."""

    def __init__(self, max_thread_count: int) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unstarted_count = max_thread_count
        self._idle_count = 0

    def submit[T](self, function: Callable[..., T], args: tuple[Any, ...]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, function, args))
        with self._lock:
            self._idle_count -= 1
            if self._idle_count < 0 and self._unstarted_count:
                self._unstarted_count -= 1
                start_daemon_thread("streamshard-io", self._process_tasks)
        return future

    def _process_tasks(self) -> None:
        while True:
            with self._lock:
                self._idle_count += 1
            run_task(*self._tasks.get())


def submit_task[T](function: Callable[..., T], *args: Any) -> Future[T]:
    """Schedule `function(*args)` in this process's I/O thread pool."""
    pool = get_process_local("request pool", lambda: _DaemonThreadPool(get_max_request_count()))
    return pool.submit(function, args)


def run_in_dedicated_thread[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, computed in the same thread for all callers in this process."""
    pool = get_process_local("dedicated thread", lambda: _DaemonThreadPool(1))
    return pool.submit(function, args).result()


def map_concurrently[Item, T](
    function: Callable[[Item], T], items: Sequence[Item], max_concurrency: int = 128
) -> list[T]:
    """Return `function(item)` for each of `items`, with up to `max_concurrency` calls running concurrently.

    No call is still running when this returns or raises an `Exception`. The calling thread also processes items, and
    never waits for a task that has not started, so a thread of the pool can call this without a deadlock.
    """
    results: list[Any] = [None] * len(items)
    remaining_indices = iter(range(len(items)))

    def process_items() -> None:
        try:
            for index in remaining_indices:
                results[index] = function(items[index])
        finally:
            deque(remaining_indices, maxlen=0)  # After a failure, exhausting the iterator stops the other threads.

    futures = [submit_task(process_items) for _ in range(min(max_concurrency, len(items)) - 1)]
    try:
        process_items()
    except Exception:
        _cancel_or_await(futures)
        raise
    if errors := _cancel_or_await(futures):
        raise errors[0]
    return results


def _cancel_or_await(futures: list[Future[None]]) -> list[BaseException]:
    """Cancel the `futures` that have not started, wait for the others, and return their exceptions."""
    errors = [future.exception() for future in futures if not future.cancel()]
    return [error for error in errors if error is not None]
