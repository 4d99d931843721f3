"""Adding the fields of other shards to the samples, by key."""

from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np

from streamshard.errors import ShardError
from streamshard.pipeline.chunks import Chunk, Columns, Rows
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS, Keys
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Node, Stream
from streamshard.sources.key_index import NOT_FOUND, KeyIndex
from streamshard.sources.members import DownloadedChunk, create_sample_chunk
from streamshard.sources.reading import CHUNK_BYTES, LoadResult, ReadSettings
from streamshard.sources.shard_list import ShardList
from streamshard.storage.patterns import Urls
from streamshard.storage.store import Storage
from streamshard.storage.urls import redact_url
from streamshard.tar.access import open_shard
from streamshard.tar.catalog import Catalog
from streamshard.tar.indexed import IndexedShards
from streamshard.tar.stream import stream_samples
from streamshard.tar.table import Table, find_run_boundaries

_UNINDEXED_REMEDY = (
    "Joined shards without an index must have the same keys as the originals, shard for shard. Write the new fields "
    "again from the original shards, or run `streamshard index` on them."
)
_INDEXED_REMEDY = "Write the new fields for every sample, or exclude the others with where= or subset=."
_MAX_CACHED_KEYS = 16 << 20
"""Keys of reordered, indexed shards whose positions a worker caches, at 16 bytes each."""
_MAX_CACHED_UNINDEXED_SHARDS = 16


class Join(Stage):
    """Add the fields of other shards, by key. A field that both have takes the joined value.

    Args:
        urls: The shards to join. Indexed ones may have any sharding and order, and further samples. Otherwise the n-th
            must have the same keys as the dataset's n-th shard, in any order.
    """

    name = "join"

    def __init__(self, urls: Urls) -> None:
        self.shard_list = ShardList(urls)
        self._cache: dict[tuple[Any, ...], JoinedShards] = {}

    def open(self, node: Node, context: Context, state: State) -> Stream[Any]:
        raise ValueError("join must come right after WebDataset(...), before decode and the other stages.")

    def resolve_shards(self, shard_list: ShardList, originals: Catalog, storage: Storage) -> JoinedShards:
        """Return the shards to join to `originals`, the catalog of `shard_list`. Workers inherit the result."""
        catalog = self.shard_list.get_catalog(storage)
        if originals.counts is not None and catalog.indexed and shard_list.sampler is None:
            subset = shard_list.get_subset(originals, storage)
            distinct_count = sum(dict(zip(originals.urls, originals.counts.tolist())).values())
            required_count = distinct_count if subset is None else len(subset) - (originals.total - distinct_count)
            if catalog.total < required_count:
                raise ShardError(
                    f"The joined shards, such as {redact_url(catalog.urls[0])}, have {catalog.total:,} samples, and "
                    f"the dataset has {required_count:,}. {_INDEXED_REMEDY}"
                )
        key = (tuple(originals.urls), originals.indexed, storage.index_dir)
        if key not in self._cache:
            self._cache[key] = JoinedShards(catalog, originals, storage)
        return self._cache[key]


