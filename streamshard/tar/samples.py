"""Assembling members into samples. A key includes the directory and ends at the first dot of the file name."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import groupby

import numpy as np

from streamshard.tar.headers import MemberHeaders, TarFormatError, format_member_name
from streamshard.tar.table import Table, compute_bounds

Rename = Callable[[str], "str | None"]
"""Returns the new name of a member, or None to skip it."""

_METADATA = re.compile(rb"__[^/]*__($|/)")
_LEADING_DOTS = re.compile(rb"^(\./+)+")
_SYSTEM_FILES = (b"Thumbs.db", b"desktop.ini")
_RESERVED_FIELDS = (b"__key__", b"__url__")
_MAX_LINK_DEPTH = 40


def assemble_samples(members: MemberHeaders, rename: Rename | None = None) -> Table:
    """Group `members` by key in any order, after applying `rename`. A repeated key and field start a new sample."""
    if len(members) == 0:
        return Table.concatenate([])
    original_names = names = _strip_leading_dots(members.names)
    if rename is not None:
        names = np.array([_apply_rename(name, rename) for name in names.tolist()])
    dots, is_selected = _find_dots(names)
    sources = is_selected.nonzero()[0]
    if len(sources) == 0:
        return Table.concatenate([])
    if len(sources) < len(names):
        names, dots = names[sources], dots[sources]
    if members.links:
        sources = _follow_links(members, original_names, sources)
    keys, fields, field_names = _split_names(names, dots)
    starts = np.ones(len(keys) + 1, bool)
    starts[1:-1] = _compare_keys(keys[1:], keys[:-1])
    bounds = starts.nonzero()[0]
    sample_keys = keys.take(bounds[:-1], axis=0)
    table = Table(
        sample_keys.view(f"S{keys.shape[1] * 8}")[:, 0],
        bounds,
        field_names,
        fields,
        *(values[sources] for values in (members.starts, members.offsets, members.sizes)),
    )
    if _may_have_duplicates(sample_keys) or _has_duplicate_field(table):
        table = _regroup_members(table)
    return table if table.common_fields else _sort_fields(table)


def is_sample_member(name: bytes) -> bool:
    """Return whether readers treat a member called `name` as a field, not as metadata or a system file."""
    base = name.rpartition(b"/")[2]
    stem, dot, field = base.partition(b".")
    return (
        bool(stem and dot)
        and base not in _SYSTEM_FILES
        and field.lower() not in _RESERVED_FIELDS
        and not _METADATA.match(name)
    )


def get_member_key(name: bytes, rename: Rename | None) -> bytes | None:
    """Return the key of the member `name` after applying `rename`, or None if it belongs to no sample."""
    name = _LEADING_DOTS.sub(b"", name)
    name = name if rename is None else _apply_rename(name, rename)
    return name[: name.index(b".", name.rfind(b"/") + 1)] if is_sample_member(name) else None


def find_last_key_start(members: MemberHeaders, rename: Rename | None) -> int:
    """Return the index in `members` where the last key starts after `rename`, or `len(members)` if none has one."""
    start, last = len(members), None
    for position in reversed(range(len(members))):
        if (key := get_member_key(members.names[position], rename)) is not None:
            if last not in (None, key):
                break
            start, last = position, key
    return start


def assemble_complete_samples(members: MemberHeaders, rename: Rename | None) -> Table:
    """Return the samples that are certainly complete, given the `members` before a damaged part and `rename`."""
    last = find_last_key_start(members, rename)
    try:
        table = assemble_samples(members.slice(0, last), rename)
    except DanglingLinkError:
        return Table.concatenate([])
    if len(table) == 0:
        return table
    keys = [key for name in members.names.tolist() if (key := get_member_key(name, rename)) is not None]
    runs = [key for key, _ in groupby(keys)]
    if len(runs) == len(table) + 1 and runs[-1] not in runs[:-1]:
        return table
    # The members are not contiguous, so a sample that lacks a field may have lost it to the damage.
    return table.take(np.flatnonzero((table.counts == len(table.names)) & (table.keys != runs[-1])))


def _apply_rename(name: bytes, rename: Rename) -> bytes:
    new_name = rename(name.decode(errors="surrogateescape")) if is_sample_member(name) else None
    return (new_name or "").encode(errors="surrogateescape")


def _view_as_bytes(names: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(names).view(np.uint8).reshape(len(names), -1)


def _strip_leading_dots(names: np.ndarray) -> np.ndarray:
    dotted = (_view_as_bytes(names)[:, 0] == ord(".")).nonzero()[0]
    if len(dotted):
        names = names.copy()
        names[dotted] = [_LEADING_DOTS.sub(b"", name) for name in names[dotted].tolist()]
    return names


def _find_dots(names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index at which each key ends, and a mask of the members that belong to a sample."""
    name_bytes = _view_as_bytes(names)
    text = name_bytes.tobytes()
    bases = np.strings.rfind(names, b"/") + 1 if b"/" in text else 0
    dots = np.strings.find(names, b".", bases)
    is_selected = dots > bases
    needs_check = name_bytes[:, 0] == ord("_")
    for marker in (*_SYSTEM_FILES, b"__"):
        if marker[:1] in text and marker in text:  # Searching for one byte is much faster.
            needs_check |= np.strings.endswith(names, marker)
    for position in needs_check.nonzero()[0].tolist():
        is_selected[position] = is_sample_member(names[position])
    return dots, is_selected


