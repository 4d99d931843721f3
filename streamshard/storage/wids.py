"""wids shard lists: JSON files that are passed instead of the shards that they list."""

import codecs
import os
import posixpath
from typing import Any
from urllib.parse import urljoin, urlsplit

import orjson

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage import urls
from streamshard.storage.store import Storage


def read_shard_list(url: str, storage: Storage) -> list[str]:
    """Return the shard URLs in the list at `url`, which `storage` reads, each with its declared sample count."""
    name = urls.redact_url(url)
    try:
        document = orjson.loads(storage.read_object(url).removeprefix(codecs.BOM_UTF8))
        if document.get("datasets"):
            raise ShardError(f"{name} refers to other datasets. Pass a list of their JSON files instead.")
        base_url = _resolve_url(document["base"].rstrip("/") + "/", url) if document.get("base") else url
        shard_urls: list[str] = [_parse_entry(entry, base_url, url, storage) for entry in document["shardlist"]]
    except ValueError, TypeError, KeyError, AttributeError:
        raise ShardError(
            f'{name} is neither a shard nor a wids list: {{"shardlist": [{{"url": ..., "nsamples": ...}}]}}. '
            "Pass the shards themselves, or their directory."
        ) from None
    if not shard_urls:
        raise MissingShardError(f"{name} lists no shard.")
    return shard_urls


def _parse_entry(entry: dict[str, Any], base_url: str, list_url: str, storage: Storage) -> urls.ListedUrl:
    shard_url = urls.ListedUrl(_resolve_url(entry["url"], base_url))
    if reason := _get_rejection_reason(entry["url"], shard_url, list_url, storage):
        raise ShardError(
            f"{urls.redact_url(list_url)} lists {urls.redact_url(entry['url'])}, {reason}. "
            "If that is intended, pass the URLs directly."
        )
    sample_count = entry.get("nsamples")
    if type(sample_count) is int and sample_count >= 0:
        shard_url.declared_count = sample_count, urls.redact_url(list_url)
    return shard_url


def _get_rejection_reason(listed_name: str, shard_url: str, list_url: str, storage: Storage) -> str | None:
    """A list is untrusted data, so it may not access more than the user's `list_url` implies."""
    if urls.is_command(listed_name) or urls.is_command(shard_url) or "\0" in shard_url:
        return "but a listed name is never run as a command"
    if urls.is_local(shard_url):
        return None if urls.is_local(list_url) else "but a remote list cannot name local files"
    allowed_protocols = (*urls.OBJECT_STORE_PROTOCOLS, urls.get_scheme(list_url))
    if urls.get_scheme(shard_url) not in allowed_protocols or "::" in urlsplit(listed_name).path:
        return "whose protocol a list cannot choose"
    if urls.is_http(shard_url) and not urls.is_local(list_url) and not _is_same_origin(shard_url, list_url):
        options = storage.get_protocol_options(shard_url)
        if "headers" in options or "client_kwargs" in options:
            return "on another host, which would be sent the headers in storage_options"
    return None


def _is_same_origin(url: str, other_url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(other_url)[:2]


def _resolve_url(name: str, base_url: str) -> str:
    """Resolve `name` relative to the file `base_url`. On the same host it inherits the query, as a sidecar does."""
    if name.startswith("file:"):
        return urls.get_local_path(name)
    if not urls.is_local(name) and name != urls.STANDARD_STREAM:
        return name
    if urls.is_local(base_url):
        return urls.escape_path(os.path.join(os.path.dirname(urls.get_local_path(base_url)), name))
    head, tail = urls.split_at_path_end(base_url)
    if urls.is_http(base_url):
        url = urljoin(head, name)
        return url + tail if "?" not in name and _is_same_origin(url, head) else url
    protocol, _, base_path = head.partition("://")
    bucket = base_path.partition("/")[0]
    directory = bucket if name.startswith("/") else posixpath.dirname(base_path)
    trailing_slash = "/" if name.endswith("/") else ""
    return f"{protocol}://{posixpath.normpath(f'{directory}/{name}')}{trailing_slash}{tail}"
