"""The epoch counter that all loaders over one dataset share."""

import weakref
from typing import Any

from streamshard.datasets.data_pipeline import DataPipeline
from streamshard.pipeline.epochs import EpochCounter

_epoch_counters: dict[int, EpochCounter] = {}
"""For datasets of other classes, by their identity."""


def get_epoch_counter(dataset: Any) -> EpochCounter:
    if isinstance(dataset, DataPipeline):
        return dataset._epochs
    if id(dataset) not in _epoch_counters:
        try:
            weakref.finalize(dataset, _epoch_counters.pop, id(dataset), None)
        except TypeError:  # A list or a range has no weak references.
            return EpochCounter()
        _epoch_counters[id(dataset)] = EpochCounter()
    return _epoch_counters[id(dataset)]
