"""The storage of a shuffle buffer: items and their keys in numbered slots."""

import sys

import numpy as np

from streamshard.codecs.views import materialize_column
from streamshard.order.buffer import SlotAllocator
from streamshard.pipeline.chunks import Chunk, Columns, Rows
from streamshard.pipeline.keys import Keys, pad_columns


class SlotStore:
    """Stores the keys. A subclass stores the items."""

    max_chunk_size = sys.maxsize

    def __init__(self) -> None:
        self.allocator = SlotAllocator()
        self._table = np.empty((0, 2), np.int64)
        self._members: np.ndarray | None = None

    def write_items(self, slots: np.ndarray, chunk: Chunk) -> None:
        raise NotImplementedError

    def get_items(self, slots: np.ndarray) -> Chunk:
        raise NotImplementedError

    def release_items(self, slots: np.ndarray) -> None:
        """Drop the references to the items in `slots`."""

    def add(self, chunk: Chunk) -> np.ndarray:
        """Store a chunk, and return its slots."""
        slots, keys = self.allocator.allocate(len(chunk)), chunk.keys
        self.write_items(slots, chunk)
        self._table = pad_columns(ensure_capacity(self._table, self.allocator.slot_count), keys.table.shape[1])
        _as_records(self._table)[slots] = _as_records(pad_columns(keys.table, self._table.shape[1]))
        if keys.members is not None or self._members is not None:
            members = np.empty(0, object) if self._members is None else self._members
            self._members = ensure_capacity(members, self.allocator.slot_count)
            self._members[slots] = keys.members
        return slots

    def get_keys(self, slots: np.ndarray) -> Keys:
        return Keys(self._table.take(slots, axis=0), None if self._members is None else self._members[slots])

    def pop(self, slots: np.ndarray) -> Chunk:
        chunk = self.get_items(slots)
        self.release_items(slots)
        self.allocator.release(slots)
        return chunk


def _as_records(table: np.ndarray) -> np.ndarray:
    """Return each row as one element, which numpy scatters several times as fast."""
    return np.ascontiguousarray(table).view(f"V{table.shape[1] * table.itemsize}")[:, 0]


def ensure_capacity(array: np.ndarray, length: int) -> np.ndarray:
    """Return `array` if it has at least `length` rows, and otherwise a copy with twice that many."""
    if length <= len(array):
        return array
    grown = np.empty((2 * length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


class SampleStore(SlotStore):
    """Stores samples as columns while all have the same fields, and otherwise as rows."""

    def __init__(self) -> None:
        super().__init__()
        self._template: Columns | None = None
        self._columns: list[np.ndarray] = []

    def write_items(self, slots: np.ndarray, chunk: Chunk) -> None:
        values = self._convert(chunk)
        self._columns = self._columns or [np.empty(0, object) for _ in values]
        for index, column in enumerate(values):
            self._columns[index] = ensure_capacity(self._columns[index], self.allocator.slot_count)
            self._columns[index][slots] = np.fromiter(column, object, len(slots))

    def _convert(self, chunk: Chunk) -> list[list[object]]:
        """Return the chunk in the format of the store, which changes to rows if necessary."""
        if isinstance(chunk, Columns):
            if not self._columns:
                self._template = chunk.slice(0, 0)
            template = self._template
            if template is not None and (template.names, len(template.values)) == (chunk.names, len(chunk.values)):
                return list(map(materialize_column, chunk.values))
        if self._template is not None:
            rows = Columns(self._template.names, [column.tolist() for column in self._columns], chunk.keys).to_rows()
            self._template, self._columns = None, [np.fromiter(rows, object, len(rows))]
        return [chunk.to_rows()]

    def get_items(self, slots: np.ndarray) -> Chunk:
        values, keys = [column.take(slots).tolist() for column in self._columns], self.get_keys(slots)
        return Rows(values[0], keys) if self._template is None else Columns(self._template.names, values, keys)

    def release_items(self, slots: np.ndarray) -> None:
        for column in self._columns:
            column[slots] = None