class JoinedShards:
    """The shards in `catalog`, checked against the `originals` as far as that is possible without reading samples.

    Attributes:
        key_index: The positions of all keys in `catalog`, or None while each shard seems to have its original's keys.
    """

    def __init__(self, catalog: Catalog, originals: Catalog, storage: Storage) -> None:
        self.catalog, self.originals, self._storage = catalog, originals, storage
        self.key_index: KeyIndex | None = None
        if catalog.indexed:
            if not self._may_be_parallel():
                self.load_key_index()
        elif originals.indexed:
            raise ShardError(
                f"{redact_url(catalog.urls[0])} cannot be joined to indexed shards, which are read in any order, "
                "without an index of its own. Run `streamshard index` on the joined shards."
            )
        elif len(catalog.urls) != len(originals.urls):
            raise ShardError(
                f"{len(catalog.urls):,} shards cannot be joined to {len(originals.urls):,}. {_UNINDEXED_REMEDY}"
            )

    def _may_be_parallel(self) -> bool:
        """Return whether the sample counts, and the keys of the largest shard, equal those of the originals."""
        counts, original_counts = self.catalog.counts, self.originals.counts
        if counts is None or original_counts is None:
            return len(self.catalog.urls) == len(self.originals.urls)
        if not np.array_equal(counts, original_counts):
            return False

        def read_keys(catalog: Catalog) -> np.ndarray:
            with closing(IndexedShards(catalog, self._storage)) as shards:
                return np.sort(shards.read_shard_table(int(counts.argmax())).keys)

        return np.array_equal(read_keys(self.catalog), read_keys(self.originals))

    def load_key_index(self) -> KeyIndex:
        """Return `key_index`, after reading all indexes if it is None."""
        if self.key_index is None:
            with closing(IndexedShards(self.catalog, self._storage)) as shards:
                self.key_index = KeyIndex(self.catalog, shards, range(len(self.catalog.urls)))
        return self.key_index


