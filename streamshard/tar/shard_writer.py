"""Writing a numbered series of shards and their manifest."""

import os
from collections.abc import Callable
from typing import IO, Any

from streamshard.storage.store import Storage
from streamshard.storage.urls import redact_url
from streamshard.tar.finalization import AutoClosingWriter
from streamshard.tar.manifest import ShardMetadata
from streamshard.tar.shard_range import ShardRange, format_shard_url
from streamshard.tar.writer import TarWriter


class ShardWriter(AutoClosingWriter):
    """Write samples to `pattern % 0`, `pattern % 1` and so on, with their indexes and a manifest.

        with ShardWriter("out/train-%06d.tar", maxcount=10_000) as writer:
            writer.write({"__key__": "0001", "jpg": jpeg_bytes, "cls": 3})

    A writer replaces the shards of an earlier writer with the same `pattern` and `start_shard`, and deletes the
    surplus ones when it is closed. If it is never closed, it closes when it is garbage-collected or at exit.

    Args:
        pattern: A path, URL or `pipe:` command with a placeholder such as `%06d` for the shard number.
        maxcount: The number of samples after which a shard is finished.
        maxsize: The number of data bytes, without tar headers, after which a shard is finished.
        post: A function that is called with the name of each finished shard.
        start_shard: The first shard number. Writers that share a pattern need ranges that do not overlap.
        verbose: If true, print a line for each finished shard.
        opener: A function from a shard name to a binary file object. Such shards get no index and no manifest.
        **kw: Keyword arguments for each `TarWriter`.

    Attributes:
        fname: The name of the current shard.
        shard: The number of the next shard.
        count: The number of samples in the current shard.
        size: The number of data bytes in the current shard.
        total: The number of samples written.

    Raises:
        FileExistsError: Another writer has written, or is writing, a shard in this writer's range.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        maxcount: int = 100_000,
        maxsize: float = 3e9,
        post: Callable[[str], object] | None = None,
        start_shard: int = 0,
        verbose: int = 0,
        opener: Callable[[str], IO[bytes]] | None = None,
        **kw: Any,
    ) -> None:
        if maxcount < 1 or maxsize < 1:
            raise ValueError(f"maxcount={maxcount} and maxsize={maxsize} must be at least 1.")
        self.pattern = os.fspath(pattern)
        self.maxcount = maxcount
        self.maxsize = maxsize
        self.post = post
        self.verbose = verbose
        self.opener = opener
        self.shard = start_shard
        self.total = self.count = self.size = 0
        self._writer_options = kw
        self._writer: TarWriter | None = None
        self._file: IO[bytes] | None = None
        self._manifest_entries: dict[str, ShardMetadata] = {}
        self._finished_count = 0
        self._is_closed = False
        self._has_failed = False
        storage = Storage(options=kw.get("storage_options"))
        self._range = ShardRange(self.pattern, start_shard, storage, uses_opener=opener is not None)
        try:
            self.next_stream()
        except BaseException:
            self.close()
            raise
        self._enable_auto_close()

    def next_stream(self) -> None:
        """Finish the current shard and start the next one."""
        self.finish()
        self._range.check_available(self.shard)
        self.fname = format_shard_url(self.pattern, self.shard)
        self._file = self.opener(self.fname) if self.opener else None
        self._writer = TarWriter(self._file or self.fname, **self._writer_options)
        self._writer._disable_auto_close()  # This object closes it.
        self.shard += 1
        self.count = self.size = 0

    def write(self, obj: dict[str, Any]) -> None:
        """Add a sample, starting a new shard first if the current one is full.

        Args:
            obj: The sample, as `TarWriter.write` takes it.
        """
        if self._is_closed:
            raise ValueError("The writer is closed.")
        if self._writer is None or self.count >= self.maxcount or self.size >= self.maxsize:
            self.next_stream()
        assert self._writer is not None
        self.size += self._writer.write(obj)
        self.count += 1
        self.total += 1

    def finish(self) -> None:
        """Finish the current shard. The next sample starts a new one."""
        writer, self._writer = self._writer, None
        if writer is None:
            return
        try:
            writer.close()
        finally:
            self._has_failed |= writer.manifest_entry is None
        if writer.manifest_entry is None:
            raise OSError(f"{redact_url(self.fname)} was discarded after an error, with its {self.count:,} samples.")
        if self._file is not None:
            self._file.close()
        else:
            self._manifest_entries[self.fname] = writer.manifest_entry
        self._finished_count += 1
        if self.verbose:
            print(f"{redact_url(self.fname)}: {self.count:,} samples, {self.size:,} bytes")
        if self.post is not None:
            self.post(self.fname)

    def close(self) -> None:
        """Finish the current shard, update the manifest, and delete the surplus shards of an earlier run."""
        if self._is_closed:
            return
        self._is_closed = True
        self._disable_auto_close()
        try:
            self.finish()
        finally:
            self._range.close(self._manifest_entries, self._finished_count, succeeded=not self._has_failed)

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is not None:
            self._has_failed = True
            if self._writer is not None:
                self._writer.abort()
                self._writer = None
                if self._file is not None:
                    self._file.close()
        self.close()
