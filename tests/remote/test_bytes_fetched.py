import resource
import threading
import time

import numpy as np
import orjson
import psutil
import pytest

import streamshard as ss
from streamshard.storage.store import Storage
from streamshard.tar.index_builder import build_index
from tests.remote.conftest import (
    SAMPLE_BYTES,
    SAMPLES_PER_CLASS,
    SHARD_SAMPLE_COUNTS,
    count_shard_bytes_sent,
    create_photo_sample,
    get_pattern,
)
from tests.shards import collect_batches, collect_labels, flatten, write_shards
from tests.tar.helpers import create_index, read_samples
from tests.test_limits import run_in_subprocess

pytestmark = pytest.mark.slow


def create_loader(url, batch_size=10, workers=0, **settings):
    dataset = ss.WebDataset(url, **settings).shuffle(100).decode(only=["cls"]).to_tuple("cls", "jpg")
    return ss.WebLoader(dataset, batch_size, num_workers=workers)


def get_total_shard_size(directory):
    return sum(path.stat().st_size for path in directory.glob("*.tar"))


@pytest.mark.parametrize("workers", [0, 2])
def test_rank_downloads_little_more_than_its_partition(directory, server, workers):
    seen = []
    for rank in range(4):
        server.reset()
        seen += flatten(
            collect_batches(create_loader(get_pattern(server.url, "photos"), workers=workers, rank=rank, world_size=4))
        )
        assert sum(server.sent.values()) <= 1.15 * get_total_shard_size(directory / "photos") / 4
    assert sorted(seen) == list(range(sum(SHARD_SAMPLE_COUNTS)))


@pytest.mark.parametrize("ranks", [1, 4])
def test_rank_downloads_little_more_than_its_partition_of_small_samples(tmp_path, tmp_server, ranks):
    write_shards(tmp_path / "small", (13_000, 500, 4000))
    tmp_server.latency = 0.005  # The threads that read ahead then all start before an index has arrived.
    dataset = ss.WebDataset(get_pattern(tmp_server.url, "small"), rank=0, world_size=ranks).shuffle(100)
    assert len(set(collect_labels(dataset))) == 17_500 // ranks
    assert sum(tmp_server.sent.values()) <= 1.15 * get_total_shard_size(tmp_path / "small") / ranks


def test_resume_does_not_fetch_what_was_consumed(directory, server):
    first = create_loader(get_pattern(server.url, "photos"))
    all_batches = collect_batches(first)
    first.set_epoch(0)
    for step, _ in enumerate(first, 1):
        if step == 45:
            state = first.state_dict()
    server.reset()
    second = create_loader(get_pattern(server.url, "photos"))
    second.load_state_dict(state)
    assert collect_batches(second) == all_batches[45:]
    assert count_shard_bytes_sent(server) <= 1.02 * get_total_shard_size(directory / "photos") / 4


def test_opening_100_000_shards_takes_at_most_five_requests(tmp_path, tmp_server):
    with ss.ShardWriter(f"{tmp_path}/train-%06d.tar", verbose=0) as sink:
        sink.write(create_photo_sample(0, 10))
    manifest = orjson.loads((tmp_path / "train.manifest.json").read_bytes())
    manifest["shards"] = {f"train-{index:06d}.tar": manifest["shards"]["train-000000.tar"] for index in range(100_000)}
    (tmp_path / "train.manifest.json").write_bytes(orjson.dumps(manifest))
    assert len(ss.WebLoader(ss.WebDataset(f"{tmp_server.url}/train-{{000000..099999}}.tar"), 10)) == 10_000
    assert len(tmp_server.requests) <= 5


@pytest.mark.parametrize("split", ["auto", "shard"])
def test_large_fields_that_are_not_selected_are_not_fetched(directory, server, split):
    url = f"{server.url}/photos/part-002.tar"
    assert [index for (index,) in ss.WebDataset(url, split=split).decode().to_tuple("cls")] == list(range(455, 600))
    assert sum(server.sent.values()) < 0.02 * SHARD_SAMPLE_COUNTS[2] * SAMPLE_BYTES


@pytest.mark.parametrize("settings", [{}, {"shardshuffle": True}, {"split": "shard"}])
@pytest.mark.parametrize("readahead", [2e6, 20e6])
def test_read_ahead_fills_its_budget_and_no_more(server, settings, readahead):
    samples = iter(ss.WebDataset(get_pattern(server.url, "photos"), readahead=readahead, **settings))
    next(samples)
    fetched = -1
    while fetched < count_shard_bytes_sent(server):
        fetched = count_shard_bytes_sent(server)
        time.sleep(0.1)
    open_shard_count = 8 if "split" in settings else 1  # Several whole shards may be open at a time.
    assert readahead / 4 / open_shard_count < fetched <= 1.01 * readahead


