"""IndexedDataset: indexed shards as a map-style dataset."""

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from streamshard.datasets.data_pipeline import DataPipeline
from streamshard.errors import ShardError
from streamshard.pipeline.keys import Keys
from streamshard.sources.fetcher import Fetcher
from streamshard.sources.reading import ReadSettings
from streamshard.sources.shard_list import ShardList
from streamshard.sources.subset import iterate_shard_keys
from streamshard.sources.urls import ReadShards
from streamshard.stages.map import Map
from streamshard.storage.patterns import Urls
from streamshard.storage.store import Storage
from streamshard.storage.urls import redact_url

_DUPLICATE_KEY = -1


class IndexedDataset(Dataset):
    """The samples of indexed shards, by position or by key.

        dataset = IndexedDataset("train-{000000..000127}.tar", Decoder(["rgb8"]))
        dataset[17], dataset["0017"], len(dataset)

    The first look-up by key reads every index, and keeps the keys in memory.

    Args:
        urls: A path, URL, brace pattern, glob, directory, or a list of those.
        transform: A function that is applied to each sample, such as a `Decoder`.
        storage_options: fsspec's options for remote shards.
        cache_dir: The directory in which remote bytes are cached.
        cache_size: The limit of the cache, in bytes.
        index_dir: The directory or URL of the indexes, if they are not beside the shards.
    """

    def __init__(
        self,
        urls: Urls,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
        cache_dir: str | None = None,
        cache_size: float | None = None,
        index_dir: str | None = None,
    ) -> None:
        self.transform = transform
        self._settings = ReadSettings(Storage(storage_options, cache_dir, cache_size, index_dir))
        self._shard_list = ShardList(urls)
        self._catalog = self._shard_list.get_catalog(self._settings.storage)
        if not self._catalog.indexed:
            raise ShardError(
                f"Access by position needs an index for every shard, such as {redact_url(self._catalog.urls[0])}. "
                "Run `streamshard index` on them; they must be uncompressed or seekable zstd, and readable by range."
            )
        self._positions: dict[str, int] | None = None
        self._fetchers: dict[int, Fetcher] = {}

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls._overrides("__getitem__") and not cls._overrides("__getitems__"):
            # A DataLoader would bypass the subclass's __getitem__.
            cls.__getitems__ = cls._get_items_separately  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_fetchers": {}}

    def __len__(self) -> int:
        return self._catalog.total

    def __getitem__(self, index: int | str) -> Any:
        return (self._read if self._overrides("__getitem__") else self.__getitems__)([index])[0]

    def __getitems__(self, indices: Sequence[int | str]) -> list[Any]:
        """Read the samples at `indices` together, as a `DataLoader` does for each batch."""
        return self._read(indices)

    def _get_items_separately(self, indices: Sequence[int | str]) -> list[Any]:
        return [self[index] for index in indices]

    @classmethod
    def _overrides(cls, *methods: str) -> bool:
        return any(getattr(cls, name) is not getattr(IndexedDataset, name) for name in methods)

    def _read(self, indices: Sequence[int | str]) -> list[Any]:
        if len(indices) == 0:
            return []
        if os.getpid() not in self._fetchers:
            self._fetchers[os.getpid()] = Fetcher(self._catalog, self._settings, [])
        positions = np.array([self._find_position(index) for index in indices])
        _, result = self._fetchers[os.getpid()].load_all(Keys.create(np.arange(len(positions)), 0), positions)
        if result.errors:
            raise result.errors[0][0]
        samples = result.chunk.to_rows()
        return samples if self.transform is None else [self.transform(sample) for sample in samples]

    def to_pipeline(self, *, shuffle: bool, sampler: Any = None) -> DataPipeline:
        """Return the same samples as a stream, shuffled or in the order of `sampler`. `WebLoader` reads them so."""
        if self._overrides("__getitem__", "__getitems__", "__len__"):
            raise TypeError(
                f"WebLoader streams the shards, and would bypass the methods of {type(self).__name__}. Move their "
                "work into transform= and sampler=, or use torch's DataLoader."
            )
        reader = ReadShards(storage=self._settings.storage)
        transform = None if self.transform is None else Map(self.transform)
        return DataPipeline(replace(self._shard_list, shuffle=shuffle, sampler=sampler), reader, transform)

    def keys(self) -> list[str]:
        """Return every sample's key, by position."""
        return [key for _, keys in iterate_shard_keys(self._catalog, self._settings.storage) for key in keys]

    def close(self) -> None:
        """Close the open shards. The next access opens them again."""
        if (fetcher := self._fetchers.pop(os.getpid(), None)) is not None:
            fetcher.close()

    def _find_position(self, index: int | str) -> int:
        if not isinstance(index, str):
            position, total = operator.index(index), self._catalog.total
            if not -total <= position < total:
                raise IndexError(f"There is no sample {position}: the dataset has {total:,}.")
            return position % total
        if self._positions is None:
            positions: dict[str, int] = {}  # Other threads must not see it half filled.
            for position, key in enumerate(self.keys()):
                positions[key] = _DUPLICATE_KEY if key in positions else position
            self._positions = positions
        if self._positions[index] == _DUPLICATE_KEY:
            raise ShardError(f"Several samples have the key {index!r}. Use positions; `keys()` lists them all.")
        return self._positions[index]
