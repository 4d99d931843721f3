"""The order in which a mix takes the items of its parts.

An item occupies an interval of its part's amount. Divided by the part's weight, that is an interval of time, and the
item is due at a random time within it, or midway without a seed. Items come in the order of those times.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streamshard.order.hashing import derive_seed, generate_uniform


class Phase(NamedTuple):
    """The weights of a mix from the amount `start` on."""

    start: float
    weights: list[float]


def _generate_jitter(seed: int | None, part: int, ordinals: np.ndarray) -> np.ndarray | float:
    return 0.5 if seed is None else generate_uniform(derive_seed(seed, part), ordinals)


def order_by_count(
    seed: int | None, weights: Mapping[int, float], counts: Sequence[int], bases: Sequence[float], length: int
) -> list[int]:
    """Return the parts of about `length` next items, each of which has the amount 1.

    A part has emitted `counts[part]` items, `bases[part]` of them under earlier weights.
    """
    due_times, total_weight = [], sum(weights.values())
    for part, weight in weights.items():
        ordinals = np.arange(counts[part], counts[part] + int(length * weight / total_weight) + 2)
        due_times.append((ordinals - bases[part] + _generate_jitter(seed, part, ordinals)) / weight)
    parts = np.repeat(list(weights), [len(times) for times in due_times])
    all_times = np.concatenate(due_times)
    order = np.argsort(all_times, kind="stable")
    # Beyond the last computed item of any part, its later items would be missing.
    horizon = min(times[-1] for times in due_times)
    return parts[order[: max(int((all_times < horizon).sum()), 1)]].tolist()


def order_by_amount(
    seed: int | None, counts: Sequence[int], times: Mapping[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray, int]:
    """Order the known items that precede all unknown ones, so that the order does not depend on how many are known.

    `times[part]` has the bounds of the intervals of the part's next items, and the parts are in ascending order.
    Return the part of each item, its index among the known items of all parts, and the part that must be read next.
    """
    due_times = []
    for part, bounds in times.items():
        jitter = _generate_jitter(seed, part, counts[part] + np.arange(len(bounds) - 1))
        due_times.append(np.minimum(bounds[:-1] + jitter * np.diff(bounds), bounds[1:]))
    parts, all_times = np.repeat(list(times), list(map(len, due_times))), np.concatenate(due_times)
    horizon, next_part = min((bounds[-1], part) for part, bounds in times.items())
    indices = np.flatnonzero((all_times < horizon) | ((all_times == horizon) & (parts <= next_part)))
    indices = indices[np.argsort(all_times[indices], kind="stable")]
    return parts[indices], indices, next_part


def accumulate_amounts(start: float, amounts: np.ndarray) -> np.ndarray:
    """Return `start` and the sums from it on. Their rounding does not depend on how `amounts` are split among calls."""
    return np.cumsum(np.append(float(start), amounts))
