"""The geometry of crops. This module is arithmetic only, and its pairs are (height, width)."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from streamshard.codecs.sample_random import Uniform

# The ranges of a random-resized crop, as in torchvision.
_MIN_AREA, _MAX_AREA = 0.08, 1.0
_MIN_ASPECT, _MAX_ASPECT = 3 / 4, 4 / 3
_MAX_ATTEMPTS = 10

# The largest distance, in output pixels, between the pixel grid of a window and that of the whole resized image.
_MAX_GRID_SHIFT = 1 / 32

type Shape = tuple[int, int]


class AxisCrop(NamedTuple):
    """One axis of a crop: resize `length` pixels from `start` to `resized_length`, and keep those from `offset` on.

    `start` and `length` are fractional only in a crop that was chosen for an image of another size.
    """

    start: float
    length: float
    resized_length: int
    offset: int


class AxisWindow(NamedTuple):
    """One axis of a resize: scale the decoded pixels in `source` by `scale`, and keep those in `output`."""

    source: slice
    scale: float
    output: slice


def parse_size(size: int | Sequence[int]) -> Shape:
    """Return the `size` argument of a handler, which is one number or (height, width), as (height, width)."""
    lengths = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(lengths) != 2 or not all(isinstance(length, Integral) and length > 0 for length in lengths):
        raise ValueError(f"size must be a positive integer or (height, width), not {size!r}")
    return int(lengths[0]), int(lengths[1])


def compute_fixed_scale_crop(
    shape: Shape, size: Shape, resize: int | None, position: tuple[float, float] | None
) -> list[AxisCrop]:
    """Return a crop of `size` from an image of `shape` whose shorter side is first resized to `resize`.

    If `resize` is None, the image is resized to just cover `size`. `position` has a number in [0, 1) for each axis,
    which selects the offset. If it is None, the crop is centred.
    """
    if resize is not None:
        new_length, old_length = resize, min(shape)
    elif size[1] * shape[0] > size[0] * shape[1]:
        new_length, old_length = size[1], shape[1]
    else:
        new_length, old_length = size[0], shape[0]
    crop = []
    for axis in (0, 1):
        resized_length = shape[axis] * new_length // old_length
        max_offset = resized_length - size[axis]
        offset = round(max_offset / 2) if position is None else int(position[axis] * (max_offset + 1))
        crop.append(AxisCrop(0, shape[axis], resized_length, offset))
    return crop


def choose_random_resized_crop(shape: Shape, size: Shape, uniform: Uniform) -> list[AxisCrop]:
    """Return a box of random area and aspect ratio in an image of `shape`, to be resized to `size`."""
    height, width = shape
    for _ in range(_MAX_ATTEMPTS):
        area = height * width * (_MIN_AREA + uniform() * (_MAX_AREA - _MIN_AREA))
        aspect = _MIN_ASPECT * (_MAX_ASPECT / _MIN_ASPECT) ** uniform()
        box_height, box_width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < box_height <= height and 0 < box_width <= width:
            top = int(uniform() * (height - box_height + 1))
            left = int(uniform() * (width - box_width + 1))
            break
    else:
        # The image is very wide or tall: take the largest centred box of an allowed aspect ratio.
        box_height, box_width = min(height, round(width / _MIN_ASPECT)), min(width, round(height * _MAX_ASPECT))
        top, left = (height - box_height) // 2, (width - box_width) // 2
    crop = [AxisCrop(top, box_height, size[0], 0), AxisCrop(left, box_width, size[1], 0)]
    # The box consists of whole pixels of a reduced JPEG, so that it is the same box in a JPEG and in its PNG mask.
    reduction = compute_jpeg_reduction(crop)
    return [
        axis._replace(start=axis.start - axis.start % reduction, length=axis.length - axis.length % reduction)
        for axis in crop
    ]


def rescale_crop(crop: list[AxisCrop], old_shape: Shape, new_shape: Shape) -> list[AxisCrop]:
    """Return the crop that covers the same fraction of an image of `new_shape` as `crop` does of `old_shape`."""
    return [
        axis._replace(start=axis.start * new_length / old_length, length=axis.length * new_length / old_length)
        for axis, old_length, new_length in zip(crop, old_shape, new_shape)
    ]


def compute_jpeg_reduction(crop: list[AxisCrop]) -> int:
    """Return the largest factor by which libjpeg may reduce an image while decoding it for `crop`.

    libjpeg's other factors, such as 3/4, are slower than decoding at full size.
    """
    # Under 8 pixels, several factors give the same size, and simplejpeg might choose another one.
    max_reduction = min(axis.length / max(axis.resized_length, 8) for axis in crop)
    for reduction in (8, 4, 2):
        if reduction <= max_reduction:
            return reduction
    return 1


def compute_windows(crop: list[AxisCrop], shape: Shape, size: Shape, reduction: int = 1) -> list[AxisWindow]:
    """Return the resize of each axis that turns `crop` into `size`, in an image of `shape` reduced by `reduction`."""
    rounded_crop = round_crop(crop, shape, reduction)
    return [_compute_window(axis, output_length, reduction) for axis, output_length in zip(rounded_crop, size)]


def _compute_window(crop: AxisCrop, output_length: int, reduction: int) -> AxisWindow:
    """Return the smallest resize that gives `output_length` pixels of `crop`, in an image reduced by `reduction`.

    Resizing the whole image and then cropping wastes time, and cropping first at a rounded position shifts the image.
    So the window starts at a pixel whose edge is also an edge in the resized image, and keeps the exact scale.
    """
    origin = math.floor(crop.start / reduction)
    length = math.ceil(crop.length / reduction)
    scale = crop.resized_length * reduction / crop.length
    filter_radius = max(1.0, 1 / scale)  # in decoded pixels
    start = max(0, math.floor(crop.offset / scale - filter_radius))
    while abs(start * scale - round(start * scale)) > _MAX_GRID_SHIFT:
        start -= 1
    stop = min(length, math.ceil((crop.offset + output_length) / scale + filter_radius))
    if scale > 1 and math.floor((stop - start) * scale) == stop - start:
        # torch does not resize an axis whose length stays the same, whatever the scale.
        start, stop = 0, length
    output_start = crop.offset - round(start * scale)
    output_stop = output_start + output_length
    # torch rounds the resized length down, which must not lose a pixel.
    scale = max(scale, output_stop / (stop - start)) * (1 + 1e-9)
    return AxisWindow(slice(origin + start, origin + stop), scale, slice(output_start, output_stop))


def round_crop(crop: list[AxisCrop], shape: Shape, reduction: int = 1) -> list[AxisCrop]:
    """Return `crop` with its edges moved to the nearest pixel edges of an image of `shape` reduced by `reduction`."""
    rounded = []
    for axis, image_length in zip(crop, shape):
        stop = axis.start + axis.length
        if stop != image_length:
            stop = min(image_length, max(1, round(stop / reduction)) * reduction)
        start = min(round(axis.start / reduction), (stop - 1) // reduction) * reduction
        rounded.append(AxisCrop(start, stop - start, axis.resized_length, axis.offset))
    return rounded


def compute_nearest_indices(crop: AxisCrop, output_length: int) -> np.ndarray:
    """Return the index of the source pixel under the centre of each of the `output_length` pixels of `crop`."""
    centres = np.arange(crop.offset, crop.offset + output_length) + 0.5
    return (crop.start + centres * (crop.length / crop.resized_length)).astype(np.intp)
