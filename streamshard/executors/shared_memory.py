"""The shared memory through which a worker's batches reach the training process.

It is one anonymous file for each worker, mapped whole and touched sparsely. It is not in /dev/shm, so that can be
small, and nothing is left of it when the processes die. Without it (no `memfd_create`, or too little address space)
batches go through the pipe.

It starts with a flag for each segment. The worker sets it. The training process clears it once the last view is gone,
before it asks for more. So the fewest segments are in use, and the processor's cache may still hold them.
"""

import ctypes
import math
import mmap
import os
import pickle
import weakref
from bisect import bisect_left
from collections import deque
from contextlib import suppress
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

from streamshard.executors import forks
from streamshard.executors.serialization import serialize

_MFD_CLOEXEC = 1
_MIN_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 1 << 16, 1 << 30
_SEGMENTS_PER_SIZE = 64
_MIN_DIRECT_ALLOCATION_BYTES = 1 << 18
"""Batches of arrays from this size are stacked straight into a segment."""
_MIN_OUT_OF_BAND_BYTES = 1 << 12
_MAX_INLINE_BYTES = 1 << 14
_MAX_SEGMENTS_IN_USE = 24
"""Past this many segments that the user still holds views of, batches are copied out."""
_MAX_SEGMENT_TO_BUFFER_RATIO = 32
"""So is a buffer of less than this share of its segment: labels that are kept must not keep their images."""
_MIN_ANCHORED_BYTES = 1 << 18
_HEAP_ANCHOR_BYTES = 120 << 10
_HEAP_ANCHOR_COUNT = 16


