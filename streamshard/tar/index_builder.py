"""Building the index of an existing shard."""

from dataclasses import replace

import numpy as np
from xxhash import xxh3_64

from streamshard.errors import ShardError
from streamshard.storage.blob import Blob
from streamshard.storage.urls import is_local
from streamshard.tar.block_checksums import hash_blocks, hash_large_members
from streamshard.tar.fetch import create_changed_shard_error
from streamshard.tar.frames import FramedBlob, Frames, read_seek_table
from streamshard.tar.index import get_probe_range, is_plain_tar, pack_index
from streamshard.tar.ranges import get_header_sums, read_members
from streamshard.tar.scan import WINDOW_SIZE, scan_shard
from streamshard.tar.table import Table

_MAX_IN_MEMORY_HASH_SIZE = 64 << 20


def open_seekable_tar(file: Blob) -> tuple[Blob, Frames | None]:
    """Return the decompressed tar and the frames of `file` if it is seekable zstd, or else `file` and None."""
    frames = None if is_plain_tar(file) else read_seek_table(file)
    if frames is None:
        return file, None
    return FramedBlob(file, frames.tar_offsets[-1], lambda start, stop: frames), frames


def build_index(file: Blob) -> bytes | None:
    """Read all of `file` and return its index, or None unless it is an uncompressed or a seekable zstd tar."""
    tar, frames = open_seekable_tar(file)
    if not is_plain_tar(tar):
        return None
    scan_result = scan_shard(tar)
    if scan_result.error is not None:
        raise scan_result.error
    block_checksums: dict[int, np.ndarray] = {}
    checks = [np.empty(0, np.uint64)]
    checks += (_hash_members(tar, part, block_checksums) for part in scan_result.table.split_by_size(WINDOW_SIZE))
    file_size = file.size or 0
    probe_data = file.read(*get_probe_range(file_size, scan_result.end, is_compressed=frames is not None))
    if file.has_changed():
        raise create_changed_shard_error(file.name)
    table = replace(scan_result.table, checks=np.concatenate(checks))
    return pack_index(table, file_size, scan_result.end, probe_data, file.name, block_checksums, frames)


def _hash_members(tar: Blob, table: Table, block_checksums: dict[int, np.ndarray]) -> np.ndarray:
    """Return the checksums of the members of `table`, and add those of their blocks to `block_checksums`."""
    is_streamed = table.sizes > _MAX_IN_MEMORY_HASH_SIZE
    in_memory = replace(table, sizes=np.where(is_streamed, 0, table.sizes))
    values, checks, missing = read_members(
        in_memory, np.zeros(len(table), int), lambda _: tar, remote=not is_local(tar.name), check=True
    )
    if missing:
        raise ShardError(f"{tar.name} was truncated while it was being indexed. Copy it again.")
    block_checksums.update(hash_large_members(in_memory, values))
    data_hashes = []
    for offset, size in zip(table.offsets[is_streamed].tolist(), table.sizes[is_streamed].tolist()):
        data_hash, block_checksums[offset] = _hash_range(tar, offset, size)
        data_hashes.append(data_hash)
    checks[is_streamed] = np.array(data_hashes, np.uint64) + get_header_sums(checks[is_streamed])
    return checks


def _hash_range(tar: Blob, offset: int, size: int) -> tuple[int, np.ndarray]:
    """Return the hash of `size` bytes from `offset`, and the checksums of their blocks."""
    digest, block_checksums = xxh3_64(), []
    buffer = memoryview(bytearray(WINDOW_SIZE if is_local(tar.name) else _MAX_IN_MEMORY_HASH_SIZE))
    for position in range(offset, offset + size, len(buffer)):
        data = buffer[: tar.read_into(position, buffer[: offset + size - position])]
        digest.update(data)
        block_checksums.append(hash_blocks(data))
    return digest.intdigest(), np.concatenate(block_checksums)
