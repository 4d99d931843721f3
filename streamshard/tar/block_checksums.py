"""Checksums of the blocks of large members, by which a part of a member is verified."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from xxhash import xxh3_64_digest

from streamshard.tar.table import Table

CHECKSUM_BLOCK_SIZE = 32 << 10
"""Blocks are counted from the start of a member's data. The last one may be shorter."""
MAX_SIZE_WITHOUT_BLOCKS = 2 * CHECKSUM_BLOCK_SIZE
"""A member of up to this size is read whole and verified by its member checksum, which costs no more."""
_TAR_BYTES_PER_SLOT = CHECKSUM_BLOCK_SIZE // 2
"""A member with blocks spans at least as many slots as it has blocks, so the slots of two members never overlap."""


def get_first_slot(member_offset: int) -> int:
    """Return the position in the block table of the first checksum of the member with data at `member_offset`."""
    return member_offset // _TAR_BYTES_PER_SLOT


def hash_blocks(data: bytes | memoryview) -> np.ndarray:
    """Return the checksum of each block of `data`, which starts at a block boundary."""
    view = memoryview(data)
    blocks = (view[start : start + CHECKSUM_BLOCK_SIZE] for start in range(0, len(view), CHECKSUM_BLOCK_SIZE))
    return np.frombuffer(b"".join(map(xxh3_64_digest, blocks)), ">u8")


def hash_large_members(table: Table, values: Sequence[bytes] | np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the offset and the block checksums of each large member of `table`. `values` has every member's data."""
    for member in np.flatnonzero(table.sizes > MAX_SIZE_WITHOUT_BLOCKS).tolist():
        yield int(table.offsets[member]), hash_blocks(values[member])


def create_block_table(checksums_by_offset: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the block table of an index, given the block checksums of each large member by its offset."""
    ends = (get_first_slot(offset) + len(checksums) for offset, checksums in checksums_by_offset.items())
    block_table = np.zeros(max(ends, default=0), "<u8")
    for offset, checksums in checksums_by_offset.items():
        block_table[get_first_slot(offset) :][: len(checksums)] = checksums
    return block_table
