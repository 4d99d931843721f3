"""The offset of a zip member's data, which `zipfile` does not expose."""

import struct
import zipfile
from collections.abc import Callable

from streamshard.errors import DecodingError

_LOCAL_HEADER = struct.Struct("<4s22xHH")


def find_data_offset(entry: zipfile.ZipInfo, read: Callable[[int, int], bytes | memoryview], size: int) -> int:
    """Return the offset of the uncompressed `entry`'s data in a zip file of `size` bytes.

    `read(offset, length)` returns bytes of that file.
    """
    # The local header's extra field may differ in length from the central directory's, as it does for numpy.
    magic, name_size, extra_size = _LOCAL_HEADER.unpack(read(entry.header_offset, _LOCAL_HEADER.size))
    start = entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size
    if magic != b"PK\3\4" or start + entry.file_size > size:
        raise DecodingError(f"the zip header of {entry.filename} is damaged")
    return start
