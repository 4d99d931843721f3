"""Sequential reading of one indexed, unindexed or compressed shard."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamshard.errors import ShardError
from streamshard.storage.blob import Blob
from streamshard.storage.store import Storage
from streamshard.storage.urls import is_local
from streamshard.tar.access import open_shard
from streamshard.tar.fetch import fetch_members
from streamshard.tar.scan import WINDOW_SIZE
from streamshard.tar.stream import stream_samples
from streamshard.tar.table import Table
from streamshard.tasks.cancellation import iterate_until_cancelled


class SampleRange(NamedTuple):
    """Consecutive samples of a shard: their `table`, and the `values` of its members."""

    table: Table
    values: list[bytes]
    faults: dict[int, ShardError]
    """The error of each damaged sample, by its index in the table."""

    def samples(self) -> Iterator[tuple[str, dict[str, bytes]]]:
        """Yield the key and the fields of each sample. Raise at the first damaged one."""
        names = [self.table.names[field] for field in self.table.fields.tolist()]
        bounds = self.table.bounds.tolist()
        for index, (key, first, last) in enumerate(zip(self.table.get_keys(), bounds, bounds[1:])):
            if index in self.faults:
                raise self.faults[index]
            yield key, dict(zip(names[first:last], self.values[first:last]))


def normalize_field_names(names: Sequence[str]) -> list[str]:
    """Return `names`, a list or a string such as "jpg, .CLS", as readers spell field names."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    return [name.lower().lstrip(".") for name in names]


def _read_table(blob: Blob, table: Table) -> Iterator[SampleRange]:
    remote = not is_local(blob.name)
    for part in iterate_until_cancelled(table.split_by_size(WINDOW_SIZE * (16 if remote else 1))):
        fetched = fetch_members(part, np.zeros(len(part), np.int64), lambda _: blob, remote=remote)
        yield SampleRange(part, list(fetched.values), fetched.errors)


def read_shard(
    url: str,
    storage: Storage,
    *,
    data: bool = True,
    use_index: bool = True,
    select: Callable[[Table], Table] | None = None,
) -> Iterator[SampleRange]:
    """Yield the samples of a shard in order.

    Args:
        url: The shard's URL.
        storage: The storage settings.
        data: Whether to read the members' data. If false, only the ranges of a stream have values.
        use_index: Whether to use the shard's index if it has one.
        select: A function from a table to the samples and members of it that should be read.
    """
    blob, table, error = open_shard(url, storage, use_index=use_index, scan_remote=True)
    with blob:
        if table is not None:
            table = select(table) if select else table
            if data:
                yield from _read_table(blob, table)
            else:
                yield SampleRange(table, [], {})
        else:
            for part, values in iterate_until_cancelled(stream_samples(blob, blob.stream())):
                if select:
                    by_offset = dict(zip(part.offsets.tolist(), values))
                    part = select(part)
                    values = list(map(by_offset.__getitem__, part.offsets.tolist()))
                yield SampleRange(part, values, {})
    if error is not None:
        raise error
