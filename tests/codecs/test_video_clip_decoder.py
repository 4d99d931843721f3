import io
from functools import cache

import av
import numpy as np
import pytest
import torch
from PIL import Image

from streamshard import Decoder, DecodingError, TarWriter, VideoClipDecoder, WebDataset, torch_video
from tests.codecs.photographs import compute_difference, load_photograph
from tests.codecs.recordings import encode_with_ffmpeg

FRAME_COUNT = 40
H264 = {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GOP = {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
HEVC = {"x265-params": "keyint=12:log-level=none", "preset": "ultrafast"}
VARIABLE_TIMESTAMPS = np.random.default_rng(0).integers(1, 9, FRAME_COUNT).cumsum().tolist()


def create_panning_frames(frame_count=FRAME_COUNT, width=48, height=32):
    pixels = np.asarray(load_photograph(width + frame_count, height))
    return [pixels[:, index : index + width].copy() for index in range(frame_count)]


def encode_video(format="mp4", codec="h264", codec_options=H264, **options):
    options.setdefault("frames", create_panning_frames())
    return encode_with_ffmpeg(format, codec, codec_options=codec_options, **options)


def remux(data, format, skipped_packet_count=0, hidden_frame_count=0):
    """Drop the first packets, or shift the first frames before time 0, which makes an MP4 edit list hide them."""
    output = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(output, "w", format) as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[skipped_packet_count:-1]:
            packet.pts -= hidden_frame_count * packet.duration
            packet.dts -= hidden_frame_count * packet.duration
            packet.stream = stream
            container.mux(packet)
    return output.getvalue()


VIDEOS = {
    "b-frames": encode_video,
    "open-gop": lambda: encode_video(codec_options=OPEN_GOP),
    "starts-in-open-gop": lambda: remux(encode_video(codec_options=OPEN_GOP), "matroska", skipped_packet_count=9),
    "starts-after-keyframe": lambda: remux(encode_video(), "mp4", skipped_packet_count=3),
    "short-gop": lambda: encode_video(codec_options={"x264-params": "keyint=3:scenecut=0:bframes=1:b-adapt=0"}),
    "intra-refresh": lambda: encode_video(codec_options={"x264-params": "keyint=12:intra-refresh=1"}),
    "variable-rate": lambda: encode_video(timestamps=VARIABLE_TIMESTAMPS),
    "edit-list": lambda: remux(encode_video(), "mp4", hidden_frame_count=15),
    "negative-offsets": lambda: encode_video(movflags="negative_cts_offsets"),
    "rotated": lambda: encode_video(display=(90,)),
    "with-audio": lambda: encode_video(audio_codec="aac"),
    "fragmented": lambda: encode_video(movflags="frag_keyframe"),
    "hevc": lambda: encode_video(
        codec="libx265", codec_options=HEVC, frames=create_panning_frames(width=128, height=96)
    ),
    "matroska": lambda: encode_video("matroska", codec_options=OPEN_GOP, timestamps=VARIABLE_TIMESTAMPS),
    "vp9": lambda: encode_video("webm", "libvpx-vp9", {"g": "12", "deadline": "realtime"}),
    "mpegts": lambda: encode_video("mpegts"),
    "avi": lambda: encode_video("avi"),
    "mpeg": lambda: encode_video("mpeg", "mpeg2video", {"bf": "2"}),
    "raw-h264": lambda: encode_video("h264"),
}


@cache
def load_video(name):
    data = VIDEOS[name]()
    return data, torch_video(".mp4", data)[0].permute(0, 3, 1, 2)


def find_frame_indices(clip, frames):
    frame_bytes = [frame.tobytes() for frame in frames.numpy()]
    return [frame_bytes.index(frame.tobytes()) for frame in clip.numpy()]


class CountingFile(io.BytesIO):
    byte_count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.byte_count += len(data)
        return data


@pytest.mark.parametrize("name", VIDEOS)
def test_frames_equal_those_of_full_decode(name):
    data, frames = load_video(name)
    for frame_count in (1, 3, 7, 13, len(frames)):
        clip = VideoClipDecoder(frame_count, sampling="center").decode(data)
        indices = [(2 * segment + 1) * len(frames) // (2 * frame_count) for segment in range(frame_count)]
        assert clip.dtype == torch.uint8
        assert torch.equal(clip, frames[indices])


def test_random_clip_reaches_every_start_and_is_shared_between_fields():
    data, frames = load_video("open-gop")
    decoder, clips = Decoder([VideoClipDecoder(4, stride=11)]), set()
    assert decoder.takes_rng
    for seed in range(40):
        sample = decoder({"left.mp4": data, "right.mp4": data}, np.random.default_rng(seed))
        assert torch.equal(sample["left.mp4"], sample["right.mp4"])
        clips.add(tuple(find_frame_indices(sample["left.mp4"], frames)))
    assert clips == {tuple(range(start, start + 34, 11)) for start in range(7)}


def test_random_frames_come_from_their_segments():
    data, frames = load_video("b-frames")
    decoder, seen_indices = Decoder([VideoClipDecoder(10)]), set()
    for seed in range(30):
        indices = find_frame_indices(decoder({"mp4": data}, np.random.default_rng(seed))["mp4"], frames)
        assert [index // 4 for index in indices] == list(range(10))
        seen_indices.update(indices)
    assert seen_indices == set(range(FRAME_COUNT))


@pytest.mark.parametrize(("stride", "expected"), [(None, [0, 0, 1, 1, 2, 2]), (2, [0, 2, 2, 2, 2, 2])])
def test_short_video_repeats_frames(stride, expected):
    data = encode_video(frames=create_panning_frames(3))
    frames = torch_video(".mp4", data)[0].permute(0, 3, 1, 2)
    assert find_frame_indices(VideoClipDecoder(6, stride).decode(data), frames) == expected


def test_frames_are_rotated_and_then_resized_and_cropped():
    data, frames = load_video("rotated")
    (frame,) = VideoClipDecoder(1, size=(20, 16), sampling="center").decode(data)
    upright = Image.fromarray(frames[FRAME_COUNT // 2].permute(1, 2, 0).numpy())
    assert compute_difference(frame, upright.resize((16, 24), Image.BILINEAR).crop((0, 2, 16, 22))).mean() <= 1


def test_small_part_of_large_file_is_read():
    noise = list(np.random.default_rng(0).integers(0, 256, (600, 64, 96, 3), np.uint8))
    data = encode_video(frames=noise, codec_options={**H264, "qp": "5", "preset": "ultrafast"})
    decoder, file = Decoder([VideoClipDecoder(4, sampling="center")]), CountingFile(data)
    assert decoder.accepts_file("mp4")
    assert not decoder.accepts_file("mp4.gz")
    assert torch.equal(decoder({"mp4": file})["mp4"], decoder({"mp4": data})["mp4"])
    assert file.byte_count < len(data) / 5
    assert not file.closed


def test_read_error_is_cause_of_decoding_error():
    class FailingFile(io.BytesIO):
        def read(self, size=-1):
            if size > 1000:
                raise ConnectionResetError
            return super().read(size)

    with pytest.raises(DecodingError) as caught:
        Decoder([VideoClipDecoder(2)])({"mp4": FailingFile(load_video("b-frames")[0])})
    assert isinstance(caught.value.__cause__, ConnectionResetError)


def test_pipeline_decodes_clips_and_names_truncated_member(tmp_path):
    data, _ = load_video("b-frames")
    with TarWriter(str(tmp_path / "videos.tar")) as writer:
        writer.write({"__key__": "whole", "mp4": data})
    with TarWriter(str(tmp_path / "damaged.tar")) as writer:
        writer.write({"__key__": "partial", "mp4": data[:-100]})
    (sample,) = WebDataset(tmp_path / "videos.tar").decode(VideoClipDecoder(8, size=16))
    assert sample["mp4"].shape == (8, 3, 16, 16)
    with pytest.raises(DecodingError, match=r"partial\.mp4.*truncated"):
        list(WebDataset(tmp_path / "damaged.tar").decode(VideoClipDecoder(8)))


@pytest.mark.parametrize("options", [{"frame_count": 0}, {"stride": 1.5}, {"size": (1,)}, {"sampling": "first"}])
def test_invalid_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        VideoClipDecoder(**{"frame_count": 8, **options})
