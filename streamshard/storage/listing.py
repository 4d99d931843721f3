"""Directory listings and globs: local, in an fsspec file system, or from an HTTP server's index pages."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from streamshard.errors import MissingShardError
from streamshard.storage import urls
from streamshard.storage.retry import call_with_retries
from streamshard.storage.store import Storage

_MAX_DEPTH = 32  # Symbolic links can make a server's directory tree infinite.


def has_glob(url: str) -> bool:
    """Return whether `url` has glob characters. Those in a query or an IPv6 address do not count."""
    if urls.is_local(url):
        return glob.has_magic(url)
    url_without_query = urls.split_at_path_end(url)[0]
    return glob.has_magic(re.sub(r"://\[[^/]*", "", url_without_query, count=1))


def is_directory(url: str, storage: Storage) -> bool:
    """Return whether `url` is a directory in `storage`. An HTTP URL is one only if its path ends with a slash."""
    if urls.is_local(url):
        return os.path.isdir(url)
    if urls.split_at_path_end(url)[0].endswith("/"):
        return True
    if urls.is_http(url):
        return False
    return _query_filesystem(url, storage, lambda filesystem, path: filesystem.isdir(path))


def list_files(directory: str, storage: Storage) -> list[str]:
    """Return the sorted URLs of the files directly in `directory`, except hidden ones. `storage` lists a remote one."""
    if urls.is_local(directory):
        return _glob_local(directory, "*")
    return _glob_remote(urls.get_child_url(directory, ""), "*", storage)


def glob_files(pattern: str, storage: Storage) -> list[str]:
    """Return the sorted URLs of the files that the glob `pattern` matches. `storage` lists remote directories."""
    if urls.is_local(pattern):
        root = os.path.dirname(pattern)
        while root and not os.path.isdir(root):  # The name of an existing directory is literal, even with brackets.
            root = os.path.dirname(root)
        return _glob_local(root, pattern[len(root) :].lstrip("/"))
    head, tail = urls.split_at_path_end(pattern)
    parts = head.split("/")
    literal_count = next(index for index, part in enumerate(parts) if glob.has_magic(part) and "]:" not in part)
    root = "/".join(parts[:literal_count]) + "/" + tail
    return _glob_remote(root, "/".join(parts[literal_count:]), storage)


def _glob_local(root: str, pattern: str) -> list[str]:
    paths = (os.path.join(root, name) for name in glob.glob(pattern, root_dir=root or None, recursive=True))
    return sorted(urls.escape_path(path) for path in paths if not os.path.isdir(path))


def _glob_remote(root: str, pattern: str, storage: Storage) -> list[str]:
    def list_relative_names(filesystem: Any, path: str) -> list[str]:
        filesystem.invalidate_cache()
        prefix = path.rstrip("/") + "/" if path else ""
        entries = filesystem.glob(prefix + pattern, detail=True)
        file_paths = (name for name, info in entries.items() if info["type"] != "directory")
        return [file_path.lstrip("/").removeprefix(prefix.lstrip("/")) for file_path in file_paths]

    if urls.is_http(root):
        names = _glob_index_pages(root, unquote(pattern).split("/"), storage, _MAX_DEPTH)
    else:
        names = _query_filesystem(root, storage, list_relative_names)
    # Names are only appended to the user's URL, so a listing cannot lead to a command or to another host.
    return [
        urls.get_child_url(root, name) for name in sorted(set(names)) if not name.rpartition("/")[2].startswith(".")
    ]


def _query_filesystem[T](url: str, storage: Storage, query: Callable[[Any, str], T]) -> T:
    from streamshard.storage.filesystems import open_filesystem

    def run_query() -> T:
        with open_filesystem(url, storage.get_protocol_options(url)) as (filesystem, path):
            return query(filesystem, path)

    return call_with_retries(run_query, urls.redact_url(url), storage.retries)


class _LinkParser(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.links: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.links += [value for name, value in attrs if name == "href" and value]


def _list_index_page(directory: str, storage: Storage) -> list[str]:
    """Return the names that the index page of `directory` links to. Those of subdirectories end with a slash."""
    base_url = urls.redact_url(directory)
    try:
        page = storage.read_object(directory).decode(errors="replace")
    except MissingShardError:
        raise MissingShardError(f"{base_url} has no listing. Name the shards with braces: {{000..127}}.tar.") from None
    base_path = unquote(urlsplit(base_url).path)
    linked_paths = {unquote(urlsplit(urljoin(base_url, link)).path) for link in _LinkParser(page).links}
    names = [path.removeprefix(base_path) for path in linked_paths if path.startswith(base_path)]
    return [name for name in names if re.fullmatch(r"[^/]+/?", name) and name.rstrip("/") not in (".", "..")]


def _glob_index_pages(directory: str, pattern_parts: list[str], storage: Storage, max_depth: int) -> list[str]:
    """Return the paths, relative to `directory`, that match the path components `pattern_parts`."""
    is_recursive = pattern_parts[0] == "**"
    if is_recursive:
        name_pattern, *remaining_parts = pattern_parts[1:] or ["*"]
    else:
        name_pattern, *remaining_parts = pattern_parts
    paths = []
    for name in _list_index_page(directory, storage):
        is_match = fnmatch.fnmatchcase(name.removesuffix("/"), name_pattern)
        if not name.endswith("/"):
            if is_match and not remaining_parts:
                paths.append(name)
            continue
        if max_depth == 0:
            continue
        subdirectory_patterns = []
        if is_match and remaining_parts:
            subdirectory_patterns.append(remaining_parts)
        if is_recursive:
            subdirectory_patterns.append(pattern_parts)
        for parts in subdirectory_patterns:
            nested_paths = _glob_index_pages(urls.get_child_url(directory, name), parts, storage, max_depth - 1)
            paths += [name + path for path in nested_paths]
    return paths
