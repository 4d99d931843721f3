"""A compiled loader: the stages from its readers to the training loop, and how many steps they yield."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from streamshard.datasets.assemble import convert_to_stage
from streamshard.datasets.plan import Plan, build_chain
from streamshard.distributed.channel import can_communicate
from streamshard.loader.merge import Merge, Readers
from streamshard.loader.rebatch import BatchArrays, Rebatch, ShuffleArrays, SplitBatches
from streamshard.loader.steps import CollateTail, TailCollator
from streamshard.order.partitioning import Reader
from streamshard.order.tails import create_uneven_tail_error
from streamshard.pipeline.context import Allocate, Context
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.stream import Node, SeedScope
from streamshard.stages.batch import Batched, Batcher, Collate, Convert, SingleItems
from streamshard.stages.collate import default_collation_fn
from streamshard.stages.flatten import Unbatched
from streamshard.stages.repeat import Looping
from streamshard.stages.sample_stage import SampleStage
from streamshard.stages.shuffle import Shuffle
from streamshard.tar.sidecars import DeclaredCounts

# The scopes and epochs of the loader's stages, which give them other random numbers than the dataset's stages.
_REBATCH_INDEX = 1000
_FINAL_STAGE_INDEX = 2000
_GROUP_EPOCH_SHIFT = 48


class LoaderTree(NamedTuple):
    root: Node
    context: Context
    collator: TailCollator


class LoaderPlan:
    """`plan` runs in the readers. Then come `stage_groups`, each of which ends in a batching; then the steps are
    equalized; and last come `final_stages`, which turn each batch into one other.
    """

    def __init__(self, plan: Plan, stages: list[Any], tail: str) -> None:
        self.plan = plan
        stages = _find_rebatchers(
            [stage if isinstance(stage, Rebatch) else convert_to_stage(stage, plan.options) for stage in stages]
        )
        self.final_stages: list[SampleStage] = []
        while stages and isinstance(stages[-1], SampleStage) and not stages[-1].changes_count:
            self.final_stages.insert(0, stages.pop())
        self.stage_groups: list[Rebatch | list[Stage]] = []
        for stage in stages:
            if not isinstance(stage, Rebatch) and self.stage_groups and isinstance(self.stage_groups[-1], list):
                self.stage_groups[-1].append(stage)
            else:
                self.stage_groups.append(stage if isinstance(stage, Rebatch) else [stage])
        self._batchers: list[Batcher] = [plan.batcher]
        for group in self.stage_groups:
            self._batchers.append(
                BatchArrays(group) if isinstance(group, Rebatch) else self._compile_group(group).batcher
            )
        self.batch_size = self._batchers[-1].size
        """Of a full batch as the training loop gets it."""
        self.is_grouped = not isinstance(self._batchers[-1], SingleItems)
        self.is_even = tail != "uneven"
        # A rebatcher continues with the samples of the batches before it, and so with their `partial`.
        own_batchings = [
            index for index, batcher in enumerate(self._batchers) if not isinstance(batcher, (BatchArrays, SingleItems))
        ]
        last_batching = max(own_batchings, default=0)
        keeps_short_batch = all(batcher.partial for batcher in self._batchers[last_batching:])
        self.tail = "drop" if not keeps_short_batch else "exact" if tail == "uneven" else tail
        self._group_tails = [
            "drop" if not batcher.partial or (self.tail == "drop" and index >= last_batching) else "exact"
            for index, batcher in enumerate(self._batchers[:-1])
        ]
        """For each stage group, what becomes of a short batch before it."""
        self.begins_with_rebatcher = bool(self.stage_groups) and isinstance(self.stage_groups[0], Rebatch)
        self._has_plain_batches = not isinstance(plan.batcher, SingleItems) and not plan.user_code_sees_batches
        has_one_rebatcher = self.begins_with_rebatcher and len(self.stage_groups) == 1
        self.preserves_samples = not self.stage_groups or (self._has_plain_batches and has_one_rebatcher)
        """Each sample that the readers batch reaches the training loop."""
        self.declared_counts: DeclaredCounts | None = None
        """Set once `len` has relied on them."""
        self._has_warned = False

    def _compile_group(self, stages: list[Stage]) -> Plan:
        return Plan(CollateTail(self.plan.source.seed), stages, Looping(), self.plan.options, has_consumer=True)

    def build_tree(self, context: Context, readers: Readers, allocate_pinned: Allocate | None = None) -> LoaderTree:
        """Return the stages up to the equalization of steps, whose ancestors are the dataset's."""
        # Only the number of earlier layouts matters here.
        context = replace(context, history=tuple(segment._replace(states=()) for segment in context.history))
        collator = TailCollator(self.plan.get_tail_stages(), context, self.plan.batcher.size)
        tree = LoaderTree(Node(Merge(readers), (self.plan.root,)), context, collator)
        for index, group in enumerate(self.stage_groups):
            is_last = index + 1 == len(self.stage_groups)
            group_context = replace(
                context, reserved_batch_count=self.get_reserved_batch_count(context) if is_last else 0
            )
            if isinstance(group, Rebatch):
                tree = self._add_rebatcher(tree, index, group, group_context, allocate_pinned if is_last else None)
            else:
                tree = self._add_stages(tree, index, group, group_context)
        return tree

    def _add_rebatcher(
        self, tree: LoaderTree, index: int, settings: Rebatch, context: Context, allocate_pinned: Allocate | None
    ) -> LoaderTree:
        scope, parent, batcher = SeedScope(_REBATCH_INDEX + index), tree.root, self._batchers[index + 1]
        if index:
            parent = CollateTail(0).attach(*tree, self._group_tails[index]).create_node(scope)
        splitter = SplitBatches(
            settings,
            self._describe_collation(index),
            self._get_input_batch_size(index),
            is_grouped=not isinstance(self._batchers[index], SingleItems),
            is_transparent=index == 0 and self._has_plain_batches,
        )
        root = build_chain(
            parent, [(stage, scope) for stage in (splitter, ShuffleArrays(settings, allocate_pinned), batcher)]
        )
        return LoaderTree(root, context, TailCollator([(Collate(batcher), scope)], context, settings.size))

    def _add_stages(self, tree: LoaderTree, index: int, stages: list[Stage], context: Context) -> LoaderTree:
        plan = self._compile_group(stages)
        assert isinstance(plan.source, CollateTail)
        plan.source.attach(*tree, self._group_tails[index])
        epoch = context.epoch + (index + 1 << _GROUP_EPOCH_SHIFT)
        seed = plan.create_context(epoch, 1, rank=context.rank).seed
        context = replace(context, epoch=epoch, order_epoch=epoch, seed=seed, requires_counts=False, is_infinite=False)
        return LoaderTree(plan.root, context, TailCollator(plan.get_tail_stages(), context, plan.batcher.size))

    @cached_property
    def template(self) -> Node:
        """A tree without readers, for the traits of its stages."""
        return self.build_tree(self.plan.create_context(0, 1), Readers([])).root

    def get_stage_names(self) -> list[str]:
        """Return the names of the stages that the user wrote, in the dataset and in the loader."""
        groups = [[BatchArrays(group)] if isinstance(group, Rebatch) else group for group in self.stage_groups]
        stages = [*self.plan.stages, *(stage for group in groups for stage in group), *self.final_stages]
        return [stage.name for stage in stages if not isinstance(stage, (SingleItems, Convert))]

    def get_final_stages(self) -> list[tuple[SampleStage, SeedScope]]:
        return [(stage, SeedScope(index)) for index, stage in enumerate(self.final_stages, _FINAL_STAGE_INDEX)]

    def create_reader_context(self, context: Context, reader: Reader) -> Context:
        if self.begins_with_rebatcher:
            return replace(context, reader=reader, keeps_short_batch=True)
        reserved_count = 0 if self.stage_groups else self.get_reserved_batch_count(context)
        return replace(context, reader=reader, reserved_batch_count=reserved_count)

    def _describe_collation(self, group_index: int) -> str:
        earlier_groups = self.stage_groups[:group_index]
        is_unchanged = all(isinstance(group, Rebatch) and not group.recollate for group in earlier_groups)
        if not self._has_plain_batches or not is_unchanged:
            return "other"
        return {None: "lists", default_collate: "torch", default_collation_fn: "fields"}[self.plan.batcher.collation_fn]

    def _get_input_batch_size(self, group_index: int) -> int | None:
        batchers = [batcher for batcher in self._batchers[: group_index + 1] if not isinstance(batcher, SingleItems)]
        collations = [batcher.collation_fn for batcher in batchers if not isinstance(batcher, BatchArrays)]
        makes_columns = not collations or collations[-1] in (default_collate, default_collation_fn)
        return None if makes_columns else batchers[-1].size

    def is_seekable(self, context: Context) -> bool:
        return not self.stage_groups and self.plan.is_seekable(context)

    @cached_property
    def is_resumable(self) -> bool:
        return all(node.stage.is_resumable for node in self.template.iterate_nodes())

    def records_state(self, context: Context) -> bool:
        return self.is_resumable and not self.is_seekable(context)

    def explain_fixed_layout(self) -> str | None:
        """Return why an epoch that has begun cannot continue on another layout, or None if it can."""
        for node in self.template.iterate_nodes():
            if not node.stage.is_resumable:
                return f"{_name_stage(node)} has no state_dict, and so resumes only by replay"
            if not node.stage.can_change_layout:
                return f"{_name_stage(node)} counts the items of each worker"
        return self.plan.explain_fixed_layout()

    def get_reserved_batch_count(self, context: Context) -> int:
        """Return how many full batches stay uncollated at the end, to be split or repeated."""
        return int(context.layout.rank_count > 1 and self.is_even and self.tail != "drop" and not self.plan.is_infinite)

    def count_samples(self, context: Context, rank: int) -> int | None:
        """Return how many samples reach this rank's last batching, where that is known."""
        plan, looping = self.plan, self.plan.looping
        if not self.preserves_samples or self.batch_size is None:
            return None
        if plan.is_bounded:
            has_full_items = plan.item_size == 1 or plan.source.is_infinite
            return (
                (plan.get_limit(context) or 0) * context.layout.worker_count * plan.item_size
                if has_full_items
                else None
            )
        if not plan.is_counted or plan.is_infinite or looping.limit is not None or (plan.is_looped and context.history):
            return None
        share = context.layout.count_rank_share(plan.count_remaining(context), rank)
        repetition_count, size = looping.repetition_count or 1, plan.item_size
        if size > 1 and repetition_count > 1 and not (self.stage_groups and plan.batcher.partial):
            # Each repetition but the last ends in a short batch, or drops it.
            rounded_share = (share + (size - 1 if plan.batcher.partial else 0)) // size * size
            return (repetition_count - 1) * rounded_share + share
        return repetition_count * share

    def count_steps(self, context: Context) -> int | None:
        """Return this rank's number of steps, where it is computable. Raise if the ranks cannot be kept in step."""
        plan, size = self.plan, self.batch_size
        if plan.is_bounded and not self.stage_groups and plan.batches_in_dataset:
            return (plan.get_limit(context) or 0) * context.layout.worker_count
        ranks = [0, context.layout.rank_count - 1] if self.is_even else [context.reader.rank]
        counts = [self.count_samples(context, rank) for rank in ranks]
        max_count, min_count = counts[0], counts[-1]
        if max_count is None or min_count is None or size is None:
            return None
        if self.tail == "drop":
            return min_count // size
        step_count = -(-max_count // size)
        if self.tail == "exact" and step_count > self._count_max_steps(context, min_count, size):
            raise create_uneven_tail_error(
                f"the ranks have {max_count:,} and {min_count:,} samples, which batches of {size:,} cannot equalize"
            )
        return step_count

    def _count_max_steps(self, context: Context, sample_count: int, size: int) -> int:
        """Return the most steps that the rank with the fewest samples can take, by splitting its last batches."""
        plan, share = self.plan, sample_count
        if plan.is_looped and not self.stage_groups:  # Only the last repetition's samples are reserved.
            rank = context.layout.rank_count - 1 if self.is_even else context.reader.rank
            share = context.layout.count_rank_share(plan.source.total or 0, rank)
        splittable_count = sample_count if plan.is_bounded else min(share, size + share % size)
        return -(-(sample_count - splittable_count) // size) + splittable_count

    def needs_balancing(self, context: Context) -> bool:
        """Return whether the ranks balance their steps as they run. Warn once if they would have to, and cannot."""
        if context.layout.rank_count == 1 or not self.is_even or self.plan.is_infinite:
            return False
        if self.count_steps(context) is not None:
            return False
        if not can_communicate(context.rank) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Ranks may take different numbers of steps: the loader cannot count the samples, and there is no "
                "process group to balance them in. Run `streamshard index` on the shards and drop no samples, or call "
                'torch.distributed.init_process_group first. tail="uneven" accepts different numbers.',
                stacklevel=2,
            )
        return can_communicate(context.rank)

    def compute_length(self, context: Context) -> int | None:
        """Return `count_steps`, or the number that follows from the counts in sidecar files."""
        step_count, plan, rank_count = self.count_steps(context), self.plan, context.layout.rank_count
        if (
            step_count is not None
            or not (plan.keeps_all and self.preserves_samples)
            or plan.is_looped
            or plan.is_infinite
        ):
            return step_count
        if context.history or (rank_count > 1 and not (self.is_even and can_communicate(context.rank))):
            return None
        self.declared_counts = self._found_declared_counts
        if self.declared_counts is None or self.batch_size is None:
            return None
        sample_count, global_batch_size = sum(self.declared_counts.counts), self.batch_size * rank_count
        return sample_count // global_batch_size if self.tail == "drop" else -(-sample_count // global_batch_size)

    @cached_property
    def _found_declared_counts(self) -> DeclaredCounts | None:
        return self.plan.source.find_declared_counts()

    def create_context(self, epoch: int, worker_count: int, **changes: Any) -> Context:
        context = replace(
            self.plan.create_context(epoch, worker_count), declared_counts=self.declared_counts, **changes
        )
        is_counted = self.plan.is_counted and (not self.plan.is_infinite or self.is_seekable(context))
        return replace(context, requires_counts=is_counted or self.declared_counts is not None)

    def get_step_config(self) -> dict[str, Any]:
        """Return what decides the steps, beside the data and the layout."""
        groups = [
            len(group) if isinstance(group, list) else [group.buffer, group.initial, group.seed]
            for group in self.stage_groups
        ]
        return {
            "batch size": self.batch_size,
            "tail": self.tail,
            "equal steps": self.is_even,
            "loader stages": groups,
            "with_epoch": self.plan.looping.limit,
        }


def _name_stage(node: Node) -> str:
    return f"the stage {node.stage.name}" if node.parents else "the dataset's source"


def _find_rebatchers(stages: list[Any]) -> list[Any]:
    """Replace `unbatched().shuffle(n).batched(b)`, which works on one sample at a time, with the rebatcher."""
    for start, stage in enumerate(stages):
        following = stages[start + 1 : start + 3]
        shuffle = following[0] if following and isinstance(following[0], Shuffle) else None
        batcher = following[-1 if shuffle else 0] if following else None
        if type(stage) is not Unbatched or type(batcher) is not Batched or (shuffle and shuffle.max_bytes):
            continue
        if batcher.collation_fn is default_collation_fn:
            size, initial, seed = (shuffle.size, shuffle.initial, shuffle.seed) if shuffle else (0, None, None)
            seed = shuffle.rng_seed if shuffle and seed is None else seed
            rebatch = Rebatch(batcher.size, size, initial, batcher.partial, seed, recollate=True)
            return [*stages[:start], rebatch, *_find_rebatchers(stages[start + (3 if shuffle else 2) :])]
    return stages
