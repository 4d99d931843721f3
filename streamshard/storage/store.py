"""The entry point to stored objects. Network modules are imported when a remote URL is first used."""

import contextlib
import dataclasses
import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import IO, Any

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage import urls
from streamshard.storage.blob import Blob, Output
from streamshard.storage.client import ObjectClient
from streamshard.storage.hub_commits import CommitBatch, is_hub_repository_url
from streamshard.storage.local import LocalBlob, LocalOutput
from streamshard.storage.pipe import PipeBlob, write_to_command
from streamshard.storage.process import map_concurrently
from streamshard.storage.remote import RemoteBlob
from streamshard.storage.retry import InvalidRequestError, RefusedError, UnreachableError, call_with_retries
from streamshard.storage.spool import SpooledOutput
from streamshard.storage.streams import GopenBlob, StandardInputBlob, StandardOutput, write_with_handler

INDEX_SUFFIX = ".ssidx"
METADATA_SUFFIX = ".ssmeta"
MANIFEST_SUFFIX = ".manifest.json"
_MAX_CONCURRENT_PROBES = 64
_UNAVAILABLE_SIDECAR_ERRORS = (MissingShardError, RefusedError, InvalidRequestError)

_current_batch: ContextVar[CommitBatch | None] = ContextVar("current_batch", default=None)


class _DefaultTimeout(float):
    """The timeout of a user who passed none. It does not apply to commands, which may be silent for a long time."""


