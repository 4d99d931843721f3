"""Equal steps where the counts are unknown: ranks compare their inventories, and send batches to those without any."""

import atexit
import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from streamshard.distributed.channel import Channel, PeerLeft
from streamshard.errors import RankError
from streamshard.executors.serialization import serialize
from streamshard.loader.steps import BatchQueue, Step, iterate_local_steps, pad_samples
from streamshard.order.tails import RankInventory, StepPlan, plan_step
from streamshard.pipeline.chunks import Chunk, Rows, concatenate_chunks
from streamshard.pipeline.keys import Keys
from streamshard.storage.process import run_task, start_daemon_thread

_LOOKAHEAD = 4
"""How many batches a rank reads ahead. While all have that many, they communicate once in that many steps."""
_JOIN_TIMEOUT_SECONDS = 5

_background_rounds: WeakKeyDictionary[threading.Thread, Channel] = WeakKeyDictionary()


@atexit.register
def _cancel_background_rounds(prefix: str = "") -> None:
    """End the threads whose channel has `prefix`, or all. One that is inside torch at exit would abort the process."""
    for thread, channel in list(_background_rounds.items()):
        if thread.is_alive() and prefix in ("", channel.prefix):
            channel.cancelled.set()
            thread.join(None if prefix else _JOIN_TIMEOUT_SECONDS)


@dataclass
class _RoundResult:
    plan: StepPlan
    received_step: Step | None = None
    received_samples: list[Chunk] = field(default_factory=list)
    is_only_padding: bool = False


