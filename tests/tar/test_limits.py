"""Size limits. Tests that limit memory, time or open files run in a subprocess."""

import gzip
import os
import tarfile

import pytest

import streamshard as ss
from streamshard.storage.compression import zstd
from streamshard.tar.headers import MAX_NAME_SIZE
from streamshard.tar.walk import MAX_EXTENSION_SIZE
from tests.shards import collect_labels, write_shards
from tests.tar.helpers import (
    EXHAUSTIVE,
    create_index,
    create_tar_bytes,
    each_read_mode,
    read_samples,
    run_script,
    save_shard,
)

HUGE = (8 << 30) + 1
FIRST, LAST = create_tar_bytes({"0.cls": b"0"})[:1024], create_tar_bytes({"2.cls": b"2"})
LIMITED_PROLOGUE = """
    import resource, sys
    import streamshard as ss
    from streamshard.tasks.index import index
    ss.WebDataset
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
"""
pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")


def create_header(name, size, kind=tarfile.REGTYPE, format=tarfile.GNU_FORMAT):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(format)


def compress_with_zeros(before, size, after=b""):
    """Return a zstd file with `size` zeros between `before` and `after`."""
    count, rest = divmod(size, 64 << 20)
    return zstd.compress(before) + zstd.compress(bytes(64 << 20)) * count + zstd.compress(bytes(rest) + after)


@each_read_mode
def test_input_at_limits_is_read_and_beyond_them_rejected(tmp_path, read_mode):
    name = "n" * (MAX_NAME_SIZE - 4)
    assert (
        read_samples(save_shard(tmp_path, create_tar_bytes({f"{name}.cls": b""}, tarfile.GNU_FORMAT), read_mode))[0][
            "__key__"
        ]
        == name
    )
    with pytest.raises(ss.ShardError, match="name of over 4,096 bytes"):
        read_samples(save_shard(tmp_path, create_tar_bytes({f"{name}n.cls": b""}, tarfile.GNU_FORMAT), read_mode))

    def create_extended_tar(size):
        record = f"{size} comment=".encode().ljust(size - 1, b"c") + b"\n"
        return FIRST + create_header("x", size, tarfile.XHDTYPE) + record + bytes(-size % 512) + LAST

    assert collect_labels(read_samples(save_shard(tmp_path, create_extended_tar(MAX_EXTENSION_SIZE), read_mode))) == [
        0,
        2,
    ]
    with pytest.raises(ss.ShardError, match="extension of over 1,048,576 bytes"):
        read_samples(save_shard(tmp_path, create_extended_tar(MAX_EXTENSION_SIZE + 1), read_mode))


@pytest.mark.slow
def test_decompression_and_pattern_bombs_are_rejected_within_resource_limits(tmp_path):
    bombs = {
        "zeros": (compress_with_zeros(FIRST, 1 << 40), "bytes of zeros"),
        "extension": (compress_with_zeros(create_header("x", 1 << 40, tarfile.XHDTYPE), 1 << 40), "extension of over"),
        "name": (
            compress_with_zeros(create_header("x", 1 << 40, tarfile.GNUTYPE_LONGNAME), 1 << 40),
            "extension of over",
        ),
        "member": (compress_with_zeros(create_header("0.bin", 1 << 40), 1 << 40), "over half of the memory"),
        "key": (zstd.compress(create_header("0.bin", 0) * 10_000) * 10_000, "members in a row"),
        "extensions": (zstd.compress(create_header("x", 0, tarfile.XHDTYPE) * 10_000) * 10_000, "damaged header"),
        "gzip": (gzip.compress(bytes(1 << 20)) * 5000, "bytes of zeros"),
    }
    causes = {}
    for name, (data, cause) in bombs.items():
        (tmp_path / name).write_bytes(data)
        causes[f"{tmp_path}/{name}"] = cause
    (tmp_path / "unfinished").write_bytes(FIRST)
    os.truncate(tmp_path / "unfinished", 1 << 40)
    causes[f"{tmp_path}/unfinished"] = "unfinished download"
    for pattern in ("{0..99999999999}", "{a,b}" * 64, "{" * 5000 + "a,b" + "}" * 5000, "{0..%s}" % ("9" * 5000)):
        causes[pattern + ".tar"] = "more than 10,000,000 shards"
    script = """
    for url in sys.argv[1:]:
        try:
            print(len(list(ss.WebDataset(url))))
        except ss.ShardError as error:
            print(error)
    """
    for message, cause in zip(run_script(LIMITED_PROLOGUE + script, *causes), causes.values(), strict=True):
        assert cause in message


