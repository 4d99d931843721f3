"""The Triton kernel that crops, resizes and flips images of different sizes into one batch."""

from collections.abc import Sequence
from threading import Lock

import torch
import triton
import triton.language as tl

from streamshard.codecs.jpeg import CroppedJpeg

_TILE_HEIGHT, _TILE_WIDTH = 8, 32
# Triton compiles in the first launch, and its interpreter has global state.
_launch_lock = Lock()


@triton.jit
def _compute_filter(axis_crop, output_indices):  # type: ignore[no-untyped-def]
    """Return the triangle filters of `output_indices` on one axis. `axis_crop` points to an `AxisCrop`."""
    start, length = tl.load(axis_crop).to(tl.int32), tl.load(axis_crop + 1).to(tl.int32)
    scale = length.to(tl.float32) / tl.load(axis_crop + 2).to(tl.float32)
    radius = tl.maximum(scale, 1.0)
    centres = start + ((tl.load(axis_crop + 3) + output_indices).to(tl.float32) + 0.5) * scale - 0.5
    first_taps = tl.maximum(tl.floor(centres - radius).to(tl.int32) + 1, start)
    return centres, radius, first_taps, tl.ceil(2 * radius).to(tl.int32), start + length


@triton.jit
def _compute_weights(taps, centres, radius, stop):  # type: ignore[no-untyped-def]
    return tl.where(taps < stop, tl.maximum(1 - tl.abs(taps - centres) / radius, 0.0), 0.0)


@triton.jit
def _resize_tile(  # type: ignore[no-untyped-def]
    table, table_stride, output, height, width, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr
):
    """Write one tile of one image of `output`. `resize_images` defines the columns of `table`."""
    entry = table + tl.program_id(0) * table_stride
    source = tl.load(entry).to(tl.pointer_type(tl.uint8))
    channel_stride, row_stride = tl.load(entry + 1), tl.load(entry + 2)
    output_index, is_flipped = tl.load(entry + 3), tl.load(entry + 4) != 0
    rows = tl.program_id(1) * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)[:, None]
    columns = tl.program_id(2) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
    row_centres, row_radius, first_rows, row_tap_count, row_stop = _compute_filter(entry + 5, rows)
    column_centres, column_radius, first_columns, column_tap_count, column_stop = _compute_filter(entry + 9, columns)

    red = tl.full((TILE_HEIGHT, TILE_WIDTH), 0.0, tl.float32)
    green, blue, weight_sums = red, red, red
    for row_tap in range(row_tap_count):
        source_rows = first_rows + row_tap
        row_weights = _compute_weights(source_rows, row_centres, row_radius, row_stop)
        for column_tap in range(column_tap_count):
            source_columns = first_columns + column_tap
            weights = row_weights * _compute_weights(source_columns, column_centres, column_radius, column_stop)
            pixels, is_used = source + source_rows * row_stride + source_columns, weights > 0
            red += weights * tl.load(pixels, is_used, 0)
            green += weights * tl.load(pixels + channel_stride, is_used, 0)
            blue += weights * tl.load(pixels + 2 * channel_stride, is_used, 0)
            weight_sums += weights

    is_inside = (rows < height) & (columns < width)
    weight_sums = tl.where(is_inside, weight_sums, 1.0)
    targets = output + (output_index * 3 * height + rows) * width + tl.where(is_flipped, width - 1 - columns, columns)
    tl.store(targets, (red / weight_sums + 0.5).to(tl.uint8), is_inside)
    tl.store(targets + height * width, (green / weight_sums + 0.5).to(tl.uint8), is_inside)
    tl.store(targets + 2 * height * width, (blue / weight_sums + 0.5).to(tl.uint8), is_inside)


def resize_images(
    sources: Sequence[torch.Tensor], jpegs: Sequence[CroppedJpeg], output: torch.Tensor, output_indices: Sequence[int]
) -> None:
    """Queue the bilinear, antialiased resize of each of `sources` into its index of `output`, on the current stream.

    Args:
        sources: uint8 tensors of shape (3, height, width) on the device of `output`, allocated on the current stream.
        jpegs: The crop and flip of each source. The kernel does not check that a crop is within its source.
        output: A contiguous uint8 tensor of shape (N, 3, height, width).
        output_indices: The index in `output` of each source.
    """
    sources = [source.contiguous() for source in sources]
    entries = [
        (source.data_ptr(), *source.stride()[:2], output_index, jpeg.is_flipped, *jpeg.rows, *jpeg.columns)
        for source, jpeg, output_index in zip(sources, jpegs, output_indices, strict=True)
    ]
    table = torch.tensor(entries, dtype=torch.int64, device=output.device)
    height, width = output.shape[2:]
    grid = len(entries), triton.cdiv(height, _TILE_HEIGHT), triton.cdiv(width, _TILE_WIDTH)
    with _launch_lock:
        _resize_tile[grid](table, table.stride(0), output, height, width, _TILE_HEIGHT, _TILE_WIDTH)
