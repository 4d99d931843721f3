"""Vectorized conversion of records to tar: one ustar header per member, and a PAX header only for a long name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import iadd, itemgetter
from typing import Any, NamedTuple

import numpy as np

from streamshard.tar.ranges import compute_checksums, sum_headers
from streamshard.tar.records import Record, decode_name
from streamshard.tar.table import Table, compute_bounds, concatenate_ranges
from streamshard.tar.walk import BLOCK_SIZE, TYPE_FLAG_OFFSET, round_up_to_block

_MAX_USTAR_NAME = 100
_SEPARATE_WRITE_SIZE = 64 << 10
"""From this mean member size, one write per member is cheaper than joining the members first."""
_PREFIX_SIZE = 160
"""The headers of a shard's members differ only in this many leading bytes."""
_BUFFER_ROWS = 256
"""The number of members that are formatted at a time, in a buffer that fits the CPU cache."""
_OCTAL_LIMIT = 8**11
_FOUR_DIGITS = (np.arange(8**4)[:, None] >> [9, 6, 3, 0] & 7 | 48).astype(np.uint8).view(np.uint32)[:, 0]
_PADDING = [bytes(size) for size in range(BLOCK_SIZE)]


@dataclass(frozen=True)
class HeaderDefaults:
    """The header fields that all members of a shard share: `user`, `group`, `mode` and `mtime`."""

    user: str
    group: str
    mode: int
    mtime: int

    def __post_init__(self) -> None:
        if max(len(self.user.encode()), len(self.group.encode())) > 31:
            raise ValueError(f"user={self.user!r} and group={self.group!r} must each fit in 31 bytes.")
        if not (0 <= self.mode <= 0o7777 and 0 <= self.mtime < _OCTAL_LIMIT):
            raise ValueError(f"mode={self.mode:#o} or mtime={self.mtime} does not fit in a tar header.")

    def create_template(self) -> np.ndarray:
        """Return a ustar header block with these fields and no name or size."""
        block = bytearray(BLOCK_SIZE)
        block[100:157] = b"%07o\0%07o\0%07o\0%011o\0%011o\0        0" % (self.mode, 0, 0, 0, self.mtime)
        block[257:329] = b"ustar\x0000" + self.user.encode().ljust(32, b"\0") + self.group.encode().ljust(32, b"\0")
        return np.frombuffer(block, np.uint8)


class MemberColumns(NamedTuple):
    """Records in columnar form: the `keys` of the samples, and the `values` of their members."""

    keys: np.ndarray
    counts: np.ndarray
    """Each sample's number of members."""
    field_names: list[bytes]
    fields: np.ndarray
    """Each member's index in `field_names`."""
    values: list[Any]

    @property
    def sizes(self) -> np.ndarray:
        """The size of each member's data."""
        return np.fromiter(map(len, self.values), np.int64, len(self.values))


def create_member_columns(records: Sequence[Record]) -> MemberColumns:
    """Return the columnar form of `records`."""
    layouts = list(map(itemgetter(1), records))
    if layouts.count(layouts[0]) == len(layouts):
        numbering, layout_numbers = {layouts[0]: 0}, np.zeros(len(layouts), np.int64)
        values: list[Any] = reduce(iadd, records, [])
        del values[:: len(records[0])]  # The keys.
        del values[:: len(records[0]) - 1]  # The layouts.
    else:
        numbering = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
        layout_numbers = np.fromiter(map(numbering.__getitem__, layouts), np.int64, len(layouts))
        values = reduce(iadd, map(itemgetter(slice(2, None)), records), [])
    edges = compute_bounds(np.array([layout.count(b"/") + 1 for layout in numbering]))
    counts = np.diff(edges)[layout_numbers]
    keys = np.array(list(map(itemgetter(0), records)))
    return MemberColumns(
        keys, counts, b"/".join(numbering).split(b"/"), concatenate_ranges(edges[layout_numbers], counts), values
    )


def pack_members(
    members: MemberColumns, template: np.ndarray, offset: int, *, with_checksums: bool
) -> tuple[Iterator[bytes | memoryview], Table]:
    """Return the tar bytes of `members` as buffers, each valid until the next is requested, and their table.

    `template` is the shared header block, `offset` is the position of the first member in the tar, and `with_checksums`
    adds checksums to the table.
    """
    keys, counts, field_names, fields, values = members
    sizes = members.sizes
    names = np.strings.add(np.repeat(keys, counts), np.array([b"." + name for name in field_names])[fields])
    header_prefixes = create_header_prefixes(names, sizes, template)
    header_sums = np.einsum("ij->i", header_prefixes.view("<u8")) + template[_PREFIX_SIZE:].view("<u8").sum()
    lengths = np.full(len(values), BLOCK_SIZE)
    if extensions := _create_pax_extensions(names, template):
        long_members, edges = list(extensions), compute_bounds(np.array(list(map(len, extensions.values()))))
        lengths[long_members] += np.diff(edges)
        header_sums[long_members] += sum_headers(b"".join(extensions.values()), edges[:-1], edges[1:])
    stored_sizes = lengths + round_up_to_block(sizes)
    buffers = _generate_buffers(
        template,
        offset,
        header_prefixes,
        values,
        (stored_sizes != 2 * BLOCK_SIZE) | (lengths != BLOCK_SIZE),
        extensions,
    )
    starts = offset + compute_bounds(stored_sizes)[:-1]
    checks = compute_checksums(values, header_sums) if with_checksums else None
    lowercase_names = [decode_name(name).lower() for name in field_names]
    numbering = {name: number for number, name in enumerate(sorted(set(lowercase_names)))}
    fields = np.array([numbering[name] for name in lowercase_names])[fields]
    table = Table(keys, compute_bounds(counts), tuple(numbering), fields, starts, starts + lengths, sizes, checks)
    return buffers, table


