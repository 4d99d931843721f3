"""Unstructured meshes: a window of cells selects the points that those cells refer to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from streamshard.domain.layouts import StoredArray
from streamshard.domain.placement import Axes, find_best_name, find_shared_axis, get_row_axis
from streamshard.domain.ranges import Rows
from streamshard.errors import DecodingError


class _Mesh(NamedTuple):
    cell_arrays: list[StoredArray]
    point_arrays: list[StoredArray]


def select_referenced_points(
    connectivity: Mapping[str, Sequence[str]],
    split_axes: Mapping[StoredArray, Axes],
    selected_rows: dict[StoredArray, list[Rows]],
) -> dict[StoredArray, np.ndarray]:
    """Update `selected_rows` so that the point arrays contain the points of the selected cells.

    Return the stored ids of those points for each cell array that must be renumbered.
    """
    point_ids = {}
    for point_count, (cell_arrays, point_arrays) in _find_meshes(connectivity, split_axes).items():
        has_window = any(tuple(map(len, selected_rows[cells])) != cells.shape for cells in cell_arrays)
        point_rows: Rows = range(point_count)
        if has_window:
            vertex_ids = [_read_vertex_ids(cells, selected_rows[cells], point_count) for cells in cell_arrays]
            point_rows = np.unique(np.concatenate(vertex_ids))
            point_ids.update(dict.fromkeys(cell_arrays, point_rows))
        is_ambiguous = any(cells.shape[get_row_axis(split_axes[cells])] == point_count for cells in cell_arrays)
        point_shape, point_axis = point_arrays[0].shape, get_row_axis(split_axes[point_arrays[0]])
        for array, axes in split_axes.items():
            shared_axis = find_shared_axis(point_shape, point_axis, array.shape)
            if array in point_arrays:
                selected_rows[array][get_row_axis(axes)] = point_rows
            elif shared_axis is not None and array not in cell_arrays and not array.is_raw_bytes:
                if not is_ambiguous:
                    selected_rows[array][shared_axis] = point_rows
                elif has_window and all(len(names) == 1 for names in connectivity.values()):
                    raise DecodingError(
                        f"there are as many cells as points, so {array.name} could belong to either; "
                        "list all point arrays in connectivity"
                    )
    return point_ids


def _find_meshes(connectivity: Mapping[str, Sequence[str]], split_axes: Mapping[StoredArray, Axes]) -> dict[int, _Mesh]:
    """Return the meshes of a sample by point count. Cell arrays with the same point count share one mesh."""
    meshes: dict[int, _Mesh] = {}
    for cells in split_axes:
        if not cells.shape or (name := find_best_name(connectivity, cells)) is None:
            continue
        point_arrays = [array for array in split_axes if array.shape and find_best_name(connectivity[name], array)]
        lengths = {array.shape[get_row_axis(split_axes[array])] for array in point_arrays}
        if len(lengths) != 1:
            raise DecodingError(f"the point arrays of {cells.name} must have one length, not {sorted(lengths)}")
        meshes.setdefault(lengths.pop(), _Mesh([], point_arrays)).cell_arrays.append(cells)
    return meshes


def _read_vertex_ids(cells: StoredArray, rows: Sequence[Rows], point_count: int) -> np.ndarray:
    """Return the sorted, distinct point ids in `rows` of `cells`. Negative ids are padding, and are omitted."""
    ids = np.unique(np.asarray(cells.read_rows(rows)))
    if ids.dtype.kind not in "iu" or (len(ids) and ids[-1] >= point_count):
        raise DecodingError(f"{cells.name} must contain integers below its point count, {point_count:,}")
    return ids[ids >= 0].astype(np.int64)


def renumber_cells(cells: Any, point_ids: np.ndarray) -> Any:
    """Return `cells` with each stored point id replaced by its index in the sorted `point_ids`."""
    stored_ids = np.asarray(cells)
    indices = point_ids.searchsorted(stored_ids.astype(np.int64)).astype(stored_ids.dtype)
    np.copyto(indices, stored_ids, where=stored_ids < 0)
    return torch.from_numpy(indices) if isinstance(cells, torch.Tensor) else indices
