"""Encoding of values to bytes, by the extension of their field."""

import io
import pickle
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NoReturn

import msgpack
import numpy as np
import orjson

from streamshard.codecs.arrays import convert_to_array, npz_dumps, numpy_dumps
from streamshard.codecs.audio_encoders import AUDIO_FORMATS, encode_audio
from streamshard.codecs.deflate import gzip_dumps
from streamshard.codecs.extras import import_optional
from streamshard.codecs.json_text import json_dumps
from streamshard.codecs.tensors import safetensors_dumps, torch_dumps

__all__ = ["ENCODERS", "encode_field", "make_encoder", "numpy_dumps", "torch_dumps"]

Encoders = Mapping[str, Callable[[Any], Any]]

_EXACT_JSON_TYPES = frozenset((str, int, bool, type(None)))
_LOSSY_CONVERSIONS = {("WEBP", "I"), ("WEBP", "F"), ("PPM", "RGBA")}
"""The pairs of file format and image mode for which Pillow silently discards depth or alpha."""


def _integer_dumps(value: Any) -> bytes:
    value = value.item() if hasattr(value, "item") else value
    if not (isinstance(value, int) or (isinstance(value, float) and value.is_integer())):
        raise ValueError(f"{value!r:.60} is not a whole number; store it as json or npy")
    return b"%d" % value


def _dict_dumps(value: dict[Any, Any]) -> bytes:
    """Return `json_dumps(value)`, skipping its round-trip check if orjson encodes every item of `value` exactly."""
    for item in value.values():
        if type(item) not in _EXACT_JSON_TYPES:
            return json_dumps(value)
    try:
        return orjson.dumps(value)
    except TypeError:
        return json_dumps(value)


def _text_dumps(value: Any) -> bytes:
    raise TypeError(f"expected str or bytes, not {type(value).__name__}")


def _ten_dumps(value: Any) -> bytes:
    from webdataset import tenbin

    items = value if isinstance(value, list) else [value]
    arrays = [convert_to_array(item) for item in items]
    native_arrays = [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]
    return bytes(tenbin.encode_buffer(native_arrays))


def _cbor_dumps(value: Any) -> bytes:
    return import_optional("cbor", "cbor").dumps(value)


def _image_dumps(value: Any, **options: Any) -> bytes:
    from PIL import Image

    if not isinstance(value, Image.Image):
        value = Image.fromarray(_convert_to_pixels(convert_to_array(value)))
    if (options["format"], value.mode.partition(";")[0]) in _LOSSY_CONVERSIONS:
        raise ValueError(f"{options['format']} cannot hold the depth or the alpha of mode {value.mode}; use png or npy")
    stream = io.BytesIO()
    value.save(stream, **options)
    return stream.getvalue()


def _convert_to_pixels(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in (3, 4)):
        raise ValueError(f"an image has shape (height, width) or (height, width, 1, 3 or 4), not {array.shape}")
    if array.dtype.kind == "f":
        if not (array.min() > -0.001 and array.max() < 1.001):
            raise ValueError(f"float pixels must lie from 0 to 1, not from {array.min()} to {array.max()}")
        return (array.clip(0, 1) * 255.0).astype(np.uint8)
    if array.dtype.name not in ("bool", "uint8", "uint16"):
        # Pillow would silently clip wider integers.
        raise TypeError(f"pixels must be uint8, uint16, bool or float, not {array.dtype}")
    return array


_ENCODER_TABLE: Encoders = {
    "cls cls2 class count index inx id": _integer_dumps,
    "txt text transcript html htm": _text_dumps,
    "json jsn": json_dumps,
    "mp msg msgpack": msgpack.packb,
    "cbor": _cbor_dumps,
    "npy": numpy_dumps,
    "npz": npz_dumps,
    "safetensors": safetensors_dumps,
    "pth": torch_dumps,
    "ten tenbin tb": _ten_dumps,
    "pkl pickle pyd": partial(pickle.dumps, protocol=4),  # the default protocol depends on Python's version
    "jpg jpeg img image": partial(_image_dumps, format="JPEG", quality=100),
    "png": partial(_image_dumps, format="PNG"),
    "webp": partial(_image_dumps, format="WEBP", lossless=True, exact=True),
    "pbm pgm ppm": partial(_image_dumps, format="PPM"),
    "tif tiff": partial(_image_dumps, format="TIFF"),
    **{extension: partial(encode_audio, extension=extension) for extension in AUDIO_FORMATS},
}
ENCODERS: Encoders = {name: dumps for names, dumps in _ENCODER_TABLE.items() for name in names.split()}
_SPECIALIZED_ENCODERS: dict[tuple[object, type], Callable[[Any], bytes]] = {
    (_integer_dumps, int): b"%d".__mod__,
    (json_dumps, dict): _dict_dumps,
}


