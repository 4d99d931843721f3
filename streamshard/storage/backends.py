"""The choice of a client for a remote URL.

S3 and the Hugging Face Hub are read over plain HTTP, at URLs that their libraries sign or resolve. That takes a
fraction of the CPU, and every response states the object's version. Other protocols use fsspec.
"""

from collections.abc import Mapping
from typing import Any

from streamshard.storage.client import ObjectClient
from streamshard.storage.fsspec_client import FsspecClient, GcsClient
from streamshard.storage.http_client import HttpClient
from streamshard.storage.hub import HubClient
from streamshard.storage.s3 import S3Client, merge_fsspec_config
from streamshard.storage.signing import is_signable
from streamshard.storage.urls import get_scheme, is_http


def create_client(url: str, options: Mapping[str, Any], timeout: float) -> ObjectClient:
    """Return the client for `url`, with the storage `options` of its protocol and a `timeout` in seconds."""
    if is_http(url):
        return HttpClient(url, options, timeout)
    protocol = None if "::" in url else get_scheme(url)
    if protocol == "hf":
        return HubClient(url, options, timeout)
    if protocol in ("s3", "s3a") and is_signable(merge_fsspec_config(options)):
        return S3Client(url, options, timeout)
    if protocol in ("gs", "gcs"):
        return GcsClient(url, options, timeout)
    return FsspecClient(url, options, timeout)
