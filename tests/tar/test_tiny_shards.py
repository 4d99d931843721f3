"""Tiny shards are scanned together, which must not change any result."""

import gzip
import random
import tarfile

import pytest

import streamshard as ss
from streamshard.tar.batch_scan import scan_batch
from tests.tar.helpers import (
    EXHAUSTIVE,
    create_index,
    create_link,
    create_members,
    create_tar_bytes,
    get_expected_samples,
    read_samples,
    write_files,
)

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def save_shards(directory, tars):
    write_files(directory, files := {f"{n:03d}.tar": tar for n, tar in enumerate(tars)})
    return [str(directory / name) for name in files]


def read_events(urls, shuffled=False):
    """Return the samples with their fields in order, interleaved with the error messages."""
    events = []
    settings = {"shardshuffle": shuffled, "empty_check": False}
    for sample in ss.WebDataset(urls, handler=lambda error: events.append(str(error)) or True, **settings):
        events.append(list(sample.items()))
    return events


@pytest.mark.parametrize("format", FORMATS)
def test_valid_shards_are_scanned_together(tmp_path, format):
    shards = [create_members(n % 4, prefix=f"{n % 3}/") for n in range(70)]
    shards[5] = {"a.cls": b"1", "a.jpg": bytes(2000)}
    directories = [[("folder", create_link(tarfile.DIRTYPE, ""))] * (n % 3 == 0) for n in range(70)]
    tars = [
        create_tar_bytes([*directory, *files.items()], format, mtime=1.5)
        for directory, files in zip(directories, shards)
    ]
    urls = save_shards(tmp_path, tars)
    assert scan_batch(tars) is not None
    assert read_samples(urls) == [sample for files in shards for sample in get_expected_samples(files)]


def create_irregular_tar(rng, files):
    valid, members = create_tar_bytes(files, rng.choice(FORMATS), mtime=1.5), list(files.items())
    offset = rng.randrange(len(valid.rstrip(b"\0")) + 1100)
    return rng.choice(
        [
            valid[:offset],
            valid[:offset] + bytes(2048),
            valid[:offset] + b"\x01" + valid[offset + 1 :],
            valid[: offset & -512] + bytes(2048),
            create_tar_bytes(files | {members[-1][0]: valid}),
            valid + valid,
            valid[1024:],
            gzip.compress(valid),
            b"",
            create_tar_bytes({}),
            create_tar_bytes(members[:1]),
            create_tar_bytes(members[1:]),
            create_tar_bytes(members[::-1]),
            create_tar_bytes(rng.sample(members, len(members))),
            create_tar_bytes(files | {members[-1][0]: bytes(1500)}),
            create_tar_bytes(files | {members[-1][0]: create_link(tarfile.LNKTYPE, "0002.jpg")}),
            create_tar_bytes([("folder", create_link(tarfile.DIRTYPE, "")), *members, ("README", b"text")]),
        ]
    )


@pytest.mark.parametrize("seed", range(300 if EXHAUSTIVE else 6))
def test_irregular_and_damaged_shards_read_as_they_do_separately(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(40):
        shards = [create_members(rng.randint(1, 3)) for _ in range(rng.randint(2, 4))]
        urls = save_shards(
            tmp_path,
            [create_irregular_tar(rng, files) if rng.random() < 0.4 else create_tar_bytes(files) for files in shards],
        )
        expected = [event for url in urls for event in read_events([url])]
        assert read_events(urls) == expected
        assert sorted(map(repr, read_events(urls, shuffled=True))) == sorted(map(repr, expected))


def test_sample_is_not_merged_across_shards(tmp_path):
    urls = save_shards(tmp_path, [create_tar_bytes({"a.cls": b"1"}), create_tar_bytes({"a.txt": b"one"})])
    assert read_samples(urls) == [{"__key__": "a", "cls": b"1"}, {"__key__": "a", "txt": b"one"}]


def test_indexed_shard_is_still_checksummed(tmp_path):
    urls = save_shards(tmp_path, [create_tar_bytes({f"{key}.txt": key.encode() * 9000 for key in "abcdefgh"})] * 3)
    create_index(urls[1])
    with open(urls[1], "r+b") as file:
        file.seek(20_000)
        file.write(b"!")
    with pytest.raises(ss.ShardError, match=r"001\.tar"):
        read_samples(urls)
