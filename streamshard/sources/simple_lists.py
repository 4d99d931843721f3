"""webdataset's shard lists, for list-style pipelines."""

import sys
from collections.abc import Iterator
from itertools import islice

from torch.utils.data import IterableDataset

from streamshard.order.partitioning import Layout, Reader
from streamshard.pipeline.epochs import get_environment_epoch
from streamshard.pipeline.nesting import derive_shared_seed, derive_unique_seed, parent_context
from streamshard.sources.shard_list import ShardList
from streamshard.storage.patterns import Urls, expand_urls
from streamshard.storage.store import Storage


class SimpleShardList(IterableDataset):
    """Every shard as `{"url": ...}`, not split among ranks or workers.

    Args:
        urls: A path, URL, brace pattern, glob, directory, or a list of those.
        seed: If given, the shards are shuffled, in a new order in each epoch.

    Changes to the attributes `urls` and `seed` apply from the next iteration on.
    """

    # Subclasses often set `urls` themselves, and do not call `__init__`.
    seed: int | None = None
    _shard_list: ShardList | None = None

    def __init__(self, urls: Urls, seed: int | None = None) -> None:
        self.urls = expand_urls(urls, Storage())
        self.seed = seed
        self.get_shard_list()

    def _create_shard_list(self) -> ShardList:
        return ShardList(list(self.urls), "none", self.seed is not None, self.seed)

    def get_shard_list(self) -> ShardList:
        """Return the equivalent `ShardList`, which caches what it has found out about the shards."""
        if not isinstance(self.urls, list):
            self.urls = expand_urls(self.urls, Storage())
        if self._shard_list is None or self._shard_list.urls != self.urls or self._shard_list.seed != self.seed:
            self._shard_list = self._create_shard_list()
        return self._shard_list

    def __len__(self) -> int:
        return len(self.urls)

    def __iter__(self) -> Iterator[dict[str, str]]:
        epoch = (get_environment_epoch() or 0) if parent_context.get() is None else derive_shared_seed(self)
        return self.get_shard_list().iterate_urls(Layout(), Reader(), epoch)


class ResampledShards(SimpleShardList):
    """Shards that are sampled with replacement, as `{"url": ...}`.

    Args:
        urls: A path, URL, brace pattern, glob, directory, or a list of those.
        nshards: How many shards each worker gets. By default the list is infinite.
        seed: By default it is chosen at random.
        worker_seed: Has no effect: ranks and workers always get different shards.
        deterministic: Has no effect: the shards always follow from `seed`.
        max_urls: More shards than this are an error.
        empty_check: Has no effect: a pattern that matches nothing is always an error.
    """

    nshards = sys.maxsize

    def __init__(
        self,
        urls: Urls,
        nshards: int = sys.maxsize,
        seed: int | None = None,
        worker_seed: object = None,
        deterministic: bool = True,
        max_urls: int | None = None,
        empty_check: bool = True,
    ) -> None:
        super().__init__(urls, seed)
        self.nshards = nshards
        if max_urls is not None and len(self.urls) > max_urls:
            raise ValueError(f"urls has {len(self.urls):,} shards, which is more than max_urls={max_urls:,}.")

    def _create_shard_list(self) -> ShardList:
        return ShardList(list(self.urls), "resample", seed=self.seed)

    def __len__(self) -> int:
        raise TypeError("Resampled shards have no length.")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[dict[str, str]]:
        return islice(self.get_shard_list().iterate_urls(Layout(), Reader(), derive_unique_seed()), self.nshards)
