"""Stages pass items in chunks, so that Python's overhead is paid for each chunk and column, not for each sample.

A stage releases a chunk before it reads the next, which is then created in memory that is still in the CPU's cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from streamshard.codecs.views import ViewColumn, materialize_column
from streamshard.pipeline.keys import NO_KEYS, Keys, compute_interleaving, concatenate_keys


class Chunk(ABC):
    """A sequence of items with their keys."""

    keys: Keys

    def __len__(self) -> int:
        return len(self.keys.table)

    @abstractmethod
    def to_rows(self) -> list[Any]:
        """Return the items as users see them."""

    def iterate_rows(self) -> Iterator[Any]:
        """Yield the same items, each created only when it is requested."""
        return iter(self.to_rows())

    def to_columns(self) -> Columns | None:
        """Return the items by field, if all are dicts with the same fields or tuples of one length."""
        return Rows(self.to_rows(), self.keys).to_columns()

    @abstractmethod
    def slice(self, start: int, stop: int) -> Chunk: ...

    @abstractmethod
    def take(self, indices: np.ndarray) -> Chunk: ...

    def with_keys(self, keys: Keys) -> Chunk:
        """Return the same items under other keys."""
        chunk = object.__new__(type(self))
        chunk.__dict__.update(self.__dict__, keys=keys)
        return chunk

    @classmethod
    def concatenate(cls, chunks: Sequence[Any], keys: Keys) -> Chunk:
        """Join several chunks of this class, whose concatenated keys are `keys`."""
        return Rows(list(chain.from_iterable(chunk.to_rows() for chunk in chunks)), keys)


class Rows(Chunk):
    def __init__(self, items: list[Any], keys: Keys) -> None:
        self.items = items
        self.keys = keys

    def to_rows(self) -> list[Any]:
        return self.items

    def to_columns(self) -> Columns | None:
        items = self.items
        item_types = set(map(type, items))
        if item_types not in ({dict}, {tuple}) or len(set(map(len, items))) != 1 or not items[0]:
            return None
        if item_types == {tuple}:
            return Columns(None, list(map(list, zip(*items))), self.keys)
        names = tuple(items[0])
        try:
            return Columns(names, [list(map(itemgetter(name), items)) for name in names], self.keys)
        except KeyError:
            return None

    def slice(self, start: int, stop: int) -> Rows:
        return Rows(self.items[start:stop], self.keys.slice(start, stop))

    def take(self, indices: np.ndarray) -> Rows:
        return Rows(_create_selector(indices)(self.items), self.keys.take(indices))


class Columns(Chunk):
    """Dicts with the fields `names`, or tuples if `names` is None."""

    def __init__(self, names: tuple[Any, ...] | None, values: list[list[Any]], keys: Keys) -> None:
        self.names = names
        self.values = values
        self.keys = keys

    def to_rows(self) -> list[Any]:
        return list(self._zip_columns(map(materialize_column, self.values)))

    def iterate_rows(self) -> Iterator[Any]:
        return self._zip_columns(
            column.iterate_copies() if isinstance(column, ViewColumn) else column for column in self.values
        )

    def _zip_columns(self, values: Iterable[Iterable[Any]]) -> Iterator[Any]:
        return zip(*values) if self.names is None else _compile_dict_zipper(len(self.names))(*self.names, *values)

    def to_columns(self) -> Columns:
        return self

    def slice(self, start: int, stop: int) -> Columns:
        indices = slice(start, stop)
        return self._select(itemgetter(indices), indices, self.keys.slice(start, stop))

    def take(self, indices: np.ndarray) -> Columns:
        return self._select(_create_selector(indices), indices, self.keys.take(indices))

    def _select(self, select: Callable[[list[Any]], list[Any]], indices: Any, keys: Keys) -> Columns:
        values = [
            column.select_entries(select(column), indices) if isinstance(column, ViewColumn) else select(column)
            for column in self.values
        ]
        return Columns(self.names, values, keys)

    @classmethod
    def concatenate(cls, chunks: Sequence[Any], keys: Keys) -> Chunk:
        if len({(chunk.names, len(chunk.values)) for chunk in chunks}) > 1:
            return super().concatenate(chunks, keys)
        values = [_concatenate_column(parts) for parts in zip(*(chunk.values for chunk in chunks))]
        return Columns(chunks[0].names, values, keys)


class Uncollated(NamedTuple):
    """One of a reader's last samples, which the loader collates once it knows the sizes of the last batches.

    The stages between the batching and the loader pass it on unchanged.
    """

    sample: Any
    max_batch_size: int
    is_remainder: bool
    """It would have been in the reader's short last batch."""


EMPTY_CHUNK = Rows([], NO_KEYS)


def concatenate_chunks(chunks: Iterable[Chunk]) -> Chunk:
    nonempty = [chunk for chunk in chunks if len(chunk)]
    if len(nonempty) < 2:
        return nonempty[0] if nonempty else EMPTY_CHUNK
    chunk_types = {type(chunk) for chunk in nonempty}
    chunk_type = chunk_types.pop() if len(chunk_types) == 1 else Rows
    return chunk_type.concatenate(nonempty, concatenate_keys([chunk.keys for chunk in nonempty]))


def interleave_chunks(chunks: Iterable[Chunk], labels: np.ndarray) -> Chunk:
    """Return a chunk whose i-th item is the next item of the chunk for `labels[i]`. `chunks` are sorted by label."""
    chunk = concatenate_chunks(chunks)
    indices = compute_interleaving(labels)
    return chunk if indices is None else chunk.take(indices)


def copy_container(item: Any) -> Any:
    """Return a shallow copy of a dict or list: generators often modify one and yield it again."""
    return item.copy() if type(item) is dict or type(item) is list else item


def copy_mutable_parts(value: Any) -> Any:
    """Return a copy that stays valid when user code refills its containers, arrays or tensors."""
    value_type = type(value)
    if value_type is dict:
        return {name: copy_mutable_parts(part) for name, part in value.items()}
    if value_type in (list, tuple):
        has_only_scalars = set(map(type, value)) <= {int, float, str, bytes}
        return value_type(value if has_only_scalars else map(copy_mutable_parts, value))
    if value_type is torch.Tensor:
        return value.clone()
    return value.copy() if value_type is bytearray or (value_type is np.ndarray and value.flags.writeable) else value


def _concatenate_column(parts: Sequence[list[Any]]) -> list[Any]:
    if isinstance(parts[0], ViewColumn) and len(set(map(type, parts))) == 1:
        return parts[0].concatenate(parts)
    column: list[Any] = []
    for part in parts:
        column += materialize_column(part)
    return column


def _create_selector(indices: np.ndarray) -> Callable[[list[Any]], list[Any]]:
    index_list = indices.tolist()
    if len(index_list) < 2:
        return lambda values: [values[index] for index in index_list]
    getter = itemgetter(*index_list)
    return lambda values: list(getter(values))


@lru_cache(256)
def _compile_dict_zipper(width: int) -> Callable[..., Iterator[dict[Any, Any]]]:
    """Return a function of `width` names and `width` columns. A dict display is three times as fast as dict(zip())."""
    names, columns, values = (", ".join(f"{letter}{index}" for index in range(width)) for letter in "ncv")
    display = ", ".join(f"n{index}: v{index}" for index in range(width))
    return eval(f"lambda {names}, {columns}: ({{{display}}} for {values}, in zip({columns}))")
