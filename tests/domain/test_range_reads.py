import gzip
import io
import math
import os
import tarfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard as ss
from streamshard.codecs import arrays, tensors
from streamshard.tar.block_checksums import CHECKSUM_BLOCK_SIZE as BLOCK
from tests.domain.helpers import assemble_parts, create_dataset, read_on_each_rank, save_to_bytes, write_shard
from tests.servers import HttpServer

ROWS = np.arange(1_500_000, dtype="f4").reshape(-1, 3)
VALUES_BY_FORMAT = {"npy": ROWS, "npz": {"x": ROWS, "t": np.ones(2)}, "safetensors": {"x": ROWS}}


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("array_format", [*VALUES_BY_FORMAT, "fortran"])
def test_rank_fetches_only_the_bytes_of_its_part(tmp_path, array_format, indexed):
    field, value = (
        ("npy", save_to_bytes(np.save, np.asfortranarray(ROWS)))
        if array_format == "fortran"
        else (array_format, VALUES_BY_FORMAT[array_format])
    )
    size = os.path.getsize(write_shard(tmp_path, [{field: value, "cls": 1}], indexed=indexed))
    # Two blocks for each run, and those of the headers. A Fortran-ordered part has one run for each column.
    max_block_count = {"fortran": 7, "npz": 4}.get(array_format, 3) if indexed else 0
    with HttpServer(tmp_path) as server:
        for rank_count in (2, 8):
            parts = []
            for rank in range(rank_count):
                server.reset()
                (sample,) = create_dataset(f"{server.url}/a.tar", rank, rank_count).decode()
                parts.append(sample[field] if field == "npy" else sample[field]["x"])
                assert sum(server.sent.values()) <= size / rank_count + max_block_count * BLOCK + 16384
            assert np.array_equal(assemble_parts(parts), ROWS)


def test_an_inner_axis_is_fetched_in_few_requests(tmp_path):
    volume = np.arange(4 * 400 * 500, dtype="f4").reshape(4, 400, 500)
    write_shard(tmp_path, [{"npy": volume}])
    with HttpServer(tmp_path) as server:
        for axis, max_fraction in ((1, 0.26), (2, 1)):
            server.reset()
            samples = read_on_each_rank(f"{server.url}/a.tar", 4, placements={"npy": axis})
            assert np.array_equal(assemble_parts([sample["npy"] for sample in samples]), volume)
            assert server.sent["a.tar"] / 4 < max_fraction * volume.nbytes + 5 * BLOCK and len(server.requests) < 4 * 20


@pytest.mark.parametrize(("axis", "dtype"), [(0, "<f4"), (0, ">f4"), (1, "<f4")])
def test_memory_grows_by_little_more_than_the_part(tmp_path, axis, dtype):
    path = write_shard(tmp_path, [{"npy": np.ones((1 << 20, 32), dtype)}])
    loader = ss.WebLoader(create_dataset(path, 1, 4, placements={"npy": axis}).decode())
    tracemalloc.start()
    (batch,) = loader
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["npy"].nbytes == 32 << 20 <= peak < 1.3 * (32 << 20)
    assert loader.stats().bytes == 32 << 20


def test_shard_without_range_support_raises(tmp_path):
    with pytest.raises(ss.ShardError, match=r"a.tar.gz cannot be read by range"):
        read_on_each_rank(write_shard(tmp_path, [{"npy": ROWS[:2000]}], "a.tar.gz"), 2)
    path = write_shard(tmp_path, [{"npy": ROWS[:2000]}], indexed=False)
    with pytest.raises(ss.ShardError, match="cannot be read by range"):
        read_on_each_rank(f"pipe:cat {path}", 2)
    with HttpServer(tmp_path, ignore_range=True) as server, pytest.raises(ss.ShardError, match="supports Range"):
        read_on_each_rank(f"{server.url}/a.tar", 2)


def write_with_tarfile(directory, members):
    with tarfile.open(directory / "a.tar", "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(f"0000.{name}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return str(directory / "a.tar")


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("v.npz", save_to_bytes(np.savez_compressed, x=ROWS[:2000])),
        ("v.npy.gz", gzip.compress(save_to_bytes(np.save, ROWS[:2000]))),
        ("v.npz.gz", gzip.compress(save_to_bytes(np.savez, x=ROWS[:2000]))),
    ],
    ids=["npz", "npy.gz", "npz.gz"],
)
def test_a_compressed_member_is_an_error_unless_it_is_replicated(tmp_path, field, data):
    path = write_with_tarfile(tmp_path, {field: data})
    with pytest.raises(ss.ShardError, match=rf"a.tar: 0000.{field}.* is compressed"):
        read_on_each_rank(path, 2)
    value = read_on_each_rank(path, 2, placements={"v": "replicate"})[1][field]
    assert np.array_equal(value if "npy" in field else value["x"], ROWS[:2000])


