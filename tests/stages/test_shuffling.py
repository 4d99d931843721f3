import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import streamshard as ss
from streamshard.order.ids import create_ids
from streamshard.pipeline.chunks import Rows
from streamshard.pipeline.keys import Keys
from streamshard.sources.interleave import interleave_by_ordinal
from tests.shards import collect_labels, write_shards


def shuffle_items(items, size, epoch=0, **settings):
    dataset = ss.FluidWrapper(items).shuffle(size, **settings)
    dataset.set_epoch(epoch)
    return list(dataset)


def compute_min_buffer_sizes(order):
    """Return, for each step, the minimum buffer size that is needed to yield the integers in `order`."""
    return np.maximum.accumulate(order) + 1 - np.arange(len(order))


@pytest.mark.parametrize("settings", [{}, {"max_bytes": 1e6}])
def test_buffer_as_large_as_the_data_is_uniform(settings):
    counts = Counter(tuple(shuffle_items(range(3), 3, epoch, **settings)) for epoch in range(360))
    assert len(counts) == 6 and sum((count - 60) ** 2 / 60 for count in counts.values()) < 20.5  # p = 0.001


def test_buffer_starts_full_and_never_exceeds_its_size():
    order = shuffle_items(range(5000), 500)
    assert sorted(order) == list(range(5000))
    assert compute_min_buffer_sizes(order).max() == 500 and max(order[:20]) > 400


def test_buffer_starts_at_initial_and_grows():
    order = shuffle_items(range(5000), 500, initial=10)
    assert sorted(order) == list(range(5000))
    assert (compute_min_buffer_sizes(order) <= 10 + np.arange(5000)).all()
    assert compute_min_buffer_sizes(order).max() == 500


def test_max_bytes_limits_the_buffer():
    order = [n for n, _ in shuffle_items([(n, bytes(992)) for n in range(2000)], 500, max_bytes=50_000)]
    assert sorted(order) == list(range(2000)) and compute_min_buffer_sizes(order).max() == 51
    assert shuffle_items([bytes(9), bytes(8)], 500, max_bytes=1) == [bytes(9), bytes(8)]


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
def test_order_depends_on_seed_and_epoch(shard_format, request):
    def read_order(epoch=0, seed=0, **settings):
        dataset = ss.WebDataset(request.getfixturevalue(shard_format), seed=seed).shuffle(100, **settings)
        dataset.set_epoch(epoch)
        return tuple(collect_labels(dataset))

    assert read_order() != read_order(rng=random.Random(1)) == read_order(rng=random.Random(1))
    assert len({read_order(), read_order(1), read_order(0, 1), read_order(1, 1), read_order(2, 0)}) == 5


def draw_random_values(_=None):
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()


def generate_random_values(samples):
    for _ in samples:
        yield draw_random_values()


RANDOM_STAGES = {
    "map": lambda dataset: dataset.map(draw_random_values),
    "flat_map": lambda dataset: dataset.flat_map(lambda sample: [draw_random_values()]),
    "decode": lambda dataset: dataset.decode(lambda key, data: draw_random_values(), only="cls").map(
        lambda sample: sample["cls"]
    ),
    "collation": lambda dataset: dataset.batched(4, draw_random_values),
    "generator": lambda dataset: dataset.compose(generate_random_values),
    "part of a mix": lambda dataset: ss.RandomMix([dataset.map(draw_random_values)]),
}


def collect_random_values(loader):
    return [value for triple in loader for value in triple]


@pytest.mark.parametrize("stage", RANDOM_STAGES)
def test_random_values_are_repeatable_and_differ_by_rank_worker_repetition_and_epoch(indexed, stage):
    def read_epoch(rank, epoch):
        dataset = RANDOM_STAGES[stage](ss.WebDataset(indexed[:2], rank=rank, world_size=2)).repeat(2)
        loader = ss.WebLoader(dataset, batch_size=None, num_workers=2, tail="uneven")
        loader.set_epoch(epoch)
        return collect_random_values(loader)

    runs = [read_epoch(0, 0), read_epoch(1, 0), read_epoch(0, 1)]
    assert len(set().union(*runs)) == sum(map(len, runs)) > 300
    assert read_epoch(0, 1) == runs[2]


@pytest.mark.parametrize("stage", RANDOM_STAGES)
def test_global_rng_states_are_unchanged(indexed, stage):
    def draw_in_each_step(iterable):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        return [draw_random_values() for _ in iterable]

    actual = draw_in_each_step(ss.WebLoader(RANDOM_STAGES[stage](ss.WebDataset(indexed[0])), batch_size=None))
    assert actual == draw_in_each_step(range(len(actual)))


def test_random_values_differ_by_worker_and_epoch_in_a_torch_loader(unindexed):
    loader = DataLoader(ss.WebDataset(unindexed).map(draw_random_values), batch_size=None, num_workers=2)
    assert len({*collect_random_values(loader), *collect_random_values(loader)}) == 2 * 3 * 641


def test_buffer_accepts_shards_with_different_fields(tmp_path):
    def create_varying_sample(n):
        return {"__key__": f"{n}", "cls": n} | ({"txt": "a"} if 40 <= n < 80 or (n % 2 and n >= 80) else {})

    urls = write_shards(tmp_path, [40, 40, 40], indexed=False, sample_factory=create_varying_sample)
    unshuffled = list(ss.WebDataset(urls))
    mixed = list(ss.WebDataset(urls, shardshuffle=False).shuffle(30))
    assert mixed != unshuffled and sorted(mixed, key=lambda sample: int(sample["cls"])) == unshuffled


def test_interleaved_shard_yields_its_samples_before_its_error():
    def read_shard(partition, sizes, fails):
        for start, stop in zip([0, *sizes], sizes):
            yield Rows([partition] * (stop - start), Keys.create(create_ids(0, partition, np.arange(start, stop)), 0))
        if fails:
            raise ss.ShardError("truncated")

    actual = []
    with pytest.raises(ss.ShardError, match="truncated"):
        for chunk in interleave_by_ordinal([read_shard(0, [100], True), read_shard(1, [80, 160], False)]):
            actual += chunk.to_rows()
    assert actual == [0, 1] * 100
