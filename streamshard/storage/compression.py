"""Compressed shards, whose format is detected from their content."""

import bz2
import io
import lzma
import re
from collections.abc import Callable
from compression import zstd
from typing import IO, Any, Protocol, cast

from isal import igzip_lib, isal_zlib

from streamshard.errors import DamagedShardError, ShardError

_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b\x08)"
    rb"|(?P<zst>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # pzstd starts with a skippable frame.
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gz": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP),
    "zlib": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB),
    "zst": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "xz": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
    "bz2": bz2.BZ2Decompressor,
}
_COMPRESSORS: dict[str, Callable[[], Any]] = {
    "gz": lambda: isal_zlib.compressobj(wbits=31),
    "xz": lzma.LZMACompressor,
    "bz2": bz2.BZ2Compressor,
}
_DECOMPRESSION_ERRORS: Any = (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)
_BLOCK_SIZE = 1 << 18
_MIN_FRAME_INPUT_SIZE = 1 << 17
"""ISA-L must receive a gzip header in one call. Its extra field alone can have 64 KB."""


class TruncatedStreamError(DamagedShardError):
    """A compressed stream ends inside a frame. All bytes that precede the truncation have been returned."""


def detect_compression(head: bytes) -> str | None:
    """Return the format of a file whose first 512 bytes are `head`: "gz", "zst", "xz", "bz2" or None."""
    match = _MAGIC.match(head)
    return match.lastgroup if match and not _is_tar_header(head) else None


def _is_tar_header(head: bytes) -> bool:
    """An uncompressed tar starts with a member's name, which can equal any magic number."""
    checksum = sum(head[:148]) + 8 * ord(" ") + sum(head[156:512])
    return bytes(head[148:156]).strip(b" \0").lstrip(b"0") == b"%o" % checksum


def decompress(stream: IO[bytes], compression_format: str, name: str, head: bytes = b"") -> IO[bytes]:
    """Return a raw stream of the decompressed bytes. Its reads may be short, and corrupt data raises `ShardError`.

    Args:
        stream: The compressed bytes. It is closed with the result.
        compression_format: A result of `detect_compression`, or "zlib".
        name: The object's URL without credentials, for messages.
        head: The bytes that have already been read from `stream`.
    """
    return cast(IO[bytes], _DecompressedStream(stream, compression_format, name, head))


class _DecompressedStream(io.RawIOBase):
    """The content of concatenated frames.

    `bz2.open` and `lzma.open` treat a corrupt frame as the end, and `igzip.open` loses the bytes before a truncation.
    """

    def __init__(self, stream: IO[bytes], compression_format: str, name: str, head: bytes) -> None:
        self._stream, self._format, self._name, self._head = stream, compression_format, name, head
        self._decompressor: Any = None
        self._is_input_exhausted = False

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        output = b""
        while size and not output:
            data = self._read_input()
            if data is None:
                break
            try:
                output = self._decompressor.decompress(data, min(size, _BLOCK_SIZE))
            except _DECOMPRESSION_ERRORS as error:
                raise DamagedShardError(
                    f"{self._name} has a damaged {self._format} stream ({error}). Copy it again."
                ) from None
            if not (data or output or self._decompressor.eof) and self._is_input_exhausted:
                raise TruncatedStreamError(
                    f"{self._name} ends inside its {self._format} stream: the file is cut short. Copy it again."
                )
        return output

    def readinto(self, target: Any) -> int:
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def _read_input(self) -> bytes | None:
        """Return the next input of the decompressor, which may be empty, or None after the last frame."""
        if self._decompressor is None:
            return self._start_frame(self._head)
        if self._decompressor.eof:
            data = self._decompressor.unused_data.lstrip(b"\0")  # xz and bsdtar pad with zeros.
            while not data:
                data = self._read_block()
                if not data:
                    return None
                data = data.lstrip(b"\0")
            return self._start_frame(data)
        if not self._decompressor.needs_input:
            return b""
        data = self._read_block()
        self._is_input_exhausted = not data
        return data

    def _start_frame(self, data: bytes) -> bytes:
        while len(data) < _MIN_FRAME_INPUT_SIZE and (block := self._read_block()):
            data += block
        self._decompressor = _DECOMPRESSORS[self._format]()
        return data

    def _read_block(self) -> bytes:
        try:
            return self._stream.read(_BLOCK_SIZE)
        except ShardError:
            raise
        except OSError as error:
            raise ShardError(f"{self._name} cannot be read ({error}). Check the file.") from None

    def close(self) -> None:
        super().close()
        self._stream.close()


class Compressor(Protocol):
    """An incremental compressor, with the interface of `zlib.compressobj`."""

    def compress(self, data: bytes | bytearray | memoryview, /) -> bytes:
        """Add `data`, and return the compressed bytes that are complete."""

    def flush(self) -> bytes:
        """Finish the stream, and return its remaining bytes."""


def create_compressor(compression_format: str) -> Compressor:
    """Return a "gz", "xz" or "bz2" compressor, whose output does not depend on how the input is split into calls."""
    return _FixedBlockCompressor(_COMPRESSORS[compression_format]())


class _FixedBlockCompressor:
    """Passes blocks of one size to `inner`, as ISA-L's output depends on the sizes of its inputs."""

    def __init__(self, inner: Compressor) -> None:
        self._inner = inner
        self._pending = bytearray()

    def compress(self, data: bytes | bytearray | memoryview, /) -> bytes:
        remaining = memoryview(data).cast("B")
        outputs = []
        while len(self._pending) + len(remaining) >= _BLOCK_SIZE:
            missing_size = _BLOCK_SIZE - len(self._pending)
            self._pending += remaining[:missing_size]
            remaining = remaining[missing_size:]
            outputs.append(self._inner.compress(self._pending))
            self._pending = bytearray()
        self._pending += remaining
        return b"".join(outputs)

    def flush(self) -> bytes:
        return self._inner.compress(self._pending) + self._inner.flush()
