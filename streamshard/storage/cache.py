"""A remote object that is read through the node's disk cache."""

import contextlib
import hashlib
import threading
import warnings
from collections.abc import Generator
from typing import NamedTuple

from streamshard.storage.pages import PAGE_SIZE, SEGMENT_SIZE, PageStore, find_consecutive_runs
from streamshard.storage.prefetch import CHUNK_SIZE
from streamshard.storage.process import map_concurrently
from streamshard.storage.remote import ConcurrentBlob, RemoteBlob


def warn_uncached(subject: str) -> None:
    """Warn that `subject`, the start of a sentence, is read without the cache."""
    warnings.warn(
        f"{subject} is not cached, as a stale copy could not be detected. "
        "Use the object's direct URL (s3://, gs://, hf://) or a server that sends ETags.",
        stacklevel=1,
    )


def _round_up_to_page(size: int) -> int:
    return size + -size % PAGE_SIZE


class _CacheEntry(NamedTuple):
    key: str
    length: int


class CachedBlob(ConcurrentBlob):
    """Requests the version once, and then only the pages that no process on this node has cached.

    Args:
        remote: The uncached object.
        url: Its full URL, which is hashed into the cache key.
        pages: The cache.
    """

    def __init__(self, remote: RemoteBlob, url: str, pages: PageStore) -> None:
        self.name = remote.name
        self._remote, self._url, self._pages = remote, url, pages

    def _get_cache_entry(self) -> _CacheEntry | None:
        """Return None if the object cannot be cached."""
        length, version = self._remote.get_length_and_version()
        if length is None or version is None:
            if length != 0:
                warn_uncached("An object without a version and a length")
            return None
        key = hashlib.sha256(ascii((self._url, version, length)).encode()).hexdigest()[:32]
        return _CacheEntry(key, length)

    @property
    def size(self) -> int | None:
        self._remote.get_length_and_version()  # After this HEAD request, `size` usually needs no GET request.
        return self._remote.size

    def read_part(self, offset: int, size: int) -> bytes:
        entry = self._get_cache_entry()
        if entry is None:
            return self._remote.read_part(offset, size)
        offset = int(offset)
        end = min(offset + int(size), entry.length)
        if offset >= end:
            return b""
        page_start = offset - offset % PAGE_SIZE
        buffer = memoryview(bytearray(_round_up_to_page(end) - page_start))
        self._fill_pages(entry.key, page_start, buffer)
        return bytes(buffer[offset - page_start : end - page_start])

    def read_part_into(self, offset: int, target: memoryview) -> int:
        entry = self._get_cache_entry()
        if entry is None:
            return self._remote.read_part_into(offset, target)
        size = max(0, min(len(target), entry.length - offset))
        if size < SEGMENT_SIZE:
            return super().read_part_into(offset, target)
        # Whole pages are read directly into `target`, so that a large read needs no second copy.
        aligned_start = -offset % PAGE_SIZE
        aligned_end = size - (offset + size) % PAGE_SIZE
        self._fill_pages(entry.key, offset + aligned_start, target[aligned_start:aligned_end])
        super().read_part_into(offset, target[:aligned_start])
        super().read_part_into(offset + aligned_end, target[aligned_end:size])
        return size

    def _fill_pages(self, key: str, offset: int, buffer: memoryview) -> None:
        missing_pages = self._pages.load_pages(key, offset, buffer)

        def download_run(run: tuple[int, int]) -> None:
            first_index, page_count = run
            start = missing_pages[first_index] * PAGE_SIZE
            part = buffer[start : start + page_count * PAGE_SIZE]
            size = self._remote.read_part_into(offset + start, part)
            part[size:] = bytes(len(part) - size)
            self._pages.store_pages(key, offset + start, part)

        map_concurrently(download_run, list(find_consecutive_runs(missing_pages)))

    def iterate_chunks(self, offset: int, stop_event: threading.Event) -> Generator[bytes]:
        entry = self._get_cache_entry()
        if entry is None:
            yield from self._remote.iterate_chunks(offset, stop_event)
            return
        buffer = memoryview(bytearray(CHUNK_SIZE))
        while offset < entry.length:
            remaining_size = entry.length - offset
            missing_pages = self._pages.load_pages(entry.key, offset, buffer[: _round_up_to_page(remaining_size)])
            if missing_pages:
                break
            yield bytes(buffer[:remaining_size])
            offset += CHUNK_SIZE
        # From the first missing page on, one request is cheaper than one for each gap.
        with contextlib.closing(self._remote.iterate_chunks(offset, stop_event)) as chunks:
            for chunk in chunks:
                padded_chunk = chunk.ljust(_round_up_to_page(len(chunk)), b"\0")
                self._pages.store_pages(entry.key, offset, memoryview(padded_chunk))
                offset += len(chunk)
                yield chunk
