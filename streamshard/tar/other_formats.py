"""Recognition of files that users pass as shards by mistake."""

import codecs
import re

from streamshard.storage.urls import SHARD_SUFFIXES

_ARCHIVE_REMEDY = "Extract it, and convert the directory with `streamshard write`."
_ZIP_DESCRIPTION = f"a zip archive. {_ARCHIVE_REMEDY} A tar inside it can be read as zip://NAME.tar::ARCHIVE.zip."
_DESCRIPTIONS_BY_SIGNATURE = {
    b"PK\x03\x04": _ZIP_DESCRIPTION,
    b"PK\x05\x06": _ZIP_DESCRIPTION,
    b"PK\x07\x08": _ZIP_DESCRIPTION,
    b"7z\xbc\xaf\x27\x1c": f"a 7z archive. {_ARCHIVE_REMEDY}",
    b"Rar!\x1a\x07": f"a RAR archive. {_ARCHIVE_REMEDY}",
    b"PAR1\x15": "a Parquet file. Convert it with `streamshard write`.",
    b"version https://git-lfs": "a Git LFS pointer. Fetch it with `git lfs pull`.",
}
_URL_START = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://|pipe:")


def describe_other_format(head: bytes) -> str | None:
    """Return what a file that starts with `head` is, followed by a remedy, or None if it may be a damaged tar."""
    for signature, description in _DESCRIPTIONS_BY_SIGNATURE.items():
        if head.startswith(signature):
            return description
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if text.lstrip().startswith(("<", "{")):
        return f"a page of text that starts {head[:40]!r}. Check its URL and your access."
    if "\0" in text:
        return None
    lines = [line.strip() for line in text.splitlines()]
    # The lines are not quoted in the message, as they may be signed URLs.
    if any(_URL_START.match(line) or line.lower().endswith(SHARD_SUFFIXES) for line in lines):
        return "a list of URLs or paths. Pass its lines as a list: Path(name).read_text().splitlines()."
    if "\n" in text:
        return "a text file. Check the pattern, or convert a table with `streamshard write`."
    return None
