"""Reading verified byte ranges of one member."""

import threading

import numpy as np

from streamshard.storage.blob import Blob
from streamshard.storage.urls import is_local
from streamshard.tar.block_checksums import CHECKSUM_BLOCK_SIZE, MAX_SIZE_WITHOUT_BLOCKS, get_first_slot, hash_blocks
from streamshard.tar.fetch import create_checksum_error, create_truncation_error
from streamshard.tar.ranges import compute_checksums
from streamshard.tar.table import Table

_MIN_DIRECT_READ_SIZE = 1 << 20
"""From this size on, the whole blocks of a range are read into the target, and its two ends separately."""
_CHECKSUMS_PER_PAGE = 2048
"""The number of block checksums that are read from the index at a time."""


class MemberReader:
    """Reads byte ranges of one member. Threads can share it.

    A range is extended to whole blocks, which are compared with their checksums. A small member is read whole, and
    compared with its member checksum. Nothing can be verified in an unindexed shard, or in a large member with a
    version 1 index. There, the caller should check `blob.has_changed()` after reading.

    Args:
        table: A table that lists the member.
        member: The member's index in `table`.
        shard: The number of the member's shard among those that `table` was read from.
        blob: The open shard.

    Attributes:
        size: The size of the member's data.
        blob: The open shard.
    """

    def __init__(self, table: Table, member: int, shard: int, blob: Blob) -> None:
        self._table, self._member, self._shard, self.blob = table, member, shard, blob
        self._offset, self.size = int(table.offsets[member]), int(table.sizes[member])
        self._checksum_pages: dict[int, np.ndarray] = {}
        self._page_lock = threading.Lock()
        self._buffer = (0, b"")
        """The offset and the bytes of the last verified block, or all of a small member."""

    @property
    def is_remote(self) -> bool:
        """Whether each read is a request."""
        return not is_local(self.blob.name)

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` in the member, or fewer if the member ends first.

        Raises:
            ShardError: The bytes do not match their checksum, or the shard is truncated.
        """
        target = bytearray(max(min(size, self.size - offset), 0))
        self.read_into(offset, memoryview(target))
        return bytes(target)

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target` from `offset` in the member, like `read`. The range must lie within the member."""
        if len(target) == 0:
            return
        if self._table.checks is not None and self.size <= MAX_SIZE_WITHOUT_BLOCKS:
            target[:] = self._read_small_member()[offset : offset + len(target)]
        elif self._table.read_block_checksums is None or len(self._get_page(offset // CHECKSUM_BLOCK_SIZE)) == 0:
            self.read_unverified_into(offset, target)
        elif len(target) < _MIN_DIRECT_READ_SIZE:
            self._read_through_buffer(offset, target)
        else:
            head_size = -offset % CHECKSUM_BLOCK_SIZE
            tail_start = len(target) - (offset + len(target)) % CHECKSUM_BLOCK_SIZE
            self._read_through_buffer(offset, target[:head_size])
            self._read_blocks_into(offset + head_size, target[head_size:tail_start])
            self._read_through_buffer(offset + tail_start, target[tail_start:])

    def read_unverified_into(self, offset: int, target: memoryview) -> None:
        """Fill `target` from `offset` in the member, reading no other byte. Only a truncation is detected."""
        if self.blob.read_into(self._offset + offset, target) < len(target):
            raise create_truncation_error(self.blob.name, self._table.get_member_name(self._member))

    def _read_small_member(self) -> memoryview:
        if not self._buffer[1]:
            assert self._table.checks is not None
            header_size = self._offset - int(self._table.starts[self._member])
            data = memoryview(bytearray(header_size + self.size))
            self.read_unverified_into(-header_size, data)
            content, header_sum = bytes(data[header_size:]), np.frombuffer(data[:header_size], "<u8").sum(keepdims=True)
            self._check_equal(compute_checksums([content], header_sum), self._table.checks[self._member])
            self._buffer = (0, content)
        return memoryview(self._buffer[1])

    def _read_through_buffer(self, offset: int, target: memoryview) -> None:
        buffer_offset, buffer = self._buffer
        if buffer_offset <= offset < buffer_offset + len(buffer):
            buffered = memoryview(buffer)[offset - buffer_offset :][: len(target)]
            target[: len(buffered)] = buffered
            offset, target = offset + len(buffered), target[len(buffered) :]
        if len(target) == 0:
            return
        start, stop = offset - offset % CHECKSUM_BLOCK_SIZE, offset + len(target)
        blocks = np.empty(min(stop + -stop % CHECKSUM_BLOCK_SIZE, self.size) - start, np.uint8).data
        self._read_blocks_into(start, blocks)
        target[:] = blocks[offset - start : stop - start]
        last_block_start = (len(blocks) - 1) // CHECKSUM_BLOCK_SIZE * CHECKSUM_BLOCK_SIZE
        self._buffer = (start + last_block_start, bytes(blocks[last_block_start:]))

    def _read_blocks_into(self, offset: int, target: memoryview) -> None:
        self.read_unverified_into(offset, target)
        checksums, block = hash_blocks(target), offset // CHECKSUM_BLOCK_SIZE
        while len(checksums):
            expected = self._get_page(block)[block % _CHECKSUMS_PER_PAGE :][: len(checksums)]
            self._check_equal(checksums[: len(expected)], expected)
            checksums, block = checksums[len(expected) :], block + len(expected)

    def _get_page(self, block: int) -> np.ndarray:
        """Return the page of checksums that includes that of `block`. It is empty if the index has no block table."""
        assert self._table.read_block_checksums is not None
        first_block = block - block % _CHECKSUMS_PER_PAGE
        with self._page_lock:
            if first_block not in self._checksum_pages:
                count = min(_CHECKSUMS_PER_PAGE, -(-self.size // CHECKSUM_BLOCK_SIZE) - first_block)
                slot = get_first_slot(self._offset) + first_block
                self._checksum_pages[first_block] = self._table.read_block_checksums(self._shard, slot, count)
            return self._checksum_pages[first_block]

    def _check_equal(self, checksums: np.ndarray, expected: np.ndarray) -> None:
        if (checksums != expected).any():
            raise create_checksum_error(self.blob.name, self._table.get_member_name(self._member))
