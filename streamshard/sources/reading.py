"""From members to chunks of samples: what the sources of indexed and of unindexed shards share."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
from xxhash import xxh3_64_intdigest

from streamshard.domain.parts import PartReader, create_unskippable_error
from streamshard.domain.split import DomainSplit
from streamshard.errors import ShardError
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.order.ids import NO_IDS
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, Columns
from streamshard.pipeline.context import Context
from streamshard.pipeline.handlers import Handler, reraise_exception
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.lazy_columns import (
    READ_STAGE_NAME,
    LazyBytesColumn,
    TimedOrigin,
    compute_unread_sizes,
    find_large_fields,
)
from streamshard.pipeline.member_files import find_unread_members
from streamshard.pipeline.rng import is_main_thread, seed_global_rng
from streamshard.pipeline.stats import Stats
from streamshard.sources.members import DownloadedChunk, create_sample_chunk
from streamshard.storage.blob import Blob
from streamshard.storage.local import LocalBlob
from streamshard.storage.process import run_task, start_daemon_thread
from streamshard.storage.store import Storage
from streamshard.tar.fetch import fetch_members
from streamshard.tar.lazy_members import create_member_rows
from streamshard.tar.member_cache import MemberCache
from streamshard.tar.records import encode_name
from streamshard.tar.table import Table, find_run_boundaries

CHUNK_BYTES = 2 << 20
"""How much of a local shard is processed at once: enough to amortize numpy's overhead, and still within the cache."""
_MAX_CHUNK_BYTES = 8 << 20
_MAX_LAZY_CHUNK_BYTES = 32 << 20
_MAX_LAZY_LOAD_BYTES = 256 << 20
"""Every header of a load is read before its first sample is emitted, and a disk may fetch all of its data."""
MAX_CONCURRENT_LOADS = 16


def choose_chunk_bytes(sample_size: int) -> int:
    """Large samples need a larger chunk to amortize the overhead over enough of them."""
    return min(max(CHUNK_BYTES, 128 * sample_size), _MAX_CHUNK_BYTES)


@dataclass(frozen=True)
class MemberFilter:
    """webdataset's `rename_files` and `select_files`, applied in that order."""

    select: Callable[[str], object] | None
    rename: Callable[[str], str] | None
    seed: int = 0
    """Is combined with each name, because a name may be filtered several times and by several readers."""

    def __call__(self, name: str) -> str | None:
        if is_main_thread():
            seed_global_rng(xxh3_64_intdigest(encode_name(name), self.seed))
        name = self.rename(name) if self.rename else name
        return name if self.select is None or self.select(name) else None


@dataclass
class LoadResult:
    """Samples that have been read, and the errors of others."""

    chunk: Chunk
    byte_count: int = 0
    errors: list[tuple[ShardError, int]] = field(default_factory=list)
    """Each with the number of samples that it affects, or 0 for the unknown rest of a shard."""


class StopRequested(Exception):
    """An error handler has asked to end the iteration."""


