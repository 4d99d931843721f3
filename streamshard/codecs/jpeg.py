"""Decoding of JPEG images with simplejpeg, at a reduced size and only as far down as a crop needs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

from streamshard.codecs.crops import AxisCrop, Shape
from streamshard.codecs.pillow import check_pixel_count

_BASELINE_FRAME_MARKER = b"\xff\xc0"
_START_OF_SCAN_MARKER = b"\xff\xda"
_END_OF_IMAGE_MARKER = b"\xff\xd9"
_EXIF_MARKER = b"\xff\xe1"
_GPU_FORMATS = {("YCbCr", "444"), ("YCbCr", "422"), ("YCbCr", "420"), ("Gray", "Gray")}
_MAX_GPU_LENGTH = 16_384
_BLOCK_SIZE = 8
# Chroma upsampling reads neighbouring rows, so the last rows of a shortened image differ from those of the whole one.
_MARGIN_ROW_COUNT = 2


class CroppedJpeg(NamedTuple):
    """The result of `prepare_gpu_jpeg`, the crop of each axis in whole pixels, and whether to mirror the image."""

    data: bytearray
    shape: Shape
    rows: AxisCrop
    columns: AxisCrop
    is_flipped: bool


def read_jpeg_shape(data: bytes) -> Shape | None:
    """Return the shape of the image in `data`, or None unless it is a JPEG that simplejpeg converts as Pillow does."""
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:
        return None
    check_pixel_count(width, height)
    return None if colorspace in ("CMYK", "YCCK") else (height, width)


def decode_jpeg_rows(data: bytes, shape: Shape, reduction: int, row_count: int) -> np.ndarray | None:
    """Return at least the first `row_count` RGB rows of the JPEG `data`, after reducing its `shape` by `reduction`.

    The result is None for an irregular file, because simplejpeg rejects harmless stray bytes and truncation alike.
    """
    height, width = shape
    needed_height = -(-(row_count + _MARGIN_ROW_COUNT) * reduction // _BLOCK_SIZE) * _BLOCK_SIZE
    # libjpeg stops at the height in the header, and then warns about the unused data. Ignoring its warnings would
    # hide a truncation, so only a file that has its end marker is shortened.
    height_offset = None
    if needed_height < height and data.endswith(_END_OF_IMAGE_MARKER):
        height_offset = _find_height_offset(data)
    if height_offset is not None:
        height = needed_height
        data = b"".join((data[:height_offset], height.to_bytes(2), memoryview(data)[height_offset + 2 :]))
    try:
        return simplejpeg.decode_jpeg(
            data, min_height=-(-height // reduction), min_width=-(-width // reduction), strict=height_offset is None
        )
    except ValueError:
        return None


def prepare_gpu_jpeg(data: bytes) -> tuple[bytearray, Shape] | None:
    """Return `data` without its EXIF segments, and its shape; or None unless it is a JPEG that suits a GPU's decoder.

    torchcodec would apply the EXIF orientation, which no other handler does. Its GPU decoder does not report
    truncation, and it decodes the entropy code of a progressive file on the CPU, where a worker is the better place.
    """
    try:
        height, width, colorspace, subsampling = simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:
        return None
    check_pixel_count(width, height)
    if (colorspace, subsampling) not in _GPU_FORMATS or max(height, width) > _MAX_GPU_LENGTH:
        return None
    segments = list(_iterate_header_segments(data))
    markers = [marker for marker, _, _ in segments]
    is_baseline = _BASELINE_FRAME_MARKER in markers and markers[-1] == _START_OF_SCAN_MARKER
    if not is_baseline or not data.endswith(_END_OF_IMAGE_MARKER):
        return None
    stripped = bytearray(data)
    for marker, start, stop in reversed(segments):
        if marker == _EXIF_MARKER:
            del stripped[start:stop]
    return stripped, (height, width)


def _find_height_offset(data: bytes) -> int | None:
    """Return the offset of the height in the frame header of `data`, or None unless it is a baseline JPEG."""
    for marker, start, _ in _iterate_header_segments(data):
        if marker == _BASELINE_FRAME_MARKER:
            return start + 5
    return None


def _iterate_header_segments(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the marker, start and stop of each segment of `data`, through the first scan header or a stray byte."""
    start, marker = 2, b""
    while marker != _START_OF_SCAN_MARKER:
        marker = data[start : start + 2]
        if not _BASELINE_FRAME_MARKER <= marker < b"\xff\xff":
            return
        stop = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        yield marker, start, stop
        start = stop
