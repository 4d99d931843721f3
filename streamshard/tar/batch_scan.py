"""Scanning many tiny tars in one call. A separate scan of each would cost as much as a few hundred samples."""

from contextlib import suppress

import numpy as np

from streamshard.tar.headers import TarFormatError, parse_headers
from streamshard.tar.member_cache import MemberCache
from streamshard.tar.samples import assemble_samples
from streamshard.tar.table import Table, compute_bounds
from streamshard.tar.walk import (
    BLOCK_SIZE,
    EXTENSION_TYPE_FLAGS,
    MAGIC_OFFSET,
    TYPE_FLAG_OFFSET,
    HeaderChain,
    find_headers_in_window,
    parse_numeric_field,
    round_up_to_block,
)


def scan_batch(tars: list[bytes]) -> tuple[list[Table], MemberCache] | None:
    """Return the table of each of `tars` and a cache of their data. The offsets refer to the cache, not the files.

    Return None unless all tars are valid, and all samples are contiguous and have the same fields. Use `scan` in that
    case.
    """
    lengths = list(map(_estimate_end_offset, tars))
    if any(len(tar) < length + BLOCK_SIZE for tar, length in zip(tars, lengths)):
        return None
    window = memoryview(b"".join([tar[:length] for tar, length in zip(tars, lengths)]))
    chain, bases = find_headers_in_window(window, 0), compute_bounds(np.array(lengths))
    try:
        parsed = parse_headers(chain)
    except TarFormatError:
        return None
    if parsed is None:
        return None
    members, end_offset = parsed
    if end_offset != len(window) or members.links or not _are_entry_starts(chain, bases):
        return None
    table = assemble_samples(members)
    if not table.common_fields or np.count_nonzero(table.starts[1:] <= table.starts[:-1]):
        return None
    edges = table.starts[table.bounds[:-1]].searchsorted(bases)
    ends = (table.offsets + table.sizes)[table.bounds[1:] - 1]
    if np.count_nonzero(ends.searchsorted(bases, "right") - edges):  # A sample continues in the next tar.
        return None
    cache = MemberCache(2 * len(window))
    cache.add(members, window, 0)
    return list(map(table.slice, edges[:-1].tolist(), edges[1:].tolist())), cache


def _estimate_end_offset(tar: bytes) -> int:
    """Return the probable offset of the end marker. The last member's data may also end in zeros."""
    end = len(tar.rstrip(b"\0"))
    last_header = tar.rfind(b"ustar", 0, end) - MAGIC_OFFSET
    if last_header % BLOCK_SIZE == 0:
        with suppress(ValueError):
            end = max(
                end,
                last_header
                + BLOCK_SIZE
                + parse_numeric_field(tar[last_header + 124 : last_header + 136].ljust(12, b"\0")),
            )
    return int(round_up_to_block(end))


def _are_entry_starts(chain: HeaderChain, bases: np.ndarray) -> bool:
    """Return whether each of `bases` is the offset of a header with no extension before it, or the end."""
    offsets = np.append(chain.offsets, bases[-1])
    indices = offsets.searchsorted(bases)
    previous_types = chain.blocks[chain.rows[indices - 1], TYPE_FLAG_OFFSET].tobytes()
    return not np.count_nonzero(offsets[indices] - bases) and set(previous_types).isdisjoint(EXTENSION_TYPE_FLAGS)
