"""What a training job would get. The shares come from the loader's own arithmetic, and the batches from running it."""

import sys
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from streamshard.datasets.web_dataset import WebDataset
from streamshard.loader.web_loader import WebLoader
from streamshard.order.partitioning import Layout, Partitioning
from streamshard.pipeline.nesting import PlanOptions
from streamshard.sources.reading import ReadSettings, choose_chunk_bytes
from streamshard.sources.shard_list import ShardList
from streamshard.sources.shard_reader import INTERLEAVE_COUNT
from streamshard.storage.store import Storage
from streamshard.storage.urls import redact_url
from streamshard.tar.catalog import Catalog
from streamshard.tar.sidecars import find_declared_counts
from streamshard.tar.table import compute_bounds
from streamshard.tasks.reading import read_shard
from streamshard.tasks.runner import open_runner
from streamshard.tasks.summary import summarize_shard

_BATCHES = 32
_PARTS = 100
_PREFETCHED = 2
"""The default `prefetch_factor` of torch, which has no name there."""


@dataclass(frozen=True)
class Setup:
    shards: list[str]
    index_dir: str | None
    storage_options: dict[str, Any] | None
    ranks: int
    workers: int
    batch_size: int
    buffer: int
    rebatch: int
    split: str
    tail: str
    seed: int | None


@dataclass(frozen=True)
class Forecast:
    samples: int
    shards: int
    indexed: bool
    steps: int
    rank_samples: list[int]
    worker_samples: list[int]
    moved_samples: int
    worker_bytes: int
    rank_bytes: int
    parts: int
    """The data is cut into this many runs of neighbouring samples, to measure the mixing."""
    parts_in_batch: float
    parts_in_shuffled_batch: float
    picture: list[list[int]]
    """For each of the first batches of rank 0, the tenth of the data that each sample comes from."""


