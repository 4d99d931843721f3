"""How worker processes are started, and what a process that is not forked knows of its parent.

Such a process has no process group, and under the fork server it has the environment of the server's start. A worker of
torch's DataLoader would assume that it is the only rank, in the first epoch.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any

EPOCH_VARIABLE = "WDS_EPOCH"


def get_default_start_context() -> BaseContext:
    """Return the fork context on Linux, unless the application has chosen "spawn".

    Python's default there, the fork server, imports the application again in each worker and accepts no lambdas. The
    first use of that default, by any library, makes it indistinguishable from a choice.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.get_context("fork" if sys.platform == "linux" and method != "spawn" else method)


def get_process_group_rank() -> tuple[int, int] | None:
    """Return the rank and the world size in the process group of this process, or of the one that started it."""
    dist: Any = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return get_parent_value("rank")


def get_parent_epoch_variable() -> str | None:
    """Return the parent's `WDS_EPOCH` at the start of this process, or None if this process was forked."""
    return get_parent_value("epoch")


def get_parent_value(name: str) -> Any:
    return _parent_values.values.get(name)


def pass_to_children(name: str, get_value: Callable[[], Any]) -> None:
    """Make the result of `get_value`, at the start of an unforked process, its `get_parent_value(name)`."""
    _getters[name] = get_value


class _ParentValues:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_values, ({name: get_value() for name, get_value in _getters.items()},)


def _receive_values(values: dict[str, Any]) -> _ParentValues:
    _parent_values.values = values
    return _parent_values


def _discard_parent_variables() -> None:
    """A forked process has its parent's current environment, and the received values are of its grandparent's."""
    for name in ("epoch", "rank variables"):
        _parent_values.values.pop(name, None)


_getters: dict[str, Callable[[], Any]] = {
    "rank": get_process_group_rank,
    "epoch": lambda: os.environ.get(EPOCH_VARIABLE, ""),
}
_parent_values = _ParentValues()
os.register_at_fork(after_in_child=_discard_parent_variables)
# multiprocessing pickles this table for every child. A dataset cannot carry the values: it may be built in the worker.
multiprocessing.current_process()._config["streamshard"] = _parent_values  # type: ignore[attr-defined]
