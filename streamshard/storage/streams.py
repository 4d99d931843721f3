"""Objects that can only be streamed: the standard streams, and URLs that a handler in `gopen_schemes` opens."""

import contextlib
import io
import shutil
import sys
import weakref
from collections.abc import Generator, Iterator
from typing import IO, Any, cast

from streamshard.errors import ShardError
from streamshard.storage.blob import Blob, Output
from streamshard.storage.prefetch import CHUNK_SIZE, prefetch_chunks
from streamshard.storage.urls import STANDARD_STREAM, redact_message, redact_url

_consumed_inputs: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


class StreamBlob(Blob):
    """A blob without a size or random access. Each read opens a new stream."""

    @property
    def size(self) -> None:
        return None

    def read(self, offset: int, size: int) -> bytes:
        with self.stream() as stream:
            while offset and (skipped := stream.read(min(offset, CHUNK_SIZE))):
                offset -= len(skipped)
            return stream.read(size)


class StandardInputBlob(StreamBlob):
    """Standard input, which can be streamed once."""

    name = STANDARD_STREAM

    def stream(self) -> IO[bytes]:
        return cast(IO[bytes], _StandardInputStream())


class _StandardInputStream(io.BufferedIOBase):
    """It leaves `sys.stdin` open. It is not prefetched, as a thread that waits for input would abort Python's exit."""

    def __init__(self) -> None:
        self._input = sys.stdin.buffer
        self._is_started = False

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        size = -1 if size is None else size
        if self._is_started or size == 0:
            return self._input.read(size)
        data = b"" if self._input in _consumed_inputs else self._input.read(size)
        if not data:  # multiprocessing gives workers an empty standard input.
            raise ShardError(
                'The shard "-" is standard input, which is empty or was already read. It can be read only once, and '
                "not in a worker process. Use num_workers=0, or store the shard in a file."
            )
        _consumed_inputs.add(self._input)
        self._is_started = True
        return data


class StandardOutput(Output):
    """Standard output. Bytes are written at once, so `abort` leaves a tar without its end marker."""

    def write(self, data: bytes | bytearray | memoryview) -> None:
        sys.stdout.buffer.write(data)

    def commit(self) -> None:
        sys.stdout.buffer.flush()

    def abort(self) -> None:
        pass


class GopenBlob(StreamBlob):
    """The object at `url`, which its handler in webdataset's `gopen_schemes` opens."""

    def __init__(self, url: str) -> None:
        self.name = redact_url(url)
        self._url = url

    def stream(self) -> IO[bytes]:
        return prefetch_chunks(self._iterate_chunks())

    def _iterate_chunks(self) -> Generator[bytes]:
        with _open_with_handler(self._url, "rb") as stream:
            while chunk := stream.read(CHUNK_SIZE):
                yield chunk


def write_with_handler(url: str, file: IO[bytes]) -> None:
    """Copy `file` to `url` through its handler in webdataset's `gopen_schemes`."""
    file.seek(0)
    with _open_with_handler(url, "wb") as stream:
        shutil.copyfileobj(file, stream, CHUNK_SIZE)


@contextlib.contextmanager
def _open_with_handler(url: str, mode: str) -> Iterator[Any]:
    from webdataset import gopen

    try:
        stream = gopen(url, mode)
        try:
            yield stream
        except BaseException:
            with contextlib.suppress(Exception):  # A command that is interrupted exits with an error.
                stream.close()
            raise
        stream.close()
    except Exception as error:
        reason = f"{type(error).__name__}: {redact_message(str(error))}"
        raise ShardError(f"{redact_url(url)} failed in its gopen_schemes handler ({reason}). Check the URL.") from None
