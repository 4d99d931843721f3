"""Workers and their memory when a loader is forked, is garbage-collected, or reads samples of uneven size."""

import gc
import multiprocessing
import os
import pickle
import socket
import threading
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import streamshard as ss
from streamshard.executors.connection import Connection
from streamshard.executors.shared_memory import SharedMemoryReader, SharedMemoryWriter
from tests.shards import write_shards

FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def array_dataset(tmp_path_factory):
    def create_array_sample(n):
        return {"__key__": f"{n}", "cls": n, "npy": np.full(20_000, n, np.int32)}

    return ss.WebDataset(
        write_shards(tmp_path_factory.mktemp("arrays"), [60, 60], sample_factory=create_array_sample)
    ).decode()


def check_full_epoch(loader):
    batches = list(loader)
    # In numpy, since torch's threads hang in a forked process.
    assert all((batch["npy"].numpy() == batch["cls"].numpy()[:, None]).all() for batch in batches)
    assert sorted(int(n) for batch in batches for n in batch["cls"]) == list(range(120))


def run_in_fork(function):
    child = FORK.Process(target=function)
    child.start()
    child.join()
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


@pytest.mark.parametrize("persistent", [False, True])
def test_forked_process_gets_separate_workers_and_memory(array_dataset, persistent):
    def read_another_epoch():
        retained_batches.clear()
        loader.set_epoch(5)
        check_full_epoch(loader)
        loader.close()
        gc.collect()

    with ss.WebLoader(array_dataset.shuffle(9), 4, num_workers=1, persistent_workers=persistent) as loader:
        retained_batches = list(loader)
        del retained_batches[1:]
        expected = retained_batches[0]["npy"].clone()
        run_in_fork(read_another_epoch)
        assert (retained_batches[0]["npy"] == expected).all()
        check_full_epoch(loader)


def test_closing_an_iterator_in_a_fork_does_not_affect_the_workers(array_dataset):
    with ss.WebLoader(array_dataset, 4, num_workers=1, persistent_workers=True) as loader:
        cycle = [iter(loader)]
        cycle.append(cycle)
        next(cycle[0])
        run_in_fork(lambda: cycle.pop(0).close())
        cycle[0].close()
        check_full_epoch(loader)


def test_blocked_worker_exits_when_its_loader_is_deleted(array_dataset, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    before = set(multiprocessing.active_children())
    loader = ss.WebLoader(array_dataset, 8, num_workers=1, persistent_workers=True)
    next(iter(loader))
    (worker,) = set(multiprocessing.active_children()) - before
    exit_codes, join = [], worker.join
    monkeypatch.setattr(worker, "join", lambda timeout: (join(timeout), exit_codes.append(worker.exitcode)))
    del loader
    assert exit_codes == [0]  # It did not have to be terminated.


def test_worker_send_failure_raises(array_dataset):
    def raise_memory_error(self, message):
        raise MemoryError

    loader = ss.WebLoader(
        array_dataset, 4, num_workers=1, worker_init_fn=lambda _: setattr(Connection, "send", raise_memory_error)
    )
    with pytest.raises(RuntimeError, match=r"exited unexpectedly.* code 1"):
        list(loader)


def test_message_size_is_bounded_when_sample_size_jumps(tmp_path, monkeypatch):
    def create_bytes_sample(n):
        return {"__key__": f"{n}", "bin": bytes(1 if n < 3000 else 1 << 19)}

    def collate(samples):
        if len(samples[0][0]) > 1:
            time.sleep(0.002)
        return samples[0][0]

    sizes, read = [], SharedMemoryReader.read
    monkeypatch.setattr(
        SharedMemoryReader, "read", lambda self, message: sizes.append(message.size) or read(self, message)
    )
    dataset = ss.WebDataset(
        write_shards(tmp_path, [3000, 120], indexed=False, sample_factory=create_bytes_sample)
    ).to_tuple("bin")
    assert sum(1 for _ in ss.WebLoader(dataset, 1, num_workers=1, collate_fn=collate)) == 3120
    assert max(sizes) < 20 << 20


def test_field_dropped_after_batching_releases_its_segment(array_dataset, tmp_path, monkeypatch):
    def allocate_and_record(self, shape, dtype):
        array = allocate(self, shape, dtype)
        (tmp_path / str(array.ctypes.data)).touch()
        return array

    allocate = SharedMemoryWriter.allocate
    monkeypatch.setattr(SharedMemoryWriter, "allocate", allocate_and_record)
    dataset = array_dataset.batched(40).rename(label="cls", keep=False).repeat(20)
    assert sum(1 for _ in ss.WebLoader(dataset, None, num_workers=1, multiprocessing_context=FORK)) == 60
    assert 0 < len(list(tmp_path.iterdir())) < 12


def test_unpickled_worker_socket_ignores_default_timeout():
    parent_connection, worker_connection = Connection.create_pair()
    socket.setdefaulttimeout(0.01)
    try:
        unpickled_connection = pickle.loads(ForkingPickler.dumps(worker_connection))
    finally:
        socket.setdefaulttimeout(None)
    reader = threading.Timer(0.1, parent_connection.receive, [lambda: True])
    reader.start()
    unpickled_connection.send(bytes(4 << 20))
    reader.join()
    assert not parent_connection.has_message()
    for connection in (parent_connection, worker_connection, unpickled_connection):
        connection.close()