def _split_names(names: np.ndarray, dots: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return each member's key as a row of 64-bit words, each member's field number, and the field names."""
    name_bytes = _view_as_bytes(names)
    count, width = name_bytes.shape
    lengths = np.strings.str_len(names)
    key_width = (int(dots.max()) + 7) & -8
    field_width = max(8, (int((lengths - dots).max()) + 6) & -8)
    padded_names = np.zeros((count, max(key_width, width + field_width)), np.uint8)
    padded_names[:, :width] = name_bytes
    keys = np.ascontiguousarray(padded_names[:, :key_width]).view(np.uint64) & _get_prefix_masks(key_width).take(
        dots, axis=0
    )
    # View every byte offset as the start of a string, to gather all fields in one operation.
    dtype = "<u8" if field_width == 8 else f"S{field_width}"
    suffixes = np.ndarray((padded_names.size - field_width + 1,), dtype, padded_names, strides=(1,))
    raw_fields = suffixes[np.arange(count) * padded_names.shape[1] + dots + 1]
    distinct = np.array(sorted(set(raw_fields[:256].tolist())), dtype)
    codes = distinct.searchsorted(raw_fields)
    if np.count_nonzero(distinct.take(codes, mode="clip") != raw_fields):
        distinct, codes = np.unique(raw_fields, return_inverse=True)
    lowercase_names = [
        text.decode(errors="surrogateescape").lower() for text in distinct.view(f"S{field_width}").tolist()
    ]
    field_names = tuple(sorted(set(lowercase_names)))
    field_numbers = {name: number for number, name in enumerate(field_names)}
    return keys, np.array([field_numbers[name] for name in lowercase_names])[codes], field_names


@lru_cache(8)
def _get_prefix_masks(width: int) -> np.ndarray:
    """Return masks whose row n selects the first n bytes of a row of 64-bit words."""
    return np.where(np.arange(width) < np.arange(width + 1)[:, None], np.uint8(255), np.uint8(0)).view(np.uint64)


def _compare_keys(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    different = left[:, 0] != right[:, 0]
    for word in range(1, left.shape[1]):
        different |= left[:, word] != right[:, word]
    return different


def _may_have_duplicates(keys: np.ndarray) -> bool:
    hashes = keys[:, 0].copy()
    for word in range(1, keys.shape[1]):
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
        hashes += keys[:, word]
    hashes.sort()
    return bool(np.count_nonzero(hashes[1:] == hashes[:-1]))


def _get_sort_keys(table: Table) -> np.ndarray:
    """Return an integer for each member that orders by sample, then by field."""
    return np.repeat(np.arange(len(table)) * len(table.names), table.counts) + table.fields


def _has_duplicate_field(table: Table) -> bool:
    common = table.common_fields
    if common:
        return len(set(common)) < len(common)
    sort_keys = np.sort(_get_sort_keys(table))
    return bool((sort_keys[1:] == sort_keys[:-1]).any())


def _reorder_members(table: Table, order: np.ndarray) -> Table:
    fields, starts, offsets, sizes = (
        array[order] for array in (table.fields, table.starts, table.offsets, table.sizes)
    )
    return replace(table, fields=fields, starts=starts, offsets=offsets, sizes=sizes)


def _sort_fields(table: Table) -> Table:
    """Sort each sample's members by field, so that samples with the same fields can be handled as columns."""
    return _reorder_members(table, np.argsort(_get_sort_keys(table), kind="stable"))


def _regroup_members(table: Table) -> Table:
    latest_index: dict[bytes, int] = {}
    keys: list[bytes] = []
    used_slots: set[int] = set()
    member_samples = []
    width = len(table.names)
    for key, field in zip(np.repeat(table.keys, table.counts).tolist(), table.fields.tolist()):
        sample = latest_index.get(key)
        if sample is None or sample * width + field in used_slots:
            sample = latest_index[key] = len(keys)
            keys.append(key)
        used_slots.add(sample * width + field)
        member_samples.append(sample)
    table = _reorder_members(table, np.argsort(member_samples, kind="stable"))
    return replace(table, keys=np.array(keys, table.keys.dtype), bounds=compute_bounds(np.bincount(member_samples)))


class DanglingLinkError(TarFormatError):
    """The member `name` is a link to `target`, which is not in the tar."""

    def __init__(self, name: bytes, target: bytes) -> None:
        self.link = f"{format_member_name(name)} as a link to {format_member_name(target)}"
        super().__init__(f"stores {self.link}, which is not in it. Make the tar again with `tar --dereference`.")


def _follow_links(members: MemberHeaders, names: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Replace the index of each link in `sources` with the index of its target."""
    name_list = names.tolist()
    latest_index: dict[bytes, int] = {}
    hard_link_targets: dict[int, int | None] = {}
    for position, name in enumerate(name_list):
        if position in members.links:
            # A hard link refers to the last earlier member with that name.
            hard_link_targets[position] = latest_index.get(posixpath.normpath(members.links[position][1]))
        latest_index[posixpath.normpath(name)] = position
    sources = sources.copy()
    for slot in np.flatnonzero(np.isin(sources, list(members.links))).tolist():
        link = position = int(sources[slot])
        for _ in range(_MAX_LINK_DEPTH):
            symbolic, target = members.links[position]
            resolved_path = posixpath.normpath(posixpath.join(posixpath.dirname(name_list[position]), target))
            target_index = latest_index.get(resolved_path) if symbolic else hard_link_targets[position]
            if target_index is None:
                break
            position = target_index
            if position not in members.links:
                break
        if position in members.links:
            raise DanglingLinkError(name_list[link], members.links[link][1])
        sources[slot] = position
    return sources