def forecast(setup: Setup) -> Forecast:
    storage = Storage(setup.storage_options, index_dir=setup.index_dir)
    shard_list = ShardList(setup.shards, setup.split, bool(setup.buffer), setup.seed, rank=0, world_size=setup.ranks)
    catalog = shard_list.get_catalog(storage)
    counts = _counts(catalog, storage)
    if (total := int(counts.sum())) == 0:
        raise ValueError("The shards have no samples.")
    size, field = _typical(catalog.urls[int(counts.argmax())], storage)
    dataset = WebDataset(shard_list, storage_options=setup.storage_options, index_dir=setup.index_dir)
    dataset = dataset.shuffle(setup.buffer) if setup.buffer else dataset
    # Naming one small field spares reading the others.
    dataset = dataset.to_tuple("__url__", "__key__", f"{field};__key__").map(_origin)
    loader = WebLoader(dataset, setup.batch_size, num_workers=setup.workers, collate_fn=list, tail=setup.tail)
    loader = loader.rebatch(setup.batch_size, setup.rebatch) if setup.rebatch else loader
    loader.set_epoch(0)

    layout = Layout(setup.ranks, max(setup.workers, 1), setup.batch_size)
    dealt = catalog.indexed and setup.split != "shard"
    shares = _dealt(total, layout) if dealt else _pieces(shard_list, storage, counts, layout)
    ranks = np.reshape(shares, (layout.rank_count, layout.worker_count)).sum(axis=1)
    per_step = setup.ranks * setup.batch_size
    steps = len(loader) if dealt else total // per_step if setup.tail == "drop" else -(-total // per_step)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # One process plays rank 0, with no process group and perhaps few cores.
        batches = list(islice(loader, _BATCHES))

    edges, parts = _locate(batches, catalog, counts, storage)
    chances = np.diff(edges)[None, :]
    # The chance that a batch drawn without replacement misses a part.
    taken = np.arange(max(map(len, batches), default=0))[:, None]
    missed = np.cumprod(np.clip(1 - chances / (total - taken), 0, 1), axis=0)
    reading = (
        ReadSettings.readahead
        if catalog.remote
        else 2 * choose_chunk_bytes(size) * (1 if dealt else min(len(counts), INTERLEAVE_COUNT))
    )
    held = (0 if dealt and setup.split == "auto" else setup.buffer) + setup.batch_size
    worker = min(held * size + reading, max(shares) * size)
    queued = min(_PREFETCHED * setup.workers * setup.batch_size + setup.rebatch, int(ranks.max())) * size
    return Forecast(
        samples=total,
        shards=len(counts),
        indexed=catalog.indexed,
        steps=steps,
        rank_samples=ranks.tolist(),
        worker_samples=shares,
        moved_samples=int((ranks + (-total // setup.ranks)).clip(0).sum()),
        worker_bytes=worker,
        rank_bytes=layout.worker_count * worker + queued,
        parts=int(np.count_nonzero(chances)),
        parts_in_batch=sum(len(set(batch)) for batch in parts) / max(len(parts), 1),
        parts_in_shuffled_batch=sum(float((1 - missed[len(batch) - 1]).sum()) for batch in parts) / max(len(parts), 1),
        picture=[((edges[batch] + edges[np.add(batch, 1)] - 1) * 5 // total).tolist() for batch in parts],
    )


def _origin(sample: tuple[str, str, object]) -> str:
    return f"{sample[0]}\0{sample[1]}"


def _counts(catalog: Catalog, storage: Storage) -> np.ndarray:
    if catalog.counts is not None:
        return catalog.counts
    if claims := find_declared_counts(catalog.urls, storage):
        return np.array(claims.counts)
    with open_runner(None, None, sys.stderr.isatty()) as runner:
        return np.array(
            [s.samples for s in runner.map_shards("Counting", partial(summarize_shard, storage), list(catalog.urls))]
        )


def _typical(url: str, storage: Storage) -> tuple[int, str]:
    """The mean size of a sample in this shard, and its smallest field."""
    summary = summarize_shard(storage, url)
    return summary.data.total() // max(summary.samples, 1), min(summary.data, key=summary.data.__getitem__, default="")


def _dealt(total: int, layout: Layout) -> list[int]:
    return list(map(Partitioning(total, layout).count_samples, layout.iterate_readers()))


def _pieces(shard_list: ShardList, storage: Storage, counts: np.ndarray, layout: Layout) -> list[int]:
    order = shard_list.create_shard_order(
        storage, shard_list.resolve_seed(shard_list.get_catalog(storage), PlanOptions())
    )
    pieces = (
        [p for group in order.iterate_groups(layout, reader, 0, 0, 1) for p in group]
        for reader in layout.iterate_readers()
    )
    return [sum(len(range(p.start, counts[p.shard], p.stride)) for p in own if p.shard >= 0) for own in pieces]


def _locate(
    batches: list[list[str]], catalog: Catalog, counts: np.ndarray, storage: Storage
) -> tuple[np.ndarray, list[list[int]]]:
    """The edges of the data's parts, and the part of each sample. The parts are the shards, unless those are few."""
    firsts = compute_bounds(counts)
    origins = [[origin.split("\0") for origin in batch] for batch in batches]
    shards = {redact_url(url): number for number, url in enumerate(catalog.urls)}
    if len(shards) >= 10:
        return firsts, [[shards[url] for url, _ in batch] for batch in origins]
    edges = np.arange(_PARTS + 1) * firsts[-1] // _PARTS
    places: dict[tuple[str, str], int] = {(url, key): 0 for batch in origins for url, key in batch}
    for name, number in shards.items():
        keys = (
            key for piece in read_shard(catalog.urls[number], storage, data=False) for key in piece.table.get_keys()
        )
        places.update({(name, key): at for at, key in enumerate(keys, firsts[number]) if (name, key) in places})
    return edges, [(edges.searchsorted([places[url, key] for url, key in b], "right") - 1).tolist() for b in origins]
