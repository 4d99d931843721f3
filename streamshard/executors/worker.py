"""What runs in a worker process.

It receives a request for each epoch, and remembers nothing between requests, so persistent workers follow the training
process in everything. Its replies go through a `Connection`, a few messages ahead of the training process.
"""

import gc
import os
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import numpy.ma  # np.unique imports it on its first call, which every new worker would wait for.
import torch
from torch.utils.data._utils import worker as torch_worker

from streamshard.allocator import tune_own_process
from streamshard.executors.connection import Connection
from streamshard.executors.executor import Failure, Reply, WorkerRequest, produce_replies
from streamshard.executors.serialization import serialize
from streamshard.executors.shared_memory import Arena, Message, SharedMemoryWriter
from streamshard.pipeline.rng import seed_global_rng
from streamshard.pipeline.state import State
from streamshard.pipeline.stats import Stats
from streamshard.pipeline.stream import Node

_MAX_BATCH_SECONDS = 0.008
_MAX_BATCH_BYTES = 4 << 20
_MAX_BATCH_LENGTH = 16
"""Sending costs about as much as creating a small reply, so small replies are sent together."""

STOP = None
"""Ends a request, and the worker answers with the same."""
CONTINUE = True
"""Lets a worker send once more."""


@dataclass
class WorkerProcess:
    worker: int
    worker_count: int
    seed: int
    root: Node
    dataset: Any
    initialize: Callable[[int], object] | None
    prefetch_count: int
    allocates_shared_memory: bool
    """False if user code sees the batches: it might keep one, which must then not be in shared memory."""
    arena: Arena
    connection: Connection
    shard_url: Any
    """A shared array of characters, from which the training process learns where a worker is blocked."""
    _parent_pid: int = field(default=0, init=False)
    _is_serving: bool = field(default=False, init=False)
    _initialization_failure: Failure | None = field(default=None, init=False)

    def run(self) -> None:
        with suppress(ConnectionError, KeyboardInterrupt):
            self._set_up()
            while True:
                if isinstance(request := self._receive(), WorkerRequest):
                    self._is_serving = True
                    self._serve(request)
                    self._is_serving = False
                    self.connection.send(STOP)

    def _set_up(self) -> None:
        self._parent_pid = os.getppid()
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with suppress(OSError):  # The name of torch's workers, for `top` and for monitoring tools.
            Path("/proc/self/comm").write_text("pt_data_worker")
        tune_own_process()
        gc.freeze()  # Collections would traverse, and so copy, all that the worker has inherited.
        torch.set_num_threads(1)
        seed_global_rng(self.seed)
        # `get_worker_info` returns this variable, and torch has no public way to set it.
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=self.worker, num_workers=self.worker_count, seed=self.seed, dataset=self.dataset
        )
        try:
            if self.initialize is not None:
                self.initialize(self.worker)
        except Exception as error:
            self._initialization_failure = Failure.create(error)

    def _interrupt(self, *_: object) -> None:
        """A persistent worker survives a Ctrl-C between epochs."""
        if self._is_serving:
            self._is_serving = False
            raise KeyboardInterrupt

    def _receive(self) -> Any:
        return self.connection.receive(lambda: os.getppid() == self._parent_pid)

    def _report_shard(self, url: str) -> None:
        self.shard_url.value = url.encode(errors="replace")[: len(self.shard_url) - 1]

    def _serve(self, request: WorkerRequest) -> None:
        writer, stats = SharedMemoryWriter(self.arena), Stats()
        allocate = writer.allocate if self.allocates_shared_memory else np.empty
        context = replace(request.context, stats=stats, allocate=allocate, report_shard=self._report_shard)
        send_allowance, is_finished = self.prefetch_count, False
        with closing(self._create_messages(request._replace(context=context), writer)) as messages:
            max_length = 1  # The first reply is sent at once.
            while True:
                while is_finished or not send_allowance or self.connection.has_message():
                    if self._receive() is STOP:
                        return
                    send_allowance += 1
                batch, is_finished = _collect_messages(messages, max_length)
                if batch:
                    self.connection.send((batch, stats.to_dict()))
                send_allowance, max_length = send_allowance - 1, min(2 * max_length, _MAX_BATCH_LENGTH)

    def _create_messages(self, request: WorkerRequest, writer: SharedMemoryWriter) -> Any:
        if self._initialization_failure is not None:
            yield writer.write(self._initialization_failure)
            return
        stats, sent_state = request.context.stats, None
        try:
            with closing(produce_replies(self.root, request, _FrozenItem)) as replies:
                for chunk, state in replies:
                    difference = state and omit_unchanged(state, sent_state)
                    message, sent_state = stats.measure("send", writer.write, Reply(chunk, difference)), state
                    del chunk
                    yield message
        except Exception as error:
            yield writer.write(Failure.create(error))


class _FrozenItem:
    """Is unpickled as the value that `item` had when this object was created."""

    def __init__(self, item: Any) -> None:
        self._data = b"".join(serialize(item))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


def _collect_messages(messages: Iterator[Message], max_length: int) -> tuple[list[tuple[Any, ...]], bool]:
    """Return the messages to send together, as tuples, and whether there are no more."""
    batch: list[tuple[Any, ...]] = []
    byte_count, start = 0, perf_counter()
    for message in messages:
        batch.append(tuple(message))
        byte_count += message.size
        # One more message is expected to take as long, and as many bytes, as the average so far.
        growth = 1 + 1 / len(batch)
        is_full = byte_count * growth > _MAX_BATCH_BYTES or (perf_counter() - start) * growth > _MAX_BATCH_SECONDS
        if is_full or len(batch) == max_length:
            return batch, False
    return batch, True


def omit_unchanged(state: State, previous: State | None) -> Any:
    """Return `state` with None for each subtree that is identical in `previous`, such as an idle shuffle buffer."""
    if state is previous:
        return None
    inputs = {}
    for label, input_state in state.inputs.items():
        previous_input = previous.inputs.get(label) if previous else None
        inputs[label] = input_state._replace(
            parent=omit_unchanged(input_state.parent, previous_input and previous_input.parent)
        )
    return State(state.counters, inputs)


def fill_unchanged(difference: State | None, previous: Any) -> State:
    """Invert `omit_unchanged`."""
    if difference is None:
        return previous
    inputs = {}
    for label, input_state in difference.inputs.items():
        previous_input = previous.inputs.get(label) if previous else None
        inputs[label] = input_state._replace(
            parent=fill_unchanged(input_state.parent, previous_input and previous_input.parent)
        )
    return State(difference.counters, inputs)
