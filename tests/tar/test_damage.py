import gzip
import io
import os
import shutil
import tarfile
from pathlib import Path

import orjson
import pytest

import streamshard as ss
from streamshard.storage.store import Storage
from streamshard.tar.scan import scan_shard
from streamshard.tar.stream import stream_samples
from tests.servers import HttpServer
from tests.shards import collect_labels, create_numbered_sample, write_shards
from tests.tar.helpers import (
    EXHAUSTIVE,
    create_index,
    create_link,
    create_members,
    create_tar_bytes,
    each_read_mode,
    get_expected_samples,
    read_samples,
    read_with_skipping_handler,
    remove_url,
    save_shard,
)

FILES = {"0.cls": b"0", "0.jpg": b"a" * 513, "é.cls": b"1", "é.jpg": b""}
VALID_TAR = create_tar_bytes(FILES, tarfile.PAX_FORMAT)
END = 9 * 512 + 1024


def overwrite_shard(path, data, read_mode):
    """Replace a shard's content without updating its index."""
    Path(path).write_bytes(gzip.compress(data, 0) if read_mode == "stream" else data)


def flip_bit(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def assert_error_is_reported(path, expected):
    """Assert that reading raises and names the shard, and that a handler gets only valid samples."""
    with pytest.raises(ss.ShardError, match=Path(path).name):
        read_samples(path)
    samples, errors, skipped = read_with_skipping_handler(path)
    assert all(sample in expected for sample in samples)
    assert errors and sum(skipped.values()) >= len(errors)
    return samples


def test_end_constant_matches_sample_tar():
    with tarfile.open(fileobj=io.BytesIO(VALID_TAR)) as tar:
        assert tar.getmembers()[-1].offset_data == END + 512


@each_read_mode
def test_truncation_at_any_byte_is_reported(tmp_path, read_mode):
    path = save_shard(tmp_path, VALID_TAR, read_mode)
    edges = [block + offset for block in range(512, END + 1024, 512) for offset in (-1, 0, 1)]
    for size in range(END + 1024) if EXHAUSTIVE else [*range(0, END + 1024, 101), *edges]:
        overwrite_shard(path, VALID_TAR[:size], read_mode)
        assert_error_is_reported(path, get_expected_samples(FILES))


@each_read_mode
def test_truncation_beyond_window_keeps_earlier_samples(tmp_path, read_mode):
    files = create_members(5, 200)
    data = create_tar_bytes(files)
    path = save_shard(tmp_path, data, read_mode)
    for size in (1 << 20, 2 << 20, (2 << 20) + 1, 3_333_333, 5 << 20):
        overwrite_shard(path, data[:size], read_mode)
        samples = assert_error_is_reported(path, get_expected_samples(files))
        assert samples == get_expected_samples(files)[: len(samples)]
        assert len(samples) == 0 if read_mode == "indexed" else len(samples) >= size // 31_744 - 1


def test_truncation_inside_large_stream_member_is_reported(tmp_path):
    data = create_tar_bytes({"0.cls": b"0", "1.cls": b"1", "1.bin": b"x" * (9 << 20)})
    with pytest.raises(ss.ShardError, match=r"ends at byte 5,000,000, inside 1\.bin"):
        read_samples(save_shard(tmp_path, data[:5_000_000], "stream"))


@pytest.mark.parametrize("read_mode", ["unindexed", "stream"])
def test_truncation_never_yields_partial_sample(tmp_path, read_mode):
    files = create_members(6)
    scattered = create_tar_bytes(sorted(files.items(), key=lambda member: member[0].endswith("cls")))
    path = save_shard(tmp_path, scattered[: scattered.index(b"0004.cls") + 100], read_mode)
    assert assert_error_is_reported(path, get_expected_samples(files)) == get_expected_samples(files)[:3]
    linked = create_tar_bytes({"a.cls": b"0", "b.jpg": create_link(tarfile.SYMTYPE, "c.jpg"), "c.jpg": b"x" * 2000})
    assert_error_is_reported(save_shard(tmp_path, linked[:3000], read_mode), [{"__key__": "a", "cls": b"0"}])


@each_read_mode
def test_flipped_header_bit_is_reported(tmp_path, read_mode):
    path = save_shard(tmp_path, VALID_TAR, read_mode)
    for header in (0, 2560, 3584):  # The first, a PAX header, and the one that it belongs to.
        for bit in range(header % 7, 4096, 1 if EXHAUSTIVE else 67):
            data = flip_bit(VALID_TAR, 8 * header + bit)
            overwrite_shard(path, data, read_mode)
            if not changes_only_checksum_padding(VALID_TAR, data, header):
                assert_error_is_reported(path, get_expected_samples(FILES))


def changes_only_checksum_padding(before, after, header):
    """Space, NUL and a leading 0 are one bit apart, and tars differ in which they pad with."""
    old, new = (data[header + 148 : header + 156] for data in (before, after))
    return old != new and old.lstrip(b"0 ").rstrip(b"\0 ") == new.lstrip(b"0 ").rstrip(b"\0 ")


def test_both_parsers_detect_every_flipped_header_bit(tmp_path):
    valid = create_tar_bytes({"0.cls": b"0", "1.cls": b"1"})[:3072]
    with open(tmp_path / "a.tar", "wb", buffering=0) as file:
        for bit in range(8 * 1024, 8 * 1536):
            data = flip_bit(valid, bit)
            if changes_only_checksum_padding(valid, data, 1024):
                continue
            os.pwrite(file.fileno(), data, 0)
            with Storage().open(file.name) as blob:
                assert scan_shard(blob).error is not None, bit
                with pytest.raises(ss.ShardError):
                    list(stream_samples(blob, blob.stream()))


@each_read_mode
@pytest.mark.parametrize("start, stop", [(1024, 1536), (3584, END + 512)], ids=["one header", "after a PAX header"])
def test_zeroed_header_is_not_an_end_marker(tmp_path, read_mode, start, stop):
    path = save_shard(tmp_path, VALID_TAR, read_mode)
    overwrite_shard(path, VALID_TAR[:start] + bytes(stop - start) + VALID_TAR[stop:], read_mode)
    assert_error_is_reported(path, get_expected_samples(FILES))


@pytest.mark.parametrize("filler", [0, 150])
def test_wrong_gzip_checksum_and_truncated_trailer_are_reported(tmp_path, filler):
    files = create_members(5, filler)
    packed = gzip.compress(create_tar_bytes(files), 1)
    for data in (flip_bit(packed, 8 * len(packed) - 60), packed[:-1], packed[:-8], packed[: len(packed) // 2]):
        (tmp_path / "a.tgz").write_bytes(data)
        assert_error_is_reported(tmp_path / "a.tgz", get_expected_samples(files))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("settings", [{}, {"shardshuffle": True}, {"split": "shard"}])
def test_changed_payload_skips_and_counts_one_sample(tmp_path, workers, settings):
    paths = write_shards(tmp_path, [40, 40])
    Path(paths[1]).write_bytes(Path(paths[1]).read_bytes().replace(b"text 45", b"text 54"))
    with pytest.raises(ss.ShardError, match=r"part-001\.tar: 000045\.txt does not match"):
        list(ss.WebLoader(ss.WebDataset(paths, **settings), batch_size=None, num_workers=workers))
    dataset = ss.WebDataset(paths, handler=ss.ignore_and_continue, **settings)
    loader = ss.WebLoader(dataset, batch_size=None, num_workers=workers)
    assert sorted(collect_labels(loader)) == [n for n in range(80) if n != 45]
    assert loader.stats().skipped == {"read: damaged sample": 1}
    with pytest.raises(ss.ShardError, match=r"000045\.txt"):
        ss.IndexedDataset(paths)[45]


@pytest.mark.parametrize("with_index", [True, False])
def test_missing_file_and_unmatched_pattern_raise(tmp_path, with_index):
    paths = write_shards(tmp_path, [3, 3, 3], indexed=with_index)
    os.unlink(paths[1])
    with pytest.raises(ss.MissingShardError, match=r"part-001\.tar"):
        ss.WebDataset(paths)
    samples, _, skipped = read_with_skipping_handler(paths)
    assert (collect_labels(samples), skipped) == ([0, 1, 2, 6, 7, 8], {"read: rest of a shard": 1})
    with pytest.raises(ss.MissingShardError, match=r"other-\*\.tar matches no shard"):
        ss.WebDataset(f"{tmp_path}/other-*.tar", handler=ss.ignore_and_continue)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"<html>Sign in", "page of text"),
        (b"version https://git-lfs.github.com", "Git LFS"),
        (b"PK" * 400, "not a tar"),
    ],
)
def test_error_identifies_non_tar_content(tmp_path, content, cause):
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(ss.ShardError, match=f"a.tar .*{cause}"):
        read_samples(tmp_path / "a.tar")


