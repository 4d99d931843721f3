"""Encoding of `(waveform, sample_rate)` pairs as audio files."""

import io
from typing import Any, NamedTuple

import numpy as np

from streamshard.codecs.arrays import convert_to_array
from streamshard.codecs.extras import import_optional
from streamshard.codecs.handlers import check_positive_integer

# A larger first axis is probably time, as in soundfile's layout.
_MAX_CHANNELS = 64
_SAMPLE_FORMATS = {"int16": "s16", "int32": "s32", "float32": "flt"}
_FLAC_FULL_SCALE = 1 << 23


class _AudioFormat(NamedTuple):
    container: str
    codec: str
    max_channels: int
    bit_rate_per_channel: int | None = None


AUDIO_FORMATS = {
    "wav": _AudioFormat("wav", "pcm_f32le", _MAX_CHANNELS),
    "flac": _AudioFormat("flac", "flac", 8),
    "mp3": _AudioFormat("mp3", "libmp3lame", 2, 96_000),
    "opus": _AudioFormat("ogg", "libopus", 2, 64_000),
    "ogg": _AudioFormat("ogg", "libopus", 2, 64_000),
}


def encode_audio(value: Any, extension: str) -> bytes:
    """Return the pair `value`, which is `(waveform, sample_rate)`, as a file in the format of `extension`."""
    av = import_optional("av", "audio")
    audio_format = AUDIO_FORMATS[extension]
    waveform, sample_rate = _parse_audio_value(value, audio_format.max_channels)
    codec = "pcm_s16le" if extension == "wav" and waveform.dtype == np.int16 else audio_format.codec
    supported_rates = av.Codec(codec, "w").audio_rates
    if supported_rates and sample_rate not in supported_rates:
        raise ValueError(
            f"{extension} supports the sample rates {sorted(supported_rates)}, not {sample_rate}; resample, or use flac"
        )
    if extension == "flac" and waveform.dtype == np.float32:
        waveform = _quantize_to_24_bits(waveform)

    layout = f"{len(waveform)}c" if len(waveform) <= 8 else f"{len(waveform)} channels"
    sample_format = _SAMPLE_FORMATS[waveform.dtype.name]
    interleaved = np.ascontiguousarray(waveform.T).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, format=sample_format, layout=layout)
    frame.sample_rate, frame.pts = sample_rate, 0
    output = io.BytesIO()
    # Without bitexact, FFmpeg writes its version and a random Ogg serial number.
    with av.open(output, "w", audio_format.container, container_options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream(codec, rate=sample_rate, layout=layout)
        if audio_format.bit_rate_per_channel is None:
            stream.cctx.format = sample_format
        else:
            stream.cctx.bit_rate = audio_format.bit_rate_per_channel * len(waveform)
        container.mux(stream.encode(frame) + stream.encode(None))
    return output.getvalue()


def _parse_audio_value(value: Any, max_channels: int) -> tuple[np.ndarray, int]:
    """Return the waveform in `value`, as int16 or float32 of shape (channels, samples), and its sample rate."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"expected a pair (waveform, sample_rate), not {type(value).__name__}")
    waveform = convert_to_array(value[0])
    sample_rate = check_positive_integer("sample_rate", value[1])
    if waveform.ndim == 1:
        waveform = waveform[np.newaxis]
    if waveform.ndim != 2 or len(waveform) > max_channels or waveform.size == 0:
        raise ValueError(
            f"a waveform has shape (samples,) or (channels, samples), with at least one sample and at most "
            f"{max_channels} channels in this format, not {waveform.shape}"
        )
    if waveform.dtype.name == "int16":
        return waveform.astype(np.int16, copy=False), sample_rate
    if waveform.dtype.kind != "f":
        raise TypeError(f"a waveform must be float or int16, not {waveform.dtype}")
    waveform = waveform.astype(np.float32, copy=False)
    if not np.isfinite(waveform).all():
        raise ValueError("the waveform contains NaN or infinity")
    return waveform, sample_rate


def _quantize_to_24_bits(waveform: np.ndarray) -> np.ndarray:
    """Return the float `waveform` as int32 with 24 significant bits, which is FFmpeg's input for 24-bit FLAC."""
    if (peak := np.abs(waveform).max()) > 1:
        raise ValueError(f"flac holds samples from -1 to 1, and the waveform reaches {peak}; scale it, or use wav")
    return np.minimum(np.rint(waveform * _FLAC_FULL_SCALE), _FLAC_FULL_SCALE - 1).astype(np.int32) << 8
