"""Pipelines as projects write them for webdataset."""

import multiprocessing
import pickle
import random
from functools import partial
from itertools import islice

import numpy as np
import pytest
import webdataset
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from webdataset.tariterators import base_plus_ext, tar_file_expander, url_opener

import streamshard as wds
from streamshard.distributed.ranks import get_global_rank
from tests.shards import collect_batches, collect_labels, flatten
from tests.stages.pipelines import ALL_LABELS, SharedEpochShuffle, assert_resumes, load_labels, run_as_each_rank


def unchanged(samples):
    yield from samples


def by_hand(items):
    """Splits among ranks and workers at once."""
    info, rank = get_worker_info(), get_global_rank()
    worker, workers = (info.id, info.num_workers) if info else (0, 1)
    return islice(items, rank.rank * workers + worker, None, rank.world_size * workers)


SPLITTING = {
    "ours after the reader": lambda urls: [
        wds.SimpleShardList(urls),
        wds.tarfile_to_samples(),
        wds.shuffle(50),
        wds.split_by_node,
        wds.split_by_worker,
    ],
    "ours once more": lambda urls: [wds.WebDataset(urls), wds.split_by_node, wds.split_by_worker],
    "ours after a mix": lambda urls: [wds.RoundRobin([wds.WebDataset(urls)]), wds.split_by_node, wds.split_by_worker],
    "ours after a shard list": lambda urls: [
        wds.ShardList(urls, "none"),
        unchanged,
        wds.split_by_node,
        wds.split_by_worker,
        wds.tarfile_to_samples(),
    ],
    "own after detshuffle": lambda urls: [
        wds.SimpleShardList(urls),
        wds.detshuffle(100, seed=1),
        by_hand,
        wds.tarfile_to_samples(),
        wds.shuffle(50),
    ],
    "own after the reader": lambda urls: [wds.SimpleShardList(urls), wds.tarfile_to_samples(), by_hand],
    "own as a keyword": lambda urls: [wds.WebDataset(urls, True, nodesplitter=by_hand, workersplitter=None)],
}


@pytest.mark.parametrize("name", SPLITTING)
def test_wherever_the_splitters_stand_each_sample_comes_once(unindexed, name, monkeypatch):
    assert (
        sorted(
            flatten(run_as_each_rank(monkeypatch, lambda: load_labels(wds.DataPipeline(SPLITTING[name](unindexed)), 1)))
        )
        == ALL_LABELS
    )


def test_ranks_that_each_read_everything_shuffle_differently(indexed, monkeypatch):
    dataset = wds.DataPipeline(wds.SimpleShardList(indexed), wds.shuffle(10), wds.tarfile_to_samples())
    dataset.set_epoch(0)
    first, second = run_as_each_rank(monkeypatch, partial(collect_labels, dataset))
    assert first != second and sorted(first) == sorted(second) == ALL_LABELS


def test_settings_that_an_own_splitter_would_void_are_refused(indexed):
    with pytest.raises(ValueError, match="subset cannot be combined"):
        wds.WebDataset(indexed, subset=[1], nodesplitter=by_hand)
    with pytest.raises(ValueError, match="sampler, subset or where"):
        list(wds.DataPipeline(wds.ShardList(indexed, subset=[1]), unchanged, wds.tarfile_to_samples()))


class Shards(IterableDataset):
    def __init__(self, urls):
        self.urls = urls

    def __iter__(self):
        return ({"url": url} for url in self.urls)


def own_grouping(shards):
    sample = {}
    for member in filter(None, tar_file_expander(url_opener(shards))):
        key, field = base_plus_ext(member["fname"])
        if sample and sample["__key__"] != key:
            yield sample
            sample = {}
        sample.update({"__key__": key, field: member["data"]})
    if sample:
        yield sample


def training_stages(batch):
    return [
        own_grouping,
        wds.shuffle(bufsize=50, initial=10),
        wds.select(lambda sample: "txt" in sample),
        wds.decode("pilrgb", handler=lambda error: True),
        wds.rename(label="cls;cls2", text="txt"),
        wds.map_dict(text=str.upper),
        wds.to_tuple("label", "text"),
        batch,
    ]


