"""Vectorized validation and parsing of tar headers (ustar, GNU and PAX)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from streamshard.tar.walk import (
    BLOCK_SIZE,
    EXTENSION_TYPE_FLAGS,
    MAX_EXTENSION_SIZE,
    TYPE_FLAG_OFFSET,
    HeaderChain,
    parse_numeric_field,
    parse_octal_words,
    round_up_to_block,
    view_field,
)

MAX_NAME_SIZE = 4096
"""The longest member name, in bytes."""

_OTHER, _FILE, _LINK, _EXTENSION, _SPARSE = range(5)
_CATEGORY_BY_TYPE = np.full(256, _OTHER, np.uint8)
_CATEGORY_BY_TYPE[list(b"0\x007")] = _FILE
_CATEGORY_BY_TYPE[list(b"12")] = _LINK
_CATEGORY_BY_TYPE[list(EXTENSION_TYPE_FLAGS)] = _EXTENSION
_CATEGORY_BY_TYPE[list(b"SM")] = _SPARSE
_TIME_KEY_SUFFIX = int.from_bytes(b"time=", "little")


class TarFormatError(Exception):
    """An invalid tar. The message is the remainder of a sentence that starts with the shard's name."""


@dataclass
class MemberHeaders:
    """Files and links, in the order of the tar.

    Attributes:
        names: The members' names, as bytes.
        starts: The offset of each member's first header, including extension headers.
        offsets: The offset of each member's data.
        sizes: The size of each member's data.
        links: For the index of each link, whether it is symbolic, and its target.
    """

    names: np.ndarray
    starts: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    links: dict[int, tuple[bool, bytes]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)

    @staticmethod
    def concatenate(parts: Sequence[MemberHeaders]) -> MemberHeaders:
        """Return the concatenation of `parts`."""
        if len(parts) == 1:
            return parts[0]
        links = {}
        member_count = 0
        for part in parts:
            links.update({member_count + index: link for index, link in part.links.items()})
            member_count += len(part)
        no_integers = np.empty(0, np.int64)
        names = np.concatenate([np.empty(0, "S1"), *(part.names for part in parts)])
        starts = np.concatenate([no_integers, *(part.starts for part in parts)])
        offsets = np.concatenate([no_integers, *(part.offsets for part in parts)])
        sizes = np.concatenate([no_integers, *(part.sizes for part in parts)])
        return MemberHeaders(names, starts, offsets, sizes, links)

    def take(self, indices: list[int]) -> MemberHeaders:
        """Return the members at `indices`."""
        links = {
            new_index: self.links[old_index] for new_index, old_index in enumerate(indices) if old_index in self.links
        }
        return MemberHeaders(
            self.names[indices], self.starts[indices], self.offsets[indices], self.sizes[indices], links
        )

    def slice(self, start: int, stop: int) -> MemberHeaders:
        """Return the members from index `start` to before index `stop`."""
        links = {index - start: link for index, link in self.links.items() if start <= index < stop}
        part = slice(start, stop)
        return MemberHeaders(self.names[part], self.starts[part], self.offsets[part], self.sizes[part], links)


