"""DataPipeline: a dataset that is a list of stages."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf
from typing import Any, Self, TypeGuard

from torch.utils.data import IterableDataset, get_worker_info

from streamshard.datasets.assemble import assemble
from streamshard.datasets.iterator import DatasetIterator, Iteration
from streamshard.datasets.nested import NestedSource
from streamshard.datasets.plan import Plan
from streamshard.datasets.planned import plan_packing
from streamshard.datasets.snapshot import Snapshot, take_snapshot
from streamshard.datasets.stage_list import StageList
from streamshard.datasets.version1_identity import name_nested_dataset
from streamshard.distributed.ranks import Rank, get_global_rank
from streamshard.integrations.accelerate import create_double_split_error, is_split_by_accelerate
from streamshard.order.hashing import derive_seed
from streamshard.pipeline.context import Context
from streamshard.pipeline.epochs import EpochCounter
from streamshard.pipeline.nesting import Entropy, PlanOptions, get_worker_and_count, parent_context
from streamshard.sources.iterable import IterableSource
from streamshard.sources.source import Source
from streamshard.stages.batch import Batched, Convert
from streamshard.stages.generator import GeneratorStage, PipelineStage
from streamshard.stages.repeat import Looping
from streamshard.stages.shuffle import DetShuffle

_MAX_WRAPPER_DEPTH = 4
_MAX_WRAPPED_LIST_LENGTH = 1000

_worker_iteration_counts: Counter[str] = Counter()
"""Iterations over pipelines that a worker of torch's DataLoader has built itself, by their data."""


