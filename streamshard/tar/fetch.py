"""Reading and verifying the members of a table from shards that support range reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from streamshard.errors import DamagedShardError, ShardError
from streamshard.storage import disk
from streamshard.storage.blob import Blob
from streamshard.tar.frames import DamagedFrameError
from streamshard.tar.member_cache import MemberCache
from streamshard.tar.ranges import Values, advise_reads, get_header_sums, read_members
from streamshard.tar.table import Table, find_run_boundaries


@dataclass(frozen=True)
class FetchResult:
    """The result of `fetch_members`."""

    values: Values
    """The data of each member of the table."""
    errors: dict[int, ShardError]
    """The error of each damaged sample, by its index in the table."""
    hashes: np.ndarray | None = None
    """The expected hash of each lazily read member, if the table has checksums."""


def create_changed_shard_error(name: str) -> ShardError:
    """Return the error for the shard `name`, which was modified while it was open."""
    return ShardError(
        f"{name} was changed or truncated while it was being read. Start again when nothing writes to it."
    )


def create_checksum_error(shard: str, member: str) -> ShardError:
    """Return the error for a `member` of `shard` that does not match its checksum."""
    return DamagedShardError(
        f"{shard}: {member} does not match its checksum: the shard is damaged, or was changed after it was indexed. "
        "Copy it again, or run `streamshard index` on it if the change was intended."
    )


def create_truncation_error(shard: str, member: str) -> ShardError:
    """Return the error for a `member` that extends past the end of `shard`."""
    return DamagedShardError(
        f"{shard} ends before the end of {member}: the file was truncated while it was being read. Copy it again."
    )


def fetch_members(
    table: Table,
    shards: np.ndarray,
    get_blob: Callable[[int], Blob],
    *,
    remote: bool = False,
    lazy_members: np.ndarray | None = None,
    member_cache: MemberCache | None = None,
) -> FetchResult:
    """Read and verify the members of `table`.

    Args:
        table: The samples to read, in any order.
        shards: The shard number of each sample.
        get_blob: A function from a shard number to the open shard.
        remote: Whether the shards are remote, which changes how ranges are merged.
        lazy_members: The indices of the members that are read lazily. Only their headers are read here. The shards
            must then be uncompressed.
        member_cache: A cache that may contain all other members.
    """
    if not remote and len(table) > 1 and disk.has_read_from_disk():
        advise_reads(table, shards, get_blob)
    eager_table = table
    if lazy_members is not None:
        if (
            member_cache is not None
            and (cached_values := member_cache.get_values_except(table, lazy_members)) is not None
        ):
            return FetchResult(cached_values, {})
        eager_table = replace(table, sizes=table.sizes.copy())
        eager_table.sizes[lazy_members] = 0
    try:
        values, checks, truncated_members = read_members(
            eager_table, shards, get_blob, remote=remote, check=table.checks is not None
        )
    except DamagedFrameError as error:
        if len(table) == 1:
            return FetchResult([b""] * len(table.sizes), {0: error.with_traceback(None)})
        return _fetch_halves(table, shards, get_blob, remote)
    errors = {}
    if table.checks is not None:
        is_mismatch = checks != table.checks
        if lazy_members is not None:
            is_mismatch[lazy_members] = False
        for member in is_mismatch.nonzero()[0].tolist():
            sample = table.get_sample_index(member)
            errors[sample] = create_checksum_error(get_blob(shards[sample]).name, table.get_member_name(member))
    else:
        # Without checksums, only this check shows that the offsets from the scan are still valid.
        for shard in shards[find_run_boundaries(shards)[:-1]].tolist():
            if get_blob(shard).has_changed():
                errors.update(
                    dict.fromkeys(
                        np.flatnonzero(shards == shard).tolist(), create_changed_shard_error(get_blob(shard).name)
                    )
                )
    for member in truncated_members:
        sample = table.get_sample_index(member)
        errors[sample] = create_truncation_error(get_blob(shards[sample]).name, table.get_member_name(member))
    if lazy_members is None or table.checks is None:
        return FetchResult(values, errors)
    return FetchResult(values, errors, table.checks[lazy_members] - get_header_sums(checks[lazy_members]))


def _fetch_halves(table: Table, shards: np.ndarray, get_blob: Callable[[int], Blob], remote: bool) -> FetchResult:
    """Bisect `table`, so that a damaged frame costs only the samples in it."""
    middle = len(table) // 2
    first = fetch_members(table.slice(0, middle), shards[:middle], get_blob, remote=remote)
    second = fetch_members(table.slice(middle, len(table)), shards[middle:], get_blob, remote=remote)
    second_errors = {middle + sample: error for sample, error in second.errors.items()}
    return FetchResult([*first.values, *second.values], first.errors | second_errors)
