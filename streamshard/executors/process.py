"""Running readers in worker processes, as the training process sees them."""

import multiprocessing
import multiprocessing.sharedctypes
import os
import sys
import weakref
from collections import deque
from contextlib import nullcontext, suppress
from time import monotonic
from typing import Any

from streamshard.children import get_default_start_context
from streamshard.executors import forks
from streamshard.executors.connection import Connection
from streamshard.executors.executor import (
    Failure,
    Reply,
    WorkerRequest,
    WorkerSettings,
    WorkerTraceback,
    create_timeout_error,
)
from streamshard.executors.shared_memory import Message, SharedMemoryReader
from streamshard.executors.worker import CONTINUE, STOP, WorkerProcess, fill_unchanged
from streamshard.interrupts import defer_interrupts
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Node

_JOIN_TIMEOUT_SECONDS = 5
_MAX_URL_BYTES = 512

_local_executors: weakref.WeakSet[ProcessExecutor] = weakref.WeakSet()


def _disown_executors() -> None:
    """A forked process's copy of a connection would keep it open after the parent's death."""
    while _local_executors:
        executor = _local_executors.pop()
        executor._processes.clear()
        while executor._connections:
            executor._connections.pop().close()


os.register_at_fork(after_in_child=_disown_executors)


def _end_processes(connections: list[Connection], processes: list[Any]) -> None:
    while connections:
        connections.pop().shutdown()
    try:
        deadline = monotonic() + _JOIN_TIMEOUT_SECONDS
        for process in processes:
            process.join(max(deadline - monotonic(), 0))
    finally:
        while processes:
            if (process := processes.pop()).is_alive():
                process.kill()
                process.join()
    forks.release_finished()


def get_start_context(settings: WorkerSettings) -> Any:
    context = settings.multiprocessing_context or get_default_start_context()
    return multiprocessing.get_context(context) if isinstance(context, str) else context


class ProcessExecutor:
    def __init__(self, root: Node, dataset: Any, settings: WorkerSettings, *, allocates_shared_memory: bool) -> None:
        self._root, self._dataset, self._settings = root, dataset, settings
        self._allocates_shared_memory = allocates_shared_memory
        workers = range(settings.num_workers)
        self._readers = [SharedMemoryReader() for _ in workers]
        self._shard_urls = [multiprocessing.sharedctypes.RawArray("c", _MAX_URL_BYTES) for _ in workers]
        self._processes: list[Any] = []
        self._connections: list[Connection] = []
        self._is_serving = False
        self._messages: list[deque[Message]] = []
        self._states: list[State | None] = []
        self.stats: dict[int, dict[str, Any]] = {}
        _local_executors.add(self)
        weakref.finalize(self, _end_processes, self._connections, self._processes).atexit = False

    @property
    def is_inherited(self) -> bool:
        return self not in _local_executors

    def start(self, requests: list[WorkerRequest]) -> None:
        for worker in range(len(self._connections)):
            while self._receive_batch(worker) is not STOP:  # What it had sent ahead for the previous request.
                pass
        for reader in self._readers:
            reader.release_all_unused()
        self._messages, self._states, self.stats = [deque() for _ in requests], [None] * len(requests), {}
        if not self._processes:
            context = requests[0].context
            self._start_processes(derive_seed(context.seed, context.epoch, context.rank.rank, purposes.WORKERS) >> 2)
        self._is_serving = True
        for connection, request in zip(self._connections, requests):
            with suppress(ConnectionError):  # The first receive reports it.
                connection.send(request)

    def _start_processes(self, seed: int) -> None:
        settings, context = self._settings, get_start_context(self._settings)
        for worker, reader in enumerate(self._readers):
            parent_end, child_end = Connection.create_pair()
            self._connections.append(parent_end)
            target = WorkerProcess(
                worker,
                settings.num_workers,
                seed + worker,
                self._root,
                self._dataset,
                settings.worker_init_fn,
                settings.prefetch_factor or 2,
                self._allocates_shared_memory,
                reader.arena,
                child_end,
                self._shard_urls[worker],
            )
            process = context.Process(target=target.run, daemon=True)
            # Any other start method may wait for the worker, and so must stay interruptible.
            with defer_interrupts() if context.get_start_method() == "fork" else nullcontext():
                try:
                    process.start()
                finally:
                    child_end.close()
                self._processes.append(process)

    def receive(self, worker: int) -> Reply:
        messages, reader = self._messages[worker], self._readers[worker]
        if not messages:
            for any_reader in self._readers:
                any_reader.release_unreferenced()
            batch, self.stats[worker] = self._receive_batch(worker)
            messages.extend(Message(*fields) for fields in batch)
        reply = reader.read(messages.popleft())
        if not messages:
            reader.release_unreferenced()  # What was copied out of shared memory.
            with suppress(ConnectionError):  # What a dead worker has sent is still valid.
                self._connections[worker].send(CONTINUE)
        if isinstance(reply, Failure):
            raise reply.error from WorkerTraceback("\n" + reply.trace)
        if reply.state is None:
            return reply
        state = self._states[worker] = fill_unchanged(reply.state, self._states[worker])
        return Reply(reply.chunk, state)

    def estimate_next_size(self, worker: int) -> int:
        if messages := self._messages[worker]:
            return messages[0].size
        return sys.maxsize if self._connections[worker].has_message() else 0

    def _receive_batch(self, worker: int) -> Any:
        process, timeout, start = self._processes[worker], self._settings.timeout, monotonic()

        def is_alive() -> bool:
            if timeout and monotonic() - start > timeout:
                raise create_timeout_error(worker, timeout, self._shard_urls[worker].value.decode(errors="replace"))
            return process.is_alive()

        try:
            return self._connections[worker].receive(is_alive)
        except ConnectionError:
            process.join(1)
            raise RuntimeError(
                f"The loader's worker {worker} (pid {process.pid}) exited unexpectedly, with code {process.exitcode}. "
                "-9 means that it was killed, most often for lack of memory."
            ) from None

    def stop(self, *, terminate: bool = False) -> None:
        was_serving, self._is_serving, self._messages = self._is_serving, False, []
        if terminate or not self._settings.persistent_workers:
            _end_processes(self._connections, self._processes)
        elif was_serving:
            for connection in self._connections:
                with suppress(ConnectionError):  # The next request reports it.
                    connection.send(STOP)