class DataPipeline(IterableDataset, StageList, PipelineStage):
    """A source, and then stages.

        DataPipeline(SimpleShardList(urls), split_by_node, tarfile_to_samples(), shuffle(1000), decode(), batched(64))

    Iterate over it, or give it to a `WebLoader`, which also keeps ranks in step and can resume. In torch's
    `DataLoader` it splits correctly; call `set_epoch` there before each epoch.

    Args:
        *stages: A shard list or any iterable, and then built-in stages, functions from iterator to iterator, or objects
            with a method `run`. A list is replaced by its elements, and None is ignored.
    """

    def __init__(self, *stages: Any) -> None:
        flattened = [stage for part in stages for stage in (part if isinstance(part, list) else [part])]
        StageList.__init__(self, [stage for stage in flattened if stage is not None])
        self._epochs = EpochCounter()
        self._entropy: Entropy | None = None
        self._checks_empty = True
        self._share_epoch()

    def _reset(self) -> None:
        self._compiled: tuple[Snapshot, PlanOptions, Plan] | None = None
        self._creator_pid = os.getpid()

    def _derive(self, stages: list[Any]) -> Self:
        derived = super()._derive(stages)
        derived._epochs = self._epochs.derive()
        derived._share_epoch()
        return derived

    def copy(self) -> Self:
        """Return an independent dataset with the same stages, settings and epoch."""
        copied = super().copy()
        copied._epochs = self._epochs.copy()
        copied._share_epoch()
        return copied

    def append(self, f: Any) -> None:
        """Add the stage `f` to this object."""
        super().append(f)
        self._share_epoch()

    def _share_epoch(self) -> None:
        for stage in self._get_stages():
            if isinstance(stage, DetShuffle):
                stage.share_epoch(self._epochs)

    def set_epoch(self, epoch: int) -> None:
        """Set the `epoch` of the iterations from now on. Call it with the same number on every rank."""
        self._epochs.set_epoch(epoch)

    def _get_stages(self) -> list[Any]:
        """Return the stages, including those of a pipeline at the head."""
        head = self.pipeline[0] if self.pipeline else None
        if is_plain_pipeline(head) and head._looping == Looping():
            return head._get_stages() + self.pipeline[1:]
        return list(self.pipeline)

    def compile(
        self,
        options: PlanOptions | None = None,
        loader_stage: Batched | Convert | None = None,
        *,
        looping: Looping | None = None,
        must_emit: bool = False,
    ) -> Plan:
        """Return a new plan of this dataset. It is internal: loaders and mixes call it."""
        options = options or PlanOptions()
        source, stages = self._assemble(options)
        source.explicit_epoch = self._epochs.explicit_epoch
        plan = Plan(
            source,
            stages,
            looping or self._looping,
            options,
            loader_stage,
            has_consumer=loader_stage is not None,
            must_emit=must_emit,
        )
        if options.entropy is None and any(
            isinstance(node.stage, GeneratorStage) for node in plan.root.iterate_nodes()
        ):
            # User code may run unseeded, resampled datasets, whose seeds a state can then reproduce.
            self._entropy = self._entropy or Entropy.create()
            plan.options = options._replace(entropy=self._entropy)
        return plan

    def _assemble(self, options: PlanOptions) -> tuple[Source, list[Any]]:
        stages = self._get_stages()
        if stages and _is_wrapper(stages[0]):
            stages[0] = _Wrapper(stages[0])
        return plan_packing(*assemble(stages, options))

    def _get_cached_plan(self, options: PlanOptions) -> Plan:
        snapshot, cached = take_snapshot(self), self._compiled
        if cached is None or cached[:2] != (snapshot, options):
            self._compiled = cached = snapshot, options, self.compile(options)
        return cached[2]

    def create_source(self, options: PlanOptions) -> Source:
        """Return this dataset as the head of another pipeline. It is internal."""
        return NestedSource(self.compile(options)) if is_plain_pipeline(self) else create_wrapper_source(self, options)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A pipeline has no length of its own. Take len() of its WebLoader, or use with_length.")
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_compiled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share_epoch()

    def __iter__(self) -> Iterator[Any]:
        parent = parent_context.get()
        plan = self._get_cached_plan(PlanOptions() if parent is None else parent.options)
        commit_count = None
        if parent is None:
            context, commit_count = self._create_context(plan)
        else:
            epoch = parent.epoch if self._epochs.explicit_epoch is None else self._epochs.explicit_epoch
            iteration_seed = parent.derive_iteration_seed(self)
            context = plan.create_context(epoch, parent.worker_count, parent.worker, parent.rank, iteration_seed)
            context = replace(context, stats=parent.stats)
        if context.layout.rank_count > 1 and plan.source.explicit_rank and self._is_split_by_accelerate(plan):
            raise create_double_split_error("the dataset has its own rank or mesh")
        return DatasetIterator.create(
            Iteration(plan, context, self.compile, self._epochs, commit_count, self._checks_empty)
        )

    def iterator(self) -> Iterator[Any]:
        """Return an iterator over the output of the stages, for a subclass that overrides `__iter__`."""
        return DataPipeline.__iter__(self)

    def _create_context(self, plan: Plan) -> tuple[Context, float | None]:
        """Return the context outside any pipeline, and the `commit_count` of its `Iteration`."""
        info, (worker, worker_count) = get_worker_info(), get_worker_and_count()
        # Accelerate needs the whole stream, in the same order on every rank.
        rank = Rank() if get_global_rank().world_size > 1 and self._is_split_by_accelerate(plan) else None
        # Ranks that partition the data must agree on the epoch, and here a peek on one rank looks like an iteration.
        is_partitioned = rank is not None or plan.create_context(0, worker_count).layout.rank_count > 1
        is_independent = plan.source.is_infinite or not is_partitioned
        epoch, iteration_seed = self._epochs.get_requested_epoch(), 0
        if info is None:
            context = plan.create_context(self._epochs.count if epoch is None else epoch, 1, rank=rank)
            return context, 2 if is_independent else inf
        previous_count = self._epochs.count_worker_iteration(worker, worker_count)
        if epoch is None:
            iteration_seed = self._derive_worker_iteration_seed(plan, info, previous_count, is_independent)
            epoch = self._epochs.count + (previous_count if is_independent else 0)
        return plan.create_context(epoch, worker_count, worker, rank, iteration_seed), None

    def _is_split_by_accelerate(self, plan: Plan) -> bool:
        has_explicit_rank = plan.source.explicit_rank is not None
        return is_split_by_accelerate(self, lambda wrapper: list(_find_wrapped_datasets(wrapper)), has_explicit_rank)

    def _derive_worker_iteration_seed(self, plan: Plan, info: Any, previous_count: int, is_independent: bool) -> int:
        """Return the seed in a worker of torch's DataLoader if no epoch is set. Warn if the order must repeat."""
        is_built_here = self._creator_pid == os.getpid()
        is_repetition = previous_count == (0 if is_built_here else 1)
        if not is_independent and plan.source.is_shuffled and info.id == 0 and is_repetition:
            warnings.warn(
                "Every epoch has the same order: call dataset.set_epoch(epoch) before each, or use WebLoader.",
                stacklevel=4,
            )
        # Each rank has its own torch seed, and a user's stage may be splitting among the ranks.
        may_split = not plan.source.is_infinite and any(isinstance(stage, GeneratorStage) for stage in plan.stages)
        if not is_built_here or not is_independent or may_split:
            return 0
        # It may be rebuilt for each epoch. Then only torch's seed and this count distinguish the epochs.
        fingerprint = plan.source.compute_fingerprint()
        _worker_iteration_counts[fingerprint] += 1
        return derive_seed(info.seed - info.id, _worker_iteration_counts[fingerprint])


