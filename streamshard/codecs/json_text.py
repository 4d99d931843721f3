"""JSON encoding and decoding with orjson, giving the same values as Python's json module.

orjson writes NaN as null, reads integers over 64 bits as floats, and rejects some text that json accepts.
The json module handles those values.
"""

import json
from typing import Any

import numpy as np
import orjson

# This maps each digit to "0", keeps ".", and maps every other byte to a space. One search of the translated text then
# finds any integer that may not fit in 64 bits.
_TRANSLATED_BYTES = {**dict.fromkeys(b"0123456789", ord("0")), ord("."): ord(".")}
_DIGIT_TRANSLATION = bytes(_TRANSLATED_BYTES.get(byte, ord(" ")) for byte in range(256))
_LONG_INTEGER = b" " + b"0" * 19


def json_dumps(value: Any) -> bytes:
    """Return `value` as compact JSON. Arrays and tensors become lists; a key that is not a string is an error."""
    data = None
    try:
        data = orjson.dumps(value, option=orjson.OPT_PASSTHROUGH_SUBCLASS)
        if orjson.loads(data) == value:
            return data
    except TypeError:  # Raised for a key that is not a string, and for an OrderedDict, whose order orjson ignores.
        pass
    text = json.dumps(value, default=_convert_to_builtin, separators=(",", ":"))
    if data is None:
        _check_keys(value)
    return text.encode()


def _convert_to_builtin(value: Any) -> Any:
    if hasattr(value, "detach"):
        return value.tolist()
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufU" and value.dtype.char != "g":
        return value.tolist()
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"JSON would turn the key {key!r} into a string; use str keys, or msgpack (.mp)")
            _check_keys(item)
    elif isinstance(value, (list, tuple)) and not set(map(type, value)) <= {int, float, str}:
        for item in value:
            _check_keys(item)


def decode_json_column(values: list[bytes]) -> list[Any]:
    """Decode each JSON document in `values`."""
    if not _has_long_integer(b" ".join(values)):
        try:
            return list(map(orjson.loads, values))
        except orjson.JSONDecodeError:
            pass
    return list(map(_decode_json, values))


def _decode_json(data: bytes) -> Any:
    if not _has_long_integer(data):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    return json.loads(data)


def _has_long_integer(data: bytes) -> bool:
    digits = data.translate(_DIGIT_TRANSLATION)
    return _LONG_INTEGER in digits or digits.startswith(_LONG_INTEGER[1:])
