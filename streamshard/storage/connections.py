"""Persistent HTTP connections, direct or through a proxy.

Requests use `http.client`. urllib3's pools take more CPU for each request, copy each body that is read into a buffer,
and log URLs with their signatures.
"""

import atexit
import base64
import contextlib
import http.client
import io
import os
import ssl
import threading
import urllib.request
from collections.abc import Mapping
from typing import IO, Any, NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from streamshard.errors import ShardError
from streamshard.storage.process import get_max_request_count, get_process_local

NETWORK_ERRORS = (OSError, http.client.HTTPException)
_MAX_SHORT_BODY_SIZE = 1 << 14
_HEADER_BUFFER_SIZE = 1 << 13
_UPLOAD_BLOCK_SIZE = 1 << 18


def encode_basic_auth(url: SplitResult) -> str:
    """Return the `Authorization` value for the user name and password in `url`."""
    credentials = unquote(f"{url.username}:{url.password or ''}")
    return "Basic " + base64.b64encode(credentials.encode()).decode()


def get_host_and_port(url: SplitResult) -> str:
    """Return the network location of `url` without its user name and password."""
    return url.netloc.rpartition("@")[2]


class ConnectionSettings(NamedTuple):
    """The settings of a connection.

    Attributes:
        timeout: The socket timeout in seconds.
        ca_bundle: A file or directory of certificates to trust instead of the system's.
    """

    timeout: float
    ca_bundle: str | None = None


def _get_tls_context(ca_bundle: str | None) -> ssl.SSLContext:
    def create_context() -> ssl.SSLContext:
        if ca_bundle is None:
            return ssl.create_default_context()
        if os.path.isdir(ca_bundle):
            return ssl.create_default_context(capath=ca_bundle)
        try:
            return ssl.create_default_context(cafile=ca_bundle)
        except OSError as error:
            raise ShardError(
                f"The CA bundle {ca_bundle} cannot be loaded ({error.strerror}). Check AWS_CA_BUNDLE, "
                "REQUESTS_CA_BUNDLE and ca_bundle in the AWS config file."
            ) from None

    with get_process_local("tls lock", threading.Lock):  # Loading certificates is too slow to repeat in every thread.
        return get_process_local(("tls context", ca_bundle), create_context)


def _get_proxy(scheme: str, host: str) -> SplitResult | None:
    def find_proxy() -> SplitResult | None:
        proxy = urllib.request.getproxies().get(scheme)
        if not proxy or urllib.request.proxy_bypass(host):
            return None
        return urlsplit(proxy if "://" in proxy else f"http://{proxy}")

    return get_process_local(("proxy", scheme, host), find_proxy)


class _SmallBufferResponse(http.client.HTTPResponse):
    """A response that buffers only its headers. By default, each of many concurrent bodies gets a 128 KB buffer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fp = io.BufferedReader(self.fp.detach(), _HEADER_BUFFER_SIZE)


class _TlsProxyTunnel(http.client.HTTPSConnection):
    """An HTTPS connection through an `https://` proxy. The standard library cannot nest TLS in TLS, but urllib3 can."""

    def __init__(self, host: str, proxy: SplitResult, proxy_headers: dict[str, str], settings: ConnectionSettings):
        super().__init__(host, timeout=settings.timeout, context=_get_tls_context(settings.ca_bundle))
        self._proxy, self._proxy_headers, self._settings = proxy, proxy_headers, settings

    def connect(self) -> None:
        import urllib3
        from urllib3.connection import HTTPSConnection, ProxyConfig

        tunnel = HTTPSConnection(
            self._proxy.hostname or "",
            self._proxy.port or http.client.HTTPS_PORT,
            timeout=self._settings.timeout,
            ssl_context=_get_tls_context(self._settings.ca_bundle),
            proxy=urllib3.util.parse_url(f"https://{get_host_and_port(self._proxy)}"),
            proxy_config=ProxyConfig(_get_tls_context(None), False, None, None),
        )
        tunnel.set_tunnel(self.host, self.port, self._proxy_headers, scheme="https")
        try:
            tunnel.connect()
        except BaseException as error:
            tunnel.close()
            if isinstance(error, urllib3.exceptions.HTTPError):
                raise ConnectionError(None, f"the connection to the proxy failed ({type(error).__name__})") from None
            raise
        self.sock = tunnel.sock


def _create_http_connection(url: SplitResult, settings: ConnectionSettings) -> http.client.HTTPConnection:
    host = get_host_and_port(url)
    if url.scheme == "https":
        return http.client.HTTPSConnection(host, timeout=settings.timeout, context=_get_tls_context(settings.ca_bundle))
    return http.client.HTTPConnection(host, timeout=settings.timeout)


class _Connection:
    """A connection for requests to the host of `url`, through the environment's proxy if there is one."""

    def __init__(self, url: SplitResult, settings: ConnectionSettings) -> None:
        self.pool_key = (url.scheme, url.netloc, settings)
        self._target_prefix = ""
        self._extra_headers: dict[str, str] = {}
        host = get_host_and_port(url)
        proxy = _get_proxy(url.scheme, host)
        proxy_headers = {"Proxy-Authorization": encode_basic_auth(proxy)} if proxy and proxy.username else {}
        if proxy is None:
            self._http = _create_http_connection(url, settings)
        elif url.scheme == "http":
            self._http = _create_http_connection(proxy, ConnectionSettings(settings.timeout))
            self._target_prefix = f"http://{host}"
            self._extra_headers = proxy_headers
        elif proxy.scheme == "https":
            self._http = _TlsProxyTunnel(host, proxy, proxy_headers, settings)
        else:
            self._http = _create_http_connection(proxy._replace(scheme="https"), settings)
            self._http.set_tunnel(host, headers=proxy_headers)
        self._http.blocksize = _UPLOAD_BLOCK_SIZE
        self._http.response_class = _SmallBufferResponse

    def send_request(
        self, method: str, url: SplitResult, headers: Mapping[str, str], body: IO[bytes] | None
    ) -> http.client.HTTPResponse:
        target = self._target_prefix + (url.path or "/")
        if url.query:
            target += f"?{url.query}"
        try:
            self._http.request(method, target, body, {**headers, **self._extra_headers})
            return self._http.getresponse()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._http.close()


