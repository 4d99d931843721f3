"""Keys: the addresses from which any process can recompute the items of a pipeline."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_RANK_BITS = 32


def create_origin(segment: int, rank: int) -> int:
    """Return the origin of items that `rank` creates after `segment` layout changes."""
    return segment << _RANK_BITS | rank


def split_origin(origin: int) -> tuple[int, int]:
    """Return the layout segment and the rank of an origin."""
    return divmod(origin, 1 << _RANK_BITS)


class Keys:
    """One key for each item of a chunk. Immutable.

    A key is a row of `table`. Column 0 is the item's id and column 1 its origin, which together seed user-defined
    functions. A stage that needs more to recompute its items inserts columns after those two, and removes them again in
    its `trace`. Rows of different widths are padded with zeros.

    An item that is made from several others, such as a batch, also has their `Keys` as its entry of `members`.
    """

    __slots__ = ("members", "table")

    def __init__(self, table: np.ndarray, members: np.ndarray | None = None) -> None:
        self.table = table
        self.members = members

    @staticmethod
    def create(
        ids: np.ndarray, origins: np.ndarray | int, *details: np.ndarray | int, members: Iterable[Any] | None = None
    ) -> Keys:
        table = np.empty((len(ids), 2 + len(details)), np.int64)
        for index, column in enumerate((ids, origins, *details)):
            table[:, index] = column
        return Keys(table, None if members is None else np.fromiter(members, object, len(ids)))

    @staticmethod
    def create_groups(groups: Sequence[Keys], *details: np.ndarray | int) -> Keys:
        """Return a key for each group of keys, with the id and origin of its last member."""
        last_members = np.array([group.table[-1, :2] for group in groups]).reshape(-1, 2)
        return Keys.create(last_members[:, 0], last_members[:, 1], *details, members=groups)

    def __len__(self) -> int:
        return len(self.table)

    def __reduce__(self) -> tuple[Any, ...]:
        # Bytes and lists are several times as fast to pickle as arrays.
        members = None if self.members is None else self.members.tolist()
        return _unpickle_keys, (self.table.tobytes(), self.table.shape[1], members)

    @property
    def ids(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def origins(self) -> np.ndarray:
        return self.table[:, 1]

    def get_detail(self, index: int = 0) -> np.ndarray:
        """Return a column that the stage which emitted these keys has inserted."""
        return self.table[:, 2 + index]

    def get_members(self) -> list[Any]:
        return [] if self.members is None else self.members.tolist()

    def slice(self, start: int, stop: int | None = None) -> Keys:
        return Keys(self.table[start:stop], None if self.members is None else self.members[start:stop])

    def take(self, indices: np.ndarray) -> Keys:
        return Keys(self.table.take(indices, axis=0), None if self.members is None else self.members[indices])

    def annotate(self, detail: np.ndarray | int) -> Keys:
        """Return the same keys with `detail` inserted as their first detail."""
        table = np.empty((len(self.table), self.table.shape[1] + 1), np.int64)
        table[:, :2], table[:, 2], table[:, 3:] = self.table[:, :2], detail, self.table[:, 2:]
        return Keys(table, self.members)

    def remove_annotation(self) -> Keys:
        """Invert `annotate`."""
        return Keys(np.delete(self.table, 2, axis=1), self.members)

    def wrap(self, ids: np.ndarray, origins: np.ndarray | int, detail: np.ndarray | int) -> Keys:
        """Return keys with new `ids` and `origins` and one `detail`, which contain these keys."""
        table = np.empty((len(self.table), self.table.shape[1] + 3), np.int64)
        table[:, 0], table[:, 1], table[:, 2], table[:, 3:] = ids, origins, detail, self.table
        return Keys(table, self.members)

    def unwrap(self) -> Keys:
        """Invert `wrap`."""
        return Keys(self.table[:, 3:], self.members)

    def deduplicate(self) -> tuple[Keys, np.ndarray]:
        """Return the distinct keys, and the index of each key among them."""
        _, first_indices, inverse = np.unique(self.table, return_index=True, return_inverse=True, axis=0)
        return self.take(first_indices), inverse.reshape(-1)

    def split_by_detail(self) -> dict[int, Keys]:
        """Return the keys grouped by their first detail, in their order."""
        labels = self.get_detail()
        return {label: self.take(np.flatnonzero(labels == label)) for label in np.unique(labels).tolist()}


NO_KEYS = Keys(np.empty((0, 2), np.int64))


def concatenate_keys(parts: Iterable[Keys]) -> Keys:
    nonempty = [keys for keys in parts if len(keys.table)]
    if len(nonempty) < 2:
        return nonempty[0] if nonempty else NO_KEYS
    tables = [keys.table for keys in nonempty]
    widths = {table.shape[1] for table in tables}
    if len(widths) > 1:
        tables = [pad_columns(table, max(widths)) for table in tables]
    if all(keys.members is None for keys in nonempty):
        return Keys(np.concatenate(tables))
    members = [np.full(len(keys), None) if keys.members is None else keys.members for keys in nonempty]
    return Keys(np.concatenate(tables), np.concatenate(members))


def compute_interleaving(labels: np.ndarray) -> np.ndarray | None:
    """Return the indices that put items which are sorted by label into the order of `labels`, or None if they are."""
    if len(labels) < 2 or (labels[1:] >= labels[:-1]).all():
        return None
    return labels.argsort(kind="stable").argsort()


def interleave_keys(parts: Iterable[Keys], labels: np.ndarray) -> Keys:
    """Return keys whose i-th is the next key of the part for `labels[i]`. `parts` are sorted by label."""
    keys, indices = concatenate_keys(parts), compute_interleaving(labels)
    return keys if indices is None else keys.take(indices)


def pad_columns(table: np.ndarray, width: int) -> np.ndarray:
    if table.shape[1] >= width:
        return table
    padded = np.zeros((len(table), width), np.int64)
    padded[:, : table.shape[1]] = table
    return padded


def _unpickle_keys(data: bytes, width: int, members: list[Any] | None) -> Keys:
    table = np.frombuffer(data, np.int64).reshape(-1, width)
    return Keys(table, None if members is None else np.fromiter(members, object, len(members)))
