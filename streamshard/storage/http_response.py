"""The body and the metadata of a successful HTTP response."""

import io
import re
from http import HTTPStatus
from http.client import HTTPResponse
from typing import IO, cast

from streamshard.storage.client import ObjectMetadata, RangeResponse
from streamshard.storage.compression import TruncatedStreamError, decompress
from streamshard.storage.connections import NETWORK_ERRORS, HttpExchange
from streamshard.storage.retry import InvalidRequestError, TransientError

_CONTENT_RANGE = re.compile(r"bytes (?:(?P<first>\d+)-(?P<last>\d+)|\*)/(?P<length>\d+|\*)")
# Other values, such as "aws-chunked" and "UTF-8", are labels that uploaders leave on unencoded objects.
_CONTENT_CODINGS = {"gzip": "gz", "x-gzip": "gz", "deflate": "zlib", "zstd": "zst", "br": None}
_HTML_PEEK_SIZE = 64


def convert_network_error(error: Exception) -> TransientError:
    """Return a `TransientError` for `error` without its message, which can contain the request."""
    reason = "the server did not answer in time" if isinstance(error, TimeoutError) else type(error).__name__
    return TransientError(getattr(error, "strerror", None) or reason)


def get_content_codings(response: HTTPResponse, name: str) -> list[str]:
    """Return the compressions to undo in the body of `response` for the object `name`, the innermost first."""
    header = response.getheader("Content-Encoding")
    if header is None:
        return []
    codings = [coding for coding in re.split(r"[\s,]+", header.lower()) if coding in _CONTENT_CODINGS]
    if codings in (["gzip"], ["x-gzip"]) and name.lower().endswith((".gz", ".tgz")):
        return []  # The header describes the file itself, which its reader decompresses.
    return codings


def get_version(response: HTTPResponse) -> str | None:
    """Return the ETag of `response`, or else its modification time."""
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers["Last-Modified"]


class HttpRangeResponse(RangeResponse):
    """An unencoded response.

    Args:
        exchange: The request and its response.
        start: The requested start offset.
        end: The requested end offset, or None for the end of the object.
    """

    def __init__(self, exchange: HttpExchange, start: int, end: int | None) -> None:
        self._exchange = exchange
        self._response = response = exchange.response
        content_range = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        length = int(content_range["length"]) if content_range and content_range["length"] != "*" else None
        if response.status == HTTPStatus.RANGE_NOT_SATISFIABLE:
            self.start = self.end = start
            self.metadata = ObjectMetadata(length if start else 0, None, True)
        elif response.status == HTTPStatus.PARTIAL_CONTENT:
            if not content_range or not content_range["first"]:
                raise TransientError("the server sent a partial response without a valid Content-Range")
            self.start, self.end = int(content_range["first"]), int(content_range["last"]) + 1
            if not self.start <= start < self.end:
                raise TransientError(f"the server sent a range that does not contain the requested byte {start:,}")
            self.metadata = ObjectMetadata(length, get_version(response), True)
        else:
            content_length = response.headers.get("Content-Length", "")
            length = int(content_length) if content_length.isdecimal() and not response.chunked else None
            self.start, self.end = 0, length
            self.metadata = ObjectMetadata(length, get_version(response), _infer_range_support(start, end, length))

    def is_html_page(self) -> bool:
        """Return whether the body is HTML. Servers also label unknown file types as HTML, so the content decides."""
        if self.start or self.end == 0 or not self._response.headers.get("Content-Type", "").startswith("text/html"):
            return False
        try:
            return _starts_with_tag(self._response.peek(_HTML_PEEK_SIZE))
        except NETWORK_ERRORS as error:
            raise convert_network_error(error) from None

    def read(self, size: int, *, partial: bool = False) -> bytes:
        try:
            return self._response.read1(size) if partial else self._response.read(size)
        except NETWORK_ERRORS as error:
            raise convert_network_error(error) from None

    def read_into(self, target: memoryview) -> int:
        try:
            return self._response.readinto(target)
        except NETWORK_ERRORS as error:
            raise convert_network_error(error) from None

    def close(self) -> None:
        if self._response.status == HTTPStatus.RANGE_NOT_SATISFIABLE or self._response.length == 1:
            self._exchange.read_short_body()  # This keeps the connection reusable.
        self._exchange.close()


def _infer_range_support(start: int, end: int | None, length: int | None) -> bool | None:
    """Infer range support from a request for `start` to `end` that was answered with all `length` bytes."""
    if length in (0, 1):
        return True
    was_whole_object_requested = start == 0 and (end is None or (length is not None and length <= end))
    return None if was_whole_object_requested else False


class DecodedResponse(RangeResponse):
    """A whole object with a `Content-Encoding`. Its length and ranges refer to encoded bytes, so it is only streamed.

    Args:
        exchange: The request, which had no `Range`, and its response.
        name: The object's URL without credentials, for messages.
    """

    def __init__(self, exchange: HttpExchange, name: str) -> None:
        self._encoded_response = HttpRangeResponse(exchange, 0, None)
        self.start, self.end = 0, None
        self.metadata = ObjectMetadata(None, self._encoded_response.metadata.version, False)
        self._stream = cast(IO[bytes], _BodyStream(self._encoded_response))
        for coding in reversed(get_content_codings(exchange.response, name)):
            if (compression_format := _CONTENT_CODINGS[coding]) is None:
                raise InvalidRequestError(
                    f"{name} is sent with Content-Encoding: {coding}, which is not supported. Store it unencoded, or "
                    "encoded with gzip or zstd."
                )
            self._stream = decompress(self._stream, compression_format, name)
        self._is_labelled_html = exchange.response.headers.get_content_type() == "text/html"
        self._peeked = io.BytesIO()

    def is_html_page(self) -> bool:
        """Return whether the decoded body is HTML. Call this before `read`."""
        if not self._is_labelled_html:
            return False
        self._peeked = io.BytesIO(self.read(_HTML_PEEK_SIZE))
        return _starts_with_tag(self._peeked.getvalue())

    def read(self, size: int, *, partial: bool = False) -> bytes:
        try:
            return self._peeked.read(size) or self._stream.read(size)
        except TruncatedStreamError:
            if self._encoded_response.end is None:  # Without a length, a closed connection looks like the end.
                raise TransientError("the connection closed inside the encoded body") from None
            raise

    def close(self) -> None:
        self._stream.close()
        self._encoded_response.close()


class _BodyStream(io.RawIOBase):
    """The body of `response` as a file."""

    def __init__(self, response: RangeResponse) -> None:
        self._response = response
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        data = self._response.read(size)
        self._position += len(data)
        if not data and self._position < (self._response.end or 0):
            raise TransientError(f"the connection closed at byte {self._position:,} of the encoded body")
        return data


def _starts_with_tag(data: bytes) -> bool:
    return data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
