"""Local worker processes that exit with their parent and can be stopped during a task."""

import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, cast

from streamshard.allocator import keep_some_freed_memory
from streamshard.children import get_default_start_context
from streamshard.interrupts import DEFERRED_SIGNALS
from streamshard.storage.process import start_daemon_thread

_CLEANUP_TIMEOUT_SECONDS = 2


class _Terminated(SystemExit):
    pass


class _RecordingContext:
    """A proxy for the multiprocessing `context` that records the processes that it creates."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.processes: list[BaseProcess] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Process(self, *args: Any, **kwargs: Any) -> BaseProcess:
        self.processes.append(self._context.Process(*args, **kwargs))
        return self.processes[-1]


class WorkerPool(ProcessPoolExecutor):
    """A pool of `worker_count` processes that ignore SIGINT, and whose tasks can clean up when they are stopped."""

    def __init__(self, worker_count: int) -> None:
        context = self._recording_context = _RecordingContext(get_default_start_context())
        super().__init__(worker_count, cast(Any, context), initializer=_initialize_worker)
        # A fork server would pass its signal mask to every process that the application starts later.
        self._blocked_signals = [] if context.get_start_method() == "forkserver" else [signal.SIGINT]

    def submit[**P, R](self, task: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Submit `task` with SIGINT blocked. A new worker inherits the mask until it can ignore the signal."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._blocked_signals)
        try:
            return super().submit(task, *args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        """Terminate the workers, giving their tasks time to remove partial files and to end their commands."""
        processes = [process for process in self._recording_context.processes if process.pid is not None]
        # The executor has no public way to unblock its thread if a worker dies while it is sending a result.
        result_writer = self._result_queue._writer  # type: ignore[attr-defined]
        deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
        try:
            self.terminate_workers()
            alive = {process.sentinel: process for process in processes}
            while alive and time.monotonic() < deadline:
                for sentinel in wait(list(alive), 0.1):
                    del alive[cast(int, sentinel)]
                # The signal is repeated because Python misses one that arrives just before a blocking system call.
                for process in alive.values():
                    process.terminate()
        finally:
            for process in processes:
                process.kill()
            result_writer.close()
            for process in processes:
                process.join()


class _SigtermHandler:
    """The SIGTERM handler of a worker. It raises only inside a task, so that the task can clean up.

    An exception between tasks could release the lock of the pool's queue after half a message was read, and the next
    worker would read the rest.
    """

    is_in_task = False
    is_cleaning_up = False

    def terminate(self, *_: object) -> None:
        if not self.is_in_task:
            _exit_worker()
        if not self.is_cleaning_up:  # Further signals arrive during the cleanup.
            self.is_cleaning_up = True
            raise _Terminated(1)

    def handle_unraisable(self, report: sys.UnraisableHookArgs) -> None:
        if report.exc_type is _Terminated:  # A finalizer swallowed it, so the next signal must raise it again.
            self.is_cleaning_up = False
        else:
            sys.__unraisablehook__(report)


_sigterm_handler = _SigtermHandler()


def run_in_pool[T, R](task: Callable[[T], R], item: T) -> R:
    """Return `task(item)` in a worker of a `WorkerPool`."""
    try:
        _sigterm_handler.is_in_task = True
        return task(item)
    finally:
        _sigterm_handler.is_in_task = False
        if _sigterm_handler.is_cleaning_up:
            _exit_worker()  # Otherwise the worker would report the exception and start the next task.


def _exit_worker() -> NoReturn:
    try:
        sys.stdout.flush()  # The output of a user-defined function may explain its error.
    finally:
        os._exit(1)


def _initialize_worker() -> None:
    def watch_parent(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.signal(signal.SIGTERM, _sigterm_handler.terminate)
    sys.unraisablehook = _sigterm_handler.handle_unraisable
    DEFERRED_SIGNALS.add(signal.SIGTERM)
    start_daemon_thread("streamshard-parent", watch_parent, multiprocessing.parent_process())
    gc.freeze()  # A collection would touch, and so copy, every inherited object.
    keep_some_freed_memory()
