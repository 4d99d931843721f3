import json
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed as dist

import streamshard as ss
from tests.ranks import run_ranks
from tests.shards import write_shards

SIZES = (13, 0, 21, 9)
pytestmark = pytest.mark.filterwarnings("ignore:Ranks may take different numbers of steps")


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("seek"), SIZES)


def open_dataset(urls, rank=0, world_size=1, **options):
    return ss.WebDataset(urls, seed=2, rank=rank, world_size=world_size, **options).shuffle(10).decode()


def get_keys(batch):
    is_single = isinstance(batch["__key__"], str)
    return [(batch["__url__"], batch["__key__"])] if is_single else list(zip(batch["__url__"], batch["__key__"]))


LOADERS = {
    "plain": lambda urls: ss.WebLoader(open_dataset(urls), 8),
    "single samples": lambda urls: ss.WebLoader(open_dataset(urls, subset=range(5, 12)), None),
    "split last batch": lambda urls: ss.WebLoader(open_dataset(urls, 1, 2), 7, num_workers=2, worker_type="thread"),
    "padded": lambda urls: ss.WebLoader(open_dataset(urls, 1, 2), 7, tail="pad"),
    "dropped": lambda urls: ss.WebLoader(open_dataset(urls).batched(8, partial=False).map(dict), None),
    "bounded dataset": lambda urls: ss.WebLoader(open_dataset(urls).with_epoch(50), 8),
    "bounded loader": lambda urls: ss.WebLoader(open_dataset(urls), 12).with_epoch(7),
    "repeated loader": lambda urls: ss.WebLoader(open_dataset(urls), 16).repeat(3),
    "resampled": lambda urls: ss.WebLoader(open_dataset(urls, resampled=True), 8).with_epoch(4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_seek_and_step_keys_agree_with_a_whole_epoch(urls, name):
    loader = LOADERS[name](urls)
    loader.set_epoch(1)
    expected = list(map(get_keys, loader))
    for step in range(len(expected)):
        assert loader.get_step_keys(step) == expected[step]
        loader.seek(step)
        assert len(loader) == len(expected) and list(map(get_keys, loader)) == expected[step:]
    assert list(map(get_keys, loader)) == expected
    for step in (-1, len(expected)):
        with pytest.raises(IndexError, match=f"epoch 1, which has {len(expected)} steps"):
            loader.seek(step)


def test_seek_survives_a_peek_and_is_saved_in_the_state(urls):
    expected = list(map(get_keys, LOADERS["plain"](urls)))
    loader, resumed = LOADERS["plain"](urls), LOADERS["plain"](urls)
    loader.seek(3)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert get_keys(next(iter(loader))) == expected[3]
    assert list(map(get_keys, loader)) == list(map(get_keys, resumed)) == expected[3:]
    assert len(list(loader)) == len(expected)


def test_seek_after_a_layout_change_continues_the_new_layout(urls):
    def create_resumed_loader():
        loader = ss.WebLoader(open_dataset(urls, 1, 2), 3)
        loader.load_state_dict(first.state_dict())
        return loader

    first = LOADERS["plain"](urls)
    list(islice(first, 2))
    expected, loader = list(map(get_keys, create_resumed_loader())), create_resumed_loader()
    assert loader.get_step_keys(2) == expected[0]
    with pytest.raises(ss.StateError, match="before a change of layout"):
        loader.seek(1)
    loader.seek(4)
    assert list(map(get_keys, loader)) == expected[2:]


def test_step_keys_read_no_payload(tmp_path):
    urls = write_shards(tmp_path, SIZES)
    loader = LOADERS["plain"](urls)
    expected = list(map(get_keys, loader))
    shard = Path(urls[2])
    shard.write_bytes(shard.read_bytes().replace(b"text 20", b"damaged"))
    assert list(map(loader.get_step_keys, range(len(expected)))) == expected
    with pytest.raises(ss.ShardError, match="000020"):
        list(loader)


@pytest.mark.parametrize(
    ("create_loader", "cause"),
    [
        (lambda dataset: ss.WebLoader(dataset.select(bool)), r"select\(bool\) may change"),
        (lambda dataset: ss.WebLoader(dataset).rebatch(4), "after the loader"),
        (lambda dataset: ss.WebLoader(ss.RandomMix([dataset])), "is a mix"),
        (lambda dataset: ss.WebLoader(dataset.batched(2).shuffle(3), None), "shuffle buffer"),
    ],
)
def test_unseekable_loaders_name_the_cause(urls, create_loader, cause):
    loader = create_loader(open_dataset(urls))
    for method in (loader.seek, loader.get_step_keys):
        with pytest.raises(ss.StateError, match=cause):
            method(1)


def inspect_and_skip(urls):
    loader = ss.WebLoader(ss.WebDataset(urls).shuffle(10), 4)
    loader.set_epoch(0)
    expected = list(map(get_keys, loader))
    if dist.get_rank() == 1:
        assert loader.get_step_keys(len(expected) - 1) == expected[-1]
    loader.seek(2)
    return list(map(get_keys, loader)) == expected[2:]


def test_one_real_rank_reads_step_keys_without_the_others(urls):
    assert run_ranks(2, inspect_and_skip, urls) == [True, True]
