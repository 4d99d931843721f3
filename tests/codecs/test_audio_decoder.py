import numpy as np
import pytest
import torch

from streamshard import AudioDecoder, Decoder, TarWriter, WebDataset
from tests.codecs.recordings import FREQUENCIES, SAMPLE_RATE, TONES, encode_with_soundfile


def encode_wav(waveform, sample_rate=SAMPLE_RATE):
    return encode_with_soundfile("WAV", "FLOAT", waveform, sample_rate)


@pytest.mark.parametrize("sample_rate", [8_000, 22_050, 48_000])
def test_resampling_preserves_amplitude_and_phase(sample_rate):
    waveform, actual_rate = AudioDecoder(sample_rate).decode(encode_wav(TONES))
    expected = 0.5 * np.sin(2 * np.pi * np.outer(FREQUENCIES, np.arange(sample_rate)) / sample_rate)
    assert (actual_rate, waveform.shape, waveform.dtype) == (sample_rate, expected.shape, torch.float32)
    np.testing.assert_allclose(waveform[:, 100:-100], expected[:, 100:-100], atol=1e-3)


def test_resampling_removes_frequencies_above_new_nyquist_limit():
    tone = np.sin(2 * np.pi * 10_000 * np.arange(48_000) / 48_000)[np.newaxis]
    waveform, _ = AudioDecoder(16_000).decode(encode_wav(tone, 48_000))
    assert waveform[:, 100:-100].abs().max() < 1e-3


@pytest.mark.parametrize("shape", [(1, 0), (1, 1), (3, 17), (12, 1001)])
@pytest.mark.parametrize(("old_rate", "new_rate"), [(44_100, 16_000), (8_000, 48_000), (192_000, 8_000)])
def test_resampled_length_is_rounded_up(shape, old_rate, new_rate):
    waveform, _ = AudioDecoder(new_rate).decode(encode_wav(np.zeros(shape), old_rate))
    assert waveform.shape == (shape[0], -(-shape[1] * new_rate // old_rate))


def test_mono_is_mean_of_channels():
    waveform, _ = AudioDecoder(mono=True).decode(encode_wav(TONES))
    np.testing.assert_allclose(waveform, TONES.mean(axis=0, keepdims=True), atol=1e-7)


def test_random_crop_reaches_every_offset_and_is_shared_between_fields():
    ramp = np.arange(8.0)[np.newaxis]
    sample = {"clean.wav": encode_wav(ramp, 100), "noisy.wav": encode_wav(-ramp, 100)}
    decoder, crops = Decoder([AudioDecoder(duration=0.05)]), set()
    assert decoder.takes_rng
    for seed in range(40):
        decoded = decoder(sample, np.random.default_rng(seed))
        assert torch.equal(decoded["clean.wav"][0], -decoded["noisy.wav"][0])
        crops.add(tuple(decoded["clean.wav"][0][0].tolist()))
    assert crops == {tuple(range(start, start + 5)) for start in range(4)}


@pytest.mark.parametrize(("duration", "expected"), [(0.02, [2, 3]), (0.06, [1, 2, 3, 4, 0, 0])])
def test_centre_crop_is_padded_with_zeros_if_audio_is_short(duration, expected):
    handler = AudioDecoder(duration=duration, crop="center")
    assert handler.decode(encode_wav(np.array([[1.0, 2, 3, 4]]), 100))[0].tolist() == [expected]
    assert not Decoder([handler]).takes_rng


def test_files_of_different_rates_and_lengths_have_one_shape(tmp_path):
    with TarWriter(str(tmp_path / "audio.tar")) as writer:
        writer.write({"__key__": "0", "flac": (TONES, 44_100)})
        writer.write({"__key__": "1", "flac": (TONES[0], 8_000)})
    dataset = WebDataset(tmp_path / "audio.tar").decode(AudioDecoder(16_000, mono=True, duration=1))
    assert [(sample["flac"][0].shape, sample["flac"][1]) for sample in dataset] == [((1, 16_000), 16_000)] * 2


@pytest.mark.parametrize("options", [{"sample_rate": 0}, {"sample_rate": 1.5}, {"duration": 0}, {"crop": "start"}])
def test_invalid_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        AudioDecoder(**options)
