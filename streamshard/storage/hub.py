"""Files on the Hugging Face Hub, which limits the rate of requests to its resolver."""

import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from streamshard.storage.connections import ConnectionSettings
from streamshard.storage.filesystem_errors import create_hub_access_error
from streamshard.storage.filesystems import open_filesystem
from streamshard.storage.fsspec_client import HybridClient
from streamshard.storage.http_client import EXPIRED_SIGNATURE_STATUSES, MAX_REDIRECTS, ErrorResponse
from streamshard.storage.process import ProcessLocalLock, get_process_local
from streamshard.storage.redirects import REDIRECT_STATUSES, RequestTarget
from streamshard.storage.urls import redact_message

_MIN_URL_LIFETIME_SECONDS = 60.0


class HubClient(HybridClient):
    """The client of an `hf://` URL. The arguments are those of `HttpClient`.

    It resolves the file to its download URL once, and again only when that URL has expired.
    """

    target_lifetime = math.inf

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(url, options, timeout)
        self._download_target: RequestTarget | None = None
        self._resolve_time = -math.inf
        self._resolve_lock = ProcessLocalLock()

    def create_target(self, method: str) -> RequestTarget:
        with self._resolve_lock:
            if self._download_target is None:
                self._download_target = self._resolve_download_target()
                self._resolve_time = time.monotonic()
            return self._download_target

    def _resolve_download_target(self) -> RequestTarget:
        """Ask the resolver without a `Range` header, as it would sign the download URL for that range only."""
        # One thread lists the directory, and the others find the listing in the file system's cache.
        with open_filesystem(self._url, self._options) as (filesystem, path):
            from huggingface_hub.utils import build_hf_headers

            with get_process_local("hub listing lock", threading.Lock):
                url = filesystem.url(path)
            headers = build_hf_headers(token=filesystem.token)
        target = RequestTarget.create(url, headers, ConnectionSettings(self._timeout))
        for _ in range(MAX_REDIRECTS):
            if "/resolve/" not in target.url.path:  # A renamed repository or a mirror redirects to another resolver.
                return target
            exchange = self.send_to_target("HEAD", target, {})
            exchange.close()
            response = exchange.response
            if response.status < 300:
                return target
            if response.status not in REDIRECT_STATUSES or not response.headers["Location"]:
                raise self.create_error(ErrorResponse(response.status, response.headers, b""))
            target = target.follow_redirect(response)
        raise self.create_redirect_limit_error()

    def recover_from_error(self, method: str, target: RequestTarget, response: ErrorResponse) -> bool:
        """Discard a download URL that `response` rejects, and return whether it was old enough to have expired."""
        if response.status not in EXPIRED_SIGNATURE_STATUSES:
            return False
        with self._resolve_lock:
            if self._download_target is target:  # Otherwise another thread has already discarded it.
                self._download_target = None
            return time.monotonic() - self._resolve_time > _MIN_URL_LIFETIME_SECONDS

    def describe_error(self, response: ErrorResponse) -> str | None:
        description = response.headers["X-Error-Message"] or response.headers["X-Error-Code"]
        return redact_message(description).rstrip(". ") if description else None

    def create_error(self, response: ErrorResponse) -> Exception:
        return create_hub_access_error(self.name, response.headers["X-Error-Code"]) or super().create_error(response)
