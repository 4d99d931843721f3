"""Reading many members at once, in shard order, with adjacent members merged into one range."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from streamshard.storage.blob import Blob
from streamshard.storage.local import LocalBlob
from streamshard.storage.process import map_concurrently
from streamshard.tar.frames import FRAME_INTERVAL, FramedBlob
from streamshard.tar.slicing import copy_slices
from streamshard.tar.table import Table, compute_bounds, find_run_boundaries, get_sort_order
from streamshard.tar.walk import round_up_to_block

_SEPARATE_READ_SIZE = 32 << 10
"""A local member of this size or more is read separately, which avoids a copy out of a larger read."""
_LOCAL_GAP = 4 << 10
_REMOTE_GAP = 2 << 10
_LOCAL_GROUP_SIZE = 2 << 20
"""This many local bytes are sliced and hashed together, while they are in the CPU cache."""
_MIN_UNJOINED_SIZE = 256 << 10
_MAX_REMOTE_READ_SIZE = 4 << 20
_MAX_BYTES_IN_FLIGHT = 32 << 20
_MAX_ADVISED_SIZE = 1 << 20
"""The kernel reads ahead within longer ranges without advice, and in larger pages."""
_EMPTY_HASH = np.uint64(xxh3_64_intdigest(b""))

RangeRequest = tuple[Blob, list[int], list[int]]
"""A blob, and the offsets and sizes to read from it."""
Values = list[Any] | np.ndarray
"""One value for each member. An object array is faster than a list to fill out of order."""


class ReadResult(NamedTuple):
    """The result of `read_members`."""

    values: Values
    """Each member's data."""
    checks: np.ndarray
    """Each member's checksum, if `check` was true."""
    missing: list[int]
    """The indices of the members that extend past the end of their shard."""


def compute_checksums(values: Iterable[bytes], sums: np.ndarray) -> np.ndarray:
    """Return each member's checksum: the XXH3 hash of its data in `values` plus its header sum in `sums`."""
    return np.frombuffer(b"".join(map(xxh3_64_digest, values)), ">u8") + sums


def get_header_sums(checks: np.ndarray) -> np.ndarray:
    """Return the header sums from `checks`, the checksums of members that were read with size 0."""
    return checks - _EMPTY_HASH


