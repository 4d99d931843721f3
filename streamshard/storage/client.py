"""The interface that each protocol implements. A call is one attempt, and the caller retries a `TransientError`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO


@dataclass(frozen=True)
class ObjectMetadata:
    """What a response states about the whole object. A field that it does not state is None.

    Attributes:
        length: The size in bytes.
        version: A string that changes when the object is replaced, such as its ETag.
        supports_ranges: Whether the server can send a part of the object.
    """

    length: int | None
    version: str | None
    supports_ranges: bool | None


class RangeResponse(ABC):
    """A response whose body has not been read yet.

    Attributes:
        metadata: What the response states about the whole object.
        start: The offset of the body's first byte. It may be lower than the requested offset.
        end: The offset after the body's last byte, or None if the body continues to the end of the object.
    """

    metadata: ObjectMetadata
    start: int
    end: int | None

    @abstractmethod
    def read(self, size: int, *, partial: bool = False) -> bytes:
        """Return up to `size` bytes. With `partial`, return those that have arrived, so that a failure loses none."""

    def read_into(self, target: memoryview) -> int:
        """Read up to `len(target)` bytes into `target`, and return their count."""
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def close(self) -> None:  # noqa: B027
        """Release the connection."""


class ObjectClient(ABC):
    """The client of one remote object. Creating it sends no request.

    Attributes:
        name: The object's URL without credentials.
    """

    name: str

    @abstractmethod
    def request_range(self, start: int, end: int | None) -> RangeResponse:
        """Request the bytes from offset `start` to offset `end`, or to the end of the object if `end` is None."""

    @abstractmethod
    def request_metadata(self) -> ObjectMetadata:
        """Return the object's metadata, without downloading content where the server allows that."""

    @abstractmethod
    def upload(self, file: IO[bytes], size: int) -> None:
        """Store the `size` bytes of `file` atomically."""

    @abstractmethod
    def delete(self) -> None:
        """Delete the object."""
