"""The handler that decodes a few frames of a video."""

import io
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from streamshard.codecs.containers import check_decoded_size
from streamshard.codecs.crops import compute_fixed_scale_crop, compute_windows, parse_size
from streamshard.codecs.frame_reader import read_frames
from streamshard.codecs.handlers import Codec, ColumnHandler, FileCodec, check_positive_integer, get_extension
from streamshard.codecs.media import VIDEO_EXTENSIONS
from streamshard.codecs.resize import resize_window
from streamshard.codecs.sample_random import choose_for_sample

if TYPE_CHECKING:
    import torch


class VideoClipDecoder(ColumnHandler):
    """A decode handler that gives a clip of a video, as a uint8 RGB tensor of shape (frame_count, 3, height, width).

    It decodes only what the clip needs. A video that has too few frames repeats some of them.

        dataset.decode(VideoClipDecoder(16, stride=4, size=224))

    Args:
        frame_count: The number of frames in the clip.
        stride: The distance between the frames of the clip, in frames. By default the video is divided into
            `frame_count` equal segments, and the clip has one frame from each.
        size: The size of the frames: one number, or (height, width). They are resized to cover it, and cropped at the
            centre. The default is the size of the video.
        sampling: "random" or "center". It selects the position of the clip in the video or, without `stride`, that of
            each frame in its segment. Videos of one sample that have equally many frames share the positions.
    """

    accepts_files = True

    def __init__(
        self,
        frame_count: int,
        stride: int | None = None,
        size: int | Sequence[int] | None = None,
        sampling: str = "random",
    ) -> None:
        if sampling not in ("random", "center"):
            raise ValueError(f'sampling must be "random" or "center", not {sampling!r}')
        self.frame_count = check_positive_integer("frame_count", frame_count)
        self.stride = None if stride is None else check_positive_integer("stride", stride)
        self.size = None if size is None else parse_size(size)
        self.sampling = sampling
        self.uses_rng = sampling == "random"

    def get_codec(self, key: str) -> Codec | None:
        return FileCodec(self.decode) if get_extension(key) in VIDEO_EXTENSIONS else None

    def decode(self, source: bytes | BinaryIO) -> torch.Tensor:
        """Return a clip of the video in `source`, which is bytes or a seekable binary file. The file is left open."""
        import torch

        file = io.BytesIO(source) if isinstance(source, bytes) else source
        if self.sampling == "random":
            positions = choose_for_sample(self, lambda uniform: [uniform() for _ in range(self.frame_count)])
        else:
            positions = [0.5] * self.frame_count
        frames = read_frames(file, partial(self._select_indices, positions), self._resize_frame)
        check_decoded_size(len(frames) * frames[0].nbytes)
        height, width, _ = frames[0].shape
        clip = np.empty((len(frames), 3, height, width), np.uint8)
        for index, pixels in enumerate(frames):
            clip[index] = pixels.transpose(2, 0, 1)
        return torch.from_numpy(clip)

    def _select_indices(self, positions: list[float], video_length: int) -> list[int]:
        """Return the indices of the clip's frames in a video of `video_length` frames. `positions` lie in [0, 1)."""
        if self.stride is None:
            segment_length = video_length / self.frame_count
            indices = [int((segment + position) * segment_length) for segment, position in enumerate(positions)]
        else:
            max_start = max(0, video_length - 1 - (self.frame_count - 1) * self.stride)
            start = int(positions[0] * (max_start + 1))
            indices = [start + step * self.stride for step in range(self.frame_count)]
        return [min(index, video_length - 1) for index in indices]

    def _resize_frame(self, pixels: np.ndarray) -> np.ndarray:
        if self.size is None:
            return pixels
        shape = pixels.shape[0], pixels.shape[1]
        crop = compute_fixed_scale_crop(shape, self.size, None, None)
        return resize_window(pixels, compute_windows(crop, shape, self.size))
