"""Reading one slice of one shard from start to end."""

import os
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from streamshard.domain.parts import create_range_required_error
from streamshard.errors import ShardError
from streamshard.order.ids import create_ids, get_ordinals
from streamshard.order.progress import ALL, Progress
from streamshard.order.shard_order import ShardSlice
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS, Keys
from streamshard.sources.join import Joiner
from streamshard.sources.members import create_sample_chunk
from streamshard.sources.reading import (
    CHUNK_BYTES,
    LoadResult,
    ReadSettings,
    choose_chunk_bytes,
    prefetch_results,
)
from streamshard.storage.urls import get_local_path, is_local, is_stream_url, redact_url
from streamshard.tar.access import open_shard
from streamshard.tar.frames import FramedBlob
from streamshard.tar.member_cache import MemberCache
from streamshard.tar.stream import stream_samples
from streamshard.tar.table import Table

INTERLEAVE_COUNT = 8
_MAX_OPEN_SHARDS = 32
_MEMBER_CACHE_BYTES = 16 << 20
"""What the scans of all open shards may cache of their small members."""
_MAX_TINY_SHARD_BYTES = 128 << 10


@dataclass(frozen=True)
class ReaderEnvironment:
    """What the shard readers of one source share."""

    settings: ReadSettings
    context: Context
    origin: int
    worker: int
    first_partition: int
    joiners: list[Joiner] = field(default_factory=list)
    is_indexed: bool = False
    interleave_count: int = 1
    open_blobs: list[weakref.ref[Any]] = field(default_factory=list)


