"""What earlier layouts have read of an epoch, and the numbering of what they left."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from streamshard.errors import StateError
from streamshard.order.partitioning import INFINITE, Blocks, Layout, Partitioning, Reader
from streamshard.order.progress import Progress


@dataclass(frozen=True)
class SourceSegment:
    """The part of one source's repetition that was read on one layout."""

    layout: Layout
    blocks: Blocks | None
    progress: tuple[Progress, ...] = ()
    """Of each reader, by its index. Empty where `consumed_counts` determines it."""
    consumed_counts: tuple[int, int] = (0, 0)
    """The samples consumed by each rank with the larger share, and by each rank with the smaller share."""

    def get_progress(self, reader: Reader, total: int = 0) -> Progress:
        if self.progress:
            return self.progress[self.layout.get_reader_index(reader)]
        consumed_count = self.consumed_counts[reader.rank >= total % self.layout.rank_count]
        return Progress(cursors={0: self.layout.count_worker_share(consumed_count, reader.worker)})


def check_ordinals(ordinals: np.ndarray, count: int) -> None:
    """Raise StateError unless a reader of `count` samples has all these `ordinals`, which come from a state."""
    if len(ordinals) and ordinals.max() >= count:
        raise StateError(
            f"The state is damaged: it refers to sample {ordinals.max():,} of a reader that has {count:,} samples. "
            "Load an earlier state."
        )


class Remainder:
    """Numbers the positions that a segment left unread from 0, keeping neighbours together."""

    def __init__(self, total: int, segment: SourceSegment) -> None:
        self._partitioning = Partitioning(total, segment.layout, segment.blocks)
        self._segment = segment
        self._get_unread_slots = lru_cache(64)(self._compute_unread_slots)
        # Ranks that consumed equally many strided positions consumed the first ones. Global batches then stay the same.
        larger, smaller = segment.consumed_counts
        is_prefix = not segment.progress and segment.blocks is None and larger == smaller
        self._prefix_length = larger * segment.layout.rank_count if is_prefix else None
        self.total = int(self._ends[-1]) if self._prefix_length is None else max(total - self._prefix_length, 0)

    def _get_remaining(self, reader: Reader) -> tuple[np.ndarray, int, int]:
        """Return the reader's pending ordinals, its cursor and its sample count."""
        count = self._partitioning.count_samples(reader)
        pending_ordinals, cursor = self._segment.get_progress(reader, self._partitioning.total).get_remaining(0)
        check_ordinals(pending_ordinals, count)
        return pending_ordinals, min(cursor, count), count

    @cached_property
    def _ends(self) -> np.ndarray:
        remaining = map(self._get_remaining, self._segment.layout.iterate_readers())
        return np.cumsum([len(pending_ordinals) + count - cursor for pending_ordinals, cursor, count in remaining])

    def _compute_unread_slots(self, reader: Reader) -> tuple[np.ndarray, int]:
        """Return the reader's unread slots: an array, and then all from a window boundary on."""
        pending_ordinals, cursor, count = self._get_remaining(reader)
        window_size = self._partitioning.compute_window_size(reader)
        boundary = min(-(-cursor // window_size) * window_size, count)
        ordinals = np.concatenate((pending_ordinals, np.arange(cursor, boundary)))
        return np.sort(self._partitioning.compute_slots(reader, ordinals)), boundary

    def compute_positions(self, indices: np.ndarray) -> np.ndarray:
        if self._prefix_length is not None:
            return indices + self._prefix_length
        reader_indices = self._ends.searchsorted(indices, "right")
        positions = np.empty_like(indices)
        for reader_index in np.unique(reader_indices).tolist():
            reader = Reader(*divmod(reader_index, self._segment.layout.worker_count))
            listed_slots, boundary = self._get_unread_slots(reader)
            is_selected = reader_indices == reader_index
            offsets = indices[is_selected] - (self._ends[reader_index - 1] if reader_index else 0)
            slots = offsets + (boundary - len(listed_slots))
            is_listed = offsets < len(listed_slots)
            slots[is_listed] = listed_slots[offsets[is_listed]]
            positions[is_selected] = self._partitioning.compute_positions(reader, slots)
        return positions


class RemainderPartitioning:
    """Partitions, on one layout, the positions in range(total) that the segments of `history` have not read."""

    def __init__(self, total: int, layout: Layout, blocks: Blocks | None, history: Sequence[SourceSegment]) -> None:
        self._remainders: list[Remainder] = []
        for segment in history if total != INFINITE else ():
            self._remainders.append(Remainder(total, segment))
            total = self._remainders[-1].total
        self.partitioning = Partitioning(total, layout, blocks)

    def compute_positions(self, reader: Reader, ordinals: np.ndarray) -> np.ndarray:
        """Return the positions in the whole repetition of these `ordinals` of `reader`."""
        positions = self.partitioning.compute_positions(reader, self.partitioning.compute_slots(reader, ordinals))
        for remainder in reversed(self._remainders):
            positions = remainder.compute_positions(positions)
        return positions
