"""How a loader's own `with_epoch` and `repeat` map its epochs onto traversals of its dataset."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property

from streamshard.datasets.nested import MixSource
from streamshard.loader.loader_plan import LoaderPlan
from streamshard.loader.position import Position
from streamshard.pipeline.context import Context
from streamshard.stages.batch import Batched, Convert
from streamshard.stages.repeat import Looping

_MAX_SILENT_REPLAY_STEPS = 10_000


@dataclass(frozen=True)
class Schedule:
    loader_plan: LoaderPlan
    looping: Looping
    worker_count: int

    def _create_first_context(self) -> Context:
        return self.loader_plan.create_context(0, self.worker_count)

    def _count_seekable_steps(self) -> int | None:
        """Return the steps of one traversal, if the pipeline can seek to any of them."""
        context = self._create_first_context()
        can_seek = self.loader_plan.is_seekable(context) and not self.loader_plan.plan.is_looped
        return self.loader_plan.count_steps(context) if can_seek else None

    @cached_property
    def continues(self) -> bool:
        """Whether each epoch begins where the previous one ended. Otherwise each has a new order."""
        plan = self.loader_plan.plan
        if self.looping.repetition_count is not None or self.looping.limit is None:
            return False
        if not plan.is_infinite and self._count_seekable_steps():
            return True
        if plan.options.is_version1:
            return not (plan.is_infinite or plan.source.is_shuffled or plan.is_looped)
        repeats_parts = isinstance(plan.source, MixSource) and plan.source.repeats_finite_parts and plan.is_infinite
        return (not plan.source.is_shuffled and not plan.continues) or (repeats_parts and self.loader_plan.is_resumable)

    @cached_property
    def carries_state(self) -> bool:
        """Whether an epoch can begin from the last state of the previous one, which saves a replay."""
        if not self.continues or self.loader_plan.plan.options.is_version1:
            return False
        context = self._create_first_context()
        return self.loader_plan.records_state(context) and not self.loader_plan.needs_balancing(context)

    def get_start(self, epoch: int, previous: Position | None = None) -> Position:
        """Return the position at which `epoch` begins. `previous` is where an earlier epoch ended, if that is known."""
        if not self.continues:
            return Position(epoch)
        if previous is not None and self.can_continue_from(previous) and previous.epoch == epoch - 1:
            return replace(previous, epoch=epoch, step=0, is_finished=False)
        skipped_count = epoch * (self.looping.limit or 0)
        repetition, repetition_step = divmod(skipped_count, self._count_seekable_steps() or skipped_count + 1)
        return Position(epoch, repetition=repetition, repetition_step=repetition_step)

    def can_continue_from(self, position: Position) -> bool:
        return self.carries_state and position.step == self.looping.limit and position.state is not None

    def warn_of_long_replay(self, start: Position) -> None:
        is_replayed = start.state is None and not self.loader_plan.is_seekable(self._create_first_context())
        if (
            self.continues
            and is_replayed
            and self.loader_plan.plan.is_infinite
            and start.repetition_step > _MAX_SILENT_REPLAY_STEPS
        ):
            warnings.warn(
                f"Epoch {start.epoch} continues an infinite stream, so the loader first replays its "
                f"{start.repetition_step:,} earlier steps. Load a saved state to begin at once.",
                stacklevel=4,
            )

    def create_context(self, position: Position) -> Context:
        if self.continues:
            epoch = position.repetition
        elif self.loader_plan.plan.continues:
            epoch = position.epoch * (self.looping.repetition_count or 1) + position.repetition
        else:
            epoch = position.epoch + (position.repetition << 32)
        context = self.loader_plan.create_context(
            epoch, self.worker_count, history=position.history, item_limit=position.item_limit
        )
        is_truncated = self.looping.limit is not None and not self.continues
        return replace(context, is_truncated=True) if is_truncated else context

    def compute_length(self, start: Position) -> int | None:
        """Return the steps of the epoch that continues from `start`, including those before it."""
        start = self.get_start(start.epoch) if start.is_finished else start
        current_length = self.loader_plan.compute_length(self.create_context(start))
        later_count = (self.looping.repetition_count or 0) - start.repetition - 1
        if current_length is None or later_count < 0:
            return None
        later_length = later_count and self.loader_plan.compute_length(self.create_context(Position(start.epoch)))
        return start.step - start.repetition_step + current_length + later_count * (later_length or 0)

    def compute_declared_length(self, dataset_length: int, loader_stage: Batched | Convert) -> int | None:
        """Return the steps that follow from the `with_length` of the dataset, if no later stage obscures them."""
        if not self.looping.repetition_count or self.loader_plan.stage_groups:
            return None
        if isinstance(loader_stage, Batched):
            size = loader_stage.size
            dataset_length = (dataset_length + (size - 1 if loader_stage.partial else 0)) // size
        return dataset_length * self.looping.repetition_count
