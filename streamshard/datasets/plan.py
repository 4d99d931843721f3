"""A compiled pipeline: its tree of stages, and what can be known of it without running it."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from streamshard.datasets.assemble import UserSplitter
from streamshard.distributed.ranks import Rank, get_global_rank
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.order.partitioning import Layout, Partitioning, Reader
from streamshard.pipeline.context import Context
from streamshard.pipeline.nesting import ParentContext, PlanOptions, combine_iteration_seed
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import INITIAL_STATE, SourceLayout, State, wrap_state
from streamshard.pipeline.stats import Stats
from streamshard.pipeline.stream import Node, SeedScope
from streamshard.sources.batch_sampler import BatchSamplerSource, SampledBatches
from streamshard.sources.source import Source
from streamshard.stages.batch import Batched, Batcher, Collate, Convert, SingleItems
from streamshard.stages.collate import default_collation_fn
from streamshard.stages.generator import GeneratorStage
from streamshard.stages.mix import Mix
from streamshard.stages.repeat import Looping, Repeat
from streamshard.stages.sample_stage import FusedStages, SampleStage
from streamshard.stages.shuffle import Shuffle
from streamshard.stages.subsample import split_by_node, split_by_worker

ScopedStage = tuple[Stage, SeedScope]


class Plan:
    """`loader_stage` is the loader's batching or conversion, which comes after any looping.

    With `has_consumer`, the last batching is one whose last samples a loader can collate. `must_emit` says that a
    mix relies on an infinite stream from every reader.
    """

    def __init__(
        self,
        source: Source,
        stages: list[Stage],
        looping: Looping,
        options: PlanOptions,
        loader_stage: Batched | Convert | None = None,
        *,
        has_consumer: bool = False,
        must_emit: bool = False,
    ) -> None:
        self.source, self.looping, self.options = source, looping, options
        self._has_consumer, self._must_emit = has_consumer, must_emit
        stages, outer_stages = list(stages), list[Stage]([loader_stage] if loader_stage else [])
        if isinstance(source, BatchSamplerSource):
            stages, outer_stages = _insert_sampled_batches(stages, outer_stages)
        self.batcher_index = _find_last_batcher(stages, outer_stages)
        if self.batcher_index == len(stages) and not (outer_stages and isinstance(outer_stages[0], Batched)):
            outer_stages.insert(0, SingleItems())
        self.stages = stages + outer_stages
        self.repeated_stage_count = len(stages)
        batcher = self.stages[self.batcher_index]
        assert isinstance(batcher, Batcher)
        is_regrouped = batcher.size is None or any(
            isinstance(stage, Batched) for index, stage in enumerate(self.stages) if index != self.batcher_index
        )
        self.batcher = self.stages[self.batcher_index] = batcher.as_last()
        self.keeps_all = not is_regrouped and not any(stage.changes_count for stage in self.stages)
        """Every sample that is read reaches a batch of a fixed size."""
        self.is_counted = self.keeps_all and source.total is not None

    @cached_property
    def root(self) -> Node:
        scoped = [(stage, self.get_scope(index)) for index, stage in enumerate(self.stages)]
        inner, outer = scoped[: self.repeated_stage_count], scoped[self.repeated_stage_count :]
        if self.is_looped:
            must_emit = self.is_bounded or self._must_emit
            repeat = Repeat(
                self.looping, is_shuffled=self.source.is_shuffled, continues=self.continues, must_emit=must_emit
            )
            inner.append((repeat, SeedScope()))
        return build_chain(self.source.create_node(self.get_scope(-1)), inner + outer if self._has_consumer else inner)

    def discard_root(self) -> None:
        """Let the tree be built again, after a change to the stages or the source."""
        vars(self).pop("root", None)

    def get_scope(self, index: int) -> SeedScope:
        """Return the scope of a stage, or for -1 of the source."""
        later_stages = self.stages[index + 1 :]
        has_seed = index >= 0 and self.stages[index].seed is not None
        user_may_split = any(isinstance(stage, GeneratorStage if has_seed else UserSplitter) for stage in later_stages)
        return SeedScope(
            index, split_by_node in later_stages or user_may_split, split_by_worker in later_stages or user_may_split
        )

    def get_tail_stages(self) -> list[tuple[SampleStage, SeedScope]]:
        """Return the stages that turn a group of the last samples into a batch."""
        stages: list[Any] = [Collate(self.batcher), *self.stages[self.batcher_index + 1 :]]
        return [(stage, self.get_scope(index)) for index, stage in enumerate(stages, self.batcher_index)]

    def iterate_plans(self) -> Iterator[Plan]:
        """Yield this plan, and then those of the datasets that it mixes."""
        yield self
        for part in self._parts:
            yield from part.iterate_plans()

    @property
    def _parts(self) -> Sequence[Any]:
        return self.source.parts if isinstance(self.source, Mix) else ()

    @property
    def is_looped(self) -> bool:
        return self.looping != Looping()

    @property
    def is_infinite(self) -> bool:
        return self.looping.limit is None and (self.looping.repetition_count is None or self.source.is_infinite)

    @property
    def is_bounded(self) -> bool:
        """Whether every reader emits exactly `limit` items."""
        return self.looping.limit is not None and (self.looping.repetition_count is None or self.source.is_infinite)

    @property
    def user_code_sees_batches(self) -> bool:
        return any(stage.calls_user_code for stage, _ in self.get_tail_stages())

    @property
    def batches_in_dataset(self) -> bool:
        return self.batcher_index < self.repeated_stage_count

    @property
    def item_size(self) -> int:
        """How many samples make a full item of the dataset."""
        return (self.batcher.size or 1) if self.batches_in_dataset else 1

    @property
    def items_per_step(self) -> int:
        return 1 if self.batches_in_dataset else self.batcher.size or 1

    @property
    def _is_positional(self) -> bool:
        has_buffer = any(isinstance(stage, Shuffle) for stage in self.stages)
        return self.is_counted and not has_buffer and (not self.is_looped or self.is_bounded or self.is_infinite)

    @property
    def continues(self) -> bool:
        """Whether the epochs of `with_epoch` follow one another through one stream. Otherwise each has a new order."""
        is_seekable = self._is_positional and not self.source.is_infinite
        return self.is_bounded and (is_seekable or not self.source.is_shuffled)

    def is_seekable(self, context: Context) -> bool:
        """Return whether every reader's state follows from the number of steps alone."""
        if not self._is_positional or self.source.is_infinite or not self.is_looped:
            return self._is_positional
        smallest_share = Partitioning(self.source.total or 0, context.layout).count_samples(context.layout.last_reader)
        return not context.history and smallest_share >= (1 if self.batcher.partial else self.item_size)

    @cached_property
    def is_resumable(self) -> bool:
        return all(node.stage.is_resumable for node in self.root.iterate_nodes())

    def explain_fixed_layout(self) -> str | None:
        """Return why the nested datasets cannot continue an epoch on another layout, or None if they can."""
        for plan in list(self.iterate_plans())[1:]:
            if plan.looping.limit is not None:
                return "a nested dataset has with_epoch, which counts the items of each worker"
            if plan.source.splits != self.source.splits:
                return "only some of the mixed datasets are split among the ranks"
        return None

    @property
    def seeds(self) -> list[int | None]:
        """The seed of the source, and then that of each shuffle stage."""
        stage_seeds = [stage.seed for stage in self.stages if isinstance(stage, Shuffle)]
        return [self.source.seed, *(self.source.buffer_seeds or stage_seeds)]

    def count_remaining(self, context: Context) -> int:
        """Return the source's `total`, less what the context's history has read."""
        node = self.root
        while node.parents:
            node, context = node.parents[0], node.create_input_context(context, 0)
        return self.source.count_remaining(context)

    def resize(self, batch_size: int | None, limit: int | None) -> Plan:
        """Return this plan with another batch size and `with_epoch`, to compute the states of an earlier layout."""
        plan = copy.copy(self)
        plan.discard_root()
        plan.batcher, plan.looping = copy.copy(self.batcher), replace(self.looping, limit=limit)
        plan.batcher.size, plan.stages = batch_size, list(self.stages)
        plan.stages[self.batcher_index] = plan.batcher
        return plan

    def get_limit(self, context: Context) -> int | None:
        """Return the number of items after which each reader stops."""
        return self.looping.limit if context.item_limit is None else context.item_limit

    def create_context(
        self, epoch: int, worker_count: int, worker: int = 0, rank: Rank | None = None, iteration_seed: int = 0
    ) -> Context:
        """`rank` is that of an enclosing pipeline."""
        source = self.source
        rank = source.explicit_rank or rank or get_global_rank()
        if source.splits:
            rank.check_unambiguous()
        rank_count, batch_size = rank.world_size if source.splits else 1, self.batcher.size or 1
        if self.looping.repetition_count is None and (source.total or 0) < rank_count * worker_count * batch_size:
            batch_size = 1  # Every reader needs samples to repeat.
        return Context(
            epoch,
            rank,
            Layout(rank_count, worker_count, batch_size),
            Reader(rank.rank if rank_count > 1 else 0, worker),
            seed=self._derive_seed(rank, iteration_seed),
            order_epoch=0 if self.continues else epoch,
            iteration_seed=iteration_seed,
            options=self.options,
            is_infinite=source.is_infinite,
            is_truncated=self.looping.limit is not None and not self.continues,
            is_lockstep=source.domain is not None,
        )

    def create_nested_context(self, parent: ParentContext, *, is_truncated: bool = False) -> Context:
        iteration = (*parent.iteration, 0)
        epoch = parent.epoch if self.source.explicit_epoch is None else self.source.explicit_epoch
        context = self.create_context(
            epoch, parent.worker_count, parent.worker, parent.rank, combine_iteration_seed(*iteration)
        )
        is_truncated = context.is_truncated or (is_truncated and not self.options.is_version1)
        return replace(
            context, iteration=iteration, stats=parent.stats, options=parent.options, is_truncated=is_truncated
        )

    def _derive_seed(self, rank: Rank, iteration_seed: int) -> int:
        source_seed, *buffer_seeds = self.seeds
        seed = (
            derive_seed(*(seed for seed in self.seeds if seed is not None)) if any(buffer_seeds) else source_seed or 0
        )
        if not self.source.splits and None in self.source.buffer_seeds and rank.rank:
            # Ranks that each read everything must not all take the same batches.
            seed = derive_seed(seed, purposes.RANK, rank.rank)
        return derive_seed(seed, purposes.ITERATION, iteration_seed) if iteration_seed else seed

    def iterate_contexts(self, context: Context) -> Iterator[tuple[Plan, Context]]:
        """Yield this plan and those of the datasets that it mixes, each with its context."""
        yield self, context
        for index, part in enumerate(self._parts):
            assert isinstance(self.source, Mix)
            yield from part.iterate_contexts(self.source.create_part_context(self.get_scope(-1), context, index))

    def get_source_layouts(self, context: Context) -> dict[str, SourceLayout]:
        return {
            nested.path: SourceLayout(nested.layout, plan.source.choose_blocks(nested))
            for plan, nested in self.iterate_contexts(context)
        }

    def compute_state(self, context: Context, item_count: int = 0) -> State:
        """Return the reader's state after `item_count` items of the dataset. That must be 0 unless it is seekable."""
        is_repartitioned = bool(context.history) and self.is_looped and not self.source.is_infinite
        if not self._is_positional or is_repartitioned:
            return INITIAL_STATE
        node, depth = self.find_dataset_node()
        state = node.stage.compute_state(node, context, item_count)
        for _ in range(depth):
            state = wrap_state(state)
        return state

    def find_dataset_node(self) -> tuple[Node, int]:
        """Return the node that emits the dataset's items, and the number of the loader's nodes after it."""
        outer_stages = self.stages[self.repeated_stage_count :] if self._has_consumer else []
        depth = len(_fuse_stages([(stage, SeedScope()) for stage in outer_stages]))
        node = self.root
        for _ in range(depth):
            node = node.parents[0]
        return node, depth

    def has_empty_input(self, stats: Stats) -> bool:
        """Return whether an epoch without items had empty shards, or stages that dropped all samples."""
        has_opened_shards = self.source.reads_shards and self.source.name in stats.seconds
        return bool(stats.fields) or (has_opened_shards and stats.samples == 0)


