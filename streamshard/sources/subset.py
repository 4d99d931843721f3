"""From the keys or positions of a subset to sorted positions in the catalog."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from streamshard.errors import ShardError
from streamshard.storage.store import Storage
from streamshard.tar.catalog import Catalog
from streamshard.tar.indexed import IndexedShards


def check_indices(indices: np.ndarray, dataset_size: int, subject: str) -> np.ndarray:
    out_of_range = indices[(indices < 0) | (indices >= dataset_size)]
    if len(out_of_range):
        raise IndexError(f"{subject} has the index {out_of_range[0]}, and there are {dataset_size:,} samples.")
    return indices


def iterate_shard_keys(catalog: Catalog, storage: Storage) -> Iterator[tuple[int, list[str]]]:
    """Yield for each shard the position of its first sample, and its keys."""
    assert catalog.counts is not None
    for shard in np.flatnonzero(catalog.counts).tolist():
        with closing(IndexedShards(catalog, storage)) as shards:
            yield int(catalog.firsts[shard]), shards.read_shard_table(shard).get_keys()


def resolve_subset(subset: Any, catalog: Catalog, storage: Storage) -> np.ndarray:
    """Return the sorted positions of the keys, positions or booleans in `subset`. Only indexes are read."""
    if len(subset) == 0 or not isinstance(subset[0], str):
        indices = np.asarray(subset)
        if indices.dtype == bool and len(indices) == catalog.total:
            return np.flatnonzero(indices)
        if len(indices) and indices.dtype.kind not in "iu":
            raise ValueError("A subset is a list of keys, a list of positions, or one boolean for each sample.")
        return np.unique(check_indices(indices.astype(np.int64), catalog.total, "The subset"))
    requested_keys, found_keys, positions = set(subset), set(), []
    for first_position, keys in iterate_shard_keys(catalog, storage):
        positions += [position for position, key in enumerate(keys, first_position) if key in requested_keys]
        found_keys |= requested_keys.intersection(keys)
    if missing := sorted(requested_keys - found_keys):
        raise ShardError(f"{len(missing):,} keys of the subset are in no shard, such as {missing[:3]}. Check the list.")
    return np.array(positions, np.int64)
