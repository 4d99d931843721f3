"""The handlers that decode whole audio and video files."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np

from streamshard.codecs.audio_decoder import AudioDecoder
from streamshard.codecs.containers import check_decoded_size, iterate_packets, open_container
from streamshard.codecs.frames import FrameConverter
from streamshard.codecs.handlers import ExtensionTable, create_column_codec
from streamshard.codecs.pillow import check_pixel_count
from streamshard.codecs.waveforms import WaveformBuilder
from streamshard.errors import DecodingError

if TYPE_CHECKING:
    import torch

VIDEO_EXTENSIONS = frozenset(("mp4", "ogv", "mjpeg", "avi", "mov", "h264", "mpg", "webm", "wmv", "mkv"))


def _decode_video(data: bytes) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    import torch

    info: dict[str, Any] = {}
    waveform = np.empty((1, 0), np.float32)
    with open_container(io.BytesIO(data), "video") as container:
        video_stream = container.streams.video[0]
        width, height = video_stream.cctx.width, video_stream.cctx.height
        check_pixel_count(width, height)
        if container.format.name.startswith("mov"):  # Other containers have no frame count, or an unreliable one.
            check_decoded_size(sum(not entry.is_discard for entry in video_stream.index_entries) * height * width * 3)
        audio_streams = container.streams.audio[:1]
        builder = WaveformBuilder(audio_streams[0]) if audio_streams else None
        converter = None
        frames: list[np.ndarray] = []
        for packet in iterate_packets(container, video_stream, *audio_streams):
            if builder is not None and packet.stream.type == "audio":
                builder.add_packet(packet)
            else:
                for frame in packet.decode():
                    converter = converter or FrameConverter(frame)
                    frames.append(converter.convert_frame(frame))
            video_byte_count = len(frames) * frames[0].nbytes if frames else 0
            check_decoded_size(video_byte_count + (builder.byte_count if builder else 0))
        if builder is not None:
            waveform, info["audio_fps"] = builder.build()
        if frame_rate := video_stream.average_rate or video_stream.guessed_rate:
            info["video_fps"] = float(frame_rate)
    if not frames:
        raise DecodingError("its video stream has no frames")
    video = np.stack(frames, out=np.empty((len(frames), *frames[0].shape), np.uint8))
    return torch.from_numpy(video), torch.from_numpy(waveform), info


torch_audio = AudioDecoder()
"""Decodes audio to `(waveform, sample_rate)`. The waveform is a float32 tensor of shape (channels, samples)."""

torch_video = ExtensionTable(dict.fromkeys(VIDEO_EXTENSIONS, create_column_codec(_decode_video)))
"""Decodes video to `(frames, waveform, info)`.

`frames` is a uint8 tensor of shape (time, height, width, 3), and `info` has the keys "video_fps" and "audio_fps".
"""
