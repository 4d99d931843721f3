"""What a loader must know to resume exactly under Lightning. This module does not import Lightning.

Lightning tells a loader none of it, and a callback is there only if the user adds one, so its loops are found on the
call stack.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, NamedTuple, TypeGuard

from streamshard.errors import StateError
from streamshard.integrations.call_stack import iterate_callers


class Caller(NamedTuple):
    reads_ahead: bool = False
    """Without a length, Lightning takes each batch one step early, and saves the loader's state regardless."""
    epoch: int | None = None
    """The epoch that Lightning is about to set. With `reads_ahead`, it first takes a batch."""


def _find_fit_loop(loader: Any) -> Any:
    """Return the running fit loop that has `loader` as a training loader, or None."""
    for loop in iterate_callers(".loops.fit_loop"):
        combined_loader = loop._combined_loader
        if combined_loader is not None and any(other is loader for other in combined_loader.flattened):
            return loop
    return None


def synchronize_with_caller(loader: Any, *, has_loaded_state: bool) -> Caller:
    """Prepare and describe the Lightning loop, if any, that requests the first batch of an iteration over `loader`."""
    fetcher = next(iterate_callers(".loops.fetchers"), None)
    if fetcher is None:
        return Caller()
    reads_ahead = hasattr(fetcher, "prefetch_batches") and fetcher.length is None
    loop = _find_fit_loop(loader)
    if loop is None or loop._data_fetcher is not fetcher:
        return Caller(reads_ahead)
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    # After a checkpoint at the last batch, Lightning has yet to count that epoch.
    epoch = epochs.current.processed + (batches.is_last_batch and epochs.total.started > epochs.total.processed)
    if has_loaded_state and not batches.is_last_batch:
        _mark_cycled_loaders(fetcher.combined_loader, batches.current.ready)
    return Caller(reads_ahead, epoch if reads_ahead else None)


def _mark_cycled_loaders(combined_loader: Any, step: int) -> None:
    """Under "max_size_cycle" an epoch ends when each loader has ended once. A checkpoint does not record which have."""
    if combined_loader._mode == "max_size_cycle" and len(combined_loader.flattened) > 1:
        for index, loader in enumerate(combined_loader.flattened):
            state = loader.state_dict() if hasattr(loader, "state_dict") else None
            if is_loader_state(state) and state["step"] < step:
                combined_loader._iterator._consumed[index] = True


def is_loader_state(state: Any) -> TypeGuard[dict[str, Any]]:
    """Return whether `state` is a WebLoader's."""
    return isinstance(state, dict) and state.keys() == {"version", "epoch", "step", "cursor"}


@contextmanager
def check_epoch_length(loader: Any) -> Iterator[None]:
    """Raise if the body, which loads a state, changes the length that Lightning has taken from `loader` already."""
    loop = _find_fit_loop(loader)
    if loop is None or any(getattr(callback, "updates_epoch_length", False) for callback in loop.trainer.callbacks):
        yield
        return
    limit = loop.trainer.limit_train_batches
    max_length = limit if isinstance(limit, int) else inf
    whole_length = min(get_length(loader), max_length)
    yield
    if (resumed_length := min(get_length(loader), max_length)) != whole_length:
        raise StateError(
            f"The checkpoint is from another layout, so its epoch has {resumed_length:,} steps and later ones have "
            f"{whole_length:,}. Lightning keeps one length for all epochs, and would lose samples. Add "
            "streamshard.integrations.lightning.LoaderCheckpoint() to the Trainer's callbacks."
        )


def get_length(loader: Any) -> float:
    """Return `len(loader)`, or as in Lightning infinity if it has none."""
    try:
        return len(loader)
    except TypeError, NotImplementedError:
        return inf
