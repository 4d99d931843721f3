"""User-defined code is seeded for each sample, however rarely it takes a random number."""

import itertools
import random

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.loader.resuming import check_resumes_at_every_step
from tests.shards import collect_labels, write_shards

RANDOM_FUNCTIONS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand(1).item(),
}


def _create_rarely_random_function(random_function):
    return lambda number: (int(number), random_function() if int(number) > 300 and int(number) % 7 == 0 else 0.0)


STAGES = {
    "map": lambda dataset, f: dataset.map(lambda sample: f(sample["cls"])),
    "map_dict": lambda dataset, f: dataset.map_dict(txt=len, cls=f).to_tuple("cls"),
    "map_tuple": lambda dataset, f: dataset.to_tuple("txt", "cls").map_tuple(len, f),
    "select": lambda dataset, f: dataset.select(lambda sample: f(sample["cls"])[1] < 0.5).to_tuple("cls"),
    "decode": lambda dataset, f: dataset.decode(lambda key, data: f(data), only="cls").to_tuple("cls"),
    "collation": lambda dataset, f: dataset.batched(2, lambda samples: f(samples[0]["cls"])),
}


@pytest.mark.parametrize("stage, random_function", list(zip(STAGES, ["random", "numpy", "torch"] * 2)))
def test_rng_use_that_starts_late_repeats_after_resume(indexed, stage, random_function):
    def create_loader():
        dataset = STAGES[stage](
            ss.WebDataset(indexed), _create_rarely_random_function(RANDOM_FUNCTIONS[random_function])
        )
        return ss.WebLoader(dataset, batch_size=None if stage == "collation" else 32)

    check_resumes_at_every_step(create_loader, epochs=1, stride=31 if stage == "collation" else 2)


def test_rng_use_through_a_sample_value_repeats_after_resume(indexed):
    def create_loader():
        dataset = ss.WebDataset(indexed).map_dict(cls=lambda _: random.random).map(lambda sample: sample["cls"]())
        return ss.WebLoader(dataset, batch_size=32)

    check_resumes_at_every_step(create_loader, epochs=1, stride=3)


def _select_randomly(name):
    return name.endswith(".cls") or random.random() < 0.5


RANDOM_CALLBACKS = {
    "select_files": lambda urls: ss.WebDataset(urls, select_files=_select_randomly).map(len).batched(32),
    "rename_files": lambda urls: (
        ss.WebDataset(urls, rename_files=lambda name: name + "2" * _select_randomly(name)).map(sorted).batched(32, None)
    ),
    "bucketed": lambda urls: ss.WebDataset(urls).to_tuple("cls").bucketed(320, lambda _: random.randint(5, 10)),
}


@pytest.mark.parametrize("shard_format", ["unindexed", "compressed"])
@pytest.mark.parametrize("name", RANDOM_CALLBACKS)
def test_random_filters_and_lengths_resume_and_preserve_the_global_rng(name, shard_format, request):
    urls, before = request.getfixturevalue(shard_format), random.getstate()
    batches = check_resumes_at_every_step(lambda: ss.WebLoader(RANDOM_CALLBACKS[name](urls), None), stride=7)
    assert random.getstate() == before
    first, second = ([batch for epoch, batch in batches if epoch == expected_epoch] for expected_epoch in (0, 1))
    assert first != second


class _Wrapped:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from self.dataset


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, _Wrapped, lambda dataset: ss.RandomMix([dataset])])
@pytest.mark.parametrize("stop", ["first", "never"])
def test_datasets_of_a_mix_get_distinct_random_values(tmp_path, wrap, stop):
    urls = write_shards(tmp_path, [20] * 3)
    parts = [wrap(ss.WebDataset(url).map(lambda _: random.random())) for url in urls]
    values = list(itertools.islice(ss.RoundRobin(parts, stop=stop), 120))
    assert len(set(values)) == len(values) == (60 if stop == "first" else 120)


def test_generator_in_a_mix_gets_a_new_order_in_each_iteration(indexed):
    dataset = ss.WebDataset(indexed[:1]).shuffle(100).to_tuple("cls")
    order = list(ss.RoundRobin([(sample for _ in range(2) for sample in dataset)]))
    first, second = order[: len(order) // 2], order[len(order) // 2 :]
    assert first != second and sorted(first) == sorted(second)


def test_readers_agree_on_the_order_of_a_dataset_that_a_mix_reads_through_two_generators(indexed):
    dataset = ss.WebDataset(indexed).shuffle(100).to_tuple("cls")
    for seed in range(3):
        mix = ss.RandomMix([_Wrapped(dataset), _Wrapped(dataset)], stop="all", seed=seed)
        actual = [int(label) for (label,) in ss.WebLoader(mix, None, num_workers=2)]
        assert sorted(actual) == sorted([*range(641)] * 2)


def test_random_map_gives_each_sample_its_own_generator(indexed):
    def read_epoch(epoch, **options):
        dataset = ss.WebDataset(indexed).random_map(lambda sample, rng: (int(sample["cls"]), rng.random()))
        loader = ss.WebLoader(dataset, None, **options)
        loader.set_epoch(epoch)
        return dict(loader)

    first, second = read_epoch(0, num_workers=2), read_epoch(1, num_workers=2)
    assert len({*first.values(), *second.values()}) == 2 * 641
    assert read_epoch(0, num_workers=2, worker_type="thread") == first


def test_uses_rng_false_leaves_the_global_generators_to_the_application(indexed):
    random.seed(1)
    expected = [random.random() for _ in range(641)]
    random.seed(1)
    assert collect_labels(ss.WebDataset(indexed).map(lambda _: {"cls": 0}, uses_rng=False)) == [0] * 641
    assert list(ss.WebDataset(indexed).map(lambda _: random.random(), uses_rng=False)) == expected
