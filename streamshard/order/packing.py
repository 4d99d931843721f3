"""Assigning token sequences to rows of a fixed length: arithmetic on their lengths."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from streamshard.tar.table import compute_bounds, concatenate_ranges, find_run_boundaries


class Segments(NamedTuple):
    """Segment i is `sizes[i]` tokens of the sequence `indices[i]`, from its token `offsets[i]` on."""

    indices: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray

    def select(self, selection: np.ndarray | slice) -> Segments:
        return Segments(self.indices[selection], self.offsets[selection], self.sizes[selection])


class Packing(NamedTuple):
    """Row i consists of the `segments` from `bounds[i]` to `bounds[i + 1]`. No segment or row is empty."""

    segments: Segments
    bounds: np.ndarray

    @property
    def row_count(self) -> int:
        return len(self.bounds) - 1

    def sum_rows(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the sum of `values`, which has an element for each segment."""
        return np.diff(compute_bounds(values)[self.bounds])


def pack_by_concatenation(lengths: np.ndarray, row_length: int) -> tuple[Packing, Segments]:
    """Return the full rows and the remaining segments or, if `lengths` do not fill a row, one short row."""
    ends = np.cumsum(lengths)
    token_count = int(ends[-1])
    used_count = token_count // row_length * row_length or token_count
    row_starts = np.append(np.arange(0, used_count, row_length), used_count)
    boundaries = np.union1d(row_starts, ends)
    indices = ends.searchsorted(boundaries[:-1], "right")
    segments = Segments(indices, boundaries[:-1] - (ends - lengths)[indices], np.diff(boundaries))
    bounds = boundaries.searchsorted(row_starts)
    return Packing(segments.select(slice(bounds[-1])), bounds), segments.select(slice(bounds[-1], None))


def pack_by_best_fit(lengths: np.ndarray, row_length: int, *, is_last: bool) -> tuple[Packing, Segments]:
    """Return the rows of one pool, and the remaining segments, which begin the next pool. With `is_last` none remain.

    Only a sequence longer than `row_length` is split: into full rows, and a remainder that is packed like any other.
    """
    segment_counts = -(-lengths // row_length)
    indices = np.repeat(np.arange(len(lengths)), segment_counts)
    offsets = concatenate_ranges(np.zeros_like(lengths), segment_counts) * row_length
    segments = Segments(indices, offsets, np.minimum(lengths[indices] - offsets, row_length))
    rows = _assign_rows(segments.sizes, row_length)
    token_counts = np.bincount(rows, segments.sizes)[rows]
    # The emptiest row is packed again, unless it has the oldest segment, which might otherwise wait indefinitely.
    emptiest_row = rows[0] if is_last else rows[token_counts.argmin()]
    is_remaining = (rows == emptiest_row) & (emptiest_row != rows[0]) & (token_counts < row_length)
    order = np.flatnonzero(~is_remaining)
    order = order[np.argsort(rows[order], kind="stable")]
    return Packing(segments.select(order), find_run_boundaries(rows[order])), segments.select(is_remaining)


def _assign_rows(sizes: np.ndarray, row_length: int) -> np.ndarray:
    """Return each segment's row by best fit decreasing. The oldest comes first, so that its row is filled.

    A row is labelled with the index of its first segment, so the rows are in the order of the input and not by size.
    """
    order = np.append(0, 1 + np.argsort(-sizes[1:], kind="stable"))
    rows = [0] * len(sizes)
    open_rows: list[tuple[int, int]] = []  # The free capacity and the label, sorted.
    for index, size in zip(order.tolist(), sizes[order].tolist()):
        position = bisect_left(open_rows, (size, 0))
        capacity, row = open_rows.pop(position) if position < len(open_rows) else (row_length, index)
        rows[index] = row
        if capacity > size:
            insort(open_rows, (capacity - size, row))
    return np.array(rows)


def count_pool_sequences(lengths: np.ndarray, token_count: int) -> int:
    """Return how many of the first `lengths` reach `token_count`, or all of them if they do not."""
    return min(int(np.cumsum(lengths).searchsorted(token_count)) + 1, len(lengths))
