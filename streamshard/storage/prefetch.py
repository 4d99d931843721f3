"""A stream that a background thread reads ahead."""

import io
import queue
import sys
import threading
from collections.abc import Callable, Generator
from typing import IO, Any, cast

from streamshard.storage.process import start_daemon_thread

CHUNK_SIZE = 2 << 20
_QUEUE_CAPACITY = 1


def prefetch_chunks(chunks: Generator[bytes], on_close: Callable[[], None] = lambda: None) -> IO[bytes]:
    """Start to consume `chunks` in a thread, and return them as a stream whose reads are short only at the end.

    Closing the stream calls `on_close`, which can interrupt the thread while it waits for a chunk.
    """
    return cast(IO[bytes], _PrefetchedStream(chunks, on_close))


def _enqueue_chunks(
    chunks: Generator[bytes], chunk_queue: queue.Queue[bytes | Exception], close_event: threading.Event
) -> None:
    try:
        for chunk in chunks:
            chunk_queue.put(chunk)
            if close_event.is_set():
                return
        chunk_queue.put(b"")
    except Exception as error:
        chunk_queue.put(error)
    finally:
        chunks.close()


class _PrefetchedStream(io.BufferedIOBase):
    def __init__(self, chunks: Generator[bytes], on_close: Callable[[], None]) -> None:
        self._queue: queue.Queue[bytes | Exception] = queue.Queue(_QUEUE_CAPACITY)
        self._close_event = threading.Event()
        self._on_close = on_close
        self._unread = memoryview(b"")
        self._final_item: bytes | Exception | None = None  # The empty chunk or the error that ended the stream.
        # The thread holds no reference to the stream, so an unreferenced stream is closed.
        start_daemon_thread("streamshard-stream", _enqueue_chunks, chunks, self._queue, self._close_event)

    def readable(self) -> bool:
        return True

    def _read_from_chunk(self, max_size: int) -> memoryview:
        if self.closed:
            raise ValueError("The stream is closed.")
        if not self._unread:
            item = self._queue.get() if self._final_item is None else self._final_item
            if isinstance(item, Exception) or not item:
                self._final_item = item
            if isinstance(item, Exception):
                raise item
            self._unread = memoryview(item)
        part, self._unread = self._unread[:max_size], self._unread[max_size:]
        return part

    def read(self, size: int | None = -1) -> bytes:
        parts = []
        remaining_size = sys.maxsize if size is None or size < 0 else size
        while remaining_size and (part := self._read_from_chunk(remaining_size)):
            parts.append(part)
            remaining_size -= len(part)
        if len(parts) == 1:
            chunk = cast(bytes, parts[0].obj)
            if len(chunk) == len(parts[0]):
                return chunk  # A whole chunk needs no copy.
        return b"".join(parts)

    def readinto(self, target: Any) -> int:
        view = memoryview(target).cast("B")
        filled_size = 0
        while filled_size < len(view) and (part := self._read_from_chunk(len(view) - filled_size)):
            view[filled_size : filled_size + len(part)] = part
            filled_size += len(part)
        return filled_size

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._close_event.set()
            while not self._queue.empty():  # This unblocks a thread that waits in `put`.
                self._queue.get()
            self._on_close()
