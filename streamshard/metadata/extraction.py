"""The built-in columns of a sample, from the sizes and the headers of its fields."""

import io
import zipfile
from collections.abc import Callable
from typing import Any

import orjson

from streamshard.codecs.audio_decoder import AUDIO_EXTENSIONS
from streamshard.codecs.containers import iterate_packets, open_container
from streamshard.codecs.deflate import gzip_loads
from streamshard.codecs.frames import FrameConverter
from streamshard.codecs.handlers import basichandlers, get_extension
from streamshard.codecs.images import IMAGE_EXTENSIONS
from streamshard.codecs.media import VIDEO_EXTENSIONS
from streamshard.codecs.npy_header import MAX_HEADER_BYTES, parse_header
from streamshard.codecs.waveforms import load_waveform
from streamshard.errors import DecodingError

type Row = dict[str, Any]

JSON_SIZE_SUFFIX = ".__size__"
"""Replaces ".size" in the stored name of a JSON field's size, because a JSON object may have the key "size"."""

_JSON_EXTENSIONS = ("json", "jsn")
_INTEGER_EXTENSIONS = ("cls", "cls2", "index", "inx", "id")
_MICROSECONDS_PER_SECOND = 1_000_000
_SAFETENSORS_PREFIX_SIZE = 8


def get_size_column(field: str) -> str:
    """Return the stored name of the column that has the size of `field` in bytes."""
    is_json = get_extension(field.removesuffix(".gz")) in _JSON_EXTENSIONS
    return field + (JSON_SIZE_SUFFIX if is_json else ".size")


def extract_columns(field: str, data: bytes) -> Row:
    """Return the columns that describe the content `data` of `field`. A damaged field raises any exception."""
    extract = _EXTRACTORS.get(get_extension(field.removesuffix(".gz")))
    if extract is None:
        return {}
    return extract(field, gzip_loads(data) if field.endswith(".gz") else data)


def _extract_integer(field: str, data: bytes) -> Row:
    return {field: basichandlers(".cls", data)}


def _extract_json(field: str, data: bytes) -> Row:
    row: Row = {}
    _flatten_json(field, basichandlers(".json", data), row)
    return row


def _flatten_json(name: str, value: Any, row: Row) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _flatten_json(f"{name}.{key}", item, row)
    elif isinstance(value, list):
        row[f"{name}.length"] = len(value)
    else:
        row[name] = value


def _extract_image(field: str, data: bytes) -> Row:
    from PIL import Image

    with Image.open(io.BytesIO(data)) as image:
        return {f"{field}.width": image.width, f"{field}.height": image.height}


def _extract_audio(field: str, data: bytes) -> Row:
    with open_container(io.BytesIO(data), "audio") as container:
        duration = _get_declared_duration(container, container.streams.audio[0])
    if duration is None:
        waveform, sample_rate = load_waveform(data)
        duration = waveform.shape[1] / sample_rate
    return {f"{field}.duration": duration}


def _extract_video(field: str, data: bytes) -> Row:
    with open_container(io.BytesIO(data), "video") as container:
        stream = container.streams.video[0]
        stream.cctx.thread_count = 1
        duration = _get_declared_duration(container, stream)
        # The rotation, which may swap the width and the height, is known only from a frame.
        frames = (frame for packet in iterate_packets(container, stream) for frame in packet.decode())
        if (first_frame := next(frames, None)) is None:
            raise DecodingError("its video stream has no frames")
        height, width, _ = FrameConverter(first_frame).convert_frame(first_frame).shape
    if duration is None:
        with open_container(io.BytesIO(data), "video") as container:
            stream = container.streams.video[0]
            frame_count = sum(packet.size > 0 for packet in iterate_packets(container, stream))
            duration = float(frame_count / (stream.average_rate or stream.guessed_rate))
    return {f"{field}.width": width, f"{field}.height": height, f"{field}.duration": duration}


def _get_declared_duration(container: Any, stream: Any) -> float | None:
    """Return the seconds of `stream` according to the header, or None if FFmpeg has only an estimate."""
    if container.duration_estimation_method != "stream":
        return None
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return container.duration / _MICROSECONDS_PER_SECOND if container.duration else None


def _create_length_column(name: str, shape: Any) -> Row:
    return {f"{name}.length": shape[0]} if shape else {}


def _extract_npy(field: str, data: bytes) -> Row:
    return _create_length_column(field, parse_header(data).shape)


def _extract_npz(field: str, data: bytes) -> Row:
    row: Row = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    row |= _extract_npy(f"{field}.{name.removesuffix('.npy')}", member.read(MAX_HEADER_BYTES))
    return row


def _extract_safetensors(field: str, data: bytes) -> Row:
    header_size = int.from_bytes(data[:_SAFETENSORS_PREFIX_SIZE], "little")
    row: Row = {}
    for name, entry in orjson.loads(data[_SAFETENSORS_PREFIX_SIZE : _SAFETENSORS_PREFIX_SIZE + header_size]).items():
        if name != "__metadata__":
            row |= _create_length_column(f"{field}.{name}", entry["shape"])
    return row


_EXTRACTORS: dict[str, Callable[[str, bytes], Row]] = {
    **dict.fromkeys(_INTEGER_EXTENSIONS, _extract_integer),
    **dict.fromkeys(_JSON_EXTENSIONS, _extract_json),
    **dict.fromkeys(IMAGE_EXTENSIONS, _extract_image),
    **dict.fromkeys(AUDIO_EXTENSIONS, _extract_audio),
    **dict.fromkeys(VIDEO_EXTENSIONS, _extract_video),
    "npy": _extract_npy,
    "npz": _extract_npz,
    "safetensors": _extract_safetensors,
}
