"""The choice of how one shard is read: through its index, after a scan of its headers, or as a stream."""

import contextlib
from typing import NamedTuple

from streamshard.errors import ShardError
from streamshard.storage.blob import Blob
from streamshard.storage.store import Storage
from streamshard.storage.urls import is_local
from streamshard.tar.catalog import build_shard_catalog
from streamshard.tar.index import is_plain_tar
from streamshard.tar.indexed import IndexedShards
from streamshard.tar.member_cache import MemberCache
from streamshard.tar.samples import Rename
from streamshard.tar.scan import scan_shard
from streamshard.tar.table import Table


class OpenShard(NamedTuple):
    """The result of `open_shard`."""

    blob: Blob
    """The bytes that the offsets in `table` refer to, or the shard to stream."""
    table: Table | None = None
    """The samples, or None if the shard must be read with `stream_samples`."""
    error: ShardError | None = None
    """The error that stopped the scan. `table` has the complete samples that precede it."""


def open_shard(
    url: str,
    storage: Storage,
    *,
    use_index: bool = True,
    scan_remote: bool = False,
    rename: Rename | None = None,
    headers_only: bool = False,
    member_cache: MemberCache | None = None,
) -> OpenShard:
    """Open a shard, and find its samples if it can be read by range.

    Args:
        url: The shard's URL.
        storage: The storage settings.
        use_index: Whether to use the shard's index if it has one. A stale or damaged index raises `ShardError`.
        scan_remote: Whether to scan a remote shard by range requests. A stream needs only one request.
        rename: Selects and renames members. That can change their keys, so the index is not used.
        headers_only: Whether a scan must not read any member's data.
        member_cache: Receives the data of the small members that a scan reads.
    """
    if use_index and rename is None and (catalog := build_shard_catalog(url, storage)) is not None:
        shards = IndexedShards(catalog, storage)
        return OpenShard(shards.open_blob(0), shards.read_shard_table(0))
    blob = storage.open(url)
    if not ((scan_remote or is_local(url)) and is_plain_tar(blob)):
        return OpenShard(blob)
    scan_result = scan_shard(blob, rename, headers_only=headers_only, member_cache=member_cache)
    return OpenShard(blob, scan_result.table, scan_result.error)


def read_indexed_table(url: str, storage: Storage) -> Table | None:
    """Return the table from the index of `url` in `storage`, or None. A stale or damaged index raises."""
    if (catalog := build_shard_catalog(url, storage)) is None:
        return None
    with contextlib.closing(IndexedShards(catalog, storage)) as shards:
        shards.check_tables(0)
        return shards.read_shard_table(0)