class FieldEncoder(dict[type, Callable[[Any], bytes]]):
    """The encoder of one field, and a cache from the type of a value to the function that encodes it.

    The function is selected once for each type, and is often a single C function.

    Args:
        field: The name of the field, whose extension selects the format.
        encoders: The functions that encode values, by extension.
    """

    def __init__(self, field: str, encoders: Encoders = ENCODERS) -> None:
        self._field, self._encoders = field, encoders

    def __missing__(self, value_type: type) -> Callable[[Any], bytes]:
        dumps = self._select_encoder(value_type)
        if self._field.lower().endswith(".gz"):
            self[value_type] = lambda value: gzip_dumps(dumps(value))
        else:
            self[value_type] = dumps
        return self[value_type]

    def _select_encoder(self, value_type: type) -> Callable[[Any], bytes]:
        if passthrough := _get_passthrough_encoder(value_type):
            return passthrough
        extension = self._field.lower().removesuffix(".gz").rpartition(".")[2]
        if (dumps := self._encoders.get(extension)) is None:
            raise ValueError(
                f"no encoder turns {value_type.__name__} into .{extension}; "
                f"pass bytes or str, or use one of these extensions: {' '.join(sorted(self._encoders))}"
            )
        if dumps in _ENCODER_TABLE.values():  # The built-in encoders always return bytes.
            return _SPECIALIZED_ENCODERS.get((dumps, value_type), dumps)
        return lambda value: convert_to_bytes(dumps(value))

    def __call__(self, value: Any) -> bytes:
        try:
            return self[type(value)](value)
        except Exception as error:
            raise_encoding_error(self._field, error)


def raise_encoding_error(field: str, error: Exception) -> NoReturn:
    """Raise a `ValueError` that names `field`, or `error` itself if the value is not its cause."""
    if isinstance(error, (ImportError, MemoryError)):
        raise error
    raise ValueError(f"Cannot encode the field {field!r}: {error}") from error


def _get_passthrough_encoder(value_type: type) -> Callable[[Any], bytes] | None:
    if issubclass(value_type, str):
        return str.encode
    # A memoryview is copied too, as its length counts items, not bytes.
    return bytes if issubclass(value_type, (bytes, bytearray, memoryview)) else None


def convert_to_bytes(value: Any) -> bytes:
    """Return the bytes of `value`, which must be already encoded: a string or a bytes-like object."""
    if (passthrough := _get_passthrough_encoder(type(value))) is None:
        raise TypeError(f"it has no encoder, or its encoder returned {type(value).__name__}, not bytes")
    return passthrough(value)


def encode_field(field: str, value: Any, encoders: Encoders = ENCODERS) -> bytes:
    """Return `value` encoded by the function in `encoders` for the extension of `field`.

    bytes and str count as already encoded. A `.gz` field is compressed.
    """
    return FieldEncoder(field, encoders)(value)


def _create_sample_encoder(encoders: Encoders) -> Callable[[dict], dict]:
    @lru_cache(maxsize=4096)
    def get_field_encoder(field: Any) -> Callable[[Any], bytes] | None:
        if not isinstance(field, str):
            raise ValueError(f"Cannot encode the field {field!r}: a field's name must be a string")
        return None if field.startswith("_") else FieldEncoder(field, encoders)

    def encode_sample(sample: dict) -> dict:
        result = {}
        for field, value in sample.items():
            encode = get_field_encoder(field)
            result[field] = value if encode is None else encode(value)
        return result

    return encode_sample


def _return_unchanged(sample: dict[str, Any]) -> dict[str, Any]:
    return sample


def make_encoder(spec: bool | Encoders | Callable[[dict], dict] | None) -> Callable[[dict], dict]:
    """Return the function that encodes a sample for a writer. It does not encode fields that start with "_".

    Args:
        spec: The writer's `encoder` argument. True selects the built-in encoders, and False or None disables encoding.
            A dict from extension to function replaces the built-in encoders; `{**ENCODERS, "ext": f}` extends them.
            A callable receives the whole sample.
    """
    if spec is True:
        return _create_sample_encoder(ENCODERS)
    if spec is False or spec is None:
        return _return_unchanged
    if callable(spec):
        return spec
    if isinstance(spec, Mapping):
        return _create_sample_encoder({name.lstrip(".").lower(): dumps for name, dumps in spec.items()})
    raise ValueError(f"encoder must be True, False, a dict from extension to function, or a callable, not {spec!r}")