class StepBalancer:
    """It has no state: each plan depends only on what the ranks have left.

    A round only reads the queue, and its result is applied afterwards in one go. So a round that a peek has begun can
    finish after the iteration is closed, and the next iteration can repeat it with the same messages.
    """

    def __init__(self, queue: BatchQueue, channel: Channel, tail: str, step: int, origin: int) -> None:
        self._queue, self._channel, self._tail, self._step, self._origin = queue, channel, tail, step, origin
        self._first_round: Future[_RoundResult] | None = None
        self._first_plan = StepPlan()
        self._input_lock = threading.Lock()
        self._is_closed = False
        self.is_finished = False

    def iterate_steps(self, *, may_be_peek: bool) -> Iterator[Step]:
        _cancel_background_rounds(self._channel.prefix)
        try:
            yield from self._iterate_balanced_steps(may_be_peek)
        except PeerLeft:
            yield from iterate_local_steps(self._queue, self._tail, None)
        except Exception:
            self._channel.commit()  # Otherwise this would look like a peek, and the other ranks would keep waiting.
            raise
        self.is_finished = True

    def _iterate_balanced_steps(self, may_be_peek: bool) -> Iterator[Step]:
        if not may_be_peek:
            self._channel.commit()
        inventory = self._take_inventory(_LOOKAHEAD)
        if may_be_peek and inventory.batch_count and (self._tail != "drop" or not inventory.is_exhausted):
            # Whatever the others have, this rank's first step is its own first batch. So a peek waits for no rank,
            # while a thread serves any rank that has nothing to begin with.
            self._start_first_round(inventory)
            yield self._queue.steps[0]
            self._channel.commit()
            self._apply_first_round()
            plan = self._first_plan
            if plan.step_count == 0:
                raise RankError("There are too few samples for one full batch on every rank. Use a smaller batch size.")
        else:
            plan, step = self._plan_and_take_step(inventory)
            if step is not None:
                yield step
        self._channel.commit()
        while not plan.is_last:
            for _ in range(plan.step_count - 1):
                self._step += 1
                yield self._queue.pop_step()
            plan, step = self._plan_and_take_step(self._take_inventory(_LOOKAHEAD))
            if step is not None:
                yield step

    def _start_first_round(self, inventory: RankInventory) -> None:
        self._post(inventory, _LOOKAHEAD)
        self._first_round = future = Future[_RoundResult]()
        thread = start_daemon_thread("streamshard-balance", run_task, future, self._complete_round)
        _background_rounds[thread] = self._channel

    def _apply_first_round(self) -> None:
        if (future := self._first_round) is None:
            return
        wait([future])
        self._first_round, self._step = None, self._step + 1
        self._queue.pop_step()
        self._first_plan = future.result().plan
        self._remove_sent(self._first_plan)

    @property
    def is_settled(self) -> bool:
        """Whether the queue reflects the steps so far. After the first step, what was sent may not be known yet."""
        return self._first_round is None

    def settle(self, timeout: float | None) -> bool:
        """Wait for the first round, and return `is_settled`."""
        if (future := self._first_round) is not None and wait([future], timeout).done and future.exception() is None:
            self._apply_first_round()
        return self.is_settled

    def close(self) -> None:
        with self._input_lock:
            self._is_closed = True

    def _take_inventory(self, depth: int) -> RankInventory:
        queue = self._queue
        with self._input_lock:
            if self._is_closed and len(queue.steps) < depth and not queue.is_exhausted:
                raise PeerLeft
            if queue.fill(depth):
                return RankInventory(depth)
        return RankInventory(len(queue.steps), True, len(queue.tail), queue.max_batch_size)

    def _post(self, inventory: RankInventory, depth: int) -> None:
        counts = f"{inventory.batch_count},{inventory.sample_count},{inventory.max_batch_size}"
        self._channel.post(self._step, str(depth), counts if inventory.is_exhausted else "")

    def _complete_round(self) -> _RoundResult:
        """Gather the posted inventories, read further ahead until there is a plan, and make its transfers."""
        depth = _LOOKAHEAD
        while messages := self._channel.gather(self._step, str(depth), f"to reach step {self._step:,}"):
            inventories = [RankInventory(depth)] * self._channel.rank_count
            for rank, message in messages.items():
                batch_count, sample_count, max_batch_size = map(int, message.split(","))
                inventories[rank] = RankInventory(batch_count, True, sample_count, max_batch_size)
            if (plan := plan_step(inventories, self._tail, self._step)) is not None:
                self._send(plan)
                return self._receive(plan)
            depth *= 2
            self._post(self._take_inventory(depth), depth)
        return _RoundResult(StepPlan(depth))

    def _send(self, plan: StepPlan) -> None:
        queue, rank = self._queue, self._channel.rank
        step_index, sample_index = 1, plan.local_counts.get(rank, 0)
        for transfer in plan.transfers:
            if transfer.source != rank:
                continue
            if transfer.sample_count:
                start = 0 if transfer.is_padding else sample_index
                samples = queue.tail.slice(start, start + transfer.sample_count)
                sample_index += 0 if transfer.is_padding else transfer.sample_count
                payload = samples.to_rows(), samples.keys.ids
            else:
                payload = queue.steps[step_index].batch, queue.steps[step_index].sample_ids
                step_index += 1
            self._channel.send(self._step, transfer.target, _serialize_payload(payload, rank, transfer.target))

    def _receive(self, plan: StepPlan) -> _RoundResult:
        result = _RoundResult(plan)
        for transfer in plan.transfers:
            if transfer.target == self._channel.rank:
                value, ids = pickle.loads(self._channel.receive(self._step, transfer.source))
                keys = Keys.create(ids, self._origin)
                if transfer.sample_count:
                    result.received_samples.append(Rows(value, keys))
                else:
                    result.received_step = Step(value, Keys.create_groups([keys]), 0, True)
                result.is_only_padding = transfer.is_padding
        if plan.is_last:
            self._channel.finish()
        return result

    def _plan_and_take_step(self, inventory: RankInventory) -> tuple[StepPlan, Step | None]:
        self._post(inventory, _LOOKAHEAD)
        result, queue = self._complete_round(), self._queue
        plan = result.plan
        if plan.step_count == 0:
            return plan, None
        if queue.steps:
            step = queue.pop_step()
        elif result.received_step is not None:
            step = result.received_step
        else:
            samples = concatenate_chunks(
                [queue.pop_samples(plan.local_counts[self._channel.rank]), *result.received_samples]
            )
            padding_count = (
                plan.batch_size - (0 if result.is_only_padding else len(samples)) if self._tail == "pad" else 0
            )
            step = queue.collator.collate_required(
                pad_samples(samples, plan.batch_size) if padding_count else samples, padding_count
            )
        self._step += 1
        self._remove_sent(plan)
        return plan, step

    def _remove_sent(self, plan: StepPlan) -> None:
        for transfer in plan.transfers:
            if transfer.source == self._channel.rank and not transfer.is_padding:
                if transfer.sample_count:
                    self._queue.pop_samples(transfer.sample_count)
                else:
                    self._queue.pop_step()


def _serialize_payload(payload: object, source: int, target: int) -> bytes:
    try:
        return b"".join(serialize(payload))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"Rank {source} cannot send samples to rank {target}, which has no batches left, because they cannot be "
            f'pickled: {error}. Add the unpicklable value with WebLoader.map(), or pass tail="uneven".'
        ) from error
