"""Sequential reading of a shard without random access: a compressed file, a pipe or a download."""

import io
import os
import resource
from collections.abc import Iterator
from typing import IO

import numpy as np

from streamshard.errors import DamagedShardError, ShardError
from streamshard.storage import compression
from streamshard.storage.blob import Blob
from streamshard.storage.prefetch import CHUNK_SIZE
from streamshard.tar.headers import MemberHeaders, TarFormatError, format_member_name
from streamshard.tar.samples import (
    DanglingLinkError,
    Rename,
    assemble_complete_samples,
    assemble_samples,
    find_last_key_start,
    get_member_key,
)
from streamshard.tar.scan import WINDOW_SIZE, create_truncation_error, parse_next_members, skip_end_marker
from streamshard.tar.slicing import copy_slices
from streamshard.tar.table import MAX_FIELDS, Table
from streamshard.tar.walk import BLOCK_SIZE, MAX_EXTENSION_SIZE

_SEQUENTIAL_READ_REMEDY = (
    "A compressed, piped or remote shard without an index is read once, in order. Store it as a local, uncompressed "
    "tar, or rewrite that with `streamshard write`"
)
_MAX_WINDOW_SIZE = 4 * WINDOW_SIZE
_MAX_COMPRESSION_LAYERS = 2
"""A web server may compress a `.tar.gz` file a second time."""


class _StreamWindow:
    """The buffered part of a stream. All offsets are relative to the start of the stream."""

    def __init__(self, stream: IO[bytes], head: bytes) -> None:
        self._stream = stream
        self.data = head
        self.start = 0
        self.is_exhausted = False
        self.truncation_message: str | None = None
        self._detached_data: dict[int, bytes] = {}

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def _read_stream(self, size: int) -> bytes:
        """Treat a truncation as the end of the stream, so that the samples that precede it are parsed."""
        try:
            return self._stream.read(size)
        except compression.TruncatedStreamError as error:
            self.truncation_message = str(error)
            return b""

    def fill_buffer(self, keep_offset: int, end_offset: int) -> None:
        """Buffer the bytes from `keep_offset` to at least `end_offset`, or to the end of the stream."""
        parts: list[bytes | memoryview] = [memoryview(self.data)[keep_offset - self.start :]]
        end = self.end
        # A download arrives in chunks, and a read that is aligned with one does not copy it.
        while end < end_offset and (data := self._read_stream(CHUNK_SIZE - end % CHUNK_SIZE)):
            parts.append(data)
            end += len(data)
        self.is_exhausted |= end < end_offset
        if len(parts) > 1:
            self.data, self.start = b"".join(parts), keep_offset

    def read_buffered(self, offset: int, size: int) -> bytes:
        return self.data[offset - self.start : offset - self.start + size]

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.end:
            self.fill_buffer(self.start, max(offset + size, self.end + len(self.data)))
        return self.read_buffered(offset, size)

    def detach_members(self, members: MemberHeaders, end_offset: int) -> None:
        """Advance to `end_offset`, and keep only the data of `members`."""
        detached, self._detached_data = self._detached_data, {}
        for offset, size in zip(members.offsets.tolist(), members.sizes.tolist()):
            self._detached_data[offset] = detached[offset] if offset in detached else self._read_member(offset, size)
        self._skip_to(end_offset)

    def get_member_data(self, table: Table) -> list[bytes]:
        starts = table.offsets - self.start
        values = copy_slices(self.data, starts, table.sizes)
        if self._detached_data:
            for index in np.flatnonzero(starts <= 0).tolist():
                values[index] = self._detached_data[int(table.offsets[index])]
        return values

    def _read_member(self, offset: int, size: int) -> bytes:
        value = self.read_buffered(offset, size)
        if offset + size <= self.end:
            return value
        buffer = io.BytesIO()  # It grows in place, and its `getvalue` does not copy.
        buffer.write(value)
        self._skip_to(offset + size, buffer)
        return buffer.getvalue()

    def _skip_to(self, end_offset: int, sink: IO[bytes] | None = None) -> None:
        position = min(end_offset, self.end)
        self.data, self.start = self.data[position - self.start :], position
        while self.start < end_offset and (data := self._read_stream(min(end_offset - self.start, WINDOW_SIZE))):
            self.start += len(data)
            if sink is not None:
                sink.write(data)


def _open_tar_stream(blob: Blob, stream: IO[bytes]) -> tuple[IO[bytes], bytes]:
    """Return a stream of the decompressed tar in `stream`, and the bytes that have already been read from it."""
    for _ in range(_MAX_COMPRESSION_LAYERS):
        head = b""
        while len(head) < BLOCK_SIZE and (data := stream.read(BLOCK_SIZE - len(head))):
            head += data
        compression_format = compression.detect_compression(head)
        if compression_format is None:
            return stream, head
        stream = compression.decompress(stream, compression_format, blob.name, head)
    return stream, b""


