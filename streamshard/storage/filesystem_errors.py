"""Translation of the errors of fsspec back ends. They share no base class, and many contain credentials."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.retry import (
    RefusedError,
    TransientError,
    create_access_error,
    create_missing_object_error,
    parse_retry_delay,
)
from streamshard.storage.urls import redact_message

_NON_SECRET_OPTIONS = ("endpoint_url", "endpoint", "region_name", "host", "account_name", "project", "target_protocol")
_MIN_SECRET_LENGTH = 6
_MISSING_CREDENTIALS_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ClientAuthenticationError")
_HUB_ERROR_CODES = {
    "GatedRepoError": "GatedRepo",
    "RepositoryNotFoundError": "RepoNotFound",
    "RevisionNotFoundError": "RevisionNotFound",
}
_HUB_LOGIN_REMEDY = 'authenticate with `hf auth login`, HF_TOKEN or storage_options={"token": ...}'


@contextlib.contextmanager
def translate_errors(name: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Turn the block's errors into `ShardError` or `TransientError` for the object `name`, without any of `options`."""
    try:
        yield
    except ShardError, TransientError:
        raise
    except Exception as error:
        # adlfs wraps every failure of an upload in a RuntimeError.
        cause = error.__cause__ if type(error) is RuntimeError and error.__cause__ else error
        raise _translate_error(cause, name, options) from None


def create_hub_access_error(name: str, error_code: str | None) -> ShardError | None:
    """Return the error for the file `name` if the Hub's `error_code` concerns its whole repository, or else None."""
    if error_code == "GatedRepo":
        return RefusedError(
            f"{name} is in a gated repository. Request access on its page on the Hub, and {_HUB_LOGIN_REMEDY}."
        )
    if error_code == "RepoNotFound":
        return MissingShardError(
            f"{name} is in a repository that is private or does not exist. Check the URL, or {_HUB_LOGIN_REMEDY}."
        )
    if error_code == "RevisionNotFound":
        return MissingShardError(f"{name} names a revision that does not exist. Check the part after the @.")
    return None


def _translate_error(error: BaseException, name: str, options: Mapping[str, Any]) -> Exception:
    # HfFileSystem raises a FileNotFoundError from the Hub's error.
    hub_error_code = _HUB_ERROR_CODES.get(type(error).__name__) or _HUB_ERROR_CODES.get(type(error.__cause__).__name__)
    if hub_error := create_hub_access_error(name, hub_error_code):
        return hub_error
    reason = _describe_error(error, options)
    status = _get_http_status(error)
    if isinstance(error, (FileNotFoundError, NotADirectoryError)) or status == 404:
        return create_missing_object_error(name, _get_s3_error_code(error))
    # gcsfs reports status 403 only in its message.
    if isinstance(error, PermissionError) or status in (401, 403) or reason.startswith("OSError: Forbidden"):
        return create_access_error(name, reason)
    if type(error).__name__ in _MISSING_CREDENTIALS_ERRORS:
        return create_access_error(name, f'{reason}; public data needs {{"anon": True}}')
    if isinstance(error, (ValueError, TypeError, LookupError, NotImplementedError, IsADirectoryError)):
        return ShardError(f"{name} cannot be used ({reason}). Check the URL and storage_options.")
    return TransientError(reason, parse_retry_delay(_get_response_headers(error)))


def _describe_error(error: BaseException, options: Mapping[str, Any]) -> str:
    message = _get_response_headers(error).get("X-Error-Message") or str(error).strip()
    reason = f"{_get_s3_error_code(error) or type(error).__name__}: {redact_message(message)}"
    for secret in _find_secrets(options):
        reason = reason.replace(secret, "...")
    return reason.splitlines()[0].rstrip(":. ")  # Azure's messages continue with the whole response.


def _find_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _find_secrets(value)
        elif isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH and name not in _NON_SECRET_OPTIONS:
            yield value


def _get_http_status(error: BaseException) -> object:
    # aiohttp has `status`, Azure `status_code`, gcsfs `code`, and huggingface_hub `response.status_code`.
    for attribute in ("status", "status_code", "code"):
        if status := getattr(error, attribute, None):
            return status
    return getattr(getattr(error, "response", None), "status_code", None)


def _get_response_headers(error: BaseException) -> Any:
    return getattr(getattr(error, "response", None), "headers", None) or {}


def _get_s3_error_code(error: BaseException) -> str | None:
    """s3fs raises an OSError from botocore's error, which has the code."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
