"""The last resort where a framework offers no hook, and not knowing the caller would give a wrong result."""

import sys
from collections.abc import Iterator
from typing import Any


def iterate_callers(*module_suffixes: str) -> Iterator[Any]:
    """Yield, innermost first, the `self` of each running method in a module whose name has one of these suffixes."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").endswith(module_suffixes) and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back