def _compute_segments() -> tuple[dict[int, range], list[int]]:
    """The numbers of the segments of each size; and the offset of each, and then their end."""
    numbers, offsets, size = {}, [_MIN_SEGMENT_BYTES], _MIN_SEGMENT_BYTES
    while size <= _MAX_SEGMENT_BYTES:
        first = len(offsets) - 1
        numbers[size] = range(first, first + min(_SEGMENTS_PER_SIZE, 8 * _MAX_SEGMENT_BYTES // size))
        offsets += [offsets[-1] + size * (n + 1) for n in range(len(numbers[size]))]
        size *= 2
    return numbers, offsets


_SEGMENTS, _OFFSETS = _compute_segments()
_SIZE = _OFFSETS[-1]


class Message(NamedTuple):
    segments: list[tuple[int, int]]
    """The number and used size of each segment that it has."""
    spans: list[tuple[int, int, int]]
    """The pickle, then each buffer: the number of its segment, and its start and end there."""
    inline: bytes | None = None
    """The whole pickle, where it is not in a segment."""

    @property
    def size(self) -> int:
        return sum(size for _, size in self.segments) + len(self.inline or b"")


def _create_anonymous_file() -> int:
    """Its descriptor, or -1. From the C library, as conda's builds of Python have no `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    return -1 if create is None else create(b"streamshard", _MFD_CLOEXEC)


class Arena:
    def __init__(self, descriptor: Any = None) -> None:
        self.memory: np.ndarray | None = None
        self._fd = _create_anonymous_file() if descriptor is None else descriptor.detach()
        if self._fd >= 0:
            weakref.finalize(self, os.close, self._fd)
            with suppress(OSError):
                os.ftruncate(self._fd, _SIZE)
                self.memory = np.frombuffer(mmap.mmap(self._fd, _SIZE), np.uint8)

    def __reduce__(self) -> Any:
        return (_Unshared, ()) if self.memory is None else (Arena, (reduction.DupFd(self._fd),))


class _Unshared(Arena):
    def __init__(self) -> None:
        self.memory = None


class SharedMemoryWriter:
    """A worker's side."""

    def __init__(self, arena: Arena) -> None:
        self._memory = arena.memory
        self._address = 0 if arena.memory is None else arena.memory.ctypes.data
        self._data = memoryview(b"") if arena.memory is None else arena.memory.data
        self._unsent: dict[int, tuple[int, weakref.ref]] = {}
        """By segment, the size of each array from `allocate`, and what tells whether a later stage has dropped it."""

    def _allocate_segment(self, size: int) -> int | None:
        for segment in [segment for segment, (_, array) in self._unsent.items() if array() is None]:
            del self._unsent[segment]
            self._data[segment] = False
        for segment in _SEGMENTS.get(max(1 << (size - 1).bit_length(), _MIN_SEGMENT_BYTES), ()) if self._data else ():
            if not self._data[segment]:
                self._data[segment] = True
                return segment
        return None

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array that is sent without a copy. The worker must not touch it after that."""
        size = math.prod(shape) * dtype.itemsize
        segment = self._allocate_segment(size) if size >= _MIN_DIRECT_ALLOCATION_BYTES else None
        if segment is None:
            return np.empty(shape, dtype)
        # Unlike a slice, this lives as long as any view of it.
        array = np.frombuffer(self._data, np.uint8, size, _OFFSETS[segment])
        self._unsent[segment] = size, weakref.ref(array)
        return np.ndarray(shape, dtype, array)

    def _pop_unsent_segment(self, buffer: np.ndarray) -> tuple[int, int] | None:
        """The unsent segment whose array ends with `buffer`, if there is one, and its used size."""
        end = buffer.ctypes.data - self._address + len(buffer)
        segment = bisect_left(_OFFSETS, end) - 1
        if segment not in self._unsent or _OFFSETS[segment] + self._unsent[segment][0] != end:
            return None
        return segment, self._unsent.pop(segment)[0]

    def write(self, value: Any) -> Message:
        buffers: list[np.ndarray] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            is_small = self._memory is None or buffer.raw().nbytes < _MIN_OUT_OF_BAND_BYTES
            if not is_small:
                buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return is_small

        parts = serialize(value, is_in_band)
        end = sum(map(len, parts))
        if end < _MAX_INLINE_BYTES and not buffers:
            return Message([], [], b"".join(parts))
        segments, spans, copies = [(0, 0)], [(0, 0, end)], []
        for buffer in buffers:
            if (segment := self._pop_unsent_segment(buffer)) is not None:
                spans.append((len(segments), segment[1] - len(buffer), segment[1]))
                segments.append(segment)
            else:
                start = (end + 63) & -64
                end = start + len(buffer)
                spans.append((0, start, end))
                copies.append((buffer, start))
        first = self._allocate_segment(end)
        if first is None or self._memory is None:
            whole = b"".join(serialize(value))
            for direct_segment, _ in segments[1:]:
                self._data[direct_segment] = False
            return Message([], [], whole)
        segments[0], offset = (first, end), _OFFSETS[first]
        target, position = self._data, offset
        for part in parts:
            target[position : position + len(part)] = part
            position += len(part)
        for buffer, start in copies:
            self._memory[offset + start : offset + start + len(buffer)] = buffer
        return Message(segments, spans)


class SharedMemoryReader:
    """The training process's side. It outlives workers, so that a later epoch finds its pages allocated."""

    def __init__(self) -> None:
        self.arena = Arena()
        self._views: dict[int, weakref.ref] = {}
        """They have no callbacks: Python would swallow a Ctrl-C that came while a batch was being freed."""
        self._heap_anchors: deque[np.ndarray] = deque(maxlen=_HEAP_ANCHOR_COUNT)
        """Allocations that follow large batches of bytes. Without them, glibc returns a freed batch's pages to the
        system, and the page faults of the next batch cost more than its copy."""
        forks.readers.add(self)

    def read(self, message: Message) -> Any:
        memory = self.arena.memory
        if message.inline is not None or memory is None:
            return pickle.loads(message.inline or b"")
        has_too_many_views = len(self._views) > _MAX_SEGMENTS_IN_USE
        views = []
        for segment, size in message.segments:
            # Every array that is unpickled from it keeps this one alive.
            view = np.frombuffer(memory.data, np.uint8, size, _OFFSETS[segment])
            self._views[segment] = weakref.ref(view)
            views.append(view)
        (_, start, end), *spans = message.spans
        stream, buffers = views[0].data[start:end], []
        for segment, start, end in spans:
            buffer = views[segment].data[start:end]
            is_small = len(buffer) * _MAX_SEGMENT_TO_BUFFER_RATIO < len(views[segment])
            buffers.append(np.array(buffer).data if has_too_many_views or is_small else buffer)
        value = pickle.loads(stream, buffers=buffers)
        if message.size > _MIN_ANCHORED_BYTES:
            self._heap_anchors.append(np.empty(_HEAP_ANCHOR_BYTES, np.uint8))
        return value

    def get_segments_in_use(self) -> list[int]:
        return [segment for segment, view in list(self._views.items()) if view() is not None]

    def release_unreferenced(self) -> None:
        """Free the segments whose last view is gone."""
        if (memory := self.arena.memory) is not None:
            for segment in {
                segment for segment, view in self._views.items() if view() is None
            } - forks.get_reserved_segments(self):
                del self._views[segment]
                memory[segment] = False

    def release_all_unused(self) -> None:
        """While no worker is at work: also free the segments that were filled and never read."""
        self.release_unreferenced()
        if (memory := self.arena.memory) is not None:
            for segment in memory[: len(_OFFSETS)].nonzero()[0].tolist():
                if segment not in self._views:
                    memory[segment] = False
