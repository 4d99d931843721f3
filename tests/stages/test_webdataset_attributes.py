"""The attributes, arguments and exception types of webdataset that programs rely on."""

import random
import sys
import tarfile
from itertools import islice
from pathlib import Path

import pytest
import webdataset
from torch.utils.data import DataLoader
from webdataset.tariterators import tar_file_expander, url_opener

import streamshard as ss
from tests.shards import flatten, write_shards


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), [40] * 4)


def read_labels(samples):
    return [int(sample["cls"]) for sample in samples]


def wrap_in_loader(dataset):
    return ss.WebLoader(dataset, None, num_workers=1, persistent_workers=True)


ITERABLES = pytest.mark.parametrize("wrap", [lambda dataset: dataset, wrap_in_loader], ids=["dataset", "loader"])


@ITERABLES
def test_nsamples_and_repetitions_can_be_read_and_assigned(urls, wrap):
    dataset = ss.WebDataset(urls[0])
    iterable = wrap(dataset)
    assert (dataset.nsamples, dataset.repetitions) == (-1, 1)
    dataset.with_epoch(4)
    assert (dataset.nsamples, dataset.repetitions) == (4, sys.maxsize)
    dataset.nsamples = 50
    assert len(read_labels(iterable)) == 50
    dataset.nsamples, dataset.repetitions = -1, 2
    assert read_labels(iterable) == 2 * list(range(40))


@ITERABLES
@pytest.mark.parametrize("library", [ss, webdataset])
def test_shard_list_applies_changed_urls_and_seed(urls, wrap, library):
    shard_list = library.SimpleShardList(urls[:1])
    iterable = wrap(ss.DataPipeline(shard_list, ss.tarfile_to_samples()))
    assert read_labels(iterable) == list(range(40))
    shard_list.urls = urls[1:2]
    assert read_labels(iterable) == list(range(40, 80))
    shard_list.urls.extend(urls[2:])
    assert read_labels(iterable) == list(range(40, 160))
    shard_list.seed = 1
    labels = read_labels(iterable)
    assert labels != sorted(labels) == list(range(40, 160))


@ITERABLES
def test_mix_applies_changed_probs_and_datasets(urls, wrap):
    datasets, probs = [ss.WebDataset(url) for url in urls[:2]], [1, 0]
    mix = ss.RandomMix(datasets, probs)
    iterable, copied = wrap(mix.map(dict)), mix.copy()

    def read_shard_indices(samples):
        return {label // 40 for label in read_labels(islice(samples, 20))}

    assert read_shard_indices(iterable) == {0}
    probs[1] = 1
    assert read_shard_indices(iterable) == {0, 1}
    mix.probs = [0, 1]
    assert read_shard_indices(iterable) == {1}
    datasets[1] = ss.WebDataset(urls[2])
    assert read_shard_indices(iterable) == {2}
    assert read_shard_indices(copied) == {0}
    mix.probs = [1]
    with pytest.raises(ValueError, match="2 datasets"):
        read_shard_indices(iterable)


def test_epochs_of_an_infinite_mix_continue_under_assigned_probs(urls):
    mix = ss.RandomMix([ss.WebDataset(url).shuffle(10).map(dict) for url in urls[:2]], [1, 3], stop="never")
    loader, labels = ss.WebLoader(mix, None).with_epoch(16), []
    for probs in ([1, 3], [3, 1], [1, 1]):
        mix.probs = probs
        labels += read_labels(loader)
        assert sum(label < 40 for label in labels[-16:]) == pytest.approx(16 * probs[0] / sum(probs), abs=2)
    assert len(set(labels)) == 48


@pytest.mark.parametrize("index", [1, 2, 4], ids=["before_split", "after_split", "after_reader"])
def test_shuffle_rng_sets_the_order_and_each_sample_comes_once(urls, monkeypatch, index):
    def read_rank(rank, seed):
        monkeypatch.setenv("RANK", str(rank))
        stages = [ss.SimpleShardList(sorted(urls * 4)), ss.split_by_node, ss.split_by_worker, ss.tarfile_to_samples()]
        stages.insert(index, ss.shuffle(20, rng=random.Random(seed)))
        return read_labels(ss.DataPipeline(stages))

    monkeypatch.setenv("WORLD_SIZE", "2")
    assert read_rank(0, 1) == read_rank(0, 1) != read_rank(0, 2)
    # As in webdataset, ranks need the same seed only before the split.
    assert sorted(flatten(read_rank(rank, rank if index > 1 else 0) for rank in range(2))) == sorted(4 * [*range(160)])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        lambda dataset: ss.WebLoader(dataset, None),
        lambda dataset: DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork"),
    ],
    ids=["dataset", "loader", "torch_loader"],
)
def test_detshuffle_epoch_selects_the_next_epoch(urls, wrap):
    def create(**keywords):
        stage = ss.detshuffle(20, **keywords)
        return stage, wrap(ss.DataPipeline(ss.SimpleShardList(urls), stage, ss.tarfile_to_samples()))

    stage, iterable = create()
    orders = [read_labels(iterable) for _ in range(3)]
    assert orders[0] != orders[1] != orders[2]
    assert stage.epoch == (-1 if isinstance(iterable, DataLoader) else 2)
    stage.epoch = 0
    assert [read_labels(iterable) for _ in range(2)] == orders[1:]
    assert read_labels(create(epoch=1)[1]) == orders[2]


@pytest.mark.parametrize(("suffix", "indexed"), [(".tar", True), (".tar", False), (".tar.gz", False)])
def test_truncated_shard_raises_tarfile_read_error(tmp_path, suffix, indexed):
    path = Path(write_shards(tmp_path, [40], suffix=suffix, indexed=indexed)[0])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 100])
    with pytest.raises(tarfile.ReadError, match=path.name):
        list(ss.WebDataset(path))


def test_missing_field_raises_key_error_with_unquoted_message(urls):
    with pytest.raises(KeyError) as caught:
        list(ss.WebDataset(urls).map_dict(missing=len))
    assert str(caught.value) == caught.value.args[0]


def test_grouping_stage_for_old_webdataset_names_the_remedy(urls):
    def read_names(shards):
        return (member["fname"] for member in tar_file_expander(url_opener(shards)))

    with pytest.raises(KeyError, match="tarfile_to_samples"):
        list(ss.DataPipeline(ss.SimpleShardList(urls), read_names))


def test_compose_without_rng_translates_webdataset_stages(urls):
    stage = webdataset.batched(10)
    assert len(ss.WebLoader(ss.WebDataset(urls).compose(stage, uses_rng=False), None)) == 16


def test_arguments_that_cannot_apply_raise(urls, tmp_path):
    with pytest.raises(ValueError, match="url_to_name"):
        ss.WebDataset(urls, cache_dir=tmp_path, url_to_name=str)
    with pytest.raises(ValueError, match="mode='resample'"):
        ss.WebDataset(urls, mode="resample")
    with pytest.raises(ValueError, match="max_urls=3"):
        ss.ResampledShards(urls, max_urls=3)
    with pytest.raises(TypeError, match="handler"):
        ss.DataPipeline(urls, handler=ss.warn_and_continue)
    with pytest.raises(ValueError, match="set_epoch"):
        ss.detshuffle(epoch=object())