def test_read_error_raises_under_any_handler(tmp_path):
    path = write_shard(tmp_path, [{"npy": ROWS, "txt": "valid"}] * 2)
    skipping_options = {"handler": ss.warn_and_continue, "retries": 0}
    with HttpServer(tmp_path) as server:
        server.fail("drop", at=ROWS.nbytes * 3 // 4, times=math.inf)
        assert len(list(create_dataset(f"{server.url}/a.tar", 0, 2, dataset_options=skipping_options))) == 2
        with pytest.raises(ss.ShardError, match=r"a\.tar"):
            list(create_dataset(f"{server.url}/a.tar", 1, 2, dataset_options=skipping_options))
    with open(path, "r+b") as file:
        file.seek(file.read().index(b"valid"))
        file.write(b"w")
    with pytest.raises(ss.ShardError, match=r"0000.txt does not match its checksum.*no handler may skip"):
        list(create_dataset(path, 0, 2, dataset_options=skipping_options))


def change_byte(path, content):
    """Change the first byte of `content` in the file `path`."""
    with open(path, "r+b") as file:
        file.seek(file.read().index(content))
        file.write(bytes([content[0] ^ 1]))


@pytest.mark.parametrize("row_count", [2000, len(ROWS)], ids=["member checksum", "block checksums"])
@pytest.mark.parametrize("array_format", VALUES_BY_FORMAT)
def test_changed_byte_raises_on_the_rank_that_reads_it(tmp_path, array_format, row_count):
    value = ROWS[:row_count] if array_format == "npy" else {"x": ROWS[:row_count]}
    path = write_shard(tmp_path, [{array_format: value, "txt": "." * 5000}])
    change_byte(path, ROWS[row_count * 5 // 8].tobytes())
    with pytest.raises(ss.ShardError, match=rf"0000.{array_format} does not match its checksum"):
        list(create_dataset(path, 2, 4))
    if row_count > 2000:
        assert len(list(create_dataset(path, 1, 4))) == 1


def test_changed_array_header_raises(tmp_path):
    path = write_shard(tmp_path, [{"npy": ROWS}])
    change_byte(path, b"500000, 3)")
    with pytest.raises(ss.ShardError, match="does not match its checksum"):
        list(create_dataset(path, 2, 4))


@pytest.mark.parametrize(
    ("shape", "is_verified"),
    [((40, 32768), True), ((4000, 256), True), ((20, 8192), True), ((100, 8192), False)],
    ids=["long runs", "close runs", "few runs", "many short runs far apart"],
)
def test_inner_axis_split_is_verified_unless_that_multiplies_its_bytes(tmp_path, shape, is_verified):
    array = np.arange(math.prod(shape), dtype="u4").reshape(shape)
    path = write_shard(tmp_path, [{"npy": array}])
    change_byte(path, array[10, 5:9].tobytes())
    dataset = create_dataset(path, 0, 4, placements={"npy": 1})
    if is_verified:
        with pytest.raises(ss.ShardError, match="does not match its checksum"):
            list(dataset)
    else:
        (sample,) = dataset
        assert np.argwhere(sample["npy"].data != array[:, :2048]).tolist() == [[10, 5]]


def test_long_part_costs_at_most_two_blocks_and_the_header(tmp_path):
    array = np.arange(9_000_000, dtype="u4")
    write_shard(tmp_path, [{"npy": array}])
    with HttpServer(tmp_path) as server:
        dataset = create_dataset(f"{server.url}/a.tar", 1, 2)
        server.reset()
        (sample,) = dataset
        assert np.array_equal(sample["npy"].data, array[4_500_000:])
        ranges = [request.sent for request in server.requests if request.path == "a.tar" and request.sent != 4608]
        assert 0 < sum(ranges) - BLOCK - array.nbytes // 2 < BLOCK  # The part ends where the member ends.


def test_rank_fetches_only_the_frames_of_its_part(tmp_path):
    size = os.path.getsize(write_shard(tmp_path, [{"npy": ROWS}], "a.tar.zst"))
    with HttpServer(tmp_path) as server:
        parts = [sample["npy"] for sample in read_on_each_rank(f"{server.url}/a.tar.zst", 8)]
        assert np.array_equal(assemble_parts(parts), ROWS)
        assert server.sent["a.tar.zst"] / 8 < 0.55 * size  # The header's frame and at most two more, of six.


def test_shard_truncated_during_iteration_raises(tmp_path):
    path = write_shard(tmp_path, [{"npy": ROWS}] * 2)
    samples = iter(create_dataset(path, 1, 2))
    next(samples)
    os.truncate(path, ROWS.nbytes * 7 // 4)
    with pytest.raises(ss.ShardError, match=r"a.tar ends before the end of 0001.npy.*truncated"):
        next(samples)


@settings(max_examples=300)
@given(st.sampled_from(list(VALUES_BY_FORMAT)), st.integers(-130, 200), st.integers(0, 255), st.booleans())
def test_damaged_headers_give_a_part_or_a_shard_error(tmp_path_factory, array_format, offset, byte, is_truncated):
    encoders = {
        "npy": lambda x: arrays.numpy_dumps(x["x"]),
        "npz": arrays.npz_dumps,
        "safetensors": tensors.safetensors_dumps,
    }
    data = bytearray(encoders[array_format]({"x": np.arange(40.0)}))
    data[offset] = byte
    path = write_with_tarfile(
        tmp_path_factory.mktemp("damaged"), {array_format: data[:offset] if is_truncated else data}
    )
    try:
        (sample,) = create_dataset(path, 1, 2, auto_shard_size=2)
    except ss.ShardError as error:
        assert "a.tar" in str(error) and "0000" in str(error)
    else:
        assert not is_truncated or isinstance(sample[array_format], bytes)
