"""Stages that make several items from each item of their parent."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from streamshard.order.ids import create_child_ids
from streamshard.pipeline.chunks import Chunk, Columns, Rows, concatenate_chunks, copy_mutable_parts
from streamshard.pipeline.handlers import Handler, reraise_exception
from streamshard.pipeline.keys import NO_KEYS, Keys
from streamshard.pipeline.stage import Stage, describe_function
from streamshard.pipeline.stream import Stream, check_restored_count
from streamshard.stages.sample_stage import SampleStage
from streamshard.tar.table import compute_bounds, concatenate_ranges


def create_child_keys(parents: Keys, counts: np.ndarray, ids: np.ndarray | None = None) -> Keys:
    """Return the keys of the `counts[i]` children of each parent. Their detail is the index within the parent."""
    repeated = parents.take(np.repeat(np.arange(len(parents)), counts))
    child_ids = create_child_ids(parents.ids, counts) if ids is None else ids
    return repeated.wrap(child_ids, repeated.origins, concatenate_ranges(np.zeros(len(counts), np.int64), counts))


class FlattenStream(Stream["Flatten"]):
    """It has no state: the consumer's input keeps the children that have not been used."""

    def read(self, count: int) -> Chunk | None:
        while (parents := self.get_input().read(1, self.stage.max_parent_count)) is not None:
            with self.get_input().push_on_error(parents):
                children, counts = self.stage.split_items(parents.to_rows())
            if counts.any():
                return children.with_keys(create_child_keys(parents.keys, counts))
        return None

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        _, parent_indices = keys.unwrap().deduplicate()
        children, counts = self.stage.split_items(parent_chunks[0].to_rows())
        check_restored_count(self.stage.name, int((keys.get_detail() < counts[parent_indices]).sum()), len(keys))
        children = children.with_keys(Keys.create(np.arange(counts.sum()), 0))
        return children.take(compute_bounds(counts)[parent_indices] + keys.get_detail())


class Flatten(Stage):
    """Emits the elements of its parent's lists."""

    stream_type = FlattenStream
    changes_count = regroups = True
    max_parent_count: int | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    def split_items(self, items: list[Any]) -> tuple[Chunk, np.ndarray]:
        """Return the children, whose keys are ignored, and their number for each item."""
        children = [child for item in items for child in item]
        return Rows(children, NO_KEYS), np.fromiter(map(len, items), np.int64, len(items))

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {0: keys.unwrap().deduplicate()[0]}

    def is_reversible(self, keys: Keys) -> np.ndarray:
        return np.zeros(len(keys), bool)


class Unlisted(Flatten):
    """Split lists of samples into samples."""

    def __init__(self) -> None:
        super().__init__("unlisted")

    def split_items(self, items: list[Any]) -> tuple[Chunk, np.ndarray]:
        for item in items:
            if not isinstance(item, list):
                raise TypeError(f"unlisted needs lists of samples, not {type(item).__name__}: use unbatched.")
        return super().split_items(items)


class Unbatched(Flatten):
    """Split batches into tuples or dicts."""

    max_parent_count = 1

    def __init__(self) -> None:
        super().__init__("unbatched")

    def split_items(self, items: list[Any]) -> tuple[Chunk, np.ndarray]:
        chunks = list(map(self._split_batch, items))
        return concatenate_chunks(chunks), np.fromiter(map(len, chunks), np.int64, len(chunks))

    def _split_batch(self, batch: Any) -> Chunk:
        if not isinstance(batch, (dict, tuple, list)):
            samples = list(batch)
            return Rows(samples, Keys(np.empty((len(samples), 2), np.int64)))
        names, columns = (tuple(batch), batch.values()) if isinstance(batch, dict) else (None, batch)
        # torch collates a dict within a sample into a dict of columns.
        values = [
            self._split_batch(column).to_rows() if isinstance(column, dict) else list(column) for column in columns
        ]
        if len(lengths := set(map(len, values))) != 1:
            raise ValueError(f"unbatched needs fields of one length, and this batch has {sorted(lengths)}.")
        return Columns(names, values, Keys(np.empty((lengths.pop(), 2), np.int64)))


class FlatMap(SampleStage):
    """Replace each sample with all the samples that `f(sample)` returns or yields.

    Args:
        f: Returns a list or an iterator. What an iterator yields is copied, so it may reuse its objects.
        handler: Receives each exception of `f`, and returns true to skip the sample.
        uses_rng: False promises that `f` does not use the global random generators.
    """

    regroups = True

    def __init__(
        self, f: Callable[[Any], Iterable[Any]], handler: Handler = reraise_exception, *, uses_rng: bool = True
    ) -> None:
        super().__init__(handler)
        self.declare_user_code(uses_rng)
        self.function = f
        self.name = describe_function("flat_map", f)
        self.changes_count = True

    def expand(self) -> list[Stage]:
        return [self, Flatten(self.name)]

    def process_sample(self, sample: Any) -> Any:
        results = self.function(sample)
        if isinstance(results, (dict, str, bytes)):
            raise TypeError(
                f"{self.name} must return a list or an iterator of samples, not a {type(results).__name__}."
            )
        if isinstance(results, Iterator):
            return list(map(copy_mutable_parts, results))
        return [result.copy() if type(result) in (dict, list) else result for result in results]