def test_damaged_index_yields_no_wrong_sample(tmp_path):
    path = save_shard(tmp_path, VALID_TAR, "indexed")
    valid = Path(path + ".ssidx").read_bytes()
    split_by_size = [valid[:size] for size in range(0, len(valid), 1 if EXHAUSTIVE else 7)]
    flips = [flip_bit(valid, bit) for bit in range(0, 8 * len(valid), 1 if EXHAUSTIVE else 19)]
    swapped = valid[:-128] + valid[-64:] + valid[-128:-64]
    for data in (*split_by_size, *flips, swapped):
        Path(path + ".ssidx").write_bytes(data)
        assert_error_is_reported(path, get_expected_samples(FILES))


def create_changed_sample(n):
    return {**create_numbered_sample(n), "txt": f"TEXT {n}"}


@pytest.mark.parametrize(
    "make",
    [
        create_changed_sample,
        lambda n: create_changed_sample(n) if n == 3 else create_numbered_sample(n),
        lambda n: create_numbered_sample(n + 1),
    ],
)
@pytest.mark.parametrize("count", [40, 39])
def test_replaced_shard_is_never_read_with_old_index(tmp_path, make, count):
    (path,) = write_shards(tmp_path / "old", [40])
    (other,) = write_shards(tmp_path / "new", [count], sample_factory=make)
    opened_before = ss.WebDataset(path)
    shutil.copy(other, path)
    assert_error_is_reported(path, read_samples(other))
    with pytest.raises(ss.ShardError, match=r"part-000\.tar"):
        list(opened_before)
    shutil.copy(other + ".ssidx", path + ".ssidx")
    with pytest.raises(ss.ShardError, match=r"part-000\.tar was replaced"):
        list(opened_before)
    assert read_samples(path) == read_samples(other)


