"""RandomMix and RoundRobin: datasets that interleave others."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from streamshard.datasets.data_pipeline import DataPipeline, create_wrapper_source, is_plain_pipeline
from streamshard.datasets.nested import MixSource
from streamshard.datasets.plan import Plan
from streamshard.order.mixing import Phase
from streamshard.pipeline.nesting import PlanOptions
from streamshard.sources.indexed import IndexedSource
from streamshard.sources.iterable import IterableSource, SequenceSource, is_sequence
from streamshard.sources.measured import MeasuredSource
from streamshard.sources.source import Source
from streamshard.stages.mix import Unit
from streamshard.stages.repeat import Looping
from streamshard.stages.sample_stage import SampleStage
from streamshard.stages.shuffle import Shuffle
from streamshard.stages.subsample import RandomSample

Probs = Sequence[float] | Mapping[float, Sequence[float]] | None
STOPS = ("first", "all", "never")


@dataclass(frozen=True)
class _MixSettings:
    datasets: tuple[Iterable[Any], ...]
    schedule: list[Phase]
    stop: str
    seed: int | None
    has_jitter: bool
    unit: Unit

    def create_source(self, options: PlanOptions) -> Source:
        compile_dataset = partial(self._compile_dataset, options)
        return MixSource(compile_dataset, self.schedule, self.stop, self.seed, self.has_jitter, self.unit)

    def _compile_dataset(self, options: PlanOptions, index: int) -> Plan:
        plan = self._compile_part(self.datasets[index], options)
        if isinstance(self.unit, str):
            stages = plan.stages[: plan.repeated_stage_count]
            keeps_keys = all(isinstance(stage, (SampleStage, Shuffle, RandomSample)) for stage in stages)
            if type(plan.source) is not IndexedSource or not keeps_keys or any(stage.regroups for stage in stages):
                raise ValueError(
                    f"unit={self.unit!r} is a metadata column, so dataset {index} must read indexed shards, with only "
                    "stages that map, drop or shuffle single samples. Otherwise pass a function of the sample as unit."
                )
            plan.source = MeasuredSource(plan.source, self.unit)
            plan.discard_root()
        return plan

    def _compile_part(self, dataset: Any, options: PlanOptions) -> Plan:
        is_repeated = self.stop == "never"
        if is_plain_pipeline(dataset):
            return dataset.compile(options, looping=Looping(None) if is_repeated else None, must_emit=is_repeated)
        source: Source
        if is_sequence(dataset) and not options.is_version1:
            source = SequenceSource(dataset, is_partitioned=True)
        else:
            source = create_wrapper_source(dataset, options)
            assert isinstance(source, IterableSource)
            source.inherits_iteration = not is_repeated
        return Plan(source, [], Looping(None if is_repeated else 1), options, must_emit=is_repeated)


def _create_schedule(probs: Probs, dataset_count: int) -> list[Phase]:
    weights_by_start: Mapping[float, Any]
    weights_by_start = probs if isinstance(probs, Mapping) else {0: np.ones(dataset_count) if probs is None else probs}
    if min(weights_by_start, default=None) != 0 or not np.isfinite(list(map(float, weights_by_start))).all():
        raise ValueError(f"The keys of probs are {list(weights_by_start)}. They must be finite amounts from 0 on.")
    schedule = []
    for start in sorted(weights_by_start):
        weights = np.asarray(weights_by_start[start], float)
        is_valid = weights.shape == (dataset_count,) and np.isfinite(weights).all() and (weights >= 0).all()
        if not is_valid or not weights.sum():
            raise ValueError(f"{dataset_count} datasets need as many weights, none negative and not all zero.")
        schedule.append(Phase(float(start), (weights / weights.sum()).tolist()))
    return schedule


@dataclass
class _MixArguments:
    """The head of a mix's pipeline. It refers to the caller's lists, which may change between iterations."""

    datasets: Sequence[Iterable[Any]]
    probs: Probs
    stop: str
    seed: int | None
    has_jitter: bool
    unit: Unit

    def create_settings(self) -> _MixSettings:
        schedule = _create_schedule(self.probs, len(self.datasets))
        return _MixSettings(tuple(self.datasets), schedule, self.stop, self.seed, self.has_jitter, self.unit)

    def create_source(self, options: PlanOptions) -> Source:
        return self.create_settings().create_source(options)


class RandomMix(DataPipeline):
    """The samples of several datasets in given proportions, in a seeded order.

        RandomMix([web, code], [0.8, 0.2], unit="npy.length", stop="never")
        RandomMix([web, code], {0: [0.8, 0.2], 1e9: [0.5, 0.5]}, unit=count_tokens, stop="never")

    In any stretch of a worker's samples, each dataset is within a few samples of its share. A loader's state also loads
    into a mix with other weights, or with more datasets at the end of the list. Changes to `datasets`, `probs` and
    `longest`, or to the lists that were passed, apply from the next iteration on.

    Args:
        datasets: The datasets. A list, range or array among them is partitioned like the others.
        probs: The weight of each dataset; by default they are equal. A dict maps an amount, which all ranks and workers
            together have taken from the mix, to the weights from there on. Its first key is 0.
        longest: True means `stop="all"`.
        unit: What the weights and the amounts count: a metadata column, or a deterministic function from a sample to a
            number. By default they count samples.
        stop: What a worker does when a dataset ends. "first", the default, stops that worker. "all" continues with the
            others, so that every sample comes once. "never" repeats that dataset, so the mix is infinite.
        seed: Seeds the interleaving and the later stages. By default it is derived from the datasets.
    """

    _has_jitter = True

    def __init__(
        self,
        datasets: Sequence[Iterable[Any]],
        probs: Probs = None,
        longest: bool = False,
        *,
        unit: Unit = None,
        stop: str | None = None,
        seed: int | None = None,
    ) -> None:
        stop = stop or ("all" if longest else "first")
        if stop not in STOPS:
            raise ValueError(f"stop={stop!r} is not one of {', '.join(map(repr, STOPS))}.")
        if not (unit is None or isinstance(unit, str) or callable(unit)):
            raise TypeError(f"unit={unit!r} must be the name of a metadata column, or a function of the sample.")
        datasets = datasets if isinstance(datasets, list) else list(datasets)
        self._arguments = _MixArguments(datasets, probs, stop, seed, self._has_jitter, unit)
        self._arguments.create_settings()  # Invalid weights raise here.
        super().__init__(self._arguments)

    def copy(self) -> Self:
        """Return an independent dataset with the same stages, settings and epoch."""
        copied = super().copy()
        arguments = replace(self._arguments, datasets=list(self.datasets), probs=copy.deepcopy(self.probs))
        copied.pipeline[0] = copied._arguments = arguments
        return copied

    @property
    def datasets(self) -> Sequence[Iterable[Any]]:
        """The list of datasets."""
        return self._arguments.datasets

    @datasets.setter
    def datasets(self, datasets: Sequence[Iterable[Any]]) -> None:
        self._arguments.datasets = datasets

    @property
    def probs(self) -> Probs:
        """The weights, as they were passed or assigned."""
        return self._arguments.probs

    @probs.setter
    def probs(self, probs: Probs) -> None:
        self._arguments.probs = probs

    @property
    def longest(self) -> bool:
        """Whether `stop` is "all"."""
        return self._arguments.stop == "all"

    @longest.setter
    def longest(self, longest: bool) -> None:
        if longest != self.longest:
            self._arguments.stop = "all" if longest else "first"


class RoundRobin(RandomMix):
    """One sample of each dataset in turn.

    Args:
        datasets: The datasets.
        longest: True means `stop="all"`.
        stop: What a worker does when a dataset ends. See `RandomMix`.
    """

    _has_jitter = False

    def __init__(self, datasets: Sequence[Iterable[Any]], longest: bool = False, *, stop: str | None = None) -> None:
        super().__init__(datasets, None, longest, stop=stop)
