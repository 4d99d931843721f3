"""Reading any samples of indexed shards by their positions."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from streamshard.errors import ShardError
from streamshard.pipeline.chunks import EMPTY_CHUNK, concatenate_chunks
from streamshard.pipeline.keys import Keys
from streamshard.sources.join import JoinedShards, Joiner
from streamshard.sources.reading import LoadResult, ReadSettings
from streamshard.storage.urls import redact_url
from streamshard.tar.catalog import Catalog
from streamshard.tar.indexed import IndexedShards
from streamshard.tar.table import Table


class Fetcher:
    """Returns samples in the order in which they are requested. `share` is this reader's fraction of the dataset."""

    def __init__(self, catalog: Catalog, settings: ReadSettings, joins: list[JoinedShards], share: float = 1.0) -> None:
        # A lazy field would decompress its frame a second time.
        self._catalog, self._settings = (
            catalog,
            replace(settings, lazy_stats=None) if catalog.is_compressed else settings,
        )
        self._shards = IndexedShards(catalog, settings.storage, share)
        self._joiners = [Joiner(joined, settings, share) for joined in joins]

    @cached_property
    def _redacted_urls(self) -> np.ndarray:
        return np.full(len(self._catalog.urls), None)

    def close(self) -> None:
        self._shards.close()
        for joiner in self._joiners:
            joiner.close()

    def load_all(self, keys: Keys, positions: np.ndarray) -> tuple[Keys, LoadResult]:
        return next(self.load_in_parts(keys, positions, len(keys)))

    def load_in_parts(self, keys: Keys, positions: np.ndarray, part_size: int) -> Iterator[tuple[Keys, LoadResult]]:
        """Look the samples up together, and read them `part_size` at a time."""
        shards, ordinals = self._catalog.locate(positions)
        table = None
        try:
            table = self._shards.read_table(shards, ordinals)
        except ShardError:
            if not self._settings.may_skip:
                raise
        if table is not None and not self._catalog.remote:
            part_size = max(part_size, self._settings.count_lazy_load(table))
        for start in range(0, len(keys), part_size):
            stop = start + part_size
            part_table, part_keys = None if table is None else table.slice(start, stop), keys.slice(start, stop)
            yield part_keys, self._load(part_table, shards[start:stop], ordinals[start:stop], part_keys)

    def _load(self, table: Table | None, shards: np.ndarray, ordinals: np.ndarray, keys: Keys) -> LoadResult:
        """Without a table, or after an error that a handler may skip, read each shard separately to lose no other."""
        if table is not None:
            try:
                return self._read(table, shards, ordinals, keys)
            except ShardError:
                if not self._settings.may_skip:
                    raise
        parts = []
        for shard in np.unique(shards).tolist():
            indices = np.flatnonzero(shards == shard)
            try:
                table = self._shards.read_table(shards[indices], ordinals[indices])
                parts.append(self._read(table, shards[indices], ordinals[indices], keys.take(indices)))
            except ShardError as error:
                parts.append(LoadResult(EMPTY_CHUNK, 0, [(error, len(indices))]))
        chunk = concatenate_chunks(part.chunk for part in parts)
        errors = [error for part in parts for error in part.errors]
        return LoadResult(chunk.take(np.argsort(chunk.keys.ids)), sum(part.byte_count for part in parts), errors)

    def _read(self, table: Table, shards: np.ndarray, ordinals: np.ndarray, keys: Keys) -> LoadResult:
        urls = self._get_urls(shards)
        result = self._settings.load(table, shards, self._shards.open_blob, urls, keys, is_remote=self._catalog.remote)
        for joiner in self._joiners:
            was_read = np.isin(keys.ids, result.chunk.keys.ids) if result.errors else slice(None)
            joiner.add_fields(result, shards[was_read], ordinals[was_read])
        return result

    def _get_urls(self, shards: np.ndarray) -> list[str]:
        urls = self._redacted_urls[shards].tolist()
        if None in set(urls):
            for shard in np.unique(shards).tolist():
                self._redacted_urls[shard] = self._redacted_urls[shard] or redact_url(self._catalog.urls[shard])
            urls = self._redacted_urls[shards].tolist()
        return urls
