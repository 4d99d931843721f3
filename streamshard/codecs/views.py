"""Columns of arrays that are views of the bytes from which they were decoded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np


class ViewColumn(list):
    """A column of read-only arrays, each a view of a member's bytes.

    Stacking the views directly saves a copy. Call `materialize_column` before passing the arrays to user code.
    """

    def iterate_copies(self) -> Iterator[Any]:
        """Yield writable copies, keeping the memory order of each array."""
        return (array.copy(order="K") for array in self)

    def materialize(self) -> list[Any]:
        """Return writable copies of all arrays."""
        return list(self.iterate_copies())

    def select_entries(self, entries: Iterable[Any], indices: slice | np.ndarray) -> ViewColumn:
        """Return a column of this class that has only `entries`, which are the entries at the indices `indices`."""
        return ViewColumn(entries)

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> ViewColumn:
        """Return the concatenation of the columns in `parts`."""
        return ViewColumn(chain.from_iterable(parts))


def materialize_column(column: list[Any]) -> list[Any]:
    """Return the decoded `column` with its read-only views, if any, replaced by writable copies."""
    return column.materialize() if isinstance(column, ViewColumn) else column
