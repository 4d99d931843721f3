import random

import pytest
import torch
from torch.utils.data import BatchSampler, Dataset, DistributedSampler, RandomSampler

import streamshard as ss
from tests.loader.resuming import check_resumes_at_every_step, to_nested_lists


class RandomValueDataset(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, random.random()


def create_generator(seed=7):
    return torch.Generator().manual_seed(seed)


def read_order(loader):
    return [index for indices, _ in to_nested_lists(list(loader)) for index in indices]


SETTINGS = {
    "persistent workers": lambda: {"batch_size": 8, "shuffle": True, "num_workers": 2, "persistent_workers": True},
    "a generator": lambda: {"batch_size": 8, "shuffle": True, "generator": create_generator()},
    "a sampler's generator": lambda: {
        "batch_sampler": BatchSampler(RandomSampler(range(24), generator=create_generator()), 8, False)
    },
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_epoch_has_a_new_order_and_resumes(name):
    batches = check_resumes_at_every_step(lambda: ss.WebLoader(RandomValueDataset(), **SETTINGS[name]()), stride=2)
    first, second = ([batch[0] for epoch, batch in batches if epoch == expected_epoch] for expected_epoch in (0, 1))
    assert first != second


def test_order_depends_on_the_generator_seed():
    first, same, other = (
        read_order(ss.WebLoader(RandomValueDataset(), 8, True, generator=create_generator(seed))) for seed in (1, 1, 2)
    )
    assert first == same != other


@pytest.mark.parametrize("through_loader", [False, True])
def test_sampler_set_epoch_overrides_previous_iterations(through_loader):
    sampler, reference = DistributedSampler(range(24), 2, 0), DistributedSampler(range(24), 2, 0)
    loader = ss.WebLoader(RandomValueDataset(), 4, sampler=sampler)
    read_order(loader)
    for epoch in (0, 1, 9):
        (loader.sampler if through_loader else sampler).set_epoch(epoch)
        reference.set_epoch(epoch)
        assert read_order(loader) == list(reference)


@pytest.mark.parametrize("seed", [3, 7])
def test_reseeding_the_generator_repeats_the_order(seed):
    generator = create_generator(7)
    loader = ss.WebLoader(RandomValueDataset(), 8, True, generator=generator)
    orders = []
    for _ in range(3):
        generator.manual_seed(seed)
        orders.append(read_order(loader))
    assert orders[0] == orders[1] == orders[2] != read_order(loader)


def test_loaders_may_share_a_generator():
    generator = create_generator()
    reference, train, validation = (
        ss.WebLoader(RandomValueDataset(), 8, True, generator=loader_generator)
        for loader_generator in (create_generator(), generator, generator)
    )
    orders = []
    for _ in range(3):
        read_order(validation)
        orders.append(read_order(train))
    assert orders == [read_order(reference) for _ in range(3)] and len(set(map(tuple, orders))) == 3


def test_sampler_set_epoch_works_after_loader_set_epoch():
    sampler = DistributedSampler(range(24), 2, 0)
    loader = ss.WebLoader(RandomValueDataset(), 4, sampler=sampler)
    loader.set_epoch(0)
    orders = set()
    for epoch in range(3):
        sampler.set_epoch(epoch)
        orders.add(tuple(read_order(loader)))
    assert len(orders) == 3


def test_batch_sampler_may_be_its_own_sampler():
    batches = BatchSampler(range(24), 8, False)
    batch_sampler = type("CustomBatchSampler", (list,), {})(batches)
    batch_sampler.sampler = batch_sampler
    assert read_order(ss.WebLoader(RandomValueDataset(), batch_sampler=batch_sampler)) == list(range(24))


class Relabelled(ss.IndexedDataset):
    def __getitem__(self, index):
        return 1000 + int(super().__getitem__(index)["cls"])


class BatchRelabelled(Relabelled):
    def __getitems__(self, indices):
        return [1000 + int(sample["cls"]) for sample in ss.IndexedDataset.__getitems__(self, indices)]


class Clips(ss.IndexedDataset):
    def __getitem__(self, index):
        return 1000 + min(int(sample["cls"]) for sample in super().__getitems__(range(index, index + 3)))


@pytest.mark.parametrize("dataset_class", [Relabelled, BatchRelabelled, Clips])
def test_indexed_dataset_subclass_methods_are_applied_once(indexed, dataset_class):
    assert next(iter(torch.utils.data.DataLoader(dataset_class(indexed), 3))).tolist() == [1000, 1001, 1002]
    with pytest.raises(TypeError, match="transform="):
        ss.WebLoader(dataset_class(indexed), 3)


def test_failed_first_key_lookup_leaves_the_dataset_usable(indexed, monkeypatch):
    dataset = ss.IndexedDataset(indexed)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dataset, "keys", lambda: 1 / 0)
        dataset["000007"]
    assert dataset["000007"]["cls"] == b"7"
