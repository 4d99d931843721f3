"""What a saved state records of its dataset, and the check that it belongs to the dataset that loads it."""

from collections.abc import Iterator
from typing import Any

from streamshard.datasets.nested import MixSource
from streamshard.datasets.plan import Plan
from streamshard.errors import StateError
from streamshard.pipeline.nesting import Entropy, PlanOptions
from streamshard.pipeline.stream import Node

STATE_VERSION = 2


def check_version(state: Any) -> int:
    if not isinstance(state, dict) or "version" not in state:
        raise StateError("This is not a state that streamshard saved. Pass what state_dict() returned.")
    if state["version"] not in range(1, STATE_VERSION + 1):
        raise StateError(
            f"The state has format version {state['version']!r}, and this streamshard reads versions 1 to "
            f"{STATE_VERSION}. Upgrade streamshard."
        )
    return int(state["version"])


def describe_settings(plan: Plan) -> dict[str, Any]:
    """Return the settings that decide which samples a dataset has, without its seeds."""
    source = plan.source
    return {
        **source.describe_data(),
        "domain subsample": source.domain and source.domain.fingerprint,
        "repetition count": plan.looping.repetition_count,
        "use of with_epoch": plan.is_bounded,
        "fingerprint": source.compute_fingerprint(),
    }


def _describe_dataset(plan: Plan) -> dict[str, Any]:
    source = plan.source
    description = {"settings": describe_settings(plan), "seeds": plan.seeds, "probe": source.probe_content()}
    if isinstance(source, MixSource):
        return description | {"mix": {"dataset_indices": source.dataset_indices, "traits": source.describe_traits()}}
    return description


def describe_datasets(plan: Plan) -> dict[str, Any]:
    """Return the identity of the dataset, and then of each dataset that it mixes."""
    return {
        "datasets": list(map(_describe_dataset, plan.iterate_plans())),
        "is_version1": plan.options.is_version1,
        "entropy": plan.options.entropy and list(plan.options.entropy),
    }


def describe_structure(node: Node, *, only_saved: bool = False) -> str:
    """Return the stages of a tree as text. A state fits the trees with the same text.

    `only_saved` leaves out the datasets of a mix that the adopted state does not have.
    """
    parent_count = node.stage.saved_part_count if only_saved and isinstance(node.stage, MixSource) else None
    parents = [describe_structure(parent, only_saved=only_saved) for parent in node.parents[:parent_count]]
    prefix = f"[{'; '.join(parents)}] > " if len(parents) > 1 else f"{parents[0]} > " if parents else ""
    return prefix + node.stage.describe_structure()


def read_options(saved: dict[str, Any]) -> PlanOptions:
    return PlanOptions(bool(saved["is_version1"]), saved["entropy"] and Entropy(*saved["entropy"]))


def get_source_seeds(plan: Plan) -> list[int]:
    return [nested.source.seed for nested in plan.iterate_plans()]


def adopt_seeds(plan: Plan, seeds: list[int]) -> None:
    """Replace the seeds that the user has not given with those of a state."""
    for nested, seed in zip(plan.iterate_plans(), seeds):
        if nested.source.has_default_seed:
            nested.source.seed = int(seed)


def check_and_adopt(saved: dict[str, Any], plan: Plan) -> bool:
    """Raise StateError unless `saved`, from `describe_datasets`, is of this plan's data. Then adopt its seeds.

    Return whether a mix has other weights or more datasets than it had, so that a replay would yield other samples.
    """
    return _check_dataset(iter(saved["datasets"]), plan)


def _check_dataset(saved_datasets: Iterator[dict[str, Any]], plan: Plan) -> bool:
    """Check the next of `saved_datasets` against `plan`, and for a mix the following ones against its parts."""
    saved, source = next(saved_datasets, {}), plan.source
    if source.has_default_seed:
        source.seed = int(saved["seeds"][0])
    # A fingerprint comes last, because the other settings name a difference more precisely.
    ignored = {"fingerprint": None, "probs": None}
    _check_settings(saved["settings"] | ignored, describe_settings(plan) | ignored)
    is_changed = False
    if isinstance(source, MixSource):
        source.adopt_datasets(saved["mix"]["dataset_indices"])
        is_changed = saved["settings"].get("probs") != source.describe_data().get("probs")
        for part in source.parts[: source.saved_part_count]:
            is_changed |= _check_dataset(saved_datasets, part)
        _check_settings(saved["mix"]["traits"], source.describe_traits())
        plan.discard_root()
    else:
        _check_settings(saved["settings"], describe_settings(plan))
    if saved["probe"] is not None and (probe := source.probe_content()) is not None:
        _check_settings({"first shard's hash": saved["probe"]}, {"first shard's hash": probe})
    check_seeds(saved["seeds"], plan)
    return is_changed


def _check_settings(saved: dict[str, Any], current: dict[str, Any]) -> None:
    for name in {**saved, **current}:
        if saved.get(name) != current.get(name):
            raise create_other_data_error(name, saved.get(name), current.get(name))


def create_other_data_error(name: str, saved_value: Any, current_value: Any) -> StateError:
    return StateError(
        f"The state belongs to other data or settings: its {name} is {saved_value!r}, and this dataset's is "
        f"{current_value!r}. Open the shards that it was saved with, in the same order and with the same settings; "
        "they may have moved to another path."
    )


def check_seeds(saved_seeds: list[int | None], plan: Plan) -> None:
    if saved_seeds != plan.seeds:
        raise StateError(
            f"The state was saved with the seeds {saved_seeds}, of the shard list and then of each shuffle stage, "
            f"and this pipeline has {plan.seeds}. Use the same."
        )


def create_changed_mix_error() -> StateError:
    return StateError(
        "The mix has other weights or datasets than the state, so it cannot resume by replay. Load this rank's own "
        "state or the list of all ranks' states, keep the other stages, and give user-defined stages a state_dict."
    )


def create_replay_error(step: int, stage_difference: str | None = None) -> StateError:
    if stage_difference is not None:
        return StateError(f"{stage_difference} They yield other samples in the first {step:,} steps. Use the same.")
    return StateError(
        f"The first {step:,} steps did not yield the samples that they yielded before the state was saved, so the "
        "pipeline does not repeat itself. Take random numbers only from the global generators of random, numpy and "
        "torch, and keep no state in a stage from one epoch to the next."
    )
