"""Turning samples into a batch, a column at a time: as webdataset does, and as torch's DataLoader does."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert
from torch.utils.data._utils.collate import default_collate_fn_map

from streamshard.codecs.deferred_images import DeferredImage, DeferredImageBatch
from streamshard.codecs.views import materialize_column
from streamshard.domain.local_array import LocalArray, stack_parts
from streamshard.pipeline.chunks import Chunk, Columns, Rows
from streamshard.pipeline.context import Allocate
from streamshard.pipeline.keys import NO_KEYS
from streamshard.pipeline.lazy_columns import ContiguousBytes, LazyArrayColumn, LazyBytesColumn

_SCALAR_TYPES = {str, bytes, int, float, bool, type(None)}
_OPTIMIZED_TYPES = {str, bytes, int, float, dict, tuple, np.ndarray, torch.Tensor}
"""The types that are collated here instead of by torch."""


def default_collation_fn(samples: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True) -> Any:
    """Collate samples field by field: numbers and arrays become an array, tensors a tensor, and anything else a list.

    Args:
        samples: Dicts with the same fields, or tuples of one length.
        combine_tensors: Whether to stack arrays and tensors. Otherwise they stay in a list.
        combine_scalars: Whether to make an array of numbers. Otherwise they stay in a list.
    """
    chunk = Rows(list(samples), NO_KEYS)
    return collate_fields(chunk, np.empty, arrays=combine_tensors, scalars=combine_scalars)


def collate_fields(chunk: Chunk, allocate: Allocate, *, arrays: bool = True, scalars: bool = True) -> Any:
    columns = chunk.to_columns() or _convert_container_subclasses(chunk).to_columns()
    if columns is None:
        rows = chunk.to_rows()
        if isinstance(rows[0], (dict, tuple, list)):
            raise ValueError(_describe_field_mismatch(rows))
        return combine_column(rows, allocate)
    values = [combine_column(column, allocate, arrays=arrays, scalars=scalars) for column in columns.values]
    return tuple(values) if columns.names is None else dict(zip(columns.names, values))


def combine_column(
    column: list[Any], allocate: Allocate = np.empty, *, arrays: bool = True, scalars: bool = True
) -> Any:
    if isinstance(column, LazyArrayColumn):
        batch = column.read_stacked(allocate) if arrays else None
        return combine_column(column.materialize(), allocate, arrays=arrays) if batch is None else batch
    if isinstance(column, LazyBytesColumn):
        return _read_lazy_bytes(column, allocate, list)
    first = column[0]
    if scalars and isinstance(first, (int, float)):
        return np.array(column)
    if arrays and isinstance(first, (np.ndarray, torch.Tensor, LocalArray)):
        return _stack(column, allocate)
    if arrays and isinstance(first, DeferredImage):
        return DeferredImageBatch(column)
    return list(materialize_column(column))


def collate_like_torch(chunk: Chunk, allocate: Allocate) -> Any:
    """Return what `torch.utils.data.default_collate` returns."""
    if any(
        value_type in _OPTIMIZED_TYPES and not _is_defined_by_torch(function)
        for value_type, function in default_collate_fn_map.items()
    ):
        return default_collate(chunk.to_rows())  # The application has registered collation functions.
    columns = chunk.to_columns()
    return (
        _collate_torch_column(chunk.to_rows(), allocate, list)
        if columns is None
        else _collate_torch_columns(columns, allocate)
    )


def _is_defined_by_torch(function: object) -> bool:
    return getattr(function, "__module__", None) == default_collate.__module__


def _collate_torch_columns(columns: Columns, allocate: Allocate) -> Any:
    if columns.names is None:
        return [_collate_torch_column(column, allocate, tuple) for column in columns.values]
    return {name: _collate_torch_column(column, allocate, list) for name, column in zip(columns.names, columns.values)}


def _collate_torch_column(column: list[Any], allocate: Allocate, sequence_type: type) -> Any:
    if isinstance(column, LazyArrayColumn):
        batch = column.read_stacked(allocate)
        return (
            _collate_torch_column(column.materialize(), allocate, sequence_type)
            if batch is None
            else torch.from_numpy(batch)
        )
    if isinstance(column, LazyBytesColumn):
        return _read_lazy_bytes(column, allocate, sequence_type)
    value_types = set(map(type, column))
    if value_types <= {str, bytes}:
        return sequence_type(column)
    if value_types == {int} or value_types == {float}:
        return torch.from_numpy(np.fromiter(column, np.int64 if value_types == {int} else np.float64, len(column)))
    # Where types differ, numpy and torch choose different ones for the whole.
    is_uniform = (
        value_types == {np.ndarray} and column[0].dtype.kind not in "SUO" and len({a.dtype for a in column}) == 1
    )
    if value_types == {torch.Tensor} or is_uniform:
        return torch.as_tensor(_stack(column, allocate))
    if LocalArray in value_types:
        return _stack(column, allocate).as_torch()
    columns = Rows(column, NO_KEYS).to_columns()
    return (
        default_collate(sequence_type(materialize_column(column)))
        if columns is None
        else _collate_torch_columns(columns, allocate)
    )


# torch's documented way to teach a type to `default_collate`, and so to a stock DataLoader.
default_collate_fn_map[LocalArray] = lambda batch, **_: _collate_torch_column(list(batch), np.empty, list)
default_collate_fn_map[DeferredImage] = lambda batch, **_: DeferredImageBatch(batch)


def _read_lazy_bytes(column: LazyBytesColumn, allocate: Allocate, sequence_type: type) -> Any:
    """Any other `allocate` is a worker's, whose batch is sent before any stage reads it."""
    return (
        sequence_type(column.materialize()) if allocate is np.empty else column.read_contiguous(allocate, sequence_type)
    )


