"""The index file beside a shard. docs/formats.md describes the format.

Every sample has a row of the same width, so a reader fetches only the rows of the samples that it reads. The frame
table and the block table that follow the rows are addressed by offset in the tar, so they too can be read in part.
"""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from streamshard.errors import DamagedShardError, ShardError
from streamshard.storage.blob import Blob
from streamshard.storage.store import Storage
from streamshard.tar.block_checksums import create_block_table
from streamshard.tar.frames import FRAME_INTERVAL, MAX_FRAME_SIZE, Frames
from streamshard.tar.headers import MAX_NAME_SIZE, is_header
from streamshard.tar.manifest import ShardMetadata
from streamshard.tar.table import MAX_FIELDS, Table, concatenate_ranges, find_run_boundaries
from streamshard.tar.walk import BLOCK_SIZE

VERSION = 2
PROBE_SIZE = 4096 + BLOCK_SIZE
"""The number of bytes near the end of a shard whose hash ties an index to it."""
FIRST_READ_SIZE = 1024
"""The size of the first read of an index. It covers the header unless the shard has very many fields."""
FRAME_ENTRY_SIZE = 24

INDEX_MAGIC = b"SSINDEX\n"
_PREAMBLE = struct.Struct("<8sII")
_METADATA = struct.Struct("<QQQQQII")
_TABLE_METADATA = struct.Struct("<QQQ")
"""The part of the header that version 1 lacks."""
_MAX_HEADER_SIZE = 16 << 20
_LOW_40, _LOW_48 = np.uint64((1 << 40) - 1), np.uint64((1 << 48) - 1)


@dataclass(frozen=True)
class RowLayout:
    """The layout of an index row: `key_words` words of key, and `slots` members with fields from `names`."""

    key_words: int
    slots: int
    names: tuple[str, ...]

    @property
    def size(self) -> int:
        """The row size in bytes."""
        return 8 * (self.key_words + 3 * self.slots + 1)


