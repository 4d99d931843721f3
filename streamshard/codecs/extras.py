"""Importing of optional dependencies."""

import importlib
from types import ModuleType


def import_optional(module: str, extra: str) -> ModuleType:
    """Import and return `module`, or raise an `ImportError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"the {module} package is needed: install streamshard with its [{extra}] extra") from error
