"""The source that partitions whole or sliced shards among the readers, and reads each from start to end."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from streamshard.errors import ShardError
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.order.ids import make_relative
from streamshard.order.partitioning import Layout
from streamshard.order.progress import ALL, Progress
from streamshard.order.shard_order import NO_SHARD, ShardOrder, ShardSlice
from streamshard.pipeline.chunks import Chunk, concatenate_chunks
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys
from streamshard.sources.interleave import ReaderGroup, read_groups, scan_tiny_shards
from streamshard.sources.join import JoinedShards, Joiner
from streamshard.sources.reading import ReadSettings
from streamshard.sources.shard_list import ShardList
from streamshard.sources.shard_reader import INTERLEAVE_COUNT, ReaderEnvironment, ShardReader
from streamshard.sources.shard_source import ShardListSource
from streamshard.sources.source import Assignment, PartitionedSource, PartitionedStream
from streamshard.storage.urls import is_local, is_stream_url, redact_url
from streamshard.tar.catalog import Catalog
from streamshard.tar.index import is_plain_tar
from streamshard.tar.sidecars import DeclaredCounts, find_declared_counts

_PROBE_SIZE = 4096


class SequentialStream(PartitionedStream["SequentialSource"]):
    def read_chunks(self, progress: Progress) -> Generator[tuple[range, Chunk]]:
        return self._read(self.context, self.assignment, progress)

    def fetch(self, requests: Sequence[tuple[Assignment, Keys]]) -> Chunk:
        context, chunks = replace(self.context, declared_counts=None), []
        for assignment, keys in requests:
            first_partition = self.stage.get_first_partition(assignment.layout, context.repetition)
            progress = Progress(ALL, pending_ids=np.sort(make_relative(keys.ids, first_partition)))
            chunk = concatenate_chunks(chunk for _, chunk in self._read(context, assignment, progress))
            chunks.append(chunk.take(np.argsort(chunk.keys.ids)))
        return concatenate_chunks(chunks)

    def _read(self, context: Context, assignment: Assignment, progress: Progress) -> Generator[tuple[range, Chunk]]:
        source = self.stage
        with ExitStack() as stack:
            environment = ReaderEnvironment(
                source.settings.bind(context),
                context,
                assignment.origin,
                assignment.reader.worker,
                source.get_first_partition(assignment.layout, context.repetition),
                [stack.enter_context(closing(Joiner(joined, source.settings))) for joined in source.joins],
                source.catalog.indexed,
                source.choose_interleave_count(context),
            )
            groups = scan_tiny_shards(self._create_readers(assignment, progress, environment))
            yield from read_groups(groups, max_empty_count=20 * len(source.catalog.urls) + 100)

    def _create_readers(
        self, assignment: Assignment, progress: Progress, environment: ReaderEnvironment
    ) -> Iterator[ReaderGroup]:
        source, context = self.stage, self.context
        is_reseeded = source.is_infinite and context.repetition
        order = replace(
            source.order, seed=derive_seed(context.seed, context.repetition) if is_reseeded else context.seed
        )
        groups = order.iterate_groups(
            assignment.layout,
            assignment.reader,
            context.order_epoch,
            context.repetition,
            environment.interleave_count,
            assignment.history,
            progress.first_unfinished,
        )
        is_rotated = source.is_shuffled and context.is_truncated
        first_shards = self._get_first_shards(order, assignment) if is_rotated else None

        def create_reader(shard_slice: ShardSlice) -> ShardReader:
            url = source.catalog.urls[shard_slice.shard]
            if not is_rotated:
                return ShardReader(url, shard_slice, progress, environment)
            visit = (*assignment.reader, shard_slice.partition) if source.is_infinite else (context.repetition,)
            rotation = derive_seed(
                context.seed, context.order_epoch, purposes.SHARD_ROTATION, shard_slice.shard, *visit
            )
            is_first = first_shards is not None and (
                shard_slice.partition == 0 if source.is_infinite else shard_slice.shard in first_shards
            )
            return ShardReader(
                url, shard_slice._replace(rotation=rotation), progress, environment, rotates_stream=is_first
            )

        for group in takewhile(lambda group: progress.has_remaining_from(group[0].partition), groups):
            unread = [item for item in group if item.shard != NO_SHARD and not progress.is_finished(item.partition)]
            if unread:
                yield range(group[0].partition, group[-1].partition + 1), list(map(create_reader, unread))

    def _get_first_shards(self, order: ShardOrder, assignment: Assignment) -> set[int] | None:
        """Return the shards with which the readers begin the epoch, or None if those are not entered at random.

        Entering a stream at a random sample takes up to two more reads of it, so no other stream is rotated.
        """
        context = self.context
        if not self.stage.rotates_streams or context.repetition or not context.order_epoch:
            return None
        return set() if self.stage.is_infinite else order.get_first_shards(context.order_epoch, assignment.first_layout)


class SequentialSource(ShardListSource, PartitionedSource):
    stream_type = SequentialStream
    reads_shards = True
    rotates_streams = True

    def __init__(
        self, shard_list: ShardList, seed: int, catalog: Catalog, settings: ReadSettings, joins: list[JoinedShards]
    ) -> None:
        super().__init__(shard_list, seed)
        if shard_list.selects_samples:
            raise ShardError(
                f"sampler, subset and where need an index for every shard, such as {redact_url(catalog.urls[0])}. "
                "Run `streamshard index` on them; they must be uncompressed or seekable zstd."
            )
        self.catalog, self.settings, self.joins = catalog, settings, joins
        self.order = shard_list.create_shard_order(settings.storage, seed)
        self.uses_global_rng = settings.member_filter is not None

    def compute_fingerprint(self) -> str:
        joined = [joined.catalog.fingerprint for joined in self.joins]
        settings = (self.shard_list.split, self.is_shuffled, self.shard_list.node_affinity)
        text = f"{purposes.SEQUENTIAL_FINGERPRINT}/{self.catalog.fingerprint}/{joined}/{settings}"
        return xxh3_64_hexdigest(text.encode() + self.order.weights.tobytes())

    def describe_data(self) -> dict[str, Any]:
        return {"indexed": self.catalog.indexed, "shard count": len(self.catalog.urls), **super().describe_data()}

    def probe_content(self) -> str | None:
        return self._content_hash

    @cached_property
    def _content_hash(self) -> str | None:
        url = self.catalog.urls[0]
        if self.catalog.indexed or is_local(url) or is_stream_url(url):
            return None
        storage = replace(self.settings.storage, cache_dir=None)
        with suppress(ShardError, OSError), storage.open(url) as blob, blob.stream() as stream:
            return xxh3_64_hexdigest(f"{blob.size}/".encode() + stream.read(_PROBE_SIZE))
        return None

    def count_partitions(self, layout: Layout) -> int:
        return self.order.count_partitions(layout)

    def get_first_partition(self, layout: Layout, repetition: int) -> int:
        return 0 if self.is_infinite else super().get_first_partition(layout, repetition)

    @cached_property
    def _is_read_by_range(self) -> bool:
        if self.catalog.indexed or self.catalog.remote:
            return self.catalog.indexed
        with suppress(ShardError), self.settings.storage.open(self.catalog.urls[0]) as blob:
            return is_plain_tar(blob)
        return False

    def choose_interleave_count(self, context: Context) -> int:
        # Under a domain split, each open shard would keep a part in memory.
        if not self.is_shuffled or self.settings.domain is not None:
            return 1
        # A truncated epoch would see only the beginnings of streams that it interleaves.
        return INTERLEAVE_COUNT if not context.is_truncated or self._is_read_by_range else 1

    def find_declared_counts(self) -> DeclaredCounts | None:
        if self.settings.may_skip or self.settings.member_filter is not None:
            return None
        if self.catalog.counts is not None:
            return DeclaredCounts(self.catalog.counts.tolist(), ["its index"] * len(self.catalog.urls))
        return find_declared_counts(self.catalog.urls, self.settings.storage)
