"""Large fields are read lazily, with the same results and checks as small fields."""

import os
import random
import shutil
import time
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

import streamshard as ss
from streamshard.storage.local import LocalBlob
from tests.shards import write_shards

ARRAY_LAYOUTS = {
    "plain": lambda array, n: array,
    "fortran": lambda array, n: np.asfortranarray(array),
    "some in fortran order": lambda array, n: np.asfortranarray(array) if n % 7 == 3 else array,
    "big-endian": lambda array, n: array.astype(">f4"),
    "mixed types of one size": lambda array, n: array.astype(np.int32 if n == 11 else np.float32),
    "mixed sizes": lambda array, n: array.astype(np.float64 if n % 9 == 0 else np.float32),
}


def create_array(n):
    return (np.arange(100 * 90, dtype=np.float32) + n).reshape(100, 90)


def write_array_shards(directory, indexed, layout="plain", corrupt=None):
    def create_large_sample(n):
        data = (
            ss.numpy_dumps(create_array(n))
            if layout == "plain"
            else save_npy(ARRAY_LAYOUTS[layout](create_array(n), n), directory)
        )
        return {"__key__": f"{n:03d}", "cls": n, "npy": corrupt(data) if corrupt and n == 50 else data}

    return write_shards(directory, [40, 45], indexed=indexed, sample_factory=create_large_sample)


def save_npy(array, directory):
    np.save(directory / "array.npy", array)
    return (directory / "array.npy").read_bytes()


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("layout", ARRAY_LAYOUTS)
def test_batches_contain_the_stored_arrays(tmp_path, layout, indexed):
    dataset = (
        ss.WebDataset(write_array_shards(tmp_path, indexed, layout), shardshuffle=True).decode().to_tuple("npy", "cls")
    )
    for batches in (dataset.batched(16), ss.WebLoader(dataset, 16), ss.WebLoader(dataset, 16, num_workers=2)):
        pairs = [pair for arrays, labels in batches for pair in zip(np.asarray(arrays), labels.tolist())]
        assert sorted(n for _, n in pairs) == list(range(85))
        assert all(np.array_equal(array, create_array(n)) for array, n in pairs)
    assert all(array.flags.writeable and np.array_equal(array, create_array(n)) for array, n in dataset)


def corrupt_eleventh_array(path):
    with open(path, "r+b") as file:
        file.seek(10 * (3 * 512 + 36_352) + 20_000)
        file.write(b"\xff")


def create_loader(urls):
    return ss.WebLoader(ss.WebDataset(urls).decode().to_tuple("npy", "cls"), 16)


def test_changed_payload_raises(tmp_path):
    urls = write_array_shards(tmp_path, True)
    corrupt_eleventh_array(urls[1])
    with pytest.raises(ss.ShardError, match=r"part-001.tar: 050.npy does not match its checksum"):
        list(create_loader(urls))


@pytest.mark.parametrize("indexed", [True, False])
def test_shard_truncated_before_lazy_read_raises(tmp_path, indexed):
    urls = write_array_shards(tmp_path, indexed)
    batches = iter(create_loader(urls))
    assert torch.equal(next(batches)[0][3], torch.from_numpy(create_array(3)))
    os.truncate(urls[0], 700_000)
    with pytest.raises(ss.ShardError, match=r"part-000.tar .*truncated"):
        list(batches)


def test_invalid_npy_error_names_the_member(tmp_path):
    with pytest.raises(ss.DecodingError, match=r"050.npy in .*part-001.tar"):
        list(create_loader(write_array_shards(tmp_path, True, corrupt=lambda data: b"not numpy" + data[9:])))


def test_stopping_handler_keeps_the_samples_before_the_damage(tmp_path):
    urls = write_array_shards(tmp_path, True)
    corrupt_eleventh_array(urls[1])
    for split in ("auto", "shard"):
        dataset = ss.WebDataset(urls, handler=ss.ignore_and_stop, split=split).decode()
        assert [sample["cls"] for sample in dataset] == list(range(50))


def create_blob(n):
    return random.Random(n).randbytes([60_000, 0, 9, 45_000][n % 4])


def write_blob_shards(directory, indexed, sizes=(40, 45)):
    def create_large_sample(n):
        return {
            "__key__": f"{n:03d}",
            "cls": n,
            "bin": create_blob(n),
            "npy": create_array(n),
            "raw": create_blob(n + 1),
        }

    return write_shards(directory, sizes, indexed=indexed, sample_factory=create_large_sample)


CONSUMERS = {
    "samples": lambda data: ([[value] for value in sample] for sample in data),
    "batched": lambda data: data.batched(16),
    "shuffled and mapped": lambda data: data.shuffle(9).map(tuple).batched(16),
    "a loader": lambda data: ss.WebLoader(data, 16),
    "workers": lambda data: ss.WebLoader(data, 16, num_workers=2),
    "batched in workers": lambda data: ss.WebLoader(data.batched(16), None, num_workers=2),
    "batches passed to user code": lambda data: ss.WebLoader(
        data.batched(16).map_tuple(None, lambda column: [value[:] for value in column]), None, num_workers=2
    ),
    "rebatched": lambda data: ss.WebLoader(data, 16, num_workers=2).rebatch(7, buffer=20),
}


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("consumer", CONSUMERS)
def test_bytes_of_any_size_arrive_as_bytes(tmp_path, consumer, indexed):
    dataset = (
        ss.WebDataset(write_blob_shards(tmp_path, indexed), shardshuffle=True)
        .decode()
        .to_tuple("cls", "bin", "raw", "npy")
    )
    samples = [sample for batch in CONSUMERS[consumer](dataset) for sample in zip(*batch, strict=True)]
    assert sorted(int(sample[0]) for sample in samples) == list(range(85))
    for n, bin_value, raw_value, array in samples:
        assert (type(bin_value), bin_value, raw_value) == (bytes, create_blob(int(n)), create_blob(int(n) + 1))
        assert np.array_equal(array, create_array(int(n)))


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("consumer", ["samples", "batched", "workers"])
def test_shard_modified_during_iteration_raises(tmp_path, consumer, indexed):
    urls = write_blob_shards(tmp_path, indexed, [400])
    batches = iter(CONSUMERS[consumer](ss.WebDataset(urls).to_tuple("cls", "bin", "raw")))
    next(batches)
    with open(urls[0], "r+b") as file:
        file.seek(file.read().rindex(create_blob(396)[:50], 0, -100_000) + 5)
        file.write(b"changed")
    with pytest.raises(ss.ShardError, match=r"part-000.tar.*(does not match its checksum|was changed)"):
        list(batches)


