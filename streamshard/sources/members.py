"""From a table and its members' values to chunks of samples."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from streamshard.pipeline.chunks import Chunk, Columns, Rows
from streamshard.pipeline.keys import Keys
from streamshard.tar.ranges import Values
from streamshard.tar.table import Table


def create_sample_chunk(table: Table, values: Values, urls: list[str], keys: Keys) -> Chunk:
    """Return the samples of `table`, given the value of each of its members."""
    sample_keys, common_fields = table.get_keys(), table.common_fields
    if common_fields is not None:
        field_count = len(common_fields)
        if isinstance(values, np.ndarray):
            fields = values.reshape(-1, field_count).T.tolist()
        else:
            fields = [values[index::field_count] for index in range(field_count)]
        columns = {"__key__": sample_keys, "__url__": urls} | dict(zip(common_fields, fields))
        return Columns(tuple(columns), list(columns.values()), keys)
    members = zip(map(table.names.__getitem__, table.fields.tolist()), values)
    samples = [{"__key__": key, "__url__": url} for key, url in zip(sample_keys, urls)]
    for sample, member_count in zip(samples, table.counts.tolist()):
        sample.update(islice(members, member_count))
    return Rows(samples, keys)


class DownloadedChunk(Chunk):
    """A download that is still a table and its values.

    It has far more samples than fit in the CPU's cache, so each traversal of all of them would be slow, including the
    garbage collector's.
    """

    def __init__(self, table: Table, values: Values, urls: list[str], keys: Keys) -> None:
        self._table, self._values, self._urls, self.keys = table, values, urls, keys

    def to_rows(self) -> list[Any]:
        return self.slice(0, len(self)).to_rows()

    def to_columns(self) -> Columns | None:
        return self.slice(0, len(self)).to_columns()

    def slice(self, start: int, stop: int) -> Chunk:
        values = self._values[self._get_member_range(start, stop)]
        return create_sample_chunk(
            self._table.slice(start, stop), values, self._urls[start:stop], self.keys.slice(start, stop)
        )

    def take(self, indices: np.ndarray) -> Chunk:
        return self.slice(0, len(self)).take(indices)

    def drain(self, part_bytes: int) -> Iterator[Chunk]:
        """Yield the samples in parts of about `part_bytes`, and release each part when the next is requested."""
        start = 0
        for part in self._table.split_by_size(part_bytes):
            yield self.slice(start, start + len(part))
            self._values[self._get_member_range(start, start + len(part))] = [None] * len(part.sizes)
            start += len(part)

    def _get_member_range(self, start: int, stop: int) -> Any:
        return slice(self._table.bounds[start], self._table.bounds[min(stop, len(self))])