def is_plain_pipeline(value: Any) -> TypeGuard[DataPipeline]:
    """Return whether `value` is a pipeline that runs as its stages say, and not by a subclass's `__iter__`."""
    return isinstance(value, DataPipeline) and type(value).__iter__ is DataPipeline.__iter__


def _is_wrapper(head: Any) -> bool:
    """Return whether `head` is a loader, or a user-defined object that iterates datasets."""
    if hasattr(head, "create_source") or not hasattr(head, "__dict__"):
        return False
    return isinstance(head, StageList) or any(_find_wrapped_datasets(head))


class _Wrapper:
    def __init__(self, iterable: Iterable[Any]) -> None:
        self._iterable = iterable

    def create_source(self, options: PlanOptions) -> Source:
        return create_wrapper_source(self._iterable, options)


def create_wrapper_source(iterable: Any, options: PlanOptions) -> Source:
    """Return the source for a user-defined iterable, with what is known of the datasets that it iterates."""
    source = IterableSource(iterable, may_have_state=not isinstance(iterable, StageList))
    # A subclass may add its stages only when it is iterated.
    plans = [dataset._get_cached_plan(options) for dataset in _find_wrapped_datasets(iterable) if dataset.pipeline]
    if isinstance(iterable, DataPipeline) and plans:
        inner = plans[0].source
        source.splits, source.explicit_rank, source.domain = inner.splits, inner.explicit_rank, inner.domain
        source.is_infinite, source.seed, source.has_default_seed = (
            plans[0].is_infinite,
            inner.seed,
            inner.has_default_seed,
        )
        source.fingerprint = name_nested_dataset(plans[0]) if options.is_version1 else inner.compute_fingerprint()
    if plans and not options.is_version1:
        source.is_shuffled = any(plan.source.is_shuffled for plan in plans)
    return source


def _find_wrapped_datasets(value: Any, depth: int = _MAX_WRAPPER_DEPTH) -> Iterator[DataPipeline]:
    """Yield `value` if it is a dataset, and otherwise the datasets among the attributes of a wrapper."""
    if isinstance(value, DataPipeline):
        yield value
    elif depth and type(value) in (list, tuple) and len(value) <= _MAX_WRAPPED_LIST_LENGTH:
        for element in value:
            yield from _find_wrapped_datasets(element, depth - 1)
    elif depth and isinstance(value, Iterable) and hasattr(value, "__dict__"):
        for attribute in vars(value).values():
            yield from _find_wrapped_datasets(attribute, depth - 1)


class FluidWrapper(DataPipeline):
    """Gives the iterable `initial` the chained methods."""

    def __init__(self, initial: Any) -> None:
        super().__init__()
        self.append(initial)


def with_epoch(dataset: Iterable[Any], length: int) -> DataPipeline:
    """Return `length` items of the iterable `dataset` in each epoch and worker, repeating it as needed."""
    return FluidWrapper(dataset).with_epoch(length)


def with_length(dataset: Iterable[Any], length: int) -> DataPipeline:
    """Return the iterable `dataset` as a pipeline whose `len` is `length`."""
    return FluidWrapper(dataset).with_length(length)