@pytest.mark.parametrize("consumed_count", [1, 30, 55])
@pytest.mark.parametrize("consumer", ["samples", "batched"])
def test_no_data_is_yielded_from_a_modified_unindexed_shard(tmp_path, consumer, consumed_count):
    urls = write_shards(
        tmp_path, [90], indexed=False, sample_factory=lambda n: {"__key__": f"{n}", "bin": b"a" * 100_000}
    )
    batches, actual = iter(CONSUMERS[consumer](ss.WebDataset(urls).to_tuple("bin"))), []
    while len(actual) < consumed_count:
        actual += next(batches)[0]
    with open(urls[0], "r+b") as file:
        file.write(b"b" * (os.path.getsize(urls[0]) + 1))
    with pytest.raises(ss.ShardError, match="was changed"):
        for (column,) in batches:
            actual += column
    assert set(actual) == {b"a" * 100_000}


def test_iterator_is_exhausted_after_an_error(tmp_path):
    urls = write_array_shards(tmp_path, True)
    corrupt_eleventh_array(urls[0])
    samples = iter(ss.WebDataset(urls))
    assert [int(next(samples)["cls"]) for _ in range(10)] == list(range(10))
    with pytest.raises(ss.ShardError):
        next(samples)
    assert list(samples) == [] and samples.state_dict()["emitted_count"] == 10


def test_decode_handler_can_skip_an_invalid_npy(tmp_path):
    urls = write_array_shards(tmp_path, True, corrupt=lambda data: b"not numpy" + data[9:])
    dataset = ss.WebDataset(urls).decode(handler=ss.ignore_and_continue).to_tuple("cls", "npy").batched(16)
    assert [n for labels, _ in dataset for n in labels] == [n for n in range(85) if n != 50]


def test_batch_from_many_unindexed_shards_keeps_few_files_open(tmp_path, monkeypatch):
    urls, descriptor_counts, original_init = write_blob_shards(tmp_path, False, [2] * 150), [], LocalBlob.__init__

    def init_and_count(self, path):
        descriptor_counts.append(psutil.Process().num_fds())
        original_init(self, path)

    monkeypatch.setattr(LocalBlob, "__init__", init_and_count)
    ((column,),) = ss.WebDataset(urls).to_tuple("bin").batched(300)
    assert column == list(map(create_blob, range(300))) and max(descriptor_counts) - descriptor_counts[0] < 40


def test_lazy_read_time_is_attributed_to_the_read_stage(tmp_path, monkeypatch):
    urls, read = write_blob_shards(tmp_path, True), LocalBlob.read
    monkeypatch.setattr(LocalBlob, "read", lambda *arguments: time.sleep(0.003) or read(*arguments))
    loader = ss.WebLoader(ss.WebDataset(urls).to_tuple("bin").map(len), 16)
    assert sum(map(len, loader)) == 85
    assert loader.stats().seconds["read"] > 85 * 0.003 and loader.stats().bottleneck == "read"


@pytest.mark.parametrize("size", [10, 9000])
def test_second_decode_leaves_arrays_unchanged(tmp_path, size):
    urls = write_shards(tmp_path, [20], sample_factory=lambda n: {"__key__": f"{n}", "cls": n, "npy": np.full(size, n)})
    dataset = ss.WebDataset(urls).decode(only="npy").decode().to_tuple("npy", "cls")
    assert [(array.flags.writeable, array.tolist()) for array, _ in dataset] == [(True, [n] * size) for n in range(20)]


def test_loader_converts_a_tuple_of_large_bytes_to_a_list_like_torch(tmp_path):
    dataset = (
        ss.WebDataset(write_blob_shards(tmp_path, True, [8]))
        .to_tuple("bin")
        .batched(8, torch.utils.data.default_collate)
    )
    assert list(ss.WebLoader(dataset, None, num_workers=1)) == [[list(map(create_blob, range(8)))]]


def test_stage_may_copy_every_shard_to_the_same_path(tmp_path):
    def copy_shards(shards):
        for shard in shards:
            yield {"url": str(shutil.copyfile(shard["url"], tmp_path / "scratch.tar"))}

    stages = [
        ss.SimpleShardList(write_blob_shards(tmp_path, False)),
        copy_shards,
        ss.tarfile_to_samples(),
        ss.to_tuple("bin"),
    ]
    batches = ss.DataPipeline(*stages, ss.batched(7))
    assert [value for (column,) in batches for value in column] == list(map(create_blob, range(85)))


def test_memory_is_bounded_when_large_samples_follow_small_ones(tmp_path):
    def create_large_sample(n):
        return {"__key__": f"{n}", "bin": bytes(10 if n < 3950 else 2_000_000)}

    dataset = ss.WebDataset(write_shards(tmp_path, [4000], sample_factory=create_large_sample))
    tracemalloc.start()
    try:
        assert sum(len(sample["bin"]) for sample in dataset) == 39_500 + 100_000_000
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
