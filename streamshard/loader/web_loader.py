"""WebLoader: the loader that users hold."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from streamshard.datasets.data_pipeline import FluidWrapper, is_plain_pipeline
from streamshard.datasets.identity import adopt_seeds, get_source_seeds
from streamshard.datasets.indexed_dataset import IndexedDataset
from streamshard.datasets.snapshot import Snapshot, take_snapshot
from streamshard.datasets.stage_list import StageList
from streamshard.distributed.collectives import gather_rows, gather_states
from streamshard.errors import StateError
from streamshard.executors.device import DeviceTransfer
from streamshard.executors.executor import Executor, WorkerSettings
from streamshard.executors.thread import check_thread_safety
from streamshard.integrations.accelerate import create_double_split_error, reject_rebuilt_loader
from streamshard.integrations.lightning_caller import check_epoch_length, synchronize_with_caller
from streamshard.loader.arguments import check_arguments
from streamshard.loader.checkpoint import save_checkpoint
from streamshard.loader.epoch import EpochIterator
from streamshard.loader.epoch_counters import get_epoch_counter
from streamshard.loader.executor_pool import ExecutorPool, create_thread_executor
from streamshard.loader.explain import explain_schedule
from streamshard.loader.loaded_state import LoadedState, States
from streamshard.loader.loader_plan import LoaderPlan
from streamshard.loader.map_style import MapStyleSource
from streamshard.loader.position import Position
from streamshard.loader.rebatch import Rebatch
from streamshard.loader.repetition import Runtime
from streamshard.loader.schedule import Schedule
from streamshard.loader.seek import SeekRequest, compute_position, read_step_keys
from streamshard.pipeline.context import Context
from streamshard.pipeline.epochs import check_epoch, get_environment_epoch
from streamshard.pipeline.nesting import PlanOptions
from streamshard.pipeline.stats import Stats
from streamshard.stages.batch import Batched, Convert


class WebLoader(StageList):
    """Runs a dataset in workers, keeps the ranks in step, and resumes.

        loader = WebLoader(dataset, batch_size=64, num_workers=4).rebatch(64, buffer=1000)
        for epoch in range(90):
            loader.set_epoch(epoch)
            for images, labels in loader: ...

    It takes the arguments of torch's `DataLoader`, but is not one, so that frameworks do not split it again.

    Args:
        dataset: A streamshard dataset, any other iterable, or a map-style dataset.
        batch_size: The samples in a batch of one rank. None passes the dataset's items on as they are.
        shuffle: For a map-style dataset, whether each epoch has a new order.
        sampler: For a map-style dataset, the sampler that sets the order.
        batch_sampler: For a map-style dataset, the sampler that makes the batches.
        num_workers: The number of workers. With 0, the dataset runs in the calling thread.
        collate_fn: A function from a list of samples to a batch. By default, torch's `default_collate`.
        pin_memory: Whether to put the tensors of each batch into pinned memory.
        drop_last: Whether to leave out a short last batch, as `tail="drop"` does.
        timeout: If positive, the seconds after which a worker that sends nothing is an error.
        worker_init_fn: Is called in each worker with its number, before it reads.
        multiprocessing_context: The start method of worker processes, or its context.
        generator: For a map-style dataset, the generator of its order.
        prefetch_factor: How many messages each worker sends ahead. By default 2.
        persistent_workers: Whether worker processes stay between epochs.
        pin_memory_device: Has no effect.
        in_order: Has no effect: the order is always deterministic.
        tail: What happens at the end of an epoch. "exact": equal steps, and every sample once. "drop": equal steps of
            full batches. "pad": the same, by repeating samples; see `padding`. "uneven": steps may differ.
        device: Where to put the tensors of each batch.
        sync_timeout: The seconds that a rank waits for the others.
        worker_type: "process", or "thread" for workers in this process. Both yield the same batches and states.
    """

    # accelerate.skip_first_batches builds a DataLoader from these attributes, and offers no other hook.
    collate_fn, prefetch_factor = staticmethod(reject_rebuilt_loader), None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        tail: str = "exact",
        device: torch.device | str | int | None = None,
        sync_timeout: float = 1800.0,
        worker_type: str = "process",
    ) -> None:
        check_arguments(batch_size, drop_last, num_workers, timeout, prefetch_factor, tail, worker_type)
        super().__init__([])
        self.dataset, self.batch_size, self.num_workers, self.drop_last = dataset, batch_size, num_workers, drop_last
        self._tail, self._device, self._pins, self._sync_timeout = tail, device, pin_memory, sync_timeout
        self._uses_threads = worker_type == "thread" and num_workers > 0
        self._settings = WorkerSettings(
            num_workers, timeout, worker_init_fn, multiprocessing_context, prefetch_factor, persistent_workers
        )
        self._epochs = get_epoch_counter(dataset)
        self._explicit_epoch: int | None = None
        self._seek: SeekRequest | None = None
        self._loaded_states: States | None = None
        """Not yet used up. Unlike the position from them, they apply to a derived loader too."""
        self._adopted: tuple[PlanOptions, list[int]] = PlanOptions(), []
        """The options and the default seeds of the latest loaded state, which later epochs keep."""
        self._stage: Batched | Convert = Convert(collate_fn)
        if batch_size is not None:
            self._stage = Batched(batch_size, collate_fn or default_collate, not drop_last)
        self._map_style: MapStyleSource | None = None
        order = batch_sampler if sampler is None else sampler
        if isinstance(dataset, IndexedDataset):
            self._source = dataset.to_pipeline(shuffle=bool(shuffle), sampler=order)
        elif hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
            ordering = {"shuffle": shuffle, "sampler": sampler, "batch_sampler": batch_sampler, "generator": generator}
            self._wrap_torch_loader(batch_size=batch_size, collate_fn=collate_fn, drop_last=drop_last, **ordering)
        elif shuffle or order is not None:
            raise ValueError("A stream has its own order: use dataset.shuffle(n), or WebDataset(urls, sampler=...).")
        else:
            self._source = dataset if is_plain_pipeline(dataset) else FluidWrapper(dataset)

    def _wrap_torch_loader(self, **keywords: Any) -> None:
        if self._uses_threads:
            raise ValueError('A map-style dataset other than IndexedDataset needs worker_type="process".')
        pins = self._pins or (self._device is not None and torch.device(self._device).type == "cuda")
        keywords["pin_memory"] = pins and torch.cuda.is_available()
        self._map_style = MapStyleSource(self.dataset, self._settings, **keywords)
        self._source = FluidWrapper(self._map_style).with_length(len(self._map_style))
        self._stage, self._settings = Convert(), WorkerSettings()

    def _reset(self) -> None:
        self._schedule: Schedule | None = None
        self._snapshot: Snapshot = []
        self._executors = ExecutorPool()
        self._latest: EpochIterator | None = None
        self._loaded: LoadedState | None = None
        self._previous_end: Position | None = None
        self._read_ahead_padding: tuple[torch.Tensor | None] | None = None
        """If the consumer reads ahead, the padding of the batch that it is working on."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.compose())

    def append(self, f: Any) -> None:
        super().append(f)
        self._schedule = None

    def rebatch(
        self, batch_size: int, buffer: int = 1000, *, initial: int | None = None, partial: bool = True
    ) -> WebLoader:
        """Return a loader that mixes the samples of all workers' batches through a buffer, and batches them again.

        Args:
            batch_size: The size of the new batches.
            buffer: The number of samples in the full buffer.
            initial: Samples begin to leave when the buffer has this many. By default they wait until it is full.
            partial: Whether to emit a short last batch.
        """
        return self.compose(Rebatch(batch_size, buffer, initial, partial))

    def set_epoch(self, epoch: int) -> None:
        """Set the `epoch` of the iterations from now on. Call it with the same number on every rank."""
        self._explicit_epoch = check_epoch(epoch)

    def seek(self, step: int) -> None:
        """Start the next iteration at `step` of its epoch, counted from 0. Call it with the same step on every rank."""
        compute_position(*self._get_resume_start(get_environment_epoch()), step)
        self._seek, self._latest = SeekRequest(step), None

    def get_step_keys(self, step: int) -> list[tuple[str, str]]:
        """Return the (URL, key) pairs of this rank's batch at `step` of the current or latest epoch, from indexes."""
        if self._latest is not None and self._requested_epoch in (None, self._latest.epoch):
            return read_step_keys(self._latest.schedule, self._latest.start, step)
        return read_step_keys(*self._get_resume_start(get_environment_epoch()), step)

    @property
    def sampler(self) -> WebLoader:
        """The loader itself, because Lightning and many scripts call `loader.sampler.set_epoch`."""
        return self

    @property
    def padding(self) -> torch.Tensor | None:
        """With tail="pad", which samples of the latest batch are repeats. For a dict, also `batch["__pad__"]`."""
        if self._latest is None:
            return None
        return self._latest.padding if self._read_ahead_padding is None else self._read_ahead_padding[0]

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return all ranks' rows for the latest batch, in rank order and without padding. All ranks must call it.

        Args:
            tensor: A row for each sample of this rank's batch. Ranks may have different numbers. If it requires a
                gradient, all ranks must also call `backward`.
        """
        context = self._create_context()
        return gather_rows(tensor, self.padding, context.reader.rank, context.layout.rank_count)

    def _create_context(self) -> Context:
        schedule = self._get_schedule() if self._latest is None else self._latest.schedule
        return schedule.loader_plan.plan.create_context(0, 1)

    def stats(self) -> Stats:
        """Return the samples, bytes, skips and times of the current or latest epoch, over this rank's workers."""
        return Stats() if self._latest is None else self._latest.collect_stats()

    def explain(self) -> str:
        """Return as text the source, the order, how the steps are equalized and how the loader resumes, with causes."""
        return explain_schedule(self._get_schedule(), self._get_epoch(get_environment_epoch()))

    def _compile(self, options: PlanOptions, seeds: Sequence[int] = ()) -> Schedule:
        plan = self._source.compile(options, self._stage)
        adopt_seeds(plan, list(seeds))
        if self._uses_threads:
            check_thread_safety(plan.root)
        return Schedule(LoaderPlan(plan, self.pipeline, self._tail), self._looping, max(self._settings.num_workers, 1))

    def _get_schedule(self) -> Schedule:
        """Return the schedule of the epochs that begin without a loaded state."""
        if (snapshot := take_snapshot(self._source)) != self._snapshot:
            self._snapshot = snapshot
            self._discard_schedule()
        if self._schedule is None:
            if self._loaded_states is not None:
                self._load(self._loaded_states)
            else:
                self._schedule = self._compile(*self._adopted)
        assert self._schedule is not None
        return self._schedule

    def _discard_schedule(self) -> None:
        """The dataset has changed. If the last epoch's end fits it as a state, as under new weights, continue there."""
        schedule, end = self._schedule, self._previous_end
        self._schedule = self._previous_end = None
        if schedule and end and schedule.can_continue_from(end) and self._loaded_states is None:
            with suppress(StateError):
                self._load(save_checkpoint(end, schedule.loader_plan, schedule.create_context(end)))
                self._loaded = None

    @property
    def _requested_epoch(self) -> int | None:
        """From `set_epoch`, on the loader or else on its dataset."""
        return self._epochs.explicit_epoch if self._explicit_epoch is None else self._explicit_epoch

    def _get_epoch(self, environment_epoch: int | None) -> int:
        loaded_epoch = None if self._loaded is None else self._loaded.position.epoch + self._loaded.position.is_finished
        candidates = (self._requested_epoch, environment_epoch, loaded_epoch, self._epochs.count)
        return next(epoch for epoch in candidates if epoch is not None)

    def _get_start(self, environment_epoch: int | None) -> tuple[Schedule, Position]:
        schedule, start = self._get_resume_start(environment_epoch)
        return schedule, start if self._seek is None else compute_position(schedule, start, self._seek.step)

    def _get_resume_start(self, environment_epoch: int | None) -> tuple[Schedule, Position]:
        schedule = self._get_schedule()
        epoch = self._get_epoch(environment_epoch)
        if self._loaded is not None and self._loaded.position.epoch == epoch:
            return self._loaded.schedule, self._loaded.position
        return schedule, schedule.get_start(epoch, self._previous_end)

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch, which is the same on every rank."""
        looping, dataset_length = self._looping, self._source._length
        if self._length is not None or (looping.limit is not None and looping.repetition_count is None):
            return (looping.limit or 0) if self._length is None else self._length
        latest = self._latest
        if latest is not None and latest.is_running and self._requested_epoch in (None, latest.epoch):
            schedule, start = latest.schedule, latest.start
        else:
            schedule, start = self._get_start(get_environment_epoch())
        step_count = schedule.compute_length(start)
        if step_count is None and dataset_length is not None:
            step_count = schedule.compute_declared_length(dataset_length, self._stage)
        if step_count is None:
            raise TypeError(
                "The loader's length is not known: its shards have no index (run `streamshard index`), a stage may "
                "drop samples, or it is infinite. with_epoch(n) gives epochs of a fixed length."
            )
        return min(step_count, looping.limit or sys.maxsize)

    def __iter__(self) -> Iterator[Any]:
        # The epoch is chosen at the first batch, so that set_epoch may come after iter().
        return self._iterate_batches(get_environment_epoch())

    def _iterate_batches(self, environment_epoch: int | None) -> Iterator[Any]:
        caller = synchronize_with_caller(self, has_loaded_state=self._loaded_states is not None)
        if caller.epoch is not None:
            self.set_epoch(caller.epoch)
        plan = self._get_schedule().loader_plan.plan
        is_distributed = plan.create_context(0, 1).rank.world_size > 1 and self._map_style is None
        if is_distributed and self._source._is_split_by_accelerate(plan):
            raise create_double_split_error("the prepared DataLoader iterates a WebLoader")
        if self._loaded is not None:
            self._loaded.count_votes()
        (schedule, start), loaded, seek = self._get_start(environment_epoch), self._loaded, self._seek
        # Not the count: the application may be setting its sampler's epoch itself, and the ranks must agree on that.
        if self._map_style is not None and (self._requested_epoch, environment_epoch) != (None, None):
            self._map_style.set_epoch(start.epoch)
        schedule.warn_of_long_replay(start)
        outer = self._latest if self._latest is not None and self._latest.is_running else None
        self._latest = current = EpochIterator(schedule, start)
        previous_padding: torch.Tensor | None = None

        def on_step() -> None:
            nonlocal previous_padding
            self._latest = current
            self._read_ahead_padding = (previous_padding,) if caller.reads_ahead else None
            previous_padding = current.padding
            if current.step == schedule.looping.limit and schedule.carries_state and schedule is self._schedule:
                self._previous_end = current.get_position() if not caller.reads_ahead else None

        def on_commit() -> None:
            if self._seek is seek:
                self._seek = None
            if loaded is not None and self._loaded is loaded:
                self._loaded, self._loaded_states = loaded.consume(start, is_empty=current.step == start.step), None
            self._epochs.count = start.epoch + 1

        executor, has_failed = self._acquire_executor(schedule, start), False
        try:
            transfer = DeviceTransfer(self._device, self._pins, schedule.loader_plan.plan.source.domain)
            runtime = Runtime(executor, transfer, self._sync_timeout, id(self), caller.reads_ahead)
            yield from current.iterate_batches(runtime, on_step, on_commit, self._source._checks_empty)
            self._read_ahead_padding = None
        except Exception, KeyboardInterrupt:
            has_failed = True
            raise
        finally:
            if self._latest is current and not current.is_committed and outer is not None and outer.is_running:
                self._latest = outer  # This was a peek in the middle of that iteration.
            if executor is not None:
                self._executors.release(schedule, executor, has_failed=has_failed)

    def _acquire_executor(self, schedule: Schedule, start: Position) -> Executor | None:
        if self._uses_threads:
            return create_thread_executor(schedule, start, self._settings)
        return self._executors.acquire_processes(schedule, self.dataset, self._settings)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position after the batches that it has yielded, as a small dict of JSON values."""
        if self._latest is None:
            self._get_schedule()
        latest, requested_epoch = self._latest, self._requested_epoch
        if latest is not None and requested_epoch in (None, latest.epoch):
            schedule, position = latest.schedule, latest.get_position()
        elif self._loaded is not None and requested_epoch is None and self._seek is None:
            schedule, position = self._loaded.schedule, self._loaded.position
        else:
            schedule, position = self._get_start(get_environment_epoch())
        return save_checkpoint(position, schedule.loader_plan, schedule.create_context(position))

    def gather_state_dict(self) -> list[dict[str, Any]]:
        """Return the states of all ranks, for `load_state_dict`. It is a collective: all ranks must call it."""
        return gather_states(self.state_dict())

    def load_state_dict(self, state: States) -> None:
        """Continue from `state`, one rank's or the list of all ranks' states, in the next iteration of its epoch."""
        with check_epoch_length(self):
            position = self._load(state)
            self._loaded_states, self._latest, self._explicit_epoch, self._seek = state, None, None, None
            self._epochs.count = position.epoch + position.is_finished

    def _load(self, states: States) -> Position:
        self._loaded = loaded = LoadedState(states, self._get_rank(), self._compile, self._sync_timeout)
        plan = loaded.schedule.loader_plan.plan
        self._adopted = plan.options._replace(is_version1=False), get_source_seeds(plan)
        self._schedule = self._compile(*self._adopted) if plan.options.is_version1 else loaded.schedule
        self._snapshot, self._previous_end = take_snapshot(self._source), loaded.position
        return loaded.position

    def _get_rank(self) -> int:
        plan = self._schedule.loader_plan.plan if self._schedule else self._source.compile(None, self._stage)
        return plan.create_context(0, 1).rank.rank

    def close(self) -> None:
        """End the persistent workers. The next iteration starts new ones."""
        self._executors.close()
