"""Objects in any fsspec file system."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from typing import IO, Any

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.client import ObjectClient, ObjectMetadata, RangeResponse
from streamshard.storage.filesystems import is_async, open_filesystem
from streamshard.storage.http_client import HttpClient
from streamshard.storage.process import ProcessLocalLock
from streamshard.storage.remote import PART_SIZE
from streamshard.storage.retry import TransientError, create_missing_object_error, create_replaced_object_error
from streamshard.storage.urls import OBJECT_STORE_PROTOCOLS, get_scheme, redact_url

_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id", "xet_hash", "mtime", "last_modified", "modify", "created")
_MIN_BYTES_PER_SECOND = 1 << 16  # fsspec can only limit the duration of a whole call, so a larger read gets longer.


class FsspecClient(ObjectClient):
    """The client of any URL that fsspec can open.

    Args:
        url: The object's URL.
        options: The storage options for its protocol.
        timeout: The seconds after which a call to an asynchronous file system fails, plus an allowance for its size.
    """

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self.name = redact_url(url)
        self._url, self._options, self._timeout = url, options, timeout
        self._pinned_metadata: ObjectMetadata | None = None
        self._metadata_lock = ProcessLocalLock()

    def _call_filesystem(self, filesystem: Any, method: str, path: str, size: int = 0, **kwargs: Any) -> Any:
        if not is_async(filesystem):
            return getattr(filesystem, method)(path, **kwargs)
        from fsspec.asyn import sync

        timeout = self._timeout + size / _MIN_BYTES_PER_SECOND
        return sync(filesystem.loop, getattr(filesystem, f"_{method}"), path, timeout=timeout, **kwargs)

    def _request_info(self, filesystem: Any, path: str) -> dict[str, Any]:
        return self._call_filesystem(filesystem, "info", path)

    def request_metadata(self) -> ObjectMetadata:
        with open_filesystem(self._url, self._options) as (filesystem, path):
            filesystem.invalidate_cache(path)
            filesystem.invalidate_cache(filesystem._parent(path))
            info = self._request_info(filesystem, path)
        if info["type"] == "directory":
            raise create_missing_object_error(self.name)
        if info.get("size") is None:
            raise ShardError(f"{self.name} has no known length, which fsspec needs. Read it through a pipe: URL.")
        version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), None)
        if info.get("contentEncoding") == "gzip":  # GCS decompresses such an object, and ignores ranges.
            return ObjectMetadata(None, version, False)
        return ObjectMetadata(int(info["size"]), version, True)

    def request_range(self, start: int, end: int | None) -> RangeResponse:
        with self._metadata_lock:
            metadata = self._pinned_metadata = self._pinned_metadata or self.request_metadata()
        length = metadata.length
        if length is None:
            return _BufferedResponse(self._read_pinned_version(None, None), 0, metadata, is_whole_object=True)
        end = min(length if end is None else end, length, start + PART_SIZE)
        if start >= end:
            return _BufferedResponse(b"", start, metadata)
        data = self._read_pinned_version(start, end)
        if len(data) == end - start:
            return _BufferedResponse(data, start, metadata)
        if len(data) == length:
            return _BufferedResponse(data, 0, ObjectMetadata(length, metadata.version, False))
        raise TransientError(f"the response had {len(data):,} bytes instead of {end - start:,}")

    def _read_bytes(self, start: int | None, end: int | None, **kwargs: Any) -> bytes:
        size = PART_SIZE if start is None or end is None else end - start
        with open_filesystem(self._url, self._options) as (filesystem, path):
            return self._call_filesystem(filesystem, "cat_file", path, size, start=start, end=end, **kwargs)

    def _read_pinned_version(self, start: int | None, end: int | None) -> bytes:
        """fsspec cannot request a given version, so a second request confirms that it has not changed."""
        try:
            data = self._read_bytes(start, end)
        except TransientError:
            self._check_version()  # A shorter replacement rejects the range.
            raise
        self._check_version()
        return data

    def _check_version(self) -> None:
        if self.request_metadata() != self._pinned_metadata:
            raise create_replaced_object_error(self.name)

    def upload(self, file: IO[bytes], size: int) -> None:
        file.seek(0)
        with open_filesystem(self._url, self._options) as (filesystem, path):
            # Object stores publish an upload only when it is complete. Elsewhere a rename does that.
            needs_rename = get_scheme(self._url) not in OBJECT_STORE_PROTOCOLS
            directory, slash, name = path.rpartition("/")
            upload_path = f"{directory}{slash}.{name}.{os.urandom(4).hex()}.partial" if needs_rename else path
            if needs_rename and directory:
                filesystem.makedirs(directory, exist_ok=True)
            output = filesystem.open(upload_path, "wb")
            try:
                shutil.copyfileobj(file, output, PART_SIZE)
                output.close()
                if needs_rename:
                    filesystem.mv(upload_path, path)
            except BaseException:
                with contextlib.suppress(Exception):
                    output.closed = True  # Its finalizer would otherwise commit the incomplete upload.
                with contextlib.suppress(Exception):
                    if needs_rename:
                        filesystem.rm_file(upload_path)
                    else:
                        output.discard()
                raise

    def delete(self) -> None:
        with open_filesystem(self._url, self._options) as (filesystem, path):
            filesystem.rm_file(path)


class GcsClient(FsspecClient):
    """The client of a `gs://` URL, for which a range takes one request. The arguments are those of `FsspecClient`."""

    def _request_info(self, filesystem: Any, path: str) -> dict[str, Any]:
        # gcsfs's `info` also lists objects, which is billed at a higher rate.
        return self._call_filesystem(filesystem, "get_object", path)

    def _read_pinned_version(self, start: int | None, end: int | None) -> bytes:
        assert self._pinned_metadata is not None
        try:
            return self._read_bytes(start, end, generation=self._pinned_metadata.version)
        except MissingShardError:
            self._check_version()
            raise


class HybridClient(HttpClient):
    """A client that reads over HTTP and writes through fsspec. The arguments are those of `HttpClient`."""

    def upload(self, file: IO[bytes], size: int) -> None:
        FsspecClient(self._url, self._options, self._timeout).upload(file, size)

    def delete(self) -> None:
        FsspecClient(self._url, self._options, self._timeout).delete()


class _BufferedResponse(RangeResponse):
    def __init__(self, data: bytes, start: int, metadata: ObjectMetadata, *, is_whole_object: bool = False) -> None:
        self.start, self.metadata = start, metadata
        self.end = None if is_whole_object else start + len(data)
        self._data = data
        self._position = 0

    def read(self, size: int, *, partial: bool = False) -> bytes:
        data = self._data[self._position : self._position + size]
        self._position += len(data)
        return data
