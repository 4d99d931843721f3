"""Checking that a version 1 state belongs to a dataset, by the fingerprint that version 1 computed."""

from typing import Any

from xxhash import xxh3_64_hexdigest

from streamshard.datasets.identity import check_seeds, create_other_data_error
from streamshard.datasets.nested import MixSource, NestedSource
from streamshard.datasets.plan import Plan
from streamshard.order import purposes
from streamshard.sources.iterable import IterableSource


def check_version1_identity(saved: dict[str, Any], plan: Plan) -> None:
    if saved["data"] != (fingerprint := compute_version1_fingerprint(plan)):
        raise create_other_data_error(
            "fingerprint of shards, split, subsample and kind of epoch", saved["data"], fingerprint
        )
    check_seeds(saved["seeds"], plan)


def compute_version1_fingerprint(plan: Plan) -> str:
    source = plan.source
    if isinstance(source, NestedSource):
        text = name_nested_dataset(source.parts[0])
    elif isinstance(source, MixSource):
        weights = source.phases[0].weights if len(source.phases) == 1 and source.unit is None else []
        parts = [(_name_part(part), part.source.seed, weight) for part, weight in zip(source.parts, weights)]
        text = xxh3_64_hexdigest(f"{purposes.MIX_FINGERPRINT}/{parts}/{source.stop}/{source.has_jitter}".encode())
    else:
        text = source.compute_fingerprint()
    windows = source.domain.fingerprint if source.domain else ""
    return xxh3_64_hexdigest(f"{text}{windows}/{plan.looping.repetition_count}/{plan.is_bounded}".encode())


def name_nested_dataset(plan: Plan) -> str:
    return f"{purposes.ITERABLE_FINGERPRINT} {compute_version1_fingerprint(plan)[:8]}"


def _name_part(part: Plan) -> str:
    is_unwrapped = isinstance(part.source, IterableSource) and part.source.inherits_iteration
    return part.source.compute_fingerprint() if is_unwrapped else name_nested_dataset(part)
