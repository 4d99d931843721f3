"""The interface between `write` and a source of samples."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from streamshard.tasks.output_pattern import OutputPattern
from streamshard.tasks.runner import Runner
from streamshard.tasks.spill import SpillDirectory, SpillIndex


@dataclass(frozen=True)
class SourceSamples:
    """The result of `WriteSource.spill_samples`."""

    parts: list[SpillIndex]
    """The spilled samples, in source order."""
    classes: list[str] | None = None
    """The name of each class number, or None if the source did not number any."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """The names of the skipped files, by reason."""


class WriteSource(ABC):
    """The base class of the sources that `write` accepts."""

    duplicate_key_remedy = "Give each sample a unique key."

    def restore_on_failure(self) -> AbstractContextManager[None]:
        """Return a context for a whole write. If it fails, the source can produce the same samples again."""
        return nullcontext()

    @abstractmethod
    def spill_samples(self, spill: SpillDirectory, runner: Runner, target: OutputPattern) -> SourceSamples:
        """Store the record of every sample, with a validated key.

        Args:
            spill: The directory in which to store the records.
            runner: The runner for parallel tasks.
            target: The output of the write, which must not be read as input.
        """
