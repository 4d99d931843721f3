"""One traversal of the dataset, as one rank's training process runs it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from streamshard.datasets.identity import create_replay_error, describe_settings
from streamshard.distributed.channel import Channel, can_communicate
from streamshard.domain.lockstep import LockstepChecker
from streamshard.errors import ShardError, StateError
from streamshard.executors.device import DeviceTransfer
from streamshard.executors.executor import WAIT_STAGE_NAME, Executor, ReplySource
from streamshard.executors.prefetch import Prefetcher
from streamshard.loader.balancer import StepBalancer
from streamshard.loader.loader_plan import LoaderPlan
from streamshard.loader.merge import Merge, Readers
from streamshard.loader.position import Position, count_emitted_items
from streamshard.loader.steps import BatchQueue, Step, iterate_local_steps
from streamshard.order.partitioning import Reader
from streamshard.order.tails import create_uneven_tail_error
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS, Keys
from streamshard.pipeline.rng import preserve_rng
from streamshard.pipeline.state import InputState, State, wrap_state
from streamshard.pipeline.stats import Stats
from streamshard.pipeline.stream import Input, Node
from streamshard.stages.sample_stage import SampleProcessor

_CONFLICT_CHECK_INTERVAL = 256
_SETTLE_TIMEOUT_SECONDS = 10


def compute_config_fingerprint(loader_plan: LoaderPlan, context: Context, step: int) -> str:
    """Return a description of what all ranks must have in common."""
    plans = list(loader_plan.plan.iterate_plans())
    data = xxh3_64_hexdigest(repr(list(map(describe_settings, plans))).encode())[:8]
    # Resampling ranks do not partition anything, so their random seeds may differ.
    seeds = [plan.seeds[plan.source.has_default_seed and plan.source.is_infinite :] for plan in plans]
    settings = (
        seeds,
        loader_plan.plan.get_source_layouts(context),
        loader_plan.plan.source.ranks_per_node,
        len(context.history),
        context.item_limit,
        loader_plan.batch_size,
        loader_plan.tail,
        [stage.name for stage in loader_plan.plan.stages],
    )
    settings_hash = xxh3_64_hexdigest(repr(settings).encode())[:8]
    return f"epoch {context.epoch} from step {step} of data {data} with settings {settings_hash}"


@dataclass(frozen=True)
class Runtime:
    """What the repetitions of one epoch share."""

    executor: Executor | None
    transfer: DeviceTransfer
    sync_timeout: float
    owner: object
    reads_ahead: bool
    """The consumer takes each batch one step early, so a state must not count the latest."""
    communicates: bool = True
    """False where one rank computes a step by itself."""


class _Snapshot(NamedTuple):
    """The parts of a `Position` that change with each step."""

    step: int
    digest: int
    state: InputState | None = None
    padding_keys: Keys = NO_KEYS


class Repetition:
    """Starts at `start`: directly where it has or can compute a state, and otherwise by replaying the earlier steps."""

    def __init__(self, loader_plan: LoaderPlan, context: Context, start: Position, runtime: Runtime) -> None:
        self._loader_plan, self.context, self._start, self._runtime = loader_plan, context, start, runtime
        self.step_count = loader_plan.count_steps(context)
        self._is_seekable, self._records_state = loader_plan.is_seekable(context), loader_plan.records_state(context)
        self._is_balanced = loader_plan.needs_balancing(context)
        if self._is_balanced and loader_plan.tail == "exact" and loader_plan.batch_size == 1:
            raise create_uneven_tail_error("the number of samples is not known, and the loader's items cannot be split")
        self.step = self._choose_first_step()
        self._digest = start.digest or 0 if self.step else 0
        self._channel: Channel | None = None
        if runtime.communicates and context.layout.rank_count > 1 and can_communicate(context.rank):
            first_step = self.step if self._is_balanced else start.repetition_step
            config = compute_config_fingerprint(loader_plan, context, first_step if loader_plan.is_even else 0)
            self._channel = Channel(context.rank, config, runtime.sync_timeout, runtime.owner)
        self._final_stages = SampleProcessor(loader_plan.get_final_stages(), replace(context, requires_counts=True))
        self._input: Input | None = None
        self._queue: BatchQueue | None = None
        self._prefetcher: Prefetcher | None = None
        self._balancer: StepBalancer | None = None
        self._worker_stats: dict[int, dict[str, Any]] = {}
        self._latest: _Snapshot | None = None
        self._previous: _Snapshot | None = None

    def _choose_first_step(self) -> int:
        start = self._start
        if self._is_seekable:
            # The last steps come from the workers' tails, out of turn. Those few are replayed.
            max_step = (
                start.repetition_step
                if self.step_count is None
                else self.step_count - 2 * self.context.layout.worker_count - 2
            )
            return max(min(start.repetition_step, max_step), 0)
        if start.state is None and not start.can_replay:
            raise StateError(
                "This epoch cannot be replayed, because it has changed a mix, or its layout with parts of samples "
                "pending. Pass the list of all ranks' states, from gather_state_dict(), and keep the same stages."
            )
        return start.repetition_step if start.state is not None and self._records_state else 0

    @property
    def _is_only_padding(self) -> bool:
        """Whether this rank has no sample at all, and pads with another rank's."""
        sample_count = self._loader_plan.count_samples(self.context, self.context.reader.rank)
        return self._loader_plan.tail == "pad" and bool(self.step_count) and sample_count == 0

    def _open_queue(self) -> BatchQueue:
        loader_plan, context = self._loader_plan, self.context
        executor, transfer = self._runtime.executor, self._runtime.transfer
        rank, workers = 0 if self._is_only_padding else context.reader.rank, range(context.layout.worker_count)
        contexts = [loader_plan.create_reader_context(context, Reader(rank, worker)) for worker in workers]
        replies: ReplySource | None = executor
        if executor is not None and transfer.pins and not loader_plan.stage_groups:
            # A final stage expects the batch on the CPU, and so does a rank to which it is sent.
            prepare = transfer.pin if loader_plan.final_stages or self._is_balanced else transfer.start_copy
            replies = self._prefetcher = Prefetcher(executor, len(workers), prepare)
        readers = Readers(contexts, executor, replies, self._records_state)
        tree = loader_plan.build_tree(context, readers, transfer.allocate_pinned if transfer.pins else None)
        has_state = self._start.state is not None and self._records_state
        state = self._start.state if has_state else self._compute_state(tree.root, contexts)
        assert state is not None
        reader_nodes = set() if executor is None else set(loader_plan.plan.root.iterate_nodes())
        uses_rng = any(node.stage.uses_global_rng for node in tree.root.iterate_nodes() if node not in reader_nodes)
        self._input = Input(tree.root.open(tree.context, state.parent), state, preserves_rng=uses_rng)
        is_local_user_code = executor is None or bool(loader_plan.stage_groups)
        self._input.copies_items = self._is_balanced and is_local_user_code and tree.root.may_reuse_items
        self._queue = queue = BatchQueue(self._input, tree.collator, is_grouped=loader_plan.is_grouped)
        try:
            queue.padding_source = self._input.restore(self._start.padding_keys if has_state else NO_KEYS)
        finally:
            self._worker_stats = {} if executor is None else executor.stats
        return queue

    def _compute_state(self, node: Node, contexts: list[Context]) -> InputState:
        if not isinstance(node.stage, Merge):
            return InputState(wrap_state(self._compute_state(node.parents[0], contexts).parent))
        item_counts = count_emitted_items(self._loader_plan, self.context, self.step)
        inputs = {
            worker: InputState(self._loader_plan.plan.compute_state(context, item_count))
            for worker, (context, item_count) in enumerate(zip(contexts, item_counts))
        }
        return InputState(State({"next_worker": self.step % len(contexts)}, inputs))

    def iterate_steps(self, *, may_be_peek: bool, requires_all_ranks: bool) -> Iterator[Step]:
        """Yield the steps from the start position on. With `requires_all_ranks`, the last waits for them to begin."""
        loader_plan, channel, start = self._loader_plan, self._channel, self._start
        if channel is not None and requires_all_ranks and not self._is_balanced:
            channel.announce()
        else:
            requires_all_ranks = False
        queue = self._open_queue()
        if self._is_balanced and channel is not None:
            self._balancer = StepBalancer(queue, channel, loader_plan.tail, self.step, self.context.origin)
            steps = self._balancer.iterate_steps(may_be_peek=may_be_peek and self.step == start.repetition_step)
        else:
            remaining_count = None if self.step_count is None else self.step_count - self.step
            steps = iterate_local_steps(queue, loader_plan.tail, remaining_count, is_only_padding=self._is_only_padding)
        self._replay(steps)
        domain, lockstep = loader_plan.plan.source.domain, None
        if domain is not None:
            config = compute_config_fingerprint(loader_plan, self.context, start.repetition_step)
            lockstep = LockstepChecker(domain.coordinates, self.context.rank, config)
        for step in steps:
            self._count_step(step)
            if lockstep is not None:
                lockstep.check_step(self.step, step.sample_ids.tobytes())
            # Not after the last step, when the process that hosts the store may have ended.
            if channel is not None and (self.step % _CONFLICT_CHECK_INTERVAL == 0 or self.step == self.step_count):
                channel.check_conflict()
                if requires_all_ranks and self.step == self.step_count and self.step > start.repetition_step + 1:
                    channel.wait_for_announcements()
            yield step
            del step
        if lockstep is not None:
            lockstep.check_step(self.step + 1, b"")
        if channel is not None and requires_all_ranks:
            channel.commit()
            channel.wait_for_announcements()
        if loader_plan.tail == "drop" and (dropped_count := len(queue.tail) % queue.max_batch_size):
            self.context.stats.skipped["short last batch"] += dropped_count

    def _count_step(self, step: Step) -> None:
        self.step += 1
        if not self._is_seekable:
            self._digest = xxh3_64_intdigest(step.sample_ids.tobytes(), self._digest)

    def _replay(self, steps: Iterator[Step]) -> None:
        start = self._start
        if self.step >= start.repetition_step:
            return
        while self.step < start.repetition_step and (step := next(steps, None)) is not None:
            self._count_step(step)
        is_checked = start.digest is not None and not self._is_seekable
        if is_checked and (self.step, self._digest) != (start.repetition_step, start.digest):
            raise create_replay_error(start.repetition_step, start.stage_difference)

    def count_delivery(self) -> None:
        """Move the position past the latest step, which the training loop now receives."""
        self._previous, self._latest = self._latest, self._take_snapshot()

    def _take_snapshot(self) -> _Snapshot:
        """Snapshots are taken between steps, so that a state stays consistent if a read is interrupted."""
        queue = self._queue
        if queue is None or not self._records_state or (self._balancer is not None and not self._balancer.is_settled):
            return _Snapshot(self.step, self._digest)
        padding_keys = NO_KEYS if len(queue.tail) else queue.padding_source.keys
        return _Snapshot(self.step, self._digest, queue.get_state(), padding_keys)

    def _settle(self, timeout: float | None) -> None:
        if self._balancer is not None and self._balancer.settle(timeout):
            self._latest = self._take_snapshot()

    def peek_batches(self, count: int) -> list[Any]:
        """Return up to `count` batches that are likely to come next. They stay pending in the state."""
        queue = self._queue
        if queue is None or self._input is None or (self._balancer is not None and not self._balancer.is_settled):
            return []
        try:
            if not queue.is_exhausted:
                queue.fill(count)
        except Exception as error:  # It is raised after the batches before it.
            self._input.parent.deferred_error = error
        return [step.batch for step in islice(queue.steps, count)]

    def apply_final_stages(self, step: Step) -> Any:
        with preserve_rng(any(stage.uses_global_rng for stage in self._loader_plan.final_stages)):
            return self._final_stages.process(step.batch, int(step.sample_ids[-1]), self.context.origin)

    def commit(self) -> None:
        """Declare that this is not a peek, and wait until the ranks that depend on the latest step have been served."""
        if self._channel is not None:
            self._channel.commit()
            if self._balancer is not None and not self._balancer.is_settled:
                self._settle(None)

    def get_position(self, base: Position) -> Position:
        """Return `base` with the progress of this repetition."""
        if self._balancer is not None and not self._balancer.is_settled:
            self._settle(_SETTLE_TIMEOUT_SECONDS)
        snapshot = self._latest
        if self._runtime.reads_ahead and not base.is_finished and snapshot is not None:
            snapshot, base = self._previous, replace(base, step=base.step - 1)
        if snapshot is None:
            return base
        step, digest, state, padding_keys = snapshot
        return replace(base, repetition_step=step, digest=digest, state=state, padding_keys=padding_keys)

    def check_not_empty(self) -> None:
        stats, plan = self.collect_stats(), self._loader_plan.plan
        is_certain = self.context.layout.rank_count == 1 or self._is_balanced or plan.source.total == 0
        if self.step == 0 and is_certain and not self.context.history and plan.has_empty_input(stats):
            raise ShardError(f"The loader has no batch to give: {stats.explain_empty_output()}")

    def collect_stats(self) -> Stats:
        total = Stats()
        for stats in map(Stats.from_dict, list(self._worker_stats.values())):
            total.add(stats)
        total.add(self.context.stats)
        total.seconds.pop(WAIT_STAGE_NAME, None)
        return total

    def close(self) -> None:
        """Release the shards and the batches. The position stays available."""
        if self._balancer is not None:
            self._balancer.close()
        if self._channel is not None:
            self._channel.close(has_left_early=self._balancer is not None and not self._balancer.is_finished)
        if self._input is not None:
            self._input.close()
        if self._prefetcher is not None:
            self._prefetcher.close()
        self._input = self._prefetcher = None
        if self._balancer is None or self._balancer.is_settled:
            self._queue = self._balancer = None
