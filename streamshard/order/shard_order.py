"""The order of shards that are read from start to end: partitioned whole, sliced, or resampled."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamshard.order import purposes
from streamshard.order.hashing import choose_weighted, derive_seed, permute
from streamshard.order.partitioning import Layout, Reader
from streamshard.order.progress import Progress
from streamshard.order.remainder import SourceSegment

NO_SHARD = -1


class ShardSlice(NamedTuple):
    """Every `stride`-th sample of a shard, from `start`. `NO_SHARD` marks a partition with nothing to read."""

    partition: int
    shard: int
    start: int = 0
    stride: int = 1
    earlier: tuple[tuple[ShardSlice, Progress], ...] = ()
    """The slices of this shard that earlier layouts began."""
    rotation: int = 0
    """Rotates the shard's samples, so that epochs that stop early reach all of them over time."""

    def was_read_earlier(self, sample_indices: np.ndarray) -> np.ndarray:
        """Return which samples, by their index in the shard, an earlier layout has read."""
        was_read = np.zeros(len(sample_indices), bool)
        for earlier_slice, progress in self.earlier:
            ordinals, starts = np.divmod(sample_indices, earlier_slice.stride)
            was_read |= (starts == earlier_slice.start) & progress.is_read(earlier_slice.partition, ordinals)
        return was_read


@dataclass(frozen=True)
class ShardOrder:
    weights: np.ndarray
    """One for each shard."""
    split: str
    shuffle: bool
    seed: int
    ranks_per_node: int = 0

    def count_partitions(self, layout: Layout) -> int:
        """Return the number of partitions of each reader in one repetition."""
        shard_count = len(self.weights)
        return shard_count if self.split == "slice" else -(-shard_count // layout.reader_count)

    def iterate_groups(
        self,
        layout: Layout,
        reader: Reader,
        epoch: int,
        repetition: int,
        interleave_count: int,
        history: Sequence[SourceSegment] = (),
        first_partition: int = 0,
    ) -> Iterator[list[ShardSlice]]:
        """Yield the reader's slices, in groups of up to `interleave_count` that it reads concurrently.

        Groups that end before `first_partition` may be omitted.
        """
        if self.split == "resample":
            seed = derive_seed(self.seed, epoch, purposes.SHARD_RESAMPLING, len(history), *reader)
            yield from self._resample(seed, interleave_count, first_partition // interleave_count * interleave_count)
            return
        shards = self._shuffle(epoch, repetition, history[0].layout if history else layout)
        earlier: dict[int, list[tuple[ShardSlice, Progress]]] = {}
        for segment in history:
            unfinished = set()
            for old_reader in segment.layout.iterate_readers():
                progress = segment.get_progress(old_reader)
                for shard_slice in self._partition(shards, segment.layout, old_reader, epoch + repetition):
                    if shard_slice.shard != NO_SHARD:
                        earlier.setdefault(shard_slice.shard, []).append((shard_slice, progress))
                        if not progress.is_finished(shard_slice.partition):
                            unfinished.add(shard_slice.shard)
            shards = shards[np.isin(shards, list(unfinished))]
        slices = self._partition(shards, layout, reader, epoch + repetition)
        if earlier:
            slices = [item._replace(earlier=tuple(earlier.get(item.shard, ()))) for item in slices]
        group_count = -(-len(slices) // interleave_count)
        for group in range(group_count):
            yield slices[group * len(slices) // group_count : (group + 1) * len(slices) // group_count]

    def get_first_shards(self, epoch: int, layout: Layout) -> set[int]:
        """Return the shards in the first partition of any reader, in the first repetition."""
        return set(self._shuffle(epoch, 0, layout)[: 1 if self.split == "slice" else layout.reader_count].tolist())

    def _shuffle(self, epoch: int, repetition: int, layout: Layout) -> np.ndarray:
        shards = np.arange(len(self.weights))
        if not self.shuffle:
            return shards
        seed = derive_seed(self.seed, epoch, repetition, purposes.SHARD_ORDER)
        if not self.ranks_per_node:
            return permute(seed, len(shards), shards)
        # Index i goes to rank i mod rank_count, so shards are exchanged only within a node.
        nodes = shards % layout.rank_count // self.ranks_per_node
        fixed = permute(derive_seed(self.seed, purposes.NODE_ORDER), len(shards), shards)
        for node in range(int(nodes.max()) + 1):
            node_shards = fixed[nodes == node]
            order = permute(derive_seed(seed, node), len(node_shards), np.arange(len(node_shards)))
            shards[nodes == node] = node_shards[order]
        return shards

    def _partition(self, shards: np.ndarray, layout: Layout, reader: Reader, traversal: int) -> list[ShardSlice]:
        reader_count, reader_index = layout.reader_count, reader.worker * layout.rank_count + reader.rank
        # Rotating the slices gives a rank other samples in each traversal, even from a single shard.
        rotation = derive_seed(self.seed, purposes.SLICE_ROTATION) + traversal if self.shuffle else 0
        if self.split == "slice":
            slices = [
                (shard, (reader_index + rotation + shard) % reader_count, reader_count) for shard in shards.tolist()
            ]
        elif self.split != "shard" and 0 < len(shards) < reader_count:
            slice_index, shard_index = divmod(reader_index, len(shards))
            stride = len(range(shard_index, reader_count, len(shards)))
            slices = [(int(shards[shard_index]), (slice_index + rotation) % stride, stride)]
        else:
            slices = [(shard, 0, 1) for shard in shards[reader_index::reader_count].tolist()]
        slices += [(NO_SHARD, 0, 1)] * (self.count_partitions(layout) - len(slices))
        return [ShardSlice(partition, *fields) for partition, fields in enumerate(slices)]

    def _resample(self, seed: int, interleave_count: int, start: int) -> Iterator[list[ShardSlice]]:
        cumulative_weights = np.cumsum(self.weights)
        for first in itertools.count(start, interleave_count):
            shards = choose_weighted(seed, np.arange(first, first + interleave_count), cumulative_weights)
            group: list[ShardSlice] = []
            for partition, shard in enumerate(shards.tolist(), first):
                # A shard that is interleaved with itself would put every sample next to its duplicate.
                if any(shard_slice.shard == shard for shard_slice in group):
                    yield group
                    group = []
                group.append(ShardSlice(partition, shard))
            yield group
