"""The sample counts of unindexed shards, from the manifest or from other tools' sidecar files."""

import codecs
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

import orjson

from streamshard.errors import ShardError
from streamshard.storage.store import Storage
from streamshard.storage.urls import (
    ListedUrl,
    get_basename,
    get_sibling_url,
    is_http,
    is_local,
    is_stream_url,
    redact_url,
    split_at_path_end,
)
from streamshard.tar.catalog import read_manifest_entries

type _Parser = Callable[[bytes], Any]
type _CountsByUrl = dict[str, tuple[int, str]]
"""For each shard URL, its declared sample count and the name of the file that declares it."""

_SHARD_EXTENSION = re.compile(r"\.t(ar(\.\w+)?|gz|zst|xz|bz2)$", re.IGNORECASE)
_MAX_DIRECTORY_COUNT = 256
_MAX_COUNT_DIGITS = 15


@dataclass(frozen=True)
class DeclaredCounts:
    """The declared sample counts of a list of shards.

    Attributes:
        counts: The sample count of each shard.
        sources: For each shard, the name of the file that declares its count.
    """

    counts: list[int]
    sources: list[str]

    def check(self, shard_index: int, name: str, actual_count: int) -> None:
        """Raise `ShardError` unless the shard at `shard_index`, called `name`, was declared to have `actual_count`."""
        declared_count = self.counts[shard_index]
        if actual_count != declared_count:
            raise ShardError(
                f"{name} has {actual_count:,} samples, and {self.sources[shard_index]} says {declared_count:,}, so the "
                "loader's length is wrong. Correct or delete that file, or run `streamshard index` on the shards."
            )


def _parse_timm(data: bytes) -> dict[str, Any]:
    counts: dict[str, Any] = {}
    for split in orjson.loads(data)["splits"].values():
        counts.update(zip(split["filenames"], split["shard_lengths"]))
    return counts


def _parse_open_lm(data: bytes) -> dict[str, Any]:
    entries = [orjson.loads(line) for line in data.splitlines() if line.strip()]
    return {entry["shard"]: entry["num_sequences"] for entry in entries}


def _parse_wids(data: bytes) -> dict[str, Any]:
    return {get_basename(entry["url"]): entry["nsamples"] for entry in orjson.loads(data)["shardlist"]}


def _parse_energon(data: bytes) -> dict[str, Any]:
    return dict(orjson.loads(data)["shard_counts"])


_ENERGON_PATH = ".nv-meta/.info.json"
_ENERGON_PARENT_LEVELS = 3
_PARSERS_BY_FILE_NAME: dict[str, _Parser] = {
    "sizes.json": orjson.loads,
    "_info.json": _parse_timm,
    "manifest.jsonl": _parse_open_lm,
    "shardindex.json": _parse_wids,
    "wids-meta.json": _parse_wids,
    _ENERGON_PATH: _parse_energon,
}


class _SidecarCandidate(NamedTuple):
    url: str
    parser: _Parser
    name_prefix: str = ""  # The path from the sidecar's dataset root to the shards' directory.


def find_declared_counts(urls: Sequence[str], storage: Storage) -> DeclaredCounts | None:
    """Return the counts that the files in `storage` declare for the shards `urls`, or None unless each has one."""
    if any(map(is_stream_url, urls)):
        return None
    counts: _CountsByUrl = {}
    for url in urls:
        if isinstance(url, ListedUrl) and url.declared_count is not None:
            counts[str(url)] = url.declared_count
    for url, entry in read_manifest_entries([url for url in urls if url not in counts], storage).items():
        counts[url] = entry.samples, "its manifest"
    urls_by_directory: dict[str, list[str]] = {}
    for url in dict.fromkeys(urls):
        if url not in counts:
            urls_by_directory.setdefault(get_sibling_url(url, ""), []).append(url)
    if len(urls_by_directory) > _MAX_DIRECTORY_COUNT:
        return None
    for shard_urls in urls_by_directory.values():
        counts.update(_read_directory_sidecars(shard_urls, storage))
        remaining_urls = [url for url in shard_urls if url not in counts]
        # img2dataset writes one file for each shard, so the first is checked before thousands are requested.
        for group in (remaining_urls[:1], remaining_urls[1:]):
            counts.update(_read_img2dataset_sidecars(group, storage))
            if any(url not in counts for url in group):
                return None
    return DeclaredCounts([counts[url][0] for url in urls], [counts[url][1] for url in urls])


def _list_sidecar_candidates(shard_url: str) -> list[_SidecarCandidate]:
    candidates = [
        _SidecarCandidate(get_sibling_url(shard_url, name), parser) for name, parser in _PARSERS_BY_FILE_NAME.items()
    ]
    # Energon stores its file at the dataset's root, which may be a parent directory.
    head, tail = (os.path.abspath(shard_url), "") if is_local(shard_url) else split_at_path_end(shard_url)
    directory = head.rpartition("/")[0]
    name_prefix = ""
    for _ in range(_ENERGON_PARENT_LEVELS):
        directory, slash, name = directory.rpartition("/")
        if not slash or directory.endswith(":/"):
            break
        name_prefix = f"{unquote(name) if is_http(head) else name}/{name_prefix}"
        candidates.append(_SidecarCandidate(f"{directory}/{_ENERGON_PATH}{tail}", _parse_energon, name_prefix))
    return candidates


def _read_directory_sidecars(urls: list[str], storage: Storage) -> _CountsByUrl:
    """Read the sidecars that each list all shards of a directory. All `urls` are in the same directory."""
    candidates = _list_sidecar_candidates(urls[0])
    contents = storage.read_text_sidecars([candidate.url for candidate in candidates], [urls[0]] * len(candidates))
    counts: _CountsByUrl = {}
    for candidate, data in zip(candidates, contents):
        entries = _parse_sidecar(candidate.parser, data)
        counts_by_stem = {_strip_extension(str(name)): count for name, count in entries.items()}
        for url in urls:
            count = _parse_count(counts_by_stem.get(candidate.name_prefix + _strip_extension(get_basename(url))))
            if count is not None:
                counts.setdefault(url, (count, redact_url(candidate.url)))
    return counts


def _read_img2dataset_sidecars(urls: list[str], storage: Storage) -> _CountsByUrl:
    sidecar_urls = [get_sibling_url(url, f"{_strip_extension(get_basename(url))}_stats.json") for url in urls]
    counts = {}
    for url, sidecar_url, data in zip(urls, sidecar_urls, storage.read_text_sidecars(sidecar_urls, urls)):
        statistics = _parse_sidecar(orjson.loads, data)
        count = _parse_count(statistics.get("successes"))
        # video2dataset writes the same file, but counts videos and stores clips.
        if count is not None and "failed_to_subsample" not in statistics:
            counts[url] = count, redact_url(sidecar_url)
    return counts


def _parse_sidecar(parser: _Parser, data: bytes | None) -> dict[str, Any]:
    """These file names are common, so a file with another layout belongs to another tool and is ignored."""
    if data is None:
        return {}
    try:
        return dict(parser(data.removeprefix(codecs.BOM_UTF8)))
    except ValueError, TypeError, KeyError, AttributeError:
        return {}


def _parse_count(value: Any) -> int | None:
    text = str(value)
    return int(text) if text.isdecimal() and len(text) <= _MAX_COUNT_DIGITS else None


def _strip_extension(name: str) -> str:
    return _SHARD_EXTENSION.sub("", name)
