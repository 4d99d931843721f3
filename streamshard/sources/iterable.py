"""Sources that are not shards: sequences, and any other iterable or function of the user's."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from streamshard.order import purposes
from streamshard.order.ids import create_ids, get_ordinals
from streamshard.order.partitioning import Layout, Reader
from streamshard.order.progress import Progress
from streamshard.order.remainder import RemainderPartitioning, check_ordinals
from streamshard.pipeline.chunks import Chunk, Rows, concatenate_chunks, copy_container
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.nesting import ParentContext
from streamshard.pipeline.stream import Stream
from streamshard.sources.source import (
    Assignment,
    PartitionedSource,
    PartitionedStream,
    Source,
    iterate_ordinal_ranges,
)
from streamshard.stages.generator import GeneratorStage, get_entry_point, has_json_state

_SEQUENCE_CHUNK_SIZE = 256


def is_sequence(value: Any) -> bool:
    """Return whether indexing `value` is cheap and runs no user code."""
    return type(value) in (list, tuple, range, str, bytes) or isinstance(value, (np.ndarray, torch.Tensor))


class IterableSource(Source, GeneratorStage):
    """Anything that can be iterated, or called to get an iterator."""

    name = "source"
    changes_count = regroups = False
    inherits_iteration = False
    """It is a part of a mix by itself, so the pipelines within it count as that part."""

    def __init__(self, user_object: Any, *, may_have_state: bool = True) -> None:
        if not hasattr(user_object, "__iter__"):
            get_entry_point(user_object)
        self.user_object, self.uses_global_rng = user_object, True
        self.is_resumable = may_have_state and has_json_state(user_object)
        self.fingerprint = purposes.ITERABLE_FINGERPRINT

    def compute_fingerprint(self) -> str:
        return self.fingerprint

    def start(self, samples: Iterator[Any] | None) -> Iterable[Any]:
        return self.user_object if hasattr(self.user_object, "__iter__") else get_entry_point(self.user_object)()

    def create_parent_context(self, stream: Stream[Any]) -> ParentContext:
        context = super().create_parent_context(stream)
        return replace(context, iteration=stream.context.iteration[:-1]) if self.inherits_iteration else context


class SequenceStream(PartitionedStream["SequenceSource"]):
    def _get_partitioning(self, assignment: Assignment) -> tuple[RemainderPartitioning, Reader]:
        if not self.stage.is_partitioned:
            return RemainderPartitioning(len(self.stage.items), Layout(), None, ()), Reader()
        return RemainderPartitioning(
            len(self.stage.items), assignment.layout, None, assignment.history
        ), assignment.reader

    def _get_items(self, assignment: Assignment, keys: Keys) -> Chunk:
        remainder, reader = self._get_partitioning(assignment)
        check_ordinals(get_ordinals(keys.ids), remainder.partitioning.count_samples(reader))
        positions = remainder.compute_positions(reader, get_ordinals(keys.ids)).tolist()
        return Rows([copy_container(self.stage.items[position]) for position in positions], keys)

    def read_chunks(self, progress: Progress) -> Generator[tuple[range, Chunk]]:
        assignment = self.assignment
        remainder, reader = self._get_partitioning(assignment)
        count = remainder.partitioning.count_samples(reader)
        for ordinals in iterate_ordinal_ranges(progress, count, _SEQUENCE_CHUNK_SIZE):
            ids = create_ids(assignment.reader.worker, self.context.repetition, ordinals)
            yield range(1), self._get_items(assignment, Keys.create(ids, assignment.origin))

    def fetch(self, requests: Sequence[tuple[Assignment, Keys]]) -> Chunk:
        return concatenate_chunks(self._get_items(assignment, keys) for assignment, keys in requests)


class SequenceSource(PartitionedSource):
    """A list, range or array. As in webdataset, every reader gets all of it, unless it is a part of a mix."""

    name = "source"
    stream_type = SequenceStream
    is_shuffled = False

    def __init__(self, items: Sequence[Any], *, is_partitioned: bool = False) -> None:
        self.items = items
        self.is_partitioned = self.can_change_layout = is_partitioned

    def compute_fingerprint(self) -> str:
        return purposes.ITERABLE_FINGERPRINT

    def describe_data(self) -> dict[str, Any]:
        return {"source": "sequence", "sample count": len(self.items)}
