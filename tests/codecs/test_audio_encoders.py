import io

import numpy as np
import pytest
import soundfile
import torch

from streamshard import torch_audio
from streamshard.codecs.encode import encode_field
from tests.codecs.recordings import SAMPLE_RATE, TONES, assert_has_tones


@pytest.mark.parametrize(("field", "channel_count"), [("wav", 1), ("wav", 16), ("flac", 1), ("flac", 4), ("flac", 8)])
@pytest.mark.parametrize("sample_count", [1, 5000])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_lossless_format_preserves_16_bit_samples(field, channel_count, sample_count, dtype):
    integers = np.random.default_rng(0).integers(-32_768, 32_768, (channel_count, sample_count), np.int16)
    floats = integers / np.float32(32_768)
    data = encode_field(field, (integers if dtype == "int16" else floats, 22_050))
    waveform, sample_rate = torch_audio(field, data)
    np.testing.assert_array_equal(waveform, floats)
    assert sample_rate == 22_050
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(data), always_2d=True)[0].T, floats)


def test_wav_preserves_floats_and_flac_rounds_them_to_24_bits():
    samples = torch.tensor([-1, 1e-9, 0.123456789, 1])
    assert torch.equal(torch_audio("wav", encode_field("wav", (3 * samples, 8_000)))[0][0], 3 * samples)
    np.testing.assert_allclose(torch_audio("flac", encode_field("flac", (samples, 8_000)))[0][0], samples, atol=2**-23)


@pytest.mark.parametrize("field", ["mp3", "opus", "ogg"])
def test_lossy_format_preserves_tones_and_length(field):
    waveform, sample_rate = torch_audio(field, encode_field(field, (TONES, SAMPLE_RATE)))
    assert_has_tones(waveform, sample_rate)
    max_padding = 1152 if field == "mp3" else 0
    assert 0 <= waveform.shape[1] - TONES.shape[1] <= max_padding


@pytest.mark.parametrize("field", ["wav", "flac", "mp3", "opus"])
def test_encoding_is_deterministic(field):
    assert encode_field(field, (TONES, SAMPLE_RATE)) == encode_field(field, (TONES, SAMPLE_RATE))


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("wav", TONES, "pair"),
        ("wav", (TONES.T, SAMPLE_RATE), "channels, samples"),
        ("wav", (TONES[:, :0], SAMPLE_RATE), "at least one sample"),
        ("wav", (TONES, 0), "sample_rate"),
        ("wav", (np.arange(4), SAMPLE_RATE), "int64"),
        ("wav", (TONES * np.nan, SAMPLE_RATE), "NaN"),
        ("flac", (TONES * 3, SAMPLE_RATE), "from -1 to 1"),
        ("mp3", (np.zeros((3, 100)), SAMPLE_RATE), "2 channels"),
        ("opus", (TONES, 44_100), "not 44100"),
    ],
)
def test_invalid_value_error_names_field_and_cause(field, value, cause):
    with pytest.raises(ValueError, match=f"{field}.*{cause}"):
        encode_field(field, value)
