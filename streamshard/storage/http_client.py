"""Objects served over HTTP."""

import math
import ssl
import time
from collections.abc import Mapping
from http import HTTPStatus
from http.client import HTTPMessage
from typing import IO, Any, NamedTuple

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.client import ObjectClient, ObjectMetadata, RangeResponse
from streamshard.storage.connections import NETWORK_ERRORS, ConnectionSettings, HttpExchange
from streamshard.storage.http_response import (
    DecodedResponse,
    HttpRangeResponse,
    convert_network_error,
    get_content_codings,
)
from streamshard.storage.redirects import REDIRECT_STATUSES, RequestTarget
from streamshard.storage.retry import (
    InvalidRequestError,
    RefusedError,
    TransientError,
    UnreachableError,
    create_access_error,
    create_missing_object_error,
    parse_retry_delay,
)
from streamshard.storage.urls import redact_url

MAX_REDIRECTS = 10
EXPIRED_SIGNATURE_STATUSES = (400, 401, 403, 410)


class ErrorResponse(NamedTuple):
    """The `status` and `headers` of an unsuccessful response, and the start of its `body`."""

    status: int
    headers: HTTPMessage
    body: bytes


class HttpClient(ObjectClient):
    """The client of an `http://` or `https://` URL, and the base of those that derive such a URL from their own.

    Args:
        url: The object's URL.
        options: The storage options for its protocol.
        timeout: The socket timeout in seconds.
    """

    target_lifetime = 240.0
    """The seconds for which a signed or redirected URL is reused. botocore renews credentials 10 minutes early."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self.name = redact_url(url)
        self._url, self._options, self._timeout = url, options, timeout
        self._cached_targets: dict[str, tuple[float, RequestTarget]] = {}
        self._is_content_encoded = False

    def create_target(self, method: str) -> RequestTarget:
        """Return the first target of a request with `method`."""
        headers = {**self._options.get("client_kwargs", {}).get("headers", {}), **self._options.get("headers", {})}
        return RequestTarget.create(self._url, headers, ConnectionSettings(self._timeout))

    def recover_from_error(self, method: str, target: RequestTarget, response: ErrorResponse) -> bool:
        """Learn from the `response` to `method` on `target`. Return whether `create_target` now gives a better one."""
        return False

    def describe_error(self, response: ErrorResponse) -> str | None:
        """Return the service's own description of the error in `response`, such as an error code."""
        return None

    def create_error(self, response: ErrorResponse) -> Exception:
        """Return the exception to raise for `response`."""
        status = response.status
        description = self.describe_error(response)
        reason = f"HTTP {status}, {description}" if description else f"HTTP {status}"
        if status in (404, 410):
            return create_missing_object_error(self.name, description)
        if status in (401, 403):
            return create_access_error(self.name, reason)
        if status in (408, 425, 429) or (status >= 500 and status != 501):
            return TransientError(reason, parse_retry_delay(response.headers))
        return InvalidRequestError(f"{self.name} is answered with {reason}. Check the URL and storage_options.")

    def send_to_target(
        self, method: str, target: RequestTarget, headers: dict[str, str], body: IO[bytes] | None = None
    ) -> HttpExchange:
        """Send one request with `method`, additional `headers` and `body` to `target`, and follow no redirect."""
        if target.url.scheme not in ("http", "https"):
            raise InvalidRequestError(f"{self.name} redirects to a protocol other than HTTP. Check the URL.")
        if body:
            body.seek(0)
        try:
            return HttpExchange(method, target.url, target.build_headers() | headers, target.settings, body)
        except ssl.SSLCertVerificationError as error:
            raise UnreachableError(
                f"{self.name} has a certificate that is not trusted ({error.verify_message}). "
                "Set SSL_CERT_FILE (for S3, AWS_CA_BUNDLE) to the certificates of its authority."
            ) from None
        except NETWORK_ERRORS as error:
            self._cached_targets.pop(method, None)  # The next redirect may lead to a working mirror.
            raise convert_network_error(error) from None

    def create_redirect_limit_error(self) -> InvalidRequestError:
        """Return the error for a chain of more than `MAX_REDIRECTS` redirects."""
        return InvalidRequestError(f"{self.name} redirects more than {MAX_REDIRECTS} times. Check the URL.")

    def _send_request(self, method: str, headers: dict[str, str], body: IO[bytes] | None = None) -> HttpExchange:
        try:
            return self._send_with_redirects(method, headers, body)
        except ShardError:
            raise
        except ValueError:  # The message can contain the URL or a header.
            raise InvalidRequestError(f"{self.name} cannot be requested. Check the URL and the headers.") from None

    def _send_with_redirects(self, method: str, headers: dict[str, str], body: IO[bytes] | None) -> HttpExchange:
        """Follow redirects and cache the final target, so that one signature or redirect serves many ranges."""
        expiry_time, target = self._cached_targets.get(method, (-math.inf, None))
        if time.monotonic() > expiry_time:
            expiry_time, target = time.monotonic() + self.target_lifetime, None
        is_cached = target is not None
        for _ in range(MAX_REDIRECTS):
            target = target or self.create_target(method)
            exchange = self.send_to_target(method, target, headers, body)
            status = exchange.response.status
            if status < 300 or status == HTTPStatus.RANGE_NOT_SATISFIABLE:
                self._cached_targets[method] = (expiry_time, target)
                return exchange
            response = ErrorResponse(status, exchange.response.headers, exchange.read_short_body())
            may_have_expired = is_cached and status in EXPIRED_SIGNATURE_STATUSES
            if self.recover_from_error(method, target, response) or may_have_expired:
                target, is_cached = None, False
            elif status in REDIRECT_STATUSES and response.headers["Location"]:
                target = target.follow_redirect(exchange.response)
            else:
                raise self.create_error(response)
        raise self.create_redirect_limit_error()

    def request_range(self, start: int, end: int | None) -> RangeResponse:
        headers = {}
        if (start > 0 or end is not None) and not self._is_content_encoded:
            headers["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        exchange = self._send_request("GET", headers)
        is_encoded = bool(get_content_codings(exchange.response, self.name))
        if is_encoded and headers and exchange.response.status != HTTPStatus.OK:
            exchange.close()  # A range of encoded bytes cannot be decoded.
            self._is_content_encoded = True
            return self.request_range(start, end)
        try:
            response = DecodedResponse(exchange, self.name) if is_encoded else HttpRangeResponse(exchange, start, end)
            if not self.name.endswith(("/", ".html", ".htm")) and response.is_html_page():
                raise RefusedError(
                    f"{self.name} is answered with an HTML page, not the file. Use the direct link to the file, "
                    "and check whether the server requires a login."
                )
        except BaseException:
            exchange.close()
            raise
        return response

    def request_metadata(self) -> ObjectMetadata:
        if metadata := self._request_metadata_with_head():
            return metadata
        response = self.request_range(0, 1)
        response.close()
        return response.metadata

    def _request_metadata_with_head(self) -> ObjectMetadata | None:
        """Return None where only a GET request is conclusive."""
        try:
            exchange = self._send_request("HEAD", {"Range": "bytes=0-0"})
        except MissingShardError:
            raise
        except ShardError:  # A signed URL is valid for one method.
            return None
        exchange.close()
        response = exchange.response
        is_html = response.headers.get_content_type() == "text/html"
        if response.status == HTTPStatus.RANGE_NOT_SATISFIABLE or is_html or get_content_codings(response, self.name):
            return None
        metadata = HttpRangeResponse(exchange, 0, 1).metadata
        # A server may ignore `Range` in a HEAD request and still honour it in a GET request.
        return ObjectMetadata(metadata.length, metadata.version, metadata.supports_ranges or None)

    def upload(self, file: IO[bytes], size: int) -> None:
        self._send_request("PUT", {"Content-Length": str(size)}, file).read_short_body()

    def delete(self) -> None:
        self._send_request("DELETE", {}).read_short_body()
