"""Reading all headers of a tar. The scan continues after an end marker, as tars may be concatenated."""

from collections.abc import Callable
from dataclasses import dataclass

from streamshard.errors import DamagedShardError, ShardError
from streamshard.storage.blob import Blob
from streamshard.tar.fetch import create_changed_shard_error
from streamshard.tar.headers import MemberHeaders, TarFormatError, format_member_name, is_header, parse_headers
from streamshard.tar.member_cache import MemberCache
from streamshard.tar.other_formats import describe_other_format
from streamshard.tar.samples import Rename, assemble_complete_samples, assemble_samples
from streamshard.tar.table import Table
from streamshard.tar.walk import (
    BLOCK_SIZE,
    EXTENSION_TYPE_FLAGS,
    MAX_EXTENSION_SIZE,
    TYPE_FLAG_OFFSET,
    HeaderChain,
    find_headers_in_window,
    find_headers_sequentially,
    parse_numeric_field,
    round_up_to_block,
)

type ReadRange = Callable[[int, int], bytes]

WINDOW_SIZE = 2 << 20
"""The number of bytes that are parsed at a time."""
MAX_PADDING = 16 << 20
"""The longest run of zeros after an end marker."""
_SKIP_REMEDY = "Copy it again, or pass handler=warn_and_continue to skip the rest of it."
_LARGE_MEMBER_SIZE = 12 << 10
"""From this mean member size on, reading only the headers is faster than reading everything."""
_ZERO_BLOCK = bytes(BLOCK_SIZE)
_MAX_HOP_COUNT = 2048
_HOP_READ_SIZE = 4096
"""One read of this size includes the headers of a small member and of the large one after it, even with PAX."""
_PADDING_READ_SIZE = 64 << 10
_MAX_CONSECUTIVE_EXTENSIONS = 8


@dataclass(frozen=True)
class ScanResult:
    """The result of `scan_shard`.

    Attributes:
        table: The samples. After an error, only the complete ones that precede it.
        end: The offset of the last end marker.
        error: The error that stopped the scan, if any.
    """

    table: Table
    end: int
    error: ShardError | None


def scan_shard(
    blob: Blob, rename: Rename | None = None, *, headers_only: bool = False, member_cache: MemberCache | None = None
) -> ScanResult:
    """Find the samples of an uncompressed shard.

    Args:
        blob: The shard, which must support range reads.
        rename: Selects and renames members.
        headers_only: Never read a payload.
        member_cache: Receives the data of small members, which the scan reads anyway.
    """
    shard_size = blob.size or 0
    buffer = memoryview(bytearray(0 if headers_only else min(2 * WINDOW_SIZE, shard_size)))
    hop_read_size = BLOCK_SIZE if headers_only else _HOP_READ_SIZE
    window_size = 0 if headers_only else WINDOW_SIZE // 8
    parts: list[MemberHeaders] = []
    offset = end = 0
    error_message = None
    try:
        while True:
            window = buffer[: blob.read_into(offset, buffer[:window_size])] if window_size else buffer[:0]
            parsed = parse_next_members(window, blob.read, offset, hop_read_size)
            if parsed is None:
                end = offset
                next_tar_offset = skip_end_marker(blob.read, offset, parts[-1] if parts else None)
                if next_tar_offset is None:
                    break
                offset = next_tar_offset
                continue
            members, next_offset, chain = parsed
            if next_offset > shard_size:
                parts.append(members)
                raise create_truncation_error(shard_size, members)
            are_members_small = next_offset - offset < _LARGE_MEMBER_SIZE * max(len(members), 1)
            if member_cache is not None and are_members_small:
                cached_count = member_cache.add(members, window, offset)
                if 0 < cached_count == len(members) - 1:  # The last member exceeds the window, so it starts the next.
                    next_offset = int(members.starts[cached_count])
                    members = members.slice(0, cached_count)
            elif member_cache is not None:
                member_cache.add_small_members(members, chain, _HOP_READ_SIZE)
            if len(members):
                parts.append(members)
            window_size = len(buffer) if are_members_small else 0
            offset = next_offset
    except TarFormatError as error:
        error_message = str(error)
    if member_cache is not None and blob.has_changed():
        return ScanResult(Table.concatenate([]), end, create_changed_shard_error(blob.name))
    if error_message is not None:
        return ScanResult(
            assemble_complete_samples(MemberHeaders.concatenate(parts), rename),
            end,
            DamagedShardError(f"{blob.name} {error_message}"),
        )
    try:
        return ScanResult(assemble_samples(MemberHeaders.concatenate(parts), rename), end, None)
    except TarFormatError as error:
        return ScanResult(Table.concatenate([]), end, DamagedShardError(f"{blob.name} {error}"))


