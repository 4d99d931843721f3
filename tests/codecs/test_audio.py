import io
import sys

import numpy as np
import pytest
import soundfile

from streamshard import Decoder, DecodingError, torch_audio
from tests.codecs.recordings import SAMPLE_RATE, TONES, assert_has_tones, encode_with_ffmpeg, encode_with_soundfile

SOUNDFILE_FORMATS = ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "MP3", "OGG"]
ID3V1_TAG = b"TAG" + bytes(125)


def decode_audio(data, field="wav"):
    return Decoder([torch_audio])({field: data})[field]


def assert_equals_soundfile(data):
    expected, expected_rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    waveform, sample_rate = decode_audio(data)
    assert (waveform.shape, sample_rate, waveform.is_contiguous()) == (expected.T.shape, expected_rate, True)
    np.testing.assert_allclose(waveform, expected.T, atol=1e-5)


@pytest.mark.parametrize("format", SOUNDFILE_FORMATS)
def test_format_is_identified_by_content_and_matches_soundfile(format):
    assert_equals_soundfile(encode_with_soundfile(format))


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
@pytest.mark.parametrize("shape", [(1, 0), (1, 1), (3, 100), (16, 100)])
def test_sample_types_and_channel_counts_match_soundfile(subtype, shape):
    assert_equals_soundfile(encode_with_soundfile("WAV", subtype, np.random.default_rng(0).uniform(-1, 1, shape)))


@pytest.mark.parametrize("sample_count", [1, 1000, 16_001, 100_003])
@pytest.mark.parametrize("format", ["OGG", "MP3"])
def test_lossy_audio_has_exact_length(format, sample_count):
    waveform = np.tile(TONES, 7)[:, :sample_count]
    assert_equals_soundfile(encode_with_soundfile(format, waveform=waveform, sample_rate=48_000))


@pytest.mark.parametrize(
    ("field", "format", "codec", "expected_rate"),
    [
        ("m4a", "mp4", "aac", SAMPLE_RATE),
        ("mp3", "adts", "aac", SAMPLE_RATE),
        ("wma", "asf", "wmav2", SAMPLE_RATE),
        ("sox", "sox", "pcm_s32le", SAMPLE_RATE),
        ("ogg", "ogg", "flac", SAMPLE_RATE),
        ("opus", "ogg", "libopus", SAMPLE_RATE),
        ("opus", "webm", "libopus", 48_000),
    ],
)
@pytest.mark.parametrize("is_pipe", [False, True])
def test_other_containers_decode(field, format, codec, expected_rate, is_pipe):
    options = {"movflags": "frag_keyframe+empty_moov"} if is_pipe and format == "mp4" else {}
    data = encode_with_ffmpeg(format, audio_codec=codec, is_pipe=is_pipe, **options)
    assert_has_tones(*decode_audio(data, field), expected_rate)


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("au", "pcm_s16be")])
def test_file_written_to_pipe_decodes_completely(format, codec):
    waveform, _ = decode_audio(encode_with_ffmpeg(format, audio_codec=codec, is_pipe=True))
    np.testing.assert_allclose(waveform, TONES, atol=2**-14)


@pytest.mark.parametrize("placeholder", [0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_wav_with_placeholder_sizes_decodes_completely(placeholder):
    data = bytearray(encode_with_soundfile("WAV"))
    data[4:8] = data[40:44] = placeholder.to_bytes(4, "little")
    np.testing.assert_allclose(decode_audio(bytes(data))[0], TONES, atol=2**-14)


def test_flac_without_sample_count_decodes_completely():
    data = bytearray(encode_with_soundfile("FLAC"))
    data[22:26] = bytes(4)  # the sample count in STREAMINFO
    np.testing.assert_allclose(decode_audio(bytes(data))[0], TONES, atol=2**-14)


@pytest.mark.parametrize("noise_index", [0, 1])
def test_variable_bitrate_mp3_without_header_decodes_completely(noise_index):
    parts = [np.zeros((2, 4 * SAMPLE_RATE), np.float32)]
    parts.insert(noise_index, np.random.default_rng(0).uniform(-0.5, 0.5, TONES.shape).astype(np.float32))
    data = encode_with_ffmpeg(
        "mp3", audio_codec="libmp3lame", waveform=np.hstack(parts), codec_options={"abr": "1"}, write_xing="0"
    )
    assert 5 <= decode_audio(data)[0].shape[1] / SAMPLE_RATE < 5.2


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_appended_tag_is_ignored(format):
    data = encode_with_soundfile(format)
    np.testing.assert_array_equal(decode_audio(data + ID3V1_TAG)[0], decode_audio(data)[0])


def test_metadata_that_is_not_utf8_is_ignored():
    data = encode_with_soundfile("WAV") + b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0"
    assert_has_tones(*decode_audio(data))


def test_concatenated_mp3_files_take_first_rate_and_channels():
    second_file = encode_with_soundfile("MP3", waveform=np.tile(TONES[:1], 2), sample_rate=2 * SAMPLE_RATE)
    waveform, sample_rate = decode_audio(encode_with_soundfile("MP3") + second_file)
    assert (len(waveform), sample_rate) == (2, SAMPLE_RATE)
    assert waveform.shape[1] == pytest.approx(2 * SAMPLE_RATE, rel=0.1)


@pytest.mark.parametrize("format", SOUNDFILE_FORMATS)
@pytest.mark.parametrize("fraction", [0.3, 0.66, 0.99])
def test_truncated_file_raises(format, fraction):
    data = encode_with_soundfile(format)
    with pytest.raises(DecodingError):
        decode_audio(data[: int(len(data) * fraction)])


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
        ("asf", "wmav2", {}),
        ("sox", "pcm_s32le", {}),
        ("ogg", "libopus", {}),
        ("webm", "libopus", {}),
        ("webm", "libopus", {"is_pipe": True}),
    ],
)
def test_truncated_container_is_reported_as_truncated(format, codec, options):
    data = encode_with_ffmpeg(format, audio_codec=codec, **options)
    with pytest.raises(DecodingError, match="truncated"):
        decode_audio(data[: len(data) * 2 // 3])


def test_file_truncated_at_page_or_frame_boundary_raises():
    ogg, flac = encode_with_soundfile("OGG", waveform=np.tile(TONES, 8)), encode_with_soundfile("FLAC")
    for data in (ogg[: ogg.rindex(b"OggS")], flac[: flac.rindex(b"\xff\xf8\x75")]):
        with pytest.raises(DecodingError, match="truncated"):
            decode_audio(data)


def test_file_without_audio_raises():
    for data in (b"", b"not audio", encode_with_ffmpeg("mp4", "h264")):
        with pytest.raises(DecodingError):
            decode_audio(data)


def test_declared_length_over_limit_is_rejected():
    data = bytearray(encode_with_soundfile("FLAC"))
    data[22:26] = (2**31).to_bytes(4)  # the sample count in STREAMINFO
    with pytest.raises(DecodingError, match="limit of 8,589,934,592 bytes"):
        decode_audio(bytes(data))


def test_missing_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DecodingError, match=r"\[audio\] extra"):
        decode_audio(b"")
