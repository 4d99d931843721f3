"""Lazy members: large members that are read one at a time, when and where they are used.

Each is then hashed and used while it is still in the CPU cache.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from struct import Struct
from typing import NoReturn

import numpy as np
from xxhash import xxh3_64_intdigest

from streamshard.storage.local import LocalBlob
from streamshard.tar.fetch import create_changed_shard_error, create_checksum_error, create_truncation_error
from streamshard.tar.table import Table

_CHANGE_CHECK_BYTES = 1 << 20
_ROW = Struct("5Q")
SIZE_COLUMN = 2
"""The column of a member's size in its row."""


@dataclass(frozen=True)
class LazyMemberOrigin:
    """The `table` that lists some lazy members, and a function `get_blob` from a shard number to the open shard."""

    table: Table
    get_blob: Callable[[int], LocalBlob]


LazyMember = tuple[LazyMemberOrigin, tuple[int, int, int, int, int]]
"""A lazy member: its origin and its row of shard number, offset, size, data hash and index in the table."""


def create_member_rows(table: Table, shards: np.ndarray, members: np.ndarray, hashes: np.ndarray | None) -> np.ndarray:
    """Return the rows of the `members` of `table`. `shards` has an entry for each sample, `hashes` for each member.

    Rows are stored in an array. As objects they would load the garbage collector and be evicted from the CPU cache
    before use.
    """
    rows = np.zeros((len(members), 5), np.uint64)
    for column, values in enumerate((shards.repeat(table.counts), table.offsets, table.sizes)):
        rows[:, column] = values[members]
    if hashes is not None:
        rows[:, 3] = hashes
    rows[:, 4] = members
    return rows


def create_lazy_members(origins: Iterable[LazyMemberOrigin], rows: np.ndarray) -> Iterator[LazyMember]:
    """Return a lazy member for each pair of `origins` and `rows`."""
    return zip(origins, _ROW.iter_unpack(rows.data))


def read_prefix(member: LazyMember, count: int) -> bytes:
    """Return the first `count` bytes of `member`, without verification."""
    origin, (shard, offset, size, _, _) = member
    return origin.get_blob(shard).read(offset, min(count, size))


def read_lazy_members(members: Iterable[LazyMember]) -> Iterator[bytes]:
    """Yield the verified data of `members`. Unindexed shards are checked for changes once per `_CHANGE_CHECK_BYTES`."""
    last_origin, last_shard = None, -1
    pending, unchecked_blobs, pending_bytes = list[bytes](), set[LocalBlob](), 0
    for origin, (shard, offset, size, expected_hash, member_index) in members:
        if shard != last_shard or origin is not last_origin:
            last_origin, last_shard, blob = origin, shard, origin.get_blob(shard)
            has_checksums = origin.table.checks is not None
        data = blob.read(offset, size)
        if len(data) < size or (has_checksums and xxh3_64_intdigest(data) != expected_hash):
            _raise_read_error(blob, origin.table.get_member_name(member_index), is_truncated=len(data) < size)
        if not has_checksums:
            unchecked_blobs.add(blob)
        elif not pending:
            yield data
            continue
        pending.append(data)
        if (pending_bytes := pending_bytes + size) >= _CHANGE_CHECK_BYTES:
            _check_unchanged(unchecked_blobs)
            yield from pending
            pending, unchecked_blobs, pending_bytes = [], set(), 0
    _check_unchanged(unchecked_blobs)
    yield from pending


def read_into(
    members: Iterable[LazyMember], target: memoryview, target_offsets: Iterable[int], head: bytes = b""
) -> bool:
    """Read each of `members` into `target` at its offset in `target_offsets`.

    Return False at the first member that does not start with `head`. The bytes that `head` overwrites are restored, so
    it may overlap the end of the previous member.
    """
    last_origin, last_shard, head_size, unchecked_blobs = None, -1, len(head), set[LocalBlob]()
    for (origin, (shard, offset, size, expected_hash, member_index)), target_offset in zip(members, target_offsets):
        if shard != last_shard or origin is not last_origin:
            last_origin, last_shard, blob = origin, shard, origin.get_blob(shard)
            if not (has_checksums := origin.table.checks is not None):
                unchecked_blobs.add(blob)
        data = target[target_offset : target_offset + size]
        overwritten = data[:head_size].tobytes() if head_size else b""
        is_truncated = blob.read_into(offset, data) < size
        if is_truncated or (has_checksums and xxh3_64_intdigest(data) != expected_hash):
            _raise_read_error(blob, origin.table.get_member_name(member_index), is_truncated=is_truncated)
        if head_size:
            if data[:head_size].tobytes() != head:
                return False
            data[:head_size] = overwritten
    _check_unchanged(unchecked_blobs)
    return True


def get_member_location(member: LazyMember) -> tuple[str, str, str]:
    """Return the field, the key and the shard name of `member`."""
    origin, (shard, *_, member_index) = member
    table = origin.table
    return (
        table.names[table.fields[member_index]],
        table.get_keys()[table.get_sample_index(member_index)],
        origin.get_blob(shard).name,
    )


def _check_unchanged(blobs: set[LocalBlob]) -> None:
    """Raise if any of `blobs` was modified. Without checksums, only this validates the scan's offsets."""
    for blob in blobs:
        if blob.has_changed():
            raise create_changed_shard_error(blob.name)


def _raise_read_error(blob: LocalBlob, name: str, *, is_truncated: bool) -> NoReturn:
    if is_truncated:
        raise create_truncation_error(blob.name, name)
    raise create_checksum_error(blob.name, name)
