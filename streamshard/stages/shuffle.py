"""The shuffle buffer. `order.buffer` has its fill policy, and `slot_store` its storage."""

import copy
import random
import weakref
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from streamshard.order import purposes
from streamshard.order.buffer import BufferPolicy
from streamshard.order.hashing import derive_seed
from streamshard.pipeline.chunks import Chunk
from streamshard.pipeline.context import Context
from streamshard.pipeline.epochs import EpochCounter
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.sizes import estimate_size
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Node, Stream
from streamshard.stages.slot_store import SampleStore, SlotStore

_MAX_DRAIN_COUNT = 1024
_CHUNKS_PER_BUFFER = 16
"""A state lists the whole buffer, so a chunk has at least this share of it, for a constant cost per sample."""


class ShuffleStream(Stream["Shuffle"]):
    """The state is the count of emitted samples, and the buffered ones as pending input in their order of arrival."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        if self.stage.max_bytes is not None and context.is_lockstep:
            raise ValueError("Under a domain split, max_bytes would order each rank's parts differently. Leave it out.")
        seed = self.derive_seed(self.stage.purpose, self.stage.seed)
        # The user's generator may be seeded from the clock, so the saved seed wins.
        self._rng_counters = {}
        if self.stage.rng_seed is not None:
            self._rng_counters["rng_seed"] = self.counters.get("rng_seed", self.stage.rng_seed)
            seed = derive_seed(seed, self._rng_counters["rng_seed"])
        self._policy = BufferPolicy(seed, self.stage.size, self.stage.initial, self.counters.get("emitted_count", 0))
        self._store = self.stage.create_store()
        self._sizes: dict[int, int] = {}
        self._byte_count = 0

    def get_counters(self) -> dict[str, Any]:
        return {"emitted_count": self._policy.emitted_count, **self._rng_counters}

    def get_retained_keys(self) -> Sequence[Keys]:
        return (self._store.get_keys(self._policy.get_slots()),)

    def read(self, count: int) -> Chunk | None:
        slots = self._choose_by_count() if self.stage.max_bytes is None else self._choose_by_bytes(count)
        return self._store.pop(slots) if len(slots) else None

    def _choose_by_count(self) -> np.ndarray:
        policy, stage_input, multiple = self._policy, self.get_input(), self.stage.chunk_multiple
        min_count = -(-max(len(policy) // _CHUNKS_PER_BUFFER, 1) // multiple) * multiple
        min_count = min(min_count, self._store.max_chunk_size)
        while (missing_count := policy.count_missing(min_count)) > 0:
            try:
                chunk = stage_input.read(missing_count)
            except Exception as error:
                if not policy.count_ready():
                    raise
                self.deferred_error = error
                return policy.pop_slots(policy.count_ready())
            if chunk is None:
                drain_count = max(min_count, _MAX_DRAIN_COUNT // multiple * multiple)
                return policy.pop_slots(min(len(policy), drain_count, self._store.max_chunk_size))
            policy.add_slots(self._store.add(chunk))
            del chunk
        return policy.pop_slots(min(policy.count_ready() // multiple * multiple, self._store.max_chunk_size))

    def _choose_by_bytes(self, count: int) -> np.ndarray:
        """Add samples one by one, and remove samples whenever the buffer is full by their count or by their size."""
        assert self.stage.max_bytes is not None
        policy, stage_input, chosen = self._policy, self.get_input(), list[int]()
        while len(chosen) < _MAX_DRAIN_COUNT:
            is_full = policy.count_ready() or self._byte_count > self.stage.max_bytes
            if len(policy) and (is_full or (stage_input.is_exhausted and not len(stage_input))):
                chosen.append(policy.pop_any_slot())
                self._byte_count -= self._sizes.pop(chosen[-1])
            elif chosen and (not len(stage_input) or self._store.max_chunk_size <= len(chosen)):
                break
            elif (chunk := stage_input.read(1, 1)) is not None:
                slots = self._store.add(chunk)
                size = self._sizes[int(slots[0])] = estimate_size(self._store.get_items(slots).to_rows()[0])
                self._byte_count += size
                policy.add_slots(slots)
            elif not len(policy):
                break
        return np.array(chosen, np.int64)


class Shuffle(Stage):
    """Mix samples through a buffer, in a new order in each epoch.

    On shuffled, indexed shards the order is already a permutation of the whole dataset, and the buffer is omitted.

    Args:
        bufsize: The number of samples in the full buffer.
        initial: Samples begin to leave when the buffer has this many. By default they wait until it is full.
        rng: Is called once, here, for a seed of this buffer alone. Ranks may have different ones, so the buffer is
            never omitted.
        seed: Is combined with the dataset's seed.
        handler: Has no effect, because shuffling raises no errors.
        max_bytes: Samples also leave whenever the buffer has more bytes than this.
    """

    name = "shuffle"
    stream_type = ShuffleStream
    purpose = purposes.SHUFFLE
    chunk_multiple = 1
    rng_seed: int | None = None

    def __init__(
        self,
        bufsize: int = 1000,
        initial: int | None = None,
        rng: random.Random | None = None,
        seed: int | None = None,
        handler: object = None,
        *,
        max_bytes: float | None = None,
    ) -> None:
        if max_bytes is not None and max_bytes < 1:
            raise ValueError(f"max_bytes={max_bytes} must be at least 1.")
        self.size = int(bufsize)
        self.initial = None if initial is None else int(initial)
        self.max_bytes = max_bytes
        self.seed = None if seed is None else int(seed)
        self.rng_seed = None if rng is None else int(rng.random() * (1 << 53))

    def without_rng(self) -> Shuffle:
        """Return this stage as it ran under state version 1, in which `rng` had no effect."""
        stage = copy.copy(self)
        stage.rng_seed = None
        return stage

    def describe_structure(self) -> str:
        return f"{self.name}({self.size}, initial={self.initial}, max_bytes={self.max_bytes})"

    def create_store(self) -> SlotStore:
        return SampleStore()


class DetShuffle(Shuffle):
    """`shuffle` with the arguments of webdataset's `detshuffle`.

    Args:
        bufsize: The number of samples in the full buffer.
        initial: Samples begin to leave when the buffer has this many. By default they wait until it is full.
        seed: Is combined with the dataset's seed.
        epoch: The number of the previous epoch. Passing or assigning it makes the pipeline's next epoch `epoch + 1`,
            unless `set_epoch` has been called.
    """

    def __init__(self, bufsize: int = 1000, initial: int | None = None, seed: int = 0, epoch: Any = -1) -> None:
        super().__init__(bufsize, initial, seed=seed)
        self.epoch = epoch

    @property
    def bufsize(self) -> int:
        """The number of samples in the full buffer."""
        return self.size

    @bufsize.setter
    def bufsize(self, bufsize: int) -> None:
        self.size = int(bufsize)

    @property
    def epoch(self) -> Any:
        """The number of the latest epoch of the pipelines that have this stage."""
        counters = _epoch_counters.get(self)
        return max(counter.count for counter in counters) - 1 if counters else self._epoch

    @epoch.setter
    def epoch(self, epoch: Any) -> None:
        if not self.overrides_run and not (isinstance(epoch, Integral) and int(epoch) >= -1):
            raise ValueError(f"epoch={epoch!r} must be an integer from -1 on. Call set_epoch on the dataset or loader.")
        self._epoch = epoch
        for counter in _epoch_counters.get(self, ()):
            counter.restart_at(int(epoch) + 1)

    @property
    def overrides_run(self) -> bool:
        """Whether this is a subclass that shuffles by itself, and so counts its own epochs."""
        return type(self).run is not DetShuffle.run

    def share_epoch(self, counter: EpochCounter) -> None:
        """Make `epoch` a view of the `counter` of a pipeline. It is internal."""
        if self.overrides_run:
            return
        counters = _epoch_counters.setdefault(self, weakref.WeakSet())
        if not counters and not counter.count:
            counter.count = int(self._epoch) + 1
        counters.add(counter)

    def run(self, samples: Iterable[Any]) -> Iterator[Any]:
        return Stage.__call__(self, samples)

    def __call__(self, samples: Iterable[Any]) -> Iterator[Any]:
        return self.run(samples)


_epoch_counters: weakref.WeakKeyDictionary[DetShuffle, weakref.WeakSet[EpochCounter]] = weakref.WeakKeyDictionary()
