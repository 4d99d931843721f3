"""The fill policy of the shuffle buffer, on numbered slots and without data."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

from streamshard.order.hashing import generate_uniform

_MAX_SHORT_QUEUE = 1 << 15
_PRECOMPUTED_COUNT = 4096


class BufferPolicy:
    """Chooses the items that leave a shuffle buffer.

    Nothing leaves until `initial` items are buffered. Then one leaves at random for each that arrives (for each two,
    until `size` are buffered), and at the end the rest leave in random order.

    The n-th item to leave is chosen by its index in the order of arrival, from `seed` and n alone. So a buffer resumes
    from `emitted_count` and its remaining items, added again in their order of arrival.
    """

    def __init__(self, seed: int, size: int, initial: int | None = None, emitted_count: int = 0) -> None:
        self._seed = seed
        self._size = max(size, 1)
        self._initial = self._size if initial is None else min(max(initial, 1), self._size)
        self.emitted_count = emitted_count
        self._queue = array("H")
        """Slots, the newest first. That order and a narrow type minimize the bytes that a removal moves."""
        self._uniforms = np.empty(0)

    def __len__(self) -> int:
        return len(self._queue)

    def get_slots(self) -> np.ndarray:
        """Return the occupied slots in their order of arrival."""
        return np.array(self._queue, np.int64)[::-1]

    def add_slots(self, slots: np.ndarray) -> None:
        if self._queue.typecode == "H" and slots.max(initial=0) > 0xFFFF:
            self._queue = array("q", self._queue)
        self._queue[:0] = array(self._queue.typecode, slots[::-1].astype(self._queue.typecode).tobytes())

    def count_missing(self, count: int) -> int:
        """Return how many more items must arrive before `count` items may leave."""
        last = self.emitted_count + count - 1
        return min(last + self._size, 2 * last + self._initial) - self.emitted_count - len(self._queue)

    def count_ready(self) -> int:
        """Return how many items may leave now."""
        arrived_count = self.emitted_count + len(self._queue)
        return max(max(arrived_count - self._size, (arrived_count - self._initial) // 2) + 1 - self.emitted_count, 0)

    def pop_slots(self, count: int) -> np.ndarray:
        """Remove and return the slots of the next items to leave: at most `count_ready()` until the input ends."""
        candidate_counts: np.ndarray | int = self._size
        if self.emitted_count + self._initial < self._size or len(self._queue) - count < self._size - 1:
            ordinals = np.arange(self.emitted_count, self.emitted_count + count)
            remaining_counts = len(self._queue) + self.emitted_count - ordinals
            candidate_counts = np.minimum(np.minimum(ordinals + self._initial, self._size), remaining_counts)
        indices = (self._pop_uniforms(count) * candidate_counts).astype(np.int64)
        self.emitted_count += count
        if len(self._queue) <= _MAX_SHORT_QUEUE or count < 64:
            return np.fromiter(map(self._queue.pop, (~indices).tolist()), np.int64, count)
        queue = np.frombuffer(self._queue, self._queue.typecode)
        chosen = ~np.array(_compute_original_indices(indices.tolist()))
        self._queue = array(self._queue.typecode, np.delete(queue, chosen).tobytes())
        return queue[chosen].astype(np.int64)

    def pop_any_slot(self) -> int:
        """Remove and return one slot, chosen among all. For a buffer that is full by its size in bytes."""
        index = int(self._pop_uniforms(1)[0] * len(self._queue))
        self.emitted_count += 1
        return self._queue.pop(~index)

    def _pop_uniforms(self, count: int) -> np.ndarray:
        if len(self._uniforms) < count:
            stop = self.emitted_count + max(count, _PRECOMPUTED_COUNT)
            self._uniforms = generate_uniform(self._seed, np.arange(self.emitted_count, stop))
        uniforms, self._uniforms = self._uniforms[:count], self._uniforms[count:]
        return uniforms


def _compute_original_indices(indices: Iterable[int]) -> list[int]:
    """Return the initial index of each item that is removed, one after the other, from these indices of a list."""
    removed: list[int] = []
    original_indices = []
    for index in indices:
        shift = 0
        while (removed_before := bisect_right(removed, index + shift)) != shift:
            shift = removed_before
        removed.insert(shift, index + shift)
        original_indices.append(index + shift)
    return original_indices


class SlotAllocator:
    """Allocates numbered slots, and reuses released ones first."""

    def __init__(self) -> None:
        self.slot_count = 0
        """How many slots the storage needs."""
        self._free = np.empty(0, np.int64)

    def allocate(self, count: int) -> np.ndarray:
        reused, self._free = self._free[:count], self._free[count:]
        if len(reused) == count:
            return reused
        first, self.slot_count = self.slot_count, self.slot_count + count - len(reused)
        return np.concatenate((reused, np.arange(first, self.slot_count)))

    def release(self, slots: np.ndarray) -> None:
        self._free = np.concatenate((self._free, slots))
