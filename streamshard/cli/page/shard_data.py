"""The task that collects the page's data for one shard."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from streamshard.cli.page.previews import render_preview
from streamshard.storage.store import Storage
from streamshard.storage.urls import redact_url
from streamshard.tar.table import Table
from streamshard.tasks.reading import read_shard
from streamshard.tasks.summary import ShardSummary


@dataclass
class ShardData:
    """The `summary` of a shard, its histograms of `sizes` and `classes`, and its gallery `cards`."""

    summary: ShardSummary
    sizes: Counter[int] = field(default_factory=Counter)
    """The number of samples by the bit length of their size."""
    classes: Counter[int] = field(default_factory=Counter)
    cards: list[tuple[str, int | None, list[tuple[str, int, str]]]] = field(default_factory=list)
    """Each shown sample's key and class, and its fields' names, sizes and HTML."""


def collect_shard_data(storage: Storage, task: tuple[str, int]) -> ShardData:
    """Read a shard from `storage`. `task` is its URL and the number of samples to read in full.

    Of the other samples, only `cls` is read.
    """
    url, card_count = task
    with storage.open(url) as blob:
        shard_data = ShardData(ShardSummary(redact_url(url), blob.size, False))

    def select(table: Table) -> Table:
        if len(table) == 0:
            return table
        full_sample_count = min(max(card_count - shard_data.summary.samples, 0), len(table))
        shard_data.summary.add(table)
        shard_data.sizes.update(np.frexp(np.add.reduceat(table.sizes, table.bounds[:-1]))[1].tolist())
        keep_mask = np.array([name == "cls" for name in table.names])[table.fields]
        keep_mask[: table.bounds[full_sample_count]] = True
        table = table.filter_members(keep_mask)
        return table.take(np.flatnonzero(table.counts))

    for sample_range in read_shard(url, storage, select=select):
        for key, sample in sample_range.samples():
            class_number = None
            with contextlib.suppress(KeyError, ValueError):
                class_number = int(sample["cls"])
                shard_data.classes[class_number] += 1
            if len(shard_data.cards) < card_count:
                shard_data.cards.append(
                    (
                        key,
                        class_number,
                        [(name, len(data), render_preview(name, data)) for name, data in sample.items()],
                    )
                )
    return shard_data
