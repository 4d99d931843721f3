"""Range reads as a seekable file, for libraries that need one."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from streamshard.storage.blob import Blob


@contextlib.contextmanager
def open_seekable(blob: Blob) -> Iterator[IO[bytes]]:
    """Yield `blob` as a seekable file. One that can only be streamed is first copied to a temporary file."""
    if (size := blob.size) is not None:
        yield cast(IO[bytes], RangeFile(blob.read, size))
        return
    with blob.stream() as stream, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


class RangeFile(io.RawIOBase):
    """A read-only file over a function that reads ranges.

    Args:
        read: Returns the bytes for an offset and a size, or fewer only at the end of the file.
        size: The length of the file.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError(f"cannot seek to the negative offset {position}")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = self._read(self._position, self._size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, target: Any) -> int:
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)
