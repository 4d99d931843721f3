"""Noticing that a program has changed a pipeline since it was compiled, as webdataset lets it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamshard.datasets.stage_list import StageList

Snapshot = list[Any]

_ASSIGNABLE_ATTRIBUTES = ("urls", "seed", "nshards", "size", "bufsize", "initial", "datasets", "probs", "stop")
_LIBRARIES = ("streamshard.", "webdataset.")


class _Reference:
    """Equal to the references to the same object."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reference) and other._value is self._value


def take_snapshot(pipeline: StageList) -> Snapshot:
    """Return a value that equals an earlier one if the stages and their assignable attributes are unchanged."""
    return [pipeline._looping, *map(_describe_stage, pipeline.pipeline)]


def _describe_stage(stage: Any) -> Any:
    if isinstance(stage, StageList):
        return _Reference(stage), take_snapshot(stage)
    # A user-defined stage reads its own attributes as it runs.
    if not any(base.__module__.startswith(_LIBRARIES) for base in type(stage).__mro__):
        return _Reference(stage)
    attributes = getattr(stage, "__dict__", {})
    return _Reference(stage), [_describe_attribute(name, attributes.get(name)) for name in _ASSIGNABLE_ATTRIBUTES]


def _describe_attribute(name: str, value: Any) -> Any:
    if name == "datasets" and isinstance(value, (list, tuple)):
        return list(map(_describe_stage, value))
    if isinstance(value, Mapping):
        return {key: _describe_attribute(name, element) for key, element in value.items()}
    if name == "probs" and value is not None:
        return np.asarray(value).tolist()
    if name == "urls" and isinstance(value, list):
        return list(value)
    return value if isinstance(value, (int, str)) else _Reference(value)
