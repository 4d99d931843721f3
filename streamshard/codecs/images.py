"""The handler that decodes images at full size."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from streamshard.codecs.handlers import Codec, ColumnHandler, create_column_codec, get_extension
from streamshard.codecs.pillow import load_float_pixels, load_image, load_stored_pixels

# This omits some extensions that Pillow registers: "h5", "mpg" and "eps" hold other data, or need other programs.
IMAGE_EXTENSIONS = frozenset(
    """apng blp bmp bw cur dcx dds dib fit fits flc fli ftc ftu gbr gif icb icns ico iim im j2c j2k jfif jp2 jpc jpe
    jpeg jpf jpg jpx msp pbm pcd pcx pgm png pnm ppm psd pxr ras rgb rgba sgi tga tif tiff vda vst webp xbm xpm
    avif""".split()  # noqa: SIM905
)


class _ImageMode(NamedTuple):
    library: str
    pillow_mode: str | None
    """None for the stored values."""
    is_float: bool = False


def _build_image_modes() -> dict[str, _ImageMode]:
    modes = {}
    for prefix, library in (("", "numpy"), ("torch", "torch")):
        for channels in ("l", "rgb", "rgba"):
            modes[f"{prefix}{channels}"] = _ImageMode(library, channels.upper(), is_float=True)
            modes[f"{prefix}{channels}8"] = _ImageMode(library, channels.upper())
        modes[f"{prefix}raw"] = _ImageMode(library, None)
    for channels in ("l", "rgb", "rgba"):
        modes[f"pil{channels}"] = _ImageMode("pillow", channels.upper())
    modes["torch"] = modes["torchrgb"]
    modes["pil"] = modes["pilrgb"]
    return modes


_IMAGE_MODES = _build_image_modes()


class ImageHandler(ColumnHandler):
    """A decode handler for images at full size. `decode("rgb8")` is short for `decode(ImageHandler("rgb8"))`.

    Args:
        imagespec: The image mode. "l", "rgb" and "rgba" give float32 arrays from 0 to 1 with the channels last, and
            "l8", "rgb8" and "rgba8" give uint8. "raw" gives the stored values: 16-bit, float, or palette indices.
            The prefix "torch" gives a tensor with the channels first. "pill", "pilrgb" and "pilrgba" give Pillow
            images. "torch" and "pil" alone mean RGB.
        extensions: The extensions of the fields to decode, as an iterable or as one string with spaces.
    """

    def __init__(self, imagespec: str, extensions: Iterable[str] = IMAGE_EXTENSIONS) -> None:
        if imagespec.lower() not in _IMAGE_MODES:
            raise ValueError(f"{imagespec!r} is not an image mode; choose one of: {' '.join(_IMAGE_MODES)}")
        self.imagespec = imagespec.lower()
        self.extensions = frozenset(extensions.split() if isinstance(extensions, str) else extensions)

    def get_codec(self, key: str) -> Codec | None:
        return create_column_codec(self._decode_image) if get_extension(key) in self.extensions else None

    def _decode_image(self, data: bytes) -> Any:
        mode = _IMAGE_MODES[self.imagespec]
        if mode.pillow_mode is None:
            pixels = load_stored_pixels(data)
        elif mode.library == "pillow":
            return load_image(data, mode.pillow_mode)
        elif mode.is_float:
            pixels = load_float_pixels(data, mode.pillow_mode)
        else:
            pixels = np.array(load_image(data, mode.pillow_mode))
        return convert_to_tensor(pixels) if mode.library == "torch" else pixels


imagehandler = ImageHandler


def convert_to_tensor(pixels: np.ndarray) -> Any:
    """Return writable `pixels` of shape (H, W) or (H, W, C) as a contiguous tensor of shape (H, W) or (C, H, W)."""
    import torch

    if pixels.ndim == 3:
        pixels = pixels.transpose(2, 0, 1)
    return torch.from_numpy(np.ascontiguousarray(pixels))
