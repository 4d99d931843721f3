"""The task that writes one shard from spilled records."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamshard.errors import ShardError
from streamshard.tar.catalog import read_index_headers
from streamshard.tar.manifest import ShardMetadata
from streamshard.tar.pack import MemberColumns, create_member_columns
from streamshard.tar.table import compute_bounds
from streamshard.tar.walk import BLOCK_SIZE
from streamshard.tar.writer import BATCH_BYTES, INDEXED_COMPRESSIONS, TarWriter
from streamshard.tasks.cancellation import iterate_until_cancelled
from streamshard.tasks.files import FileReference, read_files
from streamshard.tasks.spill import RECORD_OVERHEAD, TASK_MEMORY_BYTES, SpillDirectory


@dataclass(frozen=True)
class ShardTask:
    """The task of writing the samples `entries`, from the `files` in `spill`, to `url` with `compress`."""

    url: str
    compress: str | None
    spill: SpillDirectory
    files: dict[int, str]
    entries: np.ndarray
    may_exist: bool
    """Whether a killed run of the same write may have finished this shard."""


class _TaskTarWriter(TarWriter):
    def _check_not_replaced(self, url: str) -> None:
        """Allow replacement: a cluster may run a task twice, and both runs write the same bytes."""


def split_by_size(sizes: np.ndarray, max_bytes: float, max_count: int = 1 << 62) -> Iterator[slice]:
    """Yield the longest slices of `sizes` within `max_bytes` and `max_count`. A larger sample is its own slice."""
    offsets = compute_bounds(sizes)
    start = 0
    while start < len(sizes):
        max_stop = int(offsets.searchsorted(int(offsets[start]) + int(min(max_bytes, 1 << 61)), "right")) - 1
        stop = max(min(max_stop, start + max_count), start + 1)
        yield slice(start, stop)
        start = stop


def write_shard(task: ShardTask) -> ShardMetadata:
    """Run `task`, and return the shard's manifest entry."""
    if task.may_exist and (entry := _read_finished_shard(task)):
        return entry
    options = dict(task.spill.storage.options or {})
    with _TaskTarWriter(task.url, compress=task.compress or False, storage_options=options) as writer:
        for part in split_by_size(task.entries["length"] + np.int64(RECORD_OVERHEAD), TASK_MEMORY_BYTES):
            entries = task.entries[part]
            # Most of a small sample's size is headers and padding, which are never all in memory.
            memory_sizes = np.maximum(entries["size"] // 4, entries["size"] - 16 * BLOCK_SIZE)
            for records in iterate_until_cancelled(
                task.spill.read(task.files, entries, split_by_size(memory_sizes, BATCH_BYTES))
            ):
                writer.write_members(_load_file_references(create_member_columns(records)))
    assert writer.manifest_entry is not None
    return writer.manifest_entry


def _read_finished_shard(task: ShardTask) -> ShardMetadata | None:
    """Return the manifest entry of the shard if an interrupted run has finished it, or else None."""
    storage = task.spill.storage
    try:
        with storage.open(task.url) as blob:
            if task.compress not in INDEXED_COMPRESSIONS:
                return ShardMetadata(len(task.entries), blob.size, None) if blob.size else None
            (header,) = read_index_headers([task.url], storage)
            if header is None:
                return None
            header.check_shard(blob, blob.read(*header.probe_range))
    except ShardError:
        return None
    return header.manifest_entry


def _load_file_references(members: MemberColumns) -> MemberColumns:
    if tuple not in set(map(type, members.values)):
        return members
    contents = read_files([FileReference(*value) for value in members.values if type(value) is tuple])
    return members._replace(values=[value if type(value) is bytes else next(contents) for value in members.values])
