"""The errors of remote requests, and retries with exponential backoff."""

import email.utils
import random
import re
import time
import warnings
from collections.abc import Callable
from typing import Any

from streamshard.errors import MissingShardError, ShardError

_MAX_BACKOFF_SECONDS = 20.0
_MAX_RETRY_AFTER_SECONDS = 300.0
_MAX_RATE_LIMIT_SECONDS = 3600.0  # The Hugging Face Hub limits commits by the hour.
_MIN_REPORTED_DELAY_SECONDS = 60.0
_jitter = random.SystemRandom()  # The global generator is the user's, and forked workers would share a seeded one.


class TransientError(Exception):
    """A failure that a retry may resolve.

    Args:
        reason: A description without credentials.
        retry_delay: The seconds that the server asks the client to wait.
    """

    def __init__(self, reason: str, retry_delay: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_delay = retry_delay


class RefusedError(ShardError):
    """The server denies access, or sends an HTML page instead of the object."""


class InvalidRequestError(ShardError):
    """A request fails permanently for another reason than access, such as status 400 or a redirect loop."""


class UnreachableError(ShardError):
    """A request got no conclusive response, so it is unknown whether the object exists."""


def create_missing_object_error(name: str, reason: str | None = None) -> MissingShardError:
    """Return the error for the absent object `name`. `reason` is the server's error code, if it sent one."""
    detail = f" ({reason})" if reason else ""
    return MissingShardError(f"{name} does not exist{detail}. Check the URL and the shard pattern.")


def create_access_error(name: str, reason: str) -> RefusedError:
    """Return the error for the object `name`, to which the server denies access for `reason`."""
    return RefusedError(f"{name} is forbidden ({reason}). Check the URL, and the credentials in storage_options.")


def create_replaced_object_error(name: str) -> ShardError:
    """Return the error for the object `name`, whose version changed between two requests."""
    return ShardError(f"{name} was replaced while it was being read. Start again when nothing is writing to it.")


def parse_retry_delay(headers: Any) -> float:
    """Return the seconds to wait according to `Retry-After` and `RateLimit` in the case-insensitive `headers`."""
    retry_after = headers.get("Retry-After", "").strip()
    delay = 0.0
    if retry_after.isdecimal():
        delay = float(retry_after)
    elif date := email.utils.parsedate_tz(retry_after):
        delay = email.utils.mktime_tz(date) - time.time()
    delay = min(delay, _MAX_RETRY_AFTER_SECONDS)
    # In `"resolvers";r=0;t=120`, r is the remaining quota of a policy and t is the time until it is reset.
    for policy in headers.get("RateLimit", "").split(","):
        parameters = dict(re.findall(r";\s*([rt])=(\d+)", policy))
        if parameters.get("r") == "0" and "t" in parameters:
            delay = max(delay, min(float(parameters["t"]), _MAX_RATE_LIMIT_SECONDS))
    return delay


def call_with_retries[T](function: Callable[[], T], name: str, retries: int) -> T:
    """Return the result of the first call of `function` that does not raise `TransientError`.

    Args:
        function: Makes one attempt.
        name: The object's URL without credentials, for messages.
        retries: The number of further attempts, after which `UnreachableError` is raised.
    """
    failure_count = 0
    while True:
        try:
            return function()
        except TransientError as error:
            reason, retry_delay = str(error), error.retry_delay
        except ShardError as error:
            error.__context__ = None  # A client library's error can contain a signed URL.
            raise
        failure_count += 1
        if failure_count > retries:
            raise UnreachableError(
                f"{name} could not be reached in {failure_count} tries: {reason}. "
                "Check the server and the network, or raise retries and timeout."
            )
        if retry_delay >= _MIN_REPORTED_DELAY_SECONDS:
            warnings.warn(f"Requests are paused until the server's rate limit is reset ({reason}).", stacklevel=1)
        backoff = min(_MAX_BACKOFF_SECONDS, 0.05 * 2.0 ** min(failure_count, 20)) * _jitter.uniform(0.5, 1)
        time.sleep(max(backoff, retry_delay))
