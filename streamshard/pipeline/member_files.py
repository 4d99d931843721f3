"""Large members that stay in their shards, local or remote, for a decoder that reads only parts of them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streamshard.errors import ShardError
from streamshard.storage.blob import Blob
from streamshard.storage.seekable import RangeFile
from streamshard.tar.block_checksums import CHECKSUM_BLOCK_SIZE
from streamshard.tar.member_reader import MemberReader
from streamshard.tar.table import Table

_MIN_MEMBER_BYTES = 1 << 20
"""A smaller member is read whole, because that takes one request, which is sent ahead."""
_MIN_FETCH_BLOCKS, _MAX_FETCH_BLOCKS = 2, 128
_MAX_CACHED_BLOCKS = 512


@dataclass(frozen=True, slots=True)
class UnreadMember:
    """The value of a field between the source and the decode stage. It holds no data and no file descriptor."""

    table: Table
    member_index: int
    shard: int
    get_blob: Callable[[int], Blob]

    @property
    def nbytes(self) -> int:
        """The member's size, so that a shuffle buffer with `max_bytes` gives the order that it gives for bytes."""
        return int(self.table.sizes[self.member_index])

    def open(self) -> MemberFile:
        return MemberFile(MemberReader(self.table, self.member_index, self.shard, self.get_blob(self.shard)))


def find_unread_members(
    table: Table, shards: np.ndarray, get_blob: Callable[[int], Blob], accepts_file: Callable[[str], bool]
) -> list[UnreadMember]:
    """Return the large members of `table` whose field `accepts_file`, and whose index can verify a part of them."""
    if table.read_block_checksums is None:
        return []
    is_accepted = np.array(list(map(accepts_file, table.names)), bool)
    indices = np.flatnonzero(is_accepted[table.fields] & (table.sizes >= _MIN_MEMBER_BYTES))
    member_shards = shards.repeat(table.counts)[indices].tolist()
    verified_shards = {shard for shard in set(member_shards) if len(table.read_block_checksums(shard, 0, 1))}
    return [
        UnreadMember(table, index, shard, get_blob)
        for index, shard in zip(indices.tolist(), member_shards)
        if shard in verified_shards
    ]


class MemberFile(RangeFile):
    """A seekable file over the member of `reader`, which caches blocks and reads further ahead the longer a run is.

    Attributes:
        error: The failure of a read, which FFmpeg may take for the end of the file.
    """

    def __init__(self, reader: MemberReader) -> None:
        super().__init__(self._read_range, reader.size)
        self.error: ShardError | None = None
        self._reader = reader
        self._blocks: dict[int, bytes] = {}
        """By block index, in the order in which they were fetched."""
        self._run = range(0)
        """The blocks of the latest fetches that followed one another."""

    def close(self) -> None:
        self._blocks.clear()
        super().close()

    def _read_range(self, offset: int, size: int) -> bytes:
        stop, parts = min(offset + size, self._reader.size), []
        while offset < stop:
            block_index, start = divmod(offset, CHECKSUM_BLOCK_SIZE)
            if block_index not in self._blocks:
                self._fetch_blocks(block_index, (stop - 1) // CHECKSUM_BLOCK_SIZE + 1 - block_index)
            parts.append(self._blocks[block_index][start : start + stop - offset])
            offset += len(parts[-1])
        return b"".join(parts)

    def _fetch_blocks(self, first_index: int, needed_count: int) -> None:
        """Fetch `needed_count` blocks from `first_index`, or a quarter as many as have just been read in sequence."""
        run_start = self._run.start if first_index == self._run.stop else first_index
        block_count = min(max(needed_count, (first_index - run_start) // 4, _MIN_FETCH_BLOCKS), _MAX_FETCH_BLOCKS)
        self._run = range(run_start, first_index + block_count)
        try:
            data = self._reader.read(first_index * CHECKSUM_BLOCK_SIZE, block_count * CHECKSUM_BLOCK_SIZE)
        except ShardError as error:
            self.error = error
            raise
        for _ in range(len(self._blocks) + block_count - _MAX_CACHED_BLOCKS):
            del self._blocks[next(iter(self._blocks))]
        for index, start in enumerate(range(0, len(data), CHECKSUM_BLOCK_SIZE), first_index):
            self._blocks[index] = data[start : start + CHECKSUM_BLOCK_SIZE]