def _generate_buffers(
    template: np.ndarray,
    offset: int,
    header_prefixes: np.ndarray,
    values: list[bytes],
    is_irregular: np.ndarray,
    extensions: dict[int, bytes],
) -> Iterator[bytes | memoryview]:
    """Yield the tar bytes. A member fills one row of two blocks, unless `is_irregular` marks another size."""
    rows = np.empty((min(len(values), _BUFFER_ROWS), 2, BLOCK_SIZE), np.uint8)
    rows[:, 0] = template
    prefix_view, blocks, data = rows[:, 0, :_PREFIX_SIZE], rows.view(f"S{BLOCK_SIZE}")[:, 1, 0], rows.ravel().data
    # Linux caches a write in fewer and larger pages where it starts at a multiple of its size.
    edges = [
        0,
        *range(_BUFFER_ROWS - offset // (2 * BLOCK_SIZE) % _BUFFER_ROWS, len(values), _BUFFER_ROWS),
        len(values),
    ]
    for first, last in pairwise(edges):
        group_values = values[first:last]
        prefix_view[: len(group_values)], blocks[: len(group_values)] = header_prefixes[first:last], group_values
        buffers: list[bytes | memoryview] = []
        start = 0
        for row_index in is_irregular[first:last].nonzero()[0].tolist():
            row, value = 2 * BLOCK_SIZE * row_index, group_values[row_index]
            if first + row_index in extensions:
                buffers += data[start:row], extensions[first + row_index]
                start = row
            buffers += data[start : row + BLOCK_SIZE], value, _PADDING[-len(value) % BLOCK_SIZE]
            start = row + 2 * BLOCK_SIZE
        buffers.append(data[start : 2 * BLOCK_SIZE * len(group_values)])
        if len(buffers) == 1 or sum(map(len, group_values)) >= _SEPARATE_WRITE_SIZE * len(group_values):
            yield from buffers
        else:
            yield b"".join(buffers)


def compute_packed_sizes(members: MemberColumns) -> np.ndarray:
    """Return the number of bytes that each sample of `members` occupies in a tar."""
    keys, counts, field_names, fields, _ = members
    names = np.repeat(np.strings.str_len(keys), counts) + np.array([len(name) + 1 for name in field_names])[fields]
    totals = BLOCK_SIZE + round_up_to_block(members.sizes)
    for position in np.flatnonzero(names > _MAX_USTAR_NAME).tolist():
        totals[position] += BLOCK_SIZE + round_up_to_block(
            np.array(len(_create_path_record(bytes(int(names[position])))))
        )
    return np.add.reduceat(totals, compute_bounds(counts)[:-1])


def _create_pax_extensions(names: np.ndarray, template: np.ndarray) -> dict[int, bytes]:
    """Return the PAX header and record of each member whose name is too long, by member index."""
    if names.itemsize <= _MAX_USTAR_NAME:
        return {}
    long_members = np.flatnonzero(np.strings.str_len(names) > _MAX_USTAR_NAME).tolist()
    if not long_members:
        return {}
    paths = list(map(_create_path_record, names[long_members].tolist()))
    template = template.copy()
    template[TYPE_FLAG_OFFSET] = ord("x")
    header_prefixes = create_header_prefixes(
        np.full(len(long_members), b"PaxHeader"), np.array(list(map(len, paths))), template
    )
    header_suffix = template[_PREFIX_SIZE:].tobytes()
    return {
        member: prefix.tobytes() + header_suffix + path + _PADDING[-len(path) % BLOCK_SIZE]
        for member, prefix, path in zip(long_members, header_prefixes, paths)
    }


def create_header_prefixes(names: np.ndarray, sizes: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Return the first bytes of the header for each of `names` and `sizes`. `template` has the rest."""
    header_prefixes = np.tile(template[:_PREFIX_SIZE], (len(names), 1))
    name_bytes = names.view(np.uint8).reshape(len(names), -1)[:, :_MAX_USTAR_NAME]
    digits = _format_octal(sizes, 3)[:, 1:]
    header_prefixes[:, : name_bytes.shape[1]] = name_bytes
    header_prefixes[:, 124:135] = digits
    sums = np.einsum("ij->i", name_bytes, dtype=np.int32) + np.einsum("ij->i", digits, dtype=np.int32)
    sums += int(template.sum()) - int(template[124:135].sum())
    for position in np.flatnonzero(sizes >= _OCTAL_LIMIT).tolist():
        header_prefixes[position, 124:136] = list(b"\x80" + int(sizes[position]).to_bytes(11, "big"))
        sums[position] = header_prefixes[position].sum() + template[_PREFIX_SIZE:].sum()
    header_prefixes[:, 148:154] = _format_octal(sums, 2)[:, 2:]
    header_prefixes[:, 154] = 0
    return header_prefixes


def _format_octal(numbers: np.ndarray, group_count: int) -> np.ndarray:
    """Return the last `4 * group_count` octal digits of each of `numbers`."""
    digit_groups = [_FOUR_DIGITS[numbers >> 12 * group & 0o7777] for group in reversed(range(group_count))]
    return np.stack(digit_groups, axis=1).view(np.uint8)


def _create_path_record(name: bytes) -> bytes:
    """Return the PAX record for `name`. A record starts with its length, which includes those digits."""
    body = b" path=" + name + b"\n"
    length = len(body) + len(str(len(body) + len(str(len(body)))))
    return b"%d%b" % (length, body)
