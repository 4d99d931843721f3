"""Partitioning the positions of an epoch among its readers, in equal shares."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

INFINITE = 1 << 62
"""The number of positions in an epoch that samples with replacement."""


class Reader(NamedTuple):
    """One worker of one data-parallel rank."""

    rank: int = 0
    worker: int = 0


@dataclass(frozen=True)
class Layout:
    rank_count: int = 1
    worker_count: int = 1
    batch_size: int = 1
    """The workers of a rank take this many samples in turn."""

    @property
    def reader_count(self) -> int:
        return self.rank_count * self.worker_count

    @property
    def last_reader(self) -> Reader:
        return Reader(self.rank_count - 1, self.worker_count - 1)

    def iterate_readers(self) -> Iterator[Reader]:
        return (Reader(rank, worker) for rank in range(self.rank_count) for worker in range(self.worker_count))

    def get_reader_index(self, reader: Reader) -> int:
        return reader.rank * self.worker_count + reader.worker

    def count_rank_share(self, total: int, rank: int) -> int:
        return total // self.rank_count + (rank < total % self.rank_count)

    def count_worker_share(self, count: int, worker: int) -> int:
        """Return how many of a rank's first `count` samples come from `worker`."""
        round_count, remainder = divmod(count, self.worker_count * self.batch_size)
        return round_count * self.batch_size + min(max(remainder - worker * self.batch_size, 0), self.batch_size)


@dataclass(frozen=True)
class Blocks:
    """Each reader takes a contiguous range of positions, and interleaves blocks of `length` neighbours."""

    length: int
    interleave_count: int


@dataclass(frozen=True)
class Partitioning:
    """Assigns each position in range(total) to a reader.

    Without `blocks`, position p goes to rank p mod rank_count, which makes global batches the same on any layout.
    A reader's samples are numbered twice: by *ordinal*, the order in which it yields them, and by *slot*, the
    order of their positions. The two differ only within a window of blocks.
    """

    total: int
    layout: Layout
    blocks: Blocks | None = None

    def count_samples(self, reader: Reader) -> int:
        return self.layout.count_worker_share(self.layout.count_rank_share(self.total, reader.rank), reader.worker)

    def compute_window_size(self, reader: Reader) -> int:
        """Return how many of the reader's ordinals make a window. Windows are equalized, so that none is short."""
        if self.blocks is None:
            return 1
        count = max(self.count_samples(reader), 1)
        window_count = max(round(count / (self.blocks.length * self.blocks.interleave_count)), 1)
        return -(-count // window_count)

    def compute_slots(self, reader: Reader, ordinals: np.ndarray) -> np.ndarray:
        if self.blocks is None or self.blocks.length == 1 or len(ordinals) == 0:
            return ordinals
        window_size, count = self.compute_window_size(reader), self.count_samples(reader)
        offsets = ordinals % window_size
        interleaved = _interleave_blocks(window_size, self.blocks.length)[offsets]
        last_start = count // window_size * window_size
        if ordinals.max() >= last_start:
            is_in_last = ordinals >= last_start
            interleaved[is_in_last] = _interleave_blocks(count - last_start, self.blocks.length)[offsets[is_in_last]]
        return ordinals - offsets + interleaved

    def compute_positions(self, reader: Reader, slots: np.ndarray) -> np.ndarray:
        layout = self.layout
        if self.blocks is not None:
            preceding_count = sum(self.count_samples(Reader(reader.rank, worker)) for worker in range(reader.worker))
            return slots + (self.compute_rank_start(reader.rank) + preceding_count)
        rounds, offsets = np.divmod(slots, layout.batch_size)
        rank_ordinals = (rounds * layout.worker_count + reader.worker) * layout.batch_size + offsets
        return rank_ordinals * layout.rank_count + reader.rank

    def compute_rank_start(self, rank: int) -> int:
        """Return how many positions the ranks before `rank` take."""
        share, remainder = divmod(self.total, self.layout.rank_count)
        return rank * share + min(rank, remainder)


@lru_cache(4)
def _interleave_blocks(size: int, length: int) -> np.ndarray:
    """Return the first index of every block in range(size), then the second of every block, and so on."""
    return np.argsort(np.arange(size) % length, kind="stable")
