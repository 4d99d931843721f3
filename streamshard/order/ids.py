"""A sample's id: its worker, its partition and its ordinal there, in one integer.

A partition is what a reader reads from start to end: its share of indexed shards, or its slice of one unindexed shard.
"""

import numpy as np

from streamshard.order.hashing import generate_bits
from streamshard.tar.table import concatenate_ranges

MAX_WORKERS = 1 << 8
PARTITION_MODULUS = 1 << 22
_ORDINAL_BITS = 33
NO_IDS = np.empty(0, np.int64)


def create_ids(worker: int, partitions: np.ndarray | int, ordinals: np.ndarray) -> np.ndarray:
    return ordinals + ((worker * PARTITION_MODULUS + partitions % PARTITION_MODULUS) << _ORDINAL_BITS)


def get_workers(ids: np.ndarray) -> np.ndarray:
    return (ids >> _ORDINAL_BITS) // PARTITION_MODULUS


def get_partitions(ids: np.ndarray) -> np.ndarray:
    return (ids >> _ORDINAL_BITS) % PARTITION_MODULUS


def get_ordinals(ids: np.ndarray) -> np.ndarray:
    return ids & ((1 << _ORDINAL_BITS) - 1)


def make_relative(ids: np.ndarray, first_partition: int) -> np.ndarray:
    """Return the ids without their worker, and with partitions numbered from `first_partition`."""
    return create_ids(0, get_partitions(ids) - first_partition, get_ordinals(ids))


def create_child_ids(parent_ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return distinct, repeatable ids for the `counts[i]` items that are made from each `parent_ids[i]`."""
    positions = concatenate_ranges((generate_bits(0, parent_ids) >> np.uint64(2)).view(np.int64), counts)
    return (generate_bits(1, positions) >> np.uint64(1)).view(np.int64)
