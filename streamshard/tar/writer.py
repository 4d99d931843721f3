"""Writing one shard, and its index beside it."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np

from streamshard.errors import ShardError
from streamshard.storage import compression
from streamshard.storage.blob import Output
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename, get_local_path, is_local, is_stream_url, redact_url
from streamshard.tar.block_checksums import hash_large_members
from streamshard.tar.finalization import AutoClosingWriter
from streamshard.tar.frames import FrameCompressor
from streamshard.tar.index import PROBE_SIZE, get_probe_range, pack_index, parse_header, write_index
from streamshard.tar.locks import lock_parent_directory
from streamshard.tar.manifest import ShardMetadata
from streamshard.tar.pack import HeaderDefaults, MemberColumns, create_member_columns, pack_members
from streamshard.tar.records import Record, create_record_encoder, decode_name
from streamshard.tar.table import Table
from streamshard.tar.walk import BLOCK_SIZE, round_up_to_block

BATCH_BYTES = 1 << 20
"""Records are packed in batches of about this size, which fit the CPU cache."""
COMPRESSIONS = ("gz", "zst", "xz", "bz2")
INDEXED_COMPRESSIONS = (None, "zst")
_TAIL_SIZE = PROBE_SIZE + BLOCK_SIZE
"""The last bytes of the file that include the probe. The second block of the end marker is not part of it."""


class _FileOutput(Output):
    """An output to a file object that the caller opened and will close."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._file.write(bytes(data))

    def commit(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()

    def abort(self) -> None:
        pass


class TarWriter(AutoClosingWriter):
    """Write samples to one shard, with its index.

        with TarWriter("train.tar") as writer:
            writer.write({"__key__": "0001", "jpg": jpeg_bytes, "cls": 3})

    The same samples always give the same bytes. The shard and its index appear at `close()`. After an exception inside
    `with`, neither appears. A writer that is never closed closes when it is garbage-collected or at exit.

    Args:
        fileobj: A path, a URL, a `pipe:` command, or a binary file object, which is left open.
        user: The owner name in each member's header.
        group: The group name in each member's header.
        mode: The permission bits of each member.
        compress: "gz", "zst", "xz", "bz2", True for "gz", or False. The default follows the file name. Of the
            compressed shards, only "zst" ones get an index.
        encoder: True for the built-in encoders, False or None if all values are bytes or strings, a dict from extension
            to function, or a function that encodes a whole sample.
        keep_meta: Whether to write the fields whose names start with "_".
        mtime: The modification time of each member, in seconds since the epoch. The default is 0.
        format: Accepted for compatibility with webdataset, and ignored. Headers are ustar, with PAX for long names.
        storage_options: fsspec's options for a remote URL.
    """

    def __init__(
        self,
        fileobj: str | os.PathLike[str] | IO[bytes],
        user: str = "",
        group: str = "",
        mode: int = 0o444,
        compress: bool | str | None = None,
        encoder: bool | Callable[..., Any] | Mapping[str, Any] | None = True,
        keep_meta: bool = False,
        mtime: float | None = None,
        format: object = None,
        *,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._url = os.fspath(fileobj) if isinstance(fileobj, (str, os.PathLike)) else None
        self._storage = Storage(options=storage_options)
        self._template = HeaderDefaults(user, group, mode, int(mtime or 0)).create_template()
        self._encode_record = create_record_encoder(encoder, keep_meta)
        compression_name = get_compression(compress, self._url)
        self._compressor = _create_compressor(compression_name)
        has_index_url = self._url is not None and self._storage.get_index_url(self._url) is not None
        self._has_index = has_index_url and compression_name in INDEXED_COMPRESSIONS
        self._block_checksums: dict[int, np.ndarray] = {}
        self._layouts: dict[bytes, bytes] = {}
        self._last_key = b""
        self._tables: list[Table] = []
        self._pending: list[Record] = []
        self._pending_size = self._offset = self._stored_size = self._sample_count = 0
        self._tail = b""
        self.manifest_entry: ShardMetadata | None = None
        """The shard's entry for a manifest, or None until it is closed."""
        self._output: Output | None = (
            _FileOutput(fileobj) if self._url is None else self._storage.create(self._url)  # type: ignore[arg-type]
        )
        self._initial_file_version = _get_file_version(self._url)
        self._enable_auto_close()

    def write(self, obj: dict[str, Any]) -> int:
        """Add a sample, and return the number of data bytes in it.

        Args:
            obj: A dict with a string `__key__` and at least one field.

        Raises:
            ValueError: The sample would not read back as written. The shard is unchanged, and writing can continue.
        """
        if self._output is None:
            raise ValueError("The writer is closed.")
        record = self._encode_record(obj)
        key, layout, *values = record
        if key in self._layouts:
            self._check_repeated_key(key, layout)
        self._layouts[key] = layout
        self._last_key = key
        size = sum(map(len, values))
        self._pending.append(record)
        self._pending_size += size + BLOCK_SIZE
        if self._pending_size >= BATCH_BYTES:
            self._run_or_abort(self._flush)
        return size

    def write_members(self, members: MemberColumns) -> None:
        """Add about `BATCH_BYTES` of `members`. The caller must have checked that the keys are valid and distinct."""
        self._run_or_abort(self._flush)
        self._run_or_abort(lambda: self._add_members(members))

    def close(self) -> None:
        """Finish the shard and write its index.

        Raises:
            FileExistsError: Another writer has written the same local file since this one was opened.
        """
        self._disable_auto_close()
        if self._output is not None:
            self._run_or_abort(self._finish)
            self._output = None

    def abort(self) -> None:
        """Discard the shard. An existing file with the same name is unchanged."""
        output, self._output = self._output, None
        if output is not None:
            output.abort()

    def __enter__(self) -> TarWriter:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is None:
            self.close()
        else:
            self.abort()

    def _run_or_abort(self, step: Callable[[], None]) -> None:
        try:
            step()
        except BaseException:
            self.abort()
            raise

    def _check_repeated_key(self, key: bytes, layout: bytes) -> None:
        """Allow a repeated `key` only if it is not adjacent and its first field starts a new sample."""
        if key == self._last_key or layout.lower().split(b"/")[0] not in self._layouts[key].lower().split(b"/"):
            raise ValueError(
                f"The key {decode_name(key)!r} is already in this shard, and the two samples would read back as one."
            )

    def _flush(self) -> None:
        records, self._pending, self._pending_size = self._pending, [], 0
        if records:
            self._add_members(create_member_columns(records))

    def _add_members(self, members: MemberColumns) -> None:
        parts, table = pack_members(members, self._template, self._offset, with_checksums=self._has_index)
        if self._has_index:
            self._tables.append(table)
            self._block_checksums.update(hash_large_members(table, members.values))
        if isinstance(self._compressor, FrameCompressor):
            self._compressor.add_samples(round_up_to_block(table.offsets + table.sizes)[table.bounds[1:] - 1])
        self._sample_count += len(table)
        for part in parts:
            self._offset += len(part)
            self._write_output(self._compressor.compress(part) if self._compressor else part)

    def _write_output(self, data: bytes | memoryview) -> None:
        assert self._output is not None
        self._output.write(data)
        self._stored_size += len(data)
        self._tail = (self._tail + data[-_TAIL_SIZE:])[-_TAIL_SIZE:]

    def _finish(self) -> None:
        assert self._output is not None
        self._flush()
        end_marker = bytes(2 * BLOCK_SIZE)
        if self._compressor:
            self._write_output(self._compressor.compress(end_marker) + self._compressor.flush())
        else:
            self._write_output(end_marker)
        index, manifest_entry = None, ShardMetadata(self._sample_count, self._stored_size, None)
        if self._url is not None and self._has_index:
            name = redact_url(self._url)
            try:
                index = self._create_index(name)
                manifest_entry = parse_header(index, lambda *_: b"", name).manifest_entry
            except ShardError as error:  # The tar itself is valid.
                warnings.warn(f"{error} It is written without an index.", stacklevel=2)
        if self._url is None:
            self._output.commit()
        else:
            self._commit(self._output, self._url, index)
        self.manifest_entry = manifest_entry

    def _create_index(self, name: str) -> bytes:
        # Fields are numbered in sorted order, as they are when the shard is indexed afterwards.
        names = tuple(sorted({field for table in self._tables for field in table.names}))
        table = Table.concatenate([replace(Table.concatenate([]), names=names), *self._tables])
        frames = self._compressor.frames if isinstance(self._compressor, FrameCompressor) else None
        probe_offset, probe_size = get_probe_range(self._stored_size, self._offset, is_compressed=frames is not None)
        probe_data = self._tail[probe_offset - self._stored_size :][:probe_size]
        return pack_index(table, self._stored_size, self._offset, probe_data, name, self._block_checksums, frames)

    def _commit(self, output: Output, url: str, index: bytes | None) -> None:
        with lock_parent_directory(url), self._storage.batch_changes():
            self._check_not_replaced(url)
            # In this order, a crash at any point leaves no shard beside the index of another shard.
            if index_url := self._storage.get_index_url(url):
                self._storage.remove(index_url)
            output.commit()
            if index is not None:
                write_index(self._storage, url, index)

    def _check_not_replaced(self, url: str) -> None:
        if _get_file_version(url) not in (None, self._initial_file_version):
            raise FileExistsError(
                f"Another writer wrote {url} while this one was open, so its {self._sample_count:,} samples were not "
                "stored. Give each writer a different file name, or a start_shard range that does not overlap."
            )


def _create_compressor(compression_name: str | None) -> compression.Compressor | None:
    if compression_name is None:
        return None
    return FrameCompressor() if compression_name == "zst" else compression.create_compressor(compression_name)


def _get_file_version(url: str | None) -> tuple[int, int] | None:
    """Return the inode and the modification time of `url`, or None unless it is a regular local file."""
    if url is None or not is_local(url) or not os.path.isfile(path := get_local_path(url)):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_mtime_ns


def get_compression(compress: bool | str | None, url: str | None) -> str | None:
    """Return the compression format that the argument `compress` selects for the shard at `url`, or None."""
    if compress is None:
        if url is None:
            return None
        name = url if is_stream_url(url) else get_basename(url)
        name = name.lower().replace(".zstd", ".zst")
        return next(
            (
                compression_name
                for compression_name in COMPRESSIONS
                if name.endswith((f".{compression_name}", f".t{compression_name}"))
            ),
            None,
        )
    if isinstance(compress, bool):
        return "gz" if compress else None
    if compress not in COMPRESSIONS:
        raise ValueError(f"compress={compress!r} is not one of {', '.join(COMPRESSIONS)}, True or False.")
    return compress
