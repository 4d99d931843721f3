"""Gzip compression of members, and the limit on their decompressed size."""

import io
import zlib

from isal import igzip

from streamshard.errors import DecodingError

MAX_DECOMPRESSED_BYTES = 1 << 30

_CHUNK_BYTES = 1 << 18


def check_decompressed_size(size: int) -> None:
    """Raise `DecodingError` if `size` bytes exceed the limit for one decompressed member."""
    if size > MAX_DECOMPRESSED_BYTES:
        raise DecodingError(
            f"it decompresses to more than the limit of {MAX_DECOMPRESSED_BYTES:,} bytes; "
            "members this large must be stored uncompressed"
        )


def gzip_dumps(data: bytes) -> bytes:
    """Return `data` as a gzip stream whose header has no time stamp."""
    compressor = zlib.compressobj(wbits=31)
    return compressor.compress(data) + compressor.flush()


def gzip_loads(data: bytes) -> bytes:
    """Return the content of the gzip stream `data`, stopping with an error once it exceeds the limit."""
    result = io.BytesIO()
    with igzip.IGzipFile(fileobj=io.BytesIO(data)) as stream:
        while chunk := stream.read1(_CHUNK_BYTES):
            check_decompressed_size(result.tell() + len(chunk))
            result.write(chunk)
    return result.getvalue()
