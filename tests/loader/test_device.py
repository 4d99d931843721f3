"""The behaviour of `device=` that can be checked without a GPU. The rest is in tests/gpu."""

import threading
import time

import numpy as np
import pytest
import torch

import streamshard as ss
from streamshard.executors.device import DeviceTransfer
from streamshard.loader import web_loader
from tests.loader.batch_kinds import BATCH_TYPES
from tests.shards import collect_batches, flatten, get_labels, write_shards


def test_cpu_device_does_not_change_batches(indexed):
    dataset = ss.WebDataset(indexed).decode()
    assert collect_batches(ss.WebLoader(dataset, 8, device="cpu", pin_memory=True)) == collect_batches(
        ss.WebLoader(dataset, 8)
    )


def test_tensors_are_moved_and_text_is_not(indexed):
    batch = next(iter(ss.WebLoader(ss.WebDataset(indexed).decode(), 8, device="meta")))
    assert batch["cls"].is_meta and batch["json"]["n"].is_meta and batch["txt"][0] == "text 0"


@pytest.mark.parametrize("batch_type", BATCH_TYPES)
def test_every_batch_type_is_moved_without_modifying_the_original(indexed, batch_type):
    create_batch, get_tensor = BATCH_TYPES[batch_type]
    original = create_batch(torch.ones(4, 3))
    batch = next(iter(ss.WebLoader(ss.WebDataset(indexed), 4, collate_fn=lambda _: original, device="meta")))
    assert type(batch) is type(original) and get_tensor(batch).is_meta and get_tensor(original).is_cpu


def test_rebatch_keeps_tensors_on_their_device(indexed):
    loader = ss.WebLoader(ss.WebDataset(indexed).decode().to_tuple("cls"), 8)
    batches = list(loader.map(lambda batch: (batch[0], batch[0][:, None].to("meta"))).rebatch(10, 50))
    assert all(moved.is_meta and moved.shape == (len(labels), 1) for labels, moved in batches)
    assert sorted(flatten(map(get_labels, batches))) == list(range(641))


@pytest.fixture(scope="module", params=["indexed", "unindexed"])
def large_dataset(request, tmp_path_factory):
    def create_array_sample(n):
        return {"__key__": f"{n}", "cls": n, "npy": np.full(1 << 17, n, np.float32)}

    directory = tmp_path_factory.mktemp("large")
    urls = write_shards(directory, [6, 40, 15], sample_factory=create_array_sample, indexed=request.param == "indexed")
    return ss.WebDataset(urls).decode().to_tuple("cls", "npy")


@pytest.fixture
def prefetched_labels(monkeypatch):
    """Replace pinning with a plain copy. Receives the labels of each batch that a background thread copies."""
    copied = []

    class CopyingTransfer(DeviceTransfer):
        def __init__(self, device, pin, domain):
            super().__init__(None, False, domain)
            self.pins, self.is_noop = pin, not pin

        def pin(self, batch):
            if threading.current_thread() is not threading.main_thread():
                copied.append(get_labels(batch))
            return [column.clone() for column in batch]

    monkeypatch.setattr(web_loader, "DeviceTransfer", CopyingTransfer)
    return copied


def iterate_slowly(loader):
    for labels, values in loader:
        assert (values == labels[:, None]).all()
        yield labels.tolist()
        time.sleep(0.02)


@pytest.mark.parametrize("worker_count", [1, 3])
def test_prefetching_changes_neither_order_nor_state(large_dataset, prefetched_labels, worker_count):
    expected = collect_batches(ss.WebLoader(large_dataset, 3, num_workers=worker_count))
    loader, resumed = (ss.WebLoader(large_dataset, 3, num_workers=worker_count, pin_memory=True) for _ in range(2))
    actual = []
    for step in iterate_slowly(loader):
        actual.append(step)
        if len(actual) == 7:
            resumed.load_state_dict(loader.state_dict())
    assert actual == expected and prefetched_labels
    assert list(iterate_slowly(resumed)) == expected[7:]


def test_prefetched_error_is_raised_after_the_preceding_batches(large_dataset, prefetched_labels):
    def fail(sample):
        if sample[0] == 30:
            raise KeyError("thirty")
        return sample

    runs = [[], []]
    for actual, pin in zip(runs, (False, True)):
        with pytest.raises(KeyError, match="thirty"):
            actual.extend(iterate_slowly(ss.WebLoader(large_dataset.map(fail), 3, num_workers=2, pin_memory=pin)))
    assert runs[0] == runs[1] and prefetched_labels


def test_abandoned_iteration_leaves_no_thread(large_dataset, prefetched_labels):
    loader = ss.WebLoader(large_dataset, 3, num_workers=2, pin_memory=True, persistent_workers=True)
    for _ in iterate_slowly(loader):
        if prefetched_labels:
            break
    assert prefetched_labels and not [thread for thread in threading.enumerate() if "streamshard-pin" in thread.name]
    assert sorted(flatten(iterate_slowly(loader))) == list(range(61))
    loader.close()
