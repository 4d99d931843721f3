"""Local files as record values. A small file is read immediately, and a large one when its shard is written."""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from streamshard.errors import ShardError
from streamshard.tar.records import Record

MAX_INLINE_SIZE = 4096
"""Up to this size, copying a file into a spill file is cheaper than reading it in shuffled order."""
_READ_GROUP_SIZE = 16
_SYSTEM_FILES = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir"}


@dataclass(slots=True)
class FileReference:
    """A record value that refers to the local file at `path`, with its `size` and `mtime_ns`."""

    path: bytes
    size: int
    mtime_ns: int

    def __len__(self) -> int:
        return self.size

    def to_tuple(self) -> tuple[bytes, int, int]:
        """Return the form in which a spill file stores the reference."""
        return self.path, self.size, self.mtime_ns


def create_file_reference(path: str) -> FileReference:
    """Return a reference to the regular file at `path`."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise IsADirectoryError(f"{path} is not a regular file.")
    return FileReference(os.fsencode(path), status.st_size, status.st_mtime_ns)


def is_system_file(name: str) -> bool:
    """Return whether `name` is a file or directory that an operating system adds, such as `.DS_Store`."""
    return name.startswith("._") or name.lower() in _SYSTEM_FILES


def split_extension(name: str) -> tuple[str, str]:
    """Split the file `name` into its stem and its extension. `scan.nii.gz` has the extension `nii.gz`."""
    stem, _, extension = name.rpartition(".")
    if extension.lower() == "gz" and "." in stem[1:]:
        stem, _, inner = stem.rpartition(".")
        extension = f"{inner}.{extension}"
    return stem, extension


def inline_small_files(records: Iterable[list[Any]]) -> Iterator[Record]:
    """Yield `records`, with each reference to a small file replaced by its content."""
    record_iterator = iter(records)
    while group := list(islice(record_iterator, _READ_GROUP_SIZE)):
        locations = [
            (record, index)
            for record in group
            for index, value in enumerate(record)
            if type(value) is FileReference and value.size <= MAX_INLINE_SIZE
        ]
        for (record, index), data in zip(locations, read_files([record[index] for record, index in locations])):
            record[index] = data
        yield from group


def read_files(files: list[FileReference]) -> Iterator[bytes]:
    """Yield the content of each of `files`."""
    return chain.from_iterable(
        _read_group(files[start : start + _READ_GROUP_SIZE]) for start in range(0, len(files), _READ_GROUP_SIZE)
    )


def _read_group(files: list[FileReference]) -> list[bytes]:
    """Read `files` with prefetch advice. A disk is several times faster with many outstanding requests."""
    descriptors = []
    try:
        for file in files:
            descriptors.append(os.open(file.path, os.O_RDONLY))
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(descriptors[-1], 0, file.size, os.POSIX_FADV_WILLNEED)
        return list(map(_read_file, descriptors, files))
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _read_file(descriptor: int, file: FileReference) -> bytes:
    data = os.read(descriptor, file.size + 1)
    # One call reads at most 2 GB.
    while len(data) < file.size and (more := os.read(descriptor, file.size + 1 - len(data))):
        data += more
    if len(data) != file.size:
        raise ShardError(f"{os.fsdecode(file.path)} changed during the write. Run it again with --overwrite.")
    return data
