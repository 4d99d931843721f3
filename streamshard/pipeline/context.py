"""The immutable settings of one reader in one epoch, as a stage sees them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamshard.distributed.ranks import Rank
from streamshard.order.partitioning import Layout, Reader
from streamshard.pipeline.keys import create_origin
from streamshard.pipeline.nesting import PlanOptions
from streamshard.pipeline.state import LayoutSegment
from streamshard.pipeline.stats import Stats
from streamshard.tar.sidecars import DeclaredCounts

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]


@dataclass(frozen=True)
class Context:
    epoch: int = 0
    rank: Rank = field(default_factory=Rank)
    layout: Layout = field(default_factory=Layout)
    """The readers among which the data is partitioned. It has one rank if every rank reads everything."""
    reader: Reader = field(default_factory=Reader)
    seed: int = 0
    order_epoch: int = 0
    """The epoch that orders the data: 0 where `with_epoch` continues through one infinite stream."""
    repetition: int = 0
    """How often `repeat` or `with_epoch` has traversed the source in this epoch."""
    iteration: tuple[int, ...] = ()
    """Distinguishes the iterations that another pipeline makes over this one within an epoch."""
    iteration_seed: int = 0
    """The hash of `iteration`, or 0 in the first."""
    path: str = ""
    """Identifies a dataset that is nested in others, by its index at each level."""

    options: PlanOptions = field(default_factory=PlanOptions)
    history: tuple[LayoutSegment, ...] = ()
    item_limit: int | None = None
    """Replaces the dataset's `with_epoch` in an epoch that began on another layout."""

    is_infinite: bool = False
    is_truncated: bool = False
    """The epoch ends after a number of steps, most likely in the middle of a shard."""
    is_lockstep: bool = False
    """Other ranks have other parts of the same samples, so nothing may depend on the size or values of a part."""
    is_replicated: bool = False
    """This reader's partition was empty, so it reads the whole dataset."""
    requires_counts: bool = False
    """The loader has computed its steps from the number of samples."""
    declared_counts: DeclaredCounts | None = None
    """Sample counts from sidecar files that the loader relies on."""

    reserved_batch_count: int | None = None
    """How many full batches the last batching leaves uncollated, beside its short last one. None collates all."""
    keeps_short_batch: bool = False
    """A rebatcher follows, to which `partial=False` applies instead."""
    allocate: Allocate = np.empty
    """Allocates the arrays of the last batching."""
    stats: Stats = field(default_factory=Stats)
    report_shard: Callable[[str], Any] | None = None
    """Is called with the URL of a shard before the reader may block on it."""

    @property
    def origin(self) -> int:
        return create_origin(len(self.history), self.rank.rank)
