"""The shapes, dtypes and offsets of the arrays in a member, parsed from its headers."""

import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch

from streamshard.codecs.arrays import decode_npy_column
from streamshard.codecs.deflate import check_decompressed_size
from streamshard.codecs.npy_header import MAX_HEADER_BYTES, PREFIX_BYTES, parse_header, parse_header_size
from streamshard.codecs.zips import find_data_offset
from streamshard.domain.ranges import Rows, StoredMember, read_row_bytes
from streamshard.errors import DecodingError
from streamshard.storage.process import map_concurrently
from streamshard.storage.seekable import RangeFile

_ARRAY_EXTENSIONS = ("npy", "npz", "safetensors")
_FIRST_READ_SIZE = 256
_GZIP_HEADER_READ_SIZE = 8 << 10
_GZIP_WBITS = 31
_MAX_SAFETENSORS_HEADER_SIZE = 100_000_000
"""The limit that the format specifies."""
_TORCH_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An array in a member."""

    member: StoredMember
    field: str
    entry_name: str | None
    """The name of the array within a .npz or .safetensors member."""
    shape: tuple[int, ...]
    dtype: np.dtype | torch.dtype
    offset: int = 0
    """The offset of the array's data in the member."""
    fortran_order: bool = False
    is_compressed: bool = False
    read_entry: Callable[[], Any] | None = None
    """Returns the complete value of a .npz entry that cannot be read by range."""
    is_raw_bytes: bool = False
    """Whether this is a member of another format, treated as an array of bytes."""

    @property
    def name(self) -> str:
        return self.field if self.entry_name is None else f"{self.field}.{self.entry_name}"

    def read_rows(self, rows: Sequence[Rows]) -> Any:
        """Return the `rows` of each axis, in native byte order."""
        shape = tuple(map(len, rows))
        if self.is_compressed and (self.read_entry is None or shape != self.shape):
            raise DecodingError(f"{self.name} is compressed, so it cannot be read by range; store it uncompressed")
        if self.read_entry is not None:
            return self.read_entry()
        axis_order = slice(None, None, -1 if self.fortran_order else 1)
        data = read_row_bytes(self.member, self.offset, self.shape[axis_order], self.dtype.itemsize, rows[axis_order])
        if isinstance(self.dtype, torch.dtype):
            tensor = torch.from_numpy(data).view(self.dtype) if len(data) else torch.empty(0, dtype=self.dtype)
            return tensor.reshape(shape)
        array = np.ndarray(shape, self.dtype, data, order="F" if self.fortran_order else "C")
        native_dtype = self.dtype.newbyteorder("=")
        if native_dtype == self.dtype:
            return array
        return array.astype(native_dtype) if self.dtype.names else array.byteswap(inplace=True).view(native_dtype)


class ArrayFormat(NamedTuple):
    extension: str | None
    """One of "npy", "npz" and "safetensors", or None for a field of another format."""
    is_gzipped: bool


def get_array_format(field: str) -> ArrayFormat:
    extension = field.removesuffix(".gz").rpartition(".")[2]
    return ArrayFormat(extension if extension in _ARRAY_EXTENSIONS else None, field.endswith(".gz"))


def list_arrays(member: StoredMember, field: str) -> list[StoredArray] | None:
    """Return the arrays in a member of an array format, or None for a gzipped .npz or .safetensors."""
    extension, is_gzipped = get_array_format(field)
    try:
        if is_gzipped:
            return [_parse_gzipped_npy(member, field)] if extension == "npy" else None
        if extension == "npy":
            return [_parse_npy(member, field, None, 0, member.size)]
        return _parse_npz(member, field) if extension == "npz" else _parse_safetensors(member, field)
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, ValueError) as error:
        raise DecodingError(f"it is not a valid .{extension} file ({error})") from error


