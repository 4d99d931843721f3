"""Seekable zstd: a tar as independent frames, followed by the seek table of zstd's seekable format.

Offsets in tables and indexes always refer to the decompressed tar. `FramedBlob` translates them.
"""

import struct
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from compression import zstd
from concurrent.futures import Future
from typing import IO, NamedTuple

import numpy as np

from streamshard.errors import ShardError
from streamshard.storage.blob import Blob
from streamshard.storage.compression import decompress
from streamshard.storage.process import submit_task
from streamshard.storage.urls import is_local
from streamshard.tar.table import compute_bounds, find_run_boundaries

FRAME_INTERVAL = 32 << 10
"""At most one frame starts in each aligned interval of this many tar bytes, so the index can address frames by offset.

Small records compress to 17% more than in one frame. Larger frames would slow down random access in proportion.
"""
_LARGE_SAMPLE_SIZE = 1 << 20
"""A sample that is larger is also split at the multiples of this size, so that a part of it can be read."""
MAX_FRAME_SIZE = _LARGE_SAMPLE_SIZE + FRAME_INTERVAL
"""The limit on the decompressed size of a frame."""

_SKIPPABLE_HEADER = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A5E
_SEEK_TABLE_FOOTER = struct.Struct("<IBI")
_SEEK_TABLE_MAGIC = 0x8F92EAB1
_SEEK_TABLE_CHECKSUM_FLAG = 0x80


class Frames(NamedTuple):
    """Consecutive frames. Each sequence has the start of every frame, followed by the end of the last one."""

    tar_offsets: Sequence[int]
    file_offsets: Sequence[int]

    @classmethod
    def from_arrays(cls, tar_offsets: np.ndarray, file_offsets: np.ndarray) -> Frames:
        """Store `tar_offsets` and `file_offsets` in a compact form in which a single search is fast."""
        return cls(*(array("q", offsets.astype(np.int64).tobytes()) for offsets in (tar_offsets, file_offsets)))


class DamagedFrameError(ShardError):
    """A frame cannot be decompressed. The other frames of the shard may be intact."""


