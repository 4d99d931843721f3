"""The random windows of `subsample`: which axes have one, and where it starts."""

from collections.abc import Mapping

from streamshard.domain.layouts import StoredArray
from streamshard.domain.placement import Axes, find_best_name, find_shared_axis, get_row_axis, is_split
from streamshard.domain.ranges import Rows
from streamshard.order.hashing import derive_seed


def select_windows(
    split_axes: Mapping[StoredArray, Axes], subsample: int | Mapping[str, int] | None, seed: int, is_version1: bool
) -> dict[StoredArray, list[Rows]]:
    """Return the rows on each axis of each array: a random window where `subsample` applies, and otherwise all."""
    selected_rows = {}
    for array, window_lengths in _compute_window_lengths(split_axes, subsample).items():
        rows: list[Rows] = [range(length) for length in array.shape]
        for axis, window_length in window_lengths.items():
            rows[axis] = _select_window(array.shape[axis], window_length, seed, is_version1)
        selected_rows[array] = rows
    return selected_rows


def _select_window(row_count: int, window_length: int, seed: int, is_version1: bool) -> range:
    """Return a contiguous window in range(row_count). Axes of equal length get the same window for one `seed`.

    A start that is uniform over the valid starts would select the first row `window_length` times less often than a
    middle row. So the start is uniform over all windows that overlap the axis, of which `window_length` contain
    each row, and a window that extends past an end is shifted inside.
    """
    random_value = derive_seed(seed, row_count)
    if is_version1:  # An epoch that began under state version 1 keeps its windows.
        start = random_value % (row_count - window_length + 1)
    else:
        start = random_value % (row_count + window_length - 1) - (window_length - 1)
        start = min(max(start, 0), row_count - window_length)
    return range(start, start + window_length)


def _compute_window_lengths(
    split_axes: Mapping[StoredArray, Axes], subsample: int | Mapping[str, int] | None
) -> dict[StoredArray, dict[int, int]]:
    """Return, for each array, the window length of each axis that is longer than its window."""
    explicit_lengths: dict[StoredArray, int] = {}
    for array, axes in split_axes.items():
        if isinstance(subsample, Mapping):
            if array.shape and (name := find_best_name(subsample, array)) is not None:
                explicit_lengths[array] = subsample[name]
        elif subsample is not None and not array.is_raw_bytes and is_split(axes):
            explicit_lengths[array] = subsample
    inheritable_lengths = {
        (array.shape, get_row_axis(split_axes[array])): length
        for array, length in explicit_lengths.items()
        if not array.is_raw_bytes
    }
    window_lengths = {}
    for array, axes in split_axes.items():
        lengths: dict[int | None, int] = {}
        if not array.is_raw_bytes:
            for (shape, axis), length in inheritable_lengths.items():
                lengths[find_shared_axis(shape, axis, array.shape)] = length
        if array in explicit_lengths:
            lengths[get_row_axis(axes)] = explicit_lengths[array]
        window_lengths[array] = {
            axis: length for axis, length in lengths.items() if axis is not None and length < array.shape[axis]
        }
    return window_lengths
