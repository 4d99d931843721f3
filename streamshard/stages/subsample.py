"""Stages that keep some samples by chance or by position."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from streamshard.errors import ShardError
from streamshard.order import purposes
from streamshard.order.hashing import generate_uniform
from streamshard.pipeline.chunks import Chunk
from streamshard.pipeline.nesting import get_current_context
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.stream import Stream


class RandomSampleStream(Stream["RandomSample"]):
    def read(self, count: int) -> Chunk | None:
        if self.stage.p == 0 and self.context.is_infinite:
            raise ShardError("The pipeline would never emit a sample: rsample(0) drops them all.")
        while (chunk := self.get_input().read(count)) is not None:
            uniforms = np.empty(len(chunk))
            for origin in set(chunk.keys.origins.tolist()):
                seed = self.node.scope.derive_item_seed(self.context, purposes.RANDOM_SAMPLE, origin)
                has_origin = chunk.keys.origins == origin
                uniforms[has_origin] = generate_uniform(seed, chunk.keys.ids[has_origin])
            indices = np.flatnonzero(uniforms < self.stage.p)
            if len(indices) < len(chunk):
                self.context.stats.record_skip(self.stage.name, count=len(chunk) - len(indices))
            if len(indices):
                return chunk.take(indices)
        return None


class RandomSample(Stage):
    """Keep each sample with probability `p`, independently in each epoch."""

    name = "rsample"
    stream_type = RandomSampleStream
    changes_count = True

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p={p} is not a probability.")
        self.p = p


class SliceStream(Stream["Slice"]):
    def read(self, count: int) -> Chunk | None:
        start, stop, step = self.stage.get_bounds(self)
        position = self.counters.get("position", 0)
        while stop is None or max(position, start) < stop:
            if (chunk := self.get_input().read(count if stop is None else min(count, stop - position))) is None:
                break
            first = start - position if position <= start else (start - position) % step
            last = len(chunk) if stop is None else min(stop - position, len(chunk))
            self.counters["position"] = position = position + len(chunk)
            if first < last:
                return chunk.slice(first, last) if step == 1 else chunk.take(np.arange(first, last, step))
        return None


class Slice(Stage):
    """Apply `itertools.islice` to the samples of each worker.

    Args:
        *bounds: `stop`, or `start, stop`, or `start, stop, step`.
    """

    name = "slice"
    stream_type = SliceStream
    changes_count = regroups = True
    can_change_layout = False

    def __init__(self, *bounds: int | None) -> None:
        span = slice(*bounds)
        self.start, self.stop, self.step = span.start or 0, span.stop, 1 if span.step is None else span.step
        if self.start < 0 or (self.stop or 0) < 0 or self.step < 1:
            raise ValueError(f"slice{bounds} needs a start and stop of at least 0, and a step of at least 1.")

    def get_bounds(self, stream: SliceStream) -> tuple[int, int | None, int]:
        return self.start, self.stop, self.step


class Splitter(Slice):
    """Gives each rank, or each worker, every n-th item of a stream that all of them see."""

    def __init__(self, name: str) -> None:
        self.name = self.__name__ = name

    def __reduce__(self) -> str:
        return self.name

    def get_bounds(self, stream: SliceStream) -> tuple[int, int | None, int]:
        context = stream.context
        if self is split_by_node:
            return context.rank.rank, None, context.rank.world_size
        return context.reader.worker, None, context.layout.worker_count

    def __call__(self, samples: Iterable[Any], group: object = None) -> Iterator[Any]:
        context = get_current_context()
        if self is split_by_node:
            context.rank.check_unambiguous()
            return islice(samples, context.rank.rank, None, context.rank.world_size)
        return islice(samples, context.worker, None, context.worker_count)


split_by_node = Splitter("split_by_node")
"""The stage that partitions a stream among the data-parallel ranks. It is omitted if the source already does so."""

split_by_worker = Splitter("split_by_worker")
"""The stage that partitions a stream among the workers of a rank. It is omitted if the source already does so."""
