"""S3 objects, read over HTTP at URLs that botocore signs."""

import re
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qs

from streamshard.storage.connections import ConnectionSettings
from streamshard.storage.filesystems import open_filesystem
from streamshard.storage.fsspec_client import HybridClient
from streamshard.storage.http_client import ErrorResponse
from streamshard.storage.process import get_process_local
from streamshard.storage.redirects import RequestTarget
from streamshard.storage.retry import TransientError
from streamshard.storage.signing import get_signer

_SIGNATURE_REUSE_SECONDS = 10
_ERROR_CODE = re.compile(rb"<Code>([\w.]{1,80})</Code>")
_REGION_PATTERNS = (
    re.compile(rb"<Region>([a-z0-9-]+)</Region>"),
    re.compile(rb"expecting (?:'|&apos;|&#39;)([a-z0-9-]+)"),
    re.compile(rb"The ([a-z]+(?:-[a-z]+)+-\d+) location constraint is incompatible"),
    re.compile(rb"<Endpoint>[^<]*\bs3[.-](?:dualstack\.)?([a-z]+(?:-[a-z]+)+-\d+)\."),
)
_WRONG_REGION_CODES = ("IllegalLocationConstraintException", "PermanentRedirect", "TemporaryRedirect")

_bucket_regions: dict[tuple[str, str | None], str] = {}
"""The regions that S3 has reported, by bucket and endpoint. Forked workers inherit them."""


def merge_fsspec_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the s3fs `options`, with defaults from fsspec's configuration files and environment variables."""
    from fsspec.config import conf

    return {**conf.get("s3", {}), **conf.get("s3a", {}), **options}


class S3Client(HybridClient):
    """The client of an `s3://` URL whose options `is_signable` accepts. The arguments are those of `HttpClient`."""

    _last_signature: tuple[object, RequestTarget] | None = None

    @property
    def _bucket_key(self) -> tuple[str, str | None]:
        return self._url.split("/")[2], self._options.get("endpoint_url")

    def create_target(self, method: str) -> RequestTarget:
        return self._sign_request(f"{method.lower()}_object")

    def _sign_request(self, operation: str, *, was_rejected: bool = False) -> RequestTarget:
        # Concurrent threads share one botocore client and one signature, as both are slow to create.
        with get_process_local("signing lock", threading.Lock):
            region = _bucket_regions.get(self._bucket_key)
            cache_key = (operation, region, time.monotonic() // _SIGNATURE_REUSE_SECONDS)
            if was_rejected or self._last_signature is None or self._last_signature[0] != cache_key:
                with open_filesystem(self._url, self._options) as (filesystem, path):
                    bucket, key, _ = filesystem.split_path(path)
                    parameters = {"Bucket": bucket} if operation == "head_bucket" else {"Bucket": bucket, "Key": key}
                    signer = get_signer(merge_fsspec_config(self._options), region, was_rejected=was_rejected)
                    url = signer.sign_url(operation, parameters)
                settings = ConnectionSettings(self._timeout, signer.get_ca_bundle())
                self._last_signature = cache_key, RequestTarget.create(url, {}, settings)
            return self._last_signature[1]

    def recover_from_error(self, method: str, target: RequestTarget, response: ErrorResponse) -> bool:
        """Sign again if `response` shows that the bucket is in another region, or if the credentials were renewed."""
        if target.is_redirected or response.status not in (301, 307, 400, 403):
            return False
        if response.status != 403 and (region := self._find_region(response)):
            _bucket_regions[self._bucket_key] = region
        new_target = self._sign_request(f"{method.lower()}_object", was_rejected=response.status in (400, 403))
        return _get_signature_scope(new_target.url) != _get_signature_scope(target.url)

    def _find_region(self, response: ErrorResponse) -> str | None:
        if region := response.headers["x-amz-bucket-region"]:
            return region
        for pattern in _REGION_PATTERNS:
            if match := pattern.search(response.body):
                return match[1].decode()
        if response.status == 301 or self.describe_error(response) in _WRONG_REGION_CODES:
            # HeadBucket reports the region even when it fails.
            exchange = self.send_to_target("HEAD", self._sign_request("head_bucket"), {})
            exchange.close()
            return exchange.response.headers["x-amz-bucket-region"]
        return None

    def describe_error(self, response: ErrorResponse) -> str | None:
        """Return S3's error code. The rest of the body can contain the signature and the access key."""
        match = _ERROR_CODE.search(response.body)
        return match[1].decode() if match else None

    def create_error(self, response: ErrorResponse) -> Exception:
        if self.describe_error(response) == "RequestTimeout":
            return TransientError(f"HTTP {response.status}, RequestTimeout")
        return super().create_error(response)


def _get_signature_scope(url: SplitResult) -> tuple[str, list[str] | None]:
    """Return the host of `url`, and the access key, date and region for which it is signed."""
    return url.netloc, parse_qs(url.query).get("X-Amz-Credential")
