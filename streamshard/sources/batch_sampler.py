"""Indexed shards in the batches of a batch sampler, which are partitioned among the readers whole."""

from collections.abc import Generator
from functools import cached_property
from typing import Any

import numpy as np

from streamshard.order.ids import create_ids, get_ordinals, get_partitions
from streamshard.order.progress import ALL, Progress
from streamshard.order.sample_order import Order
from streamshard.pipeline.chunks import Chunk
from streamshard.pipeline.keys import Keys
from streamshard.sources.indexed import IndexedSource, IndexedStream
from streamshard.sources.source import Assignment, decode_progress, encode_progress
from streamshard.stages.batch import Batcher, BatcherStream, create_group_chunk
from streamshard.tar.table import compute_bounds, concatenate_ranges, find_run_boundaries

_BATCH, _FOLLOWING_COUNT = range(2)


class BatchSamplerStream(IndexedStream):
    """The progress counts batches, and the counter "offset" the emitted samples of the next batch.

    The details of a key are the ordinal of the sample's batch, and the number of samples that follow it there.
    """

    def _get_batches(self, assignment: Assignment) -> tuple[np.ndarray, np.ndarray]:
        """Return the start of each of the reader's batches among the sampler's indices, and its size."""
        remainder, bounds = self.stage.partition(assignment), self.stage.run_sampler(self.context).batch_bounds
        ordinals = np.arange(remainder.partitioning.count_samples(assignment.reader))
        batches = remainder.compute_positions(assignment.reader, ordinals)
        return bounds[batches], bounds[batches + 1] - bounds[batches]

    @cached_property
    def _bounds(self) -> np.ndarray:
        return compute_bounds(self._get_batches(self.assignment)[1])

    def create_locator(self, assignment: Assignment) -> tuple[Order, int]:
        positions, order = (
            concatenate_ranges(*self._get_batches(assignment)),
            self.stage.create_order(self.context, assignment),
        )
        return lambda ordinals: order(positions[ordinals]), len(positions)

    def create_keys(self, ordinals: np.ndarray) -> Keys:
        batches = self._bounds.searchsorted(ordinals, "right") - 1
        return super().create_keys(ordinals).annotate(self._bounds[batches + 1] - ordinals - 1).annotate(batches)

    def read_chunks(self, progress: Progress) -> Generator[tuple[range, Chunk]]:
        batch = min(progress.get_remaining(0)[1], len(self._bounds) - 1)
        return super().read_chunks(Progress(cursors={0: int(self._bounds[batch]) + self.counters.get("offset", 0)}))

    def get_counters(self) -> dict[str, Any]:
        if self.last_emitted is None:
            return {**super().get_counters(), "offset": self.counters.get("offset", 0)}
        cursor = int(get_ordinals(self.last_emitted[1])[0]) + 1
        batch = int(self._bounds.searchsorted(cursor, "right")) - 1
        return {**encode_progress(Progress(cursors={0: batch})), "offset": cursor - int(self._bounds[batch])}


class BatchSamplerSource(IndexedSource):
    stream_type = BatchSamplerStream

    @staticmethod
    def from_source(source: IndexedSource) -> BatchSamplerSource:
        """Convert a source whose sampler has turned out to yield batches."""
        converted = object.__new__(BatchSamplerSource)
        vars(converted).update(vars(source))
        return converted

    def rewind_counters(self, counters: dict[str, Any], keys: Keys) -> dict[str, Any]:
        batches = np.unique(keys.get_detail(_BATCH))
        cursor = min(decode_progress(counters).get_remaining(0)[1], ALL)
        partition = int(get_partitions(keys.ids[:1])[0])
        return {**counters, "returned_ids": create_ids(0, partition, batches[batches < cursor])}


class SampledBatchesStream(BatcherStream["SampledBatches"]):
    def read(self, count: int) -> Chunk | None:
        stage_input = self.get_input()
        if not stage_input.fill(1):
            return None
        while True:
            keys = stage_input.get_queued_keys()
            following_count = int(keys.get_detail(_FOLLOWING_COUNT)[-1])
            sizes = np.diff(find_run_boundaries(keys.get_detail(_BATCH))).tolist()
            if following_count and not stage_input.is_exhausted:
                sizes.pop()
            if sizes:
                return create_group_chunk([stage_input.pop(size) for size in sizes])
            stage_input.read_ahead(following_count)


class SampledBatches(Batcher):
    """Makes the batches that a batch sampler has chosen."""

    name = "batched"
    stream_type = SampledBatchesStream
    regroups = True
