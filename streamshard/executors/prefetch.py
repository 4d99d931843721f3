"""Pinning and copying the next batch in a thread, while the training loop works on the current one.

Only a reply that a worker has already sent is received early, and by the training thread, so the other thread never
waits for a worker. No state knows of a reply until its turn.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from streamshard.executors.executor import Reply, ReplySource
from streamshard.pipeline.chunks import Rows, Uncollated

_MIN_PREFETCHED_BYTES = 1 << 20


class Prefetcher:
    def __init__(self, replies: ReplySource, worker_count: int, prepare: Callable[[Any], Any]) -> None:
        self._replies, self._prepare = replies, prepare
        self._active_workers = deque(range(worker_count))
        self._futures: dict[int, Future[Reply]] = {}
        self._thread = ThreadPoolExecutor(1, "streamshard-pin")

    def receive(self, worker: int) -> Reply:
        future = self._futures.pop(worker, None)
        reply = self._replies.receive(worker) if future is None else future.result()
        self._active_workers.remove(worker)
        if reply.chunk is not None:
            self._active_workers.append(worker)
            next_worker = self._active_workers[0]
            if not self._futures and self._replies.estimate_next_size(next_worker) >= _MIN_PREFETCHED_BYTES:
                self._futures[next_worker] = self._prefetch(next_worker)
        return reply

    def estimate_next_size(self, worker: int) -> int:
        return self._replies.estimate_next_size(worker)

    def _prefetch(self, worker: int) -> Future[Reply]:
        try:
            return self._thread.submit(self._prepare_reply, self._replies.receive(worker))
        except Exception as error:  # It is raised in its turn.
            failed: Future[Reply] = Future()
            failed.set_exception(error)
            return failed

    def _prepare_reply(self, reply: Reply) -> Reply:
        if reply.chunk is None:
            return reply
        items = [item if type(item) is Uncollated else self._prepare(item) for item in reply.chunk.to_rows()]
        return reply._replace(chunk=Rows(items, reply.chunk.keys))

    def close(self) -> None:
        self._thread.shutdown()
        self._futures.clear()
