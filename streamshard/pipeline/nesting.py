"""What a pipeline, stage or shard list knows of its context when user code or another library iterates it."""

import itertools
import os
import secrets
import weakref
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from streamshard.distributed.ranks import Rank, get_global_rank
from streamshard.distributed.store import get_job_seed
from streamshard.order.hashing import derive_seed
from streamshard.pipeline.epochs import get_environment_epoch


class Entropy(NamedTuple):
    """The randomness behind the seeds of unseeded, resampled shard lists."""

    process_seed: int
    job_seed: int | None
    """Shared by all ranks, if they can communicate."""
    creation_number: int

    @staticmethod
    def create() -> Entropy:
        return Entropy(secrets.randbits(63), get_job_seed(), next(_entropy_counter))


class PlanOptions(NamedTuple):
    """What a saved state decides about a pipeline, and about the pipelines that user code runs within it."""

    is_version1: bool = False
    """The epoch began under state version 1, and keeps the order and the default seeds of that."""
    entropy: Entropy | None = None
    """Replaces that of the shard lists."""


_entropy_counter = itertools.count()


class _IterationCounter:
    """Counts the iterations over each object, without keeping it alive or hashing it."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[weakref.ref[Any], int]] = {}
        self.total = itertools.count()

    def count_iteration(self, iterable: object) -> int:
        """Count an iteration, and return how many came before it."""
        reference, count = self._counts.get(id(iterable), (None, 0))
        previous_count = count if reference is not None and reference() is iterable else 0
        self._counts[id(iterable)] = weakref.ref(iterable), previous_count + 1
        return previous_count


@dataclass
class ParentContext:
    """One repetition of the pipeline whose user-defined source or stage is running."""

    epoch: int
    rank: Rank
    worker: int
    worker_count: int
    iteration: tuple[int, ...] = ()
    """All zero in the first repetition of an epoch."""
    stats: Any = None
    options: PlanOptions = field(default_factory=PlanOptions)
    counter: _IterationCounter = field(default_factory=_IterationCounter)

    def derive_iteration_seed(self, iterable: object) -> int:
        """Return 0 for the epoch's first iteration over `iterable`, and then a new seed on which all readers agree."""
        return combine_iteration_seed(*self.iteration, self.counter.count_iteration(iterable))


def combine_iteration_seed(*parts: int) -> int:
    return derive_seed(*parts) if any(parts) else 0


parent_context: ContextVar[ParentContext | None] = ContextVar("parent_context", default=None)
_TOP_LEVEL_COUNTER = _IterationCounter()

# A DataLoader that a stage starts has its own workers, among which the data must be partitioned.
os.register_at_fork(after_in_child=lambda: parent_context.set(None))


def get_worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def get_current_context() -> ParentContext:
    """Return the context of the enclosing pipeline or, outside one, the context from torch and the environment."""
    if (context := parent_context.get()) is not None:
        return context
    epoch = get_environment_epoch() or 0
    return ParentContext(epoch, get_global_rank(), *get_worker_and_count(), counter=_TOP_LEVEL_COUNTER)


def derive_shared_seed(iterable: object) -> int:
    """Return a seed for this iteration over `iterable` that is the same on every rank and worker."""
    context = get_current_context()
    return derive_seed(context.epoch, context.derive_iteration_seed(iterable))


def derive_unique_seed() -> int:
    """Return a seed that no other iteration, rank or worker has."""
    context, info = get_current_context(), get_worker_info()
    # The workers of torch's DataLoader lose their counts, and only their torch seed distinguishes epochs.
    torch_seed = info.seed if info and parent_context.get() is None else 0
    iteration = (*context.iteration, next(context.counter.total))
    return derive_seed(context.epoch, *iteration, context.rank.rank, context.worker, torch_seed)
