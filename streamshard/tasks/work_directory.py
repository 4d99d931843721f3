"""Creating, locking and removing the work directory of a write."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from streamshard.errors import MissingShardError
from streamshard.interrupts import defer_interrupts
from streamshard.storage import listing
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_child_url, is_local
from streamshard.tar.locks import try_lock
from streamshard.tasks.output_pattern import OutputPattern, get_absolute_url


@contextlib.contextmanager
def open_work_directory(target: OutputPattern, parent: str | os.PathLike[str] | None, shared: bool) -> Iterator[str]:
    """Yield the work directory for `target`. It has the same name in every run, and only a kill leaves it behind.

    `parent` is the directory in which to create it, or None for the default. `shared` says that remote workers need
    access.
    """
    if parent is None and target.work_directory and (shared or is_local(target.work_directory)):
        work_directory = target.work_directory
    elif parent is None and shared:
        raise ValueError("With a pipe: pattern, the workers need a shared directory: pass --work-dir.")
    else:
        parent = get_absolute_url(os.fspath(parent or tempfile.gettempdir()))
        work_directory = get_child_url(parent, f"streamshard-{os.getuid()}-{target.digest}.work")
    with contextlib.ExitStack() as stack:
        with defer_interrupts():
            if is_local(work_directory):
                stack.enter_context(_lock_directory(work_directory))
            stack.callback(_clean_up, work_directory, target)
        yield work_directory


def _clean_up(work_directory: str, target: OutputPattern, retry: bool = True) -> None:
    try:
        _remove_directory(work_directory, target.storage)
        target.remove_partial_files()
    except KeyboardInterrupt:  # This may be the first Ctrl-C, at the end of a successful write.
        if retry:
            _clean_up(work_directory, target, retry=False)
        raise


def _remove_directory(work_directory: str, storage: Storage) -> None:
    if is_local(work_directory):
        shutil.rmtree(work_directory, ignore_errors=True)
        return
    with contextlib.suppress(MissingShardError):
        for url in listing.list_files(work_directory, storage):
            storage.remove(url)


@contextlib.contextmanager
def _lock_directory(work_directory: str) -> Iterator[None]:
    os.makedirs(os.path.dirname(work_directory), exist_ok=True)
    # Elsewhere the default permissions apply, because cluster workers may run as another user.
    is_private = os.path.dirname(work_directory) == tempfile.gettempdir()
    os.makedirs(work_directory, 0o700 if is_private else 0o777, exist_ok=True)
    descriptor = os.open(work_directory, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        if is_private and os.fstat(descriptor).st_uid != os.getuid():
            raise PermissionError(f"{work_directory} belongs to another user. Pass --work-dir.")
        if not try_lock(descriptor):
            raise FileExistsError("Another write to the same pattern is running. Wait for it to end.")
        yield
    finally:
        os.close(descriptor)
