"""The interfaces for reading and writing a stored object, wherever it is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from typing import IO


class Blob(ABC):
    """One version of one object, open for reading. Every failure is a `ShardError` that names the object.

    Attributes:
        name: The URL without credentials, which is safe for errors, logs and `__url__`.
    """

    name: str

    @property
    @abstractmethod
    def size(self) -> int | None:
        """The length in bytes, or None if the object can only be streamed."""

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer if the object ends first."""

    @abstractmethod
    def stream(self) -> IO[bytes]:
        """Return a stream of the whole object, which the caller closes."""

    def read_into(self, offset: int, target: memoryview) -> int:
        """Fill `target` from `offset` and return the byte count, which is lower only if the object ends first."""
        data = self.read(offset, len(target))
        target[: len(data)] = data
        return len(data)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Return the result of `read` for each pair of `offsets` and `sizes`."""
        return list(map(self.read, offsets, sizes))

    def submit_read(self, offset: int, size: int) -> Future[bytes]:
        """Start to read `size` bytes from `offset`. A remote object reads them in the background."""
        future: Future[bytes] = Future()
        try:
            future.set_result(self.read(offset, size))
        except Exception as error:
            future.set_exception(error)
        return future

    def advise_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:  # noqa: B027
        """Advise the operating system that the ranges with these `offsets` and `sizes` will be read soon."""

    def has_changed(self) -> bool:
        """Return whether the object was modified since it was opened. Remote reads detect that themselves."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release the blob's resources."""

    def __enter__(self) -> Blob:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Output(ABC):
    """An object that is being written. It appears under its name only at `commit`."""

    @abstractmethod
    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Append `data`."""

    @abstractmethod
    def commit(self) -> None:
        """Publish the object, replacing any earlier one with its name."""

    @abstractmethod
    def abort(self) -> None:
        """Discard the written bytes, and leave any earlier object with this name unchanged."""
