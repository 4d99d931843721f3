"""Advisory locks between writers on a local file system."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from streamshard.storage.urls import get_local_path, is_local

_LOCK_TIMEOUT_SECONDS = 10


def try_lock(descriptor: int) -> bool:
    """Lock `descriptor` exclusively. Return False if another open file holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems do not support locks.
        pass
    return True


@contextlib.contextmanager
def lock_parent_directory(url: str) -> Iterator[None]:
    """Serialize a short update of the file at `url` with other writers in its directory, if it is local."""
    with contextlib.ExitStack() as stack:
        if is_local(url):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                descriptor = os.open(os.path.dirname(get_local_path(url)) or ".", os.O_RDONLY)
                stack.callback(os.close, descriptor)
                # The wait is bounded because the holder may be this program's launcher, as with `flock DIRECTORY`.
                deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
                while not try_lock(descriptor) and time.monotonic() < deadline:
                    time.sleep(0.002)
        yield
