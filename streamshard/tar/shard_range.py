"""The range of shard numbers that one `ShardWriter` owns, and its conflicts with earlier and concurrent writers."""

import os
from collections.abc import Mapping
from itertools import count, takewhile

from streamshard.storage.completeness import MARKER_SUFFIX, get_hidden_name
from streamshard.storage.manifest_urls import get_manifest_url, group_by_manifest
from streamshard.storage.store import METADATA_SUFFIX, Storage
from streamshard.storage.urls import get_basename, get_sibling_url, is_local, redact_url
from streamshard.tar.locks import try_lock
from streamshard.tar.manifest import Manifest, ShardMetadata, edit_manifest, read_manifest, update_manifests


def format_shard_url(pattern: str, shard_number: int) -> str:
    """Return `pattern % shard_number`, or raise `ValueError` if `pattern` does not have exactly one placeholder."""
    try:
        return pattern % shard_number
    except TypeError, ValueError:
        raise ValueError(
            f"The pattern {redact_url(pattern)!r} needs one placeholder for the shard number, as in 'train-%06d.tar'. "
            "Write any other % as %%."
        ) from None


def remove_shards(storage: Storage, urls: list[str]) -> None:
    """Delete the shards at `urls`, with their indexes, metadata and manifest entries."""
    with storage.batch_changes():
        update_manifests(storage, dict.fromkeys(urls))
        for url in reversed(urls):
            storage.remove(storage.get_sidecar_url(url, METADATA_SUFFIX) or "")
            storage.remove(storage.get_index_url(url) or "")
            storage.remove(url)


