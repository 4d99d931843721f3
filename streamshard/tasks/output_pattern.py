"""The output of a write: its shard URLs, the existing shards, and the marker that lets an interrupted write resume."""

import glob
import hashlib
import os
import re
from itertools import count, takewhile

import orjson

from streamshard.errors import MissingShardError
from streamshard.storage import listing
from streamshard.storage.completeness import MARKER_SUFFIX, get_hidden_name, list_local_markers
from streamshard.storage.manifest_urls import get_manifest_url
from streamshard.storage.store import INDEX_SUFFIX, MANIFEST_SUFFIX, METADATA_SUFFIX, Storage
from streamshard.storage.urls import (
    get_basename,
    get_local_path,
    get_sibling_url,
    is_local,
    is_stream_url,
    redact_url,
    split_at_path_end,
)
from streamshard.tar.manifest import read_manifest
from streamshard.tar.shard_range import format_shard_url, remove_shards

CLASSES_SUFFIX = ".classes.json"
_PLACEHOLDER = re.compile(r"((?:[^%]|%%)*)%[0-9]*d((?:[^%]|%%)*)", re.DOTALL)


def get_absolute_url(url: str) -> str:
    """Return `url` with a local path made absolute. Cluster workers have a different working directory."""
    return os.path.abspath(get_local_path(url)) if is_local(url) else url


def get_classes_url(shard: str) -> str | None:
    """Return the URL of the class names for `shard`: `train-000012.tar` has them in `train.classes.json`."""
    manifest = get_manifest_url(Storage(), shard)
    return manifest and get_sibling_url(manifest, get_basename(manifest).removesuffix(MANIFEST_SUFFIX) + CLASSES_SUFFIX)


