"""Reading groups of shards, and interleaving the samples within each group."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress

import numpy as np

from streamshard.errors import ShardError
from streamshard.order.ids import get_ordinals
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, concatenate_chunks
from streamshard.sources.reading import (
    StopRequested,
)
from streamshard.sources.shard_reader import ShardReader
from streamshard.tar.batch_scan import scan_batch

_PREFETCHED_SHARD_COUNT = 4
_TINY_SHARDS_PER_SCAN = 32

ReaderGroup = tuple[range, list[ShardReader]]
"""A range of partitions, and the readers of those among them that have unread samples."""


def scan_tiny_shards(groups: Iterable[ReaderGroup]) -> Iterator[ReaderGroup]:
    """Yield the same groups, with consecutive tiny shards already read and scanned as one."""
    remaining = iter(groups)
    while True:
        scanned_groups: list[ReaderGroup] = []
        contents: dict[ShardReader, bytes] = {}
        for group in remaining:
            scanned_groups.append(group)
            tiny = {reader: data for reader in group[1] if (data := reader.read_if_tiny())}
            contents |= tiny
            if not tiny or len(contents) >= _TINY_SHARDS_PER_SCAN:
                break
        if not scanned_groups:
            return
        if len(contents) > 1 and (scanned := scan_batch(list(contents.values()))):
            for reader, table in zip(contents, scanned[0]):
                reader.scanned = table, scanned[1]
        yield from scanned_groups


def read_groups(groups: Iterable[ReaderGroup], max_empty_count: int | None) -> Generator[tuple[range, Chunk]]:
    """Interleave the shards of each group. More than `max_empty_count` consecutive empty shards are an error."""
    queue: deque[ReaderGroup] = deque()
    remaining, empty_count = iter(groups), 0
    try:
        with suppress(StopRequested):
            while True:
                while _can_queue_more(queue) and (group := next(remaining, None)) is not None:
                    queue.append(group)
                if not queue:
                    return
                partitions, readers = queue[0]
                queued_readers = [reader for _, group_readers in queue for reader in group_readers]
                for reader in queued_readers[: len(readers) + _PREFETCHED_SHARD_COUNT]:
                    reader.start_download()
                empty_count += len(readers)
                for chunk in interleave_by_ordinal([reader.read_chunks() for reader in readers]):
                    empty_count = 0
                    yield partitions, chunk
                    del chunk
                if max_empty_count is not None and empty_count > max_empty_count:
                    raise ShardError(
                        f"The pipeline would never emit a sample: {empty_count:,} shards in a row had none."
                    )
                for reader in queue.popleft()[1]:
                    reader.close()
    finally:
        for _, readers in queue:
            for reader in readers:
                reader.close()


def _can_queue_more(queue: deque[ReaderGroup]) -> bool:
    if not queue:
        return True
    current_readers = queue[0][1]
    prefetched_count = sum(len(readers) for _, readers in queue) - len(current_readers)
    return current_readers[0].is_remote and prefetched_count < _PREFETCHED_SHARD_COUNT


def interleave_by_ordinal(streams: list[Iterator[Chunk]]) -> Iterator[Chunk]:
    """Yield the first sample of each stream, then the second of each, and so on: an order that needs no counts."""
    if len(streams) == 1:
        yield from streams[0]
        return
    buffers = [_ReadBuffer(stream) for stream in streams]
    while buffers := [buffer for buffer in buffers if buffer.refill()]:
        last_ordinal = min(int(get_ordinals(buffer.chunk.keys.ids[-1])) for buffer in buffers)
        yield _sort_by_ordinal(concatenate_chunks([buffer.pop_through(last_ordinal) for buffer in buffers]))


def _sort_by_ordinal(chunk: Chunk) -> Chunk:
    return chunk.take(np.argsort(get_ordinals(chunk.keys.ids), kind="stable"))


class _ReadBuffer:
    """The samples of a shard that have been read and not yet emitted."""

    def __init__(self, stream: Iterator[Chunk]) -> None:
        self._stream = stream
        self._error: Exception | None = None
        self.chunk: Chunk = EMPTY_CHUNK
        self._refill_threshold = 0

    def refill(self) -> bool:
        """Return whether any samples are left. It reads before they run out, or the chunks would become tiny."""
        if len(self.chunk) <= self._refill_threshold and self._error is None:
            try:
                if (chunk := next(self._stream, None)) is not None:
                    self.chunk, self._refill_threshold = concatenate_chunks([self.chunk, chunk]), len(chunk) // 4
            except (ShardError, StopRequested) as error:
                self._error = error
        if self._error is not None and len(self.chunk) == 0:  # The samples before an error come first.
            raise self._error
        return len(self.chunk) > 0

    def pop_through(self, last_ordinal: int) -> Chunk:
        chunk, count = self.chunk, int(get_ordinals(self.chunk.keys.ids).searchsorted(last_ordinal, "right"))
        self.chunk = chunk.slice(count, len(chunk))
        return chunk.slice(0, count)
