"""Spill files: records stored on their way into shards, so that data larger than memory can be shuffled.

The shuffled order is that of a hash of the keys. Each spill file is sorted by that hash, so the samples of one shard
are contiguous in it, and both passes do long sequential reads and writes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import msgpack
import numpy as np
from xxhash import xxh3_64_digest

from streamshard.errors import ShardError
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_child_url, is_local, redact_url
from streamshard.tar.pack import compute_packed_sizes, create_member_columns
from streamshard.tar.ranges import RangeRequest, read_ranges
from streamshard.tar.records import Record
from streamshard.tar.table import compute_bounds
from streamshard.tasks.cancellation import iterate_until_cancelled
from streamshard.tasks.files import FileReference

TASK_MEMORY_BYTES = 64 << 20
"""The approximate number of sample bytes that a task keeps in memory."""
RECORD_OVERHEAD = 100
"""The approximate memory overhead of one record, in bytes."""
ENTRY_DTYPE = np.dtype(
    [("key_hash", "<u8"), ("checksum", "<u8"), ("size", "<i8"), ("offset", "<i8"), ("length", "<u4"), ("file", "<u4")]
)
"""A sample's key hash, its record's checksum, its size in a tar, and the location of its record."""

_GROUP_BYTES = 512 << 10
"""Entries are computed for groups of records of about this size, while they are in the CPU cache."""
_TOO_LARGE_MESSAGE = "A sample is larger than 4 GB. Write such samples with ShardWriter."


class SpillIndex(NamedTuple):
    """The spill `files` of a task, the `entries` of their samples, and the number of samples it `skipped`."""

    files: list[str]
    entries: np.ndarray
    skipped: int = 0


@dataclass(frozen=True)
class SpillDirectory:
    """A `directory` in `storage` that every worker can reach. If `shuffle`, files are sorted using `seed`."""

    directory: str
    storage: Storage
    seed: int
    shuffle: bool

    def store_once(
        self, name: str | None, fallback_name: str, records: Callable[[], Iterable[Record | None]]
    ) -> SpillIndex:
        """Store `records()` under `name`, unless an interrupted run has already done so.

        If `name` is None, the records are always stored, under `fallback_name`.
        """
        if name is None:
            return self.store(fallback_name, records())
        index_url = get_child_url(self.directory, f"{name}.done")
        if (saved := self.storage.read_optional(index_url)) is not None:
            files, entries, skipped_count = msgpack.unpackb(saved)
            return SpillIndex(files, np.frombuffer(entries, ENTRY_DTYPE), skipped_count)
        spill_index = self.store(name, records())
        self.storage.write_object(
            index_url, msgpack.packb((spill_index.files, spill_index.entries.tobytes(), spill_index.skipped))
        )
        return spill_index

    def store(self, name: str, records: Iterable[Record | None]) -> SpillIndex:
        """Write `records` to spill files whose names start with `name`. A None counts as a skipped sample."""
        files: list[str] = []
        entries = [np.empty(0, ENTRY_DTYPE)]
        buffered_records: list[bytes] = []
        buffered_entries: list[np.ndarray] = []
        size = skipped_count = 0
        for group_records, packed, group_skipped_count, is_last in _pack_groups(iterate_until_cancelled(records)):
            skipped_count += group_skipped_count
            if group_records:
                buffered_records += packed
                buffered_entries.append(self._create_entries(group_records, packed))
                size += int(buffered_entries[-1]["length"].sum()) + RECORD_OVERHEAD * len(packed)
            if buffered_records and (size >= TASK_MEMORY_BYTES or is_last):
                files.append(f"{name}-{len(files)}.spill")
                entries.append(self._write_file(files[-1], buffered_records, np.concatenate(buffered_entries)))
                entries[-1]["file"] = len(files) - 1
                buffered_records, buffered_entries, size = [], [], 0
        return SpillIndex(files, np.concatenate(entries), skipped_count)

    def _create_entries(self, records: list[Record], packed: list[bytes]) -> np.ndarray:
        entries = np.zeros(len(records), ENTRY_DTYPE)
        entries["key_hash"] = _compute_hashes(map(itemgetter(0), records), repeat(self.seed))
        entries["checksum"] = _compute_hashes(packed)
        entries["length"] = np.fromiter(map(len, packed), np.int64, len(packed))
        entries["size"] = compute_packed_sizes(create_member_columns(records))
        return entries

    def _write_file(self, name: str, packed: list[bytes], entries: np.ndarray) -> np.ndarray:
        order = np.argsort(entries["key_hash"]) if self.shuffle else np.arange(len(packed))
        entries["offset"][order] = compute_bounds(entries["length"][order])[:-1]
        self.storage.write_object(
            get_child_url(self.directory, name), b"".join(map(packed.__getitem__, order.tolist()))
        )
        return entries

    def read(
        self, files: list[str] | dict[int, str], entries: np.ndarray, batches: Iterable[slice]
    ) -> Iterator[Sequence[Record]]:
        """Read `entries` from `files` at once, and yield the records of each slice in `batches`.

        A `FileReference` is returned as a tuple.
        """
        file_numbers, offsets, lengths = (entries[column].astype(np.int64) for column in ("file", "offset", "length"))
        order = np.argsort(file_numbers << 36 | offsets)
        file_numbers, offsets, buffer_offsets = file_numbers[order], offsets[order], compute_bounds(lengths[order])
        is_contiguous = (file_numbers[1:] == file_numbers[:-1]) & (np.diff(offsets) == np.diff(buffer_offsets[:-1]))
        runs = np.flatnonzero(np.concatenate(([True], ~is_contiguous)))
        sizes = np.diff(buffer_offsets[np.append(runs, len(order))])

        def create_requests() -> Iterator[RangeRequest]:
            for file_number, offset, size in zip(file_numbers[runs].tolist(), offsets[runs].tolist(), sizes.tolist()):
                blob = self.storage.open(get_child_url(self.directory, files[file_number]))
                yield blob, [offset], [size]
                # A remote blob has no file descriptor, and its read is still in progress.
                if is_local(self.directory):
                    blob.close()

        parts = read_ranges(create_requests())
        run_numbers, starts = np.empty((2, len(order)), np.int64)
        run_numbers[order] = np.repeat(np.arange(len(runs)), np.diff(runs, append=len(order)))
        starts[order] = buffer_offsets[:-1]
        starts -= buffer_offsets[runs][run_numbers]
        stops, array_header = starts + lengths, msgpack.Packer().pack_array_header
        for batch in batches:
            spans = zip(run_numbers[batch].tolist(), starts[batch].tolist(), stops[batch].tolist())
            packed = [parts[run][start:stop] for run, start, stop in spans]
            if (_compute_hashes(packed) != entries["checksum"][batch]).any():
                raise ShardError(f"A working file in {redact_url(self.directory)} is damaged. Run the write again.")
            yield msgpack.unpackb(b"".join([array_header(len(packed)), *packed]), use_list=False)


def _pack_groups(records: Iterable[Record | None]) -> Iterator[tuple[list[Record], list[bytes], int, bool]]:
    """Yield each group's records, their packed form, the number of Nones, and whether it is the last group."""
    pack = msgpack.Packer(default=FileReference.to_tuple).pack
    group_records, packed, skipped_count, remaining_bytes = [], [], 0, _GROUP_BYTES
    for record in records:
        if record is None:
            skipped_count += 1
            continue
        try:
            data = pack(record)
        except ValueError:
            raise ValueError(_TOO_LARGE_MESSAGE) from None
        group_records.append(record)
        packed.append(data)
        if (remaining_bytes := remaining_bytes - len(data) - RECORD_OVERHEAD) < 0:
            if len(data) > np.iinfo(ENTRY_DTYPE["length"]).max:
                raise ValueError(_TOO_LARGE_MESSAGE)
            yield group_records, packed, skipped_count, False
            group_records, packed, skipped_count, remaining_bytes = [], [], 0, _GROUP_BYTES
    yield group_records, packed, skipped_count, True


def _compute_hashes(values: Iterable[bytes], *seeds: Iterable[int]) -> np.ndarray:
    return np.frombuffer(b"".join(map(xxh3_64_digest, values, *seeds)), ">u8")


def concatenate_indexes(parts: Sequence[SpillIndex]) -> SpillIndex:
    """Return one index for the samples of all `parts`, in order."""
    entries = np.frombuffer(bytearray().join(part.entries.data for part in parts), ENTRY_DTYPE)
    first_file_numbers = compute_bounds(np.array([len(part.files) for part in parts], np.int64))[:-1].astype(np.uint32)
    entries["file"] += np.repeat(first_file_numbers, [len(part.entries) for part in parts])
    return SpillIndex([name for part in parts for name in part.files], entries, sum(part.skipped for part in parts))