class ShardReader:
    """Reads one slice of one shard. `rotates_stream` applies the slice's rotation even if the shard is a stream."""

    def __init__(
        self,
        url: str,
        shard_slice: ShardSlice,
        progress: Progress,
        environment: ReaderEnvironment,
        *,
        rotates_stream: bool = False,
    ) -> None:
        self._url, self._slice, self._progress, self._environment = url, shard_slice, progress, environment
        self._settings, self._rotates_stream = environment.settings, rotates_stream
        self.is_remote = not is_local(url) and not is_stream_url(url)
        self._resources = ExitStack()
        self._download: Iterator[tuple[Table, list[bytes]]] | None = None
        self._sample_count = 0
        self.scanned: tuple[Table, MemberCache] | None = None

    def read_if_tiny(self) -> bytes | None:
        """Return the whole of a local, unindexed shard that is tiny. Any error is raised later, in the shard's turn."""
        url, settings = self._url, self._settings
        if self._environment.is_indexed or settings.member_filter or settings.domain is not None or not is_local(url):
            return None
        with suppress(ShardError, OSError):
            if 0 < os.path.getsize(get_local_path(url)) <= _MAX_TINY_SHARD_BYTES and not self._has_index():
                with settings.storage.open(url) as blob:
                    data = blob.read(0, blob.size or 0)
                    return None if blob.has_changed() else data
        return None

    def _has_index(self) -> bool:
        """A local shard may have one even though others in its list have none."""
        storage = self._settings.storage
        return self._environment.is_indexed or (
            is_local(self._url) and storage.exists(storage.get_index_url(self._url) or "")
        )

    def start_download(self) -> None:
        is_streamed = self.is_remote and not self._environment.is_indexed and self._settings.domain is None
        if is_streamed and self._download is None:
            self._download = self._open_stream()

    def close(self) -> None:
        self._resources.close()

    def read_chunks(self) -> Iterator[Chunk]:
        context, results = self._environment.context, self._load()
        while True:
            if context.report_shard is not None:
                context.report_shard(self._url)
            if (loaded := next(results, None)) is None:
                return
            yield from self._settings.handle_errors(loaded[1], context.stats, loaded[0].ids)

    def _open_stream(self) -> Iterator[tuple[Table, list[bytes]]]:
        blob = self._resources.enter_context(self._settings.storage.open(self._url))
        stream = self._resources.enter_context(blob.stream())
        return self._resources.enter_context(closing(stream_samples(blob, stream, self._settings.member_filter)))  # type: ignore[type-var]

    def _load(self) -> Iterator[tuple[Keys, LoadResult]]:
        try:
            if (yield from self._read()):
                for joiner in self._environment.joiners:
                    joiner.check_count(self._slice.shard, self._sample_count)
                if (declared_counts := self._environment.context.declared_counts) is not None:
                    declared_counts.check(self._slice.shard, redact_url(self._url), self._sample_count)
        except ShardError as error:
            yield NO_KEYS, LoadResult(EMPTY_CHUNK, 0, [(error, 0)])
        finally:
            self.close()

    def _read(self) -> Generator[tuple[Keys, LoadResult], None, bool]:
        """Yield the slice's samples, and return whether the shard was read to its end."""
        url, settings = self._url, self._settings
        if self.scanned is not None:
            yield from self._read_ranges(self.scanned[0], None, self.scanned[1])
            return True
        has_domain = settings.domain is not None
        use_index = settings.member_filter is None and self._has_index()
        is_sparse = has_domain or self._slice.stride > 1
        cache_size = _MEMBER_CACHE_BYTES // self._environment.interleave_count
        member_cache = None if is_sparse or use_index else MemberCache(cache_size)
        # The blob closes when the last lazy column that refers to it is released.
        blob, table, error = open_shard(
            url,
            settings.storage,
            use_index=use_index,
            scan_remote=has_domain,
            rename=settings.member_filter,
            headers_only=has_domain,
            member_cache=member_cache,
        )
        if table is None:
            blob.close()
            if has_domain:
                raise create_range_required_error(redact_url(url))
            return (yield from self._read_stream())
        if error is None or settings.may_skip:
            yield from self._read_ranges(table, blob, member_cache)
        if error is not None:
            raise copy(error)  # The original would form a cycle with this frame, and keep the file open.
        return True

    def _read_stream(self) -> Generator[tuple[Keys, LoadResult], None, bool]:
        name = redact_url(self._url)
        pending_ordinals, cursor = self._progress.get_remaining(self._slice.partition)
        for table, values, start, stop in self._iterate_stream():
            indices, keys = self._select_unread(stop - start)
            if len(keys):
                chunk = create_sample_chunk(table, values, [name] * len(table), Keys.create(np.arange(len(table)), 0))
                chunk = (chunk if len(indices) == len(table) else chunk.take(indices + start)).with_keys(keys)
                result = self._join(LoadResult(chunk, int(table.sizes.sum())))
                del values, chunk
                yield keys, result
            if cursor >= ALL and self._sample_count > (pending_ordinals[-1] + 1) * self._slice.stride:
                return False
        return True

    def _iterate_stream(self) -> Iterator[tuple[Table, list[bytes], int, int]]:
        """Yield the stream's tables and values in the order of the slice, each with the range of samples to use."""
        if not self._rotates_stream:
            yield from self._iterate_stream_range(0, ALL)
            return
        count = 0
        with suppress(ShardError):  # The error is raised again below, after the samples before it.
            for table, *_ in self._iterate_stream_range(0, ALL):
                count += len(table)
        first = -self._slice.rotation % max(count, 1)
        try:
            yield from self._iterate_stream_range(first, ALL)
        except ShardError:
            yield from self._iterate_stream_range(0, first)
            raise
        yield from self._iterate_stream_range(0, first)

    def _iterate_stream_range(self, start: int, stop: int) -> Iterator[tuple[Table, list[bytes], int, int]]:
        if start == stop:
            return
        if self._download is None:
            self.close()
        stream, self._download, position = self._download or self._open_stream(), None, 0
        for table, values in stream:
            if position + len(table) > start:
                yield table, values, max(start - position, 0), min(stop - position, len(table))
            del values
            if (position := position + len(table)) >= stop:
                return

    def _read_ranges(
        self, table: Table, blob: Any, member_cache: MemberCache | None = None
    ) -> Iterator[tuple[Keys, LoadResult]]:
        if self._slice.rotation and len(table):
            table = table.take(np.roll(np.arange(len(table)), self._slice.rotation % len(table)))
        indices, keys = self._select_unread(len(table))
        table = table if len(indices) == len(table) else table.take(indices)
        # Lazy columns keep their shard open, and a batch may have samples of very many shards.
        open_blobs, name = self._environment.open_blobs, redact_url(self._url)
        if blob is not None:
            open_blobs[:] = [weakref.ref(blob), *(other for other in open_blobs if other() is not None)]
        allows_lazy_fields = len(open_blobs) <= _MAX_OPEN_SHARDS and not isinstance(blob, FramedBlob)
        settings = self._settings if allows_lazy_fields else replace(self._settings, lazy_stats=None)

        def load(part: Table, part_keys: Keys) -> tuple[Keys, LoadResult]:
            shards, urls = np.zeros(len(part), np.int64), [name] * len(part)
            return part_keys, settings.load(
                part, shards, lambda _: blob, urls, part_keys, is_remote=self.is_remote, member_cache=member_cache
            )

        def create_tasks(load_bytes: int) -> Iterator[Callable[[], tuple[Keys, LoadResult]]]:
            start = 0
            for part in table.split_by_size(load_bytes):
                yield partial(load, part, keys.slice(start, start + len(part)))
                start += len(part)

        sample_size = int(table.sizes.sum()) // max(len(table), 1)
        if self.is_remote:
            budget = max(settings.readahead // INTERLEAVE_COUNT, 2)
            load_bytes = min(CHUNK_BYTES, budget // 2)
            depth = max(budget // max(load_bytes, int(table.sizes.max(initial=0))) - 1, 1)
            depth = settings.limit_prefetch_depth(depth, max(sample_size, CHUNK_BYTES))
            results = prefetch_results(create_tasks(load_bytes), depth)
        else:
            load_bytes = max(choose_chunk_bytes(sample_size), settings.count_lazy_load(table) * sample_size)
            results = (task() for task in create_tasks(load_bytes))
        for part_keys, result in results:
            yield part_keys, self._join(result)

    def _join(self, result: LoadResult) -> LoadResult:
        for joiner in self._environment.joiners:
            sample_indices = get_ordinals(result.chunk.keys.ids) * self._slice.stride + self._slice.start
            joiner.add_fields(result, np.full(len(sample_indices), self._slice.shard), sample_indices)
        return result

    def _select_unread(self, count: int) -> tuple[np.ndarray, Keys]:
        """Return the indices and keys of the samples to emit among the shard's next `count`."""
        shard_slice, environment, first = self._slice, self._environment, self._sample_count
        self._sample_count += count
        start = first + (shard_slice.start - first) % shard_slice.stride
        sample_indices = np.arange(start, self._sample_count, shard_slice.stride)
        was_read = self._progress.is_read(shard_slice.partition, sample_indices // shard_slice.stride)
        if shard_slice.earlier:
            was_read |= shard_slice.was_read_earlier(sample_indices)
        sample_indices = sample_indices[~was_read]
        partition = environment.first_partition + shard_slice.partition
        ids = create_ids(environment.worker, partition, sample_indices // shard_slice.stride)
        return sample_indices - first, Keys.create(ids, environment.origin)