def parse_headers(chain: HeaderChain) -> tuple[MemberHeaders, int] | None:
    """Return the members in the valid prefix of `chain` and the offset after them, or None if there is no entry."""
    if len(chain.rows) == 0:
        return None
    headers = chain.blocks.take(chain.rows, axis=0)
    categories = _CATEGORY_BY_TYPE[headers[:, TYPE_FLAG_OFFSET]][: _count_valid_headers(headers)]
    entries = (categories != _EXTENSION).nonzero()[0]
    if len(entries) == 0:
        if len(categories) and chain.sizes[len(categories) - 1] > MAX_EXTENSION_SIZE:
            raise _create_oversized_extension_error(int(chain.offsets[len(categories) - 1]))
        return None
    sizes = chain.sizes[entries]
    has_extensions = len(entries) <= entries[-1]
    extensions = _read_extensions(chain, headers, categories, entries) if has_extensions else {}
    for index, extension in extensions.items():
        if not extension.get(b"size"):
            continue
        size = _parse_pax_size(extension, chain.offsets[entries[index]])
        if size != sizes[index]:
            # The chain followed the size in the ustar header, so its later headers are invalid.
            entries, sizes = entries[: index + 1], sizes[: index + 1]
            sizes[-1] = size
            extensions = {earlier: records for earlier, records in extensions.items() if earlier <= index}
            break
    offsets = chain.offsets[entries] + BLOCK_SIZE
    starts = chain.offsets[np.concatenate(([0], entries[:-1] + 1))]
    end = int(offsets[-1] + round_up_to_block(sizes[-1]))
    if len(entries) < len(headers):
        headers, categories = headers.take(entries, axis=0), categories[entries]
    names = _read_names(headers, extensions)
    sparse_indices = [
        index for index, extension in extensions.items() if any(key.startswith(b"GNU.sparse") for key in extension)
    ]
    if np.count_nonzero(categories == _SPARSE) or sparse_indices:
        name = format_member_name(names[sparse_indices[0] if sparse_indices else categories.argmax()])
        raise TarFormatError(
            f"stores {name} as a sparse or multi-volume file. Make the tar again without those options."
        )
    if not np.count_nonzero(categories != _FILE):
        return MemberHeaders(names, starts, offsets, sizes), end
    member_indices = np.flatnonzero(categories != _OTHER)
    links = {}
    for index in np.flatnonzero(categories[member_indices] == _LINK).tolist():
        header = headers[member_indices[index]].tobytes()
        target = extensions.get(int(member_indices[index]), {}).get(b"linkpath") or _strip_at_nul(header[157:257])
        links[index] = (header[TYPE_FLAG_OFFSET] == ord("2"), target)
    return MemberHeaders(
        names[member_indices], starts[member_indices], offsets[member_indices], sizes[member_indices], links
    ), end


def is_header(block: bytes) -> bool:
    """Return whether `block` has a valid header checksum. Some old tar programs summed signed bytes."""
    try:
        stored_checksum = parse_numeric_field(block[148:156]) if len(block) == BLOCK_SIZE else -1
    except ValueError:
        return False
    if block[148:156].partition(b"\0")[2].strip(b"\0 "):
        return False
    blanked_block = block[:148] + b" " * 8 + block[156:]
    return stored_checksum == np.frombuffer(blanked_block, np.uint8).sum() or stored_checksum == sum(
        memoryview(blanked_block).cast("b")
    )


def format_member_name(name: bytes) -> str:
    """Return the member `name` as text for a message."""
    return name.decode(errors="backslashreplace")


def _count_valid_headers(headers: np.ndarray) -> int:
    """Return the number of `headers` before the first one with a wrong checksum."""
    words = view_field(headers, 148, "<u8")
    stored_checksum, is_valid = parse_octal_words(words << np.uint64(16) | np.uint64(0x3030))
    is_valid &= words >> np.uint64(48) == 0x2000
    # The sum counts the checksum field as eight spaces. Multiplying adds up the bytes of its six digits.
    digits = (words & np.uint64(0x070707070707)) * np.uint64(0x0101010101010101) >> np.uint64(56)
    is_valid &= headers.sum(axis=1, dtype=np.uint16) == stored_checksum + digits.view(np.int64) + (6 * 48 + 32 - 8 * 32)
    for index in (~is_valid).nonzero()[0].tolist():
        if not is_header(headers[index].tobytes()):
            return index
    return len(headers)


def _strip_at_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _read_names(headers: np.ndarray, extensions: dict[int, dict[bytes, bytes]]) -> np.ndarray:
    width = next((width for width in (16, 32, 64) if not np.count_nonzero(headers[:, width - 1])), 100)
    name_bytes = np.ascontiguousarray(headers[:, :width])
    names = name_bytes.view(f"S{width}")[:, 0]
    if np.count_nonzero(name_bytes) != np.strings.str_len(names).sum():
        name_bytes *= np.logical_and.accumulate(name_bytes, axis=1)  # What follows a name's NUL is not part of it.
    long_names = {index: extension[b"path"] for index, extension in extensions.items() if extension.get(b"path")}
    for index in headers[:, 345].nonzero()[0].tolist():
        header = headers[index].tobytes()
        if header[257:263] == b"ustar\0":  # GNU tar stores times in the POSIX prefix field.
            long_names.setdefault(index, _strip_at_nul(header[345:500]) + b"/" + _strip_at_nul(header[:100]))
    if long_names:
        longest = max(long_names.values(), key=len)
        if len(longest) > MAX_NAME_SIZE:
            raise TarFormatError(
                f"has a member name of over {MAX_NAME_SIZE:,} bytes: {format_member_name(longest[:60])}... Shorten it."
            )
        names = names.astype(f"S{max(width, len(longest))}")
        names[list(long_names)] = list(long_names.values())
    return names


