"""The locations of the members of a sequence of samples."""

import builtins
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_FIELDS = 0xFFFF
_MEMBER_OVERHEAD = 768
"""The size of a member's header plus its mean padding, in bytes."""


def concatenate_ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(first, first + count)` for each pair in `firsts` and `counts`."""
    ends = counts.cumsum()
    return (firsts - (ends - counts)).repeat(counts) + np.arange(ends[-1] if len(ends) else 0)


def find_run_boundaries(values: np.ndarray) -> np.ndarray:
    """Return the start index of each run of equal `values`, followed by `len(values)`."""
    is_start = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:-1])
    return is_start.nonzero()[0]


def get_sort_order(shards: np.ndarray, positions: np.ndarray) -> np.ndarray | slice:
    """Return the index that sorts by `shards`, then by `positions` (below 2**40), or a slice if they are sorted."""
    keys = shards << 40 | positions
    return np.argsort(keys) if np.count_nonzero(keys[1:] < keys[:-1]) else slice(None)


@dataclass(frozen=True)
class Table:
    """Samples from one or more shards. Sample `i` has the members `bounds[i]` to `bounds[i + 1]`."""

    keys: np.ndarray
    """The key of each sample, as bytes."""
    bounds: np.ndarray
    """The index of each sample's first member, followed by the number of members."""
    names: tuple[str, ...]
    """The field names that `fields` refers to."""
    fields: np.ndarray
    """Each member's index in `names`."""
    starts: np.ndarray
    """The offset of each member's first header."""
    offsets: np.ndarray
    """The offset of each member's data."""
    sizes: np.ndarray
    """The size of each member's data."""
    checks: np.ndarray | None = None
    """Each member's checksum, or None if the table did not come from an index."""
    read_block_checksums: Callable[[int, int, int], np.ndarray] | None = None
    """`IndexedShards.read_block_checksums`, if the index of any of the shards has a block table."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def counts(self) -> np.ndarray:
        """The number of members of each sample."""
        return self.bounds[1:] - self.bounds[:-1]

    def get_keys(self) -> list[str]:
        """Return the keys as strings."""
        key_bytes = self.keys.tobytes()
        if key_bytes.isascii():
            return np.frombuffer(key_bytes, np.uint8).astype(np.uint32).view(f"U{self.keys.itemsize}").tolist()
        return b"\0".join(self.keys.tolist()).decode(errors="surrogateescape").split("\0")

    def get_sample_index(self, member: int) -> int:
        """Return the index of the sample that contains the member with index `member`."""
        return int(self.bounds.searchsorted(member, "right")) - 1

    def get_member_name(self, member: int) -> str:
        """Return the file name of the member with index `member`, for error messages."""
        key = self.keys[self.get_sample_index(member)].decode(errors="backslashreplace")
        return f"{key}.{self.names[self.fields[member]]}"

    @cached_property
    def common_fields(self) -> tuple[str, ...] | None:
        """The fields of every sample, if all have the same in the same order."""
        width = int(self.bounds[1]) if len(self) else 0
        if not width or len(self.fields) != width * len(self) or np.count_nonzero(self.counts - width):
            return None
        is_uniform = self.fields[width:].tobytes() == self.fields[:-width].tobytes()
        return tuple(self.names[field] for field in self.fields[:width].tolist()) if is_uniform else None

    def slice(self, start: int, stop: int) -> Table:
        """Return the samples from `start` to `stop`."""
        if start == 0 and stop >= len(self.keys):
            return self
        bounds = self.bounds[start : stop + 1]
        return self._select(self.keys[start:stop], bounds - bounds[0], slice(bounds[0], bounds[-1]))

    def split_by_size(self, size: int) -> Iterator[Table]:
        """Split the table into slices whose samples occupy about `size` bytes of their shard each."""
        ends = compute_bounds(self.sizes + _MEMBER_OVERHEAD)[self.bounds[1:]]
        if len(ends) and ends[-1] <= size * 3 // 2:
            return iter([self])
        edges = find_run_boundaries(ends // size).tolist()
        return map(self.slice, edges, edges[1:])

    def take(self, samples: np.ndarray) -> Table:
        """Return the samples with the indices `samples`."""
        firsts = self.bounds[samples]
        counts = self.bounds[samples + 1] - firsts
        return self._select(self.keys[samples], compute_bounds(counts), concatenate_ranges(firsts, counts))

    def filter_members(self, keep_mask: np.ndarray) -> Table:
        """Return the same samples with only the members for which `keep_mask` is true."""
        return self._select(self.keys, compute_bounds(keep_mask)[self.bounds], keep_mask)

    def _select(self, keys: np.ndarray, bounds: np.ndarray, members: np.ndarray | builtins.slice) -> Table:
        fields, starts, offsets, sizes = (
            array[members] for array in (self.fields, self.starts, self.offsets, self.sizes)
        )
        checks = None if self.checks is None else self.checks[members]
        return Table(keys, bounds, self.names, fields, starts, offsets, sizes, checks, self.read_block_checksums)

    @staticmethod
    def concatenate(parts: Sequence[Table]) -> Table:
        """Return the concatenation of the tables `parts`."""
        if len(parts) == 1:
            return parts[0]
        if not parts:
            empty = np.empty(0, np.int64)
            return Table(
                np.empty(0, "S8"), np.zeros(1, np.int64), (), empty, empty, empty, empty, empty.view(np.uint64)
            )
        field_numbers: dict[str, int] = {}
        fields = []
        for part in parts:
            renumbering = [field_numbers.setdefault(name, len(field_numbers)) for name in part.names]
            fields.append(np.array(renumbering, np.int64)[part.fields])
        keys, counts, starts, offsets, sizes = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("keys", "counts", "starts", "offsets", "sizes")
        )
        checks = [part.checks for part in parts if part.checks is not None]
        joined_checks = np.concatenate(checks) if len(checks) == len(parts) else None
        return Table(
            keys,
            compute_bounds(counts),
            tuple(field_numbers),
            np.concatenate(fields),
            starts,
            offsets,
            sizes,
            joined_checks,
        )


def compute_bounds(counts: np.ndarray) -> np.ndarray:
    """Return 0 followed by the cumulative sums of `counts`."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=bounds[1:])
    return bounds
