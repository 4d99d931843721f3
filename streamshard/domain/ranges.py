"""Reads selected rows of a stored array, on any axes, directly into the result buffer."""

import math
import os
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from streamshard.storage.process import map_concurrently
from streamshard.tar.block_checksums import CHECKSUM_BLOCK_SIZE
from streamshard.tar.member_reader import MemberReader

Rows = range | np.ndarray
"""The selected indices on one axis, in ascending order."""

_MAX_READ_SIZE = 8 << 20
_SCRATCH_SIZE = 1 << 20
_RUN_BATCH_SIZE = 1 << 16
"""The number of runs whose offsets are computed at once."""
_MAX_LOCAL_GAP, _MAX_REMOTE_GAP = 4 << 10, 32 << 10
"""Up to this size, reading the bytes between two runs costs less than a second read."""
_LOCAL_THREAD_COUNT, _REMOTE_THREAD_COUNT = min(os.process_cpu_count() or 1, 4), 16
_MIN_THREADED_READ_SIZE = 128 << 10
"""Local reads use threads from this mean size on."""
_MAX_SHORT_VERIFIED_READ_COUNT = 32
"""Verification adds one block to a read on average. More reads are verified only if that at most doubles their size."""


class StoredMember(MemberReader):
    """A member from which rows of arrays are read."""

    fetched_bytes = 0
    """The total size of the array rows read so far."""


def read_row_bytes(
    member: StoredMember, offset: int, shape: Sequence[int], itemsize: int, rows: Sequence[Rows]
) -> np.ndarray:
    """Return the bytes of `rows` of the C-ordered array that starts at `offset` in `member`, in C order."""
    result = np.empty(math.prod(map(len, rows)) * itemsize, np.uint8)
    if not len(result):
        return result
    strides = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
    # A run is a contiguous byte range. The innermost axes determine its size, and the outer axes its offsets.
    outer_rows, run_size = list(rows), itemsize
    while outer_rows and run_size == strides[len(outer_rows) - 1] and _is_contiguous(outer_rows[-1]):
        inner_rows = outer_rows.pop()
        offset += int(inner_rows[0]) * run_size
        run_size *= len(inner_rows)
    run_count = len(result) // run_size
    for start in range(0, run_count, _RUN_BATCH_SIZE):
        stop = min(start + _RUN_BATCH_SIZE, run_count)
        run_indices, run_offsets = np.arange(start, stop), np.full(stop - start, offset)
        for axis_rows, stride in reversed(list(zip(outer_rows, strides))):
            run_indices, indices = np.divmod(run_indices, len(axis_rows))
            run_offsets += (indices + axis_rows.start if isinstance(axis_rows, range) else axis_rows[indices]) * stride
        _read_runs(member, run_offsets, run_size, result[start * run_size : stop * run_size])
    member.fetched_bytes += len(result)
    return result


def _is_contiguous(rows: Rows) -> bool:
    return bool(rows[-1] - rows[0] + 1 == len(rows))


def _read_runs(member: StoredMember, run_offsets: np.ndarray, run_size: int, result: np.ndarray) -> None:
    """Fill `result` with the runs. Nearby runs share one read into a scratch buffer; others are read directly."""
    starts_group = np.diff(run_offsets) - run_size > (_MAX_REMOTE_GAP if member.is_remote else _MAX_LOCAL_GAP)
    starts_group |= np.diff(run_offsets // _SCRATCH_SIZE) > 0
    group_bounds = np.flatnonzero(np.concatenate(([True], starts_group, [True]))).tolist()
    target = result.data
    group_sizes = run_offsets[np.array(group_bounds[1:]) - 1] + run_size - run_offsets[group_bounds[:-1]]
    is_verified = len(group_sizes) <= _MAX_SHORT_VERIFIED_READ_COUNT or group_sizes.mean() >= CHECKSUM_BLOCK_SIZE
    read_into = member.read_into if is_verified else member.read_unverified_into

    def read_group(task: tuple[int, int, int, int]) -> None:
        start, stop, start_in_run, stop_in_run = task
        group_offset = int(run_offsets[start])
        if stop == start + 1:
            run_start = start * run_size
            read_into(group_offset + start_in_run, target[run_start + start_in_run : run_start + stop_in_run])
            return
        scratch = np.empty(int(run_offsets[stop - 1]) + run_size - group_offset, np.uint8)
        read_into(group_offset, scratch.data)
        run_at_offset = np.ndarray((len(scratch) - run_size + 1,), f"V{run_size}", scratch, strides=(1,))
        runs = run_at_offset[run_offsets[start:stop] - group_offset]
        result[start * run_size : stop * run_size] = runs.view(np.uint8)

    # A run longer than _MAX_READ_SIZE crosses a multiple of _SCRATCH_SIZE, so it is the only run in its group.
    tasks = [
        (start, stop, *range_in_run)
        for start, stop in zip(group_bounds, group_bounds[1:])
        for range_in_run in _split_run(int(run_offsets[start]), run_size)
    ]
    if member.is_remote:
        thread_count = _REMOTE_THREAD_COUNT
    else:
        thread_count = _LOCAL_THREAD_COUNT if len(result) >= len(tasks) * _MIN_THREADED_READ_SIZE else 1
    map_concurrently(read_group, tasks, thread_count)


def _split_run(run_offset: int, run_size: int) -> Iterable[tuple[int, int]]:
    """Return the ranges in which a run is read. They meet at block boundaries, so that no block is read twice."""
    if run_size <= _MAX_READ_SIZE:
        return [(0, run_size)]
    first_boundary = _MAX_READ_SIZE - run_offset % CHECKSUM_BLOCK_SIZE
    return pairwise([0, *range(first_boundary, run_size, _MAX_READ_SIZE), run_size])
