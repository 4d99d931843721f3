"""The metadata of a list of shards, from their manifests and indexes."""

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from xxhash import xxh3_64

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.manifest_urls import group_by_manifest
from streamshard.storage.process import map_concurrently
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename, is_http, is_local, is_stream_url, redact_url
from streamshard.tar.index import FIRST_READ_SIZE, INDEX_MAGIC, IndexHeader, parse_header
from streamshard.tar.manifest import ShardMetadata, parse_manifest

_MAX_DIRECT_INDEX_COUNT = 1000
"""Up to this many local indexes are read instead of the manifest, which is fast and cannot be stale."""
_MAX_MANIFEST_COUNT = 256
_MAX_CONCURRENT_READS = 64
_MEMBER_OVERHEAD = 640
"""A member's header and mean padding in a tar, minus the memory that Python and a table need for it."""
_FINGERPRINT_SHARD_COUNT = 64
_FINGERPRINT_READ_SIZE = 16 << 10


@dataclass(frozen=True, eq=False)
class Catalog:
    """Shards in list order. The arrays are None unless every shard has an index and supports range reads.

    Attributes:
        urls: The shards' URLs.
        counts: The number of samples in each shard.
        sizes: The size of each shard's tar in bytes, after any decompression.
        digests: The digest in each shard's index.
        remote: Whether any shard is not a local file.
        max_member_count: The largest number of members in a sample of the first shard.
        is_compressed: Whether any shard is seekable zstd.
    """

    urls: Sequence[str]
    counts: np.ndarray | None = None
    sizes: np.ndarray | None = None
    digests: np.ndarray | None = None
    remote: bool = False
    max_member_count: int = 0
    is_compressed: bool = False

    @property
    def indexed(self) -> bool:
        """Whether the arrays are present."""
        return self.counts is not None

    @cached_property
    def firsts(self) -> np.ndarray:
        """The dataset index of each shard's first sample, followed by the total sample count."""
        assert self.counts is not None
        return np.concatenate(([0], np.cumsum(self.counts)))

    @property
    def total(self) -> int:
        """The number of samples in all shards."""
        return int(self.firsts[-1])

    @cached_property
    def sample_size(self) -> int:
        """The mean size of a sample in its shard, in bytes."""
        assert self.sizes is not None
        return max(int(self.sizes.sum()) // max(self.total, 1), 1)

    @cached_property
    def sample_memory_size(self) -> int:
        """The approximate size of a sample in memory, in bytes. In a tar, a small one is mostly headers and padding."""
        member_count = min(self.max_member_count, 4)  # A larger count may be that of a rare sample.
        return max(self.sample_size - member_count * _MEMBER_OVERHEAD, self.sample_size // 3, 1)

    def locate(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the shard of each dataset index in `samples`, and the sample's index within that shard."""
        shards = self.firsts.searchsorted(samples, "right") - 1
        return shards, samples - self.firsts[shards]

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the data independently of its location."""
        if self.digests is not None:
            return xxh3_64(self.digests.astype("<u8").tobytes()).hexdigest()
        digest = xxh3_64()
        stride = len(self.urls) // _FINGERPRINT_SHARD_COUNT + 1
        for index, url in enumerate(self.urls):
            if not is_local(url) or not os.path.isfile(url):
                digest.update(ascii(get_basename(redact_url(url))).encode())
                continue
            digest.update(b"%d;" % os.path.getsize(url))
            if index % stride == 0 and os.access(url, os.R_OK):
                with open(url, "rb") as file:
                    digest.update(file.read(_FINGERPRINT_READ_SIZE))
        return digest.hexdigest()


def build_catalog(urls: Sequence[str], storage: Storage, *, strict: bool = True) -> Catalog:
    """Build the catalog of a list of shards from their manifests and indexes.

    Args:
        urls: The shards' URLs.
        storage: The settings for accessing them.
        strict: Raise any `ShardError`. If False, the shards count as unindexed after an error.
    """
    is_remote = not all(map(is_local, urls))
    try:
        result = _read_metadata(list(dict.fromkeys(urls)), storage, is_remote)
    except ShardError:
        if strict:
            raise
        result = None
    if result is None:
        return Catalog(urls, remote=is_remote)
    metadata, max_member_count = result
    return _create_indexed_catalog(urls, [metadata[url] for url in urls], is_remote, max_member_count)


def build_shard_catalog(url: str, storage: Storage) -> Catalog | None:
    """Return the catalog of only the shard `url` in `storage`, or None if it cannot be read through an index."""
    (header,) = _read_validated_headers([url], storage, validate_remote=True)
    if header is None:
        return None
    return _create_indexed_catalog([url], [header.manifest_entry], not is_local(url), header.layout.slots)


def _create_indexed_catalog(
    urls: Sequence[str], entries: list[ShardMetadata], is_remote: bool, max_member_count: int
) -> Catalog:
    counts = np.array([entry.samples for entry in entries])
    sizes = np.array([entry.tar_size or entry.size for entry in entries])
    digests = np.array([entry.digest for entry in entries], np.uint64)
    is_compressed = any(entry.tar_size for entry in entries)
    return Catalog(urls, counts, sizes, digests, is_remote, max_member_count, is_compressed)


def read_manifest_entries(urls: Sequence[str], storage: Storage) -> dict[str, ShardMetadata]:
    """Return the manifest entry of each of the shards `urls` that has one in `storage`, by URL."""
    groups = group_by_manifest(storage, urls)
    if len(groups) > _MAX_MANIFEST_COUNT:
        return {}
    contents = storage.read_text_sidecars(list(groups), [shard_urls[0] for shard_urls in groups.values()])
    entries = {}
    for (manifest_url, shard_urls), data in zip(groups.items(), contents):
        # A web server may answer any path with a page or an error object, and status 200.
        if data is None or (is_http(manifest_url) and b'"shards"' not in data):
            continue
        entries_by_name = parse_manifest(data, manifest_url)
        for url in shard_urls:
            if (entry := entries_by_name.get(get_basename(url))) is not None:
                entries[url] = entry
    return entries


def read_index_headers(urls: Sequence[str], storage: Storage) -> list[IndexHeader | None]:
    """Return the index header of each of the shards `urls`, or None where `storage` has no index for it."""

    def probe_index(url: str) -> IndexHeader | None:
        return storage.probe_sidecar(partial(_read_index_header, url), url)

    return map_concurrently(probe_index, urls, 1 if all(map(is_local, urls)) else _MAX_CONCURRENT_READS)


def _read_index_header(url: str, storage: Storage) -> IndexHeader | None:
    index_url = storage.get_index_url(url)
    if index_url is None:
        return None
    with storage.open(index_url) as blob:
        head = blob.read(0, FIRST_READ_SIZE)
        if is_http(index_url) and not head.startswith(INDEX_MAGIC):
            return None  # A web server may answer any path with a page, an error object or the shard itself.
        return parse_header(head, blob.read, redact_url(url))


def _read_metadata(urls: list[str], storage: Storage, is_remote: bool) -> tuple[dict[str, ShardMetadata], int] | None:
    """Return each shard's metadata and the catalog's `max_member_count`, or None unless all shards are indexed."""
    if any(map(is_stream_url, urls)):
        return None

    def read_first_header() -> list[IndexHeader | None]:
        # The first index is always read, as a manifest may have been copied without the indexes.
        return _read_validated_headers(urls[:1], storage, validate_remote=True)

    def read_manifests() -> dict[str, ShardMetadata]:
        return read_manifest_entries(urls, storage) if is_remote or len(urls) > _MAX_DIRECT_INDEX_COUNT else {}

    tasks: list[Callable[[], Any]] = [read_first_header, read_manifests]
    headers, metadata = map_concurrently(operator.call, tasks, 2 if is_remote else 1)
    # A shard that is listed as empty is checked here, as no reader would open it and notice otherwise.
    trusted_urls = {url for url, entry in metadata.items() if entry.digest is not None and entry.samples}
    unchecked_urls = [url for url in urls[1:] if url not in trusted_urls]
    for start in range(0, len(unchecked_urls), _MAX_CONCURRENT_READS):
        if headers[-1] is None:
            break
        headers += _read_validated_headers(unchecked_urls[start : start + _MAX_CONCURRENT_READS], storage)
    if headers[-1] is None:
        _check_local_files_exist(urls)
        return None
    for url, header in zip([urls[0], *unchecked_urls], headers):
        metadata[url] = header.manifest_entry
    return metadata, headers[0].layout.slots


def _read_validated_headers(
    urls: list[str], storage: Storage, *, validate_remote: bool = False
) -> list[IndexHeader | None]:
    """Return `read_index_headers`, ending with None at the first shard without an index or range reads.

    Unless `validate_remote` is set, the readers check that a non-empty remote shard matches its index.
    """
    headers = read_index_headers(urls, storage)
    for index, (url, header) in enumerate(zip(urls, headers)):
        if header is None:
            return headers[: index + 1]
        if validate_remote or is_local(url) or not header.count:
            with storage.open(url) as blob:
                if blob.size is None:
                    return [*headers[:index], None]
                header.check_shard(blob, blob.read(*header.probe_range))
    return headers


def _check_local_files_exist(urls: list[str]) -> None:
    """Report a missing file now, and not hours into an epoch."""
    for url in urls:
        if is_local(url) and not os.path.exists(url):
            raise MissingShardError(f"{url} does not exist. Check the path and the shard pattern.")
