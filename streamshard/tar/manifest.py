"""The manifest: one file with the sample counts of a set of shards, so that readers need not open every index."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from streamshard.errors import ShardError
from streamshard.storage.manifest_urls import group_by_manifest
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename, redact_url
from streamshard.tar.locks import lock_parent_directory

VERSION = 1


class ShardMetadata(NamedTuple):
    """A shard's manifest entry.

    Attributes:
        samples: The number of samples.
        size: The file size in bytes.
        digest: The digest in the shard's index, or None if it has no index.
        tar_size: The decompressed size of a compressed shard with an index, or else None.
    """

    samples: int
    size: int
    digest: int | None
    tar_size: int | None = None


@dataclass
class Manifest:
    """The contents of a manifest file.

    Attributes:
        shards: The entries by shard file name.
        ranges: The first and the past-the-end shard number of each `ShardWriter`, by the name of its first shard.
    """

    shards: dict[str, ShardMetadata] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)


def _parse_entry(sample_count: Any, size: Any, digest: Any, tar_size: Any = None) -> ShardMetadata:
    entry = ShardMetadata(int(sample_count), int(size), None if digest is None else int(digest, 16))
    if not (0 <= entry.samples < 1 << 33 and 0 <= entry.size < 1 << 49 and 0 <= (entry.digest or 0) < 1 << 64):
        raise ValueError
    if tar_size is not None and not 0 < int(tar_size) < 1 << 49:
        raise ValueError
    return entry if tar_size is None else entry._replace(tar_size=int(tar_size))


def _format_entry(entry: ShardMetadata) -> list[int | str | None]:
    values: list[int | str | None] = [
        entry.samples,
        entry.size,
        None if entry.digest is None else f"{entry.digest:016x}",
    ]
    return values if entry.tar_size is None else [*values, entry.tar_size]


def _parse_document(data: bytes, url: str) -> Manifest:
    try:
        document = orjson.loads(data)
        if document["version"] != VERSION:
            raise ShardError(
                f"{redact_url(url)} has format version {document['version']}, and this streamshard reads version "
                f"{VERSION}. Upgrade streamshard."
            )
        return Manifest(
            {name: _parse_entry(*entry) for name, entry in document["shards"].items()},
            {name: (int(start), int(end)) for name, (start, end) in document.get("ranges", {}).items()},
        )
    except ValueError, TypeError, KeyError, AttributeError:
        raise ShardError(
            f"{redact_url(url)} is damaged. Delete it, and run `streamshard index` on the shards."
        ) from None


def parse_manifest(data: bytes, url: str) -> dict[str, ShardMetadata]:
    """Return the entries of the manifest `data` by shard file name. `url` is used in error messages."""
    return _parse_document(data, url).shards


def read_manifest(storage: Storage, url: str) -> Manifest:
    """Return the manifest at `url`, or an empty one if it does not exist."""
    data = storage.read_optional(url)
    return Manifest() if data is None else _parse_document(data, url)


@contextlib.contextmanager
def edit_manifest(storage: Storage, url: str) -> Iterator[Manifest]:
    """Yield the manifest at `url`, and write it back unless the block raises."""
    with lock_parent_directory(url):
        manifest = read_manifest(storage, url)
        yield manifest
        entries = {name: _format_entry(entry) for name, entry in sorted(manifest.shards.items())}
        document = {"version": VERSION, "shards": entries}
        if ranges := {name: numbers for name, numbers in sorted(manifest.ranges.items()) if name in entries}:
            document["ranges"] = ranges
        storage.write_object(url, orjson.dumps(document) + b"\n")


def update_manifests(storage: Storage, shards: Mapping[str, ShardMetadata | None]) -> None:
    """Store the entries in `shards`, by URL, in their manifests. None removes an entry. Other entries are kept."""
    for manifest_url, shard_urls in group_by_manifest(storage, shards).items():
        with edit_manifest(storage, manifest_url) as manifest:
            for url in shard_urls:
                if (entry := shards[url]) is None:
                    manifest.shards.pop(get_basename(url), None)
                else:
                    manifest.shards[get_basename(url)] = entry
