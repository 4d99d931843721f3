"""fsspec file systems, shared among threads."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from streamshard.errors import ShardError
from streamshard.storage.filesystem_errors import translate_errors
from streamshard.storage.process import get_process_local, run_in_dedicated_thread
from streamshard.storage.urls import OBJECT_STORE_PROTOCOLS, get_scheme, redact_url

_EXTRAS_BY_PROTOCOL = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("http", "https"), "http"),
    "hf": "hf",
}


@contextlib.contextmanager
def open_filesystem(url: str, options: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """Yield the file system for `url` and the storage `options`, and the path in it. Any thread may call this.

    Errors in the block are translated by `translate_errors`.
    """
    with translate_errors(redact_url(url), options):
        protocol = get_scheme(url)
        is_chained = "::" in url
        if protocol in OBJECT_STORE_PROTOCOLS and protocol != "hf" and not is_chained:
            yield _get_filesystem(url, options)
            return
        # fsspec creates a synchronous client for each thread, and each of them would log in or list again.
        filesystem, path = run_in_dedicated_thread(_get_filesystem, url, options)
        if protocol == "hf" and not is_chained:
            _check_hub_access(filesystem, path)
        if is_async(filesystem) or protocol == "hf":
            yield filesystem, path
            return
        # SFTP, FTP and archive clients have a single channel, which only one thread may use at a time.
        with get_process_local(("channel lock", protocol), threading.RLock):
            yield filesystem, path


def is_async(filesystem: Any) -> bool:
    """Return whether `filesystem` is asynchronous. A wrapper such as `dir://` claims to be, whatever it wraps."""
    return filesystem.async_impl and getattr(filesystem, "fs", filesystem).async_impl


def _get_filesystem(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """fsspec caches the instances for each process."""
    import fsspec

    try:
        with get_process_local("fsspec lock", threading.Lock):  # Concurrent imports of a back end can deadlock.
            return fsspec.core.url_to_fs(url, **_disable_http_retries(url, options))
    except ImportError as error:
        remedy = str(error)
        for protocol in map(get_scheme, url.split("::")):
            if protocol in _EXTRAS_BY_PROTOCOL:
                remedy = f'Install it with: pip install "streamshard[{_EXTRAS_BY_PROTOCOL[protocol]}]"'
                break
        raise ShardError(f"{redact_url(url)} needs a back end that is not installed. {remedy}") from None


def _disable_http_retries(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The caller retries. fsspec would log each failed request with its password, signature and headers."""
    option_groups = [protocol for protocol in map(get_scheme, url.split("::")) if protocol in ("http", "https")]
    if options.get("target_protocol") in ("http", "https"):
        option_groups.append("target_options")
    updated_options = dict(options)
    for group in option_groups:
        updated_options[group] = {**(options.get(group) or {}), "retries": 0}
    return updated_options


def _check_hub_access(filesystem: Any, path: str) -> None:
    """Raise if the repository of `path` is inaccessible. `isdir` and `glob` would report an absent file instead."""
    try:
        filesystem.resolve_path(path)
    except FileNotFoundError:
        filesystem.invalidate_cache()  # The failure would otherwise stay cached after the user has logged in.
        raise
