"""Records: encoded samples that are validated to read back as they were written."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from streamshard.codecs.encode import FieldEncoder, convert_to_bytes, make_encoder, raise_encoding_error
from streamshard.tar.headers import MAX_NAME_SIZE
from streamshard.tar.samples import is_sample_member

Record = Sequence[Any]
"""A sample's key, its layout, and then each field's data, all as bytes. A layout is the fields joined by "/"."""

_SIMPLE_COMPONENT = rb"(?!Thumbs$|desktop$)[^./\0]{1,300}"
_match_simple_key = re.compile(rb"(?!_)%b(?:/%b){0,8}" % (_SIMPLE_COMPONENT, _SIMPLE_COMPONENT)).fullmatch


def encode_name(text: str) -> bytes:
    """Encode the key or field name `text`. Readers represent bytes that are not UTF-8 as surrogates."""
    return text.encode(errors="surrogateescape")


def decode_name(name: bytes) -> str:
    """Decode the key or field `name`. This is the inverse of `raw`."""
    return name.decode(errors="surrogateescape")


@lru_cache(maxsize=4096)
def get_layout(fields: tuple[str, ...]) -> tuple[list[str], bytes]:
    """Return `fields` in storage order, and their layout."""
    for field in fields:
        if not isinstance(field, str) or not field or "/" in field or "\0" in field or len(encode_name(field)) > 256:
            raise ValueError(f"{field!r} cannot be a field: a field is a file name extension, such as 'jpg'.")
    if not fields or len(set(map(str.lower, fields))) < len(fields):
        raise ValueError(f"A sample needs at least one field, and none twice in any case; got {list(fields)}.")
    names = sorted(fields, key=str.lower)
    return names, encode_name("/".join(names))


def create_record_encoder(
    encoder: bool | Callable[..., Any] | Mapping[str, Any] | None = True, keep_meta: bool = False
) -> Callable[[dict[str, Any]], Record]:
    """Return a function from a sample to its record. It raises `ValueError` if the sample would not read back.

    `encoder` and `keep_meta` are the arguments of `TarWriter`.
    """
    # The built-in encoders are applied field by field, which avoids creating a second dict.
    encode = None if encoder is True else make_encoder(encoder)
    passthrough_encoders: Mapping[type, Callable[[Any], bytes]] = defaultdict(lambda: convert_to_bytes)

    @lru_cache(maxsize=4096)
    def get_field_encoders(*names: str) -> tuple[list[tuple[str, Mapping[type, Callable[[Any], bytes]]]], bytes]:
        if "__key__" not in names:
            raise ValueError(f"A sample needs a __key__; this one has {list(names)}.")
        stored_names = (name for name in names if name not in ("__key__", "__url__"))  # Readers set these two fields.
        fields, layout = get_layout(tuple(name for name in stored_names if keep_meta or not str(name).startswith("_")))
        return [
            (name, passthrough_encoders if encode or name[0] == "_" else FieldEncoder(name)) for name in fields
        ], layout

    def encode_record(sample: dict[str, Any]) -> Record:
        if encode:
            sample = encode(sample)
        field_encoders, layout = get_field_encoders(*sample)
        key = sample["__key__"]
        if not isinstance(key, str):
            raise ValueError(f"The key {key!r} is not a string, and would read back as one. Pass str(key).")
        record = [key.encode() if key.isascii() else encode_name(key), layout]
        # The checks are ordered from cheapest to complete.
        if not (record[0].isdigit() and len(key) <= 300) and not _match_simple_key(record[0]):
            check_key(record[0], layout)
        try:
            for field, encoders_by_type in field_encoders:
                value = sample[field]
                record.append(encoders_by_type[type(value)](value))
        except Exception as error:
            raise_encoding_error(field, error)
        return record

    return encode_record


def describe_invalid_key(key: bytes, layout: bytes) -> str | None:
    """Return why `key` with `layout` would not read back or would escape `tar x`'s directory, or None."""
    if _match_simple_key(key):
        return None
    parts = key.split(b"/")
    names = [key + b"." + field for field in layout.split(b"/")]
    if b"." in parts[-1]:
        return "a key ends at the first dot of its file name. Replace the dot, with '_' for example"
    if b"\0" in key or any(part in (b"", b".", b"..") for part in parts):
        return "a key is a plain relative path, without an empty part, '.', '..' or NUL"
    if not all(map(is_sample_member, names)):
        return "readers skip a member with that name as metadata or a system file"
    if max(map(len, names)) > MAX_NAME_SIZE:
        return f"a member's name has at most {MAX_NAME_SIZE:,} bytes"
    return None


def check_key(key: bytes, layout: bytes) -> None:
    """Raise `ValueError` if a sample with `key` and `layout` would not read back as written."""
    if problem := describe_invalid_key(key, layout):
        raise ValueError(f"The key {decode_name(key)[:200]!r} would not read back as written: {problem}.")
