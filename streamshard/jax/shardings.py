"""Interprets a tree of shardings: its outputs, and the tiles of each output that a process's devices store."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from streamshard.codecs.extras import import_optional
from streamshard.distributed.ranks import Rank

jax = import_optional("jax", "jax")

OutputPath = tuple[Any, ...]
"""The keys that select an output from a sample: a field or a tuple index, and optionally an array name."""


def flatten_shardings(shardings: Any, path: OutputPath = ()) -> Iterator[tuple[OutputPath, Any]]:
    """Yield the path and the `NamedSharding` of each output."""
    if isinstance(shardings, jax.sharding.NamedSharding) and path:
        yield path, shardings
    elif isinstance(shardings, (Mapping, tuple, list)):
        children = shardings.items() if isinstance(shardings, Mapping) else enumerate(shardings)
        for key, child in children:
            yield from flatten_shardings(child, (*path, key))
    else:
        raise TypeError(f"shardings must be a dict or tuple with a NamedSharding for each output, not {shardings!r}.")


def unflatten_outputs(shardings: Any, arrays: Iterator[Any]) -> Any:
    """Return a tree with the structure of `shardings`, whose leaves are taken from `arrays`."""
    if isinstance(shardings, Mapping):
        return {key: unflatten_outputs(child, arrays) for key, child in shardings.items()}
    if isinstance(shardings, (tuple, list)):
        return tuple(unflatten_outputs(child, arrays) for child in shardings)
    return next(arrays)


def compute_tiles(sharding: Any) -> tuple[tuple[int, ...], dict[int, list[set[int]]]]:
    """Return the tile count of each axis, and for each process index its tile indices on each axis."""
    tile_counts = tuple(_count_tiles(sharding.mesh, entry) for entry in sharding.spec) or (1,)
    tiles_by_process: dict[int, list[set[int]]] = {}
    for device, slices in sharding.devices_indices_map(tile_counts).items():
        process_tiles = tiles_by_process.setdefault(device.process_index, [set() for _ in tile_counts])
        for axis_tiles, axis_slice in zip(process_tiles, slices):
            axis_tiles.add(axis_slice.start or 0)
    return tile_counts, tiles_by_process


def _count_tiles(mesh: Any, spec_entry: str | tuple[str, ...] | None) -> int:
    if spec_entry is None:
        return 1
    mesh_axes = spec_entry if isinstance(spec_entry, tuple) else (spec_entry,)
    return math.prod(mesh.shape[name] for name in mesh_axes)


def partition_batch(sharding: Any, batch_size: int) -> tuple[tuple[int, ...], Rank]:
    """Return this process's rows of a batch, and its data-parallel rank. Processes with the same rows share a rank."""
    (tile_count, *_), tiles_by_process = compute_tiles(sharding)
    if batch_size < 1 or batch_size % tile_count:
        raise ValueError(f"batch_size={batch_size} does not divide among the {tile_count} tiles of {sharding.spec}.")
    tiles_by_rank = sorted({tuple(sorted(tiles[0])) for tiles in tiles_by_process.values()})
    rank_count = len(tiles_by_rank)
    is_even = all(len(tiles) * rank_count == tile_count for tiles in tiles_by_rank)
    if jax.process_index() not in tiles_by_process or not is_even:
        raise ValueError(f"Under {sharding.spec}, the mesh must give every process an equal share of the batch.")
    local_tiles, tile_size = tuple(sorted(tiles_by_process[jax.process_index()][0])), batch_size // tile_count
    rows = tuple(row for tile in local_tiles for row in range(tile * tile_size, (tile + 1) * tile_size))
    return rows, Rank(tiles_by_rank.index(local_tiles), rank_count, None)
