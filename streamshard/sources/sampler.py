"""Running a torch sampler so that all readers get the same order."""

import copy
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.pipeline.rng import is_main_thread, preserve_rng, seed_global_rng
from streamshard.sources.shard_list import PickledValue
from streamshard.sources.subset import check_indices
from streamshard.tar.table import compute_bounds


class SamplerResult(NamedTuple):
    indices: np.ndarray
    batch_bounds: np.ndarray


class SeededSampler:
    """Runs a sampler so that every rank and worker gets the same result."""

    def __init__(self, sampler: Iterable[Any], dataset_size: int, seed: int) -> None:
        self._sampler, self._dataset_size = sampler, dataset_size
        self._latest: tuple[int, SamplerResult] | None = None
        first_seed = derive_seed(seed, 0, 0, purposes.SAMPLE_ORDER)
        first = self._run(first_seed, 0)
        self.is_batch_sampler = bool(first) and np.ndim(first[0]) > 0
        self.count = len(first)
        """Of indices, or of batches."""
        if not isinstance(sampler, (list, tuple, range, np.ndarray)):
            first_indices = self._convert(first).indices
            if not np.array_equal(self.run(first_seed, 0).indices, first_indices):
                raise ValueError(
                    f"The sampler {type(sampler).__name__} returned two different orders under one seed, so ranks and "
                    "workers would repeat some samples and miss others. Take its random numbers from the global "
                    "generators of random, numpy or torch, or from a generator that it has as an attribute."
                )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sampler": PickledValue(self._sampler)}

    def _run(self, seed: int, epoch: int) -> list[Any]:
        with preserve_rng():
            if is_main_thread():
                seed_global_rng(seed)
            return list(_copy_with_seed(self._sampler, seed, epoch))

    def run(self, seed: int, epoch: int) -> SamplerResult:
        if (latest := self._latest) is None or latest[0] != seed:
            self._latest = latest = seed, self._convert(self._run(seed, epoch))
        return latest[1]

    def _convert(self, items: list[Any]) -> SamplerResult:
        if len(items) != self.count:
            raise ValueError(
                f"The sampler returned {self.count:,} items, then {len(items):,}. Its length must be fixed."
            )
        sizes = np.array([len(batch) for batch in items] if self.is_batch_sampler else [], np.int64)
        indices = np.array([index for batch in items for index in batch] if self.is_batch_sampler else items)
        if not sizes.all():
            raise ValueError("The batch sampler returned an empty batch.")
        if len(indices) and indices.dtype.kind not in "iu":
            raise ValueError(f"A sampler returns positions as whole numbers, and this one returned {indices.dtype}.")
        return SamplerResult(
            check_indices(indices.astype(np.int64), self._dataset_size, "The sampler"), compute_bounds(sizes)
        )


def _copy_with_seed(sampler: Any, seed: int, epoch: int) -> Any:
    """Return a copy that is set to `epoch`, and whose generator attributes start from `seed`."""
    if not hasattr(sampler, "__dict__"):
        return sampler
    sampler = copy.copy(sampler)
    for name, value in list(vars(sampler).items()):
        # torch's samplers use the global generator if theirs is None, and only the main thread may seed that.
        if isinstance(value, torch.Generator) or (name == "generator" and _lacks_generator(sampler)):
            setattr(sampler, name, torch.Generator().manual_seed(seed >> 1))
        elif isinstance(value, np.random.Generator):
            setattr(sampler, name, np.random.default_rng(derive_seed(seed, name)))
        elif isinstance(value, np.random.RandomState):
            setattr(sampler, name, np.random.RandomState(derive_seed(seed, name) >> 32))
        elif isinstance(value, random.Random):
            setattr(sampler, name, random.Random(derive_seed(seed, name)))
        elif name == "sampler" or isinstance(value, torch.utils.data.Sampler):
            setattr(sampler, name, _copy_with_seed(value, seed, epoch))
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    return sampler


def _lacks_generator(sampler: Any) -> bool:
    return sampler.generator is None and type(sampler).__module__.startswith("torch.") and not is_main_thread()
