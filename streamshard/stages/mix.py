"""Interleaving several pipelines by weight. `order.mixing` has the arithmetic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from streamshard.order import purposes
from streamshard.order.ids import create_ids
from streamshard.order.mixing import Phase, accumulate_amounts, order_by_amount, order_by_count
from streamshard.order.partitioning import Layout, Reader
from streamshard.pipeline.chunks import Chunk, Rows, concatenate_chunks, interleave_chunks
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.nesting import ParentContext
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Node, SeedScope, Stream
from streamshard.stages.generator import compute_content_ids

Unit = str | Callable[[Any], float] | None

_SCHEDULE_LENGTH = 2048


class MixPart(Protocol):
    @property
    def is_looped(self) -> bool: ...

    def create_nested_context(self, parent: ParentContext, *, is_truncated: bool) -> Context: ...


def annotate_amounts(keys: Keys, amounts: np.ndarray) -> Keys:
    return keys.annotate(amounts.astype(np.float64).view(np.int64))


def get_amounts(keys: Keys, detail_index: int = 0) -> np.ndarray:
    return keys.get_detail(detail_index).view(np.float64)


class MixStream(Stream["Mix"]):
    """The detail of a key is its part.

    The state has each part's count and amount, their total, the parts that have ended, and the current weights with
    each part's amount when they took effect. Other weights, from a schedule or a resume, apply from then on.
    """

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._counts, self._amounts, self._bases, self._weights = map(
            self._get_part_values, ("counts", "amounts", "bases", "weights")
        )
        self._total: float = self.counters.get("total", 0)
        self._ended_parts: list[int] = list(self.counters.get("ended_parts", []))
        self._seed = self.derive_seed(purposes.MIX) if self.stage.has_jitter else None
        earlier_total = sum(state.counters.get("total", 0) for segment in context.history for state in segment.states)
        self._phase_ends = [
            *((phase.start - earlier_total) / context.layout.reader_count for phase in self.stage.phases[1:]),
            math.inf,
        ]
        """This reader's total at the end of each phase."""

    def _get_part_values(self, name: str) -> list[Any]:
        """Return a counter with a value for each part, which is 0 for those that were added after it was saved."""
        values = self.counters.get(name, [])
        return [*values, *[0] * (len(self.node.parents) - len(values))]

    def get_counters(self) -> dict[str, Any]:
        return {
            "counts": list(self._counts),
            "amounts": list(self._amounts),
            "total": self._total,
            "ended_parts": list(self._ended_parts),
            "weights": self._weights,
            "bases": self._bases,
        }

    def _select_weights(self) -> tuple[dict[int, float], float]:
        """Return the weights of the parts to read from, which are none at the end, and the total at which they end."""
        for phase, end in zip(self.stage.phases, self._phase_ends):
            if end <= self._total:
                continue
            if self.stage.stop != "all" and any(phase.weights[part] for part in self._ended_parts):
                break
            weights = {
                part: weight for part, weight in enumerate(phase.weights) if weight and part not in self._ended_parts
            }
            if weights:
                if phase.weights != self._weights:
                    self._weights, self._bases = phase.weights, list(self._amounts)
                return weights, end
        return {}, math.inf

    def _pop_items(self, parts: np.ndarray, amounts: np.ndarray | None = None) -> Chunk:
        """Remove and return an item for each of `parts`, which the counters already include."""
        counts = np.bincount(parts).tolist()
        chunk = interleave_chunks([self.inputs[part].pop(count) for part, count in enumerate(counts) if count], parts)
        if self.stage.reports_shares:
            self.context.stats.amounts.update(
                dict(zip(self.stage.dataset_indices, np.bincount(parts, amounts).tolist()))
            )
        ordinals = np.arange(sum(self._counts) - len(parts), sum(self._counts))
        if self.stage.has_content_ids:
            ids = compute_content_ids(self.derive_seed(purposes.GENERATOR_IDS), int(ordinals[0]), chunk.to_rows())
        else:
            ids = create_ids(self.context.reader.worker, self.context.repetition, ordinals)
        keys = chunk.keys if amounts is None else annotate_amounts(chunk.keys, amounts)
        return chunk.with_keys(keys.wrap(ids, self.context.origin, parts))

    def create_input_context(self, label: int) -> Context:
        return self.stage.create_part_context(self.node.scope, super().create_input_context(label), label)

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        return interleave_chunks(parent_chunks.values(), keys.get_detail())