def stream_samples(blob: Blob, stream: IO[bytes], rename: Rename | None = None) -> Iterator[tuple[Table, list[bytes]]]:
    """Yield the samples of a shard in groups, each as a table and the data of its members.

    Args:
        blob: The shard, for its name.
        stream: The result of `blob.stream()`. This function closes it.
        rename: Selects and renames members.
    """
    with stream:
        tar_stream, head = _open_tar_stream(blob, stream)
        with tar_stream:
            window = _StreamWindow(tar_stream, head)
            seen_masks: dict[bytes, int] = {}
            field_bits: dict[str, int] = {}
            try:
                for table in _iterate_tables(window, rename):
                    _check_members_adjacent(table, seen_masks, field_bits)
                    yield table, window.get_member_data(table)
            except DanglingLinkError as error:
                raise ShardError(
                    f"{blob.name} stores {error.link}, which is not near it. {_SEQUENTIAL_READ_REMEDY}."
                ) from None
            except TarFormatError as error:
                raise DamagedShardError(window.truncation_message or f"{blob.name} {error}") from None
            if window.truncation_message:
                raise DamagedShardError(window.truncation_message)


def _iterate_tables(window: _StreamWindow, rename: Rename | None) -> Iterator[Table]:
    """Yield complete samples whose data is in `window`. The last sample is deferred, as more members may follow."""
    keep_offset = offset = 0
    parts: list[MemberHeaders] = []
    while True:
        window.fill_buffer(keep_offset, offset + WINDOW_SIZE)
        try:
            next_offset = _parse_window(window, offset, parts)
        except TarFormatError:
            yield assemble_complete_samples(MemberHeaders.concatenate(parts), rename)
            raise
        members = MemberHeaders.concatenate(parts)
        if next_offset is None:
            yield assemble_samples(members, rename)
            return
        deferred_index = find_last_key_start(members, rename)
        table = assemble_samples(members.slice(0, deferred_index), rename)
        if len(table) and not members.links:
            # If samples are interleaved within the window, some of their members are likely to be outside it.
            last_member_starts = np.maximum.reduceat(table.starts, table.bounds[:-1])
            is_interleaved = last_member_starts[:-1] > table.starts[table.bounds[1:-1]]
            if is_interleaved.any():
                raise _create_scattered_sample_error(table.keys[is_interleaved.argmax()])
        yield table
        deferred, offset = members.slice(deferred_index, len(members)), next_offset
        keep_offset = max(int(deferred.starts[0]), window.start) if len(deferred) else min(offset, window.end)
        if offset - keep_offset > _MAX_WINDOW_SIZE or len(deferred) > MAX_FIELDS:
            names = deferred.names.tolist()
            selected = deferred.take(
                [index for index, name in enumerate(names) if get_member_key(name, rename) is not None]
            )
            _check_sample_size(selected)
            window.detach_members(selected, offset)
            if window.end < offset:
                raise create_truncation_error(window.end, deferred)
            deferred, keep_offset = selected, offset
        parts = [deferred]


def _check_sample_size(sample: MemberHeaders) -> None:
    """A few compressed bytes can expand to more than the machine's memory."""
    memory_size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    address_space_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space_limit >= 0:
        memory_size = min(memory_size, address_space_limit)
    size = sum(sample.sizes.tolist())
    if size > memory_size // 2:
        raise TarFormatError(
            f"has a sample of {size:,} bytes, with {format_member_name(sample.names[sample.sizes.argmax()])}, which is "
            "over half of the memory. Exclude that member with select_files, or split it into smaller samples."
        )
    if len(sample) > MAX_FIELDS:
        raise TarFormatError(
            f"has over {MAX_FIELDS:,} members in a row with the key of {format_member_name(sample.names[0])}. A key "
            "ends at the first dot of a file name; check the names."
        )


def _parse_window(window: _StreamWindow, offset: int, parts: list[MemberHeaders]) -> int | None:
    """Append the members whose headers are in `window` to `parts`. Return the next offset, or None at the end."""
    stop_offset = offset + WINDOW_SIZE
    while window.is_exhausted or (window.end - offset > MAX_EXTENSION_SIZE + 8 * BLOCK_SIZE and offset < stop_offset):
        if offset > window.end:
            raise create_truncation_error(window.end, parts[-1])
        parsed = parse_next_members(memoryview(window.data)[offset - window.start :], window.read_buffered, offset)
        if parsed is not None:
            members, offset, _ = parsed
            parts.append(members)
            continue
        next_tar_offset = skip_end_marker(window.read, offset, parts[-1] if parts else None)
        if next_tar_offset is None:
            return None
        offset = next_tar_offset
    return offset


def _create_scattered_sample_error(key: bytes) -> TarFormatError:
    return TarFormatError(
        f"has the members of {format_member_name(key)} apart. {_SEQUENTIAL_READ_REMEDY}; or make it again with `tar "
        "--sort=name`."
    )


def _check_members_adjacent(table: Table, seen_masks: dict[bytes, int], field_bits: dict[str, int]) -> None:
    """Raise if a key recurs with only new fields after its sample was yielded, and update both dictionaries."""
    if len(table) == 0:
        return
    bit_by_field = np.array([field_bits.setdefault(name, 1 << len(field_bits) % 64) for name in table.names], np.uint64)
    masks = np.bitwise_or.reduceat(bit_by_field[table.fields], table.bounds[:-1])
    masks_by_key = dict(zip(table.keys.tolist(), masks.tolist()))
    for key in sorted(masks_by_key.keys() & seen_masks.keys()):
        if not masks_by_key[key] & seen_masks[key]:
            raise _create_scattered_sample_error(key)
    seen_masks.update(masks_by_key)
