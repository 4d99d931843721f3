"""Decoded video frames to upright RGB arrays."""

import struct
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame


class FrameConverter:
    """Converts the frames of one stream to uint8 arrays of shape (height, width, 3), as a player shows them.

    Args:
        first_frame: A frame of the stream. Its size and its display matrix, which holds the rotation and the
            mirroring, apply to all frames. A rotation is rounded to a multiple of 90 degrees.
    """

    def __init__(self, first_frame: VideoFrame) -> None:
        from av.video.reformatter import VideoReformatter

        self._reformatter = VideoReformatter()
        self._width, self._height = first_frame.width, first_frame.height
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        # The stored pixel (x, y) is displayed at (a * x + c * y, b * x + d * y).
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else struct.unpack_from("=5i", bytes(matrix))
        self._is_transposed = abs(b) > abs(a)
        row_direction, column_direction = (b, c) if self._is_transposed else (d, a)
        self._row_step = -1 if row_direction < 0 else 1
        self._column_step = -1 if column_direction < 0 else 1

    def convert_frame(self, frame: VideoFrame) -> np.ndarray:
        """Return the pixels of `frame`, as a view that need not be contiguous."""
        pixels = self._reformatter.reformat(frame, self._width, self._height, "rgb24", threads=1).to_ndarray()
        if self._is_transposed:
            pixels = pixels.transpose(1, 0, 2)
        return pixels[:: self._row_step, :: self._column_step]