class ShardRange:
    """The shards from `pattern % start_shard` onward.

    The manifest records the range of each closed writer. Only that record distinguishes the stale shards of an earlier
    run, which are deleted, from the shards of a writer with another `start_shard`. While a writer is open, it holds a
    lock on a local unfinished-write marker.

    Args:
        pattern: The shard URL with a placeholder for the shard number.
        start_shard: The first shard number.
        storage: The storage settings.
        uses_opener: Whether a user-defined opener creates the files. Then no marker or manifest is written.
    """

    def __init__(self, pattern: str, start_shard: int, storage: Storage, uses_opener: bool) -> None:
        self._pattern = pattern
        self._start_shard = start_shard
        self._storage = storage
        self._can_probe = is_local(pattern) or not uses_opener
        self._manifest_url = None if uses_opener else get_manifest_url(storage, self._get_url(start_shard))
        self._initial_manifest = self._read_manifest()
        self._replaces_first_shard = self._was_listed(start_shard) or self._shard_exists(start_shard)
        self._marker_descriptor: int | None = None
        self._marker_existed = False
        self.check_available(start_shard)
        if self._manifest_url is not None and is_local(pattern):
            self._lock_marker()

    def check_available(self, shard_number: int) -> None:
        """Raise `FileExistsError` if a closed writer with another `start_shard` wrote the shard `shard_number`."""
        for start_shard, numbers in self._get_ranges(self._initial_manifest).items():
            if start_shard != self._start_shard and shard_number in numbers and self._shard_exists(shard_number):
                raise FileExistsError(
                    f"{redact_url(self._get_url(shard_number))} was written with start_shard={start_shard}, and this "
                    f"writer has start_shard={self._start_shard}. Use ranges that do not overlap, or delete the "
                    "earlier shards."
                )

    def close(self, shards: Mapping[str, ShardMetadata], shard_count: int, *, succeeded: bool) -> None:
        """Record the finished shards, delete the stale ones, and remove the marker.

        Args:
            shards: The manifest entries of the finished shards, by URL.
            shard_count: The number of finished shards.
            succeeded: False after an error. Stale shards are then kept, and so is the marker if there are any.
        """
        try:
            if shard_count == 0:
                if not self._marker_existed:
                    self._remove_marker()
                return
            end_shard = self._start_shard + shard_count
            earlier_range = self._get_ranges(self._initial_manifest).get(self._start_shard)
            stale_urls = self._find_stale_shards(end_shard, earlier_range)
            if stale_urls and not succeeded:
                return
            existing_urls = [url for url in stale_urls if self._url_exists(url)] if earlier_range is None else []
            if existing_urls:
                raise FileExistsError(
                    f"{redact_url(existing_urls[0])} to {redact_url(existing_urls[-1])} remain from an earlier write "
                    "whose other shards this writer has replaced. Delete the earlier write's shards and write again."
                )
            self._record_range(shards, end_shard)
            remove_shards(self._storage, stale_urls)
            self._remove_marker()
        finally:
            if self._marker_descriptor is not None:
                os.close(self._marker_descriptor)
                self._marker_descriptor = None

    def _get_url(self, shard_number: int) -> str:
        return format_shard_url(self._pattern, shard_number)

    def _get_marker_path(self, start_shard: int) -> str:
        url = self._get_url(start_shard)
        return os.path.abspath(get_sibling_url(url, get_hidden_name(get_basename(url)[-100:]) + MARKER_SUFFIX))

    def _shard_exists(self, shard_number: int) -> bool:
        return self._url_exists(self._get_url(shard_number))

    def _was_listed(self, shard_number: int) -> bool:
        """Return whether the manifest listed the shard when this writer was opened. It may have been deleted."""
        url = self._get_url(shard_number)
        return (
            get_basename(url) in self._initial_manifest.shards
            and get_manifest_url(self._storage, url) == self._manifest_url
        )

    def _url_exists(self, url: str) -> bool:
        if is_local(url):
            return self._storage.exists(url)
        # Unlike `exists`, this does not raise for credentials that may only write.
        return self._can_probe and self._storage.read_optional(url, 1) is not None

    def _read_manifest(self) -> Manifest:
        return Manifest() if self._manifest_url is None else read_manifest(self._storage, self._manifest_url)

    def _get_ranges(self, manifest: Manifest) -> dict[int, range]:
        """Return the recorded ranges of this pattern by `start_shard`. Several patterns can share one manifest."""
        return {
            start_shard: range(start_shard, end_shard)
            for name, (start_shard, end_shard) in manifest.ranges.items()
            if name == get_basename(self._get_url(start_shard))
        }

    def _lock_marker(self) -> None:
        self._marker_path = self._get_marker_path(self._start_shard)
        self._marker_existed = os.path.exists(self._marker_path)
        os.makedirs(os.path.dirname(self._marker_path), exist_ok=True)
        descriptor = os.open(self._marker_path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        if not try_lock(descriptor):
            os.close(descriptor)
            raise FileExistsError(
                f"Another ShardWriter is open on {self._get_url(self._start_shard)}. Close it first, or give each "
                "writer a different pattern or start_shard."
            )
        self._marker_descriptor = descriptor

    def _remove_marker(self) -> None:
        if self._marker_descriptor is not None:
            self._storage.remove(self._marker_path)

    def _find_stale_shards(self, end_shard: int, earlier_range: range | None) -> list[str]:
        """Return the URLs of the shards from `end_shard` onward that belong to the run that this writer replaced."""
        if earlier_range is None and not self._replaces_first_shard:
            return []
        other_ranges = self._get_ranges(self._read_manifest())
        other_ranges.pop(self._start_shard, None)

        def is_unowned(shard_number: int) -> bool:
            if any(shard_number in numbers for numbers in other_ranges.values()):
                return False
            return not (is_local(self._pattern) and os.path.exists(self._get_marker_path(shard_number)))

        def is_stale(shard_number: int) -> bool:
            return (self._was_listed(shard_number) or self._shard_exists(shard_number)) and is_unowned(shard_number)

        if earlier_range is None:
            return list(map(self._get_url, takewhile(is_stale, count(end_shard))))
        # An interrupted rewrite can have added shards beyond the recorded range.
        end_of_stale = earlier_range.stop
        while self._marker_existed and self._shard_exists(end_of_stale):
            end_of_stale += 1
        return list(map(self._get_url, takewhile(is_unowned, range(end_shard, end_of_stale))))

    def _record_range(self, shards: Mapping[str, ShardMetadata], end_shard: int) -> None:
        if self._manifest_url is None:
            return
        first_url = self._get_url(self._start_shard)
        listed_urls = set(group_by_manifest(self._storage, shards).get(self._manifest_url, ()))
        with edit_manifest(self._storage, self._manifest_url) as manifest:
            for url in sorted(listed_urls):
                name, entry = get_basename(url), shards[url]
                if manifest.shards.get(name) not in (None, entry, self._initial_manifest.shards.get(name)):
                    raise FileExistsError(
                        f"Another writer also wrote {redact_url(url)} while this one was open, so samples were lost. "
                        "Give each writer a different pattern or a start_shard range that does not overlap, and write "
                        "again."
                    )
                manifest.shards[name] = entry
            for other_start, numbers in self._get_ranges(manifest).items():
                # An overlapping range describes shards that were deleted before this writer reused their numbers.
                if other_start < end_shard and self._start_shard < numbers.stop:
                    del manifest.ranges[get_basename(self._get_url(other_start))]
            manifest.ranges[get_basename(first_url)] = (self._start_shard, end_shard)
        # A pattern with the number in a directory name has one manifest for each shard.
        update_manifests(self._storage, {url: entry for url, entry in shards.items() if url not in listed_urls})
