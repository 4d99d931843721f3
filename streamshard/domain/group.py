"""The coordinates of a process in its domain group, and the rows that they select."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.distributed.ranks import Rank, get_global_rank, get_mesh_rank

MeshDims = str | int | Sequence[str | int]
"""One or several dimensions of a `DeviceMesh`, by name or by index."""


@dataclass(frozen=True)
class GroupCoordinates:
    shape: tuple[int, ...]
    """The size of the group along each domain dimension."""
    indices: tuple[int, ...]
    """The index of this process along each domain dimension."""
    data_rank: Rank | None
    """The group's data-parallel rank, or None if the mesh does not contain all processes."""

    @property
    def group_size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        """The rank within the group."""
        return int(np.ravel_multi_index(self.indices, self.shape))

    def compute_local_rows(self, shape: Sequence[int], axes: Sequence[int | None]) -> list[range]:
        """Return this rank's rows on each axis of an array of `shape` that is split on `axes`.

        As in DTensor, n rows are split into k chunks of ceil(n / k) rows, so the last chunks may be short or empty.
        """
        rows = [range(length) for length in shape]
        for axis, chunk_count, chunk_index in zip(axes, self.shape, self.indices):
            if axis is not None:
                chunk_size = -(-len(rows[axis]) // chunk_count)
                rows[axis] = rows[axis][chunk_index * chunk_size : (chunk_index + 1) * chunk_size]
        return rows


def compute_coordinates(global_rank: Rank, rank: int | None, shape: tuple[int, ...] | None) -> GroupCoordinates:
    """Return this process's coordinates when consecutive global ranks form groups of `shape`.

    `rank` overrides the rank within the group, so that a single process can read any rank's part.
    """
    process_count = global_rank.world_size
    shape = shape or (process_count,)
    group_size = math.prod(shape)
    if process_count % group_size and (process_count > 1 or rank is None):
        raise ValueError(
            f"{process_count} processes cannot form domain groups of {group_size}. Start a multiple of {group_size} "
            "processes, or pass rank= to read one rank's part in a single process."
        )
    if rank is None:
        rank = global_rank.rank % group_size
    indices = tuple(map(int, np.unravel_index(rank, shape)))
    data_rank = Rank(global_rank.rank // group_size, max(process_count // group_size, 1), rank)
    return GroupCoordinates(shape, indices, data_rank)


def compute_mesh_coordinates(mesh: Any, dim: MeshDims | None) -> tuple[GroupCoordinates, Any]:
    """Return this process's coordinates along the dimensions `dim` of `mesh`, and the submesh of those dimensions."""
    dim_names = tuple(mesh.mesh_dim_names or ())
    dim_indices = _resolve_dims(dim, dim_names, mesh.ndim)
    data_rank, mesh_indices = get_mesh_rank(mesh, dim_indices), mesh.get_coordinate()
    coordinates = GroupCoordinates(
        shape=tuple(mesh.shape[index] for index in dim_indices),
        indices=tuple(mesh_indices[index] for index in dim_indices),
        data_rank=data_rank if mesh.size() == get_global_rank().world_size else None,
    )
    if len(dim_indices) == mesh.ndim:
        return coordinates, mesh
    return coordinates, mesh[tuple(dim_names[index] for index in dim_indices)]


def _resolve_dims(dim: MeshDims | None, dim_names: tuple[str, ...], dim_count: int) -> tuple[int, ...]:
    """Return the indices of the domain dimensions in a mesh of `dim_count` dimensions."""
    if dim is not None:
        requested = [dim] if isinstance(dim, (str, int)) else list(dim)
    elif dim_count == 1:
        requested = [0]
    elif "domain" in dim_names:
        requested = ["domain"]
    else:
        raise ValueError(f"Pass dim= to select which of the mesh's dimensions {dim_names} split each sample.")
    if not requested or not all(entry in dim_names or entry in range(dim_count) for entry in requested):
        raise ValueError(f"dim={dim!r} is not among the mesh's dimensions {dim_names or tuple(range(dim_count))}.")
    indices = tuple(dim_names.index(entry) if isinstance(entry, str) else entry for entry in requested)
    if list(indices) != sorted(set(indices)):
        raise ValueError(f"dim={dim!r} must follow the mesh's order. Use placements to choose the axis for each.")
    if len(indices) < dim_count and not dim_names:
        raise ValueError("A mesh with data-parallel dimensions needs mesh_dim_names.")
    return indices
