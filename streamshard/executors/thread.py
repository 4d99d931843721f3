"""Running readers in threads of the training process."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from streamshard.executors.executor import Reply, WorkerRequest, WorkerSettings, create_timeout_error, produce_replies
from streamshard.pipeline.stats import Stats
from streamshard.pipeline.stream import Node
from streamshard.stages.generator import GeneratorStage
from streamshard.storage.process import start_daemon_thread

_JOIN_TIMEOUT_SECONDS = 5


def check_thread_safety(root: Node) -> None:
    """Raise ValueError if a stage needs the global random generators or a state of its own in each worker."""
    for node in root.iterate_nodes():
        if isinstance(node.stage, GeneratorStage) and node.stage.is_resumable:
            raise ValueError(
                f'With worker_type="thread", all workers would share the state of the stage {node.stage.name}. '
                'Use worker_type="process".'
            )
        for stage, _ in getattr(node.stage, "members", [(node.stage, None)]):
            if stage.uses_global_rng:
                raise ValueError(
                    f'With worker_type="thread", the user-defined code in the stage {stage.name} cannot be seeded, '
                    "because threads share the global random generators. Use random_map(f), which calls "
                    "f(sample, rng); or pass uses_rng=False to the stage, if it needs no random numbers. For a "
                    "collate_fn, write dataset.batched(n, f, uses_rng=False). Any other code needs "
                    'worker_type="process".'
                )


class _Worker:
    def __init__(self, root: Node, request: WorkerRequest, settings: WorkerSettings) -> None:
        self.replies: SimpleQueue[tuple[Reply | BaseException, dict[str, Any]]] = SimpleQueue()
        self.capacity = threading.Semaphore(settings.prefetch_factor or 2)
        self.is_stopped = False
        self.shard_url = ""
        # A daemon, so that a read that blocks does not keep the process from exiting.
        self.thread = start_daemon_thread("streamshard-worker", self._run, root, request, settings.worker_init_fn)

    def _report_shard(self, url: str) -> None:
        self.shard_url = url

    def _run(self, root: Node, request: WorkerRequest, initialize: Callable[[int], object] | None) -> None:
        stats = Stats()
        request = request._replace(context=replace(request.context, stats=stats, report_shard=self._report_shard))
        try:
            if initialize is not None:
                initialize(request.context.reader.worker)
            with closing(produce_replies(root, request)) as replies:
                while self.capacity.acquire() and not self.is_stopped and (reply := next(replies, None)) is not None:
                    self.replies.put((reply, stats.to_dict()))
                    del reply
        except BaseException as error:
            self.replies.put((error, stats.to_dict()))


class ThreadExecutor:
    def __init__(self, root: Node, settings: WorkerSettings) -> None:
        self._root, self._settings, self._pid = root, settings, os.getpid()
        self._workers: list[_Worker] = []
        self.stats: dict[int, dict[str, Any]] = {}

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def start(self, requests: list[WorkerRequest]) -> None:
        self.stats = {}
        self._workers = [_Worker(self._root, request, self._settings) for request in requests]

    def receive(self, worker: int) -> Reply:
        source, timeout = self._workers[worker], self._settings.timeout
        try:
            reply, self.stats[worker] = source.replies.get(timeout=timeout or None)
        except Empty:
            raise create_timeout_error(worker, timeout, source.shard_url) from None
        source.capacity.release()
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def estimate_next_size(self, worker: int) -> int:
        return 0 if self._workers[worker].replies.empty() else sys.maxsize

    def stop(self, *, terminate: bool = False) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.is_stopped = True
            worker.capacity.release()
        for worker in () if self.is_inherited else workers:
            with suppress(RuntimeError):  # The garbage collector may call this in the worker itself, or at shutdown.
                worker.thread.join(_JOIN_TIMEOUT_SECONDS)
