"""Checks that a directory listing or a glob covers a complete dataset, using manifests and unfinished-write markers."""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Sequence

import orjson

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.manifest_urls import group_by_manifest
from streamshard.storage.store import MANIFEST_SUFFIX, Storage
from streamshard.storage.urls import (
    SHARD_SUFFIXES,
    get_basename,
    get_local_path,
    get_sibling_url,
    is_local,
    is_stream_url,
    redact_url,
)

MARKER_SUFFIX = ".unfinished"
_MAX_PROBE_COUNT = 256
_FINGERPRINT = re.compile(rb"[0-9a-f]{32}")
_LAST_NUMBER = re.compile(r"(.*?)\d+(\D*(?:bz2)?)", re.DOTALL)


def get_hidden_name(name: str) -> str:
    """Return the stem of the hidden files that belong to the shard or the pattern called `name`."""
    return "." + re.sub(r"[^\w.-]", "_", name)[:100]


def _get_name_template(hidden_name: str) -> str:
    """Replace the numbers in `hidden_name`. The marker of `write` already has N in place of the shard number."""
    return re.sub(r"[\dN]+", "N", hidden_name)[:64]


def list_local_markers(directory: str) -> list[str]:
    """Return the paths of the unfinished-write markers in the local `directory`."""
    names = glob.glob(f".*{MARKER_SUFFIX}", root_dir=directory or None)
    return [os.path.join(directory, name) for name in sorted(names)]


def find_markers(shard_urls: Sequence[str], storage: Storage) -> list[str]:
    """Return the URLs of the unfinished-write markers that apply to `shard_urls`."""
    local_templates: dict[str, set[str]] = {}
    remote_candidates: dict[str, None] = {}
    for url in shard_urls:
        if is_local(url):
            directory, name = os.path.split(get_local_path(url))
            local_templates.setdefault(directory, set()).add(_get_name_template(get_hidden_name(name)))
        elif not is_stream_url(url) and (match := _LAST_NUMBER.fullmatch(get_basename(url))):
            # Remote listings omit hidden files, so the marker's name is derived from the shard's name.
            remote_candidates[get_sibling_url(url, get_hidden_name(f"{match[1]}N{match[2]}") + MARKER_SUFFIX)] = None
    markers = [
        marker
        for directory, templates in local_templates.items()
        for marker in list_local_markers(directory)
        if _get_name_template(os.path.basename(marker).removesuffix(MARKER_SUFFIX)) in templates
    ]
    for url, data in _probe_urls(list(remote_candidates), storage).items():
        # Some servers answer every URL with status 200 and an HTML page.
        if _FINGERPRINT.fullmatch(data):
            markers.append(url)
    return markers


def describe_marker(marker_url: str) -> str:
    """Return the error message for the unfinished-write marker at `marker_url`."""
    return (
        f"{redact_url(marker_url)} shows that the write of these shards is still running or was interrupted. Let it "
        "finish, or run it again. To read the shards as they are, delete that file or name them with a brace pattern."
    )


def describe_missing_shard(shard_url: str, manifest_url: str) -> str:
    """Return the error message for `shard_url`, which the manifest at `manifest_url` lists but which is missing."""
    return (
        f"{redact_url(shard_url)} is listed in {redact_url(manifest_url)} and does not exist. Copy it again. To use "
        "only the remaining shards, delete the manifest and run `streamshard index` on them."
    )


def check_listing(
    shard_urls: Sequence[str], storage: Storage, *, name_pattern: str = "*", file_urls: Sequence[str] = ()
) -> None:
    """Raise `ShardError` if a marker or a manifest shows that `shard_urls` are not one complete dataset.

    Args:
        shard_urls: The shards that a directory listing or a glob returned.
        storage: The storage settings for reading markers and manifests.
        name_pattern: The file name part of the glob. A missing shard is an error only if its name matches.
        file_urls: All files in the directory, if `shard_urls` is a whole directory.
    """
    markers = find_markers(shard_urls, storage)
    if file_urls and is_local(file_urls[0]):
        markers += list_local_markers(os.path.dirname(file_urls[0]))
    if markers:
        raise ShardError(describe_marker(markers[0]))
    groups = group_by_manifest(storage, shard_urls)
    if not storage.index_dir:
        for url in file_urls:
            if get_basename(url).endswith(MANIFEST_SUFFIX):
                groups.setdefault(url, [])
    for manifest_url, data in _probe_urls(list(groups), storage).items():
        listed_names = _parse_shard_names(data)
        present_names = set(map(get_basename, groups[manifest_url]))
        neighbor_url = groups[manifest_url][0] if present_names else manifest_url
        for name in fnmatch.filter(sorted(listed_names - present_names), name_pattern):
            if not storage.exists(shard_url := get_sibling_url(neighbor_url, name)):
                raise MissingShardError(describe_missing_shard(shard_url, manifest_url))
        _reject_duplicate_numbers(sorted(listed_names & present_names), manifest_url)


def _probe_urls(urls: list[str], storage: Storage) -> dict[str, bytes]:
    """Return the contents of the readable `urls`. A failed probe must not prevent reading the shards."""
    if len(urls) <= _MAX_PROBE_COUNT or all(map(is_local, urls)):
        with contextlib.suppress(ShardError):
            return {url: data for url, data in zip(urls, storage.read_optional_many(urls)) if data is not None}
    return {}


def _parse_shard_names(manifest_data: bytes) -> set[str]:
    """Return the shard names in a manifest. An invalid manifest is reported by the code that needs its counts."""
    try:
        manifest = orjson.loads(manifest_data)
        return set(manifest["shards"].keys()) if manifest["version"] == 1 else set()
    except ValueError, TypeError, KeyError, AttributeError:
        return set()


def _reject_duplicate_numbers(names: list[str], manifest_url: str) -> None:
    """Raise if two `names` differ only in zero padding or compression, as after a rewrite with a changed pattern."""
    names_by_stem: dict[str, str] = {}
    for name in names:
        suffix = next((suffix for suffix in SHARD_SUFFIXES if name.endswith(suffix)), "")
        stem = re.sub(r"(?<!\d)0+(?=\d+$)", "", name.removesuffix(suffix))
        if stem[-1:].isdigit() and (other_name := names_by_stem.setdefault(stem, name)) != name:
            raise ShardError(
                f"{redact_url(manifest_url)} lists both {other_name} and {name}, which are the same shard number from "
                "two writes. Select one write with a glob or a brace pattern, or delete the other and the manifest."
            )