def _read_extensions(
    chain: HeaderChain, headers: np.ndarray, categories: np.ndarray, entries: np.ndarray
) -> dict[int, dict[bytes, bytes]]:
    """Return the PAX records and GNU long names, by the index in `entries` of the header that they describe."""
    extension_indices = np.flatnonzero(categories[: entries[-1]] == _EXTENSION)
    extension_indices = extension_indices[
        ~_find_timestamp_headers(chain, extension_indices)
        | (headers[:, TYPE_FLAG_OFFSET][extension_indices] != ord("x"))
    ]
    data = chain.blocks.reshape(-1).data
    extensions: dict[int, dict[bytes, bytes]] = {}
    for index, type_flag, start, size, offset in zip(
        entries.searchsorted(extension_indices).tolist(),
        headers[:, TYPE_FLAG_OFFSET][extension_indices].tolist(),
        ((chain.rows[extension_indices] + 1) * BLOCK_SIZE).tolist(),
        chain.sizes[extension_indices].tolist(),
        chain.offsets[extension_indices].tolist(),
    ):
        if size > MAX_EXTENSION_SIZE:
            raise _create_oversized_extension_error(offset)
        payload = bytes(data[start : start + size])
        extension = extensions.setdefault(index, {})
        if type_flag in b"LK":
            extension[b"path" if type_flag == ord("L") else b"linkpath"] = _strip_at_nul(payload)
        elif type_flag != ord("g"):
            extension.update(_parse_pax_records(payload, offset))
    return extensions


def _find_timestamp_headers(chain: HeaderChain, extension_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the PAX headers that hold only timestamps, which `tarfile` writes for every member."""
    chain_bytes = chain.blocks.reshape(-1)
    words = np.ndarray((len(chain_bytes) - 7,), "<u8", chain_bytes, strides=(1,))
    position = (chain.rows[extension_indices] + 1) * BLOCK_SIZE
    end = position + chain.sizes[extension_indices]
    for _ in range(3):
        # A record reads "30 mtime=...\n", where 30 is its length.
        length = (chain_bytes[position].astype(np.int64) - ord("0")) * 10 + chain_bytes[position + 1] - ord("0")
        is_time = (words[position + 1] >> np.uint64(24) == _TIME_KEY_SUFFIX) & (chain_bytes[position + 2] == ord(" "))
        is_time &= (length > 9) & (position + length <= end)
        position += length * is_time
        if (position == end).all():
            break
    return position == end


def _parse_pax_records(payload: bytes, offset: int) -> dict[bytes, bytes]:
    records = {}
    position = 0
    while position < len(payload) and payload[position]:
        digits = payload[position : position + 9].partition(b" ")[0]
        record = payload[position + len(digits) + 1 : position + int(digits)] if digits.isdigit() else b""
        key, equals, value = record.partition(b"=")
        if not equals or not value.endswith(b"\n"):
            raise _create_damaged_pax_error(offset)
        records[key] = value[:-1]
        position += int(digits)
    if b"\0" in records.get(b"path", b""):
        raise _create_damaged_pax_error(offset)
    return records


def _parse_pax_size(extension: dict[bytes, bytes], offset: int) -> int:
    if not extension[b"size"].isdigit() or len(extension[b"size"]) > 14:
        raise _create_damaged_pax_error(offset)
    return int(extension[b"size"])


def _create_damaged_pax_error(offset: int) -> TarFormatError:
    return TarFormatError(f"has a damaged PAX header at byte {offset:,}. Copy it again.")


def _create_oversized_extension_error(offset: int) -> TarFormatError:
    return TarFormatError(
        f"has a header extension of over {MAX_EXTENSION_SIZE:,} bytes at byte {offset:,}. "
        "Make the tar again without extended attributes."
    )
