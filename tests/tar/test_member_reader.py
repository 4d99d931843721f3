import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard as ss
from streamshard.storage.store import Storage
from streamshard.tar.access import open_shard
from streamshard.tar.block_checksums import CHECKSUM_BLOCK_SIZE as BLOCK
from streamshard.tar.member_reader import MemberReader
from tests.servers import HttpServer

SIZES = (0, 700, 2 * BLOCK, 2 * BLOCK + 1, 2 * BLOCK + 1, 3 * BLOCK, 70 * BLOCK + 5)
VALUES = [random.Random(member).randbytes(size) for member, size in enumerate(SIZES)]


def write_values(path, values=VALUES):
    with ss.TarWriter(path) as writer:
        for member, value in enumerate(values):
            writer.write({"__key__": str(member), "bin": value})
    return path


def open_reader(url, member, **settings):
    blob, table, _ = open_shard(str(url), Storage(), **settings)
    return MemberReader(table, member, 0, blob)


def flip_bit(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        (value,) = file.read(1)
        file.seek(offset)
        file.write(bytes([value ^ 1]))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("members")
    write_values(directory / "a.tar")
    write_values(directory / "a.tar.zst")
    return directory


near_block_boundary = st.builds(
    lambda block, shift: max(block * BLOCK + shift, 0), st.integers(0, 71), st.integers(-2, 2)
)


@settings(max_examples=30)
@given(
    st.sampled_from([("a.tar", True), ("a.tar", False), ("a.tar.zst", True)]),
    st.lists(st.tuples(near_block_boundary, near_block_boundary), max_size=4),
)
def test_any_sequence_of_ranges_returns_the_stored_bytes(directory, source, ranges):
    for member, value in enumerate(VALUES):
        reader = open_reader(directory / source[0], member, use_index=source[1])
        for offset, size in ranges:
            offset %= len(value) + 1
            assert reader.read(offset, size) == value[offset : offset + size]


@pytest.mark.parametrize("member", range(1, len(SIZES)))
def test_changed_byte_raises_in_every_range_that_includes_it(tmp_path, member):
    path, size = write_values(tmp_path / "a.tar"), SIZES[member]
    member_offset = path.read_bytes().index(VALUES[member])
    for position in (0, size // 2, size - 1):
        flip_bit(path, member_offset + position)
        if member == len(SIZES) - 1 and position == size - 1:  # The index's probe covers the end of the shard.
            with pytest.raises(ss.ShardError, match="changed after it was indexed"):
                open_reader(path, member)
            continue
        for offset, length in ((position, 1), (0, size), (0, position + 1), (position, size)):
            with pytest.raises(ss.ShardError, match=rf"a.tar: {member}.bin does not match its checksum"):
                open_reader(path, member).read(offset, length)
        flip_bit(path, member_offset + position)


def test_blocks_outside_the_range_are_not_fetched(directory):
    with HttpServer(directory) as server:
        for offset, size in ((BLOCK - 1, 2), (5, 50 * BLOCK), (3 * BLOCK, BLOCK)):
            reader = open_reader(f"{server.url}/a.tar", 6)
            server.reset()
            assert reader.read(offset, size) == VALUES[6][offset : offset + size]
            assert sum(request.sent for request in server.requests if request.path == "a.tar") < size + 2 * BLOCK
        server.reset()
        for offset in range(10 * BLOCK + 7, 12 * BLOCK, 5000):
            assert reader.read(offset, 5000) == VALUES[6][offset : offset + 5000]
        assert [request.sent for request in server.requests] == [BLOCK] * 3


def test_member_that_is_indexed_in_parts_has_the_checksums_of_the_writer(tmp_path):
    value = random.Random(0).randbytes(1 << 20) * 65
    path = write_values(tmp_path / "a.tar", [value, bytes(9000)])
    assert ss.index(path, workers=1).changed == []
    assert open_reader(path, 0).read(63 << 20, 2 << 20) == value[63 << 20 :]
    flip_bit(path, 512 + (64 << 20) + 5)
    with pytest.raises(ss.ShardError, match="does not match its checksum"):
        open_reader(path, 0).read(63 << 20, 2 << 20)


def test_verify_reports_a_damaged_block_table(tmp_path):
    path = write_values(tmp_path / "a.tar")
    index_path = tmp_path / "a.tar.ssidx"
    flip_bit(index_path, index_path.stat().st_size - 1)
    assert [fault.kind for fault in ss.verify(path, workers=1).faults] == ["index"]
