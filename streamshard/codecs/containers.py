"""Opening and demuxing audio and video files with PyAV, which identifies a format by its content."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from streamshard.codecs.extras import import_optional
from streamshard.codecs.truncation import check_not_truncated
from streamshard.errors import DecodingError

if TYPE_CHECKING:
    from av.container import InputContainer

MAX_DECODED_BYTES = 8 << 30


_OPEN_OPTIONS = {
    # Some of FFmpeg's other formats are playlists, which open further files or URLs.
    "format_whitelist": "aac,aiff,amr,asf,au,avi,caf,flac,flv,h264,ircam,jpeg_pipe,matroska,mjpeg,mov,mp3,mpeg,mpegts,"
    "mpegvideo,nistsphere,ogg,sox,voc,w64,wav",
}

# If their header has a placeholder size, FFmpeg flags the short last packet of these formats as corrupt.
_FORMATS_WITH_PLACEHOLDER_SIZES = ("wav", "w64", "caf")


def check_decoded_size(byte_count: float) -> None:
    """Raise `DecodingError` if `byte_count` exceeds the limit for one decoded recording."""
    if byte_count > MAX_DECODED_BYTES:
        raise DecodingError(f"it decodes to more than the limit of {MAX_DECODED_BYTES:,} bytes; split it into clips")


@contextmanager
def open_container(file: BinaryIO, media_type: Literal["audio", "video"]) -> Iterator[InputContainer]:
    """Open the seekable `file`, and check that it is complete and has a `media_type` stream."""
    av = import_optional("av", media_type)
    check_not_truncated(file)
    options = dict(_OPEN_OPTIONS)
    file.seek(0)
    if file.read(12).endswith(b"WAVE"):
        # Otherwise FFmpeg searches 16-bit PCM for a compressed stream, which takes ten times as long as decoding it.
        options["max_probe_packets"] = "1"
    file.seek(0)
    with av.open(file, "r", container_options=options) as container:
        if not getattr(container.streams, media_type):
            raise DecodingError(f"it has no {media_type} stream")
        yield container


def iterate_packets(container: InputContainer, *streams: Any) -> Iterator[Any]:
    """Yield the packets of `streams`, ending with the empty packets that flush their decoders."""
    may_be_flagged = container.format.name in _FORMATS_WITH_PLACEHOLDER_SIZES
    for packet in container.demux(*streams):
        if packet.is_corrupt and not may_be_flagged:
            raise DecodingError("the file is damaged or truncated")
        yield packet
