"""Encoding and decoding of numpy arrays as .npy and .npz files."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.format import write_array

from streamshard.codecs.deflate import check_decompressed_size
from streamshard.codecs.npy_header import parse_header, parse_header_size
from streamshard.codecs.views import ViewColumn
from streamshard.errors import DecodingError

_header_cache: dict[tuple[str, tuple[int, ...]], bytes] = {}
_MAX_CACHED_HEADERS = 4096


def convert_to_array(value: Any) -> np.ndarray:
    """Return the array, tensor or scalar `value` as a C-ordered array, whose rows can be read by byte range."""
    if hasattr(value, "detach"):
        value = value.numpy(force=True)
    elif type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; store the data and the mask as two arrays")
    elif not hasattr(value, "__array__") and not isinstance(value, (int, float, complex, str)):
        raise TypeError(f"expected an array, not {type(value).__name__}; convert it with numpy.asarray")
    array = np.asarray(value, order="C")
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects would have to be pickled; give it a numeric or string dtype")
    return array


def check_named_arrays(arrays: Any) -> None:
    """Raise `TypeError` unless `arrays` is a mapping with string keys."""
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise TypeError("expected a dict from names (strings) to arrays")


def _is_extension_dtype(dtype: np.dtype) -> bool:
    """Whether a library other than numpy defines `dtype` or one of its fields, as JAX defines bfloat16."""
    if dtype.names:
        return any(_is_extension_dtype(dtype[name].base) for name in dtype.names)
    return dtype.isbuiltin == 2


def numpy_dumps(value: Any) -> bytes:
    """Return the bytes of a .npy file in C order.

    Args:
        value: An array, tensor or scalar. Object arrays, masked arrays and bfloat16 raise `TypeError`.
    """
    array = convert_to_array(value)
    if _is_extension_dtype(array.dtype):
        raise TypeError(f"a .npy file cannot hold {array.dtype}; convert it to float32, or store it as safetensors")
    layout = (array.dtype.str, array.shape)
    is_numeric = array.dtype.kind in "biufc"  # For these kinds, dtype.str describes the whole dtype.
    if is_numeric and layout in _header_cache:
        return b"".join((_header_cache[layout], array.reshape(-1).data))
    stream = io.BytesIO()
    write_array(stream, array, allow_pickle=False)
    data = stream.getvalue()
    size = parse_header_size(data)  # This also rejects a header that is too large to decode.
    if is_numeric and len(_header_cache) < _MAX_CACHED_HEADERS:
        _header_cache[layout] = data[:size]
    return data


def decode_npy_column(values: list[bytes]) -> ViewColumn:
    """Return read-only views of the arrays in `values`, each of which is a .npy file."""
    arrays = ViewColumn()
    previous_header = None
    for data in values:
        if previous_header is None or not data.startswith(previous_header):
            header = parse_header(data)
            shape, dtype, offset = header.shape, header.dtype, header.offset
            order: Any = "F" if header.fortran_order else "C"
            previous_header = data[:offset]
            file_size = offset + header.nbytes
        if len(data) < file_size:
            raise DecodingError(f"the array is truncated: it has {len(data):,} of {file_size:,} bytes")
        arrays.append(np.ndarray(shape, dtype, data, offset, None, order))
    return arrays


def npz_dumps(arrays: Mapping[str, Any]) -> bytes:
    """Return `arrays` as a .npz file with uncompressed members, which can be read by byte range."""
    check_named_arrays(arrays)
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")  # Its default date is 1980, so the output is reproducible.
            if member.filename != f"{name}.npy":
                raise ValueError(f"a zip file cannot hold the name {name!r}")
            archive.writestr(member, numpy_dumps(array))
    return stream.getvalue()


def npz_loads(data: bytes) -> dict[str, Any]:
    """Return the writable arrays in the .npz file `data`, by name. Other members stay bytes."""
    result: dict[str, Any] = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        total_size = sum(member.file_size for member in members)
        if total_size > len(data):
            check_decompressed_size(total_size)
        for member in members:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile decompresses the other methods without a size limit.
                raise DecodingError(f"{member.filename} is neither stored nor deflated, as numpy writes them")
            with archive.open(member) as stream:
                content = stream.read(member.file_size)
            if member.filename.endswith(".npy"):
                result[member.filename.removesuffix(".npy")] = decode_npy_column([content]).materialize()[0]
            else:
                result[member.filename] = content
    return result
