"""Writing a dataset: spill the samples, order them, partition them into shards, and write the shards in parallel."""

import os
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128

from streamshard.errors import ShardError
from streamshard.storage.patterns import Urls
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename
from streamshard.tar.manifest import ShardMetadata, update_manifests
from streamshard.tar.records import decode_name
from streamshard.tar.walk import BLOCK_SIZE
from streamshard.tar.writer import INDEXED_COMPRESSIONS, get_compression
from streamshard.tasks.detect import create_source
from streamshard.tasks.metadata import MetadataFunction, MetadataTask
from streamshard.tasks.output_pattern import OutputPattern
from streamshard.tasks.runner import Runner, open_runner
from streamshard.tasks.shard_task import ShardTask, split_by_size, write_shard
from streamshard.tasks.source import WriteSource
from streamshard.tasks.spill import SpillDirectory, SpillIndex, concatenate_indexes
from streamshard.tasks.work_directory import open_work_directory


@dataclass(frozen=True)
class WriteResult:
    """The result of `write`."""

    shards: dict[str, ShardMetadata]
    """Each shard's `samples` count and `size` in bytes, by URL."""
    classes: list[str] | None
    """The name of each class number, or None if the write did not number any."""
    left_out: dict[str, list[str]]
    """The files that did not become samples, by reason."""
    skipped: int
    """The number of samples that a filter or a function dropped."""
    warnings: list[str]
    """A message for each shard with members whose metadata is null because they cannot be parsed."""

    @property
    def samples(self) -> int:
        """The number of samples written."""
        return sum(entry.samples for entry in self.shards.values())


