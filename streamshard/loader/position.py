"""How far a loader has come."""

from dataclasses import dataclass

from streamshard.loader.loader_plan import LoaderPlan
from streamshard.order.partitioning import Layout
from streamshard.order.tails import count_consumed_samples
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS, Keys
from streamshard.pipeline.state import InputState, LayoutSegment


@dataclass(frozen=True)
class Position:
    epoch: int
    step: int = 0
    """The steps of this epoch."""
    is_finished: bool = False
    repetition: int = 0
    """How often the loader's own `with_epoch` or `repeat` has traversed the dataset."""
    repetition_step: int = 0
    """The steps of that repetition, on this layout."""
    history: tuple[LayoutSegment, ...] = ()
    item_limit: int | None = None
    digest: int | None = None
    """Of the sample ids in those steps, if they were this rank's. It checks a replay."""
    state: InputState | None = None
    """Of this rank's stages, unless the pipeline is seekable or resumes by replay."""
    padding_keys: Keys = NO_KEYS
    """Consumed samples with which a last step is padded."""
    can_replay: bool = True
    """False if this layout began with pending items, which only a state lists, or if a mix has changed in it."""
    stage_difference: str | None = None
    """Names the saved and the current stages, if the steps are replayed because those differ."""


def count_emitted_items(loader_plan: LoaderPlan, context: Context, step: int) -> list[int]:
    """Return how many items of the dataset each worker of a seekable pipeline has emitted after `step` steps."""
    plan, worker_count = loader_plan.plan, context.layout.worker_count
    items_per_step, limit = plan.items_per_step, plan.get_limit(context)
    item_count = step * items_per_step
    full_count = (
        item_count if limit is None else min(item_count, limit // items_per_step * items_per_step * worker_count)
    )
    full_batches = Layout(1, worker_count, items_per_step)
    # After their full batches come the workers' remainders, one after the other.
    remainders = Layout(1, worker_count, (limit or 0) % items_per_step or 1)
    counts = [
        full_batches.count_worker_share(full_count, worker)
        + remainders.count_worker_share(item_count - full_count, worker)
        for worker in range(worker_count)
    ]
    return counts if limit is None else [min(count, limit) for count in counts]


def compute_consumed_counts(loader_plan: LoaderPlan, context: Context, step: int) -> tuple[int, int]:
    """Return the samples consumed in `step` steps by a rank with the larger share, and by one with the smaller."""
    size, step_count, counts = loader_plan.batch_size or 1, loader_plan.count_steps(context) or 0, []
    for rank in (0, context.layout.rank_count - 1):
        sample_count = loader_plan.count_samples(context, rank) or 0
        if loader_plan.tail == "exact" and loader_plan.is_even:
            counts.append(count_consumed_samples(sample_count, step_count, size, step))
        else:
            counts.append(min(sample_count, step * size))
    return counts[0], counts[1]
