"""Sample, field and byte counts of a shard."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from streamshard.storage.store import Storage
from streamshard.storage.urls import redact_url
from streamshard.tar.access import read_indexed_table
from streamshard.tar.table import Table
from streamshard.tasks.reading import read_shard


@dataclass
class ShardSummary:
    """The counts of the shard at `url`, which has `size` bytes (None if unknown) and may be `indexed`."""

    url: str
    size: int | None
    indexed: bool
    samples: int = 0
    members: Counter[str] = field(default_factory=Counter)
    """The number of samples that have each field."""
    data: Counter[str] = field(default_factory=Counter)
    """The total number of bytes in each field."""

    def add(self, table: Table) -> None:
        """Add the samples of `table` to the counts."""
        self.samples += len(table)
        members = np.bincount(table.fields, minlength=len(table.names))
        data = np.bincount(table.fields, table.sizes, len(table.names))
        for field_number in np.flatnonzero(members).tolist():
            self.members[table.names[field_number]] += int(members[field_number])
            self.data[table.names[field_number]] += int(data[field_number])


def summarize_shard(storage: Storage, url: str) -> ShardSummary:
    """Return the summary of the shard at `url` in `storage`, from its index or else from its headers."""
    table = read_indexed_table(url, storage)
    with storage.open(url) as blob:
        summary = ShardSummary(redact_url(url), blob.size, table is not None)
    if table is not None:
        summary.add(table)
    else:
        for sample_range in read_shard(url, storage, data=False, use_index=False):
            summary.add(sample_range.table)
    return summary
