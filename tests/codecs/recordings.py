"""Audio and video files for tests."""

import io
import types

import av
import numpy as np
import pytest
import soundfile
import torch

SAMPLE_RATE = 16_000
FREQUENCIES = [440, 1000]
TONES = (0.5 * np.sin(2 * np.pi * np.outer(FREQUENCIES, np.arange(SAMPLE_RATE)) / SAMPLE_RATE)).astype(np.float32)
COLOURS = [(20 * index, 100, 200 - 20 * index) for index in range(10)]
SOLID_FRAMES = [np.full((32, 48, 3), colour, np.uint8) for colour in COLOURS]


def encode_with_soundfile(format, subtype=None, waveform=TONES, sample_rate=SAMPLE_RATE):
    output = io.BytesIO()
    soundfile.write(output, waveform.T, sample_rate, format=format, subtype=subtype)
    return output.getvalue()


def encode_with_ffmpeg(
    format,
    video_codec=None,
    audio_codec=None,
    *,
    frames=SOLID_FRAMES,
    timestamps=None,
    waveform=TONES,
    codec_options=None,
    display=None,
    is_pipe=False,
    **container_options,
):
    """`timestamps` count 25ths of a second. `display` holds the arguments of `set_display_rotation`."""
    output = io.BytesIO()
    file = types.SimpleNamespace(write=output.write) if is_pipe else output
    with av.open(file, "w", format, options=container_options) as container:
        if video_codec:
            height, width, _ = frames[0].shape
            video = container.add_stream(video_codec, rate=25, width=width, height=height, options=codec_options)
            video.cctx.pix_fmt = "yuvj420p" if video_codec == "mjpeg" else "yuv420p"
            video.cctx.thread_count = 1
            if display:
                video.set_display_rotation(*display)
        if audio_codec:
            audio_options = None if video_codec else codec_options
            audio = container.add_stream(
                audio_codec, rate=SAMPLE_RATE, layout="stereo", bit_rate=64_000, options=audio_options
            )
        if video_codec:
            for index, pixels in enumerate(frames):
                video_frame = av.VideoFrame.from_ndarray(pixels)
                video_frame.pts = index if timestamps is None else timestamps[index]
                container.mux(video.encode(video_frame))
            container.mux(video.encode())
        if audio_codec:
            audio_frame = av.AudioFrame.from_ndarray(waveform, "fltp", "stereo")
            audio_frame.rate, audio_frame.pts = SAMPLE_RATE, 0
            container.mux(audio.encode(audio_frame) + audio.encode())
    return output.getvalue()


def assert_has_tones(waveform, sample_rate, expected_rate=SAMPLE_RATE):
    assert (sample_rate, waveform.dtype, waveform.is_contiguous()) == (expected_rate, torch.float32, True)
    assert waveform.shape[1] / sample_rate == pytest.approx(1, abs=0.13)  # Lossy codecs pad to whole frames.
    peak_frequencies = torch.fft.rfft(waveform).abs().argmax(dim=1) * sample_rate / waveform.shape[1]
    assert peak_frequencies.tolist() == pytest.approx(FREQUENCIES, abs=5)
    assert waveform.std().item() == pytest.approx(TONES.std(), rel=0.2)
