"""Closing writers that the application did not close."""

import atexit
import contextlib
import os
import weakref
from abc import ABC, abstractmethod

_open_writers: weakref.WeakKeyDictionary[AutoClosingWriter, None] = weakref.WeakKeyDictionary()


class AutoClosingWriter(ABC):
    """A writer that is closed when it is garbage-collected or the interpreter exits, like a file object."""

    _owner_pid: int | None = None

    @abstractmethod
    def close(self) -> None:
        """Finish the output. An implementation calls `_disable_auto_close` first."""

    def _enable_auto_close(self) -> None:
        self._owner_pid = os.getpid()
        _open_writers[self] = None
        # Exit handlers run in reverse order, so this one must be registered after those of the storage back ends.
        atexit.unregister(_close_open_writers)
        atexit.register(_close_open_writers)

    def _disable_auto_close(self) -> None:
        self._owner_pid = None

    def _close_if_owned(self) -> None:
        # A forked child must not commit its parent's shard.
        if self._owner_pid is not None and self._owner_pid == os.getpid():
            self.close()

    def __del__(self) -> None:
        self._close_if_owned()


def _close_open_writers() -> None:
    with contextlib.ExitStack() as stack:  # An error in one writer does not prevent closing the others.
        for writer in list(_open_writers):
            stack.callback(writer._close_if_owned)
