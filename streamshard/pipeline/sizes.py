"""Estimating the memory of samples, and choosing chunk sizes from it."""

from collections.abc import Collection, Mapping
from dataclasses import is_dataclass
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch

_BUFFER_TYPES = (bytes, np.ndarray, torch.Tensor)
_NESTED_CONTAINER_COST = 4 << 10
"""With over a thousand nested containers alive, the garbage collector soon traverses the whole heap, which costs many
times as much as creating them."""
_MAX_CHUNK_SIZE = 1024
_TARGET_CHUNK_BYTES = 4 << 20


def _get_contents(value: Any) -> int | Collection[Any]:
    """Return the bytes that a value stores directly, or else its elements."""
    if isinstance(value, (bytes, str, bytearray)):
        return len(value)
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, (int, float, type, ModuleType)):
        return 8
    try:
        if isinstance(size := getattr(value, "nbytes", None), int):
            return size
        if hasattr(value, "getbands"):
            return int(value.width * value.height * len(value.getbands()))
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        attributes = [*getattr(value, "__dict__", {}).values(), *slots]
        # The containers of any other object are more likely a tokenizer's, which all samples share.
        if isinstance(value, Mapping) or is_dataclass(value):
            return attributes or 8
        return [attribute for attribute in attributes if isinstance(attribute, _BUFFER_TYPES)] or 8
    except Exception:  # A sparse tensor has no `nbytes`, and any user-defined attribute may raise.
        return 8


def estimate_size(value: Any, depth: int = 4) -> int:
    """Return the approximate number of bytes in a sample."""
    if isinstance(contents := _get_contents(value), int):
        return contents
    return sum(estimate_size(element, depth - 1) for element in contents) if depth else 8 * len(contents)


def _estimate_cost(sample: Any) -> int:
    """Return `estimate_size` plus a cost for each nested container. Counting stops past `_TARGET_CHUNK_BYTES`."""
    cost, level = 0, [sample]
    for depth in range(8):
        contents = [_get_contents(value) for value in level if type(value) not in (int, float)]
        container_cost = _NESTED_CONTAINER_COST if depth > 1 else 0
        cost += sum(item if isinstance(item, int) else 8 * len(item) + container_cost for item in contents)
        if not contents or cost > _TARGET_CHUNK_BYTES:
            break
        level = list(chain.from_iterable(item for item in contents if not isinstance(item, int)))
    return cost


class ChunkSizer:
    """Chooses how many samples a stage processes at once, where the size of its results is unknown: 1, 1, 2, 4, ...

    Those add up to a power of two, as most batch sizes are, so the first batch waits for no sample of the second.
    """

    def __init__(self) -> None:
        self.chunk_size = 1
        self._measured_count = 0
        self._chunks_until_measurement = 0

    def update(self, example: Any) -> None:
        """Adapt `chunk_size` to one result of the latest chunk."""
        if self._chunks_until_measurement:
            self._chunks_until_measurement -= 1
            return
        fitting_count = _TARGET_CHUNK_BYTES // max(_estimate_cost(example), 1)
        limit = min(_MAX_CHUNK_SIZE, 1 << max(fitting_count.bit_length() - 1, 0))
        self._measured_count += self.chunk_size
        if self.chunk_size == limit and self._measured_count > 1:
            self._chunks_until_measurement = max(7, 128 // limit)
        self.chunk_size = min(self._measured_count, 2 * self.chunk_size, limit)