def write_sparse_shard(path, size, format):
    """Write three samples with a sparse member of `size` bytes in the middle. Return the bytes before it."""
    before = FIRST + create_header("1.cls", 1) + b"1".ljust(512, b"\0") + create_header("1.bin", size, format=format)
    with open(path, "wb") as file:
        file.write(before)
        file.seek(size + -size % 512, os.SEEK_CUR)
        file.write(LAST)
    return before


@pytest.mark.slow
def test_members_over_8_gb_are_skipped_in_bounded_memory(tmp_path):
    write_sparse_shard(tmp_path / "gnu.tar", HUGE, tarfile.GNU_FORMAT)
    write_sparse_shard(tmp_path / "pax.tar", HUGE, tarfile.PAX_FORMAT)
    size = HUGE if EXHAUSTIVE else 400 << 20  # These two go through every byte.
    before = write_sparse_shard(tmp_path / "indexed.tar", size, tarfile.PAX_FORMAT)
    (tmp_path / "stream").write_bytes(compress_with_zeros(before, size + -size % 512, LAST))
    script = """
    gnu, pax, indexed, stream = (f"{sys.argv[1]}/{name}" for name in ("gnu.tar", "pax.tar", "indexed.tar", "stream"))
    assert not index(indexed, workers=1).faults
    for path in (gnu, pax, indexed):
        print(*ss.WebDataset(path).decode().to_tuple("cls"))
    print(*ss.WebDataset(stream, select_files=lambda name: name.endswith("cls")).decode().to_tuple("cls"))
    list(ss.WebDataset(gnu, handler=print, empty_check=False))
    """
    *lines, error_message = run_script(LIMITED_PROLOGUE + script, tmp_path)
    assert lines == ["(0,) (1,) (2,)"] * 4
    assert "gnu.tar has 8,589,934,593 bytes in one member" in error_message


@pytest.mark.parametrize("indexed", [False, True])
def test_member_larger_than_one_read_call_is_read_completely(tmp_path, indexed):
    size = (1 << 30) + 512
    data_offset = len(write_sparse_shard(tmp_path / "a.tar", size, tarfile.GNU_FORMAT))
    with open(tmp_path / "a.tar", "r+b") as file:
        os.pwrite(file.fileno(), b"head", data_offset)
        os.pwrite(file.fileno(), b"tail", data_offset + size - 4)
    if indexed:
        create_index(tmp_path / "a.tar")
    data = read_samples(tmp_path / "a.tar")[1]["bin"]
    assert (len(data), data[:4], data[-4:]) == (size, b"head", b"tail")


def test_10_000_shards_under_a_limit_of_256_open_files(tmp_path):
    (path,) = write_shards(tmp_path, [2])
    for kind in ("indexed", "unindexed"):
        (tmp_path / kind).mkdir()
        for n in range(10_000):
            for suffix in ("", ".ssidx") if kind == "indexed" else ("",):
                os.link(path + suffix, f"{tmp_path}/{kind}/{n}.tar{suffix}")
    script = """
    for kind in ("indexed", "unindexed"):
        dataset = ss.WebDataset(f"{sys.argv[1]}/{kind}").shuffle(100).to_tuple("__url__", "__key__")
        print(len({sample for batch in ss.WebLoader(dataset, 500, num_workers=2, collate_fn=list) for sample in batch}))
    """
    assert run_script(LIMITED_PROLOGUE + script, tmp_path) == ["20000", "20000"]


def test_read_only_data_directory_is_not_modified(tmp_path):
    data = tmp_path / "data"
    write_shards(data, [3, 4], indexed=False)
    data.chmod(0o555)
    before = data.stat().st_mtime_ns  # Root may write there all the same, which this would show.
    try:
        assert collect_labels(ss.WebLoader(ss.WebDataset(data), batch_size=None)) == list(range(7))
        create_index(data, index_dir=tmp_path / "indexes")
        loader = ss.WebLoader(ss.WebDataset(data, index_dir=tmp_path / "indexes"), batch_size=None)
        assert len(loader) == 7 and collect_labels(loader) == list(range(7))
        assert data.stat().st_mtime_ns == before
    finally:
        data.chmod(0o755)
