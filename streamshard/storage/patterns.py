"""Expansion of the paths, patterns and lists that users pass into shard URLs."""

import os
import re
from collections.abc import Iterable

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage import listing
from streamshard.storage.braces import expand_braces
from streamshard.storage.completeness import check_listing
from streamshard.storage.store import INDEX_SUFFIX, MANIFEST_SUFFIX, METADATA_SUFFIX, Storage
from streamshard.storage.urls import (
    SHARD_SUFFIXES,
    ListedUrl,
    escape_path,
    get_basename,
    get_local_path,
    is_command,
    is_local,
    is_stream_url,
    redact_url,
)
from streamshard.storage.wids import read_shard_list

type Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SIDECAR_SUFFIXES = [INDEX_SUFFIX, MANIFEST_SUFFIX, ".json", ".jsonl", ".idx", ".index", ".parquet", ".csv", ".tsv"]
_SIDECAR_SUFFIXES += [".txt", ".md", ".yaml", ".yml", ".md5", ".sha256", ".crc", ".lock", ".log", ".npy", ".partial"]
_SIDECAR_SUFFIXES += [METADATA_SUFFIX]
_PATTERN_CHARACTER = re.compile(r"[{*?\[~]")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SOURCE_SEPARATOR = re.compile(r"::(?![0-9A-Fa-f:.]*\])")  # This excludes the colons in an IPv6 address.
_WRAPPER_PROTOCOL = re.compile(r"(?:zip|tar|dir|libarchive|reference|simplecache|filecache|blockcache|cached)://")


def expand_urls_by_source(urls: Urls, storage: Storage, *, allow_incomplete: bool = False) -> list[list[str]]:
    """Return the shard URLs of each source. A source is an item of a list, or a part of `a::b`.

    Args:
        urls: A path, URL, brace pattern, glob, directory or wids list, or an iterable of those.
        storage: The settings for listing remote directories.
        allow_incomplete: Accept a directory or glob even if its manifest or marker shows missing shards.
    """
    is_single_item = isinstance(urls, (str, os.PathLike))
    items = [urls] if isinstance(urls, (str, os.PathLike)) else urls
    groups: list[list[str]] = []
    for item in items:
        if not isinstance(item, str):
            item = _escape_stream_name(os.fspath(item))
        if isinstance(item, ListedUrl) or (not is_single_item and _is_literal_shard(item)):
            groups.append([item])
        else:
            groups += [_expand_source(source, storage, allow_incomplete) for source in _split_sources(item)]
    if not groups:
        raise MissingShardError("The list of shards is empty.")
    return groups


def expand_urls(urls: Urls, storage: Storage, *, allow_incomplete: bool = False) -> list[str]:
    """Return the shard URLs of all sources as one list. The parameters are those of `expand_urls_by_source`."""
    return [url for group in expand_urls_by_source(urls, storage, allow_incomplete=allow_incomplete) for url in group]


def _escape_stream_name(name: str) -> str:
    return escape_path(name) if is_stream_url(name) else name


def _is_literal_shard(url: str) -> bool:
    """Return whether `url` certainly names one shard. This does no I/O, as there may be millions of URLs."""
    if not url.endswith(SHARD_SUFFIXES):
        return False
    return not (_PATTERN_CHARACTER.search(url) or "::" in url or url.startswith("file:"))


def _is_existing_path(text: str) -> bool:
    return is_local(text) and os.path.exists(get_local_path(text))


def _has_shard_suffix(url: str) -> bool:
    return get_basename(url).lower().endswith(SHARD_SUFFIXES)


def _split_sources(text: str) -> list[str]:
    """Substitute the variables in `text`, and split it at each `::` that is not part of an fsspec chain."""
    if _is_existing_path(text):
        return [text]
    substituted_text = _VARIABLE.sub(lambda match: _get_variable_value(match, text), text)
    *parts, last_part = _SOURCE_SEPARATOR.split(substituted_text)
    sources = []
    chain_prefix = ""
    for part in parts:
        if _is_chain_protocol(part):
            chain_prefix += part + "::"
        else:
            sources.append(chain_prefix + part)
            chain_prefix = ""
    sources.append(chain_prefix + last_part)
    if not all(sources):
        raise MissingShardError("A shard's name is empty. Check the variable or the pattern that it comes from.")
    return sources


