"""Running readers outside the training thread: what threads and processes have in common."""

import pickle
import traceback
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, Rows
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys, concatenate_keys
from streamshard.pipeline.sizes import estimate_size
from streamshard.pipeline.state import InputState, State
from streamshard.pipeline.stream import Input, Node, Stream
from streamshard.storage.urls import redact_url

WAIT_STAGE_NAME = "waiting for workers"
_MAX_SAMPLES_PER_REPLY = 128
_MAX_REPLY_BYTES = 1 << 20
_MAX_REPLY_SECONDS = 1.0
"""User code creates one item at a time. Within these limits, several share the cost of a reply and its state."""


@dataclass(frozen=True)
class WorkerSettings:
    """The keywords of torch's DataLoader that concern workers."""

    num_workers: int = 0
    timeout: float = 0
    worker_init_fn: Callable[[int], object] | None = None
    multiprocessing_context: Any = None
    prefetch_factor: int | None = None
    persistent_workers: bool = False


class WorkerRequest(NamedTuple):
    context: Context
    state: State
    keys: Keys
    """Items to recompute and send first."""
    records_state: bool


class Reply(NamedTuple):
    chunk: Chunk | None
    """None after the last."""
    state: State | None
    """The reader's state after the chunk, if it was requested."""


class WorkerTraceback(Exception):
    """Where in a worker the error that follows was raised."""


class Failure(NamedTuple):
    """An error of a worker process, sent in its position among the replies."""

    error: Exception
    trace: str

    @staticmethod
    def create(error: Exception) -> Failure:
        trace = "".join(traceback.format_exception(error))
        try:
            return Failure(pickle.loads(pickle.dumps(error)), trace)
        except Exception:
            return Failure(RuntimeError(f"{type(error).__name__}: {error}"), trace)


class ReplySource(Protocol):
    def receive(self, worker: int) -> Reply:
        """Return the worker's next reply, or raise its error."""

    def estimate_next_size(self, worker: int) -> int:
        """Return the approximate bytes of the worker's next reply, or 0 if that has not arrived."""


class Executor(ReplySource, Protocol):
    """A set of workers, which serves one request each at a time."""

    stats: dict[int, dict[str, Any]]
    """Each worker's latest `Stats.to_dict`."""

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked process's copy, whose workers are the parent's."""

    def start(self, requests: list[WorkerRequest]) -> None: ...

    def stop(self, *, terminate: bool = False) -> None:
        """End the requests. Persistent workers stay, unless `terminate`."""


def produce_replies(root: Node, request: WorkerRequest, freeze: Callable[[Any], Any] | None = None) -> Generator[Reply]:
    """Run one reader. The chunks and states depend only on the request, so they are the same under any executor.

    `freeze` protects an item from user code that runs before the item is sent. Without it, such items are copied.
    """
    stream = root.open(request.context, request.state)
    with closing(Input(stream, InputState(request.state))) as items:
        items.copies_items = freeze is None and root.may_reuse_items
        restored = items.restore(request.keys)
        if len(request.keys):
            yield Reply(restored, None)
        del restored
        max_item_count = _MAX_SAMPLES_PER_REPLY // request.context.layout.batch_size if root.has_user_code else 1
        item_count = 1  # The first reply is sent at once.
        while True:
            chunk = _read_frozen(items, item_count, freeze) if item_count > 1 else items.read(1)
            item_count = min(2 * item_count, max_item_count)
            yield Reply(chunk, stream.get_state() if request.records_state else None)
            if chunk is None:
                return
            del chunk


def _read_frozen(items: Input, count: int, freeze: Callable[[Any], Any] | None) -> Chunk | None:
    """Read `count` items one by one, or fewer if they are large or slow. Those before an error are returned first."""
    values: list[Any] = []
    key_parts, byte_count, deadline, is_full = [], 0, perf_counter() + _MAX_REPLY_SECONDS, False
    try:
        while not is_full and (chunk := items.read(1)) is not None:
            rows = chunk.to_rows()
            byte_count += estimate_size(rows[0], depth=2) * len(rows)
            is_full = len(values) + len(rows) >= count or byte_count > _MAX_REPLY_BYTES or perf_counter() > deadline
            # The last items are sent before user code runs again.
            values += rows if is_full or freeze is None else map(freeze, rows)
            key_parts.append(chunk.keys)
    except Exception as error:
        if not values:
            raise
        items.parent.deferred_error = error
    return Rows(values, concatenate_keys(key_parts)) if values else None


def create_timeout_error(worker: int, timeout: float, shard_url: str) -> RuntimeError:
    shard = f" It was last reading {redact_url(shard_url)}." if shard_url else ""
    return RuntimeError(f"The loader timed out: worker {worker} sent no batch for {timeout} seconds.{shard}")


class RemoteStream(Stream[Any]):
    """The training thread's view of a reader that an executor runs. Its state is the one sent with the latest chunk."""

    def __init__(self, node: Node, context: Context, state: State, replies: ReplySource) -> None:
        self.node, self.context, self.inputs, self.deferred_error = node, context, {}, None
        self._state, self._replies = state, replies

    def read(self, count: int) -> Chunk | None:
        reply = self.context.stats.measure(WAIT_STAGE_NAME, self._replies.receive, self.context.reader.worker)
        self._state = reply.state or self._state
        return reply.chunk

    def restore(self, keys: Keys) -> Chunk:
        return (self.read(len(keys)) if len(keys) else None) or EMPTY_CHUNK

    def get_state(self) -> State:
        return self._state
