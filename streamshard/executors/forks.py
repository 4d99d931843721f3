"""Keeping the batches that a forked process has inherited from being overwritten, for as long as it lives.

It sees the same shared memory as its parent, which alone decides when a segment is free. So at each fork the parent
reserves the segments that are in use, until the child's end of a pipe has closed, as it does at an exit or an exec.
"""

import os
import select
import weakref
from typing import Any

readers: weakref.WeakSet[Any] = weakref.WeakSet()
"""Each has a method `get_segments_in_use`, which lists segments."""
_reserved: dict[int, weakref.WeakKeyDictionary[Any, list[int]]] = {}
"""By the parent's end of a pipe, the segments of each reader."""
_child_ends: list[int] = []


def release_finished() -> None:
    """Release what was reserved for processes that have ended."""
    for descriptor in list(_reserved):
        poller = select.poll()
        poller.register(descriptor)
        if poller.poll(0) and _reserved.pop(descriptor, None) is not None:
            os.close(descriptor)


def get_reserved_segments(reader: Any) -> set[int]:
    """Return its segments that a forked process may still be reading."""
    release_finished()
    return {
        segment for segments_by_reader in list(_reserved.values()) for segment in segments_by_reader.get(reader, ())
    }


def _before_fork() -> None:
    release_finished()
    if segments_by_reader := {
        reader: segments for reader in list(readers) if (segments := reader.get_segments_in_use())
    }:
        parent_end, child_end = os.pipe()
        _reserved[parent_end] = weakref.WeakKeyDictionary(segments_by_reader)
        _child_ends.append(child_end)


def _after_fork_in_parent() -> None:
    while _child_ends:
        os.close(_child_ends.pop())


def _after_fork_in_child() -> None:
    readers.clear()
    _child_ends.clear()
    while _reserved:
        os.close(_reserved.popitem()[0])


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
