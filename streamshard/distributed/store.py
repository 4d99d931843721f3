"""The key-value store of torch.distributed, and the prefix in it that belongs to this run of the job."""

import os
import secrets
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from streamshard.distributed.ranks import has_process_group


def get_job_store() -> tuple[Any, str]:
    """Return the store, and the prefix of this run's keys."""
    store = dist.distributed_c10d._get_default_store()
    return store, _get_run_prefix(store)


def get_job_seed() -> int | None:
    """Return a random seed that all ranks of this run share, or None if they cannot communicate."""
    # A forked worker has a copy of its parent's connection, which it must not use.
    if not has_process_group() or get_worker_info() is not None:
        return None
    return _get_shared_seed(*get_job_store())


@lru_cache(maxsize=1)
def _get_shared_seed(store: Any, prefix: str) -> int | None:
    with suppress(dist.DistError):  # The store's host may have finished already.
        return int(store.compare_set(f"{prefix}/seed", "", str(secrets.randbits(63))))
    return None


@lru_cache(maxsize=1)
def _get_run_prefix(store: Any) -> str:
    """torchrun keeps its store when it restarts a job, with all keys of the previous run.

    Its restart count is valid on one node only: a node that restarts because another has failed does not count. So
    each rank also registers, and a rank that finds itself registered already begins the next run.
    """
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if os.environ.get("GROUP_WORLD_SIZE") == "1" else "0"
    job, run = f"streamshard/{dist.get_world_size()}/{restarts}", 0
    with suppress(dist.DistError):  # The store's host may have finished already.
        run = int(store.compare_set(job, "", "0"))
        while store.add(f"{job}/{run}/registered/{dist.get_rank()}", 1) > 1:
            run = int(store.compare_set(job, str(run), str(run + 1)))
    return f"{job}/{run}"
