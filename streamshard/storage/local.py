"""Local files. They are read with `pread` and never mapped, as a mapped file that shrinks kills the process."""

import contextlib
import fcntl
import io
import os
import stat
from collections.abc import Sequence
from itertools import count, repeat
from typing import IO

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.blob import Blob, Output

_MAX_PREAD_SIZE = 1 << 30
"""The largest read that is made with one system call, which transfers at most 2 GB."""


class _AutoClosingFile(io.FileIO):
    """A file that may be left open. A finalizer written in Python would swallow a concurrent `KeyboardInterrupt`."""

    __del__ = io.FileIO.close


class LocalBlob(Blob):
    """The local file, FIFO or device at `path`."""

    _descriptor = -1
    _size: int | None = None

    def __init__(self, path: str) -> None:
        self.name = str(path)
        try:
            if stat.S_ISFIFO(os.stat(path).st_mode):
                return  # A FIFO's writer serves only one reader, so only `stream` opens it.
            self._file = _AutoClosingFile(path)
        except FileNotFoundError, NotADirectoryError:
            raise MissingShardError(f"{path} does not exist. Check the path and the shard pattern.") from None
        except OSError as error:
            raise self._create_read_error(error) from error
        self._descriptor = self._file.fileno()
        status = os.fstat(self._descriptor)
        self._size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._modification_time = status.st_mtime_ns

    def _create_read_error(self, error: OSError) -> ShardError:
        return ShardError(f"{self.name} cannot be read: {error.strerror}. Check the file and its permissions.")

    @property
    def size(self) -> int | None:
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        if size > _MAX_PREAD_SIZE:
            return self._read_large(offset, size)
        try:
            data = os.pread(self._descriptor, size, offset)
            while len(data) < size and (more_data := os.pread(self._descriptor, size - len(data), offset + len(data))):
                data += more_data
        except OSError as error:
            raise self._create_read_error(error) from error
        return data

    def _read_large(self, offset: int, size: int) -> bytes:
        buffer = io.BytesIO()  # Its `getvalue` does not copy.
        try:
            buffer.seek(size - 1)
            buffer.write(b"\0")
        except MemoryError:
            raise ShardError(
                f"{self.name} has {size:,} bytes in one member, more than fits in memory. Select only other fields."
            ) from None
        with buffer.getbuffer() as target:
            read_size = self.read_into(offset, target)
        buffer.truncate(read_size)
        return buffer.getvalue()

    def read_into(self, offset: int, target: memoryview) -> int:
        try:
            filled_size = read_size = os.preadv(self._descriptor, (target,), offset)
            while read_size and filled_size < len(target):
                read_size = os.preadv(self._descriptor, (target[filled_size:],), offset + filled_size)
                filled_size += read_size
        except OSError as error:
            raise self._create_read_error(error) from error
        return filled_size

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Read the ranges at `offsets` with `sizes` in one C loop, unless they are very large or a read is short."""
        if (total_size := sum(sizes)) <= _MAX_PREAD_SIZE:
            try:
                parts = list(map(os.pread, repeat(self._descriptor), sizes, offsets))
            except OSError as error:
                raise self._create_read_error(error) from error
            if sum(map(len, parts)) == total_size:
                return parts
        return super().read_ranges(offsets, sizes)

    def advise_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        with contextlib.suppress(OSError):  # The read itself reports any error.
            for offset, size in zip(offsets, sizes):
                os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def stream(self) -> IO[bytes]:
        try:
            has_no_descriptor = self._descriptor < 0
            stream = open(self.name if has_no_descriptor else os.dup(self._descriptor), "rb")  # noqa: SIM115
        except OSError as error:
            raise self._create_read_error(error) from error
        if self._size is not None:
            stream.seek(0)
        return stream

    def has_changed(self) -> bool:
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise self._create_read_error(error) from error
        return (status.st_size, status.st_mtime_ns) != (self._size, self._modification_time)

    def close(self) -> None:
        if self._descriptor >= 0:
            self._descriptor = -1
            self._file.close()


class LocalOutput(Output):
    """Writes to a hidden file beside `path`, and renames it to `path` at `commit`."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._partial_path: str | None = None
        if os.path.exists(path) and not os.path.isfile(path):  # A rename would replace a FIFO or a device.
            self._file: IO[bytes] = open(path, "wb")  # noqa: SIM115
        else:
            self._partial_path, self._file = _open_partial_file(*os.path.split(self._path))

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._file.write(data)

    def commit(self) -> None:
        # NFS reports a failed write at close. The duplicate descriptor holds the lock until after the rename.
        lock_descriptor = os.dup(self._file.fileno())
        try:
            self._file.close()
            if self._partial_path:
                os.replace(self._partial_path, self._path)
                self._partial_path = None
        finally:
            self.abort()
            os.close(lock_descriptor)

    def abort(self) -> None:
        partial_path, self._partial_path = self._partial_path, None
        if partial_path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial_path)
        with contextlib.suppress(OSError):  # A full disk fails the last flush too.
            self._file.close()


def _open_partial_file(directory: str, name: str) -> tuple[str, IO[bytes]]:
    """Open and lock a partial file for `name`. That of a killed writer is unlocked, and is reused."""
    os.makedirs(directory, exist_ok=True)
    for file_number in count():
        path = os.path.join(directory, f".{name}.{file_number}.partial")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # Its last owner may have renamed it.
                if os.fstat(descriptor).st_size:  # ext4 flushes a truncated file at close, which is slow.
                    os.ftruncate(descriptor, 0)
                return path, open(descriptor, "wb")
        except BlockingIOError, FileNotFoundError:
            pass
        except OSError:  # Some cluster file systems have no locks. Only a unique name is safe there.
            os.close(descriptor)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            break
        os.close(descriptor)
    path = os.path.join(directory, f".{name}.{os.urandom(8).hex()}.partial")
    return path, open(path, "xb")
