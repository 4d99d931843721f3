"""Sources that are other datasets: the parts of a mix, or one dataset at the head of a pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from streamshard.datasets.plan import Plan
from streamshard.errors import StateError
from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.order.mixing import Phase
from streamshard.pipeline.stream import Node, SeedScope
from streamshard.sources.iterable import SequenceSource
from streamshard.sources.source import Source
from streamshard.stages.mix import Mix, Unit


class MixSource(Mix, Source):
    """Its parts are the datasets that have a weight in some phase, and those that a loaded state has.

    Args:
        compile_dataset: Compiles the dataset with an index.
        schedule: The phases, with a weight for each dataset.
        stop: See `RandomMix`.
        seed: See `RandomMix`.
        has_jitter: Whether the order is random.
        unit: See `RandomMix`.
    """

    parts: Sequence[Plan]

    def __init__(
        self,
        compile_dataset: Callable[[int], Plan],
        schedule: Sequence[Phase],
        stop: str,
        seed: int | None,
        has_jitter: bool,
        unit: Unit = None,
    ) -> None:
        self._compile_dataset, self.schedule = compile_dataset, schedule
        self.stop, self.has_jitter, self.unit = stop, has_jitter, unit
        self.parts, self.dataset_indices = [], []
        self.saved_part_count = 0
        """How many of the parts a loaded state has. They are the first."""
        self.adopt_datasets([])
        self.has_default_seed = seed is None
        if seed is None and not self.has_content_ids:
            seed = derive_seed(purposes.DEFAULT_SEED, *(part.source.compute_fingerprint() for part in self.parts)) >> 1
        self.seed = seed or 0

    def adopt_datasets(self, saved_indices: list[int]) -> None:
        """Make the datasets of a state the first parts, so that the labels in that state keep their meaning."""
        dataset_count = len(self.schedule[0].weights)
        if missing := [index for index in saved_indices if not 0 <= index < dataset_count]:
            raise StateError(
                f"The state has read dataset {missing[0]} of the mix, and this mix has {dataset_count}. Keep each "
                "dataset at its index in the list, with weight 0 to stop reading it, and append new datasets."
            )
        used_indices = [index for index in range(dataset_count) if any(phase.weights[index] for phase in self.schedule)]
        compiled = dict(zip(self.dataset_indices, self.parts))
        self.dataset_indices = list(dict.fromkeys([*saved_indices, *used_indices]))
        self.saved_part_count = len(saved_indices)
        self.parts = [compiled.get(index) or self._compile_dataset(index) for index in self.dataset_indices]
        self.phases = [
            Phase(start, [weights[index] for index in self.dataset_indices]) for start, weights in self.schedule
        ]
        self._derive_traits()

    def _derive_traits(self) -> None:
        is_version1, sources = self.parts[0].options.is_version1, [part.source for part in self.parts]
        self.splits |= any(source.splits for source in sources)
        self.explicit_rank = next((source.explicit_rank for source in sources if source.explicit_rank), None)
        self.domain = next((source.domain for source in sources if source.domain), None)
        for source in sources:
            if isinstance(source, SequenceSource) and source.is_partitioned:
                source.splits = any(source.splits for source in sources)
        if self.stop == "all":
            self.is_infinite = any(
                part.is_infinite for part, weight in zip(self.parts, self.phases[-1].weights) if weight
            )
        else:
            self.is_infinite = self.stop == "never" or all(part.is_infinite for part in self.parts)
        self.is_shuffled = is_version1 or all(source.is_shuffled for source in sources)
        self.has_content_ids = is_version1
        if self.numbers_parts:
            for source in (nested.source for part in self.parts for nested in part.iterate_plans()):
                if isinstance(source, MixSource):
                    source.reports_shares = False

    @property
    def repeats_finite_parts(self) -> bool:
        """Whether the mix is infinite because it repeats datasets, each of whose samples should come once in turn."""
        return self.stop == "never" and not all(part.source.is_infinite for part in self.parts)

    def create_node(self, scope: SeedScope) -> Node:
        return Node(self, tuple(part.root for part in self.parts), scope)

    def compute_fingerprint(self) -> str:
        return xxh3_64_hexdigest(repr([part.source.compute_fingerprint() for part in self.parts]).encode())

    def describe_data(self) -> dict[str, Any]:
        return {
            "source": "mix" if self.has_jitter else "round robin",
            "probs": self.schedule[0].weights if len(self.schedule) == 1 else list(map(list, self.schedule)),
            "unit": "a function" if callable(self.unit) else self.unit or "samples",
            "stop": self.stop,
        }

    def describe_traits(self) -> dict[str, bool]:
        """Return what the datasets decide about the epochs of the whole mix, which new datasets must not change."""
        return {
            "mix's property that all datasets are shuffled": self.is_shuffled,
            "mix's property that it is split among the ranks": self.splits,
            "mix's property that it is infinite": self.is_infinite,
            "mix's property that it repeats finite datasets": self.repeats_finite_parts,
        }


class NestedSource(MixSource):
    """A dataset with its own `repeat` or `with_epoch`, which other stages follow."""

    name = "source"
    numbers_parts = reports_shares = False

    def __init__(self, plan: Plan) -> None:
        super().__init__([plan].__getitem__, [Phase(0, [1.0])], "first", plan.source.seed, has_jitter=False)
        self.has_default_seed = plan.source.has_default_seed

    def describe_data(self) -> dict[str, Any]:
        return {"source": "dataset"}