class OutputPattern:
    """The shards that `pattern`, such as `out/train-%06d.tar`, names in `storage`."""

    def __init__(self, pattern: str | os.PathLike[str], storage: Storage) -> None:
        self.storage = storage
        pattern = os.fspath(pattern)
        head, self._query = (pattern, "") if is_local(pattern) or is_stream_url(pattern) else split_at_path_end(pattern)
        format_shard_url(head, 0)
        if not (match := _PLACEHOLDER.fullmatch(head)):
            raise ValueError(f"The number in {redact_url(pattern)!r} must be decimal, as in 'train-%06d.tar'.")
        prefix, self._suffix = (part.replace("%%", "%") for part in match.groups())
        self._number_format = head[match.end(1) : match.start(2)]
        self._prefix = get_absolute_url(prefix + "0")[:-1]
        self.is_command = is_stream_url(pattern)
        self.digest = hashlib.sha256(os.fsencode(self._prefix + self._suffix)).hexdigest()[:16]
        self.manifest_url = get_manifest_url(storage, self.get_shard_url(0))
        self.classes_url = get_classes_url(self.get_shard_url(0))
        self._shard_regex = re.compile(re.escape(self._prefix) + r" *\d+" + re.escape(self._suffix + self._query))
        hidden_name = get_hidden_name(f"{self._prefix.rpartition('/')[2]}N{self._suffix}")
        self.work_directory, self._marker_url = (
            None if self.is_command else get_sibling_url(self._prefix + "0" + self._query, hidden_name + suffix)
            for suffix in (".work", MARKER_SUFFIX)
        )

    def get_shard_url(self, shard_number: int) -> str:
        """Return the URL of the shard `shard_number`."""
        return self._prefix + self._number_format % shard_number + self._suffix + self._query

    def is_shard(self, url: str) -> bool:
        """Return whether `url` matches the pattern, with any number."""
        return bool(self._shard_regex.fullmatch(url))

    def is_output_path(self, path: str) -> bool:
        """Return whether this write creates the file or directory at the absolute `path`."""
        path = re.sub(r"/\.([^/]*)\.\w+\.partial$", r"/\1", path)
        return (
            self.is_shard(path.removesuffix(INDEX_SUFFIX).removesuffix(METADATA_SUFFIX))
            or path in (self.manifest_url, self.classes_url)
            or path in (self.work_directory, self._marker_url)
        )

    def list_existing_shards(self) -> list[str]:
        """Return the URLs of the existing shards that match the pattern, with any number."""
        if self.is_command:
            return []
        if is_local(self._prefix):
            return sorted(filter(self.is_shard, glob.glob(f"{glob.escape(self._prefix)}*{glob.escape(self._suffix)}")))
        try:
            shard_urls = listing.glob_files(f"{self._prefix}*{self._suffix}{self._query}", self.storage)
        except MissingShardError:  # An HTTP server may have no directory listings.
            return list(takewhile(self.storage.exists, map(self.get_shard_url, count())))
        return list(filter(self.is_shard, shard_urls))

    def read_unfinished_fingerprint(self) -> str | None:
        """Return the fingerprint in the unfinished-write marker, or None if there is no marker."""
        saved = self._marker_url and self.storage.read_optional(self._marker_url)
        return saved.decode(errors="replace") if saved else None

    def reject_existing_shards(self, fingerprint: str | None = None) -> None:
        """Raise if shards exist, unless they are from an unfinished write with `fingerprint`.

        If `fingerprint` is None, any unfinished write is accepted.
        """
        saved_fingerprint = self.read_unfinished_fingerprint()
        if saved_fingerprint is not None and fingerprint in (None, saved_fingerprint):
            return
        if shard_urls := self.list_existing_shards():
            origin = " from an unfinished write of other data or with other settings" if saved_fingerprint else ""
            noun = "shard" if len(shard_urls) == 1 else "shards"
            raise FileExistsError(
                f"{redact_url(shard_urls[0])} exists{origin}. Choose another pattern, or pass --overwrite "
                f"(overwrite=True) to replace the {len(shard_urls):,} {noun} that this one matches."
            )

    def begin(self, fingerprint: str, *, with_classes: bool) -> None:
        """Delete the output of any other write, then create the marker with `fingerprint`.

        Every shard that exists while the marker does therefore belongs to this write. The old class names are deleted
        too, unless `with_classes` says that they will be replaced.
        """
        if (marker_url := self._marker_url) is None or self.read_unfinished_fingerprint() == fingerprint:
            return
        self.storage.remove(marker_url)
        old_shards = self.list_existing_shards()
        remove_shards(self.storage, list(dict.fromkeys([*old_shards, *self._list_manifest_shards()])))
        if is_local(marker_url):  # The markers of killed ShardWriters describe the shards that were just removed.
            for marker in list_local_markers(os.path.dirname(marker_url)):
                if self.is_shard(get_sibling_url(marker, get_basename(marker)[1:].removesuffix(MARKER_SUFFIX))):
                    self.storage.remove(marker)
        if old_shards and self.classes_url and not with_classes:
            self.storage.remove(self.classes_url)
        self.storage.write_object(marker_url, fingerprint.encode())

    def _list_manifest_shards(self) -> list[str]:
        """Return the URLs in the manifest that match the pattern, including shards that the user has deleted."""
        if self.manifest_url is None:
            return []
        first_url = self.get_shard_url(0)
        names = read_manifest(self.storage, self.manifest_url).shards
        return [url for name in names if self.is_shard(url := get_sibling_url(first_url, name))]

    def save_classes(self, classes: list[str]) -> None:
        """Write the class names `classes` beside the shards."""
        if self.classes_url:
            names = [os.fsencode(name).decode(errors="replace") for name in classes]
            self.storage.write_object(self.classes_url, orjson.dumps(names, option=orjson.OPT_INDENT_2) + b"\n")

    def finish(self) -> None:
        """Remove the unfinished-write marker."""
        if self._marker_url:
            self.storage.remove(self._marker_url)

    def remove_partial_files(self) -> None:
        """Remove the partial files of killed workers, and the marker if no shard was finished."""
        if is_local(self._prefix):
            parents = os.path.dirname(f"{glob.escape(self._prefix)}*{glob.escape(self._suffix)}")
            for path in filter(self.is_output_path, glob.glob(f"{parents}/.*.partial")):
                self.storage.remove(path)
            if not self.list_existing_shards():
                self.finish()
