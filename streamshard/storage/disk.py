"""Detection of disk reads, which decides whether read-ahead advice to the operating system is worth its cost."""

import os
import resource

_last_block_count = -1


def has_read_from_disk() -> bool:
    """Return whether this process has read from a disk since the last call, and `posix_fadvise` is available.

    Advice lets a disk serve many scattered reads concurrently. For data in the page cache, it only costs time.
    """
    global _last_block_count
    previous_count = _last_block_count
    _last_block_count = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    return _last_block_count != previous_count and hasattr(os, "posix_fadvise")
