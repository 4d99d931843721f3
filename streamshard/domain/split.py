"""`DomainSplit`: the settings of a domain split."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from streamshard.distributed.ranks import Rank, get_global_rank
from streamshard.domain.group import GroupCoordinates, MeshDims, compute_coordinates, compute_mesh_coordinates
from streamshard.domain.layouts import StoredArray
from streamshard.domain.placement import Axes, Placement


@dataclass(frozen=True, eq=False)
class DomainSplit:
    """Makes the ranks of a domain group read the same samples, and each rank only its part of the large arrays.

        domain = DomainSplit(mesh, dim="domain", placements={"volume": 1})
        loader = WebLoader(WebDataset(urls, domain=domain).decode(), batch_size=2)

    A name in the settings is a field or an array in a field, with or without the extension, or a dotted prefix of one.

    Args:
        mesh: A `DeviceMesh` of all processes. With a mesh, `WebLoader` yields DTensors instead of `LocalArray`s.
        dim: The dimension or dimensions of `mesh` that split each sample, by name or index. The other dimensions are
            data-parallel. The default is the mesh's only dimension, or the one named "domain".
        rank: Without a mesh, this process's rank within its group. The default is the global rank modulo the
            group size. It requires `world_size`.
        world_size: Without a mesh, the size of a group, or a tuple of sizes for several domain dimensions. By
            default, all processes form one group.
        auto_shard_size: An array without a placement is split if its first axis has at least this length.
        placements: Maps a name to "shard", "replicate", an axis, or a tuple with an axis or None for each domain
            dimension.
        subsample: The length of a random window of consecutive rows, which is read and split instead of the full
            array and changes in each epoch. An integer applies to all split arrays; a dict maps names to lengths.
        halo: The number of rows of the adjacent parts to read on each side of a part. An integer applies to all
            split arrays; a dict maps names to numbers.
        connectivity: Maps the name of a cell array to the name of its point array, or to a list of such names. A
            window of cells then selects only the points that those cells refer to.

    Attributes:
        group_mesh: The submesh of the domain dimensions, which is the mesh of the DTensors. None without `mesh`.
    """

    mesh: Any = field(default=None, repr=False)
    dim: MeshDims | None = None
    rank: int | None = None
    world_size: int | Sequence[int] | None = None
    auto_shard_size: int = 1024
    placements: Mapping[str, Placement] | None = None
    subsample: int | Mapping[str, int] | None = None
    halo: int | Mapping[str, int] = 0
    _: KW_ONLY
    connectivity: Mapping[str, str | Sequence[str]] | None = None
    group_mesh: Any = field(default=None, init=False, repr=False)
    _coordinates: GroupCoordinates | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        attributes = vars(self)  # The dataclass is frozen.
        if self.mesh is not None:
            if self.rank is not None or self.world_size is not None:
                raise ValueError("Pass either mesh, or rank and world_size, but not both.")
            attributes["_coordinates"], attributes["group_mesh"] = compute_mesh_coordinates(self.mesh, self.dim)
        elif self.dim is not None:
            raise ValueError(f"dim={self.dim!r} names a dimension of a mesh, but mesh is None.")
        elif self.rank is not None and _parse_integer("rank", self.rank, 0) >= math.prod(self._group_shape or (0,)):
            raise ValueError(f"rank={self.rank} requires a world_size above {self.rank}, not {self.world_size}.")
        dim_count = len(self._coordinates.shape if self._coordinates else self._group_shape or (1,))
        _parse_integer("auto_shard_size", self.auto_shard_size, 1)
        attributes["placements"] = {
            name: _parse_placement(name, placement, dim_count) for name, placement in (self.placements or {}).items()
        }
        if self.subsample is not None:
            attributes["subsample"] = _parse_row_counts("subsample", self.subsample, 1)
        attributes["halo"] = _parse_row_counts("halo", self.halo, 0)
        if not all(isinstance(name, str) for name in self.array_names):
            raise ValueError(f"Array names must be strings, but the settings contain {self.array_names}.")

    @property
    def _group_shape(self) -> tuple[int, ...] | None:
        if self.world_size is None:
            return None
        sizes = self.world_size if isinstance(self.world_size, Sequence) else [self.world_size]
        return tuple(_parse_integer("world_size", size, 1) for size in sizes)

    @property
    def point_names_by_cell_name(self) -> dict[str, list[str]]:
        """`connectivity`, with a list for every value."""
        return {
            cell_name: [point_names] if isinstance(point_names, str) else list(point_names)
            for cell_name, point_names in (self.connectivity or {}).items()
        }

    @property
    def array_names(self) -> list[str]:
        """Every name in the settings."""
        connectivity = self.point_names_by_cell_name
        settings = (self.placements, self.subsample, self.halo, connectivity)
        keys = [name for setting in settings if isinstance(setting, Mapping) for name in setting]
        return keys + [name for point_names in connectivity.values() for name in point_names]

    @property
    def fingerprint(self) -> str:
        """The settings that must match for a saved state to load. The group size may differ."""
        subsample = sorted(self.subsample.items()) if isinstance(self.subsample, Mapping) else self.subsample
        return f"domain/{subsample}/{sorted(self.point_names_by_cell_name.items())}"

    @property
    def coordinates(self) -> GroupCoordinates:
        """The coordinates of this process in its group."""
        return self._coordinates or compute_coordinates(get_global_rank(), self.rank, self._group_shape)

    def resolve_coordinates(self) -> DomainSplit:
        """Return a copy whose coordinates are fixed to those of this process, so that workers inherit them."""
        resolved = object.__new__(type(self))
        vars(resolved).update(vars(self), _coordinates=self.coordinates)
        return resolved

    def get_data_rank(self, explicit_rank: Rank | None) -> Rank:
        """Return the data-parallel rank. `explicit_rank` is the one passed to the dataset, and takes precedence."""
        coordinates = self.coordinates
        if explicit_rank is not None:
            if explicit_rank.replica is not None:
                return explicit_rank
            # The step balancer sends batches between equal replicas, which must read the same part.
            return replace(explicit_rank, replica=coordinates.rank)
        if coordinates.data_rank is None:
            raise ValueError(
                "The mesh contains only some of the processes, so it does not determine which samples this group "
                'reads. Pass the full mesh, as in DomainSplit(mesh, dim="domain"), or pass the data-parallel rank and '
                "world_size to the dataset."
            )
        return coordinates.data_rank

    def compute_local_rows(self, array: StoredArray, shape: Sequence[int], axes: Axes) -> list[range]:
        """Return this rank's rows on each axis of `array`, which has `shape` after windowing and is split on `axes`."""
        return self.coordinates.compute_local_rows(shape, axes)

    def can_split(self, array: StoredArray) -> bool:
        """Return whether `array` may be split. The JAX loader overrides this."""
        return True

    def needs_array(self, array: StoredArray) -> bool:
        """Return whether `array`, in a .npz or .safetensors member, is read at all. The JAX loader overrides this."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        # A mesh is unusable in a process that lacks its process group.
        return {**vars(self), "mesh": None, "group_mesh": None}

    def __deepcopy__(self, memo: Any) -> DomainSplit:
        return self


def _parse_integer(parameter: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{parameter} must be an integer of at least {minimum}, not {value!r}.")
    return operator.index(value)


def _parse_row_counts(parameter: str, value: Any, minimum: int) -> int | dict[str, int]:
    if isinstance(value, Mapping):
        return {name: _parse_integer(parameter, row_count, minimum) for name, row_count in value.items()}
    return _parse_integer(parameter, value, minimum)


def _parse_placement(name: str, placement: Any, dim_count: int) -> Placement:
    if placement in ("shard", "replicate") or type(placement) is int:
        return placement
    has_entry_per_dim = isinstance(placement, (tuple, list)) and len(placement) == dim_count
    if has_entry_per_dim and all(axis is None or type(axis) is int for axis in placement):
        return tuple(placement)
    raise ValueError(
        f'The placement of {name!r} must be "shard", "replicate", an axis, or an axis or None for each of the '
        f"{dim_count} domain dimensions, not {placement!r}."
    )