class Joiner:
    def __init__(self, joined: JoinedShards, settings: ReadSettings, share: float = 1.0) -> None:
        self._joined, self._catalog = joined, joined.catalog
        self._settings = ReadSettings(settings.storage)
        self._shards = IndexedShards(joined.catalog, settings.storage, share)
        # All indexed shards are in use at once, and unindexed ones only a few at a time.
        max_count = 1 if self._catalog.counts is None else int(self._catalog.counts.max(initial=1))
        self._get_shard_index = lru_cache(max(_MAX_CACHED_KEYS // max_count, 64))(self._create_shard_index)
        self._get_samples = lru_cache(_MAX_CACHED_UNINDEXED_SHARDS)(self._read_samples)

    def close(self) -> None:
        self._shards.close()
        self._get_shard_index.cache_clear()
        self._get_samples.cache_clear()

    def check_count(self, shard: int, original_count: int) -> None:
        """Raise if the unindexed partner of `shard` does not have `original_count` samples."""
        if not self._catalog.indexed and (joined_count := len(self._get_samples(shard))) != original_count:
            raise ShardError(
                f"{redact_url(self._catalog.urls[shard])} has {joined_count:,} samples, and "
                f"{redact_url(self._joined.originals.urls[shard])} has {original_count:,}. {_UNINDEXED_REMEDY}"
            )

    def add_fields(self, result: LoadResult, shards: np.ndarray, ordinals: np.ndarray) -> None:
        """Add the joined fields to the samples in `result`, which have these `ordinals` in the original `shards`."""
        chunk = _materialize(result.chunk)
        if len(chunk) == 0:
            return
        sample_keys = chunk.values[0] if isinstance(chunk, Columns) else [row["__key__"] for row in chunk.to_rows()]
        if self._catalog.counts is None:
            joined: Chunk = Rows(list(map(self._find_sample, shards.tolist(), sample_keys)), chunk.keys)
        else:
            table, joined_shards = self._find_table(shards, ordinals, sample_keys)
            loaded = self._settings.load(
                table, joined_shards, self._shards.open_blob, sample_keys, chunk.keys, is_remote=self._catalog.remote
            )
            joined, result.byte_count = _require_intact(loaded), result.byte_count + loaded.byte_count
        if isinstance(chunk, Columns) and isinstance(joined, Columns):
            merged = _merge_fields(
                dict(zip(chunk.names or (), chunk.values)), dict(zip(joined.names or (), joined.values))
            )
            result.chunk = Columns(tuple(merged), list(merged.values()), chunk.keys)
        else:
            result.chunk = Rows(list(map(_merge_fields, chunk.to_rows(), joined.to_rows())), chunk.keys)

    def _find_table(self, shards: np.ndarray, ordinals: np.ndarray, sample_keys: list[str]) -> tuple[Table, np.ndarray]:
        """Return the table of the indexed samples with `sample_keys`, and the joined shard of each."""
        counts, positions = self._catalog.counts, None
        if counts is not None and self._joined.key_index is None:
            # Parallel shards nearly always have the same order, which saves reading whole indexes.
            table = self._shards.read_table(shards, ordinals) if (ordinals < counts[shards]).all() else None
            if table is not None and table.get_keys() == sample_keys:
                return table, shards
            positions = self._find_in_parallel_shards(shards, sample_keys)
        if positions is None or NOT_FOUND in positions:
            positions = self._joined.load_key_index().find_positions(sample_keys)
        is_missing = positions == NOT_FOUND
        if not is_missing.any():
            joined_shards, joined_ordinals = self._catalog.locate(positions)
            table = self._shards.read_table(joined_shards, joined_ordinals)
            if (joined_keys := table.get_keys()) == sample_keys:
                return table, joined_shards
            is_missing = np.array(joined_keys) != np.array(sample_keys)
        index = int(is_missing.argmax())
        raise ShardError(
            f"The joined shards, such as {redact_url(self._catalog.urls[0])}, have no sample {sample_keys[index]!r}, "
            f"which {redact_url(self._joined.originals.urls[shards[index]])} has. {_INDEXED_REMEDY}"
        )

    def _find_in_parallel_shards(self, shards: np.ndarray, sample_keys: list[str]) -> np.ndarray:
        positions, order = np.empty(len(sample_keys), np.int64), np.argsort(shards, kind="stable")
        for indices in np.split(order, find_run_boundaries(shards[order])[1:-1]):
            key_index = self._get_shard_index(int(shards[indices[0]]))
            positions[indices] = key_index.find_positions([sample_keys[index] for index in indices.tolist()])
        return positions

    def _create_shard_index(self, shard: int) -> KeyIndex:
        return KeyIndex(self._catalog, self._shards, range(shard, shard + 1))

    def _find_sample(self, shard: int, key: str) -> dict[str, Any]:
        if (sample := self._get_samples(shard).get(key)) is None:
            raise ShardError(
                f"{redact_url(self._catalog.urls[shard])} has no sample {key!r}, which "
                f"{redact_url(self._joined.originals.urls[shard])} has. {_UNINDEXED_REMEDY}"
            )
        return sample

    def _read_samples(self, shard: int) -> dict[str, dict[str, Any]]:
        """Return the samples of an unindexed shard, by key."""
        url = self._catalog.urls[shard]
        samples: dict[str, dict[str, Any]] = {}
        for chunk in self._read_shard(url):
            for sample in chunk.to_rows():
                if samples.setdefault(sample["__key__"], sample) is not sample:
                    raise ShardError(
                        f"{redact_url(url)} has the key {sample['__key__']!r} twice, so it cannot be joined by key. "
                        "Write each sample once."
                    )
        return samples

    def _read_shard(self, url: str) -> Iterator[Chunk]:
        blob, scanned_table, error = open_shard(url, self._settings.storage, use_index=False)
        with blob:
            if error is not None:
                raise error
            if scanned_table is None:
                for table, values in stream_samples(blob, blob.stream()):
                    yield create_sample_chunk(table, values, [""] * len(table), NO_KEYS)
                return
            for part in scanned_table.split_by_size(CHUNK_BYTES):
                zeros = np.zeros(len(part), np.int64)
                urls, keys = [""] * len(part), Keys.create(zeros, 0)
                yield _require_intact(self._settings.load(part, zeros, lambda _: blob, urls, keys, is_remote=False))


def _require_intact(result: LoadResult) -> Chunk:
    if result.errors:
        raise result.errors[0][0]
    return _materialize(result.chunk)


def _materialize(chunk: Chunk) -> Chunk:
    return chunk.slice(0, len(chunk)) if isinstance(chunk, DownloadedChunk) else chunk


def _merge_fields(original: dict[str, Any], joined: dict[str, Any]) -> dict[str, Any]:
    return {**original, **joined, "__url__": original["__url__"]}