def test_a_pipeline_with_its_own_shard_list_shuffle_and_grouping(unindexed, monkeypatch):
    epoch = multiprocessing.Value("i", 0)

    def loader():
        shards = [Shards(unindexed), SharedEpochShuffle(epoch), wds.split_by_node, wds.split_by_worker]
        dataset = wds.DataPipeline(*shards, *training_stages(wds.batched(16)))
        return wds.WebLoader(dataset, batch_size=None, shuffle=False, num_workers=2, tail="uneven")

    shares = []
    for epoch.value in (0, 1):
        shares.append(run_as_each_rank(monkeypatch, lambda: flatten(collect_batches(loader()))))
        assert sorted(flatten(shares[-1])) == ALL_LABELS
    assert set(shares[0][0]) != set(shares[1][0])
    assert_resumes(loader)


def test_resampled_shards_with_step_bounded_epochs(unindexed, monkeypatch):
    def loader():
        batch = wds.batched(16, partial=False, collation_fn=default_collate)
        dataset = wds.DataPipeline(wds.ResampledShards(unindexed), *training_stages(batch)).with_epoch(4)
        result = wds.WebLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
        result.num_batches = 8
        return result

    same = loader()
    passes = [
        collect_batches(same),
        collect_batches(same),
        *run_as_each_rank(monkeypatch, lambda: collect_batches(loader()))[1:],
    ]
    assert len(same) == same.num_batches
    assert all(list(map(len, batches)) == [16] * 8 for batches in passes)
    assert len(set(map(str, passes))) == 3
    assert_resumes(loader)


class LazyReader(IterableDataset):
    """Builds its pipeline in the worker, and splits by hand."""

    def __init__(self, urls):
        self.urls = urls

    def __iter__(self):
        dataset = wds.DataPipeline(
            wds.SimpleShardList(self.urls),
            wds.detshuffle(100, seed=42),
            by_hand,
            wds.tarfile_to_samples(),
            wds.shuffle(50, initial=10, rng=random.Random(1)),
            wds.map(lambda sample: {"target": int(sample["cls"])} if int(sample["cls"]) % 2 else None),
            wds.rename(cls="target"),
        )
        yield from dataset


def test_a_dataset_that_builds_its_pipeline_in_the_worker(unindexed, monkeypatch):
    stock = run_as_each_rank(
        monkeypatch, lambda: collect_labels(DataLoader(LazyReader(unindexed), batch_size=None, num_workers=2))
    )
    epochs = [run_as_each_rank(monkeypatch, partial(load_labels, LazyReader(unindexed), epoch)) for epoch in (0, 1)]
    assert all(sorted(flatten(shares)) == ALL_LABELS[1::2] for shares in (stock, *epochs))
    assert epochs[0] != epochs[1]


class Rebuilding(LazyReader):
    def __iter__(self):
        return iter(wds.WebDataset(self.urls).shuffle(10))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pipeline_that_stock_workers_build_for_each_epoch_has_fresh_orders(indexed, persistent):
    loader = DataLoader(Rebuilding(indexed[:2]), batch_size=None, num_workers=2, persistent_workers=persistent)
    first, second = collect_labels(loader), collect_labels(loader)
    assert first != second and sorted(first) == sorted(second) == ALL_LABELS[:138]


@wds.pipelinefilter
def shifted(samples, by):
    for sample in samples:
        yield {**sample, "cls": sample["cls"] + by}


class Captions(wds.DataPipeline, wds.compat.FluidInterface):
    def __init__(self, urls):
        self.note = "mine"
        super().__init__()
        self.append(wds.SimpleShardList(urls))
        self.append(wds.split_by_worker)
        self.append(wds.tarfile_to_samples())
        self.append(wds.decode())


class Repaired(wds.SimpleShardList):
    def __init__(self, urls):
        self.urls = urls


class Doubled(Captions):
    def __iter__(self):
        for sample in self.iterator():
            yield from (sample, sample)


def test_subclasses_keep_their_attributes_and_the_fast_reader(indexed):
    dataset = Captions(indexed)
    dataset.num_samples = 641
    longer = dataset.shuffle(10).with_length(5)
    assert (type(longer), longer.note, longer.num_samples, len(longer)) == (Captions, "mine", 641, 5)
    assert len(wds.WebLoader(dataset, batch_size=10)) == 65
    assert len(wds.WebLoader(wds.DataPipeline(Repaired(indexed), wds.tarfile_to_samples()), batch_size=10)) == 65
    assert sorted(load_labels(Doubled(indexed))) == sorted(ALL_LABELS * 2)


