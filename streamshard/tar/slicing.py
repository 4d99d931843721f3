"""Copying many members out of one buffer."""

from functools import cache
from struct import Struct

import numpy as np

_MIN_STRUCT_COUNT = 256
_MAX_STRUCT_LENGTH = 32_000


@cache
def _get_struct_codes() -> np.ndarray:
    """Return, for each n, the `struct` codes that skip n bytes and that read n bytes, padded to 8 bytes."""
    thousands = np.array([f"{n or '':4}" for n in range(_MAX_STRUCT_LENGTH // 1000)], "S8")
    remainders = np.array([[f"\0\0\0\0{n:03}{code}" for n in range(1000)] for code in "xs"], "S8")
    return (thousands.view(np.uint64)[:, None] | remainders.view(np.uint64)[:, None]).reshape(2, -1)


def copy_slices(data: bytes | memoryview, starts: np.ndarray, sizes: np.ndarray) -> list[bytes]:
    """Return a copy of `data[start : start + size]` for each pair in `starts` and `sizes`."""
    stops = starts + sizes
    if len(starts) >= _MIN_STRUCT_COUNT:
        gaps = starts.copy()
        gaps[1:] -= stops[:-1]
        if gaps.min() >= 0 and max(gaps.max(), sizes.max()) < _MAX_STRUCT_LENGTH and stops[-1] <= len(data):
            # Slicing in Python is the largest cost of reading small samples, and one `struct` call avoids it.
            struct_format = np.empty((len(starts), 2), np.uint64)
            skip_codes, read_codes = _get_struct_codes()
            struct_format[:, 0] = skip_codes.take(gaps)
            struct_format[:, 1] = read_codes.take(sizes)
            return list(Struct(struct_format.tobytes()).unpack_from(data))
    return [bytes(data[start:stop]) for start, stop in zip(starts.tolist(), stops.tolist())]
