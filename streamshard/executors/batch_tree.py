"""A collated batch as a list of columns, and back."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from streamshard.codecs.deferred_images import DeferredImageBatch
from streamshard.domain.local_array import LocalArray
from streamshard.executors.serialization import view_as_array, view_as_tensor

_COLUMN_TYPES = (torch.Tensor, np.ndarray, LocalArray, Mapping, list, tuple)
_LEAF_TYPES = (torch.Tensor, LocalArray, DeferredImageBatch)
_DTYPES_IN_NUMPY = {torch.from_numpy(np.empty(0, code)).dtype for code in "?bhilBHILefdFD"}


class Leaf(NamedTuple):
    """A leaf of a batch: something with one entry for each sample."""

    value_type: Any
    """A tensor's dtype, `np.ndarray`, or the type of a sequence."""

    def to_array(self, value: Any) -> np.ndarray:
        is_tensor = isinstance(value, torch.Tensor)
        value_type = value.dtype if is_tensor else type(value)
        if value_type is not self.value_type and (
            _is_stored_as_integers(value_type) or _is_stored_as_integers(self.value_type)
        ):
            raise ValueError(
                f"The rebatcher cannot mix a field that is {self.value_type} in one batch and {value_type} "
                "in another. Bring it to one type with map, before batching."
            )
        if is_tensor and not value.is_cpu:  # Its rows stay on their device, as objects.
            return np.fromiter(map(torch.clone, value.detach()), object, len(value))
        if is_tensor:
            return view_as_array(value.detach() if value.requires_grad else value)
        return value if isinstance(value, np.ndarray) else np.fromiter(value, object, len(value))

    def from_array(self, array: np.ndarray) -> Any:
        if self.value_type is np.ndarray:
            return array
        if isinstance(self.value_type, torch.dtype):
            if array.dtype.hasobject:  # Or some batches had a list here, as those that begin with None do.
                rows = array.tolist()
                return torch.stack(rows) if set(map(type, rows)) == {torch.Tensor} else rows
            if isinstance(
                array.base, torch.Tensor
            ):  # From `DeviceTransfer.allocate_pinned`. torch must see that its memory is in use.
                return array.base.view(self.value_type) if _is_stored_as_integers(self.value_type) else array.base
            numpy_has_it = array.dtype.kind not in "iu" or not self.value_type.is_floating_point
            return torch.from_numpy(array) if numpy_has_it else view_as_tensor(array, self.value_type)
        return array.tolist() if self.value_type is list else self.value_type(array.tolist())


def _is_stored_as_integers(value_type: Any) -> bool:
    """Whether this is a tensor's type that numpy lacks, such as bfloat16."""
    return isinstance(value_type, torch.dtype) and value_type not in _DTYPES_IN_NUMPY


class Container(NamedTuple):
    """A dict, tuple or list of columns."""

    value_type: type
    keys: tuple[Any, ...] | None
    parts: tuple[BatchStructure, ...]


class LocalArrayLeaves(NamedTuple):
    """A batch of one rank's parts: the columns `data`, `origin` and perhaps `ids`, and what all samples share."""

    data: Leaf
    template: LocalArray
    """Without its data."""

    def to_arrays(self, value: Any) -> list[np.ndarray]:
        template = self.template
        if type(value) is not LocalArray or (value.global_shape[1:], value.axes) != (
            template.global_shape[1:],
            template.axes,
        ):
            raise ValueError(
                f"The rebatcher cannot mix split arrays of the shape {template.global_shape[1:]} with others. "
                "Bring them to one shape with subsample, or shuffle before batching."
            )
        return [self.data.to_array(value.data), value.origin] + ([] if value.ids is None else [value.ids])

    def from_arrays(self, columns: Iterator[np.ndarray]) -> LocalArray:
        template, data, origin = self.template, self.data.from_array(next(columns)), next(columns)
        ids = None if template.ids is None else next(columns)
        return replace(
            template, data=data, global_shape=(len(data), *template.global_shape[1:]), origin=origin, ids=ids
        )


BatchStructure = Container | Leaf | LocalArrayLeaves


