"""Table cells that contain or name a file, such as the struct<bytes, path> in which Hugging Face stores media."""

import re
from typing import Any

from streamshard.tasks.files import split_extension

_EXTENSION = re.compile(r"(?<=[^/\\])\.((?!\d+$)[a-z0-9]{1,12}(?:\.gz)?)\s*$", re.IGNORECASE | re.ASCII)
_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM....\0\0\0\0",
    "ppm": rb"P[1-6]\s",
    "jp2": rb"\0\0\0\x0cjP  ",
    "avif": rb"....ftypavi[fs]",
    "heic": rb"....ftyphei[cx]",
    "wav": rb"(?:RIFF|RF64)....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "aiff": rb"FORM....AIF[FC]",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "mp3": rb"ID3|\xff[\xe2-\xff]",
    "m4a": rb"....ftypM4A",
    "mp4": rb"....ftyp",
    "avi": rb"RIFF....AVI ",
    "mkv": rb"\x1a\x45\xdf\xa3",
    "pdf": rb"%PDF-",
    "npy": rb"\x93NUMPY",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), regex) for name, regex in _SIGNATURES.items()), re.S)


def is_media_cell(value: Any) -> bool:
    """Return whether `value` is a file in the Hugging Face representation."""
    return type(value) is dict and value.keys() == {"bytes", "path"}


def detect_extension(data: bytes) -> str | None:
    """Return the file extension for the signature at the start of `data`, or None if it is unknown."""
    match = _SIGNATURE.match(data)
    return match.lastgroup if match else None


def get_file_name(path: str) -> str:
    """Return the last component of a POSIX or Windows `path`."""
    return path.strip().replace("\\", "/").rpartition("/")[2]


def get_path_extension(path: str) -> str:
    """Return the lower-case extension of `path`, or raise `ValueError` if it has none."""
    stem, extension = split_extension(get_file_name(path))
    if not stem or not extension:
        raise ValueError(f"{path.strip()[:200]!r} is not the name of a file with an extension")
    return extension.lower()


def get_media_extension(cell: dict[str, Any]) -> str | None:
    """Return the extension of a media `cell`: from its path, or else from its content. None if neither gives one."""
    if match := _EXTENSION.search(cell["path"] or ""):
        return match[1].lower()
    return detect_extension(cell["bytes"]) if type(cell["bytes"]) is bytes else None