def test_batches_of_class_sorted_shards_are_diverse(server):
    def compute_diversity(batches):
        return np.mean([len({index // SAMPLES_PER_CLASS for index in batch}) for batch in batches])

    rng = np.random.default_rng(0)
    shuffled = compute_diversity(rng.permutation(sum(SHARD_SAMPLE_COUNTS))[:50] for _ in range(200))
    ranks = [create_loader(get_pattern(server.url, "photos"), 50, rank=rank, world_size=2) for rank in range(2)]
    assert compute_diversity(flatten(map(collect_batches, ranks))) >= 0.9 * shuffled


@pytest.mark.parametrize("kind", ["indexed", "unindexed", "compressed"])
def test_second_epoch_comes_from_the_cache(tmp_path, server, kind):
    loader = create_loader(get_pattern(server.url, kind), workers=2, cache_dir=tmp_path)
    first = flatten(collect_batches(loader))
    server.reset()
    second = flatten(collect_batches(loader))
    assert first != second and sorted(first) == sorted(second) == list(range(120))
    assert count_shard_bytes_sent(server) == 0


def test_list_style_pipeline_takes_the_cache_keywords(tmp_path, server):
    reader = ss.tarfile_to_samples(cache_dir=tmp_path, cache_size=1e9)
    dataset = ss.DataPipeline(ss.SimpleShardList(get_pattern(server.url, "indexed")), reader)
    first = collect_labels(dataset)
    server.reset()
    assert collect_labels(dataset) == first == list(range(120))
    assert count_shard_bytes_sent(server) == 0


@pytest.mark.parametrize("with_index", [True, False])
def test_shards_with_same_name_do_not_collide_in_cache_or_index_dir(tmp_path, tmp_server, s3, with_index):
    for part, first in (("train", 0), ("val", 50)):
        write_shards(
            tmp_path / "data" / part,
            [5],
            indexed=False,
            sample_factory=lambda index, first=first: create_photo_sample(first + index, 10),
        )
    for root in (f"{tmp_server.url}/data", s3.upload(tmp_path / "data", "same-name")):
        urls = [f"{root}/{part}/part-000.tar" for part in ("train", "val")]
        settings = {"storage_options": {"s3": s3.options}, "index_dir": tmp_path / "indexes"}
        if with_index:
            create_index(urls, **settings)
            assert len(ss.WebLoader(ss.WebDataset(urls, **settings), 5)) == 2
        for _ in range(2):
            assert collect_labels(read_samples(urls, cache_dir=tmp_path / "cache", **settings)) == [
                *range(5),
                *range(50, 55),
            ]
    assert [path.name for path in (tmp_path / "data").glob("*/*")] == ["part-000.tar"] * 2


@pytest.mark.parametrize("with_index", [True, False])
@pytest.mark.parametrize("affinity", [True, False])
def test_node_affinity_makes_later_epochs_hit_the_cache(tmp_path, tmp_server, monkeypatch, with_index, affinity):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    write_shards(
        tmp_path / "data",
        [10] * 12,
        indexed=with_index,
        sample_factory=lambda index: create_photo_sample(index, 20_000),
    )
    partitions, fetched = [], []
    for epoch in range(2):
        tmp_server.reset()
        for rank in range(4):
            rank_settings = {"rank": rank, "world_size": 4, "cache_dir": tmp_path / f"node-{rank // 2}"}
            dataset = ss.WebDataset(f"{tmp_server.url}/data/", True, node_affinity=affinity, **rank_settings)
            dataset.set_epoch(epoch)
            partitions.append(set(collect_labels(dataset)))
        fetched.append(count_shard_bytes_sent(tmp_server))
        assert sorted(flatten(partitions[-4:])) == list(range(120))
    assert partitions[0] != partitions[4]
    if affinity:
        assert fetched[1] == 0
    else:
        assert fetched[1] > fetched[0] / 5


@pytest.mark.parametrize("kind", ["indexed", "photos"])
def test_getitems_returns_requested_order_with_duplicates(directory, server, kind):
    indices = np.random.default_rng(0).integers(0, 120, 200).tolist()
    for root in (directory, server.url):
        samples = ss.IndexedDataset(get_pattern(root, kind)).__getitems__(indices)
        assert [int(sample["cls"]) for sample in samples] == indices
        assert all(
            sample["jpg"] == create_photo_sample(index, len(sample["jpg"]))["jpg"]
            for index, sample in zip(indices, samples)
        )


def test_low_descriptor_limit_bounds_concurrent_requests(server):
    server.latency = 0.02
    run_in_subprocess(check_socket_count, [f"{server.url}/photos/part-002.tar"] * 8)


def check_socket_count(urls):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    dataset = ss.WebDataset(ss.ShardList(urls, split="shard"))
    counts, done = [], threading.Event()

    def record_socket_counts():
        while not done.wait(0.005):
            counts.append(len(psutil.Process().net_connections()))

    threading.Thread(target=record_socket_counts, daemon=True).start()
    collect_labels(dataset)
    done.set()
    assert 1 < max(counts) <= 64 // 6 + 1


def test_indexing_a_remote_shard_reads_its_data_in_long_ranges(server, directory):
    with Storage().open(f"{server.url}/photos/part-001.tar") as blob:
        assert build_index(blob) == (directory / "photos/part-001.tar.ssidx").read_bytes()
    assert len(server.requests) < 1.5 * SHARD_SAMPLE_COUNTS[1]