def write(
    source: WriteSource | Urls,
    pattern: str | os.PathLike[str],
    *,
    max_count: int = 100_000,
    max_size: float = 1e9,
    shuffle: bool = True,
    seed: int = 0,
    compress: bool | str | None = None,
    metadata: bool | MetadataFunction | None = False,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> WriteResult:
    """Write a dataset as shards, with their indexes and a manifest.

        write("photos/", "out/train-%06d.tar", max_count=10_000)

    The output depends only on the samples, the limits and the seed. If an interrupted write is run again, it keeps the
    finished shards.

    Args:
        source: A `FolderSource`, `TableSource`, `ShardSource` or `FunctionSource`, or the paths or URLs of a directory,
            tables or shards.
        pattern: A path, URL or `pipe:` command with a placeholder such as `%06d` for the shard number.
        max_count: The maximum number of samples in a shard.
        max_size: The maximum size of a shard in bytes, before compression. A larger sample gets its own shard.
        shuffle: Whether to order the samples by a seeded hash of their keys. If false, the source order is kept.
        seed: The seed of the shuffle.
        compress: "gz", "zst", "xz", "bz2", True for "gz", or False. The default follows the pattern's extension.
        metadata: True stores a row of columns for each sample, for `where=` and `read_metadata`. A function does so
            too, and returns a dict of further columns for a sample, whose fields it receives as bytes.
        overwrite: Whether to delete all shards that match `pattern`, after the source has been read without error.
        workers: The number of local processes. The default is one for each core, up to 32.
        executor: A `concurrent.futures.Executor` to use instead of local processes.
        work_dir: The directory for temporary files. The default is beside the shards, or for a remote pattern without
            `executor` the system's temporary directory.
        storage_options: fsspec's options for remote URLs.
        progress: Whether to show progress bars.

    Raises:
        FileExistsError: `pattern` matches a shard and `overwrite` is false, or another write to it is running.
        ValueError: The source is invalid, ambiguous or empty. No shard has been changed.
    """
    if max_count < 1 or not max_size >= 1:
        raise ValueError(f"max_count={max_count} and max_size={max_size} must be at least 1.")
    storage = Storage(options=storage_options, cache_size=0)
    target = OutputPattern(pattern, storage)
    compression = get_compression(compress, target.get_shard_url(0))
    metadata_task = MetadataTask.create(metadata, storage)
    if metadata_task and (compression not in INDEXED_COMPRESSIONS or target.is_command):
        raise ValueError("metadata needs indexed shards: use a path or URL as the pattern, and zst or no compression.")
    source = source if isinstance(source, WriteSource) else create_source(source, target)
    if not overwrite:
        target.reject_existing_shards()
    with (
        source.restore_on_failure(),
        open_work_directory(target, work_dir, shared=executor is not None) as work_directory,
        open_runner(executor, workers, progress, [work_directory, target.get_shard_url(0)]) as runner,
    ):
        spill = SpillDirectory(work_directory, storage, seed % (1 << 64), shuffle)
        source_samples = source.spill_samples(spill, runner, target)
        spill_index = concatenate_indexes(source_samples.parts)
        source_samples.parts.clear()
        if len(spill_index.entries) == 0:
            reasons = [f"{len(names):,} left out: {reason}" for reason, names in source_samples.left_out.items()]
            if spill_index.skipped:
                reasons.append(f"{spill_index.skipped:,} dropped")
            raise ValueError("; ".join(["The source has no samples", *reasons]) + ".")
        spill_index = _order_samples(spill, spill_index, source)
        shard_slices = split_by_size(spill_index.entries["size"], max_size - 2 * BLOCK_SIZE, int(max_count))
        shards = [spill_index.entries[shard_slice] for shard_slice in shard_slices]
        fingerprint = xxh3_128(
            repr((compression, get_basename(target.get_shard_url(0)), list(map(len, shards)))).encode()
        )
        fingerprint.update(spill_index.entries["checksum"].tobytes())
        if not overwrite:
            target.reject_existing_shards(fingerprint.hexdigest())
        with storage.batch_changes():
            target.begin(fingerprint.hexdigest(), with_classes=source_samples.classes is not None)
        manifest_entries = _write_shards(target, compression, spill, spill_index, shards, runner)
        update_manifests(storage, manifest_entries)
        if source_samples.classes is not None:
            target.save_classes(source_samples.classes)
        errors, warnings = metadata_task.write_files(runner, list(manifest_entries)) if metadata_task else ([], [])
    target.finish()
    if errors:
        raise ShardError(f"The shards were written, but {len(errors):,} of them without metadata. {errors[0]}")
    return WriteResult(manifest_entries, source_samples.classes, source_samples.left_out, spill_index.skipped, warnings)


def _order_samples(spill: SpillDirectory, spill_index: SpillIndex, source: WriteSource) -> SpillIndex:
    """Return `spill_index` in output order. Raise if two samples have the same key."""
    key_hashes = np.ascontiguousarray(spill_index.entries["key_hash"])
    order = np.argsort(key_hashes)
    key_hashes = key_hashes[order]
    for index in np.flatnonzero(key_hashes[1:] == key_hashes[:-1]):
        # Among billions of keys, two may share their hash.
        pair = order[index : index + 2]
        pair.sort()
        first, second = next(spill.read(spill_index.files, spill_index.entries[pair], [slice(2)]))
        if first[0] == second[0]:
            raise ValueError(f"Two samples have the key {decode_name(first[0])!r}. {source.duplicate_key_remedy}")
    return spill_index._replace(entries=spill_index.entries.take(order)) if spill.shuffle else spill_index


def _write_shards(
    target: OutputPattern,
    compression: str | None,
    spill: SpillDirectory,
    spill_index: SpillIndex,
    shards: list[np.ndarray],
    runner: Runner,
) -> dict[str, ShardMetadata]:
    urls = [target.get_shard_url(number) for number in range(len(shards))]
    existing_urls = set(target.list_existing_shards())

    def create_task(url: str, entries: np.ndarray) -> ShardTask:
        files = {number: spill_index.files[number] for number in np.flatnonzero(np.bincount(entries["file"])).tolist()}
        return ShardTask(url, compression, spill, files, entries, url in existing_urls)

    with runner.create_progress_bar("Writing", "samples", len(spill_index.entries)) as progress_bar:
        return dict(
            zip(
                urls,
                runner.map(
                    write_shard, map(create_task, urls, shards), lambda entry: progress_bar.update(entry.samples)
                ),
            )
        )
