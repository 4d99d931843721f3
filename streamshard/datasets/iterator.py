"""Iterating over a dataset without a WebLoader: directly, in torch's DataLoader, or in a StatefulDataLoader."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, compress, islice, repeat
from operator import length_hint
from sys import maxsize
from typing import Any

from torch.utils.data import get_worker_info
from xxhash import xxh3_64

from streamshard.datasets.identity import (
    STATE_VERSION,
    check_and_adopt,
    check_version,
    create_changed_mix_error,
    create_replay_error,
    describe_datasets,
    describe_structure,
    read_options,
)
from streamshard.datasets.plan import Plan
from streamshard.datasets.version1_identity import check_version1_identity
from streamshard.errors import ShardError, StateError
from streamshard.pipeline.context import Context
from streamshard.pipeline.epochs import EpochCounter
from streamshard.pipeline.nesting import PlanOptions
from streamshard.pipeline.state import InputState
from streamshard.pipeline.state_codec import decode_states, encode_states
from streamshard.pipeline.stream import Input, open_input


class Iteration:
    """One reader's epoch, and its progress. It has no reference to the iterator, so that the iterator can be freed.

    Args:
        plan: The compiled dataset.
        context: The reader's context.
        compile_plan: Compiles the dataset again, with the options of a loaded state.
        epochs: The dataset's epoch counter.
        commit_count: The epoch counts once this many items have been requested, or at its end. None never counts it.
        checks_empty: Whether an epoch without items is an error.
    """

    def __init__(
        self,
        plan: Plan,
        context: Context,
        compile_plan: Callable[[PlanOptions], Plan],
        epochs: EpochCounter,
        commit_count: float | None,
        checks_empty: bool,
    ) -> None:
        self.plan, self.context, self._compile_plan = plan, context, compile_plan
        self._epochs, self._commit_count, self._checks_empty = epochs, commit_count, checks_empty
        self._input: Input | None = None
        self._initial_count = 0
        self._initial_state: InputState | None = None
        self._initial_digest: int | None = None
        self._countdown = repeat(True, maxsize)
        self._digest = xxh3_64()

    @property
    def emitted_count(self) -> int:
        return self._initial_count + maxsize - length_hint(self._countdown)

    def iterate_parts(self) -> Iterator[Iterator[Any]]:
        plan, context, state = self.plan, self.context, self._initial_state
        if plan.is_seekable(context) or not self._initial_count:
            state = InputState(plan.compute_state(context, self._initial_count))
            context = replace(context, requires_counts=self._initial_count > 0)
        self._input = open_input(plan.root, context, state)
        with closing(self._input):
            rows = self._input.iterate_rows() if plan.is_resumable else self._iterate_with_digest(self._input)
            if state is None:
                self._replay(rows)
            rows = compress(rows, self._countdown)
            if self._commit_count == 2:
                yield islice(rows, 1)
                self._epochs.count = context.epoch + 1
            yield rows
        if not self._input.is_exhausted:  # The iteration has raised an error.
            return
        if self._commit_count is not None:
            self._epochs.count = context.epoch + 1
        is_only_reader = context.layout.reader_count == 1
        if self._checks_empty and is_only_reader and not self.emitted_count and plan.has_empty_input(context.stats):
            raise ShardError(f"The pipeline emitted no sample: {context.stats.explain_empty_output()}")

    def _iterate_with_digest(self, items: Input) -> Iterator[Any]:
        while (chunk := items.read(1)) is not None:
            for row, item_id in zip(chunk.iterate_rows(), chunk.keys.ids.tolist()):
                self._digest.update(item_id.to_bytes(8, "little"))
                yield row

    def _replay(self, rows: Iterator[Any]) -> None:
        replayed_count = sum(1 for _ in islice(rows, self._initial_count))
        if self._initial_digest is not None:
            has_same_items = self.plan.is_resumable or self._digest.intdigest() == self._initial_digest
            if replayed_count < self._initial_count or not has_same_items:
                raise create_replay_error(self._initial_count)

    def _describe_layout(self) -> list[int]:
        """Return all that decides the order beside data, seed and epoch. Blocks depend on where the shards are."""
        layout, source = self.context.layout, self.plan.source
        values = [layout.rank_count, layout.worker_count, layout.batch_size, self.context.reader.worker]
        blocks = source.choose_blocks(self.context)
        return values + ([blocks.length, blocks.interleave_count, source.ranks_per_node] if blocks else [])

    def save(self) -> dict[str, Any]:
        plan, has_begun = self.plan, self.emitted_count > self._initial_count
        state = self._initial_state
        if has_begun and self._input is not None and plan.is_resumable and not plan.is_seekable(self.context):
            state = self._input.get_state()
        return {
            "version": STATE_VERSION,
            **describe_datasets(plan),
            "structure": describe_structure(plan.root),
            "layout": self._describe_layout(),
            "rank": self.context.rank.rank,
            "epoch": self.context.epoch,
            "emitted_count": self.emitted_count,
            "digest": self._digest.intdigest() if has_begun else self._initial_digest,
            "state": state and encode_states([state]),
        }

    def load(self, saved: dict[str, Any]) -> None:
        if self._input is not None:
            raise StateError("A state must be loaded before the iterator's first sample.")
        is_version1 = check_version(saved) == 1
        if "layout" not in saved:
            raise StateError("This state was not saved by a dataset's iterator. Load it into a WebLoader.")
        self.plan = plan = self._compile_plan(PlanOptions(True) if is_version1 else read_options(saved))
        if is_version1:
            check_version1_identity(saved, plan)
        is_mix_changed = not is_version1 and check_and_adopt(saved, plan)
        old, layout = self.context, self.context.layout
        context = plan.create_context(
            saved["epoch"], layout.worker_count, old.reader.worker, old.rank, old.iteration_seed
        )
        self.context = replace(context, stats=old.stats)
        if saved["layout"] != self._describe_layout():
            raise StateError(
                f"The state has the layout {saved['layout']} (ranks, workers, batch size, worker, and any blocks), and "
                f"this iterator has {self._describe_layout()}. A dataset's iterator resumes only on the same layout, "
                "with shards that are still local, or still remote. To change those, use WebLoader and its state_dict."
            )
        is_same_rank = saved["rank"] == context.rank.rank
        self._initial_count = saved["given" if is_version1 else "emitted_count"]
        self._initial_digest = saved["digest"] if is_same_rank else None
        if is_same_rank and saved.get("state") and saved["structure"] == describe_structure(plan.root, only_saved=True):
            try:
                (self._initial_state,) = decode_states(saved["state"])
            except (KeyError, IndexError, TypeError, ValueError, zlib.error) as error:
                raise StateError(f"The state is damaged: {type(error).__name__}: {error}.") from error
        if is_mix_changed and self._initial_count and self._initial_state is None:
            raise create_changed_mix_error()
        if (info := get_worker_info()) is not None:
            self._epochs.resume_worker(info.id, info.num_workers, saved["epoch"])
        elif self._commit_count is not None and self._initial_count:
            # StatefulDataLoader does not run this iterator if the saved batch was its last.
            self._epochs.count = saved["epoch"] + 1


class DatasetIterator(chain):
    """The iterator of a dataset. Its state is what torchdata's `StatefulDataLoader` saves for each worker."""

    _iteration: Iteration

    @staticmethod
    def create(iteration: Iteration) -> DatasetIterator:
        iterator: Any = DatasetIterator.from_iterable(iteration.iterate_parts())
        iterator._iteration = iteration
        return iterator

    def state_dict(self) -> dict[str, Any]:
        return self._iteration.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._iteration.load(state)
