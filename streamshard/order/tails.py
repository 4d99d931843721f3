"""How the end of an epoch is split into steps: arithmetic on counts, the same on every rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

from streamshard.errors import RankError

TAILS = ("exact", "drop", "pad", "uneven")


def create_uneven_tail_error(cause: str) -> RankError:
    return RankError(
        f'With tail="exact" every rank takes the same number of steps and every sample comes once, but {cause}. '
        'Pass tail="pad" to repeat a few samples, marked as padding; "drop" to leave a few out; or "uneven" to let '
        "the numbers of steps differ."
    )


def compute_next_batch_size(sample_count: int, batch_count: int, max_size: int, equalized_count: int = 1) -> int:
    """Return the size of the first of `batch_count` batches that together contain `sample_count` samples.

    Batches are full while that leaves a sample for each later one. The last `equalized_count` share the remainder.
    """
    if batch_count > equalized_count and sample_count - max_size >= batch_count - 1:
        return max_size
    return -(-sample_count // batch_count)


def count_consumed_samples(sample_count: int, step_count: int, batch_size: int, step: int) -> int:
    """Return how many samples a rank has consumed after `step` of the `step_count` steps that contain them all."""
    full_step_count = min(step, max(sample_count // batch_size - 1, 0))
    consumed_count = full_step_count * batch_size
    for index in range(full_step_count, step):
        consumed_count += compute_next_batch_size(sample_count - consumed_count, step_count - index, batch_size)
    return consumed_count


class RankInventory(NamedTuple):
    """What one rank has available."""

    batch_count: int
    """Collated batches, as far as the rank has read ahead."""
    is_exhausted: bool = False
    sample_count: int = 0
    max_batch_size: int = 0
    """If it is exhausted: its uncollated samples, and how many of them may share a batch."""


class Transfer(NamedTuple):
    source: int
    target: int
    sample_count: int
    """0 for one collated batch."""
    is_padding: bool = False
    """The target needs a sample to pad with, and the source keeps it."""


@dataclass
class StepPlan:
    """What the ranks do next. Each takes its collated batch, or else `local_counts[rank]` samples and its transfers."""

    step_count: int = 1
    """0 ends the epoch."""
    transfers: list[Transfer] = field(default_factory=list)
    local_counts: dict[int, int] = field(default_factory=dict)
    batch_size: int = 0
    is_last: bool = False


def plan_step(inventories: list[RankInventory], tail: str, step: int) -> StepPlan | None:
    """Return the plan for `step`, or None if the ranks must read further ahead.

    It depends on nothing earlier, so a resumed job makes the same plans.
    """
    rank_count, batch_counts = len(inventories), [inventory.batch_count for inventory in inventories]
    if min(batch_counts):
        return StepPlan(min(batch_counts))
    empty_ranks = [rank for rank in range(rank_count) if not batch_counts[rank]]
    # The ranks with the most spare batches send first, and equal ranks alternate.
    spare_batches = sorted(
        (-level, (rank - step) % rank_count, rank)
        for rank in range(rank_count)
        for level in range(1, batch_counts[rank])
    )
    plan = StepPlan(transfers=[Transfer(source, target, 0) for (*_, source), target in zip(spare_batches, empty_ranks)])
    if len(spare_batches) >= len(empty_ranks):
        return plan
    if not all(inventory.is_exhausted for inventory in inventories):
        return None
    plan.batch_size = min(inventory.max_batch_size for inventory in inventories)
    sample_counts = [inventory.sample_count for inventory in inventories]
    sizes = _compute_last_batch_sizes(sum(sample_counts), sum(batch_counts), rank_count, plan.batch_size, tail)
    if sizes is None:
        return StepPlan(0, is_last=True)
    plan.is_last = sum(sample_counts) - sum(sizes) < (rank_count * plan.batch_size if tail == "drop" else 1)
    # The ranks with the most samples take the largest batches, which minimizes the transfers.
    targets = sorted(empty_ranks[len(spare_batches) :], key=lambda rank: -sample_counts[rank])
    _plan_sample_transfers(plan, dict(zip(targets, sizes)), sample_counts)
    return plan


def _plan_sample_transfers(plan: StepPlan, sizes: dict[int, int], sample_counts: list[int]) -> None:
    """Add to `plan` the local counts and the transfers that give each rank in `sizes` a batch of that size."""
    ranks = range(len(sample_counts))
    plan.local_counts = {rank: min(size, sample_counts[rank]) for rank, size in sizes.items()}
    spare_counts = [sample_counts[rank] - plan.local_counts.get(rank, 0) for rank in ranks]
    sources = sorted(ranks, key=spare_counts.__getitem__)
    for target, size in sizes.items():
        missing_count = size - plan.local_counts[target]
        while missing_count:
            count = min(missing_count, spare_counts[sources[-1]])
            if count:
                plan.transfers.append(Transfer(sources[-1], target, count))
            spare_counts[sources[-1]] -= count
            missing_count -= count
            if not spare_counts[sources[-1]]:
                sources.pop()
        if not size:
            plan.transfers.append(Transfer(max(ranks, key=sample_counts.__getitem__), target, 1, is_padding=True))


def _compute_last_batch_sizes(
    sample_count: int, collated_count: int, rank_count: int, max_size: int, tail: str
) -> list[int] | None:
    """Return the sizes of the batches that complete this step beside the collated ones, or None at the epoch's end."""
    missing_count = rank_count - collated_count
    if tail == "drop":
        return [max_size] * missing_count if sample_count >= missing_count * max_size else None
    if sample_count + collated_count == 0:
        return None
    min_batch_count = collated_count + -(-sample_count // max_size)
    batch_count = -(-min_batch_count // rank_count) * rank_count - collated_count
    if sample_count < (batch_count if tail == "exact" else 1):
        raise create_uneven_tail_error(
            f"the last {sample_count:,} samples cannot make {batch_count:,} batches for {rank_count:,} ranks"
        )
    sizes = []
    for index in range(missing_count):
        sizes.append(compute_next_batch_size(sample_count, batch_count - index, max_size, rank_count))
        sample_count -= sizes[-1]
    return sizes