def sum_headers(data: bytes, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the sum of the 64-bit words of `data` in each range from `starts` to `stops`."""
    blocks = np.frombuffer(data, "<u8").reshape(-1, 64)
    if not np.count_nonzero(stops - starts - 512):
        is_dense = 3 * len(starts) > len(blocks)  # Summing a block is faster than copying it.
        return np.einsum("ij->i", blocks)[starts >> 9] if is_dense else np.einsum("ij->i", blocks[starts >> 9])
    cumulative_sums = compute_bounds(np.einsum("ij->i", blocks).view(np.int64))
    return (cumulative_sums[stops >> 9] - cumulative_sums[starts >> 9]).view(np.uint64)


def read_ranges(requests: Iterable[RangeRequest]) -> list[bytes]:
    """Return the data of every range in `requests`. Remote ranges are read concurrently."""
    parts: list[Any] = []
    futures: dict[int, Future[bytes]] = {}
    try:
        for blob, offsets, sizes in requests:
            if isinstance(blob, LocalBlob):
                parts += blob.read_ranges(offsets, sizes)
            else:
                futures.update(enumerate(map(blob.submit_read, offsets, sizes), len(parts)))
                parts += [None] * len(sizes)
        for index, future in futures.items():
            parts[index] = future.result()
    finally:
        for future in futures.values():
            future.cancel()
    return parts


def read_members(
    table: Table, shards: np.ndarray, get_blob: Callable[[int], Blob], *, remote: bool, check: bool
) -> ReadResult:
    """Read the members of `table`, and compute their checksums if `check` is true.

    `shards` has each sample's shard number, `get_blob` opens a shard by number, and `remote` says whether shards are
    remote.
    """
    if len(table.sizes) == 0:
        return ReadResult([], np.empty(0, np.uint64), [])
    member_shards = shards.repeat(table.counts)
    # Separate reads of neighbouring bytes would fetch and decompress a frame twice.
    is_compressed = isinstance(get_blob(int(shards[0])), FramedBlob)
    gap = FRAME_INTERVAL if is_compressed else _REMOTE_GAP if remote else _LOCAL_GAP
    is_large = table.sizes >= (_MAX_REMOTE_READ_SIZE if remote or is_compressed else _SEPARATE_READ_SIZE)
    large_members = is_large.nonzero()[0]
    sizes = table.sizes * ~is_large if len(large_members) else table.sizes
    starts = table.starts if check else table.offsets
    result = _MergedRanges(member_shards, starts, table.offsets, sizes, gap, remote).read(get_blob, check)
    if len(large_members):
        large_members = large_members[get_sort_order(member_shards[large_members], table.offsets[large_members] >> 9)]
        parts = read_ranges(
            _group_by_shard(
                member_shards[large_members], table.offsets[large_members], table.sizes[large_members], get_blob
            )
        )
        if check:
            result.checks[large_members] = compute_checksums(parts, get_header_sums(result.checks[large_members]))
        for member, part, size in zip(large_members.tolist(), parts, table.sizes[large_members].tolist()):
            result.values[member] = part
            if len(part) < size:
                result.missing.append(member)
    return result


def advise_reads(table: Table, shards: np.ndarray, get_blob: Callable[[int], Blob]) -> None:
    """Ask the kernel to prefetch the members of `table`. `shards` and `get_blob` are as in `read_members`."""
    ranges = _MergedRanges(
        shards.repeat(table.counts), table.starts, table.offsets, table.sizes, _LOCAL_GAP, remote=False
    )
    for blob, offsets, sizes in ranges.create_requests(ranges.lengths <= _MAX_ADVISED_SIZE, get_blob):
        blob.advise_ranges(offsets, sizes)


def _group_by_shard(
    member_shards: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, get_blob: Callable[[int], Blob]
) -> Iterator[RangeRequest]:
    """Yield one request for each run of ranges in the same shard."""
    edges = find_run_boundaries(member_shards)
    offset_list, size_list, edge_list = offsets.tolist(), sizes.tolist(), edges.tolist()
    for shard, first, last in zip(member_shards[edges[:-1]].tolist(), edge_list, edge_list[1:]):
        yield get_blob(shard), offset_list[first:last], size_list[first:last]


class _MergedRanges:
    """The merged ranges that cover some members, each from its offset in `starts` to the end of its data."""

    def __init__(
        self,
        member_shards: np.ndarray,
        starts: np.ndarray,
        offsets: np.ndarray,
        sizes: np.ndarray,
        gap: int,
        remote: bool,
    ) -> None:
        self._order, self._remote = get_sort_order(member_shards, starts >> 9), remote
        member_shards, starts, offsets, self._sizes = (
            values[self._order] for values in (member_shards, starts, offsets, sizes)
        )
        stops = offsets + round_up_to_block(self._sizes)
        max_size = _MAX_REMOTE_READ_SIZE if remote else _LOCAL_GROUP_SIZE
        gaps, window_numbers = starts[1:] - stops[:-1], starts // max_size
        breaks = np.ones(len(starts) + 1, bool)
        breaks[1:-1] = (
            (member_shards[1:] != member_shards[:-1])
            | (gaps < 0)
            | (gaps > gap)
            | (window_numbers[1:] != window_numbers[:-1])
        )
        self._edges = edges = breaks.nonzero()[0]
        """The index of each range's first member, followed by the number of members."""
        self._range_shards, self._range_offsets = member_shards[edges[:-1]], starts[edges[:-1]]
        self.lengths = stops[edges[1:] - 1] - self._range_offsets
        self._ends = compute_bounds(self.lengths)
        shifts = (self._ends[:-1] - self._range_offsets).repeat(edges[1:] - edges[:-1])
        self._header_offsets, self._data_offsets = starts + shifts, offsets + shifts
        """Each member's offsets in the concatenation of the ranges."""

    def create_requests(self, selection: np.ndarray | slice, get_blob: Callable[[int], Blob]) -> Iterator[RangeRequest]:
        return _group_by_shard(
            self._range_shards[selection], self._range_offsets[selection], self.lengths[selection], get_blob
        )

    def read(self, get_blob: Callable[[int], Blob], check: bool) -> ReadResult:
        order, count = self._order, len(self._sizes)
        values: Any = [None] * count if isinstance(order, slice) else np.empty(count, object)
        checks, missing, lock = np.empty(count, np.uint64), [], Lock()

        def read_group(group: slice) -> None:
            data, filled_ends = self._read_group_ranges(group, get_blob)
            with lock:  # Each NumPy call releases the GIL, which would cause contention between threads.
                member_slice, base = slice(self._edges[group.start], self._edges[group.stop]), self._ends[group.start]
                indices = member_slice if isinstance(order, slice) else order[member_slice]
                data_offsets, sizes = self._data_offsets[member_slice] - base, self._sizes[member_slice]
                if filled_ends is not None:
                    missing.extend(
                        np.arange(count)[indices][data_offsets + round_up_to_block(sizes) > filled_ends].tolist()
                    )
                members = copy_slices(data, data_offsets, sizes)
                if check:
                    checks[indices] = compute_checksums(
                        members, sum_headers(data, self._header_offsets[member_slice] - base, data_offsets)
                    )
                values[indices] = members if isinstance(order, slice) else np.fromiter(members, object, len(members))

        edges = range(len(self._ends)) if self._remote else self._find_local_group_edges()
        groups = list(map(slice, edges, edges[1:]))
        map_concurrently(read_group, groups, self._get_concurrency() if self._remote else 1)
        return ReadResult(values, checks, missing)

    def _find_local_group_edges(self) -> list[int]:
        """Return the first range of each group, and then the number of ranges.

        A long range is a group by itself. Joining it to another would copy it, and glibc would return the memory of
        both copies to the system after each group.
        """
        is_long = self.lengths >= _MIN_UNJOINED_SIZE
        long_count = np.cumsum(is_long)
        return find_run_boundaries(self._ends[:-1] // _LOCAL_GROUP_SIZE + 2 * long_count - is_long).tolist()

    def _get_concurrency(self) -> int:
        """Return how many ranges to request at once: about as many bytes as the members will occupy."""
        budget = min(max(int(self._sizes.sum()), _LOCAL_GROUP_SIZE), _MAX_BYTES_IN_FLIGHT)
        return -(-budget * len(self.lengths) // max(int(self._ends[-1]), 1))

    def _read_group_ranges(self, group: slice, get_blob: Callable[[int], Blob]) -> tuple[bytes, np.ndarray | None]:
        """Return the concatenated ranges of `group`, and after a short read the valid length for each member."""
        parts: list[bytes] = []
        for blob, offsets, sizes in self.create_requests(group, get_blob):
            parts += blob.read_ranges(offsets, sizes)
        data, ends = b"".join(parts), self._ends[group] - self._ends[group.start]
        if len(data) == ends[-1] + self.lengths[group.stop - 1]:
            return data, None
        data = b"".join(part.ljust(length, b"\0") for part, length in zip(parts, self.lengths[group].tolist()))
        return data, (ends + list(map(len, parts))).repeat(np.diff(self._edges[group.start : group.stop + 1]))
