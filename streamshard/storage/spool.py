"""Outputs that are uploaded when they are complete."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import IO

from streamshard.storage.blob import Output


class SpooledOutput(Output):
    """Collects the bytes in an anonymous temporary file, and uploads them at `commit`.

    A failed upload can then be retried, and a killed writer leaves nothing behind. A command that received the bytes
    incrementally would treat the writer's death as the end of its input, and store a partial shard.

    Args:
        upload: Is called with the file and its size in bytes.
    """

    def __init__(self, upload: Callable[[IO[bytes], int], None]) -> None:
        self._upload = upload
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._file.write(data)

    def commit(self) -> None:
        with self._file:
            self._file.flush()
            self._upload(self._file, self._file.tell())

    def abort(self) -> None:
        with contextlib.suppress(OSError):  # A full disk fails the last flush too.
            self._file.close()
