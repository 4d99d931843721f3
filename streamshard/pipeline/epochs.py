"""Which epoch an iteration belongs to."""

import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
import operator
import os
import weakref
from typing import Any

from torch.utils.data import get_worker_info

from streamshard.children import EPOCH_VARIABLE, get_parent_epoch_variable
from streamshard.order.ids import MAX_WORKERS

_UNSET = -1
_EXPLICIT_EPOCH, _COUNT, _FIRST_WORKER_COUNT = range(3)


def get_environment_epoch() -> int | None:
    # A worker of the fork server has the environment of the server's start.
    text = get_parent_epoch_variable() if get_worker_info() is not None else None
    text = (os.environ.get(EPOCH_VARIABLE, "") if text is None else text).strip()
    if text and not text.isdecimal():
        raise ValueError(f"WDS_EPOCH={text!r} is not an epoch. Set it to a non-negative integer, or unset it.")
    return int(text) if text else None


def check_epoch(epoch: int) -> int:
    if operator.index(epoch) < 0:
        raise ValueError(f"epoch={epoch} must be a non-negative integer.")
    return operator.index(epoch)


class EpochCounter:
    """The epoch of a dataset. `set_epoch` overrides `WDS_EPOCH`, which overrides the count of iterations.

    The values are in shared memory, so that the workers of torch's DataLoader see them, persistent or not. Any other
    process, such as a rank that received the dataset from its launcher, makes a private copy.
    """

    def __init__(self, explicit_epoch: int | None = None, count: int = 0, base: EpochCounter | None = None) -> None:
        self._allocate([_UNSET if explicit_epoch is None else explicit_epoch, count])
        self._base = base
        _counters.add(self)

    def _allocate(self, values: list[int]) -> None:
        self._shared: Any = multiprocessing.sharedctypes.RawArray(ctypes.c_int64, _FIRST_WORKER_COUNT + MAX_WORKERS)
        self._shared[: len(values)], self._owner_pid = values, os.getpid()

    @property
    def _values(self) -> Any:
        if self._owner_pid != os.getpid() and get_worker_info() is None:
            self._allocate(self._snapshot)
        return self._shared

    def take_snapshot(self) -> None:
        """Record the values as a process starts. They may have changed by the time that it copies them."""
        self._snapshot: list[int] = self._values[:]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if multiprocessing.context.get_spawning_popen() is not None:
            self.take_snapshot()
            return EpochCounter, (), vars(self)
        return EpochCounter, (self.explicit_epoch, self.count)

    def copy(self) -> EpochCounter:
        return EpochCounter(self.explicit_epoch, self.count)

    def derive(self) -> EpochCounter:
        """Return the counter of a derived dataset. It advances this one too, so the next derived dataset continues."""
        return EpochCounter(self.explicit_epoch, self.count, self)

    @property
    def explicit_epoch(self) -> int | None:
        return None if self._values[_EXPLICIT_EPOCH] == _UNSET else self._values[_EXPLICIT_EPOCH]

    def set_epoch(self, epoch: int) -> None:
        self._values[_EXPLICIT_EPOCH] = check_epoch(epoch)

    @property
    def count(self) -> int:
        return self._values[_COUNT]

    @count.setter
    def count(self, count: int) -> None:
        self._values[_COUNT] = count
        if self._base is not None and self._base.count < count:
            self._base.count = count

    def restart_at(self, count: int) -> None:
        """Make `count` the next epoch, also in the workers of torch's DataLoader."""
        self._values[_COUNT:] = [count] + [0] * MAX_WORKERS

    def get_requested_epoch(self) -> int | None:
        """Return the epoch from `set_epoch` or `WDS_EPOCH`, if any."""
        return get_environment_epoch() if self.explicit_epoch is None else self.explicit_epoch

    def count_worker_iteration(self, worker: int, worker_count: int) -> int:
        """Count an iteration in a worker of torch's DataLoader, and return how many came before it."""
        index = _get_worker_index(worker, worker_count)
        self._values[index] += 1
        return self._values[index] - 1

    def resume_worker(self, worker: int, worker_count: int, epoch: int) -> None:
        """Make the worker's next iteration the one after `epoch`."""
        self._values[_get_worker_index(worker, worker_count)] = epoch + 1 - self.count


def _take_snapshots() -> None:
    for counter in list(_counters):
        counter.take_snapshot()


_counters: weakref.WeakSet[EpochCounter] = weakref.WeakSet()
os.register_at_fork(before=_take_snapshots)


def _get_worker_index(worker: int, worker_count: int) -> int:
    """Each worker has its own counter, so none needs a lock. So do loaders with other numbers of workers."""
    return _FIRST_WORKER_COUNT + (worker_count * (worker_count - 1) // 2 + worker) % MAX_WORKERS
