"""Batches of samples of similar length."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streamshard.errors import ShardError
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed, generate_scalar_bits, permute
from streamshard.pipeline.chunks import Chunk, Rows, concatenate_chunks
from streamshard.pipeline.rng import is_main_thread, seed_global_rng
from streamshard.stages.batch import Batcher, BatcherStream, CollationFn, create_group_chunk, create_uncollated_chunk


class BucketedStream(BatcherStream["Bucketed"]):
    """Emits all groups of a pool as one chunk, so the consumer's input keeps those that have not been used."""

    def read(self, count: int) -> Chunk | None:
        pool_size, stage_input = self.stage.pool, self.get_input()
        # One pool stays queued, so that the last pool is no smaller than the others.
        if stage_input.fill(2 * pool_size):
            groups, _ = self._split_pool(stage_input.pop(pool_size))
            self.counters["pool_count"] = self.counters.get("pool_count", 0) + 1
            return self._shuffle_groups(groups, self.counters["pool_count"])
        if not len(stage_input):
            return None
        groups, capacity = self._split_pool(stage_input.pop(len(stage_input)))
        if not self.reserved_batch_count or capacity < 2:
            return self._shuffle_groups(groups, 0)
        # Any `capacity` of the shortest samples fit the budget, so the loader may split and merge these.
        return concatenate_chunks([self._shuffle_groups(groups[1:], 0), create_uncollated_chunk(groups[0], capacity)])

    def _shuffle_groups(self, groups: list[Chunk], pool_number: int) -> Chunk:
        order = permute(
            derive_seed(self.derive_seed(purposes.BUCKET_ORDER), pool_number), len(groups), np.arange(len(groups))
        )
        return create_group_chunk([groups[index] for index in order.tolist()])

    def _split_pool(self, chunk: Chunk) -> tuple[list[Chunk], int]:
        """Return the groups from the shortest samples on, and how many samples like those of the first fit in one."""
        with self.get_input().push_on_error(chunk):
            return self._split_by_length(Rows(chunk.to_rows(), chunk.keys))

    def _split_by_length(self, samples: Rows) -> tuple[list[Chunk], int]:
        budget, max_size = self.stage.budget, self.stage.max_size
        lengths = np.array(self._measure_lengths(samples))
        order = np.argsort(lengths, kind="stable")
        sorted_lengths = lengths[order].tolist()
        if not sorted_lengths[-1] <= budget:
            longest = samples.items[order[-1]]
            name = f" {longest.get('__key__')!r} of {longest.get('__url__')}" if isinstance(longest, dict) else ""
            raise ShardError(
                f"The sample{name} has the length {sorted_lengths[-1]:,}, over the budget of {budget:,} for a whole "
                "batch. Raise the budget, or drop or truncate such samples first."
            )
        boundaries = [0]
        for index, length in enumerate(sorted_lengths):
            if (index - boundaries[-1] + 1) * length > budget or index - boundaries[-1] == max_size:
                boundaries.append(index)
        boundaries.append(len(sorted_lengths))
        first_length = sorted_lengths[boundaries[1] - 1]
        capacity = max_size if first_length * max_size <= budget else int(budget // first_length)
        return [samples.take(order[start:stop]) for start, stop in zip(boundaries, boundaries[1:])], capacity

    def _measure_lengths(self, samples: Rows) -> list[float]:
        length = self.stage.length
        if length is len and isinstance(samples.items[0], (dict, tuple)):
            raise ValueError("Tell bucketed what to measure: length= is a field, a tuple position or a function.")
        if not callable(length):
            return [_measure_value(sample[length]) for sample in samples.items]
        if not (self.stage.uses_global_rng and is_main_thread()):
            return list(map(length, samples.items))
        scope, origins = self.node.scope, samples.keys.origins.tolist()
        seeds = {
            origin: scope.derive_item_seed(self.context, purposes.BUCKET_LENGTHS, origin) for origin in set(origins)
        }
        lengths = []
        for sample, item_id, origin in zip(samples.items, samples.keys.ids.tolist(), origins):
            seed_global_rng(generate_scalar_bits(seeds[origin], item_id))
            lengths.append(length(sample))
        return lengths


def _measure_value(value: Any) -> int:
    is_audio = type(value) is tuple and len(value) == 2 and hasattr(value[0], "shape") and type(value[1]) is int
    if is_audio:
        return value[0].shape[-1]
    if type(value) is tuple and any(hasattr(element, "shape") and element.shape for element in value):
        raise ValueError(
            f"The field for bucketed is a tuple of {len(value)} parts, such as a decoded video, whose len is not its "
            "length. Pass a function of the sample as length=."
        )
    return len(value)


class Bucketed(Batcher):
    """Make batches of samples of similar length, whose size times their longest length is at most `budget`.

    Args:
        budget: The limit for a batch, in the unit of `length`. A sample that exceeds it alone is an error.
        length: A function of the sample, or the field or tuple position whose `len` counts. Decoded audio counts its
            frames.
        collation_fn: A function from a list of samples to a batch. By default, batches are lists.
        pool: This many samples at a time are sorted, split into batches, and emitted in random order.
        max_size: The most samples in a batch.
        uses_rng: False promises that `length` and `collation_fn` do not use the global random generators.
    """

    name = "bucketed"
    stream_type = BucketedStream
    regroups = True

    def __init__(
        self,
        budget: float,
        length: Callable[[Any], float] | str | int = len,
        collation_fn: CollationFn = None,
        *,
        pool: int = 2000,
        max_size: int | None = None,
        uses_rng: bool = True,
    ) -> None:
        super().__init__(collation_fn, uses_rng)
        if not budget > 0 or pool < 1 or (max_size is not None and max_size < 1):
            raise ValueError(f"budget={budget}, pool={pool} and max_size={max_size} must be positive.")
        self.budget, self.length, self.pool, self.max_size = budget, length, pool, max_size or pool
        self.uses_global_rng = uses_rng and callable(length) and length is not len
