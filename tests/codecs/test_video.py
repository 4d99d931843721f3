import io
import sys

import av
import numpy as np
import pytest
import torch

from streamshard import Decoder, DecodingError, torch_video
from tests.codecs.photographs import load_photograph
from tests.codecs.recordings import COLOURS, assert_has_tones, encode_with_ffmpeg


def decode_video(data, field="mp4"):
    return Decoder([torch_video])({field: data})[field]


@pytest.mark.parametrize(
    ("field", "format", "codec"),
    [
        ("mp4", "mp4", "h264"),
        ("h264", "h264", "h264"),
        ("webm", "webm", "libvpx"),
        ("avi", "avi", "mpeg4"),
        ("mpg", "mpeg", "mpeg1video"),
        ("wmv", "asf", "wmv2"),
        ("mjpeg", "mjpeg", "mjpeg"),
    ],
)
def test_video_has_every_frame_in_order(field, format, codec):
    frames, waveform, info = decode_video(encode_with_ffmpeg(format, codec), field)
    assert (frames.dtype, frames.shape, waveform.shape) == (torch.uint8, (10, 32, 48, 3), (1, 0))
    np.testing.assert_allclose(frames.float().mean(dim=(1, 2)), COLOURS, atol=8)
    assert info == {"video_fps": 25.0}


def test_video_includes_audio():
    frames, waveform, info = decode_video(encode_with_ffmpeg("mp4", "h264", "aac"))
    assert (len(frames), info["video_fps"]) == (10, 25.0)
    assert_has_tones(waveform, info["audio_fps"])


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_rotation_and_mirroring_are_applied(format, degrees, is_mirrored):
    frames = [np.asarray(load_photograph(48, 32))] * 2
    stored, _, _ = decode_video(encode_with_ffmpeg(format, "h264", frames=frames))
    displayed, _, _ = decode_video(encode_with_ffmpeg(format, "h264", frames=frames, display=(degrees, is_mirrored)))
    expected = stored.rot90(degrees // 90, dims=(1, 2))
    assert displayed.is_contiguous()
    assert torch.equal(displayed, expected.flip(2) if is_mirrored else expected)


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "h264", {}),
        ("mp4", "h264", {"movflags": "frag_keyframe+empty_moov"}),
        ("matroska", "h264", {}),
        ("avi", "mpeg4", {}),
        ("asf", "wmv2", {}),
    ],
)
def test_truncated_video_raises(format, codec, options):
    data = encode_with_ffmpeg(format, codec, **options)
    with pytest.raises(DecodingError, match="truncated"):
        decode_video(data[:-200])


def test_file_without_video_raises():
    with pytest.raises(DecodingError, match="no video stream"):
        decode_video(encode_with_ffmpeg("mp4", audio_codec="aac"))


def test_playlist_does_not_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(encode_with_ffmpeg("mp4", "h264"))
    with pytest.raises(DecodingError):
        decode_video(b"ffconcat version 1.0\nfile other.mp4\n")


def test_video_over_limit_is_rejected_from_its_index():
    one_frame = encode_with_ffmpeg("mp4", "h264", frames=[np.zeros((1024, 1024, 3), np.uint8)])
    output = io.BytesIO()
    with av.open(io.BytesIO(one_frame)) as source, av.open(output, "w", "mp4") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        keyframe = next(source.demux())
        for index in range(3000):
            packet = av.Packet(bytes(keyframe))
            packet.stream, packet.time_base, packet.is_keyframe = stream, keyframe.time_base, True
            packet.pts = packet.dts = index * keyframe.duration
            container.mux(packet)
    with pytest.raises(DecodingError, match="limit of 8,589,934,592 bytes"):
        decode_video(output.getvalue())


def test_missing_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DecodingError, match=r"\[video\] extra"):
        decode_video(b"")
