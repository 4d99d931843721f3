"""Random access to the samples of indexed shards."""

import resource
import threading
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.blob import Blob
from streamshard.storage.store import Storage
from streamshard.storage.urls import is_local, redact_url
from streamshard.tar.catalog import Catalog
from streamshard.tar.frames import FramedBlob, Frames
from streamshard.tar.index import (
    FIRST_READ_SIZE,
    FRAME_ENTRY_SIZE,
    IndexHeader,
    RowLayout,
    create_damaged_index_error,
    parse_header,
    unpack_frames,
    unpack_rows,
)
from streamshard.tar.ranges import RangeRequest, read_ranges
from streamshard.tar.table import Table, concatenate_ranges, find_run_boundaries, get_sort_order

_INDEX_CACHE_BYTES = 16 << 20
"""One reader's budget for rows, and again for frame tables; four times this for remote shards."""


@dataclass(frozen=True)
class _Index:
    header: IndexHeader
    layout: int
    rows: np.ndarray | None
    """All rows, if they are cached."""
    frames: Frames | None
    """All frames of a compressed shard, if they are cached."""


class IndexedShards:
    """Opens shards and indexes on demand, and keeps a bounded number of files open.

    Args:
        catalog: The shards.
        storage: The storage settings.
        share: The fraction of the dataset that this reader expects to read. A remote index is fetched whole only if it
            is small compared with that fraction of its shard.
    """

    def __init__(self, catalog: Catalog, storage: Storage, share: float = 1.0) -> None:
        self._catalog = catalog
        self._storage = storage
        self._share = share
        self._indexes: dict[int, _Index] = {}
        self._layouts: dict[RowLayout, int] = {}
        self._cached_bytes: Counter[str] = Counter()
        self._loading: dict[int, threading.Event] = {}
        self._open_blobs: dict[int, Blob] = {}
        self._open_local_shards: deque[int] = deque()
        file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_open_files = 1024 if file_limit < 0 else max(min(file_limit // 8, 1024), 2)
        self._lock = threading.Lock()

    def open_blob(self, shard: int) -> Blob:
        """Return the tar of the shard with number `shard`. A compressed one is decompressed as it is read."""
        tar_size, file = self._get_index(shard).header.tar_size, self._open_file(shard)
        return FramedBlob(file, tar_size, partial(self._find_frames, shard)) if tar_size else file

    def _open_file(self, shard: int) -> Blob:
        """Return the file of the shard with number `shard`, or for `~shard` its index."""
        with self._lock:
            blob = self._open_blobs.get(shard)
            if blob is None:
                url = self._catalog.urls[shard if shard >= 0 else ~shard]
                if shard < 0:
                    url = self._storage.get_index_url(url) or ""
                blob = self._open_blobs[shard] = self._storage.open(url)
                # A remote blob holds no file, and remembers the version that it is pinned to.
                if is_local(blob.name):
                    self._open_local_shards.append(shard)
                    if len(self._open_local_shards) > self._max_open_files:
                        del self._open_blobs[self._open_local_shards.popleft()]  # It is closed when no thread uses it.
            return blob

    def close(self) -> None:
        """Close all open shards and indexes."""
        with self._lock:
            self._open_local_shards.clear()
            while self._open_blobs:
                self._open_blobs.popitem()[1].close()

    def read_table(self, shards: np.ndarray, ordinals: np.ndarray) -> Table:
        """Return the table of the samples with numbers `ordinals` in `shards`, in the given order."""
        order = get_sort_order(shards, ordinals)
        shards, ordinals, request_indices = shards[order], ordinals[order], np.arange(len(shards))[order]
        edges = find_run_boundaries(shards)
        distinct_shards = shards[edges[:-1]].tolist()
        while unloaded := [shard for shard in distinct_shards if shard not in self._indexes]:
            self._load_or_wait(unloaded)
        indexes = [self._indexes[shard] for shard in distinct_shards]
        rows = self._read_rows(distinct_shards, indexes, edges.tolist(), ordinals)
        counts = edges[1:] - edges[:-1]
        ends = np.array([index.header.end for index in indexes]).repeat(counts)
        digests = np.array([index.header.digest for index in indexes], np.uint64).repeat(counts)
        groups: dict[int, list[int]] = {}
        for position, index in enumerate(indexes):
            groups.setdefault(index.layout, []).append(position)
        tables, output_indices = [], []
        for group in groups.values():
            samples = concatenate_ranges(edges[group], counts[group]) if len(groups) > 1 else np.arange(len(shards))
            data = b"".join([rows[position] for position in group])
            layout = indexes[group[0]].header.layout
            table, damaged = unpack_rows(data, layout, ordinals[samples], ends[samples], digests[samples])
            if damaged.any():
                raise create_damaged_index_error(self._get_name(shards[samples[damaged.argmax()]]))
            tables.append(table)
            output_indices.append(request_indices[samples])
        table = Table.concatenate(tables)
        if any(index.header.block_slot_count for index in indexes):
            table = replace(table, read_block_checksums=self.read_block_checksums)
        if len(tables) == 1 and isinstance(order, slice):
            return table
        inverse_order = np.empty_like(request_indices)
        inverse_order[np.concatenate(output_indices)] = np.arange(len(inverse_order))
        return table.take(inverse_order)

    def read_shard_table(self, shard: int) -> Table:
        """Return the table of all samples of the shard with number `shard`."""
        assert self._catalog.counts is not None
        count = int(self._catalog.counts[shard])
        return self.read_table(np.full(count, shard), np.arange(count)) if count else Table.concatenate([])

    def read_block_checksums(self, shard: int, first_slot: int, count: int) -> np.ndarray:
        """Return `count` checksums from `first_slot` of the block table of `shard`, or none for a version 1 index."""
        header = self._get_index(shard).header
        if header.version == 1:
            return np.empty(0, np.uint64)
        data = self._open_file(~shard).read(header.block_table_offset + 8 * first_slot, 8 * count)
        if len(data) != 8 * count:
            raise create_damaged_index_error(self._get_name(shard))
        return np.frombuffer(data, "<u8")

    def check_tables(self, shard: int) -> None:
        """Raise `ShardError` if the frame table or the block table in the index of `shard` is damaged."""
        header = self._get_index(shard).header
        size = header.block_table_offset + 8 * header.block_slot_count - header.rows_end
        if size and xxh3_64_intdigest(self._open_file(~shard).read(header.rows_end, size)) != header.tables_hash:
            raise create_damaged_index_error(self._get_name(shard))

    def _get_index(self, shard: int) -> _Index:
        while shard not in self._indexes:
            self._load_or_wait([shard])
        return self._indexes[shard]

    def _find_frames(self, shard: int, start: int, stop: int) -> Frames:
        index = self._indexes[shard]
        if index.frames is not None:
            return index.frames
        entries = index.header.find_frame_entries(start, stop)
        offset = index.header.rows_end + FRAME_ENTRY_SIZE * entries.start
        data = self._open_file(~shard).read(offset, FRAME_ENTRY_SIZE * len(entries))
        return unpack_frames(data, entries, index.header, self._get_name(shard))

    def _get_name(self, shard: int) -> str:
        return redact_url(self._catalog.urls[shard])

    def _read_rows(self, shards: list[int], indexes: list[_Index], edges: list[int], ordinals: np.ndarray) -> list[Any]:
        row_data: list[Any] = []
        unread = []
        for index, first, last in zip(indexes, edges, edges[1:]):
            if index.rows is None:
                unread.append(len(row_data))
            row_data.append(b"" if index.rows is None else index.rows.take(ordinals[first:last], axis=0))
        if not unread:
            return row_data
        breaks = np.ones(len(ordinals) + 1, bool)
        breaks[1:-1] = ordinals[1:] != ordinals[:-1] + 1
        breaks[edges] = True
        runs = breaks.nonzero()[0]
        shard_run_edges = runs.searchsorted(edges)
        row_geometry = np.array([(index.header.rows_offset, index.header.layout.size) for index in indexes])
        rows_offsets, widths = row_geometry.repeat(shard_run_edges[1:] - shard_run_edges[:-1], axis=0).T
        offsets, sizes = (
            (rows_offsets + ordinals[runs[:-1]] * widths).tolist(),
            ((runs[1:] - runs[:-1]) * widths).tolist(),
        )
        spans = [slice(*shard_run_edges[position : position + 2].tolist()) for position in unread]
        parts = iter(
            read_ranges(
                (self._open_file(~shards[index_position]), offsets[span], sizes[span])
                for index_position, span in zip(unread, spans)
            )
        )
        for position, span in zip(unread, spans):
            row_data[position] = b"".join(islice(parts, span.stop - span.start))
            if (
                len(row_data[position])
                != (edges[position + 1] - edges[position]) * indexes[position].header.layout.size
            ):
                raise create_damaged_index_error(self._get_name(shards[position]))
        return row_data

    def _load_or_wait(self, shards: list[int]) -> None:
        """Load the indexes of `shards`. If several prefetch threads need one, only the first fetches it."""
        done = threading.Event()
        with self._lock:
            events = {shard: self._loading.setdefault(shard, done) for shard in shards if shard not in self._indexes}
        claimed_shards = [shard for shard, event in events.items() if event is done]
        try:
            self._load_indexes(claimed_shards)
        finally:
            with self._lock:
                for shard in claimed_shards:
                    del self._loading[shard]
            done.set()
        for event in set(events.values()):
            event.wait()

    def _load_indexes(self, shards: list[int]) -> None:
        """Read the index headers of `shards`, and check that each matches its shard."""
        try:
            heads = read_ranges((self._open_file(~shard), [0], [FIRST_READ_SIZE]) for shard in shards)
        except MissingShardError as error:
            raise MissingShardError(f"{error} If only the index is missing, run `streamshard index`.") from None
        headers = [self._parse_header(shard, head) for shard, head in zip(shards, heads)]
        cached_ranges = [self._choose_cached_range(header) for header in headers]

        def create_requests() -> Iterator[RangeRequest]:
            for shard, header, head, (start, stop) in zip(shards, headers, heads, cached_ranges):
                yield self._open_file(shard), [header.probe_range[0]], [header.probe_range[1]]
                if max(len(head), start) < stop:
                    yield self._open_file(~shard), [start], [stop - start]

        parts = iter(read_ranges(create_requests()))
        for shard, header, head, (start, stop) in zip(shards, headers, heads, cached_ranges):
            header.check_shard(self._open_file(shard), next(parts))
            data = next(parts) if max(len(head), start) < stop else head[start:stop]
            if len(data) != stop - start:
                raise create_damaged_index_error(self._get_name(shard))
            rows = frames = None
            if start == header.rows_offset:
                rows = np.ndarray((header.count, header.layout.size), np.uint8, data)
            if stop > header.rows_end:
                entries = range(header.frame_entry_count)
                frames = unpack_frames(data[header.rows_end - start :], entries, header, self._get_name(shard))
            with self._lock:
                layout_number = self._layouts.setdefault(header.layout, len(self._layouts))
                self._indexes[shard] = _Index(header, layout_number, rows, frames)

    def _parse_header(self, shard: int, head: bytes) -> IndexHeader:
        header = parse_header(
            head, lambda index_position, size: self._open_file(~shard).read(index_position, size), self._get_name(shard)
        )
        counts, digests = self._catalog.counts, self._catalog.digests
        if (
            counts is not None
            and digests is not None
            and (header.count, header.digest) != (counts[shard], digests[shard])
        ):
            raise ShardError(
                f"{self._get_name(shard)} was replaced after the dataset was opened, or after its manifest was "
                "written. Run `streamshard index` on the dataset, and open it again."
            )
        return header

    def _choose_cached_range(self, header: IndexHeader) -> tuple[int, int]:
        """Return the start and stop offset of what to cache of an index: its rows, its frame table, both or nothing."""
        caches_rows = self._reserve_cache("rows", header.rows_end, header)
        caches_frames = self._reserve_cache("frames", header.block_table_offset - header.rows_end, header)
        start = header.rows_offset if caches_rows else header.rows_end
        return start, header.block_table_offset if caches_frames else header.rows_end

    def _reserve_cache(self, budget_name: str, size: int, header: IndexHeader) -> bool:
        """Reserve `size` bytes for a part of the index with `header`, and return whether it should be cached."""
        is_remote, tar_size = self._catalog.remote, header.tar_size or header.shard_size
        is_cheap = not is_remote or size <= max(FIRST_READ_SIZE, 0.08 * self._share * tar_size)
        if not is_cheap or self._cached_bytes[budget_name] + size > _INDEX_CACHE_BYTES * (4 if is_remote else 1):
            return False
        self._cached_bytes[budget_name] += size
        return True
