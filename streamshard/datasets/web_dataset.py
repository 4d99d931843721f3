"""WebDataset: a shard list and its reader, with the chained methods."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from streamshard.datasets.assemble import ShuffledWithSamples, UserSplitter
from streamshard.datasets.data_pipeline import DataPipeline
from streamshard.domain.split import DomainSplit
from streamshard.integrations.webdataset import translate_stage
from streamshard.pipeline.handlers import Handler, reraise_exception
from streamshard.sources.reading import ReadSettings
from streamshard.sources.shard_list import ShardList
from streamshard.sources.simple_lists import SimpleShardList
from streamshard.sources.urls import ReadShards
from streamshard.stages.subsample import split_by_node, split_by_worker
from streamshard.storage.patterns import Urls
from streamshard.storage.store import Storage


class WebDataset(DataPipeline):
    """The samples of tar shards, as dicts of `__key__`, `__url__` and the bytes of each field.

        dataset = WebDataset("train-{000000..000127}.tar").shuffle(1000).decode("rgb8").to_tuple("jpg", "cls")

    Args:
        urls: A path, URL, brace pattern, glob, directory, list of those, or `ShardList`.
        shardshuffle: True, or any positive number, for a new order in each epoch. Unset, it is on when the pipeline
            has a shuffle stage.
        seed: Reaches every stage. By default it is derived from the data, or with `resampled` chosen at random.
        resampled: Sample with replacement, infinitely: `split="resample"`.
        handler: Receives each `ShardError`, and returns true to skip what is damaged.
        cache_dir, cache_size, storage_options, index_dir, timeout, retries: How remote shards are reached.
        readahead: The bytes of samples that each worker may read ahead from remote, indexed shards.
        domain: A `DomainSplit`: the ranks of a group take the same samples, and each reads only its part.
        nodesplitter, workersplitter: As in webdataset. None for `nodesplitter` gives every rank everything.
        select_files, rename_files: Functions of a member's name. With either, shards are read without their indexes.
        empty_check: Raise if the stages drop every sample.
        **shard_list: For `ShardList`: `split`, `weights`, `sampler`, `subset`, `where`, `metadata`, `rank`,
            `world_size`, `mesh` and `node_affinity`.

    `mode="resampled"` is `resampled=True`. Shuffling is always deterministic, whatever `detshuffle` is. As in
    webdataset, `repeat` and `verbose` have no effect. `url_to_name` cannot be combined with a cache.
    """

    def __init__(
        self,
        urls: Urls | ShardList,
        shardshuffle: bool | int | None = None,
        seed: int | None = None,
        resampled: bool = False,
        handler: Handler = reraise_exception,
        *,
        cache_dir: str | None = None,
        cache_size: float | None = None,
        storage_options: dict[str, Any] | None = None,
        index_dir: str | None = None,
        timeout: float = Storage.timeout,
        retries: int = Storage.retries,
        readahead: float = ReadSettings.readahead,
        domain: DomainSplit | None = None,
        nodesplitter: Any = split_by_node,
        workersplitter: Any = split_by_worker,
        select_files: Callable[[str], object] | None = None,
        rename_files: Callable[[str], str] | None = None,
        empty_check: bool = True,
        mode: str | None = None,
        detshuffle: bool = True,
        repeat: bool = False,
        url_to_name: object = None,
        verbose: bool = False,
        **shard_list: Any,
    ) -> None:
        if callable(shardshuffle):
            raise TypeError("The second argument of WebDataset is shardshuffle. Pass the handler as handler=.")
        if mode not in (None, "resampled"):
            raise ValueError(f'mode={mode!r} is not None or "resampled".')
        if url_to_name is not None and (cache_dir or os.environ.get("WDS_CACHE")):
            raise ValueError("url_to_name cannot name the files of the cache, which holds byte ranges. Leave it out.")
        storage = Storage(storage_options, cache_dir, cache_size, index_dir, timeout, retries)
        reader = ReadShards(
            handler, select_files, rename_files, storage=storage, readahead=int(readahead), domain=domain
        )
        node_splitter, worker_splitter = translate_stage(nodesplitter), translate_stage(workersplitter or None)
        explicit_names = [name for name, value in shard_list.items() if value is not None]
        if resampled or mode == "resampled":
            shard_list["split"] = "resample"
        elif node_splitter is None and not isinstance(urls, ShardList):
            shard_list.setdefault("split", "none")
        if seed is not None:
            shard_list["seed"] = int(seed)
        if shardshuffle is not None:
            shard_list["shuffle"] = shardshuffle > 0
        shards = replace(urls, **shard_list) if isinstance(urls, ShardList) else ShardList(urls, **shard_list)
        head: Any = shards if shardshuffle is not None or isinstance(urls, ShardList) else ShuffledWithSamples(shards)
        if shards.split == "resample" or (
            node_splitter in (split_by_node, None) and worker_splitter is split_by_worker
        ):
            super().__init__(head, reader)
            # Errors are raised here, and the workers inherit the catalog and the result of `where`.
            catalog = shards.get_catalog(storage, strict=not reader.settings.may_skip)
            if shards.where is not None:
                shards.get_subset(catalog, storage)
        else:
            explicit_names += ["where"] if shards.where is not None and "where" not in explicit_names else []
            if explicit_names:
                raise ValueError(
                    f"{' and '.join(explicit_names)} cannot be combined with nodesplitter or workersplitter."
                )
            simple = SimpleShardList(shards.get_urls(storage), (shards.seed or 0) if shardshuffle else None)
            node_splitter = node_splitter if node_splitter in (split_by_node, None) else UserSplitter(node_splitter)
            super().__init__(simple, node_splitter, worker_splitter, reader)
        self._checks_empty = empty_check
