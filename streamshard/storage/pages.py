"""The files of the disk cache, which all processes of a node share.

An object is divided into segments, and each segment has a file: a table with an entry for each page, followed by the
pages in their order of arrival. An entry holds the page's slot and its checksum. A reader therefore needs no lock, and
a page that a kill, a full disk or a power failure leaves incomplete reads as missing. Writers hold the lock of the size
file, which stores the total size of the cache.
"""

import contextlib
import fcntl
import os
import re
import warnings
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

PAGE_SIZE = 1 << 12
_PAGES_PER_SEGMENT = 1 << 10
SEGMENT_SIZE = _PAGES_PER_SEGMENT * PAGE_SIZE
_ENTRY_SIZE = 8
_TABLE_SIZE = _ENTRY_SIZE * _PAGES_PER_SEGMENT
_SLOT_MASK = 0xFFFF
"""An entry's low bits are the page's slot in the file, counted from 1. Its high bits are from the checksum."""
_SIZE_FILE_NAME = "streamshard.ledger"
_SIZE_FILE_LENGTH = 8
_SEGMENT_FILE_NAME = re.compile(r"[0-9a-f]{32}-\d+\.sspages")
_FILL_RATIO_AFTER_EVICTION = 0.9  # Each eviction lists the directory, so it frees more than one write needs.


def _compute_entry(page: memoryview, slot: int) -> int:
    return xxh3_64_intdigest(page) & ~_SLOT_MASK | slot


def _read_entries(descriptor: int, first_page: int, page_count: int) -> array[int]:
    size = _ENTRY_SIZE * page_count
    return array("Q", os.pread(descriptor, size, _ENTRY_SIZE * first_page).ljust(size, b"\0"))


def _get_slot_offset(slot: int) -> int:
    return _TABLE_SIZE + (slot - 1) * PAGE_SIZE


def _slice_pages(buffer: memoryview, first_page: int, page_count: int = 1) -> memoryview:
    return buffer[first_page * PAGE_SIZE : (first_page + page_count) * PAGE_SIZE]


