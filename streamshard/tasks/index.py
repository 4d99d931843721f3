"""Indexing existing shards."""

import os
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamshard.errors import ShardError
from streamshard.storage.patterns import Urls, expand_urls
from streamshard.storage.store import Storage
from streamshard.storage.urls import is_stream_url, redact_url
from streamshard.tar.index import is_older_version_of, parse_header, write_index
from streamshard.tar.index_builder import build_index
from streamshard.tar.manifest import ShardMetadata, update_manifests
from streamshard.tasks.metadata import MetadataFunction, MetadataTask
from streamshard.tasks.output_pattern import get_absolute_url
from streamshard.tasks.reading import read_shard
from streamshard.tasks.runner import open_runner


@dataclass(frozen=True)
class IndexResult:
    """The result of `index`."""

    shards: dict[str, ShardMetadata]
    """The manifest entry of each valid shard, by URL. A shard without range reads has no digest or index."""
    changed: list[str]
    """The URLs of the shards whose previous index did not match and was replaced."""
    faults: list[str]
    """An error message for each shard that could not be indexed, or whose metadata could not be written."""
    warnings: list[str]
    """A message for each shard with members whose metadata is null because they cannot be parsed."""


def open_shards(
    urls: Urls,
    index_dir: str | os.PathLike[str] | None,
    options: dict[str, Any] | None,
    *,
    allow_incomplete: bool = False,
) -> tuple[list[str], Storage]:
    """Return the distinct absolute shard URLs in `urls`, and storage settings that work in any worker.

    `index_dir` and `options` are the arguments of `Storage`. `allow_incomplete` accepts a directory with missing
    shards.
    """
    storage = Storage(options=options, cache_size=0, index_dir=index_dir and get_absolute_url(os.fspath(index_dir)))
    return list(
        dict.fromkeys(map(get_absolute_url, expand_urls(urls, storage, allow_incomplete=allow_incomplete)))
    ), storage


def index(
    urls: Urls,
    *,
    metadata: bool | MetadataFunction | None = False,
    index_dir: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> IndexResult:
    """Read shards completely, and write their indexes and manifests.

    A compressed shard that is not seekable zstd gets its sample count in the manifest, but no index. A damaged shard is
    reported in the result's `faults` and does not stop the others.

    Args:
        urls: Paths, URLs, directories, globs or brace patterns.
        metadata: True stores a row of columns for each sample, for `where=` and `read_metadata`. A function does so
            too, and returns a dict of further columns for a sample, whose fields it receives as bytes.
        index_dir: The directory or URL for the indexes, manifests and metadata. The default is beside the shards.
        workers: The number of local processes. The default is one for each core, up to 32.
        executor: A `concurrent.futures.Executor` to use instead of local processes.
        storage_options: fsspec's options for remote URLs.
        progress: Whether to show a progress bar.
    """
    shards, storage = open_shards(urls, index_dir, storage_options, allow_incomplete=True)
    if command := next(filter(is_stream_url, shards), None):
        raise ValueError(f"{redact_url(command)} is a command, so it cannot have an index. Pass a path or a URL.")
    metadata_task = MetadataTask.create(metadata, storage)
    with open_runner(executor, workers, progress, map(str, map(storage.get_index_url, shards))) as runner:
        results = dict(zip(shards, runner.map_shards("Indexing", partial(_index_shard, storage), shards)))
        successes = {url: result for url, result in results.items() if not isinstance(result, str)}
        entries = {url: entry for url, (entry, _) in successes.items()}
        update_manifests(storage, entries)
        metadata_errors, warnings = metadata_task.write_files(runner, list(entries)) if metadata_task else ([], [])
    changed = [url for url, (_, replaced) in successes.items() if replaced]
    errors = [result for result in results.values() if isinstance(result, str)]
    return IndexResult(entries, changed, errors + metadata_errors, warnings)


def _index_shard(storage: Storage, url: str) -> tuple[ShardMetadata, bool] | str:
    index_url = storage.get_index_url(url) or ""
    try:
        with storage.open(url) as blob:
            size = blob.size
            index_data = build_index(blob)
        sample_count = (
            0
            if index_data
            else sum(len(sample_range.table) for sample_range in read_shard(url, storage, use_index=False))
        )
    except ShardError as error:
        return str(error)
    # An index stays valid even if the server currently ignores Range.
    previous_index = None if size is None else storage.read_optional(index_url)
    try:
        if index_data is None and previous_index is not None:
            storage.remove(index_url)
        elif index_data is not None and index_data != previous_index:
            write_index(storage, url, index_data)
    except OSError as error:
        raise OSError(
            f"{redact_url(index_url)} cannot be written: {error.strerror or error}. "
            "Pass --index-dir to store indexes elsewhere."
        ) from error
    was_replaced = previous_index not in (None, index_data)
    if index_data is None:
        return ShardMetadata(sample_count, size or 0, None), was_replaced
    header = parse_header(index_data, lambda *_: b"", redact_url(url))
    return header.manifest_entry, was_replaced and not is_older_version_of(previous_index or b"", header)
