"""HTML previews of members."""

import base64
import io
import json
from html import escape
from typing import Any

from streamshard.codecs.decode import Decoder
from streamshard.codecs.deflate import gzip_loads
from streamshard.codecs.images import IMAGE_EXTENSIONS
from streamshard.codecs.npy_header import parse_header
from streamshard.codecs.pillow import load_image, load_stored_pixels
from streamshard.errors import DecodingError

_THUMBNAIL_SIZE = 256
_MAX_TEXT_LENGTH = 1200
_MAX_MEDIA_SIZE = 2 << 20
_AUDIO_SUBTYPES = {"wav": "wav", "mp3": "mpeg", "flac": "flac", "ogg": "ogg", "opus": "ogg", "m4a": "mp4", "aac": "aac"}
_MEDIA_TYPES = {
    **{name: f"audio/{media_type}" for name, media_type in _AUDIO_SUBTYPES.items()},
    "mp4": "video/mp4",
    "webm": "video/webm",
}
_STRUCTURED_EXTENSIONS = ("npz", "safetensors", "pth", "ten", "tb", "mp", "msg")


def render_preview(field: str, data: bytes) -> str:
    """Return the HTML for the member `field` with content `data`, or for the error in decoding it."""
    try:
        if field.endswith(".gz"):
            field, data = field[:-3], gzip_loads(data)
        return _render_member(field.rpartition(".")[2], data)
    except Exception as error:  # Users open the gallery to find invalid samples, so errors are displayed.
        return f'<p class="fault">Cannot be decoded: {escape(str(error)[:200])}</p>'


def _render_member(extension: str, data: bytes) -> str:
    if extension in IMAGE_EXTENSIONS:
        return _render_image(data)
    if extension in _MEDIA_TYPES:
        if len(data) > _MAX_MEDIA_SIZE:
            return '<p class="note">Too large to embed.</p>'
        tag = _MEDIA_TYPES[extension].partition("/")[0]
        return f'<{tag} controls preload="metadata" src="{_create_data_url(_MEDIA_TYPES[extension], data)}"></{tag}>'
    if extension == "npy":
        header = parse_header(data)
        return _render_text(f"{header.dtype} {header.shape}")
    if extension in _STRUCTURED_EXTENSIONS:
        return _render_text(json.dumps(Decoder().decode1(extension, data), default=_describe_array, ensure_ascii=False))
    text = data[: 4 * _MAX_TEXT_LENGTH].decode(errors="replace")
    return "" if "\0" in text or text.count("\ufffd") > len(text) // 8 else _render_text(text)


def _describe_array(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__


def _render_text(text: str) -> str:
    ellipsis = "…" if len(text) > _MAX_TEXT_LENGTH else ""
    # An HTML parser drops a newline directly after <pre>, so add one to preserve a leading newline in `text`.
    return f"<pre>\n{escape(text[:_MAX_TEXT_LENGTH])}{ellipsis}</pre>"


def _render_image(data: bytes) -> str:
    try:
        image = load_image(data, "RGBA")
    except DecodingError:
        # A label map or a depth map is valid, but has no 8-bit form. For a damaged image, this raises too.
        pixels = load_stored_pixels(data)
        return _render_text(f"{_describe_array(pixels)}, from {pixels.min()} to {pixels.max()}")
    size = f"{image.width} × {image.height}"
    style = ' class="tiny"' if max(image.size) < _THUMBNAIL_SIZE // 2 else ""
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    stream = io.BytesIO()
    image.save(stream, "WEBP", quality=80, lossless=bool(style))
    return f'<img{style} alt="" src="{_create_data_url("image/webp", stream.getvalue())}"><p class="note">{size}</p>'


def _create_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
