"""A loader's plan as text."""

from streamshard.datasets.plan import Plan
from streamshard.datasets.planned import PlannedSource
from streamshard.distributed.channel import can_communicate
from streamshard.errors import RankError
from streamshard.loader.position import Position
from streamshard.loader.schedule import Schedule
from streamshard.pipeline.context import Context
from streamshard.sources.indexed import IndexedSource
from streamshard.sources.sequential import SequentialSource


def explain_schedule(schedule: Schedule, epoch: int) -> str:
    loader_plan, context = schedule.loader_plan, schedule.create_context(Position(epoch))
    layout, lines = context.layout, []
    for plan, nested in loader_plan.plan.iterate_contexts(context):
        indent = "  " * nested.path.count("/")
        lines.append(f"{indent}Source: {_describe_source(plan)}")
        if order := _describe_order(plan, nested):
            lines.append(f"{indent}Order: {order}, seed {plan.source.seed}")
    lines.append(f"Stages: {', '.join(loader_plan.get_stage_names()) or 'none'}")
    lines.append(
        f"Readers: {layout.worker_count} on each rank; this is rank {context.rank.rank} of {context.rank.world_size}"
    )
    lines.append(f"Steps: {_describe_steps(schedule, context)}")
    lines.append(f"Resume: {_describe_resume(schedule, context)}")
    return "\n".join(lines)


def _describe_source(plan: Plan) -> str:
    source = plan.source
    if isinstance(source, IndexedSource):
        unit = "planned rows" if isinstance(source, PlannedSource) else "samples"
        return f"{source.size:,} {unit} in {len(source.catalog.urls):,} indexed shards"
    if isinstance(source, SequentialSource):
        return f"{len(source.catalog.urls):,} {'indexed' if source.catalog.indexed else 'unindexed'} shards"
    return ", ".join(f"{name} {value}" if name != "source" else value for name, value in source.describe_data().items())


def _describe_order(plan: Plan, context: Context) -> str | None:
    source = plan.source
    if isinstance(source, IndexedSource):
        if source.sampler is not None or not source.is_shuffled:
            return "that of the sampler" if source.sampler is not None else "that of the shards"
        blocks = source.choose_blocks(context)
        unit = f"blocks of {blocks.length} samples" if blocks and blocks.length > 1 else "samples"
        if source.is_infinite:
            return f"{unit} drawn with replacement"
        return f"a permutation of all {unit}" if source.is_fully_mixed else "a permutation of the shards"
    if isinstance(source, SequentialSource):
        order = (
            "drawn with replacement" if source.is_infinite else "permuted" if source.is_shuffled else "in list order"
        )
        return f"shards {order}, {source.choose_interleave_count(context)} read at a time"
    return None


def _describe_steps(schedule: Schedule, context: Context) -> str:
    loader_plan = schedule.loader_plan
    if schedule.looping.limit is not None and schedule.looping.repetition_count is None:
        continuation = "continues the previous one" if schedule.continues else "has a new order"
        return f"{schedule.looping.limit:,} in each epoch, which {continuation}"
    if loader_plan.plan.is_infinite:
        return "infinite"
    try:
        if (step_count := loader_plan.count_steps(context)) is not None:
            return f'{step_count:,}, computed from the sample count, with tail="{loader_plan.tail}"'
    except RankError as error:
        return str(error)
    cause = next(
        (
            f"the stage {stage.name} may change the sample count"
            for stage in loader_plan.plan.stages
            if stage.changes_count
        ),
        "the sample count is unknown",
    )
    if context.layout.rank_count == 1:
        return f"not known beforehand, because {cause}"
    if loader_plan.is_even and can_communicate(context.rank):
        return f"equalized through the process group's store as the ranks run, because {cause}"
    return f"may differ between the ranks, because {cause}"


def _describe_resume(schedule: Schedule, context: Context) -> str:
    loader_plan = schedule.loader_plan
    if loader_plan.is_seekable(context):
        return "directly from any one rank's state, on any layout, because the position follows from the step"
    if (cause := loader_plan.explain_fixed_layout()) is None:
        return "directly from each rank's own state, and on another layout from the states of all ranks"
    return f"{'directly, but ' if loader_plan.is_resumable else ''}on the same layout only: {cause}"
