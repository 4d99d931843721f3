"""Detection of truncated audio and video files, from the sizes that their containers declare.

FFmpeg treats the end of most files as the end of the stream, whatever their headers say.
"""

import io
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from streamshard.errors import DecodingError

_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_EBML_SEGMENT_ID = b"\x18\x53\x80\x67"
_OGG_PAGE_HEADER = struct.Struct("<4sxB20xB")  # magic, flags, segment count
_OGG_END_OF_STREAM = 0x04


class Chunk(NamedTuple):
    """A top-level part of a file. `size` counts the bytes from `start`, and is None if the writer did not know it."""

    name: bytes
    start: int
    size: int | None


class ChunkFormat(NamedTuple):
    """A container that is a sequence of chunks, each of which starts with a name and a size."""

    first_offset: int
    header: struct.Struct
    payload_name: bytes
    alignment: int = 1
    size_includes_header: bool = False


_WAV = ChunkFormat(12, struct.Struct("<4sI"), b"data", alignment=2)
AIFF = ChunkFormat(12, struct.Struct(">4sI"), b"SSND", alignment=2)
_AVI = ChunkFormat(0, struct.Struct("<4sI"), b"RIFF", alignment=2)
_CAF = ChunkFormat(8, struct.Struct(">4sQ"), b"data")
# These two name their chunks with GUIDs, whose first four bytes are enough to tell them apart.
_WAVE64 = ChunkFormat(40, struct.Struct("<4s12xQ"), b"data", alignment=8, size_includes_header=True)
_ASF = ChunkFormat(0, struct.Struct("<4s12xQ"), b"\x36\x26\xb2\x75", size_includes_header=True)


def check_not_truncated(file: BinaryIO) -> None:
    """Raise `DecodingError` if the container in the seekable `file` declares more bytes than the file has."""
    file_size = file.seek(0, io.SEEK_END)
    declared_size = _find_declared_size(file, file_size)
    if declared_size > file_size:
        raise DecodingError(
            f"the file is truncated: it has {file_size:,} bytes, and its container declares at least {declared_size:,}"
        )


def find_payload_chunk(file: BinaryIO, chunk_format: ChunkFormat) -> Chunk | None:
    """Return the chunk of `file` that holds the samples, if there is one."""
    for chunk in _iterate_chunks(file, chunk_format):
        if chunk.name == chunk_format.payload_name:
            return chunk
    return None


def _find_declared_size(file: BinaryIO, file_size: int) -> int:
    """Return the size that `file` has at least if it is complete, or 0 if its format does not say."""
    prefix = _read_at(file, 0, 32)
    magic = prefix[:4]
    chunk_format = {
        b"RIFF": _WAV if prefix[8:12] == b"WAVE" else _AVI,
        b"FORM": AIFF,
        b"caff": _CAF,
        b"riff": _WAVE64,
        b"\x30\x26\xb2\x75": _ASF,
    }.get(magic)
    if chunk_format is not None:
        chunk = find_payload_chunk(file, chunk_format)
        return 0 if chunk is None or chunk.size is None else chunk.start + chunk.size
    if magic == b".SoX":
        return int.from_bytes(prefix[4:8], "little") + 4 * int.from_bytes(prefix[8:16], "little")
    find_size: Callable[[BinaryIO, int], int]
    if magic == b"OggS":
        find_size = _find_ogg_size
    elif magic == _EBML_MAGIC:
        find_size = _find_matroska_size
    elif prefix[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        find_size = _find_mp4_size
    else:
        return 0
    return find_size(file, file_size)


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _iterate_chunks(file: BinaryIO, chunk_format: ChunkFormat) -> Iterator[Chunk]:
    file_size = file.seek(0, io.SEEK_END)
    header, offset = chunk_format.header, chunk_format.first_offset
    while offset + header.size <= file_size:
        name, size = header.unpack(_read_at(file, offset, header.size))
        start = offset + header.size
        if _is_placeholder(size) and name == chunk_format.payload_name:
            yield Chunk(name, start, None)
            return
        if chunk_format.size_includes_header:
            size = max(0, size - header.size)
        yield Chunk(name, start, size)
        offset = start + size + -size % chunk_format.alignment


def _is_placeholder(size: int) -> bool:
    """Whether `size` is what a program writes when its output is a pipe: 0, or about the largest integer.

    SoX writes 0x7F000008 (AIFF) or 0x7FFFF000, GStreamer 0x7FFF0000, arecord 0x80000000, and FFmpeg 0xFFFFFFFF.
    """
    return size == 0 or 0x7E000000 <= size <= 0x80000000 or 0xFFFF0000 <= size <= 0xFFFFFFFF or size >= 1 << 62


def iterate_mp4_boxes(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the name and the end offset of each top-level box of the MP4 or QuickTime `file`."""
    file_size = file.seek(0, io.SEEK_END)
    offset = 0
    while offset + 8 <= file_size:
        header = _read_at(file, offset, 16)
        size, name = int.from_bytes(header[:4]), header[4:8]
        if size == 1:
            size = int.from_bytes(header[8:])
        if size < 8:  # 0 means that the box extends to the end of the file.
            return
        offset += size
        yield name, offset


def _find_mp4_size(file: BinaryIO, file_size: int) -> int:
    # Other names may be read from bytes that a camera has appended after the last box.
    return max((end for name, end in iterate_mp4_boxes(file) if name in (b"mdat", b"moov", b"moof")), default=0)


def _find_ogg_size(file: BinaryIO, file_size: int) -> int:
    offset, flags = 0, 0
    while offset + _OGG_PAGE_HEADER.size <= file_size:
        magic, page_flags, segment_count = _OGG_PAGE_HEADER.unpack(_read_at(file, offset, _OGG_PAGE_HEADER.size))
        if magic != b"OggS":  # such as an appended tag
            break
        flags = page_flags
        offset += _OGG_PAGE_HEADER.size + segment_count + sum(file.read(segment_count))
    if offset <= file_size and not flags & _OGG_END_OF_STREAM:
        raise DecodingError(f"the file is truncated or damaged: its Ogg pages stop at byte {offset:,} with no end flag")
    return offset


def _find_matroska_size(file: BinaryIO, file_size: int) -> int:
    offset = 0
    while offset < file_size:
        header = _read_at(file, offset, 12).ljust(12, b"\x80")
        # The number of leading zero bits gives the length of an element's id, and then that of its size.
        id_length = 9 - header[0].bit_length()
        size_length = 9 - header[id_length].bit_length()
        if id_length > 4 or size_length > 8:
            return 0
        unknown_size = (1 << 7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        offset += id_length + size_length
        if size != unknown_size:  # Otherwise this is a live recording, and the element's children follow.
            offset += size
            if header.startswith(_EBML_SEGMENT_ID):
                break
    return offset