@dataclass(frozen=True)
class ReadSettings:
    storage: Storage = field(default_factory=Storage)
    handler: Handler = reraise_exception
    member_filter: MemberFilter | None = None
    readahead: int = 192 << 20
    """The bytes of samples that one reader may read ahead from remote, indexed shards."""
    selected_fields: tuple[tuple[str, ...], ...] | None = None
    """The only fields that later stages use, each as its alternatives."""
    accepts_file: Callable[[str], bool] | None = None
    """Whether the stage that first uses a field reads it as a file, in which case a large member stays unread."""
    domain: DomainSplit | None = None
    lazy_stats: Stats | None = None
    """Set by `bind` where large local fields may stay unread until they are needed. Their time is recorded here."""
    part_reader: PartReader | None = None
    """Set by `bind` under a domain split."""

    @property
    def may_skip(self) -> bool:
        return self.handler is not reraise_exception and self.domain is None

    def bind(self, context: Context) -> ReadSettings:
        """Return the settings for one repetition of one reader."""
        settings = self
        if self.member_filter is not None:
            seed = derive_seed(context.seed, context.order_epoch, context.repetition, purposes.MEMBER_FILTER)
            settings = replace(settings, member_filter=replace(self.member_filter, seed=seed))
        if self.domain is None:
            return replace(settings, lazy_stats=None if self.may_skip else context.stats)
        seed = derive_seed(context.seed, purposes.DOMAIN_WINDOW, context.epoch, context.repetition)
        reader = PartReader(self.domain, seed, seeds_by_id=context.is_infinite, is_version1=context.options.is_version1)
        return replace(settings, part_reader=reader)

    def limit_prefetch_depth(self, depth: int, load_bytes: int) -> int:
        """Return how many remote loads run ahead. A part of a domain split may be too large for even one."""
        if self.domain is None:
            return depth
        return min(self.readahead * self.domain.coordinates.group_size // max(load_bytes, 1), MAX_CONCURRENT_LOADS)

    def load(
        self,
        table: Table,
        shards: np.ndarray,
        get_blob: Callable[[int], Blob],
        urls: list[str],
        keys: Keys,
        *,
        is_remote: bool,
        member_cache: MemberCache | None = None,
    ) -> LoadResult:
        """Read a table's samples by range. `shards`, `urls` and `keys` have an entry for each sample."""
        full_table, table = table, self._project(table)
        byte_count = int(table.sizes.sum())
        if member_cache is not None and (values := member_cache.values(table.offsets)) is not None:
            return LoadResult(create_sample_chunk(table, values, urls, keys), byte_count)
        lazy_fields = [] if is_remote else self._find_lazy_fields(table)
        index_parts = [np.arange(index, len(table.sizes), table.bounds[1]) for index in lazy_fields]
        unread_members = []
        if self.accepts_file is not None and self.lazy_stats is not None:
            unread_members = find_unread_members(table, shards, get_blob, self.accepts_file)
        if unread_members:
            index_parts.append(np.array([member.member_index for member in unread_members]))
        lazy_members = np.concatenate(index_parts) if index_parts else None
        if self.part_reader is None:
            fetched = fetch_members(
                table, shards, get_blob, remote=is_remote, lazy_members=lazy_members, member_cache=member_cache
            )
        else:
            fields = {table.names[index] for index in table.fields.tolist()}
            fetched, byte_count = self.part_reader.fetch_parts(
                full_table, shards, get_blob, keys.ids, fields, remote=is_remote
            )
        for member in unread_members:
            fetched.values[member.member_index] = member
        chunk = (DownloadedChunk if is_remote else create_sample_chunk)(table, fetched.values, urls, keys)
        if lazy_fields:
            assert isinstance(chunk, Columns) and lazy_members is not None and self.lazy_stats is not None
            origin = TimedOrigin(table, cast(Callable[[int], LocalBlob], get_blob), self.lazy_stats)
            rows = create_member_rows(table, shards, lazy_members, fetched.hashes)
            rows = rows[: len(lazy_fields) * len(table)].reshape(len(lazy_fields), len(table), -1)
            for index, field_rows in zip(lazy_fields, rows):  # The key and the URL are the first two columns.
                chunk.values[2 + index] = LazyBytesColumn([origin] * len(table), field_rows)
        if fetched.errors:
            chunk = chunk.take(np.delete(np.arange(len(chunk)), list(fetched.errors)))
        return LoadResult(chunk, byte_count, [(error, 1) for _, error in sorted(fetched.errors.items())])

    def count_lazy_load(self, table: Table) -> int:
        """Return how many of these local samples may be loaded at once because their large fields stay unread, or 0."""
        lazy_fields = self._find_lazy_fields(table)
        if not lazy_fields:
            return 0
        sizes = table.sizes.reshape(len(table), -1).sum(axis=0)
        total_bytes = int(sizes.sum())
        eager_bytes = total_bytes - int(sizes[lazy_fields].sum())
        return min(CHUNK_BYTES * len(table) // max(eager_bytes, 1), _MAX_LAZY_LOAD_BYTES * len(table) // total_bytes)

    def _find_lazy_fields(self, table: Table) -> list[int]:
        """Return the indices, among the common fields, of those that become lazy columns."""
        indices = [] if self.lazy_stats is None else find_large_fields(table)
        if self.accepts_file is None or table.common_fields is None:
            return indices
        return [index for index in indices if not self.accepts_file(table.common_fields[index])]

    def _project(self, table: Table) -> Table:
        if self.selected_fields is None:
            return table
        matches = [[name in alternatives for name in table.names] for alternatives in self.selected_fields]
        keep_mask = np.any(matches, axis=0)
        # Where a field is missing, the error must list all fields that are present.
        return table if keep_mask.all() or not all(map(any, matches)) else table.filter_members(keep_mask[table.fields])

    def handle_errors(self, result: LoadResult, stats: Stats, requested_ids: np.ndarray = NO_IDS) -> Iterator[Chunk]:
        """Pass the errors to the handler, and yield the samples that were read."""
        chunk, is_stopped = result.chunk, False
        for error, count in result.errors:
            if self.domain is not None and self.handler is not reraise_exception:
                raise create_unskippable_error(error) from error
            if is_stopped := not self.handler(error):
                if len(lost_ids := np.setdiff1d(requested_ids, chunk.keys.ids)):
                    chunk = chunk.slice(0, int(chunk.keys.ids.searchsorted(lost_ids[0])))
                break
            stats.record_skip(READ_STAGE_NAME, "damaged sample" if count else "rest of a shard", count=count or 1)
        stats.samples += len(chunk)
        stats.bytes += result.byte_count
        parts, result.chunk = _split_chunk(chunk, result.byte_count), EMPTY_CHUNK
        del chunk
        yield from parts
        if is_stopped:
            raise StopRequested


def _split_chunk(chunk: Chunk, byte_count: int) -> Iterator[Chunk]:
    """Split a chunk, read or not, into parts that later stages can keep in memory. Each is released after its use."""
    if isinstance(chunk, DownloadedChunk) and len(chunk):
        yield from chunk.drain(choose_chunk_bytes(byte_count // len(chunk)))
        return
    parts = deque([chunk] if len(chunk) else [])
    if len(chunk) > 1 and byte_count > _MAX_CHUNK_BYTES:
        sizes = compute_unread_sizes(chunk)
        ends = np.arange(1, len(chunk) + 1) * (byte_count // len(chunk)) if sizes is None else sizes.cumsum()
        boundaries = find_run_boundaries(
            (ends - 1) // (_MAX_CHUNK_BYTES if sizes is None else _MAX_LAZY_CHUNK_BYTES)
        ).tolist()
        parts = deque(map(chunk.slice, boundaries, boundaries[1:]))
    del chunk
    while parts:
        yield parts.popleft()


def prefetch_results[T](tasks: Iterable[Callable[[], T]], depth: int) -> Iterator[T]:
    """Yield the results of `tasks` in order, with up to `depth` of them running ahead in threads."""
    futures: deque[Future[T]] = deque()
    for task in tasks:
        futures.append(Future())
        # The storage's pool could deadlock, as these tasks wait for it. Daemons let an abandoned epoch exit.
        start_daemon_thread("streamshard-read", run_task, futures[-1], task)
        if len(futures) > depth:
            yield futures.popleft().result()
    while futures:
        yield futures.popleft().result()
