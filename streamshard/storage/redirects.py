"""The URL and headers of an HTTP request, and how a redirect changes them."""

import http.client
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from http.cookiejar import CookieJar
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from streamshard.storage.connections import ConnectionSettings, encode_basic_auth, get_host_and_port

REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_DEFAULT_HEADERS = {"User-Agent": "streamshard"}


@dataclass(frozen=True)
class RequestTarget:
    """Where a request is sent.

    Attributes:
        url: The percent-encoded URL.
        headers: The headers that the host of `url` may receive.
        settings: The settings of the connection.
        cookies: The cookies that earlier redirects have set, or None if `url` is not the result of a redirect.
    """

    url: SplitResult
    headers: dict[str, str]
    settings: ConnectionSettings
    cookies: CookieJar | None = None

    @staticmethod
    def create(url: str, headers: Mapping[str, str], settings: ConnectionSettings) -> RequestTarget:
        """Return the target for `url` as a user writes it, with the additional `headers` and connection `settings`."""
        encoded_url = _encode_url(url)
        all_headers = dict(_DEFAULT_HEADERS)
        if encoded_url.username:
            all_headers["Authorization"] = encode_basic_auth(encoded_url)
        all_headers.update({name.title(): value for name, value in headers.items()})
        return RequestTarget(encoded_url, all_headers, settings)

    @property
    def is_redirected(self) -> bool:
        """Whether `url` is the result of a redirect."""
        return self.cookies is not None

    def build_headers(self) -> dict[str, str]:
        """Return `headers` and the cookies that apply to `url`."""
        if not self.cookies:
            return self.headers
        request = self._create_cookie_request()
        self.cookies.add_cookie_header(request)
        values = [value for value in (self.headers.get("Cookie"), request.get_header("Cookie")) if value]
        return self.headers | {"Cookie": "; ".join(values)} if values else self.headers

    def follow_redirect(self, response: http.client.HTTPResponse) -> RequestTarget:
        """Return the target to which `response` redirects. Another host does not receive this target's headers."""
        # http.client decodes headers as Latin-1, whereas servers send the bytes of a path, usually in UTF-8.
        location = response.headers["Location"].encode("latin-1").decode(errors="surrogateescape")
        url = _encode_url(urljoin(self.url.geturl(), location))
        is_same_origin = (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc)
        is_tls_upgrade = (url.hostname, url.scheme, url.port) == (self.url.hostname, "https", None)
        headers = self.headers if is_same_origin or is_tls_upgrade else _DEFAULT_HEADERS
        cookies = CookieJar() if self.cookies is None else self.cookies
        if "Set-Cookie" in response.headers:
            cookies.extract_cookies(response, self._create_cookie_request())
        return RequestTarget(url, headers, self.settings, cookies)

    def _create_cookie_request(self) -> urllib.request.Request:
        return urllib.request.Request(self.url._replace(netloc=get_host_and_port(self.url)).geturl())


def _encode_url(url: str) -> SplitResult:
    """Percent-encode the characters that a URL cannot contain, and IDNA-encode a non-ASCII host name."""
    parts = urlsplit(quote(url, safe="%/:=&?~#+!$,;'@()*[]", errors="surrogateescape"))
    user_info, separator, host = parts.netloc.rpartition("@")
    host_name, colon, port = unquote(host).partition(":")
    if host_name.isascii():
        return parts
    return parts._replace(netloc=f"{user_info}{separator}{host_name.encode('idna').decode()}{colon}{port}")