class FrameCompressor:
    """Compresses a tar into frames. The output depends only on the tar and on its sample boundaries."""

    def __init__(self) -> None:
        self._compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})
        self._pending = bytearray()
        self._planned_ends: deque[int] = deque()
        self._last_sample_end = 0
        self._tar_offsets, self._file_offsets = [0], [0]

    @property
    def frames(self) -> Frames:
        """The frames that have been compressed."""
        return Frames(self._tar_offsets, self._file_offsets)

    def add_samples(self, sample_ends: np.ndarray) -> None:
        """Plan the frames of the next samples, which end at the tar offsets `sample_ends`. Call `compress` after it."""
        boundaries = np.append(self._last_sample_end, sample_ends)
        frame_ends = boundaries[find_run_boundaries(boundaries // FRAME_INTERVAL)[1:-1]].tolist()
        for sample in np.flatnonzero(np.diff(boundaries) > _LARGE_SAMPLE_SIZE).tolist():
            start, end = boundaries[sample : sample + 2].tolist()
            first_multiple = (start // _LARGE_SAMPLE_SIZE + 1) * _LARGE_SAMPLE_SIZE
            frame_ends += range(first_multiple, end - end % FRAME_INTERVAL, _LARGE_SAMPLE_SIZE)
        self._planned_ends.extend(sorted(frame_ends))
        self._last_sample_end = int(boundaries[-1])

    def compress(self, data: bytes | bytearray | memoryview, /) -> bytes:
        """Add the tar bytes `data`, and return the frames that are complete."""
        remaining, outputs = memoryview(data), []
        while self._planned_ends:
            missing_size = self._planned_ends[0] - self._tar_offsets[-1] - len(self._pending)
            if missing_size > len(remaining):
                break
            self._pending += remaining[:missing_size]
            remaining = remaining[missing_size:]
            outputs.append(self._compress_pending())
            self._planned_ends.popleft()
        self._pending += remaining
        return b"".join(outputs)

    def flush(self) -> bytes:
        """Return the last frame and the seek table."""
        last_frame = self._compress_pending()
        entries = np.diff([self._file_offsets, self._tar_offsets]).T.astype("<u4")
        content = entries.tobytes() + _SEEK_TABLE_FOOTER.pack(len(entries), 0, _SEEK_TABLE_MAGIC)
        return last_frame + _SKIPPABLE_HEADER.pack(_SKIPPABLE_MAGIC, len(content)) + content

    def _compress_pending(self) -> bytes:
        frame = self._compressor.compress(self._pending, zstd.ZstdCompressor.FLUSH_FRAME)
        self._tar_offsets.append(self._tar_offsets[-1] + len(self._pending))
        self._file_offsets.append(self._file_offsets[-1] + len(frame))
        self._pending.clear()
        return frame


def read_seek_table(blob: Blob) -> Frames | None:
    """Return the frames of `blob`, or None unless it ends with a valid seek table whose frames an index can address."""
    file_size = blob.size or 0
    footer = blob.read(file_size - _SEEK_TABLE_FOOTER.size, _SEEK_TABLE_FOOTER.size) if file_size > 16 else b""
    if len(footer) < _SEEK_TABLE_FOOTER.size:
        return None
    frame_count, descriptor, magic = _SEEK_TABLE_FOOTER.unpack(footer)
    column_count = 3 if descriptor & _SEEK_TABLE_CHECKSUM_FLAG else 2
    content_size = 4 * column_count * frame_count + _SEEK_TABLE_FOOTER.size
    table_offset = file_size - content_size - _SKIPPABLE_HEADER.size
    if magic != _SEEK_TABLE_MAGIC or table_offset <= 0:
        return None
    if blob.read(table_offset, _SKIPPABLE_HEADER.size) != _SKIPPABLE_HEADER.pack(_SKIPPABLE_MAGIC, content_size):
        return None
    data = blob.read(table_offset + _SKIPPABLE_HEADER.size, content_size)
    if len(data) < content_size:
        return None
    entries = np.frombuffer(data, "<u4", column_count * frame_count).reshape(frame_count, column_count)
    file_offsets, tar_offsets = compute_bounds(entries[:, 0]), compute_bounds(entries[:, 1])
    if file_offsets[-1] != table_offset or not 0 < entries[:, 1].min() <= entries[:, 1].max() <= MAX_FRAME_SIZE:
        return None
    has_one_start_per_interval = np.diff(tar_offsets[:-1] // FRAME_INTERVAL).all()
    return Frames.from_arrays(tar_offsets, file_offsets) if has_one_start_per_interval else None


class FramedBlob(Blob):
    """The decompressed tar of a seekable zstd file. A read fetches and decompresses only the frames that it overlaps.

    Args:
        file: The compressed file. It is closed with this blob.
        tar_size: The size of the decompressed tar.
        find_frames: Returns frames that include the tar bytes from a start to a stop offset.
    """

    def __init__(self, file: Blob, tar_size: int, find_frames: Callable[[int, int], Frames]) -> None:
        self.name = file.name
        self._file, self._tar_size, self._find_frames = file, tar_size, find_frames
        self._last_frame = (-1, b"")
        """The tar offset and the content of the latest frame, in which the next read is likely to start."""

    @property
    def size(self) -> int:
        return self._tar_size

    def _locate_frames(self, start: int, stop: int) -> Frames:
        """Return exactly the frames that overlap the tar bytes from `start` to `stop`."""
        tar_offsets, file_offsets = self._find_frames(start, stop)
        selection = slice(bisect_right(tar_offsets, start) - 1, bisect_left(tar_offsets, stop) + 1)
        return Frames(tar_offsets[selection], file_offsets[selection])

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self._tar_size)
        if offset >= stop:
            return b""
        tar_offsets, file_offsets = self._locate_frames(offset, stop)
        cached_offset, content = self._last_frame
        contents = [content] if cached_offset == tar_offsets[0] else []
        if (file_start := file_offsets[len(contents)]) < file_offsets[-1]:
            data = memoryview(self._file.read(file_start, file_offsets[-1] - file_start))
            for index in range(len(contents), len(tar_offsets) - 1):
                frame = data[file_offsets[index] - file_start : file_offsets[index + 1] - file_start]
                content_size = tar_offsets[index + 1] - tar_offsets[index]
                contents.append(self._decompress_frame(frame, file_offsets[index], content_size))
            self._last_frame = tar_offsets[-2], contents[-1]
        contents[-1] = contents[-1][: stop - tar_offsets[-2]]
        contents[0] = contents[0][offset - tar_offsets[0] :]
        return b"".join(contents)

    def _decompress_frame(self, frame: memoryview, file_offset: int, content_size: int) -> bytes:
        decompressor = zstd.ZstdDecompressor()
        try:
            content = decompressor.decompress(frame, content_size + 1)
            if decompressor.eof and len(content) == content_size:
                return content
            reason = f"it does not decompress to {content_size:,} bytes"
        except zstd.ZstdError as error:
            reason = str(error)
        raise DamagedFrameError(
            f"{self.name} has a damaged zstd frame at byte {file_offset:,} ({reason}). "
            "Copy it again, or run `streamshard index` on it if it was replaced."
        )

    def submit_read(self, offset: int, size: int) -> Future[bytes]:
        return super().submit_read(offset, size) if is_local(self.name) else submit_task(self.read, offset, size)

    def advise_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        for offset, size in zip(offsets, sizes):
            file_offsets = self._locate_frames(offset, offset + size).file_offsets
            self._file.advise_ranges([file_offsets[0]], [file_offsets[-1] - file_offsets[0]])

    def stream(self) -> IO[bytes]:
        return decompress(self._file.stream(), "zst", self.name)

    def has_changed(self) -> bool:
        return self._file.has_changed()

    def close(self) -> None:
        self._file.close()