class _ConnectionPool:
    """Idle connections. The oldest are closed first, so that many hosts cannot exhaust the file descriptors."""

    def __init__(self) -> None:
        self._connections: list[_Connection] = []
        self._lock = threading.Lock()
        self._capacity = get_max_request_count()
        atexit.register(self._close_all)

    def _close_all(self) -> None:
        for connection in list(self._connections):  # Without the lock, which a fork may have copied while it was held.
            connection.close()

    def acquire(self, pool_key: object) -> _Connection | None:
        with self._lock:
            for index in reversed(range(len(self._connections))):
                if self._connections[index].pool_key == pool_key:
                    return self._connections.pop(index)
        return None

    def release(self, connection: _Connection) -> None:
        with self._lock:
            self._connections.append(connection)
            if len(self._connections) > self._capacity:
                self._connections.pop(0).close()


class HttpExchange:
    """One request, and its `response` with an unread body. The constructor sends it, and raises `NETWORK_ERRORS`.

    Args:
        method: The HTTP method.
        url: The percent-encoded URL.
        headers: The request headers.
        settings: The settings of the connection.
        body: The file to upload, if any.
    """

    def __init__(
        self,
        method: str,
        url: SplitResult,
        headers: Mapping[str, str],
        settings: ConnectionSettings,
        body: IO[bytes] | None = None,
    ) -> None:
        self._pool = get_process_local(_ConnectionPool, _ConnectionPool)
        self._is_chunked_body_consumed = False
        connection = None if body else self._pool.acquire((url.scheme, url.netloc, settings))
        if connection is not None:
            try:
                self.response = connection.send_request(method, url, headers, body)
            except ConnectionError, ssl.SSLEOFError:
                connection = None  # Servers close idle connections, which does not count as a failure.
        if connection is None:
            connection = _Connection(url, settings)
            self.response = connection.send_request(method, url, headers, body)
        self._connection: _Connection | None = connection

    def read_short_body(self) -> bytes:
        """Return the start of a short body, such as an error's, and close the exchange. A long body is not read."""
        response = self.response
        if response.length is None:
            is_worth_reading = response.chunked or response.headers.get_content_subtype() == "xml"
        else:
            is_worth_reading = 0 < response.length <= _MAX_SHORT_BODY_SIZE
        body = b""
        if is_worth_reading:
            with contextlib.suppress(*NETWORK_ERRORS):
                body = response.read(_MAX_SHORT_BODY_SIZE)
                self._is_chunked_body_consumed = response.chunked and response.isclosed()
        self.close()
        return body

    def close(self) -> None:
        """Return the connection to the pool if the whole body was read, and otherwise close it."""
        connection, self._connection = self._connection, None
        if connection is None:
            return
        self.response.close()
        is_body_consumed = self.response.length == 0 or self._is_chunked_body_consumed
        if is_body_consumed and not self.response.will_close:
            self._pool.release(connection)
        else:
            connection.close()
