"""String operations on URLs and paths, without I/O."""

import os
import re
from urllib.parse import quote, unquote

from streamshard.storage.gopen_schemes import is_gopen_scheme

STANDARD_STREAM = "-"
"""The name of standard input for a reader, and of standard output for a writer."""
SHARD_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.zst", ".tzst", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zstd")
OBJECT_STORE_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "http", "https")

# A scheme has at least two letters, which excludes drive letters. An fsspec chain has a prefix like "simplecache::".
_SCHEME = re.compile(r"(?:[a-z0-9]+::)*([A-Za-z][A-Za-z0-9+._-]+)://")
_FILE_PREFIX = re.compile(r"file:(?://(?:localhost(?=/))?)?")
_HTTP_PATH_END = re.compile(r"[?#]|::[a-z0-9]+:(?![^/]*\])|$")
_KEY_END = re.compile(r"\?[\w-]+=|::[a-z0-9]+:(?![^/]*\])|$")  # In a bucket, a lone "?" or "#" is part of the key.
_USER_INFO = re.compile(r"(?<=://)[^/]*@")
_NON_SECRET_AT_SIGN = re.compile(r"(?:abfss?|az|wasbs?)://[^/:]*@|hf://")  # container@account and repo@revision.
_EMBEDDED_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^\s'\"<>]+")
_NON_SECRET_ARGUMENT = re.compile(r"-[A-Za-z]{0,4}|--[a-z-]+|s3|cp|cat|get|storage|dfs|fs|[|<>]|&&|\|\|")
_REDACTED = "..."


class ListedUrl(str):
    """The URL of one shard from a directory listing or a shard list. It is never expanded as a pattern.

    Attributes:
        declared_count: The sample count that a shard list declares, and the name of that list.
    """

    declared_count: tuple[int, str] | None = None


def is_command(url: str) -> bool:
    """Return whether `url` is a shell command."""
    return url.startswith("pipe:")


def is_stream_url(url: str) -> bool:
    """Return whether `url` is only a stream, without a directory or sidecars.

    That is a command, a standard stream, or a URL that a handler in webdataset's `gopen_schemes` opens.
    """
    if is_command(url) or url == STANDARD_STREAM:
        return True
    return "://" in url and is_gopen_scheme(url.partition("://")[0])


def is_local(url: str) -> bool:
    """Return whether `url` is a `file:` URL or a path, which may contain spaces, `#` and a drive letter."""
    if is_command(url) or url == STANDARD_STREAM:
        return False
    return not _SCHEME.match(url) or url.startswith("file:")


def is_http(url: str) -> bool:
    """Return whether `url` is an `http://` or `https://` URL."""
    return url[:8].lower().startswith(("http://", "https://"))


def get_scheme(url: str) -> str:
    """Return the lower-case scheme of `url`, or "file" if it has none."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else "file"


def get_local_path(url: str) -> str:
    """Return the path that the local `url` refers to."""
    if match := _FILE_PREFIX.match(url):
        return escape_path(unquote(url[match.end() :], errors="surrogateescape"))
    return os.path.expanduser(url)


def escape_path(path: str) -> str:
    """Return the local `path` in a form that cannot be mistaken for a stream, a URL or a home directory."""
    is_ambiguous = path == STANDARD_STREAM or path.startswith(("pipe:", "file:", "~")) or _SCHEME.match(path)
    return f"./{path}" if is_ambiguous else path


def split_at_path_end(url: str) -> tuple[str, str]:
    """Split the remote `url` at the end of its path, which is before a query or the next link of an fsspec chain."""
    scheme_match = _SCHEME.match(url)
    end_pattern = _HTTP_PATH_END if get_scheme(url) in ("http", "https") else _KEY_END
    end_match = end_pattern.search(url, scheme_match.end() if scheme_match else 0)
    assert end_match  # Both patterns match at the end of the string.
    return url[: end_match.start()], url[end_match.start() :]


def redact_url(url: str) -> str:
    """Return `url` for errors, logs and `__url__`: without its query, its password or a command's arguments."""
    if is_command(url):
        return "pipe:" + _redact_command(url.removeprefix("pipe:"))
    if is_local(url):
        return str(url)
    head, tail = split_at_path_end(url)
    if not _NON_SECRET_AT_SIGN.match(head):
        head = _USER_INFO.sub("", head, count=1)
    return f"{head}::{redact_url(tail.removeprefix('::'))}" if tail.startswith("::") else head


def _redact_command(command: str) -> str:
    """Any argument can be a token, so only the program, flags without values and shard locations are kept."""
    words: list[str] = []
    for word in command.split():
        redacted_word = _redact_word(word.strip("'\";"), is_program=not words)
        if redacted_word != _REDACTED or words[-1:] != [_REDACTED]:
            words.append(redacted_word)
    return " ".join(words)


def _redact_word(word: str, *, is_program: bool) -> str:
    if match := _EMBEDDED_URL.match(word):
        return redact_url(match[0])
    if "=" in word or "?" in word:
        return _REDACTED
    if is_program or _NON_SECRET_ARGUMENT.fullmatch(word) or word.lower().endswith(SHARD_SUFFIXES):
        return word
    return _REDACTED


def redact_message(message: str) -> str:
    """Return another library's `message` without the credentials in its URLs."""
    message = _EMBEDDED_URL.sub(lambda match: redact_url(match[0]), message)
    return re.sub(r"\?[\w-]+=\S*", "", message)


def get_basename(url: str) -> str:
    """Return the file name in `url`. For a command, return that of the last shard that it mentions."""
    if is_command(url):
        words = redact_url(url).removeprefix("pipe:").split() or [""]
        shard_words = [word for word in words if word.lower().endswith(SHARD_SUFFIXES)]
        return os.path.basename((shard_words or words)[-1])
    if is_local(url):
        return os.path.basename(get_local_path(url))
    name = split_at_path_end(redact_url(url))[0].rpartition("/")[2]
    return unquote(name) if is_http(url) else name


def get_sibling_url(url: str, name: str) -> str:
    """Return the URL of the file `name` in the directory of `url`, with the same query. It is never a command."""
    if is_command(url) or url == STANDARD_STREAM:
        raise ValueError(f"{redact_url(url)} is a stream, so it has no directory.")
    if is_local(url):
        return escape_path(os.path.join(os.path.dirname(get_local_path(url)), name))
    head, tail = split_at_path_end(url)
    directory = head.rpartition("/")[0]
    return f"{directory}/{quote(name) if is_http(url) else name}{tail}"


def get_child_url(directory: str, name: str) -> str:
    """Return the URL of the file `name` in `directory`."""
    if not split_at_path_end(directory)[0].endswith("/"):
        directory = append_suffix(directory, "/")
    return get_sibling_url(directory, name)


def append_suffix(url: str, suffix: str) -> str:
    """Return `url` with `suffix` appended to its file name, before any query."""
    if is_local(url):
        return url + suffix
    head, tail = split_at_path_end(url)
    return head + suffix + tail
