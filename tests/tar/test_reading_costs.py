"""The number and the size of reads from a local disk."""

import gc
import os
import random
import tarfile
import weakref

import pytest

import streamshard as ss
from streamshard.sources.reading import ReadSettings
from streamshard.storage import disk
from streamshard.storage.local import LocalBlob
from streamshard.storage.manifest_urls import get_manifest_url, group_by_manifest
from streamshard.storage.store import Storage
from tests.shards import collect_labels, create_numbered_sample, write_shards
from tests.tar.helpers import (
    create_link,
    create_members,
    create_tar_bytes,
    get_expected_samples,
    read_samples,
    save_shard,
)


def get_bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts with Linux's /proc")
def test_unindexed_shard_of_small_samples_is_read_once(tmp_path):
    urls = write_shards(tmp_path, [3000], indexed=False)
    assert collect_labels(ss.WebDataset(urls)) == list(range(3000))
    before = get_bytes_read()
    assert len(list(ss.WebDataset(urls))) == 3000
    assert 1 <= (get_bytes_read() - before) / os.path.getsize(urls[0]) < 1.05


@pytest.mark.parametrize("max_size", [700, 16_000], ids=["all cached", "over the 16 MB member cache"])
def test_samples_are_independent_of_member_cache_size(tmp_path, max_size):
    def make(n):
        return create_numbered_sample(n) | {"bin": bytes([n % 256]) * (3_000_000 if n == 1500 else n * 37 % max_size)}

    urls = write_shards(tmp_path, [2500], sample_factory=make)
    expected = list(ss.WebDataset(urls))
    os.unlink(urls[0] + ".ssidx")

    assert list(ss.WebDataset(urls)) == expected
    assert list(ss.WebDataset(urls).to_tuple("bin")) == [(item["bin"],) for item in expected]


each_format = pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])


@each_format
def test_large_unindexed_sample_needs_two_reads(tmp_path, monkeypatch, format):
    files, calls, pread, has_changed = create_members(0, 400), [], os.pread, LocalBlob.has_changed
    url = save_shard(tmp_path, create_tar_bytes(files, format, mtime=1.5), "unindexed")
    monkeypatch.setattr(os, "pread", lambda *arguments: calls.append("read") or pread(*arguments))
    monkeypatch.setattr(LocalBlob, "has_changed", lambda blob: calls.append("look") or has_changed(blob))
    assert read_samples(url) == get_expected_samples(files)
    assert 400 < calls.count("read") < 2 * 400 + 20 and 0 < calls.count("look") < 20


@each_format
@pytest.mark.parametrize("largest", [513, 5000])
def test_members_of_any_size_are_found_among_large_ones(tmp_path, format, largest):
    rng, members, inner = random.Random(largest), [], create_tar_bytes({"inner.txt": b"x"})
    for n in range(120):
        key = f"{'folder/' * rng.choice([0, 0, 20])}{n:03d}"
        members += [(f"empty{n}", create_link(tarfile.DIRTYPE, ""))] * (n % 7 == 0)
        sizes = rng.choices([0, 1, 8, 511, 512, largest], k=2)
        members += [(f"{key}.a", inner[: sizes[0]]), (f"{key}.b", rng.randbytes(sizes[1]))]
        members.append((f"{key}.jpg", inner + rng.randbytes(rng.randrange(40_000, 60_000))))

    url = save_shard(tmp_path, create_tar_bytes(members, format, mtime=1.5), "unindexed")
    expected = get_expected_samples({name: data for name, data in members if isinstance(data, bytes)})
    assert read_samples(url) == expected
    assert list(ss.WebDataset(url).to_tuple("jpg", "b")) == [(item["jpg"], item["b"]) for item in expected]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system takes no advice")
def test_random_reads_are_advised_only_after_page_cache_misses(tmp_path, monkeypatch):
    urls, advised_ranges = write_shards(tmp_path, [500]), []
    dataset = ss.WebDataset(urls, rank=0, world_size=10).shuffle(10)
    dataset.set_epoch(0)
    expected = collect_labels(dataset)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, at, size, advice: advised_ranges.append(range(at, at + size)))
    disk.has_read_from_disk()
    assert collect_labels(dataset) == expected and advised_ranges == []
    monkeypatch.setattr(disk, "_last_block_count", -1)
    assert collect_labels(dataset) == expected
    assert {n for n in range(500) if any(n * 3072 + 512 in part for part in advised_ranges)} >= set(expected)
    assert sum(map(len, advised_ranges)) < 1.3 * 3072 * len(expected)


def test_group_by_manifest_matches_manifest_url():
    stems = ["a/t-", "a/t", "b/t-", "a1/", "a/t-3-of-", "http://h/x%2", "http://h/get?f=", "pipe:cat ", "a/t-1.v"]
    urls = [f"{stem}{number}{suffix}" for stem in stems for number in ("", "0", "17") for suffix in (".tar", ".tgz")]
    expected = {}
    for url in urls:
        expected.setdefault(get_manifest_url(Storage(), url), []).append(url)
    del expected[None]
    assert group_by_manifest(Storage(), urls) == expected


@pytest.mark.parametrize("steps", [lambda d: d, lambda d: d.decode().to_tuple("txt").batched(1)])
def test_a_chunk_is_freed_before_the_next_is_read(tmp_path, monkeypatch, steps):
    chunks, alive, load = weakref.WeakSet(), [], ReadSettings.load

    def watched(*args, **kwargs):
        alive.append(len(chunks))
        chunks.add((loaded := load(*args, **kwargs)).chunk)
        return loaded

    monkeypatch.setattr(ReadSettings, "load", watched)
    assert sum(1 for _ in steps(ss.WebDataset(write_shards(tmp_path, [2500])))) == 2500
    assert len(alive) > 2 and not any(alive)


def test_damaged_shard_is_closed_without_garbage_collection(tmp_path):
    url = save_shard(tmp_path, create_tar_bytes(create_members(0, 20))[:300_000], "unindexed")
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    gc.disable()
    try:
        assert len(read_samples([url] * 5, handler=ss.ignore_and_continue)) == 5 * 9
        assert len(os.listdir("/dev/fd")) <= before
    finally:
        gc.enable()
