"""The order of the samples of indexed shards: from a position in the epoch to a sample of the dataset."""

from collections.abc import Callable

import numpy as np

from streamshard.order import purposes
from streamshard.order.hashing import choose_weighted, derive_seed, generate_integers, permute
from streamshard.order.partitioning import Blocks, Layout, Partitioning, Reader
from streamshard.tar.catalog import Catalog

Order = Callable[[np.ndarray], np.ndarray]

_MIN_SAMPLES_FOR_BLOCKS = 1 << 16
"""Below this count, reading local samples one by one costs too little to give up any mixing."""
_LOCAL_BLOCK_BYTES = 32 << 10
_MAX_LOCAL_BLOCK_LENGTH = 8
_LOCAL_INTERLEAVE_COUNT = 512
_REMOTE_BLOCK_BYTES = 2 << 20
_REMOTE_INTERLEAVE_COUNT = 32
_REMOTE_WINDOW_BYTES = 96 << 20
"""Half of the default read-ahead: one window is in use while the next is downloaded."""


def choose_blocks(
    catalog: Catalog, total: int, layout: Layout, *, is_shuffled: bool, has_buffer: bool
) -> Blocks | None:
    """Choose how many neighbours a reader fetches at once. A batch has at most one sample of each block."""
    if catalog.remote:
        interleave_count = max(_REMOTE_INTERLEAVE_COUNT, layout.batch_size)
        length = _choose_remote_block_length(total, catalog, layout, interleave_count) if is_shuffled else 1
        return Blocks(length, interleave_count)
    length = min(_LOCAL_BLOCK_BYTES // catalog.sample_size, _MAX_LOCAL_BLOCK_LENGTH)
    interleave_count = max(_LOCAL_INTERLEAVE_COUNT, 2 * layout.batch_size)
    is_large = total >= max(_MIN_SAMPLES_FOR_BLOCKS, layout.reader_count * interleave_count * length)
    return Blocks(length, interleave_count) if is_shuffled and has_buffer and is_large and length > 1 else None


def _choose_remote_block_length(total: int, catalog: Catalog, layout: Layout, interleave_count: int) -> int:
    """Return the largest length whose equalized windows still have `interleave_count` blocks and fit in memory.

    Each block is a request, and an object store processes about a megabyte for a request of any smaller size.
    """
    max_window_size = _REMOTE_WINDOW_BYTES // catalog.sample_memory_size
    for length in range(min(_REMOTE_BLOCK_BYTES // catalog.sample_size, max_window_size // interleave_count), 1, -1):
        partitioning = Partitioning(total, layout, Blocks(length, interleave_count))
        window_sizes = map(partitioning.compute_window_size, (Reader(0, 0), layout.last_reader))
        if all(0.98 * interleave_count * length <= size <= max_window_size for size in window_sizes):
            return length
    return 1


def shuffle_blocks(seed: int, total: int, length: int) -> Order:
    """Permute blocks of `length` neighbours. Their boundaries depend on `seed`, and a short block comes last."""
    block_count = total // length
    rotation = seed % total if length > 1 and total else 0

    def order(positions: np.ndarray) -> np.ndarray:
        if length == 1:
            return permute(seed, total, positions)
        blocks, offsets = np.divmod(positions, length)
        distinct, inverse = np.unique(blocks, return_inverse=True)
        distinct[distinct < block_count] = permute(seed, block_count, distinct[distinct < block_count])
        return (distinct[inverse] * length + offsets + rotation) % total

    return order


def shuffle_shards(seed: int, catalog: Catalog) -> Order:
    """Permute the shards, and keep the order within each."""
    assert catalog.counts is not None
    shards = permute(seed, len(catalog.urls), np.arange(len(catalog.urls)))
    ends = np.cumsum(catalog.counts[shards])

    def order(positions: np.ndarray) -> np.ndarray:
        indices = ends.searchsorted(positions, "right")
        return catalog.firsts[shards[indices] + 1] + (positions - ends[indices])

    return order


def resample_blocks(seed: int, catalog: Catalog, weights: np.ndarray, length: int) -> Order:
    """Sample blocks with replacement. The probability of a sample is proportional to its shard's weight."""
    counts = catalog.counts
    assert counts is not None
    cumulative_weights = np.cumsum(weights * counts)
    if not cumulative_weights[-1]:
        raise ValueError("There is nothing to resample: every shard is empty or has the weight 0.")

    def order(positions: np.ndarray) -> np.ndarray:
        blocks, offsets = np.divmod(positions, length)
        shards = choose_weighted(seed, blocks, cumulative_weights)
        starts = generate_integers(derive_seed(seed, purposes.BLOCK_START), blocks, counts[shards])
        return catalog.firsts[shards] + (starts + offsets) % counts[shards]

    return order


def shuffle_within_nodes(
    seed: int, fixed_order: Order, partitioning: Partitioning, ranks_per_node: int, length: int
) -> Order:
    """Shuffle each node's range of positions separately, and then apply `fixed_order`, the same in every epoch."""
    rank_count = partitioning.layout.rank_count
    first_ranks = [*range(0, rank_count, ranks_per_node), rank_count]
    boundaries = np.array([partitioning.compute_rank_start(rank) for rank in first_ranks])

    def order(positions: np.ndarray) -> np.ndarray:
        nodes = boundaries.searchsorted(positions, "right") - 1
        result = np.empty_like(positions)
        for node in np.unique(nodes).tolist():
            start, stop = boundaries[node : node + 2].tolist()
            node_order = shuffle_blocks(derive_seed(seed, node), stop - start, length)
            result[nodes == node] = start + node_order(positions[nodes == node] - start)
        return fixed_order(result)

    return order
