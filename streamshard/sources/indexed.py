"""The source of indexed shards, which reads in any order and from any position."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_64

from streamshard.errors import ShardError
from streamshard.order import purposes, sample_order
from streamshard.order.hashing import derive_seed
from streamshard.order.ids import create_ids, get_ordinals
from streamshard.order.partitioning import INFINITE, Blocks, Partitioning
from streamshard.order.progress import Progress
from streamshard.order.remainder import RemainderPartitioning, check_ordinals
from streamshard.order.sample_order import Order
from streamshard.pipeline.chunks import Chunk, concatenate_chunks
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys
from streamshard.sources.fetcher import Fetcher
from streamshard.sources.join import JoinedShards
from streamshard.sources.reading import (
    MAX_CONCURRENT_LOADS,
    ReadSettings,
    StopRequested,
    choose_chunk_bytes,
    prefetch_results,
)
from streamshard.sources.sampler import SamplerResult, SeededSampler
from streamshard.sources.shard_list import ShardList
from streamshard.sources.shard_source import ShardListSource
from streamshard.sources.source import Assignment, PartitionedSource, PartitionedStream, iterate_ordinal_ranges
from streamshard.stages.sample_stage import MAX_CONSECUTIVE_DROPS
from streamshard.tar.catalog import Catalog

_LOOKUP_SIZE = 4096
"""How many samples are looked up in the indexes together."""
_HASHED_POSITION_COUNT = 1 << 16
_REMOTE_LOAD_BYTES = 8 << 20


class IndexedStream(PartitionedStream["IndexedSource"]):
    def create_locator(self, assignment: Assignment) -> tuple[Order, int]:
        """Return a function from the reader's ordinals to positions in the catalog, and the reader's sample count."""
        remainder, order = self.stage.partition(assignment), self.stage.create_order(self.context, assignment)
        count = remainder.partitioning.count_samples(assignment.reader)
        return lambda ordinals: order(remainder.compute_positions(assignment.reader, ordinals)), count

    def create_keys(self, ordinals: np.ndarray) -> Keys:
        ids = create_ids(self.assignment.reader.worker, self.context.repetition, ordinals)
        return Keys.create(ids, self.assignment.origin)

    def _open_fetcher(self, share: float) -> tuple[ReadSettings, closing[Fetcher]]:
        settings = self.stage.settings.bind(self.context)
        return settings, closing(Fetcher(self.stage.catalog, settings, self.stage.joins, share))

    def _choose_load_size(self) -> tuple[int, int]:
        """Return how many samples are read at once, and the multiple of that which is looked up at once."""
        catalog, assignment = self.stage.catalog, self.assignment
        window_size = self.stage.partition(assignment).partitioning.compute_window_size(assignment.reader)
        load_bytes = _REMOTE_LOAD_BYTES if catalog.remote else choose_chunk_bytes(catalog.sample_size)
        load_size = window_size * max(load_bytes // (window_size * catalog.sample_size), 1)
        if not catalog.remote:
            return load_size, load_size * max(max(_LOOKUP_SIZE, 4 * window_size) // load_size, 1)
        # One load is in use while another is downloaded.
        load_size = min(load_size, max(self.stage.settings.readahead // (2 * catalog.sample_memory_size), 1))
        return load_size, load_size

    def read_chunks(self, progress: Progress) -> Generator[tuple[range, Chunk]]:
        catalog, (locate, count) = self.stage.catalog, self.create_locator(self.assignment)
        check_ordinals(progress.get_remaining(0)[0], count)
        load_size, lookup_size = self._choose_load_size()
        ordinal_ranges = iterate_ordinal_ranges(progress, count, lookup_size, load_size)
        requests = ((self.create_keys(ordinals), locate(ordinals)) for ordinals in ordinal_ranges)
        settings, opened_fetcher = self._open_fetcher(1 / self.assignment.layout.reader_count)
        with opened_fetcher as fetcher, suppress(StopRequested):
            if catalog.remote:
                load_bytes = load_size * catalog.sample_memory_size
                depth = min(max(settings.readahead // load_bytes - 1, 1), MAX_CONCURRENT_LOADS)
                tasks = (partial(fetcher.load_all, *request) for request in requests)
                results = prefetch_results(tasks, settings.limit_prefetch_depth(depth, load_bytes))
            else:
                results = (result for request in requests for result in fetcher.load_in_parts(*request, load_size))
            lost_count = 0
            for keys, result in results:
                lost_count = 0 if len(result.chunk) else lost_count + len(keys)
                for chunk in settings.handle_errors(result, self.context.stats, keys.ids):
                    yield range(1), chunk
                    del chunk
                if self.stage.is_infinite and lost_count > MAX_CONSECUTIVE_DROPS:
                    raise ShardError(f"The pipeline would never emit a sample. The last error: {result.errors[-1][0]}")

    def fetch(self, requests: Sequence[tuple[Assignment, Keys]]) -> Chunk:
        settings, opened_fetcher = self._open_fetcher(0.0)
        with opened_fetcher as fetcher, suppress(StopRequested):
            return concatenate_chunks(self._fetch_chunks(requests, settings, fetcher))
        return concatenate_chunks(())

    def _fetch_chunks(
        self, requests: Sequence[tuple[Assignment, Keys]], settings: ReadSettings, fetcher: Fetcher
    ) -> Iterator[Chunk]:
        for assignment, keys in requests:
            (locate, count), ordinals = self.create_locator(assignment), get_ordinals(keys.ids)
            check_ordinals(ordinals, count)
            _, result = fetcher.load_all(keys, locate(ordinals))
            yield from settings.handle_errors(result, self.context.stats, keys.ids)


class IndexedSource(ShardListSource, PartitionedSource):
    stream_type = IndexedStream
    reads_shards = True

    def __init__(
        self,
        shard_list: ShardList,
        seed: int,
        catalog: Catalog,
        settings: ReadSettings,
        joins: list[JoinedShards],
        *,
        has_buffer: bool,
    ) -> None:
        super().__init__(shard_list, seed)
        self.catalog, self.settings, self.joins, self.has_buffer = catalog, settings, joins, has_buffer
        self.subset = shard_list.get_subset(catalog, settings.storage)
        self.size = catalog.total if self.subset is None else len(self.subset)
        self.sampler = None if shard_list.sampler is None else SeededSampler(shard_list.sampler, self.size, seed)
        self.weights = shard_list.get_weights(settings.storage)
        self.position_count = (
            INFINITE if self.is_infinite else self.size if self.sampler is None else self.sampler.count
        )
        self.total = None if settings.may_skip else self.position_count
        self.is_fully_mixed = self.is_shuffled and self.sampler is None and shard_list.split != "slice"
        """The order is random over the whole dataset, so that a shuffle buffer has nothing to add."""

    def compute_fingerprint(self) -> str:
        settings = (self.shard_list.split, self.is_shuffled, self.position_count, self.shard_list.node_affinity)
        joined = [joined.catalog.fingerprint for joined in self.joins]
        text = f"{purposes.INDEXED_FINGERPRINT}/{self.catalog.fingerprint}/{joined}/{settings}/{self.sampler is None}"
        digest = xxh3_64(text.encode() + self.weights.tobytes())
        if self.subset is not None:
            for part in np.array_split(self.subset, self.size // _HASHED_POSITION_COUNT + 1):
                digest.update(part.astype(np.int64).tobytes())
        return digest.hexdigest()

    def describe_data(self) -> dict[str, Any]:
        return {
            "indexed": True,
            "shard count": len(self.catalog.urls),
            "sample count": self.size,
            "sampler length": self.sampler and self.sampler.count,
            **super().describe_data(),
        }

    def choose_blocks(self, context: Context) -> Blocks | None:
        if context.history and not context.is_replicated:
            return context.history[0].sources[context.path].blocks
        if self.sampler is not None or self.shard_list.split == "slice":
            return None
        blocks = sample_order.choose_blocks(
            self.catalog, self.size, context.layout, is_shuffled=self.is_fully_mixed, has_buffer=self.has_buffer
        )
        return blocks or (Blocks(1, 1) if self.shard_list.node_affinity else None)

    def partition(self, assignment: Assignment) -> RemainderPartitioning:
        return RemainderPartitioning(self.position_count, assignment.layout, assignment.blocks, assignment.history)

    def count_remaining(self, context: Context) -> int:
        return self.partition(self.get_assignment(context)).partitioning.total

    def _derive_order_seed(self, context: Context) -> int:
        return derive_seed(context.seed, context.order_epoch, context.repetition, purposes.SAMPLE_ORDER)

    def run_sampler(self, context: Context) -> SamplerResult:
        assert self.sampler is not None
        return self.sampler.run(self._derive_order_seed(context), context.order_epoch + context.repetition)

    def prepare_for_threads(self, context: Context, *, is_looped: bool) -> None:
        if self.sampler is not None:
            if is_looped and not isinstance(self.shard_list.sampler, (list, tuple, range, np.ndarray)):
                raise ValueError(
                    "Under repeat or with_epoch, the workers run the sampler again, which needs the global random "
                    'generators. Use worker_type="process".'
                )
            self.run_sampler(context)

    def create_order(self, context: Context, assignment: Assignment) -> Order:
        """Return a function from positions in the repetition to positions in the catalog."""
        seed, block_length = self._derive_order_seed(context), assignment.blocks.length if assignment.blocks else 1
        if self.is_infinite:
            seed = derive_seed(seed, len(assignment.history))
            return sample_order.resample_blocks(seed, self.catalog, self.weights, block_length)
        order: Order
        if self.sampler is not None:
            order = self.run_sampler(context).indices.__getitem__
        elif not self.is_shuffled:
            order = np.asarray
        elif self.shard_list.split == "slice":
            shard_order = sample_order.shuffle_shards(seed, self.catalog)
            order = partial(_rotate, shard_order, context.order_epoch + context.repetition, self.size)
        elif self.shard_list.node_affinity:
            node_seed = derive_seed(context.seed, purposes.NODE_ORDER)
            fixed_order = sample_order.shuffle_shards(node_seed, self.catalog) if self.subset is None else np.asarray
            partitioning = Partitioning(self.size, assignment.first_layout)
            order = sample_order.shuffle_within_nodes(
                seed, fixed_order, partitioning, self.ranks_per_node, block_length
            )
        else:
            order = sample_order.shuffle_blocks(seed, self.size, block_length)
        subset = self.subset
        return order if subset is None else lambda positions: subset[order(positions)]


def _rotate(order: Order, rotation: int, size: int, positions: np.ndarray) -> np.ndarray:
    return order((positions + rotation) % size)
