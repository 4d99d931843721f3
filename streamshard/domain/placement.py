"""Decides which axes of a sample's arrays are split, from names and shapes alone."""

from collections.abc import Iterable, Mapping, Sequence

from streamshard.domain.layouts import StoredArray, get_array_format
from streamshard.errors import DecodingError

Axes = tuple[int | None, ...]
"""For each domain dimension, the axis that it splits, or None."""
Placement = str | int | Sequence[int | None]


def compute_match_length(name: str, field: str, entry_name: str | None) -> int:
    """Return the length of the prefix of an array's dotted name that `name` matches, or 0 if it is not a prefix.

    `name` may omit the extension of `field`. The omitted extension counts as matched.
    """
    full_name = field if entry_name is None else f"{field}.{entry_name}"
    if f"{full_name}.".startswith(f"{name}."):
        return len(name)
    stem = field.removesuffix(".gz").removesuffix(get_array_format(field).extension or "")
    if entry_name is not None and f"{stem}{entry_name}.".startswith(f"{name}."):
        return len(name) + len(field) + 1 - len(stem)
    return 0


def find_best_name(names: Iterable[str], array: StoredArray) -> str | None:
    """Return the name with the longest match for `array`, or None. Raw bytes match only their full field name."""
    if array.is_raw_bytes:
        return array.field if array.field in names else None
    matches = ((compute_match_length(name, array.field, array.entry_name), name) for name in names)
    match_length, name = max(matches, default=(0, None))
    return name if match_length else None


def is_split(axes: Axes) -> bool:
    return any(axis is not None for axis in axes)


def get_row_axis(axes: Axes) -> int:
    """Return the first split axis, or 0 if there is none."""
    return next((axis for axis in axes if axis is not None), 0)


def find_shared_axis(shape: Sequence[int], axis: int, other_shape: Sequence[int]) -> int | None:
    """Return the axis of `other_shape` that corresponds to `axis` of `shape`, or None.

    That axis has the same length, and either the same index, counted from the start or from the end, or index 0.
    """

    def has_length(other_axis: int, length: int) -> bool:
        return 0 <= other_axis < len(other_shape) and other_shape[other_axis] == length

    def count_equal_lengths(shift: int) -> int:
        return sum(has_length(index + shift, length) for index, length in enumerate(shape))

    shifts = sorted((0, len(other_shape) - len(shape)), key=count_equal_lengths, reverse=True)
    candidates = [axis + shift for shift in shifts] + [0]
    return next((candidate for candidate in candidates if has_length(candidate, shape[axis])), None)


def compute_split_axes(
    arrays: Sequence[StoredArray], placements: Mapping[str, Placement], dim_count: int, auto_shard_size: int
) -> dict[StoredArray, Axes]:
    """Return the split axes of each array, for a group with `dim_count` domain dimensions.

    An array that `placements` names is split as specified. Any other array inherits the split of the named arrays
    that share an axis with it. If there are none, or they conflict, its size decides.
    """
    explicit_axes = {}
    for array in arrays:
        if (name := find_best_name(placements, array)) is not None:
            explicit_axes[array] = _resolve_placement(array, name, placements[name], dim_count)
    split_axes = dict(explicit_axes)
    for array in arrays:
        if array in explicit_axes:
            continue
        candidates = {
            _inherit_axes(named_array, axes, array)
            for named_array, axes in explicit_axes.items()
            if not named_array.is_raw_bytes
        } - {None}
        inherited_axes = candidates.pop() if len(candidates) == 1 else None
        split_axes[array] = inherited_axes or _choose_axes_by_size(array.shape, dim_count, auto_shard_size)
    return split_axes


def _choose_axes_by_size(shape: Sequence[int], dim_count: int, min_length: int) -> Axes:
    return tuple(
        axis if axis < len(shape) and min(shape[0], shape[axis]) >= min_length else None for axis in range(dim_count)
    )


def _resolve_placement(array: StoredArray, name: str, placement: Placement, dim_count: int) -> Axes:
    """Return the split axes for the entry `{name: placement}` of `placements`."""
    axis_count = len(array.shape)
    if placement == "replicate" or axis_count == 0:
        return (None,) * dim_count
    if isinstance(placement, str):
        placement = 0
    requested_axes = [placement] if isinstance(placement, int) else placement
    if not all(axis is None or -axis_count <= axis < axis_count for axis in requested_axes):
        is_prefix = compute_match_length(name, array.field, array.entry_name) < len(array.name)
        if is_prefix and array.entry_name is not None:
            return (None,) * dim_count  # A prefix also matches the arrays of a container that have fewer axes.
        raise DecodingError(f"placements splits axis {placement} of {array.name}, which has the shape {array.shape}")
    axes = [None if axis is None else axis % axis_count for axis in requested_axes]
    while len(axes) < dim_count:
        axes.append(None if axes[-1] is None or axes[-1] + 1 == axis_count else axes[-1] + 1)
    return tuple(axes)


def _inherit_axes(named_array: StoredArray, named_axes: Axes, array: StoredArray) -> Axes | None:
    """Return the split axes that `array` inherits from `named_array`, or None if they share no axis."""
    if not is_split(named_axes):
        return named_axes if named_array.shape and named_array.shape[:1] == array.shape[:1] else None
    shared_axes: dict[int | None, int | None] = {}
    for axis in named_axes:
        if axis is not None and axis not in shared_axes:
            shared_axis = find_shared_axis(named_array.shape, axis, array.shape)
            shared_axes[axis] = None if shared_axis in shared_axes.values() else shared_axis
    axes = tuple(map(shared_axes.get, named_axes))
    return axes if is_split(axes) else None
