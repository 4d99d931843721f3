"""Locating the headers of a tar, each of which gives the offset of the next.

`find_headers_in_window` and `find_headers_sequentially` only locate headers, and stop at anything unexpected.
`headers.parse_headers` validates and reads them.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamshard.tar.table import compute_bounds, concatenate_ranges

BLOCK_SIZE = 512
MAX_EXTENSION_SIZE = 1 << 20
"""The largest PAX header or GNU long name, in bytes."""

EXTENSION_TYPE_FLAGS = b"xXgLK"
"""The type flags of PAX headers and GNU long names, which describe the following header."""
_TYPES_WITHOUT_DATA = b"123456"
TYPE_FLAG_OFFSET = 156
"""The offset of the type flag in a header."""
MAGIC_OFFSET = 257
"""The offset of "ustar" in a header."""
_HAS_DATA = np.ones(256, np.int64)
_HAS_DATA[list(_TYPES_WITHOUT_DATA)] = 0
_MAGIC = int.from_bytes(b"usta", "little")
_ASCII_ZEROS = 0x3030303030303030
_ONE_BLOCK_MEMBER = rb".{124}0{8}(?!000)[0-7]{3}\0.{20}[^1-6].{867}"
"""A header with one block of data, as labels and PAX time stamps have."""
_LARGE_HEADER = rb".{124}000(?!0000)([0-7]{8})\0.{20}0.{355}"
"""The header of a file of 4 KB to 16 MB. The group captures its size."""
_match_regular_step = re.compile(rb"(?:%b)*(?:%b)?" % (_ONE_BLOCK_MEMBER, _LARGE_HEADER), re.DOTALL).match


class HeaderChain(NamedTuple):
    """Consecutive headers.

    Attributes:
        blocks: The blocks that were read, one in each row. A payload that was read in full follows its header.
        rows: The row of each header in `blocks`.
        offsets: The offset of each header in the tar.
        sizes: The payload size that each header states.
    """

    blocks: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray


def round_up_to_block(size: np.ndarray | int) -> np.ndarray:
    """Return `size` rounded up to a multiple of the block size."""
    return (size + (BLOCK_SIZE - 1)) & -BLOCK_SIZE  # type: ignore[return-value]


def view_field(blocks: np.ndarray, offset: int, dtype: str) -> np.ndarray:
    """Return a view of the `dtype` value at byte `offset` of each of `blocks`."""
    return blocks[:, offset : offset + np.dtype(dtype).itemsize].view(dtype)[:, 0]


def parse_octal_words(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Parse eight octal digits from each of the little-endian `words`. Return the values and a mask of valid ones."""
    digits = words ^ np.uint64(_ASCII_ZEROS)
    is_valid = digits & np.uint64(0xF8F8F8F8F8F8F8F8) == 0
    digits = (digits * np.uint64(8 << 8 | 1) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    digits = (digits * np.uint64(64 << 16 | 1) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    return (digits * np.uint64(4096 << 32 | 1) >> np.uint64(32)).view(np.int64), is_valid


def parse_numeric_field(field: bytes) -> int:
    """Parse the numeric header `field`, in octal or GNU's base 256. Raise `ValueError` for anything else."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip(b" ") or b"0"
    if not digits.isdigit():  # `int` would accept signs, underscores and tabs.
        raise ValueError(digits)
    return int(digits, 8)


def find_headers_in_window(window: bytes | memoryview, base: int) -> HeaderChain:
    """Find all headers in `window`, which starts with the header at offset `base`. This suits small members."""
    blocks = np.frombuffer(window, np.uint8, len(window) & -BLOCK_SIZE).reshape(-1, BLOCK_SIZE)
    rows = (view_field(blocks, MAGIC_OFFSET, "<u4") == _MAGIC).nonzero()[0]
    if len(rows) == 0 or rows[0] != 0:
        return HeaderChain(blocks, rows[:0], rows[:0], rows[:0])
    sizes, is_valid = parse_octal_words(view_field(blocks, 127, "<u8")[rows])
    # Only the common encoding is accepted: eleven digits, for less than 16 MB. The sequential search has the others.
    is_valid &= view_field(blocks, 124, "<u4")[rows] & np.uint32(0xFFFFFF) == 0x303030
    is_valid &= blocks[:, 135][rows] & np.uint8(0xDF) == 0
    sizes *= _HAS_DATA[blocks[:, TYPE_FLAG_OFFSET][rows]]
    next_rows = rows + 1 + (round_up_to_block(sizes) >> 9)
    if np.count_nonzero(is_valid) < len(rows) or np.count_nonzero(next_rows[:-1] - rows[1:]):
        # A payload can look like a header, so follow the links one by one.
        rows, sizes, next_rows = rows[is_valid], sizes[is_valid], next_rows[is_valid]
        links = dict(zip(rows.tolist(), enumerate(next_rows.tolist())))
        linked_indices = []
        row = 0
        while row in links:
            index, row = links[row]
            linked_indices.append(index)
        rows, sizes = rows[linked_indices], sizes[linked_indices]
    return HeaderChain(blocks, rows, base + rows * BLOCK_SIZE, sizes)


def find_headers_sequentially(
    read: Callable[[int, int], bytes], offset: int, max_step_count: int, read_size: int = BLOCK_SIZE
) -> HeaderChain:
    """Find headers sequentially, skipping the payloads between them. This suits large members.

    Args:
        read: Returns the tar's bytes for an offset and a size.
        offset: The offset of the first header.
        max_step_count: The limit on steps. A step covers a run of one-block members and one large member.
        read_size: The bytes to read at a header that an earlier read does not include.
    """
    parts: list[bytes] = []
    offsets: list[int] = []
    irregular_sizes: dict[int, int] = {}  # The payload size of each part that is a single header of any other kind.
    data = b""
    position = 0
    remaining_capacity = 8 * MAX_EXTENSION_SIZE
    for _ in range(max_step_count):
        if position + BLOCK_SIZE > len(data):
            data, position = read(offset, read_size), 0
        match = _match_regular_step(data, position)
        assert match
        if part := match[0]:
            large_payload_size = int(match[1] or b"0", 8)
            length = len(part) + ((large_payload_size + BLOCK_SIZE - 1) & -BLOCK_SIZE)
        else:
            header = data[position : position + BLOCK_SIZE]
            size = _parse_payload_size(header)
            if size is None:
                break
            irregular_sizes[len(parts)] = size
            length = BLOCK_SIZE + int(round_up_to_block(size))
            part = data[position : position + length] if position + length <= len(data) else header
            if len(part) < length and header[TYPE_FLAG_OFFSET] in EXTENSION_TYPE_FLAGS:
                payload = read(offset + BLOCK_SIZE, length - BLOCK_SIZE) if size <= MAX_EXTENSION_SIZE else b""
                if len(payload) == length - BLOCK_SIZE:
                    part += payload
                else:
                    remaining_capacity = 0  # The following header cannot be interpreted without its extension.
            remaining_capacity -= len(part)
        parts.append(part)
        offsets.append(offset)
        if remaining_capacity <= 0:
            break
        offset += length
        position += length
    return _build_chain(parts, offsets, irregular_sizes)


def _parse_payload_size(header: bytes) -> int | None:
    """Return the payload size in `header`, or None if it does not look like a header."""
    if len(header) < BLOCK_SIZE or not (header[0] or header[148]):
        return None
    try:
        size = 0 if header[TYPE_FLAG_OFFSET] in _TYPES_WITHOUT_DATA else parse_numeric_field(header[124:136])
    except ValueError:
        return None
    return None if size >> 48 else size


def _build_chain(parts: list[bytes], offsets: list[int], irregular_sizes: dict[int, int]) -> HeaderChain:
    """Join the `parts` of a sequential search. Except in an irregular part, every second block is a header."""
    blocks = np.frombuffer(b"".join(parts), np.uint8).reshape(-1, BLOCK_SIZE)
    block_counts = np.fromiter(map(len, parts), np.int64, len(parts)) >> 9
    header_counts = (block_counts + 1) >> 1
    irregular_indices = np.fromiter(irregular_sizes, np.int64)
    header_counts[irregular_indices] = 1
    rows_in_part = 2 * concatenate_ranges(np.zeros_like(header_counts), header_counts)
    rows = compute_bounds(block_counts)[:-1].repeat(header_counts) + rows_in_part
    sizes = parse_octal_words(view_field(blocks, 127, "<u8")[rows])[0]
    sizes[compute_bounds(header_counts)[irregular_indices]] = list(irregular_sizes.values())
    return HeaderChain(
        blocks, rows, np.array(offsets, np.int64).repeat(header_counts) + rows_in_part * BLOCK_SIZE, sizes
    )
