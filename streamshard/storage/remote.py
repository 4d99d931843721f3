"""Remote objects. Reads are concurrent, resume from the last byte received, and are pinned to one version."""

import contextlib
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import IO, Any

from streamshard.errors import ShardError
from streamshard.storage.blob import Blob
from streamshard.storage.client import ObjectClient, ObjectMetadata, RangeResponse
from streamshard.storage.prefetch import CHUNK_SIZE, prefetch_chunks
from streamshard.storage.process import (
    ProcessLocalLock,
    get_max_request_count,
    get_process_local,
    map_concurrently,
    submit_task,
)
from streamshard.storage.retry import TransientError, call_with_retries, create_replaced_object_error

PART_SIZE = 8 << 20
"""A read of more than twice this size is split into concurrent requests of this size."""
_MAX_CONCURRENT_PARTS = 16


class ConcurrentBlob(Blob):
    """A blob whose reads wait for the network, and therefore run in threads."""

    @abstractmethod
    def read_part(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` like `read`, using only the calling thread."""

    @abstractmethod
    def iterate_chunks(self, offset: int, stop_event: threading.Event) -> Generator[bytes]:
        """Yield the bytes from `offset` to the end in chunks of `CHUNK_SIZE`. Setting `stop_event` ends the retries."""

    def read_part_into(self, offset: int, target: memoryview) -> int:
        """Fill `target` from `offset` like `read_into`, using only the calling thread."""
        data = self.read_part(offset, len(target))
        target[: len(data)] = data
        return len(data)

    def read(self, offset: int, size: int) -> bytes:
        if size <= 2 * PART_SIZE or (length := self.size) is None:
            return self.read_part(offset, size)
        end = min(offset + size, length)

        def read_from(start: int) -> bytes:
            return self.read_part(start, min(PART_SIZE, end - start))

        return b"".join(map_concurrently(read_from, range(offset, end, PART_SIZE), _MAX_CONCURRENT_PARTS))

    def read_into(self, offset: int, target: memoryview) -> int:
        if len(target) <= 2 * PART_SIZE or (length := self.size) is None:
            return self.read_part_into(offset, target)

        def fill_from(start: int) -> int:
            return self.read_part_into(offset + start, target[start : start + PART_SIZE])

        starts = range(0, min(len(target), length - offset), PART_SIZE)
        return sum(map_concurrently(fill_from, starts, _MAX_CONCURRENT_PARTS))

    def submit_read(self, offset: int, size: int) -> Future[bytes]:
        return submit_task(self.read, offset, size)

    def stream(self) -> IO[bytes]:
        stop_event = threading.Event()
        return prefetch_chunks(self.iterate_chunks(0, stop_event), stop_event.set)


class RemoteBlob(ConcurrentBlob):
    """A remote object, pinned to the version of the first response. It holds no connection between reads.

    Args:
        client: Sends the requests.
        retries: The number of consecutive retries without progress after which a read fails.
    """

    def __init__(self, client: ObjectClient, retries: int) -> None:
        self.name = client.name
        self.client, self.retries = client, retries
        self._metadata: dict[str, Any] = {}  # `dict.setdefault` is atomic, so concurrent responses need no lock.
        self._metadata_lock = ProcessLocalLock()

    @property
    def known_length(self) -> int | None:
        """The length that a response has stated, if any. This sends no request."""
        return self._metadata.get("length")

    def pin_version(self, metadata: ObjectMetadata) -> None:
        """Record the `metadata` of a response, and raise `ShardError` if it contradicts an earlier one."""
        for field, value in (("length", metadata.length), ("version", metadata.version)):
            if value is not None and self._metadata.setdefault(field, value) != value:
                raise create_replaced_object_error(self.name)
        if metadata.supports_ranges is not None:
            self._metadata["supports_ranges"] = metadata.supports_ranges

    def get_length_and_version(self) -> tuple[int | None, str | None]:
        """Return the length and the version, which concurrent callers get from one request."""
        if "is_requested" not in self._metadata:
            with self._metadata_lock:
                if not self._metadata:
                    self.pin_version(call_with_retries(self.client.request_metadata, self.name, self.retries))
                self._metadata["is_requested"] = True
        return self.known_length, self._metadata.get("version")

    @property
    def size(self) -> int | None:
        if "supports_ranges" not in self._metadata:
            self.read_part(0, 1)
        return self.known_length if self._metadata.get("supports_ranges") else None

    def read_part(self, offset: int, size: int) -> bytes:
        offset, size = int(offset), int(size)  # NumPy integers could overflow.
        with _get_request_semaphore(), contextlib.closing(_Download(self, offset, offset + size)) as download:
            return download.read(size)

    def read_part_into(self, offset: int, target: memoryview) -> int:
        offset = int(offset)
        with _get_request_semaphore(), contextlib.closing(_Download(self, offset, offset + len(target))) as download:
            return download.read_into(target)

    def iterate_chunks(self, offset: int, stop_event: threading.Event) -> Generator[bytes]:
        with contextlib.closing(_Download(self, offset, None, stop_event)) as download:
            while chunk := download.read(CHUNK_SIZE):
                yield chunk


def _get_request_semaphore() -> threading.Semaphore:
    """Return the semaphore that limits the concurrent range requests of all threads of this process."""
    return get_process_local("request semaphore", lambda: threading.Semaphore(get_max_request_count()))


class _Download:
    """The bytes from `position` to `end`, over as many requests as necessary. Any progress resets the retry count."""

    def __init__(
        self, blob: RemoteBlob, position: int, end: int | None, stop_event: threading.Event | None = None
    ) -> None:
        self._blob, self._position, self._end, self._stop_event = blob, position, end, stop_event
        self._response: RangeResponse | None = None
        # After a failure, reads return whatever has arrived, so that a connection that keeps failing still advances.
        self._has_failed = False

    def read(self, size: int) -> bytes:
        def read_response(response: RangeResponse, max_size: int) -> bytes:
            return response.read(max_size, partial=self._has_failed)

        parts = []
        while size and (part := self._read_with_retries(read_response, size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def read_into(self, target: memoryview) -> int:
        filled_size = 0

        def read_response(response: RangeResponse, max_size: int) -> int:
            if not self._has_failed:
                return response.read_into(target[filled_size : filled_size + max_size])
            data = response.read(min(max_size, CHUNK_SIZE), partial=True)
            target[filled_size : filled_size + len(data)] = data
            return len(data)

        while filled_size < len(target):
            count = self._read_with_retries(read_response, len(target) - filled_size)
            if not count:
                break
            filled_size += count
        return filled_size

    def _read_with_retries[Result: (bytes, int)](
        self, read_response: Callable[[RangeResponse, int], Result], size: int
    ) -> Result | None:
        """Return the result of `read_response` for up to `size` bytes at the current position, or None at the end."""

        def read_once() -> Result | None:
            try:
                response = self._get_positioned_response()
                if response is None:
                    return None
                available_size = PART_SIZE if response.end is None else response.end - self._position
                result = read_response(response, min(size, available_size))
                if not result and response.end is not None:
                    raise TransientError(f"the connection closed at byte {self._position:,}")
            except TransientError:
                self.close()
                self._has_failed = True
                raise
            self._position += result if isinstance(result, int) else len(result)
            return result

        return call_with_retries(read_once, self._blob.name, self._blob.retries)

    def _is_at_end(self) -> bool:
        return any(end is not None and self._position >= end for end in (self._end, self._blob.known_length))

    def _get_positioned_response(self) -> RangeResponse | None:
        """Return a response whose next byte is at the current position, or None at the end."""
        if self._response and self._position == self._response.end:
            self.close()
        if self._is_at_end():
            return None
        if self._stop_event and self._stop_event.is_set():
            raise ShardError(f"{self._blob.name} was closed while it was being read.")
        if self._response:
            return self._response
        response = self._response = self._blob.client.request_range(self._position, self._end)
        self._blob.pin_version(response.metadata)
        if self._is_at_end():
            return None
        if response.start == response.end:
            if self._blob.known_length is not None:  # The server rejected a range that the pinned version has.
                raise create_replaced_object_error(self._blob.name)
            return None
        return response if self._skip_to_position(response) else None

    def _skip_to_position(self, response: RangeResponse) -> bool:
        """Discard the bytes that a server sends when it ignores `Range`. Return False if the object ends first."""
        offset = response.start
        while offset < self._position:
            skipped_size = len(response.read(min(CHUNK_SIZE, self._position - offset)))
            if not skipped_size and response.end is None:
                return False
            if not skipped_size:
                raise TransientError(f"the connection closed at byte {offset:,}")
            offset += skipped_size
        return True

    def close(self) -> None:
        response, self._response = self._response, None
        if response:
            response.close()
