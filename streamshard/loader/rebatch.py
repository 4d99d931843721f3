"""The rebatcher mixes samples across workers: it splits batches into arrays, shuffles those, and batches again."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.executors.batch_tree import (
    BatchStructure,
    Container,
    Leaf,
    find_tensor_columns,
    flatten_batch,
    infer_structure,
    is_list_of_samples,
    unflatten_batch,
)
from streamshard.order import purposes
from streamshard.order.ids import create_child_ids
from streamshard.pipeline.chunks import Chunk
from streamshard.pipeline.context import Allocate, Context
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Node, Stream, check_restored_count
from streamshard.stages.batch import Batched
from streamshard.stages.collate import combine_column
from streamshard.stages.flatten import create_child_keys
from streamshard.stages.shuffle import Shuffle
from streamshard.stages.slot_store import SlotStore
from streamshard.tar.table import compute_bounds

_NAME = "rebatch"
_NEEDS_BATCHES = "Give the loader a batch_size, or put batched() at the end of the dataset."
_MAX_SMALL_COLUMN_BYTES = 1 << 16
_INITIAL_CAPACITY_BYTES = 1 << 30
"""What a column reserves at first, if it could need more. Only the pages that it fills use memory."""


@dataclass(frozen=True)
class Rebatch:
    size: int
    buffer: int = 1000
    initial: int | None = None
    partial: bool = True
    seed: int | None = None
    recollate: bool = False
    """Emit what `unbatched().batched()` emits: tuples for lists, and arrays for lists of numbers."""

    def __post_init__(self) -> None:
        if self.size < 1 or self.buffer < 0:
            raise ValueError(
                f"rebatch needs a batch size from 1 and a buffer from 0, not {self.size} and {self.buffer}."
            )


class ArrayChunk(Chunk):
    """Samples as one array for each leaf of a batch."""

    def __init__(self, structure: BatchStructure, columns: list[np.ndarray], keys: Keys) -> None:
        self.structure, self.columns, self.keys = structure, columns, keys

    def to_rows(self) -> list[Any]:
        return [self.slice(index, index + 1) for index in range(len(self))]

    def slice(self, start: int, stop: int) -> ArrayChunk:
        return ArrayChunk(self.structure, [column[start:stop] for column in self.columns], self.keys.slice(start, stop))

    def take(self, indices: np.ndarray) -> ArrayChunk:
        return ArrayChunk(self.structure, [column[indices] for column in self.columns], self.keys.take(indices))

    @classmethod
    def concatenate(cls, chunks: Sequence[Any], keys: Keys) -> ArrayChunk:
        return ArrayChunk(chunks[0].structure, _concatenate_columns([chunk.columns for chunk in chunks]), keys)


def _concatenate_columns(batches: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    if len(batches) == 1:
        return batches[0]
    for parts in zip(*batches):
        _check_same_shape(parts)
    return [np.concatenate(parts) for parts in zip(*batches)]


def _check_same_shape(parts: Sequence[np.ndarray]) -> None:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ValueError(
            f"The rebatcher cannot mix values of the shapes {sorted(shapes)}. Batch them as lists "
            "(collation_fn=None), and pad after rebatching with map."
        )


class SplitBatchesStream(Stream["SplitBatches"]):
    """A sample's key wraps that of its batch, with its index there as the detail."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._structure: BatchStructure | None = Leaf(list) if self.stage.collation == "lists" else None
        self._max_batch_count: int | None = 1

    def read(self, count: int) -> Chunk | None:
        while (batches := self.get_input().read(1, self._max_batch_count)) is not None:
            with self.get_input().push_on_error(batches):
                columns, counts = self._flatten(batches.to_rows())
            # Small batches are stored together, which amortizes the overhead of numpy.
            is_small = all(column.nbytes < _MAX_SMALL_COLUMN_BYTES * len(counts) for column in columns)
            self._max_batch_count = None if is_small else 1
            if counts.any():
                assert self._structure is not None
                keys = create_child_keys(batches.keys, counts, self._get_sample_ids(batches.keys, counts))
                return ArrayChunk(self._structure, columns, keys)
        return None

    def _get_sample_ids(self, keys: Keys, counts: np.ndarray) -> np.ndarray:
        members = keys.get_members() if self.stage.is_grouped else []
        if list(map(len, members)) == counts.tolist():
            return np.concatenate([group.ids for group in members])
        return create_child_ids(keys.ids, counts)

    def _flatten(self, batches: list[Any]) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the concatenated columns of `batches`, and the number of samples in each batch."""
        self._structure = self._structure or self._infer_structure(batches[0])
        flattened = [flatten_batch(self._structure, batch, []) for batch in batches]
        for columns in flattened:
            lengths = {len(column) if column.ndim else -1 for column in columns}
            if len(lengths) != 1 or -1 in lengths:
                raise ValueError(f"The rebatcher needs fields that have one entry for each sample. {_NEEDS_BATCHES}")
        return _concatenate_columns(flattened), np.array([len(columns[0]) for columns in flattened])

    def _infer_structure(self, batch: Any) -> BatchStructure:
        stage = self.stage
        try:
            may_be_samples = stage.collation == "other" and not stage.settings.recollate
            if not (may_be_samples and is_list_of_samples(batch, stage.input_batch_size)):
                return infer_structure(batch, is_nested=stage.collation == "torch")
        except TypeError as error:
            raise ValueError(f"{error} {_NEEDS_BATCHES}") from None
        raise ValueError(
            "The rebatcher mixes columns, and your function seems to return lists of samples. Rebatch directly after "
            "listed(n), or use unlisted().shuffle(n).listed(b). If those are columns, return them in a dict."
        )

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        _, batch_indices = keys.unwrap().deduplicate()
        columns, counts = self._flatten(parent_chunks[0].to_rows())
        if self.stage.is_transparent:  # The batches have only the requested samples.
            indices = np.lexsort((keys.get_detail(), batch_indices)).argsort()
            check_restored_count(_NAME, int(counts.sum()), len(keys))
        else:
            indices = compute_bounds(counts)[batch_indices] + keys.get_detail()
            check_restored_count(_NAME, int((keys.get_detail() < counts[batch_indices]).sum()), len(keys))
        assert self._structure is not None
        return ArrayChunk(self._structure, [column[indices] for column in columns], keys)


class SplitBatches(Stage):
    """Turns batches into arrays of samples.

    Args:
        settings: The rebatcher's settings.
        collation: What has made the batches: "torch", "fields" (the default collation), "lists" or "other".
        input_batch_size: The size of the batching before it, unless that is known to have made columns.
        is_grouped: The members of a batch's key are its samples.
        is_transparent: A batch of fewer members has the same values for those, so only they are recomputed.
    """

    name = _NAME
    stream_type = SplitBatchesStream

    def __init__(
        self, settings: Rebatch, collation: str, input_batch_size: int | None, *, is_grouped: bool, is_transparent: bool
    ) -> None:
        self.settings, self.collation, self.input_batch_size = settings, collation, input_batch_size
        self.is_grouped, self.is_transparent = is_grouped, is_transparent

    def trace(self, keys: Keys) -> dict[int, Keys]:
        batches, batch_indices = keys.unwrap().deduplicate()
        if not self.is_transparent:
            return {0: batches}
        order = np.lexsort((keys.get_detail(), batch_indices))
        member_indices = np.split(keys.get_detail()[order], np.cumsum(np.bincount(batch_indices))[:-1])
        members = [group.take(indices) for group, indices in zip(batches.get_members(), member_indices)]
        return {0: Keys(batches.table, np.fromiter(members, object, len(members)))}

    def is_reversible(self, keys: Keys) -> np.ndarray:
        return np.full(len(keys), self.is_transparent)


class ArrayStore(SlotStore):
    """Tensors are gathered directly into arrays from `allocate_pinned`, which saves a copy on their way to a GPU."""

    def __init__(self, settings: Rebatch, allocate_pinned: Allocate | None) -> None:
        super().__init__()
        self._settings, self._allocate_pinned = settings, allocate_pinned
        self._structure: BatchStructure = Leaf(list)
        self._columns: list[np.ndarray] = []
        self._is_large = False

    def write_items(self, slots: np.ndarray, chunk: Chunk) -> None:
        assert isinstance(chunk, ArrayChunk)
        if not self._columns:
            self._structure, self._columns = chunk.structure, [column[:0].copy() for column in chunk.columns]
            batch_bytes = max(column[:1].nbytes for column in chunk.columns) * self._settings.size
            self._is_large = batch_bytes >= _MAX_SMALL_COLUMN_BYTES
            self.max_chunk_size = self._settings.size if self._is_large else sys.maxsize
        for index, part in enumerate(chunk.columns):
            self._columns[index] = self._fit_column(self._columns[index], part)
            self._columns[index][slots] = part

    def _fit_column(self, column: np.ndarray, part: np.ndarray) -> np.ndarray:
        """Return the storage of one column, made long and wide enough for `part`."""
        slot_count = self.allocator.slot_count
        if part.dtype == column.dtype and part.shape[1:] == column.shape[1:] and slot_count <= len(column):
            return column
        _check_same_shape((column, part))
        dtype = np.result_type(column, part)
        if dtype == column.dtype and slot_count <= len(column):
            return column
        expected_length = self._settings.buffer * 9 // 8 + 2 * self._settings.size + 2 * len(part)
        row_bytes = max(dtype.itemsize * int(np.prod(column.shape[1:])), 1)
        initial_length = 1 << 16 if dtype.hasobject else _INITIAL_CAPACITY_BYTES // row_bytes
        length = max(min(max(2 * slot_count, initial_length), expected_length), slot_count, len(column))
        grown = np.empty((length, *column.shape[1:]), dtype)
        grown[: len(column)] = column
        return grown

    def get_items(self, slots: np.ndarray) -> Chunk:
        targets: list[np.ndarray | None] = [None] * len(self._columns)
        if self._allocate_pinned is not None and self._is_large:
            for index, (column, is_tensor) in enumerate(zip(self._columns, find_tensor_columns(self._structure))):
                if is_tensor and column.dtype.kind in "biufc":
                    targets[index] = self._allocate_pinned((len(slots), *column.shape[1:]), column.dtype)
        # In its default mode, numpy would fill a copy of the target first.
        columns = [column.take(slots, axis=0, out=out, mode="clip") for column, out in zip(self._columns, targets)]
        return ArrayChunk(self._structure, columns, self.get_keys(slots))


class ShuffleArrays(Shuffle):
    name = _NAME
    purpose = purposes.REBATCH

    def __init__(self, settings: Rebatch, allocate_pinned: Allocate | None) -> None:
        super().__init__(settings.buffer, settings.initial, seed=settings.seed)
        self._settings, self._allocate_pinned, self.chunk_multiple = settings, allocate_pinned, settings.size

    def create_store(self) -> SlotStore:
        return ArrayStore(self._settings, self._allocate_pinned)


class BatchArrays(Batched):
    name = _NAME
    is_last = True

    def __init__(self, settings: Rebatch) -> None:
        super().__init__(settings.size, None, settings.partial)
        self.recollate = settings.recollate

    def collate(self, group: Chunk, allocate: Allocate = np.empty) -> Any:
        if not isinstance(group, ArrayChunk):
            group = ArrayChunk.concatenate(group.to_rows(), group.keys)
        batch = unflatten_batch(group.structure, iter(group.columns))
        if not self.recollate or not isinstance(group.structure, Container):
            return batch
        values = batch.values() if isinstance(batch, dict) else batch
        values = [combine_column(list(value)) if isinstance(value, (list, tuple)) else value for value in values]
        return dict(zip(batch, values)) if isinstance(batch, dict) else tuple(values)
