import multiprocessing
import random
import resource
import signal
import time

import pytest

from streamshard.storage.store import Storage
from tests.storage.conftest import DATA, read_into, read_stream, replace_file

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
fork = multiprocessing.get_context("fork")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def get_cache_size(cache):
    return sum(file.stat().st_size for file in cache.iterdir())


def read_random_ranges(blob, data, seed):
    """Read all but the headers between ranges that depend on the seed."""
    rng = random.Random(seed)
    boundaries = [0, *sorted(rng.sample(range(0, len(data), 2048), 40)), len(data)]
    ranges = [(start + 512, max(0, end - start - 512)) for start, end in zip(boundaries, boundaries[1:])]
    rng.shuffle(ranges)
    futures = [blob.submit_read(*byte_range) for byte_range in ranges]
    assert [future.result() for future in futures] == [data[offset : offset + size] for offset, size in ranges]


def test_second_epoch_with_other_ranges_downloads_no_payload(server, cache):
    data = DATA * 3
    replace_file(server.directory / "a.tar", data)
    storage, url = Storage(cache_dir=cache), f"{server.url}/a.tar"
    read_random_ranges(storage.open(url), data, 0)
    assert server.sent["a.tar"] < 1.05 * len(data)
    assert get_cache_size(cache) < 1.01 * len(data)
    server.reset()
    read_random_ranges(storage.open(url), data, 1)
    assert read_stream(storage.open(url)) == read_into(storage.open(url), 0, len(data) + 5) == data
    assert storage.open(url).size == len(data)
    assert [request.method for request in server.requests] == ["HEAD"] * 4


def test_small_read_downloads_only_its_pages(server, cache):
    assert Storage(cache_dir=cache).open(f"{server.url}/a.tar").read(1_000_000, 100_000) == DATA[1_000_000:1_100_000]
    assert server.sent["a.tar"] < 110_000


@pytest.mark.parametrize("ignore_range", [False, True])
def test_streams_are_cached_by_full_url_and_version(server, cache, ignore_range):
    server.ignore_range = ignore_range
    contents = {"train": DATA, "val": DATA[::-1]}
    for name, data in contents.items():
        (server.directory / name).mkdir()
        (server.directory / name / "000.tar").write_bytes(data)
    storage = Storage(cache_dir=cache)
    for _ in range(2):
        assert {
            name: read_stream(storage.open(f"{server.url}/{name}/000.tar?sig=hush")) for name in contents
        } == contents
    assert server.sent == {"train/000.tar": len(DATA), "val/000.tar": len(DATA)}
    replace_file(server.directory / "val/000.tar", DATA)
    assert read_stream(storage.open(f"{server.url}/val/000.tar?sig=hush")) == DATA
    assert not any("hush" in file.name or b"hush" in file.read_bytes() for file in cache.iterdir())


def test_buckets_are_cached(s3, cache):
    storage = Storage(s3.options, cache)
    for data in (DATA, DATA[::-1]):
        assert read_stream(storage.open(s3.put("cached.tar", data))) == data
    assert get_cache_size(cache) > 2 * len(DATA)


def test_processes_share_one_limit_and_evict_only_cache_files(server, cache):
    cache.mkdir()
    (cache / "user.tar").write_bytes(b"user")
    storage = Storage(cache_dir=cache, cache_size=4e6)
    blobs = [storage.open(f"{server.url}/a.tar?copy={number % 3}") for number in range(4)]
    children = [fork.Process(target=read_random_ranges, args=(blob, DATA, seed)) for seed, blob in enumerate(blobs)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    assert 4 < get_cache_size(cache) <= 4e6 + 4
    assert (cache / "user.tar").read_bytes() == b"user"


def test_corrupt_and_truncated_cache_files_are_downloaded_again(server, cache):
    storage, url = Storage(cache_dir=cache), f"{server.url}/a.tar"
    read_stream(storage.open(url))
    (file,) = cache.glob("*.sspages")
    original = file.read_bytes()
    for damaged in (
        original[:100],
        original[:1_000_001],
        original[:50_000] + b"torn" + original[50_004:],
        original[::-1],
    ):
        file.write_bytes(damaged)
        assert storage.open(url).read(0, len(DATA)) == DATA
        server.reset()
        assert read_stream(storage.open(url)) == DATA
        assert not server.sent["a.tar"]


def test_killed_process_leaves_a_usable_cache(server, cache):
    storage, url = Storage(cache_dir=cache), f"{server.url}/a.tar"
    server.fail("stall", at=2_500_000)
    child = fork.Process(target=lambda: read_stream(storage.open(url)))
    child.start()
    while not cache.exists() or get_cache_size(cache) < 1_000_000:
        time.sleep(0.001)
    child.kill()
    child.join()
    server.reset()
    assert read_stream(storage.open(url)) == DATA


def test_full_disk_only_warns(server, cache):
    def read_with_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        with pytest.warns(UserWarning, match="cannot be written"):
            assert Storage(cache_dir=cache).open(f"{server.url}/a.tar").read(0, len(DATA)) == DATA

    child = fork.Process(target=read_with_full_disk)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert read_stream(Storage(cache_dir=cache).open(f"{server.url}/a.tar")) == DATA


def test_object_without_version_is_not_cached(cache):
    with pytest.warns(UserWarning, match="not cached"):
        assert read_stream(Storage(cache_dir=cache).open("pipe:echo a")) == b"a\n"
    assert not cache.exists()


def test_arguments_override_environment(monkeypatch):
    monkeypatch.setenv("WDS_CACHE", "/a")
    monkeypatch.setenv("WDS_CACHE_SIZE", "1e9")
    assert (Storage().cache_dir, Storage().cache_size) == ("/a", 10**9)
    assert Storage(cache_dir="/b", cache_size=-1).cache_dir == "/b"
    assert Storage(cache_size=0).cache_dir is None