class CountMixStream(MixStream):
    """Weights count items, so the order is known before they are read."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._amounts = self._counts
        self._schedule: list[int] = []
        """The next parts, in reverse order."""

    def read(self, count: int) -> Chunk | None:
        parts: list[int] = []
        try:
            self._choose_parts(count, parts)
        except Exception as error:
            if not parts:
                raise
            self.deferred_error = error
        return self._pop_items(np.array(parts)) if parts else None

    def _choose_parts(self, count: int, parts: list[int]) -> None:
        """Append the next parts to `parts`: `count` of them, and more while their inputs have items queued."""
        taken_counts = [0] * len(self._counts)
        queued_counts = [len(self.inputs[part]) if part in self.inputs else 0 for part in range(len(self._counts))]
        while self._schedule or self._extend_schedule():
            part = self._schedule[-1]
            if taken_counts[part] == queued_counts[part]:
                has_user_code = self.node.parents[part].has_user_code
                if parts and (len(parts) >= count or not has_user_code):
                    return
                needed_count = self._schedule[len(parts) - count :].count(part) if has_user_code else 1
                stage_input = self.get_input(part)
                stage_input.read_ahead(needed_count)
                queued_counts[part] = len(stage_input)
                if taken_counts[part] == queued_counts[part]:
                    self._ended_parts.append(part)
                    self._schedule = []
                    continue
            parts.append(self._schedule.pop())
            taken_counts[part] += 1
            self._counts[part] += 1
            self._total += 1

    def _extend_schedule(self) -> bool:
        weights, end = self._select_weights()
        if weights:
            parts = order_by_count(self._seed, weights, self._counts, self._bases, _SCHEDULE_LENGTH)
            self._schedule = parts[: math.ceil(min(end - self._total, len(parts)))][::-1]
        return bool(weights)


class AmountMixStream(MixStream):
    """Weights count the items' amounts, which their keys also have, after the part."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        self._queued_amounts = [np.empty(0)] * len(node.parents)

    def read(self, count: int) -> Chunk | None:
        while (selection := self._select_weights())[0]:
            weights, end = selection
            sums = {part: accumulate_amounts(self._amounts[part], self._measure_queue(part)) for part in weights}
            times = {part: (sums[part] - self._bases[part]) / weight for part, weight in weights.items()}
            parts, indices, next_part = order_by_amount(self._seed, self._counts, times)
            if len(parts):
                amounts = np.concatenate([self._queued_amounts[part] for part in weights])[indices]
                totals = accumulate_amounts(self._total, amounts)
                item_count = int(totals[:-1].searchsorted(end))
                self._total = float(totals[item_count])
                self._count_items(parts[:item_count], sums)
                return self._pop_items(parts[:item_count], amounts[:item_count])
            if not self.get_input(next_part).read_ahead(count):
                self._ended_parts.append(next_part)
        return None

    def _count_items(self, parts: np.ndarray, sums: dict[int, np.ndarray]) -> None:
        for part, count in enumerate(np.bincount(parts).tolist()):
            if count:
                self._counts[part] += count
                self._amounts[part] = float(sums[part][count])
                self._queued_amounts[part] = self._queued_amounts[part][count:]

    def _measure_queue(self, part: int) -> np.ndarray:
        """Return the amounts of the part's queued items."""
        stage_input, amounts = self.get_input(part), self._queued_amounts[part]
        if len(stage_input) > len(amounts):
            measured, chunk = stage_input.pop(len(amounts)), stage_input.pop(len(stage_input))
            try:
                chunk, new_amounts = self.stage.measure_items(chunk, part)
            finally:
                stage_input.push(concatenate_chunks([measured, chunk]))
            self._queued_amounts[part] = np.append(amounts, new_amounts)
        return self._queued_amounts[part]


class Mix(Stage):
    name = "mix"

    parts: Sequence[MixPart]
    dataset_indices: list[int]
    """The index of each part in the user's list of datasets."""
    phases: list[Phase]
    stop: str
    has_jitter: bool
    unit: Unit = None
    numbers_parts = True
    """Parts with equal seeds get different random numbers."""
    has_content_ids = False
    reports_shares = True

    def describe_structure(self) -> str:
        return "mix"

    def open(self, node: Node, context: Context, state: State) -> Stream[Any]:
        return (CountMixStream if self.unit is None else AmountMixStream)(node, context, state)

    def measure_items(self, chunk: Chunk, part: int) -> tuple[Chunk, np.ndarray]:
        """Return the same items, and their amounts."""
        if not callable(self.unit):
            # The source has put the column into its keys, and `repeat` inserts one detail before it.
            return chunk, get_amounts(chunk.keys, int(self.parts[part].is_looped))
        rows = chunk.to_rows()
        amounts = np.fromiter(map(self.unit, rows), np.float64, len(rows))
        check_amounts(amounts, self.unit)
        return Rows(rows, chunk.keys), amounts

    def create_part_context(self, scope: SeedScope, context: Context, part: int) -> Context:
        parent = scope.create_parent_context(context)
        iteration = (*parent.iteration, part) if self.numbers_parts else parent.iteration
        parent = replace(parent, epoch=context.order_epoch, iteration=iteration)
        nested = self.parts[part].create_nested_context(parent, is_truncated=context.is_truncated)
        path = f"{context.path}/{part}"
        is_replicated = context.is_replicated
        if is_replicated:
            nested = replace(nested, layout=Layout(), reader=Reader())
        return replace(
            nested, path=path, history=context.history, is_replicated=is_replicated, report_shard=context.report_shard
        )

    def trace(self, keys: Keys) -> dict[int, Keys]:
        parts = {part: part_keys.unwrap() for part, part_keys in keys.split_by_detail().items()}
        return parts if self.unit is None else {part: keys.remove_annotation() for part, keys in parts.items()}

    def rewind_counters(self, counters: dict[str, Any], keys: Keys) -> dict[str, Any]:
        amount = len(keys) if self.unit is None else float(get_amounts(keys.unwrap()).sum())
        return {**counters, "total": counters.get("total", 0) - amount}


def check_amounts(amounts: np.ndarray, unit: Unit) -> None:
    if len(invalid := amounts[~(np.isfinite(amounts) & (amounts >= 0))]):
        raise ValueError(f"unit={unit!r} is {invalid[0]} for a sample, and must be finite and at least 0.")