def parse_next_members(
    window: bytes | memoryview, read: ReadRange, offset: int, hop_read_size: int = BLOCK_SIZE
) -> tuple[MemberHeaders, int, HeaderChain] | None:
    """Return the next members, the offset after them and their header chain, or None if no valid entry follows.

    Args:
        window: The bytes from `offset` on that are already in memory. It may be empty.
        read: Reads the headers if `window` yields none.
        offset: The offset of the next header.
        hop_read_size: The size of those reads.
    """
    if window[:BLOCK_SIZE] == _ZERO_BLOCK:
        return None
    parsed = None
    if len(window):
        chain = find_headers_in_window(window, offset)
        parsed = parse_headers(chain)
    if parsed is None:
        chain = find_headers_sequentially(read, offset, _MAX_HOP_COUNT, hop_read_size)
        parsed = parse_headers(chain)
    return None if parsed is None else (*parsed, chain)


def create_truncation_error(size: int, members: MemberHeaders | None) -> TarFormatError:
    """Return the error for a tar that ends after `size` bytes. `members` are the last ones that were parsed."""
    location = ""
    if members is not None and len(members):
        last_index = max(int(members.starts.searchsorted(size)) - 1, 0)
        is_inside = size < members.offsets[last_index] + members.sizes[last_index]
        location = f", {'inside' if is_inside else 'after'} {format_member_name(members.names[last_index])}"
    return TarFormatError(f"ends at byte {size:,}{location}: the file is cut short. {_SKIP_REMEDY}")


def skip_end_marker(read: ReadRange, offset: int, previous_members: MemberHeaders | None) -> int | None:
    """Return the offset of the next concatenated tar, or None at a valid end. Otherwise raise `TarFormatError`.

    Args:
        read: Returns the tar's bytes for an offset and a size.
        offset: An offset at which no member starts.
        previous_members: The members that precede `offset`, for messages.
    """
    block = read(offset, BLOCK_SIZE)
    if block == _ZERO_BLOCK:
        data_offset = _find_end_of_zeros(read, offset)
        if data_offset is None:
            return None
        if data_offset - offset >= 2 * BLOCK_SIZE:
            return data_offset & -BLOCK_SIZE
    # Valid extension headers may precede the invalid header.
    for _ in range(_MAX_CONSECUTIVE_EXTENSIONS):
        if not (is_header(block) and block[TYPE_FLAG_OFFSET] in EXTENSION_TYPE_FLAGS):
            break
        try:
            length = BLOCK_SIZE + int(round_up_to_block(parse_numeric_field(block[124:136])))
        except ValueError:
            break
        if length > BLOCK_SIZE + MAX_EXTENSION_SIZE:
            break
        available_size = len(read(offset, length))
        if available_size < length:
            raise create_truncation_error(offset + available_size, previous_members)
        is_global_header = block[TYPE_FLAG_OFFSET] == ord("g")
        offset += length
        block = read(offset, BLOCK_SIZE)
        if is_global_header and block == _ZERO_BLOCK:
            return offset  # `git archive` writes a global header even to an empty tar.
    raise _create_invalid_header_error(block, offset, previous_members)


def _find_end_of_zeros(read: ReadRange, offset: int) -> int | None:
    """Return the offset of the first non-zero byte from `offset` on, or None if there is none."""
    position = offset
    while data := read(position, _PADDING_READ_SIZE):
        remaining_size = len(data.lstrip(b"\0"))
        position += len(data) - remaining_size
        if position - offset > MAX_PADDING:
            raise TarFormatError(
                f"has over {MAX_PADDING:,} bytes of zeros at byte {offset:,}, where a header should be: it may be "
                f"an unfinished download. {_SKIP_REMEDY}"
            )
        if remaining_size:
            return position
    return None


def _create_invalid_header_error(block: bytes, offset: int, previous_members: MemberHeaders | None) -> TarFormatError:
    if offset == 0 and (description := describe_other_format(block)):
        return TarFormatError(f"is not a tar but {description}")
    if len(block) < BLOCK_SIZE:
        return create_truncation_error(offset + len(block), previous_members)
    if offset == 0:
        return TarFormatError("is not a tar, or its first header is damaged. Check the pattern, or copy it again.")
    location = ""
    if previous_members is not None and len(previous_members):
        location = f", after {format_member_name(previous_members.names[-1])}"
    return TarFormatError(f"has a damaged header at byte {offset:,}{location}. {_SKIP_REMEDY}")
