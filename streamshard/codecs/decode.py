"""The `Decoder`, which selects the handler of each field once and decodes samples or whole columns."""

import io
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from streamshard.codecs.arrays import decode_npy_column
from streamshard.codecs.deferred_images import DeferredImage
from streamshard.codecs.deflate import gzip_loads
from streamshard.codecs.handlers import (
    Codec,
    ColumnHandler,
    Continue,
    FileCodec,
    basichandlers,
    create_field_error,
    get_extension,
    gzfilter,
    handle_extension,
    unpickle,
)
from streamshard.codecs.images import imagehandler
from streamshard.codecs.sample_random import SampleRandom
from streamshard.codecs.views import materialize_column

__all__ = ["Continue", "Decoder", "basichandlers", "gzfilter", "handle_extension", "imagehandler", "unpickle"]

HandlerSpec = str | Callable[[str, bytes], Any]

_MAX_CACHED_CODECS = 4096  # Some datasets put a serial number in the field's name.


class Decoder:
    """A function that decodes the fields of a sample by their extensions.

        Decoder(["rgb8"])({"cls": b"3", "png": png_bytes})

    A handler is an image mode such as "rgb8", or "pickle", or a function `f(".ext", data)` that returns the value, or
    None to leave the field to the next handler. A field that no handler accepts stays bytes.

    Args:
        handlers: The handlers, in the order in which they are tried.
        pre: The handlers to try before `handlers`. The default is `[gzfilter]`.
        post: The handlers to try after `handlers`. The default is `[basichandlers]`.
        only: The fields to decode, as an iterable or as one string with spaces. The default is all fields.
        partial: Accepted as in webdataset, and ignored: values that are not bytes are never changed.
    """

    def __init__(
        self,
        handlers: Iterable[HandlerSpec] = (),
        pre: Iterable[HandlerSpec] | None = None,
        post: Iterable[HandlerSpec] | None = None,
        only: str | Iterable[str] | None = None,
        partial: bool = False,
    ) -> None:
        if isinstance(handlers, str) or callable(handlers):
            raise TypeError(f"handlers must be a list: write Decoder([{handlers!r}])")
        if pre is None:
            pre = [gzfilter]
        if post is None:
            post = [basichandlers]
        if isinstance(only, str):
            only = only.split()
        self.handlers = [_create_handler(spec) for spec in (*pre, *handlers, *post)]
        self.only = None if only is None else set(only)
        self.partial = partial
        self._codec_cache: dict[tuple[str, int], Codec] = {}

    @property
    def takes_rng(self) -> bool:
        """Whether a built-in handler uses random numbers, which it takes from the `rng` of each call."""
        return any(isinstance(handler, ColumnHandler) and handler.uses_rng for handler in self.handlers)

    @property
    def defers_images(self) -> bool:
        """Whether a handler returns `DeferredImage`s, which record their sample's key only in a call on that sample."""
        return any(isinstance(handler, ColumnHandler) and handler.defers_images for handler in self.handlers)

    @property
    def accepts_any_file(self) -> bool:
        """Whether `accepts_file` may be true for some field."""
        return any(isinstance(handler, ColumnHandler) and handler.accepts_files for handler in self.handlers)

    @property
    def has_user_code(self) -> bool:
        """Whether decoding runs user-defined code: a handler, also in `pre` or `post`, or a subclass of `Decoder`."""
        return type(self) is not Decoder or not all(map(_is_built_in, self.handlers))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_codec_cache": {}}

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Return a decoded copy of `sample`. See `decode`."""
        # A subclass may override `decode(sample)`, which is webdataset's signature.
        return self.decode(sample) if rng is None else self.decode(sample, rng)

    def decode(self, sample: dict[str, Any], rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Return a decoded copy of a sample.

        Args:
            sample: A dict from field names to values.
            rng: The generator for the random crops and flips of built-in handlers. If it is None, they use the global
                `random` module.

        Raises:
            DecodingError: A field cannot be decoded.
        """
        if not isinstance(sample, dict):
            raise TypeError(f"decode needs dict samples, not {type(sample).__name__}: put it before to_tuple")
        result = dict(sample)
        with SampleRandom(rng) as sample_random:
            for field, value in sample.items():
                if not self._is_encoded(field, value):
                    continue
                sample_random.start_field()
                try:
                    result[field] = self.decode1(field, value)
                except Exception as error:
                    raise create_field_error(error, field, sample.get("__key__"), sample.get("__url__")) from error
                if type(result[field]) is DeferredImage:
                    result[field].location = field, sample.get("__key__"), sample.get("__url__")
        return result

    def decode1(self, field: str, data: bytes) -> Any:
        """Return the value that the bytes `data` of the field named `field` encode."""
        return self._decode_from(0, "." + field, data)

    def decode_column(self, field: str, values: list[Any]) -> list[Any]:
        """Decode `values`, the field named `field` of many samples. The codec's exceptions are not wrapped.

        The result may be a `ViewColumn`, or `values` itself if there is nothing to decode. If `takes_rng` is true, call
        the decoder on each sample instead, so that its fields share their random choices.
        """
        if not self._is_selected(field):
            return values
        if set(map(type, values)) == {bytes}:
            return self._get_codec("." + field, 0)(values)
        return [self.decode1(field, value) if self._is_encoded(field, value) else value for value in values]

    def keeps_bytes(self, field: str) -> bool:
        """Whether the field named `field` stays bytes, whatever its content."""
        return not self._is_selected(field) or self._get_codec("." + field, 0) is _keep_bytes

    def accepts_file(self, field: str) -> bool:
        """Whether the value of the field named `field` may be a seekable `io.IOBase`, which is read only in part."""
        return self._is_selected(field) and isinstance(self._get_codec("." + field, 0), FileCodec)

    def decodes_as_npy(self, field: str) -> bool:
        """Whether the field named `field` is decoded as a plain .npy file."""
        return self._is_selected(field) and self._get_codec("." + field, 0) is decode_npy_column

    def _is_encoded(self, field: str, value: Any) -> bool:
        if isinstance(value, bytes):
            return self._is_selected(field)
        return isinstance(value, io.IOBase) and self.accepts_file(field)

    def _is_selected(self, field: str) -> bool:
        return not field.startswith("__") and (self.only is None or field in self.only)

    def _decode_from(self, first_index: int, key: str, data: Any) -> Any:
        return materialize_column(self._get_codec(key, first_index)([data]))[0]

    def _get_codec(self, key: str, first_index: int) -> Codec:
        codec = self._codec_cache.get((key, first_index))
        if codec is None:
            if len(self._codec_cache) >= _MAX_CACHED_CODECS:
                self._codec_cache.clear()
            codec = self._codec_cache[key, first_index] = self._build_codec(key, first_index)
        return codec

    def _build_codec(self, key: str, first_index: int) -> Codec:
        """Return the codec that applies the handlers from `first_index` on to a column of the field `key`."""
        if first_index == len(self.handlers):
            return _keep_bytes
        handler = self.handlers[first_index]
        if handler is gzfilter:
            if get_extension(key) != "gz":
                return self._build_codec(key, first_index + 1)
            inner_codec = self._build_codec(key[:-3], first_index + 1)
            return lambda values: inner_codec(list(map(gzip_loads, values)))
        if isinstance(handler, ColumnHandler) and type(handler).__call__ is ColumnHandler.__call__:
            return handler.get_codec(key) or self._build_codec(key, first_index + 1)
        return lambda values: [self._call_handler(first_index, key, data) for data in values]

    def _call_handler(self, handler_index: int, key: str, data: bytes) -> Any:
        """Call a handler that needs `data` to decide whether it applies, and then the later handlers if it passes."""
        result = self.handlers[handler_index](key, data)
        if result is None:
            return self._decode_from(handler_index + 1, key, data)
        # A handler can return webdataset's Continue only if that module has been imported.
        webdataset_continue = getattr(sys.modules.get("webdataset.autodecode"), "Continue", Continue)
        if isinstance(result, (Continue, webdataset_continue)):
            new_data = bytes(result.data) if isinstance(result.data, (bytearray, memoryview)) else result.data
            return self._decode_from(handler_index + 1, result.key, new_data)
        return result


def _keep_bytes(values: list[Any]) -> list[Any]:
    return values


def _create_handler(spec: HandlerSpec) -> Callable[[str, bytes], Any]:
    if isinstance(spec, str):
        return unpickle if spec == "pickle" else imagehandler(spec)
    if not callable(spec):
        raise TypeError(f"a decode handler is a function f(key, data), an image mode or 'pickle', not {spec!r}")
    return spec


def _is_built_in(handler: Any) -> bool:
    if isinstance(handler, ColumnHandler):
        return type(handler).__module__.startswith("streamshard.")
    return handler is gzfilter