def test_shard_and_index_overwritten_while_open_raise(tmp_path):
    # One long key widens every index row, so that the index is too large to be cached.
    def with_long_key(make):
        return lambda n: {**make(n), "__key__": "k" * 4000} if n == 2 else make(n)

    (path,) = write_shards(tmp_path / "old", [4200], sample_factory=with_long_key(create_numbered_sample))
    (other,) = write_shards(tmp_path / "new", [4200], sample_factory=with_long_key(create_changed_sample))
    dataset = ss.IndexedDataset(path)
    assert dataset[0]["txt"] == b"text 0"
    for suffix in ("", ".ssidx"):
        shutil.copy(other + suffix, path + suffix)
    with pytest.raises(ss.ShardError, match=r"part-000\.tar"):
        dataset[1]


@each_read_mode
@pytest.mark.parametrize("change", ["truncate", "overwrite"])
@pytest.mark.parametrize("skipping", [False, True])
def test_shard_modified_while_reading_is_reported(tmp_path, read_mode, change, skipping):
    files = create_members(0, 300)
    path = save_shard(tmp_path, create_tar_bytes(files), read_mode)
    errors, samples = [], []
    handler = (lambda error: errors.append(error) or True) if skipping else ss.reraise_exception
    try:
        for item in ss.WebDataset(path, handler=handler):
            if not samples and change == "truncate":
                os.truncate(path, 5_000_000)
            elif not samples:
                overwrite_shard(path, create_tar_bytes(create_members(7, 300)), read_mode)
            samples.append(remove_url(item))
    except ss.ShardError as error:
        assert not skipping
        errors.append(error)
    assert errors and all("shard.tar" in str(error) for error in errors)
    assert samples == get_expected_samples(files)[: len(samples)]


@pytest.mark.parametrize("declared_count", [0, 2, 9])
def test_wrong_manifest_count_loses_no_sample(tmp_path, declared_count):
    paths = write_shards(tmp_path, [4, 4])
    create_index(paths)
    manifest = orjson.loads((tmp_path / "part.manifest.json").read_bytes())
    manifest["shards"]["part-001.tar"][0] = declared_count
    (tmp_path / "part.manifest.json").write_bytes(orjson.dumps(manifest))
    with HttpServer(tmp_path) as server:  # The manifest of a few local shards is not used.
        urls = f"{server.url}/part-{{000..001}}.tar"
        if declared_count:
            with pytest.raises(ss.ShardError, match=r"part-001\.tar.*manifest"):
                read_samples(urls)
        else:
            assert collect_labels(ss.WebDataset(urls)) == list(range(8))
