"""Indexed shards whose keys have the samples' values of a metadata column, by which a mix counts them."""

from functools import cached_property

import numpy as np

from streamshard.order.sample_order import Order
from streamshard.pipeline.keys import Keys
from streamshard.sources.indexed import IndexedSource, IndexedStream
from streamshard.stages.mix import annotate_amounts, check_amounts


class MeasuredStream(IndexedStream):
    stage: MeasuredSource

    @cached_property
    def _locate(self) -> Order:
        return self.create_locator(self.assignment)[0]

    def create_keys(self, ordinals: np.ndarray) -> Keys:
        return annotate_amounts(super().create_keys(ordinals), self.stage.amounts[self._locate(ordinals)])


class MeasuredSource(IndexedSource):
    stream_type = MeasuredStream

    def __init__(self, source: IndexedSource, column: str) -> None:
        vars(self).update(vars(source))
        self.amounts = self.shard_list.read_column(column, self.settings.storage)
        check_amounts(self.amounts if self.subset is None else self.amounts[self.subset], column)
