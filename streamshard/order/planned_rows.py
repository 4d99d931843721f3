"""The packed rows of a whole dataset, planned from its lengths, and their assignment to the ranks of a step."""

import heapq
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from streamshard.order.hashing import generate_integers
from streamshard.order.packing import Packing, Segments
from streamshard.order.partitioning import Layout
from streamshard.order.sample_order import Order
from streamshard.tar.table import compute_bounds, concatenate_ranges

PackPool = Callable[[np.ndarray], tuple[Packing, Segments, int]]

_MIN_WINDOW_SIZE = 4096
"""Concatenation plans this many sequences at once. The rows do not depend on it."""


def _iterate_pools(lengths: np.ndarray, pack_pool: PackPool, pool_tokens: int) -> Iterator[Packing]:
    """Call `pack_pool` as the streaming stage does, on positive `lengths`."""
    bounds, start = compute_bounds(lengths), 0
    remaining = Segments(*np.empty((3, 0), np.int64))
    while start < len(lengths) or len(remaining.indices):
        stop = min(max(int(bounds.searchsorted(bounds[start] + pool_tokens)), start + _MIN_WINDOW_SIZE), len(lengths))
        unread = Segments(np.arange(start, stop), np.zeros(stop - start, np.int64), lengths[start:stop])
        window = Segments(*map(np.append, remaining, unread))
        packing, next_remaining, used_count = pack_pool(window.sizes)
        start += used_count - len(remaining.indices)
        remaining = _resolve_segments(window, next_remaining)
        yield Packing(_resolve_segments(window, packing.segments), packing.bounds)


def _resolve_segments(window: Segments, segments: Segments) -> Segments:
    """Convert segments of the segments in `window` to segments of their sequences."""
    indices, offsets, sizes = segments
    return Segments(window.indices[indices], window.offsets[indices] + offsets, sizes)


class RowPlan:
    """The rows that the sequences of positive `lengths` make in this order.

    Sequences of equal length can replace one another, which gives each epoch other rows without planning again, and
    keeps the number of rows constant.
    """

    def __init__(self, positions: np.ndarray, lengths: np.ndarray, pack_pool: PackPool, pool_tokens: int) -> None:
        pools = list(_iterate_pools(lengths, pack_pool, pool_tokens))
        indices, offsets, sizes = map(np.concatenate, zip(*(pool.segments for pool in pools)))
        bounds = compute_bounds(np.concatenate([np.diff(pool.bounds) for pool in pools]))
        order = np.argsort(lengths, kind="stable")
        self._sorted_positions, self._sorted_lengths = positions[order], lengths[order]
        self._packing = Packing(Segments(np.argsort(order)[indices], offsets, sizes), bounds)
        self.row_count = self._packing.row_count
        self.costs = self._packing.sum_rows(sizes**2)
        """Of attention within each row's segments."""

    def select_rows(self, rows: np.ndarray, seed: int | None) -> tuple[Packing, np.ndarray]:
        """Return these rows, with the sequences' positions as indices, and the length of each segment's sequence.

        A `seed` rotates the sequences of each length by a random offset.
        """
        bounds = self._packing.bounds
        counts = bounds[rows + 1] - bounds[rows]
        indices, offsets, sizes = self._packing.segments.select(concatenate_ranges(bounds[rows], counts))
        lengths = self._sorted_lengths[indices]
        if seed is not None:
            firsts, ends = (self._sorted_lengths.searchsorted(lengths, side) for side in ("left", "right"))
            indices = firsts + (indices - firsts + generate_integers(seed, lengths, ends - firsts)) % (ends - firsts)
        return Packing(Segments(self._sorted_positions[indices], offsets, sizes), compute_bounds(counts)), lengths


def balance_steps(order: Order, total: int, layout: Layout, costs: np.ndarray) -> Order:
    """Return `order` with the rows of each full step permuted, so that the ranks' summed `costs` are similar.

    Position p of range(total) belongs to rank p mod `rank_count`, and every rank computes the same permutation.
    """
    if layout.rank_count == 1 or layout.batch_size == 1:
        return order
    return partial(_locate_balanced, order, total, layout, costs)


def _locate_balanced(order: Order, total: int, layout: Layout, costs: np.ndarray, positions: np.ndarray) -> np.ndarray:
    step_size = layout.rank_count * layout.batch_size
    steps, slots = np.divmod(positions, step_size)
    rows = np.empty_like(positions)
    for step in np.unique(steps).tolist():
        step_rows = order(np.arange(step * step_size, min((step + 1) * step_size, total)))
        if len(step_rows) == step_size:
            step_rows = step_rows[_assign_slots(costs[step_rows], layout.rank_count)]
        rows[steps == step] = step_rows[slots[steps == step]]
    return rows


def _assign_slots(costs: np.ndarray, rank_count: int) -> list[int]:
    """Return the row of each slot. From the costliest on, each row goes to the least loaded rank with a free slot."""
    order = np.argsort(-costs, kind="stable")
    ranks, rows = [(0, rank) for rank in range(rank_count)], [0] * len(costs)  # The load, and the next slot.
    for row, cost in zip(order.tolist(), costs[order].tolist()):
        load, slot = heapq.heappop(ranks)
        rows[slot] = row
        if slot + rank_count < len(rows):
            heapq.heappush(ranks, (load + cost, slot + rank_count))
    return rows
