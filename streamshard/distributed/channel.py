"""Messages between ranks, through the key-value store of torch.distributed.

Unlike a collective, the store tolerates a rank that peeks at a batch alone or leaves a loop early, and it cannot
interleave with the model's collectives. Waits poll, because a blocking call would occupy the shared connection.
"""

import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from streamshard.distributed.ranks import Rank, has_process_group
from streamshard.distributed.store import get_job_store
from streamshard.errors import RankError

_MAX_VALUE_BYTES = 4 << 20
"""The store rejects values over 8 MB."""
POLL_GRACE_SECONDS = 0.05
"""A wait checks for errors only after this time."""
_MAX_POLL_INTERVAL_SECONDS = 0.05
_CONFLICT_CHECK_SECONDS = 5
_WARNING_SECONDS = 30
_SINGLE_RANK_REMEDY = 'A loader that only some ranks run needs split="none".'


class PeerLeft(Exception):
    """Another rank has left the iteration, or this channel was cancelled."""


@dataclass
class _ProcessRecord:
    """What this process has written to one store. Every rank counts in the same way, so all use the same keys."""

    store: Any
    prefix: str
    replica_numbers: dict[Rank, int] = field(default_factory=dict)
    iteration_counts: Counter[str] = field(default_factory=Counter)
    latest_configs: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each group of ranks, the sequence number and the config of the latest committed iteration."""
    posted_messages: dict[str, str] = field(default_factory=dict)
    """Messages of uncommitted iterations, which the next iteration with that config must not post again."""
    announced_configs: set[str] = field(default_factory=set)
    owners: dict[str, list[object]] = field(default_factory=dict)


_record: _ProcessRecord | None = None


def can_communicate(rank: Rank) -> bool:
    return rank.world_size > 1 and has_process_group() and dist.get_world_size() % rank.world_size == 0


def _get_record() -> _ProcessRecord:
    global _record
    store, prefix = get_job_store()
    if _record is None or (_record.store, _record.prefix) != (store, prefix):
        _record = _ProcessRecord(store, prefix)
    return _record


class Channel:
    """One iteration's connection to the same iteration on the other data-parallel ranks.

    Until `commit`, the iteration may be a peek. The next channel with the same `config` then uses the same keys, so
    every operation before `commit` can be repeated.

    Args:
        rank: This rank.
        config: Describes what the iteration reads. It must be equal on all ranks.
        timeout: The seconds after which a wait raises RankError.
        owner: Distinguishes loaders that read the same data at the same time.
    """

    def __init__(self, rank: Rank, config: str, timeout: float, owner: object = None) -> None:
        self._record = record = _get_record()
        self._store, self._timeout, self._owner = record.store, timeout, owner
        self.rank, self.rank_count, self.config = rank.rank, rank.world_size, config
        self._group = f"{record.prefix}/{self.rank_count}/{self._get_replica_name(rank)}"
        self._owners = record.owners.setdefault(f"{self._group}/{config}", [])
        if owner not in self._owners:
            self._owners.append(owner)
        self._series = f"{self._group}/{config}/{self._owners.index(owner)}"
        self._iteration = record.iteration_counts[self._series]
        self.prefix = f"{self._series}/{self._iteration}"
        self._is_superseded = False
        self._sequence_key: str | None = None
        """Set by `commit`."""
        self._keys_by_step: dict[int, list[str]] = {}
        self.cancelled = threading.Event()

    def _get_replica_name(self, rank: Rank) -> str:
        """Processes with the same rank have the same samples, so each may pair with any process of each other rank."""
        if rank.replica is not None or dist.get_world_size() == rank.world_size:
            return str(rank.replica or 0)
        if rank not in self._record.replica_numbers:
            key = f"{self._record.prefix}/{self.rank_count}/replicas/{rank.rank}"
            self._record.replica_numbers[rank] = self._store.add(key, 1) - 1
        return f"any-{self._record.replica_numbers[rank]}"

    def commit(self) -> None:
        """Declare that this iteration is not a peek. Raise RankError if another rank has begun a different one."""
        if self._sequence_key is not None:
            return
        self._is_superseded = self._record.iteration_counts[self._series] != self._iteration
        self.count_iteration()
        sequence_number = self._get_sequence_number()
        self._record.latest_configs[self._group] = sequence_number, self.config
        self._sequence_key = key = f"{self._group}/sequence/{sequence_number}"
        with suppress(dist.DistError):  # The store's host may have finished already.
            self._compare_config(self._store.compare_set(key, "", f"{self.rank} {self.config}"), key)

    def count_iteration(self) -> None:
        """Give the next channel with this config its own keys."""
        self._record.iteration_counts[self._series] += 1

    def _get_sequence_number(self) -> int:
        sequence_number, config = self._record.latest_configs.get(self._group, (0, ""))
        return sequence_number + (config != self.config)

    def _compare_config(self, first_entry: bytes, sequence_key: str) -> None:
        first_rank, _, config = first_entry.decode().partition(" ")
        if config != self.config:
            message = (
                f"The ranks disagree, and their shares would overlap: rank {first_rank} reads {config}, and rank "
                f"{self.rank} reads {self.config}. Give all the same shards, seed, batch size and workers, and call "
                f"set_epoch on all. {_SINGLE_RANK_REMEDY}"
            )
            self._store.set(f"{sequence_key}/conflict", message)
            raise RankError(message)

    def check_conflict(self) -> None:
        """Raise RankError if another rank has found that it disagrees with this one."""
        with suppress(dist.DistError):
            if self._sequence_key is not None and self._store.check([f"{self._sequence_key}/conflict"]):
                raise RankError(self._store.get(f"{self._sequence_key}/conflict").decode())

    def announce(self) -> None:
        """Record that this rank has begun to read with this config."""
        key = f"{self._group}/{self.config}/readers"
        if key not in self._record.announced_configs:
            self._record.announced_configs.add(key)
            with suppress(dist.DistError):
                if self._store.add(key, 1) == self.rank_count:
                    self._store.set(f"{key}/all", "1")

    def wait_for_announcements(self) -> None:
        """Wait until every rank has begun to read, because this rank's share alone is not the whole epoch."""
        activity = f"to begin this loader, of whose samples this rank has read only its share. {_SINGLE_RANK_REMEDY}"
        with suppress(dist.DistError, PeerLeft):
            self._wait(f"{self._group}/{self.config}/readers/all", activity, warns=True)

    def close(self, *, has_left_early: bool) -> None:
        if self._owner in self._owners:
            self._owners.remove(self._owner)
        if not self._owners:
            self._record.owners.pop(f"{self._group}/{self.config}", None)
        if self._sequence_key is None:
            return
        for key in [key for key in self._record.posted_messages if key.startswith(self.prefix + "/")]:
            del self._record.posted_messages[key]
        if has_left_early:
            with suppress(dist.DistError):
                self._store.set(f"{self.prefix}/left/{self.rank}", "1")
                self._store.set(f"{self.prefix}/left", "1")

    def post(self, step: int, name: str, message: str) -> None:
        """Contribute this rank's `message`, which may be empty, to the `gather` with the same `step` and `name`."""
        if self._is_superseded:
            raise RankError(
                f"Rank {self.rank} runs two iterations of one loader side by side, both over {self.config}, and the "
                "other ranks cannot distinguish them. Make a second WebLoader for the second iteration."
            )
        key = f"{self.prefix}/{step}/{name}"
        self._keys_by_step.setdefault(step, []).extend(f"{key}/{suffix}" for suffix in ("messages", "count", "all"))
        if key in self._record.posted_messages:
            if self._record.posted_messages[key] != message:
                raise RankError(
                    f"Rank {self.rank} has peeked at {self.config}, and now finds other samples there. "
                    'Give the loader that is peeked at another seed, or split="none".'
                )
            return
        if self._sequence_key is None:
            self._record.posted_messages[key] = message
        obsolete_keys = [key for old in list(self._keys_by_step) if old < step for key in self._keys_by_step.pop(old)]
        with self._translate_store_errors():
            self._store.append(f"{key}/messages", f"{self.rank}:{message};")
            if self._store.add(f"{key}/count", 1) == self.rank_count:
                entries = [
                    entry for entry in self._store.get(f"{key}/messages").split(b";") if not entry.endswith(b":")
                ]
                self._store.set(f"{key}/all", b";".join(entries) + b";")
                for obsolete_key in obsolete_keys:  # Every rank has passed those steps, so none can repeat them.
                    self._store.delete_key(obsolete_key)

    def gather(self, step: int, name: str, activity: str) -> dict[int, str]:
        """Return the non-empty messages by rank, once every rank has posted."""
        key = f"{self.prefix}/{step}/{name}"

        def find_missing_ranks() -> list[int]:
            posted = _parse_messages(self._store.get(f"{key}/messages"))
            return [rank for rank in range(self.rank_count) if rank not in posted]

        with self._translate_store_errors():
            self._wait(f"{key}/all", activity, find_missing_ranks)
            return _parse_messages(self._store.get(f"{key}/all"))

    def send(self, step: int, target: int, data: bytes) -> None:
        key = f"{self.prefix}/{step}/{self.rank}>{target}"
        with self._translate_store_errors():
            for start in range(0, len(data), _MAX_VALUE_BYTES):
                self._store.set(f"{key}/{start}", data[start : start + _MAX_VALUE_BYTES])
            self._store.set(key, str(len(data)))

    def receive(self, step: int, source: int) -> bytes:
        key = f"{self.prefix}/{step}/{source}>{self.rank}"
        with self._translate_store_errors():
            # If a third rank leaves, the source still sends these samples and counts them as consumed.
            self._wait(key, f"to send samples for step {step:,}", lambda: [source], left_suffix=f"/{source}")
            part_keys = [f"{key}/{start}" for start in range(0, int(self._store.get(key)), _MAX_VALUE_BYTES)]
            data = b"".join([self._store.get(part_key) for part_key in part_keys])
            self._delete_if_committed([key, *part_keys])
        return data

    def finish(self) -> None:
        """Call it after the last exchange. The first process may host the store, and must outlast the others' use."""
        keys = [f"{self.prefix}/finished/{rank}" for rank in range(self.rank_count)]
        with self._translate_store_errors():
            if dist.get_rank() != 0:
                self._store.set(keys[self.rank], "1")
                return
            for rank, key in enumerate(keys):
                if rank != self.rank:
                    with suppress(PeerLeft):
                        self._wait(key, "to finish the epoch", lambda rank=rank: [rank])  # type: ignore[misc]
            self._delete_if_committed(keys)

    def _delete_if_committed(self, keys: list[str]) -> None:
        for key in () if self._sequence_key is None else keys:
            self._store.delete_key(key)

    @contextmanager
    def _translate_store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise RankError(
                f"Rank {self.rank} has lost the store, most likely because its host has died: {error}"
            ) from error

    def _wait(
        self,
        key: str,
        activity: str,
        find_missing_ranks: Callable[[], list[int]] = list,
        *,
        left_suffix: str = "",
        warns: bool = False,
    ) -> None:
        start = time.monotonic()
        while not self._store.check([key]):
            elapsed = time.monotonic() - start
            if elapsed > POLL_GRACE_SECONDS:
                self._check_configs(elapsed)
                has_left = self.cancelled.is_set() or self._store.check([f"{self.prefix}/left{left_suffix}"])
                # A rank sets its keys before it leaves, so the key may have arrived since the last check.
                if has_left and not self._store.check([key]):
                    raise PeerLeft
            if elapsed > self._timeout or (warns and elapsed > _WARNING_SECONDS):
                ranks = find_missing_ranks()
                listed = f"rank {', '.join(map(str, ranks[:16]))}{'...' if len(ranks) > 16 else ''}"
                message = (
                    f"Rank {self.rank} has waited {elapsed:,.0f} s for {listed if ranks else 'the others'} {activity}"
                )
                if elapsed > self._timeout:
                    raise RankError(
                        f"{message.rstrip('.')}. It reads {self.config}. Every rank must run this loader with the same "
                        "epoch and data. If they are only slow, raise sync_timeout."
                    )
                warnings.warn(message, stacklevel=2)
                warns = False
            time.sleep(min(max(elapsed / 10, 5e-5), _MAX_POLL_INTERVAL_SECONDS))

    def _check_configs(self, elapsed: float) -> None:
        self.check_conflict()
        # The background thread of a peek may outlive the epoch that it belongs to.
        is_main_thread = threading.current_thread() is threading.main_thread()
        if self._sequence_key is None and elapsed > _CONFLICT_CHECK_SECONDS and is_main_thread:
            key = f"{self._group}/sequence/{self._get_sequence_number()}"
            if self._store.check([key]):
                self._compare_config(self._store.get(key), key)


def _parse_messages(data: bytes) -> dict[int, str]:
    entries = (entry.partition(":") for entry in data.decode().split(";") if entry)
    return {int(rank): message for rank, _, message in entries}