def _get_variable_value(match: re.Match[str], text: str) -> str:
    name = f"WDS_{match[1]}"
    if name not in os.environ and not is_command(text):  # In a command, it may be a shell variable.
        raise ShardError(f"{redact_url(text)} uses {match[0]}, but {name} is not set. Set that environment variable.")
    return os.environ.get(name, match[0])


def _is_chain_protocol(part: str) -> bool:
    if not part.isalnum() or os.path.exists(part):  # "data" and "local" are protocols, but also directory names.
        return bool(_WRAPPER_PROTOCOL.match(part))
    import fsspec

    return part in fsspec.available_protocols()


def _expand_source(source: str, storage: Storage, allow_incomplete: bool) -> list[str]:
    if "{" not in source or _is_existing_path(source):
        return _find_shards(source, storage, allow_incomplete=allow_incomplete)
    patterns = expand_braces(source)
    if is_stream_url(source):
        return patterns
    # Each check for a remote directory costs a request, so the first name decides for all of them.
    may_be_directory = is_local(source) or _find_shards(patterns[0], storage, allow_incomplete=True) != patterns[:1]
    shard_urls: list[str] = []
    for pattern in map(_escape_stream_name, patterns):  # Expansion creates no command: "{pipe:a,b}" is two files.
        if _is_literal_shard(pattern):
            shard_urls.append(pattern)
        else:
            shard_urls += _find_shards(
                pattern, storage, allow_incomplete=allow_incomplete, may_be_directory=may_be_directory
            )
    return shard_urls


def _find_shards(pattern: str, storage: Storage, *, allow_incomplete: bool, may_be_directory: bool = True) -> list[str]:
    """Return the shards of `pattern`, which has no braces: a glob, a directory, a wids list or a single shard."""
    if is_stream_url(pattern):
        return [pattern]
    if is_local(pattern):
        pattern = get_local_path(pattern)
    elif _has_shard_suffix(pattern):
        may_be_directory = False
    if listing.has_glob(pattern) and not _is_literal_name(pattern, storage):
        shard_urls = _select_shards(listing.glob_files(pattern, storage), get_basename(pattern).lower())
        if not allow_incomplete:
            check_listing(list(filter(_has_shard_suffix, shard_urls)), storage, name_pattern=get_basename(pattern))
    elif may_be_directory and listing.is_directory(pattern, storage):
        file_urls = listing.list_files(pattern, storage)
        shard_urls = list(filter(_has_shard_suffix, file_urls))
        if not allow_incomplete:
            check_listing(shard_urls, storage, file_urls=file_urls)
    elif get_basename(pattern).lower().endswith(".json"):
        return read_shard_list(pattern, storage)
    else:
        return [pattern]
    if not shard_urls:
        raise MissingShardError(f"{redact_url(pattern)} matches no shard. Check the path and the pattern.")
    return list(map(ListedUrl, shard_urls))


def _is_literal_name(pattern: str, storage: Storage) -> bool:
    """Return whether an object is named exactly `pattern`. For a remote one, only names with brackets are checked."""
    if is_local(pattern):
        return os.path.exists(pattern)
    return not re.search(r"[*?]", redact_url(pattern)) and storage.exists(pattern)


def _select_shards(matched_urls: list[str], name_pattern: str) -> list[str]:
    """Return the tars in `matched_urls`. Without any, return all but the sidecars that `name_pattern` does not name."""
    if tar_urls := list(filter(_has_shard_suffix, matched_urls)):
        return tar_urls
    excluded_suffixes = tuple(suffix for suffix in _SIDECAR_SUFFIXES if not name_pattern.endswith(suffix))
    return [url for url in matched_urls if not get_basename(url).lower().endswith(excluded_suffixes)]
