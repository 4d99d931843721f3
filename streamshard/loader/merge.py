"""The stage that takes an item from each of a rank's readers in turn."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.executors.executor import WAIT_STAGE_NAME, Executor, RemoteStream, ReplySource, WorkerRequest
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, Rows, Uncollated, interleave_chunks
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS, Keys, interleave_keys
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Stream


@dataclass(frozen=True)
class Readers:
    """The readers of one rank in one repetition. Without an `executor`, the only reader runs in the training thread."""

    contexts: list[Context]
    executor: Executor | None = None
    replies: ReplySource | None = None
    records_state: bool = False


class MergeStream(Stream["Merge"]):
    """The label of an input, and the detail of a key, is the worker. `Uncollated` samples do not use up a turn."""

    def open_parent(self, label: int, state: State) -> Stream[Any]:
        readers, parent = self.stage.readers, self.node.parents[0]
        if readers.replies is None:
            return parent.open(readers.contexts[label], state)
        return RemoteStream(parent, readers.contexts[label], state, readers.replies)

    def restore(self, keys: Keys) -> Chunk:
        readers = self.stage.readers
        workers = range(len(readers.contexts))
        # Any worker can recompute the items of a worker that an earlier layout had.
        labels = keys.get_detail() % len(workers) if len(keys) else np.empty(0, np.int64)
        parent_keys = keys.remove_annotation() if len(keys) else NO_KEYS
        worker_keys = [parent_keys.take(np.flatnonzero(labels == worker)) for worker in workers]
        if readers.executor is not None:
            readers.executor.start([self._create_request(worker, worker_keys[worker]) for worker in workers])
        chunks = [self.get_input(worker).restore(worker_keys[worker]) for worker in workers]
        return interleave_chunks(chunks, labels).with_keys(keys) if len(keys) else EMPTY_CHUNK

    def _create_request(self, worker: int, keys: Keys) -> WorkerRequest:
        readers, worker_input = self.stage.readers, self.get_input(worker)
        state, keys = worker_input.get_state().parent, worker_input.get_keys_to_restore(keys)
        return WorkerRequest(readers.contexts[worker], state, keys, readers.records_state)

    def read(self, count: int) -> Chunk | None:
        if not self.inputs:  # A generator stage follows, which restores no input.
            self.restore(NO_KEYS)
        if len(self.inputs) == 1:
            chunk = self.inputs[0].read(count)
            return chunk and chunk.with_keys(chunk.keys.annotate(0))
        worker_count, worker = len(self.inputs), self.counters.get("next_worker", 0)
        for _ in range(worker_count):
            if self.inputs[worker].fill(1):
                return self._read_queued(worker)
            worker = (worker + 1) % worker_count
        return None

    def _read_queued(self, worker: int) -> Chunk:
        """Take turns from `worker` on, until the next worker has no item queued."""
        chunks = {label: worker_input.pop(len(worker_input)) for label, worker_input in self.inputs.items()}
        rows = {label: chunk.to_rows() for label, chunk in chunks.items()}
        counts, items, workers = dict.fromkeys(chunks, 0), [], []
        idle_count = 0
        while idle_count < len(chunks):
            if counts[worker] < len(rows[worker]):
                items.append(rows[worker][counts[worker]])
                workers.append(worker)
                counts[worker], idle_count = counts[worker] + 1, 0
                if type(items[-1]) is Uncollated:
                    continue
            elif self.inputs[worker].is_exhausted:
                idle_count += 1
            else:
                break
            worker = (worker + 1) % len(chunks)
        self.counters["next_worker"] = worker
        used = []
        for label in sorted(chunks):
            keys, count = chunks[label].keys, counts[label]
            if count < len(keys):
                self.inputs[label].push(Rows(rows[label][count:], keys.slice(count)))
            used.append(keys.slice(0, count))
        labels = np.array(workers)
        return Rows(items, interleave_keys(used, labels).annotate(labels))


class Merge(Stage):
    name = WAIT_STAGE_NAME
    stream_type = MergeStream

    def __init__(self, readers: Readers) -> None:
        self.readers = readers

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {worker: part.remove_annotation() for worker, part in keys.split_by_detail().items()}
