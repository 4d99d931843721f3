"""One iteration of a loader, which is one epoch: its repetitions, and what happens between them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch

from streamshard.executors.device_decoding import DeviceDecoder
from streamshard.loader.padded_batch import hide_padding_key
from streamshard.loader.position import Position
from streamshard.loader.repetition import Repetition, Runtime
from streamshard.loader.schedule import Schedule
from streamshard.loader.steps import Step
from streamshard.pipeline.stats import Stats


class EpochIterator:
    def __init__(self, schedule: Schedule, start: Position) -> None:
        self.schedule, self.start, self._position = schedule, start, start
        self.epoch, self.step = start.epoch, start.step
        self.is_committed = False
        """It is known not to be a peek."""
        self._repetition: Repetition | None = None
        self._earlier_stats = Stats()
        self._start_time, self._stop_time, self._wait_seconds = perf_counter(), 0.0, 0.0
        self.padding: torch.Tensor | None = None

    @property
    def is_running(self) -> bool:
        return not self._stop_time

    def iterate_batches(
        self, runtime: Runtime, on_step: Callable[[], None], on_commit: Callable[[], None], checks_empty: bool
    ) -> Iterator[Any]:
        """`on_step` is called before each batch is yielded, and `on_commit` once this is known not to be a peek."""
        loader_plan, limit = self.schedule.loader_plan, self.schedule.looping.limit
        needs_finishing = not runtime.transfer.is_noop or bool(loader_plan.final_stages) or loader_plan.tail == "pad"
        request_time = perf_counter()
        try:
            while not self._position.is_finished and self.step != limit:
                self._repetition = repetition = self._open_repetition(runtime)
                # Uneven ranks need not all reach the later repetitions.
                requires_all_ranks = loader_plan.is_even or self._position.repetition == 0
                decoder = DeviceDecoder(loader_plan.plan.root, repetition.peek_batches, runtime.transfer.target_gpu)
                try:
                    for step in repetition.iterate_steps(
                        may_be_peek=not self.is_committed, requires_all_ranks=requires_all_ranks
                    ):
                        if decoder.is_needed:
                            step = step._replace(batch=decoder.decode(step.batch))
                        batch = self._finish_batch(repetition, step, runtime) if needs_finishing else step.batch
                        repetition.count_delivery()
                        self.step += 1
                        self._wait_seconds += perf_counter() - request_time
                        on_step()
                        yield batch
                        del batch, step
                        request_time = perf_counter()
                        repetition.commit()
                        if not self.is_committed:
                            self.is_committed = True
                            on_commit()
                        if self.step == limit:
                            break
                    else:
                        repetition.commit()
                        if checks_empty:
                            repetition.check_not_empty()
                        self._advance_repetition(repetition)
                finally:
                    decoder.close()
                    repetition.close()
            self._position = replace(self._position, is_finished=True)
            on_commit()
        finally:
            self._stop_time = perf_counter()

    def _open_repetition(self, runtime: Runtime) -> Repetition:
        if runtime.executor is not None:
            runtime.executor.stop()
        return Repetition(
            self.schedule.loader_plan, self.schedule.create_context(self._position), self._position, runtime
        )

    def _advance_repetition(self, repetition: Repetition) -> None:
        position, repetition_count = self._position, self.schedule.looping.repetition_count
        # A rank's share may be empty in one repetition and not in the next, but infinite empty ones would never end.
        is_empty = repetition.step == 0 and not position.history
        if is_empty if repetition_count is None else position.repetition + 1 >= repetition_count:
            self._position = replace(position, is_finished=True)
            return
        self._earlier_stats.add(repetition.collect_stats())
        # An epoch that was to begin beyond this repetition's end has now learned its length.
        skipped_count, step = divmod(max(position.repetition_step - repetition.step, 0), repetition.step or 1)
        self._position = Position(self.epoch, repetition=position.repetition + 1 + skipped_count, repetition_step=step)
        self._repetition = None

    def _finish_batch(self, repetition: Repetition, step: Step, runtime: Runtime) -> Any:
        loader_plan = self.schedule.loader_plan
        if loader_plan.tail == "pad":
            size = len(step.sample_ids)
            self.padding = torch.arange(size) >= size - step.padding_count
            if isinstance(step.batch, dict):
                step = step._replace(batch={**step.batch, "__pad__": self.padding})
        batch = repetition.apply_final_stages(step) if loader_plan.final_stages else step.batch
        return hide_padding_key(batch if runtime.transfer.is_noop else runtime.transfer(batch))

    def get_position(self) -> Position:
        position = replace(self._position, step=self.step)
        return position if self._repetition is None else self._repetition.get_position(position)

    def collect_stats(self) -> Stats:
        stats = Stats()
        stats.add(self._earlier_stats)
        if self._repetition is not None:
            stats.add(self._repetition.collect_stats())
        stats.steps, stats.waited = self.step - self.start.step, self._wait_seconds
        stats.elapsed = (self._stop_time or perf_counter()) - self._start_time
        return stats
