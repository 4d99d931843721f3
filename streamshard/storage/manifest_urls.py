"""The location of a shard's manifest."""

import re
from collections.abc import Iterable

from streamshard.storage.store import MANIFEST_SUFFIX, Storage
from streamshard.storage.urls import get_basename

_NUMBERED_NAME = re.compile(r"(.*?)[-_.]?(?:\d+[-_.]of[-_.])?\d+\D*", re.DOTALL)
_URL_SYNTAX = re.compile(r"[?#%]|::")


def get_manifest_url(storage: Storage, url: str) -> str | None:
    """Return the manifest URL of the shard at `url`: `train-000012.tar` is listed in `train.manifest.json`."""
    match = _NUMBERED_NAME.fullmatch(re.sub(r"\.t?bz2$", "", get_basename(url)))
    prefix = match[1] if match else ""
    return storage.get_metadata_url(url, (prefix or "shards") + MANIFEST_SUFFIX)


def group_by_manifest(storage: Storage, urls: Iterable[str]) -> dict[str, list[str]]:
    """Return the shard URLs in `urls`, grouped by manifest URL. `pipe:` URLs have no manifest and are omitted."""
    groups: dict[str, list[str]] = {}
    manifest_cache: dict[object, str | None] = {}
    for url in urls:
        # Shards that differ only in a trailing number share a manifest, and there may be millions of them.
        stem = url[:-4].rstrip("0123456789")
        is_numbered = url.endswith(".tar") and len(stem) < len(url) - 4 and not _URL_SYNTAX.search(stem)
        cache_key = (stem,) if is_numbered else url
        if cache_key not in manifest_cache:
            manifest_cache[cache_key] = get_manifest_url(storage, url)
        if (manifest := manifest_cache[cache_key]) is not None:
            groups.setdefault(manifest, []).append(url)
    return groups
