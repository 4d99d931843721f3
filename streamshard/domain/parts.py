"""Reads one rank's parts of the samples in a table. Under a domain split it replaces `tar.fetch.fetch_members`."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamshard.domain.cells import renumber_cells, select_referenced_points
from streamshard.domain.layouts import StoredArray, get_array_format, list_arrays
from streamshard.domain.local_array import LocalArray
from streamshard.domain.placement import (
    Axes,
    compute_match_length,
    compute_split_axes,
    find_best_name,
    get_row_axis,
    is_split,
)
from streamshard.domain.ranges import Rows, StoredMember
from streamshard.domain.split import DomainSplit
from streamshard.domain.windows import select_windows
from streamshard.errors import DecodingError, ShardError
from streamshard.order.hashing import derive_seed
from streamshard.storage.blob import Blob
from streamshard.storage.process import map_concurrently
from streamshard.tar.fetch import FetchResult, create_changed_shard_error, fetch_members
from streamshard.tar.table import Table

_DAMAGE_REMEDY = "Copy the shard again, or rewrite the member."
_SETTINGS_REMEDY = "Check the settings of DomainSplit against the sample."


def create_range_required_error(shard_name: str) -> ShardError:
    return ShardError(
        f"{shard_name} cannot be read by range, so a domain split would read all of it on every rank. It must be an "
        "uncompressed tar or an indexed zstd tar, in a local file or on a server that supports Range requests."
    )


def create_unskippable_error(error: Exception) -> ShardError:
    return ShardError(
        f"{type(error).__name__}: {str(error).rstrip('.')}. Under a domain split no handler may skip this error: the "
        "other ranks of the group may not get it, and would then continue with different samples."
    )


class PartReader:
    """Reads parts during one repetition of one reader.

    A sample's windows depend on `seed` and its key. With `seeds_by_id` they also depend on its id, so that a sample
    gets new windows each time it is resampled. `is_version1` is that of `PlanOptions`.
    """

    def __init__(self, domain: DomainSplit, seed: int, *, seeds_by_id: bool, is_version1: bool) -> None:
        self._domain, self._seed, self._seeds_by_id = domain, seed, seeds_by_id
        self._is_version1 = is_version1
        # A list, so that exactly one thread pops the names.
        self._unchecked_names = [domain.array_names]

    def fetch_parts(
        self,
        table: Table,
        shards: np.ndarray,
        get_blob: Callable[[int], Blob],
        ids: np.ndarray,
        selected_fields: Collection[str],
        *,
        remote: bool,
    ) -> tuple[FetchResult, int]:
        """Return the values of the members in `selected_fields`, and their total size in bytes.

        The headers of the other fields are read too, so that selecting fields does not change how they are split.
        """
        keys, bounds = table.get_keys(), table.bounds.tolist()
        fields = [table.names[field] for field in table.fields.tolist()]

        def fetch_sample(sample_index: int) -> tuple[dict[int, Any], int]:
            """Return the partially read values of one sample by member index, and their size."""
            shard, key = int(shards[sample_index]), keys[sample_index]
            blob = get_blob(shard)
            member_indices = range(bounds[sample_index], bounds[sample_index + 1])
            members = {fields[index]: StoredMember(table, index, shard, blob) for index in member_indices}
            seed = derive_seed(self._seed, key, ids[sample_index] if self._seeds_by_id else 0)
            parts = self._read_partial_fields(members, selected_fields, seed, key, blob.name)
            if blob.has_changed():  # Not every partial read has checksums that would detect this.
                raise create_changed_shard_error(blob.name)
            parts_by_index = {index: parts[fields[index]] for index in member_indices if fields[index] in parts}
            return parts_by_index, sum(member.fetched_bytes for member in members.values())

        results = map_concurrently(fetch_sample, range(len(table)), 8 if remote else 1)
        values = {index: value for parts, _ in results for index, value in parts.items()}
        is_read_in_full = np.array(
            [field in selected_fields and index not in values for index, field in enumerate(fields)], bool
        )
        full_members = fetch_members(table.filter_members(is_read_in_full), shards, get_blob, remote=remote)
        values.update(zip(np.flatnonzero(is_read_in_full).tolist(), full_members.values))
        byte_count = sum(size for _, size in results) + int(table.sizes[is_read_in_full].sum())
        return FetchResult([values[index] for index in sorted(values)], full_members.errors), byte_count

    def _read_partial_fields(
        self, members: Mapping[str, StoredMember], selected_fields: Collection[str], seed: int, key: str, shard: str
    ) -> dict[str, Any]:
        """Return the values of the selected fields of one sample that are not read in full."""
        domain = self._domain
        arrays: list[StoredArray] = []
        for field, member in members.items():
            with _add_error_context(shard, f"{key}.{field}", _DAMAGE_REMEDY):
                arrays += self._list_arrays(member, field, field in selected_fields, key)
        self._warn_about_unmatched_names(arrays, members, key, shard)
        with _add_error_context(shard, f"the sample {key}", _SETTINGS_REMEDY):
            dim_count = len(domain.coordinates.shape)
            split_axes = compute_split_axes(arrays, domain.placements or {}, dim_count, domain.auto_shard_size)
            rows = select_windows(split_axes, domain.subsample, seed, self._is_version1)
            point_ids = select_referenced_points(domain.point_names_by_cell_name, split_axes, rows)
        split_axes = {array: axes if domain.can_split(array) else () for array, axes in split_axes.items()}
        partial_fields = {
            array.field
            for array in arrays
            if _is_partial(array, split_axes[array], rows[array]) or array in point_ids or not domain.needs_array(array)
        }
        values: dict[str, Any] = {}
        for array in arrays:
            if array.field not in partial_fields or array.field not in selected_fields or not domain.needs_array(array):
                continue
            if array.is_compressed and (array.read_entry is None or _is_partial(array, split_axes[array], rows[array])):
                raise _create_compressed_array_error(shard, key, array.name)
            with _add_error_context(shard, f"{key}.{array.field}", _DAMAGE_REMEDY):
                value = self._read_part(array, split_axes[array], rows[array], point_ids.get(array))
            if array.entry_name is None:
                values[array.field] = value
            else:
                values.setdefault(array.field, {})[array.entry_name] = value
        return values

    def _list_arrays(self, member: StoredMember, field: str, is_selected: bool, key: str) -> list[StoredArray]:
        placements, byte_dtype = self._domain.placements or {}, np.dtype(np.uint8)
        if get_array_format(field).extension is None:
            if placements.get(field, "replicate") == "replicate":
                return []
            return [StoredArray(member, field, None, (member.size,), byte_dtype, is_raw_bytes=True)]
        arrays = list_arrays(member, field)
        if arrays is not None:
            return arrays
        name = find_best_name(placements, StoredArray(member, field, None, (), byte_dtype))
        if is_selected and (name is None or placements[name] != "replicate"):
            raise _create_compressed_array_error(member.blob.name, key, field)
        return []

    def _warn_about_unmatched_names(
        self, arrays: list[StoredArray], fields: Collection[str], key: str, shard: str
    ) -> None:
        """Check the names in the settings against the first sample only: later ones may lack optional fields."""
        try:
            names = self._unchecked_names.pop()
        except IndexError:
            return
        gzipped_array_fields = [field for field in fields if all(get_array_format(field))]
        for name in dict.fromkeys(names):
            has_match = (
                name in fields
                or any(find_best_name([name], array) for array in arrays)
                or any(compute_match_length(name, field, None) for field in gzipped_array_fields)
            )
            if not has_match:
                available_names = sorted({*fields, *(array.name for array in arrays)})
                warnings.warn(
                    f"The name {name!r} in DomainSplit matches nothing in the sample {key} of {shard}, which has "
                    f"{available_names[:40]}.",
                    stacklevel=2,
                )

    def _read_part(self, array: StoredArray, axes: Axes, windows: list[Rows], point_ids: np.ndarray | None) -> Any:
        """Return this rank's `LocalArray` of the `windows` of `array`, or all of those rows if it is not split."""

        def read_rows(rows: list[Rows]) -> Any:
            data = array.read_rows(rows)
            return data if point_ids is None else renumber_cells(data, point_ids)

        if not is_split(axes):
            return read_rows(windows)
        halo = self._domain.halo
        halo_width = halo if isinstance(halo, int) else halo.get(find_best_name(halo, array) or "", 0)
        global_shape = tuple(map(len, windows))
        local_rows = self._domain.compute_local_rows(array, global_shape, axes)
        rows_with_halo = [
            range(max(rows.start - halo_width, 0), min(rows.stop + halo_width, length)) if rows else rows
            for rows, length in zip(local_rows, global_shape)
        ]
        halo_counts = tuple(
            (inner.start - outer.start, outer.stop - inner.stop) for inner, outer in zip(local_rows, rows_with_halo)
        )
        stored_rows = [window[rows.start : rows.stop] for window, rows in zip(windows, rows_with_halo)]
        ids = stored_rows[get_row_axis(axes)]
        return LocalArray(
            data=read_rows(stored_rows),
            offset=tuple(rows.start for rows in rows_with_halo),
            global_shape=global_shape,
            axes=axes,
            halo=halo_counts if halo_width else None,
            origin=np.array([window.start if isinstance(window, range) else 0 for window in windows], np.int64),
            ids=None if isinstance(ids, range) else ids.copy(),
        )


def _is_partial(array: StoredArray, axes: Axes, rows: list[Rows]) -> bool:
    return is_split(axes) or tuple(map(len, rows)) != array.shape


def _create_compressed_array_error(shard: str, key: str, name: str) -> ShardError:
    return ShardError(
        f"{shard}: {key}.{name} is compressed, so every rank would have to read all of it. Store it uncompressed, as "
        f'ShardWriter and numpy.savez do, or read it in full with placements={{{name!r}: "replicate"}} and no window.'
    )


@contextmanager
def _add_error_context(shard: str, description: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except DecodingError as error:
        raise DecodingError(f"Cannot split {description} of {shard}: {str(error).rstrip('.')}. {remedy}") from error