def build_chain(node: Node, stages: Sequence[ScopedStage]) -> Node:
    """Return the last node of `stages`, with `node` as the parent of the first."""
    for stage, scope in _fuse_stages(stages):
        if isinstance(stage, (FusedStages, GeneratorStage)):
            node = replace(node, feeds_user_code=True)
        node = Node(stage, (node,), scope)
    return node


def _fuse_stages(stages: Sequence[ScopedStage]) -> list[ScopedStage]:
    """Expand the stages, and fuse each sample stage that calls user code with the sample stages after it."""
    expanded = [(part, scope) for stage, scope in stages for part in stage.expand()]
    fused: list[ScopedStage] = []
    for stage, scope in expanded:
        previous = fused[-1][0] if fused else None
        if isinstance(stage, SampleStage) and isinstance(previous, FusedStages):
            fused[-1] = FusedStages([*previous.members, (stage, scope)]), fused[-1][1]
        elif isinstance(stage, SampleStage) and stage.calls_user_code:
            fused.append((FusedStages([(stage, scope)]), scope))
        else:
            fused.append((stage, scope))
    return fused


def _find_last_batcher(stages: list[Stage], outer_stages: list[Stage]) -> int:
    """Return the index of the stage whose batches are the loader's steps, or `len(stages)` if the dataset has none."""
    if outer_stages and isinstance(outer_stages[0], Batched):
        return len(stages)
    for index, stage in reversed(list(enumerate(stages))):
        if not isinstance(stage, SampleStage) or stage.regroups:
            return index if isinstance(stage, Batcher) and not isinstance(stage, SampledBatches) else len(stages)
    return len(stages)


def _insert_sampled_batches(stages: list[Stage], outer_stages: list[Stage]) -> tuple[list[Stage], list[Stage]]:
    """Replace the first batching with the batch sampler's batches, or append those where there is none."""
    index = next((index for index, stage in enumerate(stages) if isinstance(stage, Batched)), len(stages))
    if any(isinstance(stage, Shuffle) or stage.regroups for stage in stages[:index]):
        raise ValueError("Before the batches of a batch sampler are made, stages must keep the samples in their order.")
    replaced = stages[index] if index < len(stages) else None
    if replaced is None and outer_stages and isinstance(outer_stages[0], Batched):
        replaced = outer_stages.pop()
    if isinstance(replaced, Batched):
        batcher = SampledBatches(replaced.collation_fn, replaced.collation_uses_rng)
    else:
        batcher = SampledBatches(default_collation_fn)
    return [*stages[:index], batcher, *stages[index + 1 :]], outer_stages
