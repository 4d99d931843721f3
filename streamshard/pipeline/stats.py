"""What an epoch has read, skipped and spent."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any


@dataclass
class Stats:
    """Totals over one rank's workers for the current or latest epoch. `print` it for a summary.

    Attributes:
        samples: The samples read from the shards.
        bytes: The bytes of those samples.
        skipped: The skipped samples by stage and cause. The unread rest of a damaged unindexed shard counts as one.
        seconds: The time spent in each stage.
        steps: The batches that the training loop has received.
        waited: The seconds that the training loop waited for them.
        elapsed: The seconds since the epoch began.
        amounts: For each dataset of the outermost mix, by its index, the amount that the mix has emitted.
        fields: For each stage that dropped samples, the fields of one of them.
    """

    samples: int = 0
    bytes: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    waited: float = 0.0
    elapsed: float = 0.0
    fields: dict[str, list[str]] = field(default_factory=dict)
    amounts: Counter[int] = field(default_factory=Counter)
    _nested_seconds: float = field(default=0.0, repr=False, compare=False)

    def add(self, other: Stats) -> None:
        self.samples += other.samples
        self.bytes += other.bytes
        self.skipped.update(other.skipped)
        self.fields.update(other.fields)
        self.amounts.update(other.amounts)
        for stage_name, seconds in other.seconds.items():
            self.seconds[stage_name] = self.seconds.get(stage_name, 0.0) + seconds

    def to_dict(self) -> dict[str, Any]:
        """Return a snapshot of built-in types, which are the fastest to pickle."""
        return vars(self) | {name: dict(getattr(self, name)) for name in ("skipped", "seconds", "fields", "amounts")}

    @staticmethod
    def from_dict(values: dict[str, Any]) -> Stats:
        return replace(Stats(**values), skipped=Counter(values["skipped"]), amounts=Counter(values["amounts"]))

    def record_skip(self, stage_name: str, cause: str = "", sample: Any = None, count: int = 1) -> None:
        self.skipped[f"{stage_name}: {cause}" if cause else stage_name] += count
        if isinstance(sample, dict) and stage_name not in self.fields:
            self.fields[stage_name] = [str(name) for name in sample]

    def record_time(self, stage_name: str, seconds: float) -> None:
        """Attribute `seconds` to a stage, and not to the enclosing `measure`."""
        self.seconds[stage_name] = self.seconds.get(stage_name, 0.0) + seconds
        self._nested_seconds += seconds

    def measure[T](self, stage_name: str, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, and attribute its time to a stage, less the time attributed to others within it."""
        outer_seconds, self._nested_seconds, start = self._nested_seconds, 0.0, perf_counter()
        try:
            return function(*arguments)
        finally:
            seconds = perf_counter() - start
            self.seconds[stage_name] = self.seconds.get(stage_name, 0.0) + seconds - self._nested_seconds
            self._nested_seconds = outer_seconds + seconds

    @property
    def shares(self) -> dict[int, float]:
        """Each dataset's fraction of `amounts`, by its index in the mix. Datasets without an amount are left out."""
        return {index: amount / self.amounts.total() for index, amount in sorted(self.amounts.items()) if amount}

    @property
    def bottleneck(self) -> str:
        """The slowest stage, or "the training loop" if that waited for less than a tenth of the time."""
        if not self.seconds or self.waited < 0.1 * self.elapsed:
            return "the training loop"
        return max(self.seconds, key=self.seconds.__getitem__)

    def explain_empty_output(self) -> str:
        causes = ", ".join(f"{cause} dropped {count:,}" for cause, count in self.skipped.items())
        fields = "".join(f" {stage_name} saw the fields {names}." for stage_name, names in self.fields.items())
        return f"{self.samples:,} samples were read and none was emitted{': ' + causes if causes else ''}.{fields}"

    def __str__(self) -> str:
        share = self.waited / self.elapsed if self.elapsed else 0.0
        lines = [
            f"{self.steps:,} steps from {self.samples:,} samples ({self.bytes / 1e6:,.1f} MB) in {self.elapsed:.2f} s",
            f"The training loop waited {self.waited:.2f} s ({share:.0%}). Bottleneck: {self.bottleneck}.",
            *(f"  {seconds:8.3f} s  {stage_name}" for stage_name, seconds in self.seconds.items()),
            *(f"  {count:8,} skipped  {cause}" for cause, count in self.skipped.items()),
            *(f"  {fraction:8.2%} from dataset {index} of the mix" for index, fraction in self.shares.items()),
        ]
        return "\n".join(lines)