def test_subclasses_that_iterate_or_run_in_their_own_way_run_as_given(indexed):
    class Draws(wds.ResampledShards):
        def __iter__(self):
            yield from super().__iter__()

    class Backwards(wds.detshuffle):
        def run(self, source):
            return sorted(super().run(source), reverse=True)

    class Late(wds.DataPipeline):
        def __iter__(self):
            return iter(wds.WebDataset(indexed))

    draws = wds.DataPipeline(Draws(indexed, nshards=20))
    first, second = list(draws), list(draws)
    draws.set_epoch(0)
    assert len(first) == 20 and first != second and list(draws) == first
    assert list(wds.DataPipeline(range(5), Backwards(3))) == [4, 3, 2, 1, 0]
    assert sorted(load_labels(Late())) == ALL_LABELS


def test_a_number_of_resampled_shards_ends_and_can_be_looped(indexed):
    dataset = wds.DataPipeline(wds.ResampledShards([indexed[1]], nshards=2), wds.tarfile_to_samples())
    assert (len(list(dataset)), len(list(dataset.repeat(3))), len(list(dataset.with_epoch(30)))) == (14, 42, 30)


@pytest.mark.parametrize("kind", ["indexed", "unindexed"])
def test_a_slice_of_an_endless_stream_can_be_looped(kind, request):
    seen = collect_labels(wds.WebDataset(request.getfixturevalue(kind), resampled=True).slice(20).with_epoch(50))
    assert len(seen) == 50 and seen[:20] != seen[20:40]


def test_pipelines_reach_spawned_workers(indexed):
    dataset = Captions(indexed).compose(shifted(1), webdataset.map(dict), wds.pipelinefilter(unchanged)())
    mix = wds.RandomMix([dataset.with_length(641)]).shuffle(5)
    loader = wds.WebLoader(mix, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert sorted(collect_labels(pickle.loads(pickle.dumps(loader)))) == [n + 1 for n in ALL_LABELS]


@pytest.mark.parametrize("kind", [DataLoader, wds.WebLoader])
def test_a_loader_can_head_a_pipeline(indexed, kind):
    loader = kind(wds.WebDataset(indexed).decode().to_tuple("cls").batched(10), batch_size=None, num_workers=2)
    dataset = wds.DataPipeline(loader, wds.unbatched(), wds.shuffle(50), wds.batched(32))
    assert sorted(flatten(collect_batches(dataset))) == ALL_LABELS


def test_a_generator_may_change_and_yield_one_object_again_and_again(indexed):
    def crops(samples):
        for sample in samples:
            for sample["crop"] in range(3):
                yield sample

    def pairs(samples):
        pair = []
        for sample in samples:
            pair.append(sample)
            if len(pair) == 2:
                yield pair
                pair.clear()

    dataset = wds.WebDataset(indexed[1])
    for cropped in (dataset.compose(crops), dataset.flat_map(lambda sample: crops([sample]))):
        assert flatten(cropped.to_tuple("crop")) == [0, 1, 2] * 7
    assert np.array_equal(list(wds.DataPipeline(range(20), pairs)), np.arange(20).reshape(10, 2))


def test_shards_are_not_taken_from_a_users_stage_ahead_of_their_turn(unindexed):
    taken = []

    def watch(shards):
        for shard in shards:
            taken.append(shard["url"])
            yield shard

    dataset = wds.DataPipeline(wds.SimpleShardList(unindexed), watch, wds.tarfile_to_samples())
    assert all(sample["__url__"] == taken[-1] for sample in dataset)
    assert taken == unindexed


def test_a_subclass_bounds_its_own_epochs(unindexed):
    class Bounded(wds.DataPipeline):
        def __init__(self):
            super().__init__(wds.ResampledShards(unindexed), wds.tarfile_to_samples())
            self.with_epoch(7)

    dataset = Bounded()
    longer = dataset.copy().with_epoch(9)
    dataset.with_length(7)
    assert (len(dataset), sum(1 for _ in dataset), sum(1 for _ in longer)) == (7, 7, 9)
