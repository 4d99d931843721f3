"""Keeping glibc from giving freed memory back to the system, only to fault it in again for the next chunk.

The page faults otherwise cost more than reading the data does. See mallopt(3).
"""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


@cache
def keep_some_freed_memory() -> None:
    """Changes no setting: glibc by itself keeps twice the largest mapped block that it has seen freed, up to 32 MB."""
    bytes(31 << 20)


def tune_own_process() -> None:
    """For a worker, whose process is ours. One heap lets its download threads reuse what the others have freed."""
    if platform.system() == "Linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for setting, value in ((_ARENA_MAX, 1), (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 256 << 20)):
            mallopt(setting, value)
