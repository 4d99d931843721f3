"""Parsing of .npy headers. Any input gives a correct result or a `DecodingError`."""

import ast
import math
import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from streamshard.errors import DecodingError

MAX_HEADER_BYTES = 64 << 10
PREFIX_BYTES = 12  # `parse_header_size` needs this much of the file

_MAGIC = b"\x93NUMPY"
_TEXT_OFFSETS = {b"\x01\x00": 10, b"\x02\x00": 12, b"\x03\x00": 12}
_MAX_AXES = 64
# np.dtype accepts many strings that no writer emits, and some of them, such as "m8[s/0]", crash the process.
_DTYPE_PATTERN = re.compile(
    r"[<>|=]?(?:[?bBhHiIlLqQefdO]|[biufcSUVO][1-9]\d{0,8}|[mM]8(?:\[(?:[1-9]\d{0,8})?[A-Za-z]{1,2}\])?)", re.A
)


@dataclass(frozen=True)
class NpyHeader:
    """An array's layout. Its `nbytes` bytes of data start `offset` bytes into the file."""

    dtype: np.dtype
    shape: tuple[int, ...]
    fortran_order: bool
    offset: int
    nbytes: int


def parse_header_size(prefix: bytes) -> int:
    """Return the length of the whole header, given a `prefix` of at least `PREFIX_BYTES` of the file."""
    if prefix[:6] != _MAGIC:
        raise DecodingError("it is not a .npy file: it lacks the magic number")
    if len(prefix) < PREFIX_BYTES:
        raise DecodingError("the .npy header is truncated")
    start = _TEXT_OFFSETS.get(prefix[6:8])
    if start is None:
        raise DecodingError(f"version {prefix[6]}.{prefix[7]} of the .npy format is unknown")
    size = start + int.from_bytes(prefix[8:start], "little")
    if size > MAX_HEADER_BYTES:
        raise DecodingError(f"the .npy header declares {size:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
    return size


def parse_header(data: bytes) -> NpyHeader:
    """Parse the header at the start of `data`. `data` need not include the array."""
    size = parse_header_size(data)
    if len(data) < size:
        raise DecodingError("the .npy header is truncated")
    return _parse_complete_header(data[:size])


@lru_cache(maxsize=4096)
def _parse_complete_header(header: bytes) -> NpyHeader:
    try:
        text = header[_TEXT_OFFSETS[header[6:8]] :].decode("utf-8" if header[6] == 3 else "latin-1")
        dtype, shape, fortran_order = _parse_layout(_parse_literal(text))
    except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, RecursionError, MemoryError) as error:
        raise DecodingError(f"the .npy header is malformed ({str(error)[:200]})") from error
    if dtype.hasobject:
        raise DecodingError("the array holds pickled Python objects, which are not loaded")
    return NpyHeader(dtype, shape, fortran_order, len(header), math.prod(shape) * dtype.itemsize)


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except SyntaxError:
        # Python 2 wrote lengths as in (3L, 4L), and older datasets still hold such files.
        return ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))


def _parse_layout(entries: Any) -> tuple[np.dtype, tuple[int, ...], bool]:
    if not isinstance(entries, dict) or entries.keys() != {"descr", "fortran_order", "shape"}:
        raise ValueError("it must hold descr, fortran_order and shape")
    shape, fortran_order = entries["shape"], entries["fortran_order"]
    if type(shape) is not tuple or len(shape) > _MAX_AXES:
        raise ValueError(f"the shape is not a tuple of at most {_MAX_AXES} lengths")
    if any(type(length) is not int or length < 0 for length in shape):
        raise ValueError("a length in the shape is not a non-negative integer")
    if type(fortran_order) is not bool:
        raise ValueError("fortran_order is neither True nor False")
    _check_descriptor(entries["descr"])
    dtype = descr_to_dtype(entries["descr"])
    if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
        raise ValueError("the shape is too large for any array")
    return dtype, shape, fortran_order


def _check_descriptor(descr: Any) -> None:
    # Zero-size items are rejected too: a short header could declare so many that copying them never ends.
    if isinstance(descr, list) and descr:
        for field in descr:
            if type(field) is not tuple:
                raise ValueError(f"{field!r} is not a field")
            field_shape = field[2] if len(field) > 2 else ()
            if type(field_shape) is not tuple or 0 in field_shape:
                raise ValueError(f"the field {field!r} has an invalid or empty shape")
            _check_descriptor(field[1])
    elif not isinstance(descr, str) or not _DTYPE_PATTERN.fullmatch(descr):
        raise ValueError(f"{descr!r} is not a dtype")
