import io
import random
import struct
import tarfile

import pytest

from streamshard.errors import ShardError
from streamshard.storage.compression import create_compressor, decompress, detect_compression, zstd
from streamshard.tar.frames import FrameCompressor

KINDS = ["gz", "zst", "xz", "bz2"]
TEXT = bytes(random.Random(0).choices(b"abcdefgh \n", k=700_000))


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise io.UnsupportedOperation


def compress_bytes(kind, *inputs):
    encoder = FrameCompressor() if kind == "zst" else create_compressor(kind)
    return b"".join(map(encoder.compress, inputs)) + encoder.flush()


def decompress_bytes(data, kind=None):
    with decompress(Unseekable(data[512:]), kind or detect_compression(data[:512]), "a.tar", data[:512]) as stream:
        return stream.read()


@pytest.mark.parametrize("kind", KINDS)
def test_frames_and_padding_read_as_one_stream(kind):
    assert (
        decompress_bytes(compress_bytes(kind, TEXT) + compress_bytes(kind) + compress_bytes(kind, b"end") + bytes(1024))
        == TEXT + b"end"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_truncation_at_any_byte_of_frame_is_an_error(kind):
    frame = zstd.compress(TEXT[:300]) if kind == "zst" else compress_bytes(kind, TEXT[:300])  # Without a seek table.
    for length in set(range(1, 2 * len(frame))) - {len(frame)}:
        with pytest.raises(ShardError, match=r"a\.tar"):
            decompress_bytes((frame + frame)[:length], kind)


@pytest.mark.parametrize("kind", KINDS)
def test_flipped_bit_never_changes_the_result(kind):
    data = compress_bytes(kind, TEXT[:300]) * 2
    error_count = 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 0x10
        try:
            assert decompress_bytes(bytes(damaged), kind) == TEXT[:300] * 2
        except ShardError:
            error_count += 1
    assert error_count > 0.9 * len(data)


@pytest.mark.parametrize("kind", KINDS)
def test_output_does_not_depend_on_the_calls(kind):
    assert compress_bytes(kind, *(TEXT[i : i + 777] for i in range(0, len(TEXT), 777))) == compress_bytes(kind, TEXT)


def test_skippable_frames_and_long_windows():
    encoder = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    frame = encoder.compress(TEXT) + encoder.flush()
    assert decompress_bytes((struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame) * 2) == TEXT * 2


@pytest.mark.parametrize("name", ["BZh.txt", "BZh91AY&SY.txt"])
def test_member_name_is_not_a_magic_number(name):
    assert detect_compression(tarfile.TarInfo(name).tobuf()) is None
