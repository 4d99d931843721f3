"""The handler that decodes audio, and optionally mixes, resamples and crops it."""

import math
from typing import TYPE_CHECKING

import numpy as np

from streamshard.codecs.containers import check_decoded_size
from streamshard.codecs.handlers import Codec, ColumnHandler, check_positive_integer, create_column_codec, get_extension
from streamshard.codecs.sample_random import choose_for_sample
from streamshard.codecs.waveforms import load_waveform, resample_waveform

if TYPE_CHECKING:
    import torch

AUDIO_EXTENSIONS = frozenset(("wav", "flac", "mp3", "ogg", "opus", "aiff", "m4a", "aac", "wma", "sox"))


class AudioDecoder(ColumnHandler):
    """A decode handler that gives `(waveform, sample_rate)`, with a float32 tensor of shape (channels, samples).

        dataset.decode(AudioDecoder(sample_rate=16_000, mono=True, duration=4.0))

    Args:
        sample_rate: The rate to resample to, in Hz. The default is the rate of each file.
        mono: Whether to replace the channels with their mean.
        duration: The length of the result in seconds. Longer audio is cropped, and shorter audio is padded with zeros
            at its end. The default is the whole file.
        crop: The position of the crop: "random" or "center". Fields of a sample that are equally long share it.
    """

    def __init__(
        self, sample_rate: int | None = None, mono: bool = False, duration: float | None = None, crop: str = "random"
    ) -> None:
        if duration is not None and not 0 < duration < math.inf:
            raise ValueError(f"duration must be a positive number of seconds, not {duration!r}")
        if crop not in ("random", "center"):
            raise ValueError(f'crop must be "random" or "center", not {crop!r}')
        self.sample_rate = None if sample_rate is None else check_positive_integer("sample_rate", sample_rate)
        self.mono = mono
        self.duration = duration
        self.crop = crop
        self.uses_rng = duration is not None and crop == "random"

    def get_codec(self, key: str) -> Codec | None:
        return create_column_codec(self.decode) if get_extension(key) in AUDIO_EXTENSIONS else None

    def decode(self, data: bytes) -> tuple[torch.Tensor, int]:
        """Return the waveform and the sample rate of the file `data`, whose format is identified by its content."""
        import torch

        waveform, sample_rate = load_waveform(data)
        if self.mono:
            waveform = waveform.mean(axis=0, keepdims=True)
        if self.sample_rate is not None:
            waveform = resample_waveform(waveform, sample_rate, self.sample_rate)
            sample_rate = self.sample_rate
        if self.duration is not None:
            waveform = self._crop_waveform(waveform, round(self.duration * sample_rate))
        return torch.from_numpy(waveform), sample_rate

    def _crop_waveform(self, waveform: np.ndarray, sample_count: int) -> np.ndarray:
        check_decoded_size(len(waveform) * sample_count * waveform.itemsize)
        position = choose_for_sample(self, lambda uniform: uniform()) if self.crop == "random" else 0.5
        max_start = max(0, waveform.shape[1] - sample_count)
        start = int(position * (max_start + 1))
        window = waveform[:, start : start + sample_count]
        result = np.zeros((len(waveform), sample_count), np.float32)
        result[:, : window.shape[1]] = window
        return result
