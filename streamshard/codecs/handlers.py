"""The protocol of decode handlers, and the handlers of all formats but images, audio and video."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import msgpack

from streamshard.codecs.arrays import decode_npy_column, npz_loads
from streamshard.codecs.deflate import gzip_loads
from streamshard.codecs.extras import import_optional
from streamshard.codecs.json_text import decode_json_column
from streamshard.codecs.tensors import safetensors_loads, torch_loads
from streamshard.codecs.views import materialize_column
from streamshard.errors import DecodingError

Codec = Callable[[list[bytes]], list[Any]]
"""Decodes a column: the values of one field in several samples."""

_BYTE_ORDER_MARK = "\ufeff"
_MAX_EXACT_FLOAT = 2**53
_REMEDY = "Repair the member, leave it as bytes with only=, or pass handler=warn_and_continue to skip the sample."


@dataclass
class Continue:
    """The result of a decode handler that passes new bytes to the handlers after it.

    Args:
        key: The field name that those handlers receive, such as ".json".
        data: The bytes that they receive.
    """

    key: str
    data: Any


class ColumnHandler:
    """A handler that knows from the field's name whether it applies, and so can decode whole columns."""

    uses_rng = False
    defers_images = False
    accepts_files = False

    def get_codec(self, key: str) -> Codec | None:
        """Return the codec for the field `key`, such as ".seg.png", or None to leave it to later handlers."""
        raise NotImplementedError

    def __call__(self, key: str, data: bytes) -> Any:
        """Return the value that the bytes `data` of the field `key` encode, or None for a field of another kind."""
        codec = self.get_codec(key)
        return None if codec is None else materialize_column(codec([data]))[0]


class ExtensionTable(ColumnHandler):
    """A handler that looks up the extension in `codecs`, each of whose keys lists extensions separated by spaces."""

    def __init__(self, codecs: dict[str, Codec]) -> None:
        self._codecs = {extension: codec for extensions, codec in codecs.items() for extension in extensions.split()}

    def get_codec(self, key: str) -> Codec | None:
        return self._codecs.get(get_extension(key))


@dataclass(frozen=True)
class FileCodec:
    """A codec whose function `decode_value` accepts a seekable binary file as well as bytes."""

    decode_value: Callable[[Any], Any]

    def __call__(self, values: list[Any]) -> list[Any]:
        return _map_column(self.decode_value, values)


def create_field_error(
    error: BaseException, field: str, key: str | None, url: str | None, remedy: str = _REMEDY
) -> DecodingError:
    """Return a `DecodingError` for the codec's `error` in `field` of the sample `key` in the shard `url`."""
    member = f"the field {field!r}" if key is None else f"{key}.{field}"
    location = member if url is None else f"{member} in {url}"
    cause = str(error) if isinstance(error, (DecodingError, ImportError)) else f"{type(error).__name__}: {error}"
    message = f"Cannot decode {location}: {cause.rstrip('.')}."
    if not isinstance(error, ImportError):
        message += f" {remedy}"
    result = DecodingError(message)
    result.__dict__.update(url=url, key=key, k=field)  # the attributes that webdataset's error handlers read
    result.__cause__ = error
    return result


def check_positive_integer(name: str, value: Any) -> int:
    """Return `value` as an int, or raise a `ValueError` that names the parameter `name`."""
    if not isinstance(value, Integral) or int(value) <= 0:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def get_extension(key: str) -> str:
    """Return the last extension of the field name `key`, in lower case and without a dot."""
    return key.rpartition(".")[2].lower()


def create_column_codec(decode_value: Callable[[bytes], Any]) -> Codec:
    """Return a picklable codec that calls `decode_value` on each value of a column."""
    return partial(_map_column, decode_value)


def _map_column(decode_value: Callable[[bytes], Any], values: list[bytes]) -> list[Any]:
    return list(map(decode_value, values))


def _decode_text_column(values: list[bytes]) -> list[str]:
    # This equals the codec "utf-8-sig", which is written in Python and several times slower.
    return [data.decode().removeprefix(_BYTE_ORDER_MARK) for data in values]


def _decode_integer_column(values: list[bytes]) -> list[int]:
    try:
        return list(map(int, values))
    except ValueError:
        return list(map(_parse_integer, _decode_text_column(values)))


def _parse_integer(text: str) -> int:
    """Parse `text` as an integer, which pandas may have written as "3.0" and numpy as "3.000e+00"."""
    try:
        return int(text)
    except ValueError:
        number = float(text)
    if not number.is_integer() or abs(number) >= _MAX_EXACT_FLOAT:
        raise ValueError(f"{text!r:.60} is not an exact integer")
    return int(number)


def _ten_loads(data: bytes) -> list[Any]:
    from webdataset import tenbin

    return tenbin.decode_buffer(bytearray(data))  # The arrays are views of this buffer, and must be writable.


def _cbor_loads(data: bytes) -> Any:
    return import_optional("cbor", "cbor").loads(data)


basichandlers = ExtensionTable(
    {
        "txt text transcript": _decode_text_column,
        "cls cls2 index inx id": _decode_integer_column,
        "json jsn": decode_json_column,
        "mp msg": create_column_codec(partial(msgpack.unpackb, strict_map_key=False)),
        "cbor": create_column_codec(_cbor_loads),
        "npy": decode_npy_column,
        "npz": create_column_codec(npz_loads),
        "safetensors": create_column_codec(safetensors_loads),
        "pth": create_column_codec(torch_loads),
        "ten tb": create_column_codec(_ten_loads),
    }
)
"""The default handler for text, integers, JSON, msgpack, CBOR, arrays and tensors."""

unpickle = ExtensionTable({"pkl pickle pyd": create_column_codec(pickle.loads)})
"""The handler for pickles. It is not a default, because loading a pickle can run any code."""


def gzfilter(key: str, data: bytes) -> Continue | None:
    """A decode handler that decompresses `.gz` fields for the handlers after it.

    Args:
        key: The field's name, such as ".json.gz". Later handlers receive it without ".gz".
        data: The field's bytes.
    """
    return Continue(key[:-3], gzip_loads(data)) if get_extension(key) == "gz" else None


def handle_extension(extensions: str, f: Callable[[bytes], Any]) -> Callable[[str, bytes], Any]:
    """Return a decode handler that calls a function on the fields with certain extensions.

    Args:
        extensions: The endings of the field names, separated by spaces, such as "jpg seg.png".
        f: A function from a field's bytes to its value.
    """
    suffixes = tuple("." + extension.lstrip(".") for extension in extensions.lower().split())
    return partial(_decode_if_suffix_matches, suffixes, f)


def _decode_if_suffix_matches(
    suffixes: tuple[str, ...], decode_value: Callable[[bytes], Any], key: str, data: bytes
) -> Any:
    return decode_value(data) if f".{key.lower()}".endswith(suffixes) else None
