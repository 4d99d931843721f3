"""Detects ranks of a domain group that read different samples, because of their epoch, settings or a user's stage."""

from collections import Counter
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from xxhash import xxh3_64

from streamshard.distributed.ranks import Rank, has_process_group
from streamshard.distributed.store import get_job_store
from streamshard.domain.group import GroupCoordinates
from streamshard.errors import RankError

_iteration_counts: Counter[str] = Counter()
"""The number of checked iterations in this process, by the group's key prefix."""


class LockstepChecker:
    """Compares the sample ids of a group's ranks during one iteration of a loader. No rank waits for another.

    At each step the first rank to arrive writes a digest to the store, and the other ranks compare theirs with it.
    The first step is not compared, because a single rank may peek at one batch. Later digests include it.
    """

    def __init__(self, coordinates: GroupCoordinates, data_rank: Rank, config_description: str) -> None:
        group_size = coordinates.group_size
        has_peers = (
            group_size > 1 and has_process_group() and dist.get_world_size() == group_size * data_rank.world_size
        )
        store, job_prefix = get_job_store() if has_peers else (None, "")
        self._store: Any = store
        self._group_prefix = f"{job_prefix}/domain/{data_rank.world_size}/{data_rank.rank}"
        self._iteration_prefix = ""
        self._coordinates = coordinates
        self._call_count = 0
        self._config_description = config_description
        self._digest = xxh3_64(config_description.encode())

    def check_step(self, step: int, sample_ids: bytes) -> None:
        """Raise `RankError` if another rank had different sample ids up to this step.

        Call this before yielding each batch, and once more with empty `sample_ids` after the last batch.
        """
        self._call_count += 1
        self._digest.update(sample_ids)
        if self._store is None or self._call_count == 1:
            return
        if self._call_count == 2:
            _iteration_counts[self._group_prefix] += 1
            self._iteration_prefix = f"{self._group_prefix}/{_iteration_counts[self._group_prefix]}"
        key, rank = f"{self._iteration_prefix}/{self._call_count}", self._coordinates.rank
        local_digest = self._digest.hexdigest()
        with suppress(dist.DistError):  # The rank that hosts the store may have exited already.
            stored_value = self._store.compare_set(key, "", f"{rank} {local_digest}").decode()
            first_rank, _, first_digest = stored_value.partition(" ")
            if first_digest != local_digest:
                raise RankError(
                    f"Ranks {first_rank} and {rank} of a domain group have read different samples by step {step:,}; "
                    f"rank {rank} reads {self._config_description}. All ranks of a group must run the same loaders "
                    "with the same epoch and settings. Drop or group samples only by keys, replicated fields and "
                    "global_shape, never by a part's values or size."
                )
            if self._store.add(f"{key}/count", 1) == self._coordinates.group_size:
                self._store.delete_key(key)
                self._store.delete_key(f"{key}/count")
