"""A cache of the small members that a scan has read, so that the shard is read only once."""

import numpy as np

from streamshard.tar.headers import MemberHeaders
from streamshard.tar.slicing import copy_slices
from streamshard.tar.table import Table
from streamshard.tar.walk import BLOCK_SIZE, HeaderChain

_VALUE_OVERHEAD = 48


class MemberCache:
    """Caches the data of a shard's first small members, in about `budget` bytes."""

    def __init__(self, budget: int) -> None:
        self._remaining_bytes = budget
        self._offsets = np.empty(0, np.int64)
        self._values: list[bytes] = []

    def add(self, members: MemberHeaders, window: memoryview, base: int) -> int:
        """Cache the `members` that lie entirely in `window`, which starts at offset `base`. Return their number."""
        count = int((members.offsets + members.sizes).searchsorted(base + len(window), "right"))
        offsets = members.offsets[:count]
        is_stored = self._store(offsets, window, offsets - base, members.sizes[:count])
        return count if is_stored else 0

    def add_small_members(self, members: MemberHeaders, chain: HeaderChain, max_size: int) -> None:
        """Cache the `members` of up to `max_size` bytes whose data was read with the headers in `chain`."""
        indices = chain.offsets.searchsorted(members.offsets - BLOCK_SIZE)
        starts = (chain.rows[indices] + 1) * BLOCK_SIZE
        ends = np.append(chain.rows[1:], len(chain.blocks))[indices] * BLOCK_SIZE
        is_complete = members.sizes <= np.minimum(ends - starts, max_size)
        self._store(
            members.offsets[is_complete], chain.blocks.reshape(-1).data, starts[is_complete], members.sizes[is_complete]
        )

    def _store(self, offsets: np.ndarray, data: memoryview, starts: np.ndarray, sizes: np.ndarray) -> bool:
        self._remaining_bytes -= int(sizes.sum()) + _VALUE_OVERHEAD * len(sizes)
        if self._remaining_bytes >= 0:
            self._offsets = np.concatenate((self._offsets, offsets))
            self._values += copy_slices(data, starts, sizes)
        return self._remaining_bytes >= 0

    def get_values_except(self, table: Table, later: np.ndarray) -> np.ndarray | None:
        """Return the data of each member of `table`, with None at the indices `later`. None on a cache miss."""
        eager_members = np.delete(np.arange(len(table.offsets)), later)
        if (cached_values := self.values(table.offsets[eager_members])) is None:
            return None
        values = np.empty(len(table.offsets), object)
        values[eager_members] = np.fromiter(cached_values, object, len(cached_values))
        return values

    def values(self, member_offsets: np.ndarray) -> list[bytes] | None:
        """Return the data of the members at `member_offsets`, or None unless all of them are cached."""
        offsets = self._offsets
        first = int(offsets.searchsorted(member_offsets[0])) if len(member_offsets) else 0
        if offsets[first : first + len(member_offsets)].tobytes() == member_offsets.tobytes():
            return self._values[first : first + len(member_offsets)]
        indices = offsets.searchsorted(member_offsets)
        if indices.max() == len(offsets) or np.count_nonzero(offsets[indices] - member_offsets):
            return None
        return list(map(self._values.__getitem__, indices.tolist()))
