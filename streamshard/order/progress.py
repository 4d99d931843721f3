"""Which samples of a reader's partitions have been read, in one repetition."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from streamshard.order.ids import NO_IDS, create_ids, get_ordinals, get_partitions

ALL = 1 << 40
"""A count of partitions or ordinals that exceeds any real one."""


@dataclass(frozen=True, eq=False)
class Progress:
    """Partitions are numbered from 0 in each repetition."""

    finished_count: int = 0
    """The partitions before this one have been read to their end."""
    cursors: Mapping[int, int] = field(default_factory=dict)
    """For later partitions, the first ordinal that has not been read."""
    pending_ids: np.ndarray = field(default_factory=lambda: NO_IDS)
    """Sorted, relative ids of samples that must be read although their cursor has passed them."""

    def get_remaining(self, partition: int) -> tuple[np.ndarray, int]:
        """Return the partition's unread ordinals: an array, and then all from a cursor on."""
        cursor = ALL if partition < self.finished_count else self.cursors.get(partition, 0)
        if not len(self.pending_ids):
            return NO_IDS, cursor
        start, stop = self.pending_ids.searchsorted(
            create_ids(0, np.array([partition, partition + 1]), np.zeros(2, int))
        )
        return get_ordinals(self.pending_ids[start:stop]), cursor

    def is_finished(self, partition: int) -> bool:
        pending_ordinals, cursor = self.get_remaining(partition)
        return cursor >= ALL and not len(pending_ordinals)

    def is_read(self, partition: int, ordinals: np.ndarray) -> np.ndarray:
        pending_ordinals, cursor = self.get_remaining(partition)
        is_passed = ordinals < cursor
        return is_passed & ~np.isin(ordinals, pending_ordinals) if len(pending_ordinals) else is_passed

    @property
    def first_unfinished(self) -> int:
        return int(get_partitions(self.pending_ids).min(initial=self.finished_count))

    def has_remaining_from(self, partition: int) -> bool:
        """Return whether `partition` or any later one may have unread samples."""
        return self.finished_count < ALL or partition <= get_partitions(self.pending_ids).max(initial=-1)

    def add_pending(self, ids: np.ndarray) -> Progress:
        return replace(self, pending_ids=np.union1d(self.pending_ids, ids))

    def advance(self, group: range, partition: int, ordinal: int) -> Progress:
        """Return the progress after the sample `ordinal` of `partition`.

        The partitions of `group` are interleaved by ordinal, and all partitions before it have been read.
        """
        finished_count = max(self.finished_count, group.start)
        cursors = {index: cursor for index, cursor in self.cursors.items() if index >= finished_count}
        for index in range(finished_count, group.stop):
            cursors[index] = max(cursors.get(index, 0), ordinal + (index <= partition))
        pending_ids = self.pending_ids
        if len(pending_ids):
            partitions, ordinals = get_partitions(pending_ids), get_ordinals(pending_ids)
            is_later = (partitions >= group.start) & (ordinals >= ordinal + (partitions <= partition))
            pending_ids = pending_ids[is_later | (partitions >= group.stop)]
        return Progress(finished_count, cursors, pending_ids)
