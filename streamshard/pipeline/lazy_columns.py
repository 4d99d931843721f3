"""Large fields that stay in their local shards until they are needed.

A batch reads them directly into its memory, and a loop over samples reads each as it yields it. Any other consumer
materializes the column first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count
from pickle import PickleBuffer
from typing import Any

import numpy as np

from streamshard.codecs.arrays import decode_npy_column
from streamshard.codecs.handlers import create_field_error
from streamshard.codecs.npy_header import parse_header
from streamshard.codecs.views import ViewColumn
from streamshard.errors import DecodingError
from streamshard.pipeline.chunks import Chunk, Columns
from streamshard.pipeline.context import Allocate
from streamshard.pipeline.stats import Stats
from streamshard.tar.lazy_members import (
    SIZE_COLUMN,
    LazyMember,
    LazyMemberOrigin,
    create_lazy_members,
    get_member_location,
    read_into,
    read_lazy_members,
    read_prefix,
)
from streamshard.tar.table import Table

READ_STAGE_NAME = "read"
_MIN_LAZY_FIELD_BYTES = 16 << 10
_NPY_HEADER_READ_SIZE = 4096
_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class TimedOrigin(LazyMemberOrigin):
    """The time of a read is attributed to the source, whichever stage requests the data."""

    stats: Stats


class LazyColumn(ViewColumn):
    """Its entries are the members' origins, which with `rows` locate the members."""

    def __init__(self, origins: Iterable[TimedOrigin], rows: np.ndarray) -> None:
        super().__init__(origins)
        self.rows = rows

    def select_entries(self, entries: Iterable[Any], indices: slice | np.ndarray) -> LazyColumn:
        return type(self)(entries, self.rows[indices])

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> LazyColumn:
        return cls(chain.from_iterable(parts), np.concatenate([part.rows for part in parts]))

    def materialize(self) -> list[Any]:
        return self._measure_read(lambda: list(self.iterate_copies())) if self else []

    def _iterate_members(self) -> Iterator[LazyMember]:
        return create_lazy_members(self, self.rows)

    def _measure_read(self, function: Callable[[], Any]) -> Any:
        return self[0].stats.measure(READ_STAGE_NAME, function)


class LazyBytesColumn(LazyColumn):
    """A column of members that have not been read."""

    def iterate_copies(self) -> Iterator[bytes]:
        return read_lazy_members(self._iterate_members())

    def read_contiguous(self, allocate: Allocate, sequence_type: type) -> ContiguousBytes:
        sizes = self.rows[:, SIZE_COLUMN].tolist()
        *starts, end = accumulate([_align_to_cache_line(size) for size in sizes], initial=0)
        data = allocate((end,), _BYTE)
        self._measure_read(lambda: read_into(self._iterate_members(), data.data, starts))
        return ContiguousBytes(data, starts, sizes, sequence_type)


class LazyArrayColumn(LazyColumn):
    """A column of .npy members after `decode`."""

    def iterate_copies(self) -> Iterator[np.ndarray]:
        return map(_decode_member, self._iterate_members(), read_lazy_members(self._iterate_members()))

    def read_stacked(self, allocate: Allocate) -> np.ndarray | None:
        """Return the batch, or None unless all arrays have one shape and dtype and are stored in native C order."""
        prefix = read_prefix(next(self._iterate_members()), _NPY_HEADER_READ_SIZE)
        try:
            header = parse_header(prefix)
        except DecodingError:
            return None
        prefix = prefix[: header.offset]
        is_native = header.dtype.isnative and header.dtype.kind in "biufc" and not header.fortran_order
        if not is_native or set(self.rows[:, SIZE_COLUMN].tolist()) != {len(prefix) + header.nbytes}:
            return None
        data_start = _align_to_cache_line(len(prefix))
        data = allocate((data_start + len(self) * header.nbytes,), _BYTE)
        batch = np.ndarray((len(self), *header.shape), header.dtype, data, data_start)
        starts = count(data_start - len(prefix), header.nbytes)
        if self._measure_read(lambda: read_into(self._iterate_members(), data.data, starts, prefix)):
            return batch
        arrays = self.materialize()  # Their headers differ, perhaps only in the memory order.
        is_uniform = {(array.shape, array.dtype) for array in arrays} == {(header.shape, header.dtype)}
        return np.stack(arrays, out=batch) if is_uniform else None


@dataclass
class ContiguousBytes:
    """A batch's column of bytes in a worker's shared memory. It is unpickled as a `sequence_type` of bytes."""

    data: np.ndarray
    starts: list[int]
    sizes: list[int]
    sequence_type: type

    def __reduce__(self) -> tuple[Any, ...]:
        # A buffer is faster to pickle than an array.
        return _split_bytes, (PickleBuffer(self.data.data), self.starts, self.sizes, self.sequence_type)


def _split_bytes(data: bytearray | memoryview, starts: list[int], sizes: list[int], sequence_type: type) -> Any:
    view = memoryview(data)
    return sequence_type([view[start : start + size].tobytes() for start, size in zip(starts, sizes)])


def _align_to_cache_line(size: int) -> int:
    return (size + 63) & -64


def _decode_member(member: LazyMember, data: bytes) -> np.ndarray:
    try:
        return decode_npy_column([data]).materialize()[0]
    except DecodingError as error:
        raise create_field_error(error, *get_member_location(member)) from error


def find_large_fields(table: Table) -> list[int]:
    """Return the indices, among the fields that every sample has, of those that are large on average."""
    field_count, min_total_size = len(table.common_fields or ()), _MIN_LAZY_FIELD_BYTES * len(table)
    if not field_count or table.sizes.sum() < min_total_size:
        return []
    return (table.sizes.reshape(-1, field_count).sum(axis=0) >= min_total_size).nonzero()[0].tolist()


def get_lazy_columns(chunk: Chunk) -> list[LazyColumn]:
    return [column for column in chunk.values if isinstance(column, LazyColumn)] if isinstance(chunk, Columns) else []


def compute_unread_sizes(chunk: Chunk) -> np.ndarray | None:
    """Return how many bytes of each sample have not been read, or None if the chunk has no lazy column."""
    columns = get_lazy_columns(chunk)
    return np.add.reduce([column.rows[:, SIZE_COLUMN].astype(np.int64) for column in columns]) if columns else None