@dataclasses.dataclass(frozen=True)
class Storage:
    """The settings for accessing shards. It holds no connection, so it can be sent to workers under any start method.

    Args:
        options: fsspec's `storage_options`. With several protocols, each can have its own: `{"s3": {...}, "https":
            {"headers": {...}}}`.
        cache_dir: The directory that caches remote bytes. By default `WDS_CACHE`, or no cache.
        cache_size: The cache's limit in bytes. By default `WDS_CACHE_SIZE`. Negative is unlimited, and 0 is no cache.
        index_dir: A directory or URL for the indexes and manifests, instead of the shards' directories.
        timeout: The seconds for which a connection may be silent. A value that is passed also applies to commands.
        retries: The number of consecutive retries without progress after which a request fails.
    """

    options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False, hash=False)
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: float | None = None
    index_dir: str | os.PathLike[str] | None = dataclasses.field(default=None, repr=False)
    timeout: float = _DefaultTimeout(30.0)
    retries: int = 8

    def __post_init__(self) -> None:
        if not self.timeout > 0 or self.retries < 0:
            raise ValueError(f"timeout must be positive and retries 0 or more, not {self.timeout} and {self.retries}.")
        cache_size = (os.environ.get("WDS_CACHE_SIZE") or -1) if self.cache_size is None else self.cache_size
        try:
            cache_size = int(min(float(cache_size), 2**62))
        except ValueError:
            raise ValueError(f"cache_size and WDS_CACHE_SIZE take bytes, such as 50e9, not {cache_size!r}.") from None
        cache_dir = os.fspath(os.environ.get("WDS_CACHE", "") if self.cache_dir is None else self.cache_dir)
        if not urls.is_local(cache_dir):
            raise ValueError(f"cache_dir must be a local directory, not {urls.redact_url(cache_dir)}.")
        index_dir = None if self.index_dir is None else os.fspath(self.index_dir)
        if index_dir and urls.is_stream_url(index_dir):
            raise ValueError("index_dir must be a directory or the URL of one, not a command or a stream.")
        absolute_cache_dir = os.path.abspath(urls.get_local_path(cache_dir)) if cache_dir and cache_size else None
        object.__setattr__(self, "options", dict(self.options or {}))
        object.__setattr__(self, "cache_size", cache_size)
        object.__setattr__(self, "cache_dir", absolute_cache_dir)
        object.__setattr__(self, "index_dir", index_dir)

    def open(self, url: str) -> Blob:
        """Open `url` without a request. A missing object raises `MissingShardError`, here or at its first use."""
        if urls.is_local(url):
            return LocalBlob(urls.get_local_path(url))
        blob = self._open_stream(url) if urls.is_stream_url(url) else self._open_remote(url)
        if self.cache_dir is None:
            return blob
        from streamshard.storage.cache import CachedBlob, warn_uncached
        from streamshard.storage.pages import PageStore

        if not isinstance(blob, RemoteBlob):
            warn_uncached("The output of a pipe: command or another stream")
            return blob
        size_limit = int(self.cache_size) if self.cache_size and self.cache_size > 0 else None
        return CachedBlob(blob, url, PageStore(os.fspath(self.cache_dir), size_limit))

    def _open_stream(self, url: str) -> Blob:
        if url == urls.STANDARD_STREAM:
            return StandardInputBlob()
        if urls.is_command(url):
            return PipeBlob(url, None if isinstance(self.timeout, _DefaultTimeout) else self.timeout)
        return GopenBlob(url)

    def _open_remote(self, url: str) -> RemoteBlob:
        return RemoteBlob(self._create_client(url), self.retries)

    def _create_client(self, url: str) -> ObjectClient:
        from streamshard.storage.backends import create_client

        return create_client(url, self.get_protocol_options(url), self.timeout)

    def get_protocol_options(self, url: str) -> Mapping[str, Any]:
        """Return the part of `options` that applies to the protocol of `url`."""
        options = self.options or {}
        if "::" in url:  # fsspec distributes the options of a chained URL itself.
            return options
        protocol = urls.get_scheme(url)
        shared_options = {
            name: value for name, value in options.items() if name not in (*urls.OBJECT_STORE_PROTOCOLS, protocol)
        }
        return {**shared_options, **options.get(protocol, {})}

    def read_object(self, url: str, size: int | None = None) -> bytes:
        """Return the small object `url`, or at most its first `size` bytes, bypassing the cache."""
        if urls.is_local(url) or urls.is_stream_url(url):
            with self.open(url) as blob, blob.stream() as stream:
                return stream.read(-1 if size is None else size)
        if size is not None:
            return self._open_remote(url).read(0, size)
        return b"".join(self._open_remote(url).iterate_chunks(0, threading.Event()))

    def read_optional(self, url: str, size: int | None = None) -> bytes | None:
        """Return `read_object(url, size)`, or None if the object is absent. This never runs a command.

        Denied access counts as absent: S3 denies it to users who may not list the bucket, and so does a server whose
        URL is signed for the shard only. Any other failure is an error.
        """
        if urls.is_stream_url(url):
            return None
        try:
            return self.read_object(url, size)
        except MissingShardError, RefusedError:
            return None

    def read_optional_many(self, object_urls: Sequence[str], size: int | None = None) -> list[bytes | None]:
        """Return `read_optional(url, size)` for each of `object_urls`, concurrently."""
        return map_concurrently(
            partial(self.read_optional, size=size), object_urls, _get_probe_concurrency(object_urls)
        )

    def probe_sidecar[T](self, read_sidecar: Callable[[Storage], T], shard_url: str) -> T | None:
        """Return `read_sidecar(storage)`, or None if the sidecar of `shard_url` that it reads is unavailable.

        Unlike `read_optional`, this tolerates any response for the sidecar, as long as the server delivers the shard.
        """
        try:
            return read_sidecar(self)
        except _UNAVAILABLE_SIDECAR_ERRORS:
            return None
        except UnreachableError as error:
            if urls.is_local(shard_url):
                raise
            try:
                dataclasses.replace(self, retries=min(self.retries, 1)).read_object(shard_url, 1)
            except ShardError:
                raise error from None
            message = f"{error} The shards are read without it."
        # If an outage has just ended, ignoring the sidecar would give this rank another order than the others.
        try:
            return read_sidecar(dataclasses.replace(self, retries=0, cache_size=0))
        except _UNAVAILABLE_SIDECAR_ERRORS:
            return None
        except UnreachableError:
            warnings.warn(message, stacklevel=1)
            return None

    def read_text_sidecars(self, sidecar_urls: Sequence[str], shard_urls: Sequence[str]) -> list[bytes | None]:
        """Return each of `sidecar_urls`, or None where `probe_sidecar` finds it unavailable.

        `shard_urls` has a shard that each sidecar describes.
        """

        def read_sidecar(index: int) -> bytes | None:
            return self.probe_sidecar(lambda storage: storage._read_text(sidecar_urls[index]), shard_urls[index])

        return map_concurrently(read_sidecar, range(len(sidecar_urls)), _get_probe_concurrency(sidecar_urls))

    def _read_text(self, url: str) -> bytes | None:
        if urls.is_stream_url(url) or not urls.is_http(url):
            return self.read_optional(url)
        # A server that ignores the file name sends the shard, which is not downloaded beyond its first chunk.
        with contextlib.closing(self._open_remote(url).iterate_chunks(0, threading.Event())) as chunks:
            first_chunk = next(chunks, b"")
            return None if b"\0" in first_chunk else b"".join([first_chunk, *chunks])

    def exists(self, url: str) -> bool:
        """Return whether the object `url` exists. A stream is not opened to find out, and counts as absent."""
        if urls.is_local(url):
            return os.path.exists(urls.get_local_path(url))
        if urls.is_stream_url(url):
            return False
        try:
            self._open_remote(url).get_length_and_version()
        except MissingShardError:
            return False
        return True

    def create(self, url: str) -> Output:
        """Start to write the object `url`."""
        if urls.is_local(url):
            return LocalOutput(urls.get_local_path(url))
        if url == urls.STANDARD_STREAM:
            return StandardOutput()
        return SpooledOutput(partial(self._upload_file, url))

    def _upload_file(self, url: str, file: IO[bytes], size: int) -> None:
        if urls.is_command(url):
            write_to_command(url, file)
        elif urls.is_stream_url(url):
            write_with_handler(url, file)
        elif (batch := _get_batch(url)) is not None:
            batch.add_upload(url, self.get_protocol_options(url), file)
        else:
            client = self._create_client(url)
            call_with_retries(partial(client.upload, file, size), client.name, self.retries)

    def write_object(self, url: str, data: bytes) -> None:
        """Store `data` as the object `url`, atomically."""
        output = self.create(url)
        try:
            output.write(data)
            output.commit()
        except BaseException:
            output.abort()
            raise

    def remove(self, url: str) -> None:
        """Delete the object `url` if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if urls.is_local(url):
                os.unlink(urls.get_local_path(url))
                return
            batch = _get_batch(url)
            # A user who may only write is denied the deletion even of an absent object.
            if self.read_optional(url, 1) is None:
                if batch is not None:
                    batch.discard_change(url)
            elif batch is not None:
                batch.add_deletion(url, self.get_protocol_options(url))
            else:
                call_with_retries(self._create_client(url).delete, urls.redact_url(url), self.retries)

    @contextlib.contextmanager
    def batch_changes(self) -> Iterator[None]:
        """Make the block's changes to a Hugging Face repository one commit at its end, or none if it raises.

        Reads in the block do not see those changes. Changes to other storage take effect at once.
        """
        if _current_batch.get() is not None:
            yield
            return
        with CommitBatch() as batch:
            with _current_batch.set(batch):
                yield
            batch.commit(self.retries)

    def get_index_url(self, url: str) -> str | None:
        """Return the URL of the index of the shard `url`, or None if it cannot have one."""
        return self.get_sidecar_url(url, INDEX_SUFFIX)

    def get_sidecar_url(self, url: str, suffix: str) -> str | None:
        """Return the URL of the file with `suffix` that describes the shard `url`, or None if `url` is a stream."""
        if urls.is_stream_url(url):
            return None
        if not self.index_dir:
            return urls.append_suffix(url, suffix)
        name = urls.get_basename(url)
        if urls.is_http(url) and not name.lower().endswith(urls.SHARD_SUFFIXES):
            name += "-" + _compute_digest(
                urls.split_at_path_end(url)[1]
            )  # In `download?id=7` the query names the shard.
        return self.get_metadata_url(url, name + suffix)

    def get_metadata_url(self, url: str, name: str) -> str | None:
        """Return the URL of the file `name` that describes the directory of `url`, or None if `url` is a stream."""
        if urls.is_stream_url(url):
            return None
        if not self.index_dir:
            return urls.get_sibling_url(url, name)
        directory = urls.get_sibling_url(url, "")
        directory = os.path.realpath(directory) if urls.is_local(url) else urls.redact_url(directory).rstrip("/")
        label = "".join(filter(str.isalnum, directory.rpartition("/")[2]))[:40]
        return urls.get_child_url(os.fspath(self.index_dir), f"{label}-{_compute_digest(directory)}/{name}")


def _get_batch(url: str) -> CommitBatch | None:
    return _current_batch.get() if is_hub_repository_url(url) else None


def _get_probe_concurrency(object_urls: Sequence[str]) -> int:
    return 1 if all(map(urls.is_local, object_urls)) else _MAX_CONCURRENT_PROBES


def _compute_digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