def infer_structure(batch: Any, *, is_nested: bool, is_root: bool = True) -> BatchStructure:
    """`is_nested`: a list of arrays within the batch is a list of columns, as torch collates it, and not one column."""
    if isinstance(batch, torch.Tensor):
        return Leaf(batch.dtype)
    if isinstance(batch, np.ndarray):
        return Leaf(np.ndarray)
    if isinstance(batch, LocalArray):
        return LocalArrayLeaves(
            Leaf(batch.data.dtype if torch.is_tensor(batch.data) else np.ndarray), replace(batch, data=None)
        )
    if isinstance(batch, Mapping):
        return Container(
            dict,
            tuple(batch),
            tuple(infer_structure(part, is_nested=is_nested, is_root=False) for part in batch.values()),
        )
    if not isinstance(batch, (list, tuple)):
        raise TypeError(f"The rebatcher needs batches of columns, and this one has a {type(batch).__name__}.")
    columns = len(batch) > 0 and all(isinstance(part, _COLUMN_TYPES) for part in batch)
    if columns and (is_root or is_nested):
        return Container(
            type(batch), None, tuple(infer_structure(part, is_nested=is_nested, is_root=False) for part in batch)
        )
    return Leaf(type(batch))


def is_list_of_samples(batch: Any, count: int | None) -> bool:
    """Whether a batch that was made from `count` samples looks like a list of them, and not like a list of columns."""
    if type(batch) is not list or len(batch) != count or not all(isinstance(part, _COLUMN_TYPES) for part in batch):
        return False
    if any(
        isinstance(part, (list, tuple)) and len(set(map(_get_comparable_type, part)) - {type(None)}) > 1
        for part in batch
    ):
        return True
    return any(
        np.shape(column)[:1] != (count,) for column in flatten_batch(infer_structure(batch, is_nested=False), batch, [])
    )


def _get_comparable_type(value: Any) -> type:
    return float if type(value) is int else type(value)


def flatten_batch(structure: BatchStructure, batch: Any, columns: list[np.ndarray]) -> list[np.ndarray]:
    if isinstance(structure, Leaf):
        columns.append(structure.to_array(batch))
        return columns
    if isinstance(structure, LocalArrayLeaves):
        columns += structure.to_arrays(batch)
        return columns
    if len(batch) != len(structure.parts) or (
        structure.keys is not None and not all(key in batch for key in structure.keys)
    ):
        raise ValueError("The rebatcher needs batches that all have the same fields. Use to_tuple before batching.")
    for part, value in zip(
        structure.parts, batch if structure.keys is None else map(batch.__getitem__, structure.keys)
    ):
        flatten_batch(part, value, columns)
    return columns


def find_tensor_columns(structure: BatchStructure) -> list[bool]:
    """For each of `flatten_batch`, whether it was a tensor."""
    if isinstance(structure, Leaf):
        return [isinstance(structure.value_type, torch.dtype)]
    if isinstance(structure, LocalArrayLeaves):
        return find_tensor_columns(structure.data) + [False] * (1 if structure.template.ids is None else 2)
    return [columns for part in structure.parts for columns in find_tensor_columns(part)]


def unflatten_batch(structure: BatchStructure, columns: Iterator[np.ndarray]) -> Any:
    if isinstance(structure, Leaf):
        return structure.from_array(next(columns))
    if isinstance(structure, LocalArrayLeaves):
        return structure.from_arrays(columns)
    parts = [unflatten_batch(part, columns) for part in structure.parts]
    return (
        _create_container(structure.value_type, parts) if structure.keys is None else dict(zip(structure.keys, parts))
    )


def _create_container(value_type: Any, parts: list[Any]) -> Any:
    return value_type(*parts) if hasattr(value_type, "_fields") else value_type(parts)


def map_leaves(function: Callable[[Any], Any], value: Any, leaf_method: str = "to") -> Any:
    """A copy of the batch with the function applied to each leaf. A container with the method `leaf_method` is one."""
    if isinstance(value, _LEAF_TYPES) or hasattr(type(value), leaf_method):
        return function(value)
    if isinstance(value, (list, tuple)):
        if set(map(type, value)) <= {str, bytes, int, float}:
            return value
        return _create_container(type(value), [map_leaves(function, part, leaf_method) for part in value])
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key, part in list(value.items()):
            value[key] = map_leaves(function, part, leaf_method)
    elif is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for name in (field.name for field in fields(value) if hasattr(value, field.name)):
            object.__setattr__(value, name, map_leaves(function, getattr(value, name), leaf_method))
    else:
        return function(value)
    return value
