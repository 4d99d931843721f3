"""Batching: one stage groups the samples, and another collates each group."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from streamshard.pipeline.chunks import Chunk, Rows, Uncollated
from streamshard.pipeline.context import Allocate, Context
from streamshard.pipeline.keys import Keys, concatenate_keys
from streamshard.pipeline.lazy_columns import get_lazy_columns
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State, wrap_state
from streamshard.pipeline.stream import Node, Stream
from streamshard.stages.collate import collate_fields, collate_like_torch, convert_like_torch, default_collation_fn
from streamshard.stages.sample_stage import SampleStage

CollationFn = Callable[[list[Any]], Any] | None


class Batcher(Stage):
    """Groups samples, and is followed by the `Collate` stage that it expands to. Its items are chunks.

    A group's key has the keys of its samples as members. Its detail is 0, or for an `Uncollated` sample the maximum
    batch size, negated for a remainder.
    """

    size: int | None = None
    """The number of samples in a full batch, where that is fixed."""
    partial = True
    is_last = False
    """Its batches are the loader's steps, so the context decides what it does with its last samples."""

    def __init__(self, collation_fn: CollationFn, uses_rng: bool = True) -> None:
        origin = (getattr(collation_fn, "__module__", None), getattr(collation_fn, "__name__", None))
        is_default = origin == ("webdataset.filters", "default_collation_fn")
        self.collation_fn = default_collation_fn if is_default else collation_fn
        self.collation_uses_rng = uses_rng

    @property
    def has_user_collation(self) -> bool:
        return self.collation_fn not in (None, default_collation_fn, default_collate)

    def describe_structure(self) -> str:
        return self.name

    def as_last(self) -> Batcher:
        batcher = copy.copy(self)
        batcher.is_last = True
        return batcher

    def expand(self) -> list[Stage]:
        return [self, Collate(self)]

    def collate(self, group: Chunk, allocate: Allocate = np.empty) -> Any:
        if self.collation_fn is None:
            return group.to_rows()
        if self.has_user_collation:
            return self.collation_fn(group.to_rows())
        return (collate_like_torch if self.collation_fn is default_collate else collate_fields)(group, allocate)

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {0: concatenate_keys(keys.get_members())}


class BatcherStream[S: Batcher](Stream[S]):
    @property
    def reserved_batch_count(self) -> int | None:
        return self.context.reserved_batch_count if self.stage.is_last else None

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        items: list[Any] = []
        start = 0
        for members, detail in zip(keys.get_members(), keys.get_detail().tolist()):
            group, start = parent_chunks[0].slice(start, start + len(members)), start + len(members)
            items.append(Uncollated(group.to_rows()[0], abs(detail), detail < 0) if detail else group)
        return Rows(items, keys)


def create_group_chunk(groups: list[Chunk]) -> Chunk:
    return Rows(groups, Keys.create_groups([group.keys for group in groups], 0))


def create_uncollated_keys(keys: Keys, max_batch_size: int, full_count: int) -> Keys:
    """Return the keys of uncollated samples, of which the first `full_count` would have been in full batches."""
    details = np.where(np.arange(len(keys)) < full_count, max_batch_size, -max_batch_size)
    return Keys.create_groups([keys.slice(index, index + 1) for index in range(len(keys))], details)


def create_uncollated_chunk(samples: Chunk, max_batch_size: int) -> Chunk:
    full_count = len(samples) // max_batch_size * max_batch_size
    items = [Uncollated(sample, max_batch_size, index >= full_count) for index, sample in enumerate(samples.to_rows())]
    return Rows(items, create_uncollated_keys(samples.keys, max_batch_size, full_count))


class Collate(SampleStage):
    creates_items = True

    def __init__(self, batcher: Batcher) -> None:
        super().__init__()
        self.batcher, self.name = batcher, batcher.name
        self.may_grow = batcher.size is None
        if batcher.has_user_collation:
            self.declare_user_code(batcher.collation_uses_rng)

    def get_function(self, context: Context) -> Callable[..., Any]:
        return partial(self.batcher.collate, allocate=context.allocate if self.batcher.is_last else np.empty)