def find_consecutive_runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the start index and the length of each run of consecutive integers in `numbers`."""
    start = 0
    for index in range(1, len(numbers) + 1):
        if index == len(numbers) or numbers[index] != numbers[index - 1] + 1:
            yield start, index - start
            start = index


class _SegmentPart(NamedTuple):
    """The part of a buffer that lies in one segment."""

    path: str
    first_page_in_segment: int
    first_page_in_buffer: int
    data: memoryview


class PageStore:
    """A disk cache of pages. All offsets and buffer lengths are multiples of `PAGE_SIZE`.

    Args:
        directory: The directory of the cache files.
        size_limit: The maximum total size in bytes, or None for no limit.
    """

    def __init__(self, directory: str, size_limit: int | None) -> None:
        self._directory, self._size_limit = directory, size_limit

    def _split_by_segment(self, key: str, offset: int, buffer: memoryview) -> Iterator[_SegmentPart]:
        start = 0
        while start < len(buffer):
            segment_index, offset_in_segment = divmod(offset + start, SEGMENT_SIZE)
            path = os.path.join(self._directory, f"{key}-{segment_index}.sspages")
            data = buffer[start : start + SEGMENT_SIZE - offset_in_segment]
            yield _SegmentPart(path, offset_in_segment // PAGE_SIZE, start // PAGE_SIZE, data)
            start += len(data)

    def load_pages(self, key: str, offset: int, target: memoryview) -> list[int]:
        """Fill `target` with the cached pages of object `key` from `offset`. Return the indices of its other pages."""
        missing_pages: list[int] = []
        for part in self._split_by_segment(key, offset, target):
            try:
                with open(part.path, "rb", buffering=0) as file:
                    missing_in_part = _load_segment(file.fileno(), part.first_page_in_segment, part.data)
                    with contextlib.suppress(OSError):  # The file is another user's, or the cache is read-only.
                        os.utime(file.fileno())
            except OSError:
                missing_in_part = list(range(len(part.data) // PAGE_SIZE))
            missing_pages += [part.first_page_in_buffer + page for page in missing_in_part]
        return missing_pages

    def store_pages(self, key: str, offset: int, data: memoryview) -> None:
        """Cache `data` as the pages of object `key` from `offset`. A failure to write is only a warning."""
        try:
            with self._lock_size_file() as size_descriptor:
                for part in self._split_by_segment(key, offset, data):
                    self._store_segment_part(size_descriptor, part)
        except OSError as error:
            warnings.warn(
                f"The cache in {self._directory} cannot be written ({error.strerror}), so data will be fetched again. "
                "Free some space, lower cache_size, or choose another cache_dir.",
                stacklevel=1,
            )

    @contextlib.contextmanager
    def _lock_size_file(self) -> Iterator[int]:
        os.makedirs(self._directory, exist_ok=True)
        descriptor = os.open(os.path.join(self._directory, _SIZE_FILE_NAME), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                yield descriptor
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing does not unlock if a fork has copied the descriptor.
        finally:
            os.close(descriptor)

    def _store_segment_part(self, size_descriptor: int, part: _SegmentPart) -> None:
        max_growth = _TABLE_SIZE + PAGE_SIZE + len(part.data)
        size_limit = self._size_limit
        if size_limit is not None and max_growth + _SIZE_FILE_LENGTH > size_limit:
            return
        stored_size = os.pread(size_descriptor, _SIZE_FILE_LENGTH, 0)
        total_size = int.from_bytes(stored_size, "little") if stored_size else self._evict_files(None)
        if size_limit is not None and total_size + max_growth > size_limit:
            total_size = self._evict_files(min(int(size_limit * _FILL_RATIO_AFTER_EVICTION), size_limit - max_growth))
        # The size is recorded first. A kill then leaves it too high, which the next eviction corrects.
        _write_total_size(size_descriptor, total_size + max_growth)
        if (growth := _append_missing_pages(part)) is not None:
            _write_total_size(size_descriptor, total_size + growth)

    def _evict_files(self, target_size: int | None) -> int:
        """Delete the least recently used segment files down to `target_size` bytes, and return the remaining size."""
        files = []
        with os.scandir(self._directory) as entries:
            for entry in entries:
                if _SEGMENT_FILE_NAME.fullmatch(entry.name):
                    status = entry.stat(follow_symlinks=False)
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
        total_size = _SIZE_FILE_LENGTH + sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if target_size is None or total_size <= target_size:
                break
            os.unlink(path)
            total_size -= size
        return total_size


def _write_total_size(size_descriptor: int, total_size: int) -> None:
    os.pwrite(size_descriptor, total_size.to_bytes(_SIZE_FILE_LENGTH, "little"), 0)


def _append_missing_pages(part: _SegmentPart) -> int | None:
    """Add the pages that the segment file lacks. Return its growth in bytes, or None if it had to be deleted."""
    with open(os.open(part.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        initial_size = os.fstat(file.fileno()).st_size
        used_slot_count = (max(0, initial_size - _TABLE_SIZE) + PAGE_SIZE - 1) // PAGE_SIZE
        first_slot = used_slot_count + 1
        missing_pages = _load_segment(file.fileno(), part.first_page_in_segment, memoryview(bytearray(len(part.data))))
        if first_slot + len(missing_pages) > _SLOT_MASK:  # Only repeated corruption exhausts the slots.
            os.unlink(part.path)
            return None
        entries = _read_entries(file.fileno(), part.first_page_in_segment, len(part.data) // PAGE_SIZE)
        file.seek(_get_slot_offset(first_slot))
        for start, page_count in find_consecutive_runs(missing_pages):
            file.write(_slice_pages(part.data, missing_pages[start], page_count))
        for slot, page in enumerate(missing_pages, first_slot):
            entries[page] = _compute_entry(_slice_pages(part.data, page), slot)
        file.seek(_ENTRY_SIZE * part.first_page_in_segment)
        file.write(entries)
        file.flush()
        return os.fstat(file.fileno()).st_size - initial_size


def _load_segment(descriptor: int, first_page: int, target: memoryview) -> list[int]:
    """Fill `target` from `first_page` of a segment file, and return the indices of its missing or corrupt pages."""
    entries = _read_entries(descriptor, first_page, len(target) // PAGE_SIZE)
    if not any(entries):
        return list(range(len(entries)))
    slots = [entry & _SLOT_MASK or -2 for entry in entries]  # A missing page gets -2, which joins no run.
    for start, page_count in find_consecutive_runs(slots):
        if slots[start] > 0:
            os.preadv(descriptor, [_slice_pages(target, start, page_count)], _get_slot_offset(slots[start]))
    return [
        page
        for page, entry in enumerate(entries)
        if not entry or entry != _compute_entry(target[page * PAGE_SIZE : (page + 1) * PAGE_SIZE], slots[page])
    ]
