"""Error handlers. A handler receives the exception, and returns true to skip the sample or false to end the epoch."""

import warnings
from collections.abc import Callable

Handler = Callable[[Exception], object]


def reraise_exception(error: Exception) -> bool:
    """Raise `error`. This is the default handler."""
    raise error


def ignore_and_continue(error: Exception) -> bool:
    """Skip the sample that caused `error`."""
    return True


def warn_and_continue(error: Exception) -> bool:
    """Issue `error` as a warning, and skip the sample that caused it."""
    warnings.warn(f"{type(error).__name__}: {error}", stacklevel=2)
    return True


def ignore_and_stop(error: Exception) -> bool:
    """End this worker's iteration at the sample that caused `error`."""
    return False


def warn_and_stop(error: Exception) -> bool:
    """Issue `error` as a warning, and end this worker's iteration."""
    return not warn_and_continue(error)


def translate_handler(handler: Handler) -> Handler:
    """Replace a handler of webdataset, which sleeps for half a second at each warning, with the one of its name."""
    if str(getattr(handler, "__module__", "")).startswith("webdataset."):
        return globals().get(getattr(handler, "__name__", ""), handler)
    return handler
