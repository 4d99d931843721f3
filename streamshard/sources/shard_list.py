"""The shard list: the settings that decide which reader reads which samples."""

import operator
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from torch.utils.data import DistributedSampler

from streamshard.distributed.ranks import Rank, get_explicit_rank, get_global_rank, get_mesh_rank
from streamshard.distributed.store import get_job_seed
from streamshard.metadata.query import normalize_tables, open_metadata, select_positions
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.order.partitioning import Layout, Reader
from streamshard.order.shard_order import NO_SHARD, ShardOrder, ShardSlice
from streamshard.pipeline.epochs import get_environment_epoch
from streamshard.pipeline.nesting import Entropy, PlanOptions, get_current_context, get_worker_and_count
from streamshard.sources.subset import resolve_subset
from streamshard.storage.patterns import Urls, expand_urls_by_source
from streamshard.storage.store import Storage
from streamshard.storage.urls import is_local, is_stream_url, redact_url
from streamshard.tar.catalog import Catalog, build_catalog

SPLITS = ("auto", "shard", "slice", "resample", "none")


@dataclass(frozen=True, eq=False, repr=False)
class ShardList:
    """Decides which rank and worker reads which samples in each epoch.

    Args:
        urls: A path, URL, brace pattern, glob, directory, `a::b`, or a list of those.
        split: "auto" gives equal counts, mixed over the whole dataset, where shards are indexed; and otherwise whole
            shards, sliced if there are fewer than readers. "shard" gives whole shards, and "slice" every n-th sample.
            "resample" samples with replacement, infinitely. With "none", every rank reads everything.
        shuffle: Whether each epoch has a new order.
        seed: By default it is derived from the data, or for "resample" chosen at random.
        weights: For "resample", the relative probability of the samples of each shard, or of each source in `urls`.
        sampler: For indexed shards, a torch sampler or batch sampler that sets the order.
        rank: The data-parallel rank. With `world_size` it overrides `mesh`, `torch.distributed` and `RANK`.
        world_size: The number of data-parallel ranks.
        mesh: A `DeviceMesh`, whose data-parallel dimensions split the data.
        subset: For indexed shards, the keys or positions of the samples to read, or one boolean for each sample.
        where: For shards with metadata, a SQL condition. Only the samples of `subset` that satisfy it are read.
        metadata: Parquet files or pyarrow tables whose columns are joined to the samples by key, for `where`.
        node_affinity: Keep each node on the same part of the data, for the sake of its cache.
    """

    urls: Urls
    split: str = "auto"
    shuffle: bool = True
    seed: int | None = None
    weights: Sequence[float] | None = None
    sampler: Iterable[Any] | None = None
    rank: int | None = None
    world_size: int | None = None
    mesh: InitVar[Any] = None
    _: KW_ONLY
    subset: Iterable[str] | Iterable[int] | None = None
    where: str | None = None
    metadata: Any = None
    node_affinity: bool = False
    _mesh_rank: Rank | None = None
    _entropy: Entropy | None = None
    _cache: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self, mesh: Any) -> None:
        self._check_settings()
        # Iterators can be read only once, and a mesh cannot be pickled.
        if not isinstance(self.urls, (str, os.PathLike, list)):
            object.__setattr__(self, "urls", list(self.urls))
        if self.subset is not None and not isinstance(self.subset, (list, range, np.ndarray)):
            object.__setattr__(self, "subset", [self.subset] if isinstance(self.subset, str) else list(self.subset))
        object.__setattr__(self, "metadata", normalize_tables(self.metadata) or None)
        if isinstance(self.sampler, Iterator):
            object.__setattr__(self, "sampler", list(self.sampler))
        if mesh is not None:
            object.__setattr__(self, "_mesh_rank", get_mesh_rank(mesh))
        if self.split == "resample" and self.seed is None and self._entropy is None:
            object.__setattr__(self, "_entropy", Entropy.create())

    def _check_settings(self) -> None:
        if self.split not in SPLITS:
            raise ValueError(f"split={self.split!r} is not one of {', '.join(map(repr, SPLITS))}.")
        if self.weights is not None:
            weights = np.asarray(self.weights, float)
            if self.split != "resample":
                raise ValueError('weights need split="resample": an epoch of any other split has each sample once.')
            if weights.ndim != 1 or not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
                raise ValueError("weights must be a list of finite numbers, none negative and not all zero.")
        if any(isinstance(item, DistributedSampler) for item in (self.sampler, getattr(self.sampler, "sampler", None))):
            raise ValueError("A DistributedSampler would split the data twice. Leave it out: the shard list splits.")
        if self.where is not None and not isinstance(self.where, str):
            raise TypeError(f"where must be a SQL condition such as 'cls = 3', not {type(self.where).__name__}.")
        if self.selects_samples and self.split not in ("auto", "none"):
            raise ValueError(f'sampler, subset and where need split="auto" or "none", not {self.split!r}.')
        if self.node_affinity and (self.sampler is not None or self.split not in ("auto", "shard")):
            raise ValueError('node_affinity needs split="auto" or "shard", and no sampler.')
        get_explicit_rank(self.rank, self.world_size)

    def __getstate__(self) -> dict[str, Any]:
        # multiprocessing would send a sampler's torch.Generator in shared memory that is gone before a worker starts.
        return {**vars(self), "sampler": PickledValue(self.sampler)}

    def __repr__(self) -> str:
        first = self.urls[0] if isinstance(self.urls, list) and self.urls else self.urls
        return f"ShardList({redact_url(str(first))!r}, split={self.split!r}, shuffle={self.shuffle}, seed={self.seed})"

    @property
    def explicit_rank(self) -> Rank | None:
        """The rank from the arguments or the mesh."""
        return get_explicit_rank(self.rank, self.world_size) or self._mesh_rank

    @property
    def selects_samples(self) -> bool:
        """Whether `sampler`, `subset` or `where` chooses samples within the shards, which needs their indexes."""
        return self.sampler is not None or self.subset is not None or self.where is not None

    def _expand_sources(self, storage: Storage) -> list[list[str]]:
        if "sources" not in self._cache:
            self._cache["sources"] = expand_urls_by_source(self.urls, storage)
        return self._cache["sources"]

    def get_urls(self, storage: Storage) -> list[str]:
        return [url for source in self._expand_sources(storage) for url in source]

    def get_catalog(self, storage: Storage, *, strict: bool = True) -> Catalog:
        key = ("catalog", storage.index_dir, strict)
        if key not in self._cache:
            self._cache[key] = build_catalog(self.get_urls(storage), storage, strict=strict)
        return self._cache[key]

    def _get_cached[T](self, key: tuple[Any, ...], storage: Storage, compute: Callable[[], T]) -> T:
        """Cache a value that depends on the selection of samples. Copies from `replace` share the cache."""
        key, sources = (*key, storage.index_dir, self.where), (self.subset, *(self.metadata or ()))
        # Arrays and tables are not hashable, so they are compared by identity, which pickling preserves.
        for cached_sources, value in self._cache.setdefault(key, []):
            if len(cached_sources) == len(sources) and all(map(operator.is_, cached_sources, sources)):
                return value
        value = compute()
        self._cache[key].append((sources, value))
        return value

    def get_subset(self, catalog: Catalog, storage: Storage) -> np.ndarray | None:
        """Return the sorted positions in `catalog` that `subset` and `where` select, or None if neither is given."""

        def compute_positions() -> np.ndarray | None:
            positions = None if self.subset is None else resolve_subset(self.subset, catalog, storage)
            if self.where is None:
                return positions
            matches = select_positions(open_metadata(catalog, storage, self.metadata), self.where, catalog.total)
            return matches if positions is None else np.intersect1d(positions, matches, assume_unique=True)

        # `subset` alone is not cached, because the user may edit its list.
        return compute_positions() if self.where is None else self._get_cached(("subset",), storage, compute_positions)

    def read_column(self, name: str, storage: Storage) -> np.ndarray:
        """Return the numeric metadata column `name` for all samples, in catalog order and before any subset.

        The array is cached and read-only. Integers are int32 if they fit and otherwise int64, so convert them before
        multiplying. Other numbers are float64. A missing value is an error in a sample of the subset, and otherwise 0.
        """

        def read_numbers() -> np.ndarray:
            catalog = self.get_catalog(storage)
            return open_metadata(catalog, storage, self.metadata).read_numbers(name, self.get_subset(catalog, storage))

        return self._get_cached(("column", name), storage, read_numbers)

    def get_weights(self, storage: Storage) -> np.ndarray:
        sizes = [len(source) for source in self._expand_sources(storage)]
        weights = np.ones(sum(sizes)) if self.weights is None else np.asarray(self.weights, float)
        if len(weights) not in (sum(sizes), len(sizes)):
            raise ValueError(
                f"There are {len(weights)} weights for {sum(sizes)} shards from {len(sizes)} sources. "
                "Give one for each shard or one for each source."
            )
        return weights if len(weights) == sum(sizes) else np.repeat(weights, sizes)

    def resolve_seed(self, catalog: Catalog, options: PlanOptions, *, has_replicas: bool = False) -> int:
        """Return `seed` or its default. `has_replicas` says that other processes must read the same samples."""
        if self.seed is not None or options.is_version1:
            return int(self.seed or 0)
        first_url = redact_url(catalog.urls[0]) if catalog.urls else ""
        # The fingerprint of unindexed, remote shards covers only their file names.
        is_known_by_content = catalog.indexed or is_local(first_url)
        location = "" if is_known_by_content else first_url if is_stream_url(first_url) else urlsplit(first_url).path
        data_seed = derive_seed(purposes.DEFAULT_SEED, catalog.fingerprint, location) >> 1
        entropy = options.entropy or self._entropy
        if self.split != "resample" or entropy is None:
            return data_seed
        rank = self.explicit_rank
        has_replicas |= rank is not None and rank.world_size < get_global_rank().world_size
        job_seed = entropy.job_seed or (None if options.entropy else get_job_seed())
        if job_seed is None:
            return data_seed if has_replicas else derive_seed(data_seed, entropy.process_seed) >> 1
        return derive_seed(data_seed, job_seed, 0 if has_replicas else entropy.creation_number) >> 1

    @property
    def ranks_per_node(self) -> int:
        """0 unless each node keeps to its part of the data."""
        if not self.node_affinity:
            return 0
        process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        rank = self.explicit_rank
        replica_count = max(get_global_rank().world_size // rank.world_size, 1) if rank else 1
        return max(process_count // replica_count, 1)

    def create_shard_order(self, storage: Storage, seed: int, split: str | None = None) -> ShardOrder:
        return ShardOrder(self.get_weights(storage), split or self.split, self.shuffle, seed, self.ranks_per_node)

    def resolve_url_seed(self, options: PlanOptions) -> int:
        """Return the seed for stages that open the shards themselves, for which the URLs may be any strings."""
        if "url catalog" not in self._cache:
            self._cache["url catalog"] = Catalog(self.get_urls(Storage()))
        return self.resolve_seed(self._cache["url catalog"], options)

    def iterate_whole_shards(
        self, seed: int, layout: Layout, reader: Reader, epoch: int, repetition: int = 0, start: int = 0
    ) -> Iterator[ShardSlice]:
        """Yield a reader's shards from its partition `start` on."""
        order = self.create_shard_order(Storage(), seed, "resample" if self.split == "resample" else "shard")
        for (shard_slice,) in order.iterate_groups(layout, reader, epoch, repetition, 1, first_partition=start):
            if shard_slice.shard != NO_SHARD and shard_slice.partition >= start:
                yield shard_slice

    def iterate_urls(self, layout: Layout, reader: Reader, epoch: int) -> Iterator[dict[str, str]]:
        if self.where is not None:
            raise ValueError("A shard list with where must be followed directly by tarfile_to_samples().")
        urls, seed = self.get_urls(Storage()), self.resolve_url_seed(get_current_context().options)
        slices = self.iterate_whole_shards(seed, layout, reader, epoch)
        return ({"url": urls[shard_slice.shard]} for shard_slice in slices)

    def __iter__(self) -> Iterator[dict[str, str]]:
        """Yield this process's shards as `{"url": ...}`, in the order of epoch `WDS_EPOCH` or 0."""
        rank = Rank() if self.split == "none" else self.explicit_rank or get_global_rank()
        rank.check_unambiguous()
        worker, worker_count = get_worker_and_count()
        layout, reader = Layout(rank.world_size, worker_count), Reader(rank.rank, worker)
        return self.iterate_urls(layout, reader, get_environment_epoch() or 0)


class PickledValue:
    """Is unpickled as `value`, which plain pickle has serialized whichever pickler meets this object."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self._value),)