class BatchedStream(BatcherStream["Batched"]):
    def read(self, count: int) -> Chunk | None:
        size, stage_input = self.stage.size, self.get_input()
        reserved_count = size * (self.reserved_batch_count or 0)
        if stage_input.fill(size + reserved_count):
            # Collation reads the lazy columns, and one batch of those is enough to keep in memory.
            group_count = (
                1 if get_lazy_columns(stage_input.first_chunk) else (len(stage_input) - reserved_count) // size
            )
            return create_group_chunk([stage_input.pop(size) for _ in range(group_count)])
        if not len(samples := stage_input.pop(len(stage_input))):
            return None
        if self.reserved_batch_count is not None:
            return create_uncollated_chunk(samples, size)
        if self.stage.partial or (self.stage.is_last and self.context.keeps_short_batch):
            return create_group_chunk([samples])
        self.context.stats.record_skip(self.stage.name, "short batch", count=len(samples))
        return None


class Batched(Batcher):
    """Make batches of a fixed size.

    Args:
        batchsize: The number of samples in a batch.
        collation_fn: A function from a list of samples to a batch. None leaves the list as it is.
        partial: Whether to emit a short last batch.
        uses_rng: False promises that `collation_fn` does not use the global random generators.
    """

    name = "batched"
    stream_type = BatchedStream
    size: int

    def __init__(
        self,
        batchsize: int = 20,
        collation_fn: CollationFn = default_collation_fn,
        partial: bool = True,
        *,
        uses_rng: bool = True,
    ) -> None:
        super().__init__(collation_fn, uses_rng)
        if not isinstance(batchsize, (int, np.integer)) or batchsize < 1:
            raise ValueError(f"The batch size must be a positive integer, not {batchsize!r}.")
        self.size = int(batchsize)
        self.partial = partial

    def count_items(self, node: Node, context: Context) -> int:
        sample_count = super().count_items(node, context)
        return -(-sample_count // self.size) if self.partial else sample_count // self.size

    def compute_state(self, node: Node, context: Context, count: int) -> State:
        parent = node.parents[0]
        return wrap_state(parent.stage.compute_state(parent, context, count * self.size))


class SingleItemsStream(BatchedStream):
    def read(self, count: int) -> Chunk | None:
        stage_input, reserved_count = self.get_input(), self.reserved_batch_count or 0
        stage_input.copies_items = bool(reserved_count) and self.node.parents[0].may_reuse_items
        if stage_input.fill(1 + reserved_count):
            chunk = stage_input.pop(len(stage_input) - reserved_count)
            return chunk.with_keys(chunk.keys.annotate(0))
        if not len(chunk := stage_input.pop(reserved_count)):
            return None
        return Rows([Uncollated(item, 1, False) for item in chunk.to_rows()], chunk.keys.annotate(1))

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        items = zip(parent_chunks[0].to_rows(), keys.get_detail().tolist())
        return Rows([Uncollated(item, 1, False) if is_uncollated else item for item, is_uncollated in items], keys)


class SingleItems(Batched):
    """Stands in for the last batching where the loader's steps are the dataset's items."""

    name = "pass on"
    stream_type = SingleItemsStream

    def __init__(self) -> None:
        super().__init__(1, None)

    def expand(self) -> list[Stage]:
        return [self]

    def collate(self, group: Chunk, allocate: Allocate = np.empty) -> Any:
        return group.to_rows()[0]

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {0: keys.remove_annotation()}


class Convert(SampleStage):
    """What torch's DataLoader does to each item when it has no batch size."""

    name = "convert"

    def __init__(self, function: Callable[[Any], Any] | None = None) -> None:
        super().__init__()
        self.function = function or convert_like_torch
        if function is not None:
            self.declare_user_code(uses_rng=True)

    def get_function(self, context: Context) -> Callable[..., Any]:
        return self.function