@dataclass(frozen=True)
class IndexHeader:
    """The header of the index of a shard with `count` samples and `shard_size` bytes."""

    count: int
    shard_size: int
    end: int
    """The offset of the shard's end marker."""
    probe: int
    """The hash of the shard's bytes in `probe_range`."""
    digest: int
    """A hash of all the rows, and so of the shard's content."""
    layout: RowLayout
    rows_offset: int
    version: int
    tar_size: int
    """The decompressed size of a compressed shard, or 0."""
    block_slot_count: int
    """The number of words in the block table."""
    tables_hash: int
    """The hash of the frame table and the block table."""

    @property
    def rows_end(self) -> int:
        """The offset of the end of the rows, where the frame table starts."""
        return self.rows_offset + self.count * self.layout.size

    @property
    def frame_entry_count(self) -> int:
        """The number of entries in the frame table."""
        return _count_frame_entries(self.tar_size)

    @property
    def block_table_offset(self) -> int:
        """The offset of the block table."""
        return self.rows_end + FRAME_ENTRY_SIZE * self.frame_entry_count

    @property
    def probe_range(self) -> tuple[int, int]:
        """The offset and the size of the shard's bytes that `probe` covers."""
        return get_probe_range(self.shard_size, self.end, is_compressed=self.tar_size > 0)

    @property
    def manifest_entry(self) -> ShardMetadata:
        """The shard's entry in a manifest."""
        return ShardMetadata(self.count, self.shard_size, self.digest, self.tar_size or None)

    def find_frame_entries(self, start: int, stop: int) -> range:
        """Return the entries of the frame table that locate the tar bytes from `start` to `stop`."""
        return range(max(start - MAX_FRAME_SIZE, 0) // FRAME_INTERVAL, _count_frame_entries(stop))

    def check_shard(self, blob: Blob, probe_data: bytes) -> None:
        """Raise unless `blob`, whose `probe_range` contains `probe_data`, is the shard that was indexed."""
        if blob.size not in (None, self.shard_size) or xxh3_64_intdigest(probe_data) != self.probe:
            raise create_stale_index_error(blob.name, blob.size, self.shard_size)


def get_probe_range(shard_size: int, end: int, *, is_compressed: bool) -> tuple[int, int]:
    """Return the offset and the size of the probe in a file of `shard_size` bytes with the end marker at `end`."""
    stop = shard_size if is_compressed else end + BLOCK_SIZE
    start = max(stop - PROBE_SIZE, 0)
    return start, stop - start


def _count_frame_entries(tar_size: int) -> int:
    return -(-tar_size // FRAME_INTERVAL) + 1 if tar_size else 0


def create_stale_index_error(name: str, size: int | None, indexed_size: int) -> ShardError:
    """Return the error for the shard `name` of `size` bytes, which had `indexed_size` when indexed."""
    description = "was changed"
    if size not in (None, indexed_size):
        description = f"has {size:,} bytes, not {indexed_size:,}: it was truncated or replaced"
    return DamagedShardError(
        f"{name} {description} after it was indexed. "
        "Copy it again, or run `streamshard index` on it if the change was intended."
    )


def create_damaged_index_error(name: str) -> ShardError:
    """Return the error for a damaged index of the shard `name`."""
    return ShardError(f"The index of {name} is damaged, or changed while in use. Run `streamshard index` on the shard.")


def pack_index(
    table: Table,
    shard_size: int,
    end: int,
    probe_data: bytes,
    name: str,
    block_checksums: Mapping[int, np.ndarray],
    frames: Frames | None,
) -> bytes:
    """Return the index of a shard.

    Args:
        table: The shard's members, with checksums.
        shard_size: The size of the shard's file.
        end: The offset of the end marker in the tar.
        probe_data: The file's bytes in `get_probe_range`.
        name: The shard's name, for error messages.
        block_checksums: The block checksums of each large member, by the offset of its data.
        frames: All frames of a compressed shard, or None.
    """
    assert table.checks is not None
    count, counts = len(table), table.counts
    key_words = (int(np.strings.str_len(table.keys).max(initial=1)) + 7) // 8
    slots = int(counts.max(initial=1))
    if len(table.names) > MAX_FIELDS or count * slots > 64 * len(table.sizes) + (1 << 20):
        raise ShardError(
            f"{name} cannot be indexed: it has {len(table.names):,} different fields, and up to {slots:,} in a sample. "
            "A field is all that follows the first dot of a file name; check the names."
        )
    members = np.zeros((count * slots, 3), np.int64)
    used_slots = concatenate_ranges(np.arange(count) * slots, counts)
    members[used_slots, 0] = table.offsets >> 9 | (table.offsets - table.starts) >> 9 << 40
    members[used_slots, 1] = table.sizes | table.fields << 48
    members[used_slots, 2] = table.checks.view(np.int64)
    rows = np.zeros((count, key_words + 3 * slots + 1), "<u8")
    rows[:, :key_words] = table.keys.astype(f"S{8 * key_words}").view("<u8").reshape(count, key_words)
    rows[:, key_words:-1] = members.view(np.uint64).reshape(count, 3 * slots)
    names = orjson.dumps([field.encode(errors="surrogateescape").decode("latin-1") for field in table.names])
    digest = xxh3_64_intdigest(names + rows.tobytes())
    rows[:, -1] = _compute_row_checksums(np.arange(count), np.uint64(digest)) - rows.sum(axis=1, dtype=np.uint64)
    metadata = _METADATA.pack(count, shard_size, end, xxh3_64_intdigest(probe_data), digest, key_words, slots)
    block_table = create_block_table(block_checksums)
    tables = (b"" if frames is None else _pack_frame_table(frames, digest)) + block_table.tobytes()
    tar_size = 0 if frames is None else frames.tar_offsets[-1]
    metadata += _TABLE_METADATA.pack(tar_size, len(block_table), xxh3_64_intdigest(tables))
    names = names.ljust((len(names) + 7) & -8)
    header = _PREAMBLE.pack(INDEX_MAGIC, VERSION, _PREAMBLE.size + len(metadata) + len(names) + 8) + metadata + names
    return header + xxh3_64_intdigest(header).to_bytes(8, "little") + rows.tobytes() + tables


def _pack_frame_table(frames: Frames, digest: int) -> bytes:
    """Entry n has the offsets of the first frame that starts at or after `n * FRAME_INTERVAL`, or of the end."""
    tar_offsets, file_offsets = np.array(frames, np.uint64)
    numbers = np.arange(_count_frame_entries(frames.tar_offsets[-1]), dtype=np.uint64)
    indices = tar_offsets[:-1].searchsorted(numbers * FRAME_INTERVAL)
    tar_offsets, file_offsets = tar_offsets[indices], file_offsets[indices]
    checksums = _compute_row_checksums(numbers, np.uint64(digest)) - tar_offsets - file_offsets
    return np.stack([tar_offsets, file_offsets, checksums], axis=1).astype("<u8").tobytes()


def unpack_frames(data: bytes, entries: range, header: IndexHeader, name: str) -> Frames:
    """Return the frames in `data`, which has the `entries` of the frame table of the shard `name` with `header`."""
    if len(data) != FRAME_ENTRY_SIZE * len(entries):
        raise create_damaged_index_error(name)
    words = np.frombuffer(data, "<u8").reshape(len(entries), 3)
    expected_sums = _compute_row_checksums(np.arange(entries.start, entries.stop), np.uint64(header.digest))
    tar_offsets, file_offsets, _ = words[find_run_boundaries(words[:, 0])[:-1]].T
    is_out_of_range = file_offsets.max() > header.shard_size or np.diff(tar_offsets).max(initial=0) > MAX_FRAME_SIZE
    if is_out_of_range or np.count_nonzero(np.einsum("ij->i", words) - expected_sums):
        raise create_damaged_index_error(name)
    return Frames.from_arrays(tar_offsets, file_offsets)


def parse_header(head: bytes, read: Callable[[int, int], bytes], name: str) -> IndexHeader:
    """Parse the index header of the shard `name`. `head` is the index's start, and `read(offset, size)` reads more."""
    if len(head) < _PREAMBLE.size or not head.startswith(INDEX_MAGIC):
        raise create_damaged_index_error(name)
    _, version, length = _PREAMBLE.unpack_from(head)
    if not 1 <= version <= VERSION:
        raise ShardError(
            f"The index of {name} has format version {version}, and this streamshard reads versions 1 to {VERSION}. "
            "Upgrade streamshard, or run `streamshard index` on the shard."
        )
    if len(head) < length <= _MAX_HEADER_SIZE:
        head = read(0, length)
    table_metadata_offset = _PREAMBLE.size + _METADATA.size
    names_offset = table_metadata_offset + (_TABLE_METADATA.size if version > 1 else 0)
    if not names_offset + 8 <= length <= len(head):
        raise create_damaged_index_error(name)
    if xxh3_64_intdigest(head[: length - 8]) != int.from_bytes(head[length - 8 : length], "little"):
        raise create_damaged_index_error(name)
    count, size, end, probe, digest, key_words, slots = _METADATA.unpack_from(head, _PREAMBLE.size)
    table_metadata = _TABLE_METADATA.unpack_from(head, table_metadata_offset) if version > 1 else (0, 0, 0)
    try:
        names = [
            text.encode("latin-1").decode(errors="surrogateescape")
            for text in orjson.loads(head[names_offset : length - 8])
        ]
    except ValueError, TypeError, AttributeError:
        raise create_damaged_index_error(name) from None
    tar_size = table_metadata[0] or size
    is_layout_valid = 0 < key_words <= MAX_NAME_SIZE // 8 and 0 < slots <= MAX_FIELDS
    are_sizes_valid = count * BLOCK_SIZE <= end < tar_size < 1 << 49 and table_metadata[1] <= end and size < 1 << 49
    if not (is_layout_valid and are_sizes_valid):
        raise create_damaged_index_error(name)
    layout = RowLayout(key_words, slots, tuple(names))
    return IndexHeader(count, size, end, probe, digest, layout, length, version, *table_metadata)


def is_older_version_of(previous_index: bytes, header: IndexHeader) -> bool:
    """Return whether `previous_index` has an older format version, and describes the same shard as `header`."""
    try:
        previous = parse_header(previous_index, lambda *_: b"", "")
    except ShardError:
        return False
    is_same_shard = (previous.manifest_entry, previous.probe) == (header.manifest_entry, header.probe)
    return is_same_shard and previous.version < header.version


def unpack_rows(
    data: bytes, layout: RowLayout, ordinals: np.ndarray, ends: np.ndarray, digests: np.ndarray
) -> tuple[Table, np.ndarray]:
    """Return the table for the index rows in `data`, and a mask of the damaged rows.

    All rows have `layout`. For each row, `ordinals` has its number in its shard, and `ends` and `digests` have the
    values from that shard's index header.
    """
    rows = np.frombuffer(data, "<u8").reshape(len(ordinals), layout.size // 8)
    keys = np.ascontiguousarray(rows[:, : layout.key_words]).view(f"S{8 * layout.key_words}")[:, 0]
    location_words, size_words, checks = (rows[:, layout.key_words + word : -1 : 3].ravel() for word in range(3))
    offsets = (location_words & _LOW_40).view(np.int64) << 9
    starts = offsets - ((location_words >> np.uint64(40)).view(np.int64) << 9)
    sizes, fields = (size_words & _LOW_48).view(np.int64), (size_words >> np.uint64(48)).view(np.int64)
    bounds = np.arange(len(rows) + 1) * layout.slots
    table = Table(keys, bounds, layout.names, fields, starts, offsets, sizes, checks)
    damaged = np.einsum("ij->i", rows) != _compute_row_checksums(ordinals, digests)
    is_out_of_range = (starts < 0) | (offsets + sizes > np.repeat(ends, layout.slots)) | (fields >= len(layout.names))
    if is_out_of_range.any():
        damaged |= is_out_of_range.reshape(len(rows), -1).any(axis=1)
    return table if location_words.all() else table.filter_members(location_words != 0), damaged


def _compute_row_checksums(ordinals: np.ndarray, digests: np.ndarray | np.uint64) -> np.ndarray:
    """Return the expected sum of each row's words. `digests` exposes rows from a replaced index."""
    return (ordinals.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + digests


def is_plain_tar(blob: Blob) -> bool:
    """Return whether `blob` is an uncompressed tar that supports range reads."""
    head = blob.read(0, BLOCK_SIZE) if blob.size else b""
    return is_header(head) or head == bytes(BLOCK_SIZE)


def write_index(storage: Storage, url: str, index: bytes) -> None:
    """Write `index` to `storage` as the index of the shard at `url`."""
    index_url = storage.get_index_url(url)
    if index_url is not None:
        storage.write_object(index_url, index)
