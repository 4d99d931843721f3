"""Presigned URLs of S3 objects.

Creating a botocore client takes a tenth of a second, and may request credentials from a service. A client that only
signs has no connection, so forked workers reuse their parent's.
"""

import contextlib
import gc
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

_CLIENT_ARGUMENTS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
}
"""botocore's name for each option of s3fs."""
_NESTED_OPTIONS = {
    "client_kwargs": {*_CLIENT_ARGUMENTS.values(), "region_name"},
    "config_kwargs": {"region_name", "s3"},
}
_MIN_CREDENTIAL_RELOAD_SECONDS = 10.0
"""Credentials that were loaded more recently are not reloaded when S3 rejects them."""
_CREDENTIAL_REFRESH_SECONDS = 16 * 60
"""botocore starts to refresh credentials 15 minutes before they expire."""

_signers: dict[str, UrlSigner] = {}


def is_signable(options: Mapping[str, Any]) -> bool:
    """Return whether a presigned URL can express all s3fs `options`. It cannot express requester pays, say."""
    for name, supported_keys in _NESTED_OPTIONS.items():
        if not set(options.get(name) or ()) <= supported_keys:
            return False
    return set(options) <= {*_CLIENT_ARGUMENTS, *_NESTED_OPTIONS, "anon", "profile"}


def get_signer(options: Mapping[str, Any], region: str | None, *, was_rejected: bool) -> UrlSigner:
    """Return a cached signer with current credentials. This is not thread-safe.

    Args:
        options: The s3fs options.
        region: The bucket's region, or None for the configured one.
        was_rejected: Whether S3 has just rejected a signature, in which case the credentials may be reloaded.
    """
    aws_environment = [item for item in os.environ.items() if item[0].startswith("AWS_")]
    cache_key = repr((options, region, aws_environment))
    signer = _signers.get(cache_key)
    if signer is None or signer.is_stale(was_rejected):
        with _disable_garbage_collection():
            signer = _signers[cache_key] = UrlSigner(options, region)
    return signer


class UrlSigner:
    """A botocore client for the s3fs `options`, which signs for `region` or, if that is None, the configured one."""

    def __init__(self, options: Mapping[str, Any], region: str | None) -> None:
        import botocore.config
        import botocore.exceptions
        import botocore.session

        arguments = {
            argument: options[option]
            for option, argument in _CLIENT_ARGUMENTS.items()
            if options.get(option) is not None
        }
        arguments.update(options.get("client_kwargs") or {})
        if region:
            arguments["region_name"] = region
        # By default botocore presigns with signature version 2, which newer buckets reject.
        signature_version = botocore.UNSIGNED if options.get("anon") else "s3v4"
        config = botocore.config.Config(**(options.get("config_kwargs") or {}), signature_version=signature_version)
        session = botocore.session.Session(profile=options.get("profile"))
        self._client = session.create_client("s3", config=config, **arguments)
        self._client.meta.events.register_first("before-endpoint-resolution.s3", _select_regional_endpoint)
        self._configured_ca_bundle: str | None = session.get_config_variable("ca_bundle")
        self._credentials: Any = None
        if not options.get("anon") and not arguments.get("aws_access_key_id"):
            self._credentials = session.get_credentials()
            if self._credentials is None:
                raise botocore.exceptions.NoCredentialsError
        self._creator_pid = os.getpid()
        self._creation_time = time.monotonic()

    def sign_url(self, operation: str, parameters: dict[str, str]) -> str:
        """Return the presigned URL of the S3 `operation`, such as "get_object", with its `parameters`."""
        return str(self._client.generate_presigned_url(operation, parameters))

    def get_ca_bundle(self) -> str | None:
        """Return the path of the certificates that botocore would trust, or None for the system's."""
        return self._configured_ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE") or None

    def is_stale(self, was_rejected: bool) -> bool:
        """Return whether the credentials must be loaded again. `was_rejected` says that S3 has just rejected them."""
        if self._credentials is None:
            return False
        if hasattr(self._credentials, "refresh_needed"):
            # They refresh themselves, but with the connections and locks of the process that loaded them.
            return self._creator_pid != os.getpid() and self._credentials.refresh_needed(_CREDENTIAL_REFRESH_SECONDS)
        # Another program may have renewed them in their file.
        return was_rejected and time.monotonic() - self._creation_time >= _MIN_CREDENTIAL_RELOAD_SECONDS


def _select_regional_endpoint(context: dict[str, Any], **_: Any) -> None:
    """botocore presigns for the legacy global endpoint, which rejects newer regions and redirects new buckets."""
    context["use_global_endpoint"] = False


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Loading botocore's models triggers a full collection, which takes twice as long if torch is imported."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