def _parse_gzipped_npy(member: StoredMember, field: str) -> StoredArray:
    compressed = member.read(0, _GZIP_HEADER_READ_SIZE)
    header = parse_header(zlib.decompressobj(_GZIP_WBITS).decompress(compressed, MAX_HEADER_BYTES))
    return StoredArray(member, field, None, header.shape, header.dtype, is_compressed=True)


def _parse_npy(member: StoredMember, field: str, entry_name: str | None, offset: int, size: int) -> StoredArray:
    """Parse the .npy file of `size` bytes that starts at `offset` in `member`."""
    header_bytes = member.read(offset, min(size, _FIRST_READ_SIZE))
    if len(header_bytes) < (header_size := parse_header_size(header_bytes)):
        header_bytes = member.read(offset, min(size, header_size))
    header = parse_header(header_bytes)
    if header.offset + header.nbytes > size:
        raise DecodingError(f"the array is truncated: it has {size:,} of {header.offset + header.nbytes:,} bytes")
    data_offset = offset + header.offset
    return StoredArray(member, field, entry_name, header.shape, header.dtype, data_offset, header.fortran_order)


def _parse_npz(member: StoredMember, field: str) -> list[StoredArray]:
    archive = zipfile.ZipFile(RangeFile(member.read, member.size))

    def parse_entry(entry: zipfile.ZipInfo) -> StoredArray:
        is_encrypted = entry.flag_bits & 1
        if is_encrypted or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DecodingError(f"{entry.filename} is neither stored nor deflated, the two methods that numpy uses")
        if not 0 <= entry.header_offset < member.size:
            raise DecodingError(f"{entry.filename} has the offset {entry.header_offset:,}, which is outside the file")
        name, read_entry = entry.filename.removesuffix(".npy"), partial(_read_npz_entry, archive, entry)
        if name == entry.filename:
            return StoredArray(member, field, name, (), np.dtype(np.uint8), read_entry=read_entry)
        if entry.compress_type == zipfile.ZIP_STORED:
            return _parse_npy(member, field, name, find_data_offset(entry, member.read, member.size), entry.file_size)
        with archive.open(entry) as stream:
            prefix = stream.read(PREFIX_BYTES)
            header = parse_header(prefix + stream.read(max(parse_header_size(prefix) - len(prefix), 0)))
        return StoredArray(member, field, name, header.shape, header.dtype, is_compressed=True, read_entry=read_entry)

    return map_concurrently(parse_entry, archive.infolist(), 16 if member.is_remote else 1)


def _read_npz_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Any:
    check_decompressed_size(entry.file_size)
    try:
        with archive.open(entry) as stream:
            content = stream.read(entry.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DecodingError(f"{entry.filename} is damaged ({error})") from error
    return decode_npy_column([content]).materialize()[0] if entry.filename.endswith(".npy") else content


def _parse_safetensors(member: StoredMember, field: str) -> list[StoredArray]:
    header_size = int.from_bytes(member.read(0, 8), "little")
    if header_size > min(member.size - 8, _MAX_SAFETENSORS_HEADER_SIZE):
        raise DecodingError(f"its header size of {header_size:,} bytes is not valid for a .safetensors file")
    entries, data_offset = orjson.loads(member.read(8, header_size)), 8 + header_size
    arrays = []
    try:
        for name, entry in sorted(entries.items()):
            if name == "__metadata__":
                continue
            dtype = getattr(torch, _TORCH_DTYPE_NAMES.get(entry["dtype"], ""), None)
            if dtype is None:
                raise DecodingError(f"{name} has the dtype {entry['dtype']!r}, which cannot be read by range")
            shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
            are_counts = all(type(value) is int and value >= 0 for value in (*shape, start, stop))
            if not are_counts or stop - start != math.prod(shape) * dtype.itemsize or data_offset + stop > member.size:
                raise DecodingError(f"the shape and offsets of {name} do not match each other or the file size")
            arrays.append(StoredArray(member, field, name, shape, dtype, data_offset + start))
    except (AttributeError, KeyError, TypeError) as error:
        raise DecodingError(f"its header is malformed ({error!r})") from error
    return arrays
