from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

import streamshard as ss
from tests.shards import collect_batches, collect_labels, flatten, write_shards

SELECTED = [3, 130, 131, 456, 640]
SUBSETS = {
    "keys": [f"{n:06d}" for n in reversed(SELECTED)],
    "a set": {f"{n:06d}" for n in SELECTED},
    "positions": [640, *SELECTED],
    "a tensor": torch.tensor(SELECTED),
    "a mask": np.isin(range(641), SELECTED),
}


def read_on_two_ranks(urls, epoch=0, batch_size=10, **settings):
    steps_by_rank = []
    for rank in range(2):
        dataset = ss.WebDataset(urls, rank=rank, world_size=2, **settings).decode()
        loader = ss.WebLoader(dataset, batch_size=batch_size, num_workers=2)
        loader.set_epoch(epoch)
        steps_by_rank.append(collect_batches(loader))
        assert len(steps_by_rank[-1]) == len(loader) == len(steps_by_rank[0])
    return flatten(steps_by_rank)


@pytest.mark.parametrize("subset_type", SUBSETS)
def test_subset_accepts_keys_positions_or_a_mask(indexed, subset_type):
    assert collect_labels(ss.WebDataset(indexed, subset=SUBSETS[subset_type])) == SELECTED


def test_subset_is_shuffled_and_split_evenly(indexed):
    subset = range(0, 641, 3)
    assert sorted(flatten(read_on_two_ranks(indexed, subset=subset, shardshuffle=True))) == list(subset)


def test_only_the_subset_and_the_selected_fields_are_read(tmp_path):
    urls = write_shards(tmp_path, [200, 200])
    for path in map(Path, urls):
        path.write_bytes(path.read_bytes().replace(b"text 10", b"wrong!!"))
    loader = ss.WebLoader(ss.WebDataset(urls, subset=["000002", "000250"]), batch_size=None)
    assert collect_labels(loader) == [2, 250]
    assert loader.stats().bytes == sum(len(sample[field]) for sample in loader for field in ("cls", "txt", "json"))
    assert len(list(ss.WebDataset(urls).to_tuple("cls"))) == 400
    with pytest.raises(ss.ShardError):
        list(ss.WebDataset(urls))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"subset": ["000001", "nope"]}, ss.ShardError, "in no shard, such as .'nope'"),
        ({"subset": [641]}, IndexError, "641"),
        ({"subset": [-1]}, IndexError, "-1"),
        ({"subset": [True, False]}, ValueError, "one boolean for each"),
        ({"subset": [0.5]}, ValueError, "positions"),
        ({"sampler": [0, 641]}, IndexError, "641"),
        ({"sampler": [0.5]}, ValueError, "whole numbers"),
        ({"sampler": [[0], []]}, ValueError, "empty batch"),
        ({"sampler": DistributedSampler(range(641), 2, 0)}, ValueError, "split the data twice"),
    ],
)
def test_invalid_subset_or_sampler_is_rejected(indexed, settings, error, message):
    with pytest.raises(error, match=message):
        list(ss.WebDataset(indexed, **settings))


def test_subset_requires_indexes(unindexed):
    with pytest.raises(ss.ShardError, match="streamshard index"):
        list(ss.WebDataset(unindexed, subset=[1]))


def test_sampler_sets_the_order_within_the_subset(indexed):
    assert collect_labels(ss.WebDataset(indexed, sampler=[640, 0, 0, 200])) == [640, 0, 0, 200]
    assert collect_labels(ss.WebDataset(indexed, subset=SELECTED, sampler=[4, 1])) == [640, 130]


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_ranks_share_one_random_sampler_order_in_each_epoch(indexed, generator):
    sampler = RandomSampler(range(641), generator=generator)
    first, second = read_on_two_ranks(indexed, 0, sampler=sampler), read_on_two_ranks(indexed, 1, sampler=sampler)
    assert first != second and sorted(flatten(first)) == sorted(flatten(second)) == list(range(641))


def test_weighted_sampler_balances_classes(indexed):
    weights = [1 / 41] * 41 + [1 / 600] * 600
    actual = np.array(collect_labels(ss.WebDataset(indexed, sampler=WeightedRandomSampler(weights, 2000))))
    assert len(actual) == 2000 and 0.45 < np.mean(actual < 41) < 0.55


def test_batch_sampler_batches_are_not_split_between_ranks(indexed):
    batches = [[n, n + 300, n + 1][: 1 + n % 3] for n in range(0, 100, 5)]
    assert sorted(read_on_two_ranks(indexed, sampler=batches)) == batches
    dataset = ss.WebDataset(indexed, sampler=BatchSampler(range(10), 4, drop_last=False)).batched(99, collect_labels)
    assert list(dataset) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