def _stack(column: list[Any], allocate: Allocate) -> Any:
    first = column[0]
    shapes = {getattr(value, "shape", None) for value in column}
    if None in shapes and LocalArray in set(map(type, column)):
        return stack_parts(column, lambda parts: _stack(parts, allocate))
    if len(shapes) > 1:
        raise ValueError(
            f"A batch cannot stack values of the shapes {sorted(map(str, shapes))[:4]}. "
            "Bring them to one shape first, or pass a collation function that pads."
        )
    if len({value.dtype for value in column}) > 1:
        return torch.stack(column) if isinstance(first, torch.Tensor) else np.array(column)
    shape = (len(column), *first.shape)
    if isinstance(first, np.ndarray):
        target = (np.empty if first.dtype.hasobject else allocate)(shape, first.dtype.newbyteorder("="))
        if first.size > 1:
            np.concatenate(column, out=target.reshape(-1, *shape[2:]))
        else:
            np.stack(column, out=target)
        return target
    if type(first) is not torch.Tensor:
        return torch.stack(column)
    try:
        arrays = [tensor.numpy() for tensor in column]
    except TypeError, RuntimeError:
        return torch.stack(column)
    # torch would copy with all its threads, which is far slower while workers keep the cores busy.
    return torch.from_numpy(_stack(arrays, allocate))


def convert_like_torch(value: Any) -> Any:
    """Return what `torch.utils.data.default_convert` returns: arrays become tensors, and tuples lists."""
    value_type = type(value)
    if value_type in _SCALAR_TYPES or value_type is DeferredImageBatch:
        return value
    if value_type is dict:
        return {name: convert_like_torch(part) for name, part in value.items()}
    if value_type in (list, tuple):
        return list(value) if _has_only_scalars(value) else [convert_like_torch(part) for part in value]
    if value_type is ContiguousBytes:
        return replace(value, sequence_type=list)
    return value.as_torch() if value_type is LocalArray else default_convert(value)


def _has_only_scalars(values: Iterable[Any]) -> bool:
    """Whether there is nothing to convert, as in a column of text or of decoded JSON. Checks a level at a time."""
    while True:
        value_types = set(map(type, values))
        if value_types <= _SCALAR_TYPES:
            return True
        if not value_types <= _SCALAR_TYPES | {dict, list}:
            return False
        if value_types == {dict}:
            values = list(chain.from_iterable(map(dict.values, values)))
        else:
            inner = (v.values() if type(v) is dict else v for v in values if type(v) not in _SCALAR_TYPES)
            values = list(chain.from_iterable(inner))


def _convert_container_subclasses(chunk: Chunk) -> Rows:
    rows = [
        dict(r) if isinstance(r, dict) else tuple(r) if isinstance(r, (tuple, list)) else r for r in chunk.to_rows()
    ]
    return Rows(rows, chunk.keys)


def _describe_field_mismatch(rows: list[Any]) -> str:
    def describe(row: Any) -> str:
        return str(sorted(map(str, row))) if isinstance(row, dict) else f"{len(row)} elements"

    value_types = sorted({describe(row) for row in rows if isinstance(row, (dict, tuple, list))})
    examples = " and ".join(value_types[:2])
    return f"The samples of a batch must have the same fields, and these have {examples}. Use to_tuple."
