"""Image files to Pillow images and to their stored values, within a limit on their size."""

import io
import sys
from typing import TYPE_CHECKING

import numpy as np

from streamshard.codecs.bit_depth import find_white_level, reduce_to_8_bits
from streamshard.errors import DecodingError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# Just under the size at which Pillow rejects an image by default.
_DEFAULT_MAX_PIXELS = 175_000_000
_PILLOW_DEFAULT_SETTING = 1024 * 1024 * 1024 // 4 // 3
_PIXEL_LIMIT_REMEDY = "set PIL.Image.MAX_IMAGE_PIXELS to change the limit"

# Pillow keeps only the high byte of 16-bit colour. Unpacking in the opposite byte order gives the low byte.
_OPPOSITE_BYTE_ORDERS = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def _get_max_pixels() -> float:
    """Return the limit on the pixels of an image. Pillow warns at its setting, and raises at twice its setting."""
    setting = getattr(sys.modules.get("PIL.Image"), "MAX_IMAGE_PIXELS", _PILLOW_DEFAULT_SETTING)
    if setting is None:
        return float("inf")
    return _DEFAULT_MAX_PIXELS if setting == _PILLOW_DEFAULT_SETTING else 2 * setting


def check_pixel_count(width: int, height: int) -> None:
    """Raise `DecodingError` if an image or a video frame of `width` by `height` exceeds the limit."""
    if width * height > (max_pixels := _get_max_pixels()):
        raise DecodingError(
            f"the image is {width:,} by {height:,}, over the limit of {max_pixels:,} pixels; {_PIXEL_LIMIT_REMEDY}"
        )


def _open_image(data: bytes) -> ImageFile:
    """Read the header of the image in `data`, whose format is identified by its content."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise DecodingError(f"it is not an image in a known format (it starts with {data[:16]!r})") from None
    except Image.DecompressionBombError as error:
        raise DecodingError(
            f"the image is over the limit of {_get_max_pixels():,} pixels; {_PIXEL_LIMIT_REMEDY}"
        ) from error
    check_pixel_count(*image.size)
    return image


def load_image(data: bytes, mode: str) -> Image:
    """Decode the image in `data` to the 8-bit Pillow mode `mode`, which is "L", "RGB" or "RGBA"."""
    return _convert_image(_open_image(data), data, mode)


def load_float_pixels(data: bytes, mode: str) -> np.ndarray:
    """Decode the image in `data` to float32 from 0 to 1, with the channels of the Pillow mode `mode` last."""
    image = _open_image(data)
    if not _is_deep_grey(image):
        pixels = np.asarray(_convert_image(image, data, mode)).astype(np.float32)
        pixels /= 255
        return pixels
    values = _read_deep_values(image, data)
    white_level = find_white_level(values)
    grey = np.minimum(values.astype(np.float32) / white_level, 1)
    if mode == "L":
        return grey
    channels = [grey, grey, grey, np.ones_like(grey)]
    return np.stack(channels[: len(mode)], axis=2)


def load_stored_pixels(data: bytes) -> np.ndarray:
    """Return the values that the image in `data` stores, in a writable array of shape (H, W) or (H, W, C)."""
    image = _open_image(data)
    max_value = _get_stretched_max_value(image)
    if data.startswith(b"P6") and max_value is not None and max_value > 255:
        # Pillow reduces a 16-bit colour PPM to 8 bits.
        shape = (image.height, image.width, 3)
        return np.ndarray(shape, ">u2", data, image.tile[0].offset).astype(np.uint16)
    if _is_deep_grey(image) or _is_deep_colour(image):
        values = _read_deep_values(image, data)
    elif image.mode == "1":
        values = np.asarray(image.convert("L")) != 0  # Pillow's own bool arrays have bytes of 255.
    else:
        values = np.array(image)
    if max_value is None:
        return values
    full_range = np.iinfo(values.dtype).max
    if max_value > full_range:
        raise DecodingError(f"Pillow reduces text PPM colours of up to {max_value:,} to 8 bits; store the image as PNG")
    return np.rint(values * (max_value / full_range)).astype(values.dtype)


def _convert_image(image: ImageFile, data: bytes, mode: str) -> Image:
    from PIL import Image

    if _is_deep_grey(image) or _is_deep_colour(image):
        # Pillow's conversion clips grey at 255, truncates floats, and discards the low byte of colours.
        return Image.fromarray(reduce_to_8_bits(_read_deep_values(image, data))).convert(mode)
    return image.convert(mode)


def _get_tile_arguments(image: ImageFile) -> tuple:
    """Return the arguments of Pillow's decoder. For PNG, PPM and TIFF, the first one names the stored pixel layout."""
    if image.format not in ("PNG", "PPM", "TIFF") or not image.tile:
        return ("",)
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _is_deep_grey(image: ImageFile) -> bool:
    return image.mode.partition(";")[0] in ("I", "F")


def _is_deep_colour(image: ImageFile) -> bool:
    channels, _, sample_layout = _get_tile_arguments(image)[0].partition(";")
    return channels in ("LA", "RGB", "RGBX", "RGBA") and sample_layout in _OPPOSITE_BYTE_ORDERS


def _get_stretched_max_value(image: ImageFile) -> int | None:
    """Return the largest value that the file can store, if Pillow stretches that to the range of its own type."""
    raw_mode, *other_arguments = _get_tile_arguments(image)
    if image.format == "PPM" and image.mode not in ("1", "F") and other_arguments:
        return other_arguments[0]
    return {"L;2": 3, "L;4": 15}.get(raw_mode[:3])


def _read_deep_values(image: ImageFile, data: bytes) -> np.ndarray:
    """Return the values of `image`, which was opened from `data` and has more than 8 bits in each channel."""
    raw_mode = _get_tile_arguments(image)[0]
    if _is_deep_grey(image):
        values = np.asarray(image)
        if image.mode.startswith("I;16") or (image.format in ("PNG", "PPM") and image.mode == "I"):
            return values.astype(np.uint16)
        is_unsigned = raw_mode in ("I;32", "I;32N", "I;32B")
        return values.astype(np.uint32 if is_unsigned else values.dtype)
    if raw_mode == "LA;16B":
        return _unpack_as(data, "RGBA").view(">u2").astype(np.uint16)
    channels, _, sample_layout = raw_mode.partition(";")
    low_bytes = _unpack_as(data, f"{channels};{_OPPOSITE_BYTE_ORDERS[sample_layout]}")
    return np.asarray(image).astype(np.uint16) << 8 | low_bytes


def _unpack_as(data: bytes, raw_mode: str) -> np.ndarray:
    """Decode the image in `data` as if its pixels had the layout `raw_mode`."""
    image = _open_image(data)
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(image)
