"""The handler that decodes, crops, resizes and flips images in one step."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from streamshard.codecs.arrays import decode_npy_column
from streamshard.codecs.crops import (
    AxisCrop,
    Shape,
    choose_random_resized_crop,
    compute_fixed_scale_crop,
    compute_jpeg_reduction,
    compute_nearest_indices,
    compute_windows,
    parse_size,
    rescale_crop,
    round_crop,
)
from streamshard.codecs.deferred_images import DeferredImage
from streamshard.codecs.handlers import Codec, ColumnHandler, create_column_codec, get_extension
from streamshard.codecs.images import IMAGE_EXTENSIONS, convert_to_tensor
from streamshard.codecs.jpeg import CroppedJpeg, decode_jpeg_rows, prepare_gpu_jpeg, read_jpeg_shape
from streamshard.codecs.pillow import load_image, load_stored_pixels
from streamshard.codecs.resize import resize_window
from streamshard.codecs.sample_random import choose_for_sample
from streamshard.errors import DecodingError

if TYPE_CHECKING:
    import torch

_CROP_MODES = ("center", "random", "random-resized")


class ImageDecoder(ColumnHandler):
    """A decode handler that gives cropped and resized RGB images, as uint8 tensors of shape (3, height, width).

    All fields of a sample share one crop and one flip.

        dataset.decode(ImageDecoder(224, resize=256))
        dataset.decode(ImageDecoder(512, crop="random-resized", flip=True, masks=["seg.png"]))

    Args:
        size: The size of the result: one number, or (height, width).
        resize: The length to which the shorter side is resized before a "center" or "random" crop. By default the
            image is resized to just cover `size`.
        crop: "center", "random" (a random position), or "random-resized" (a box of random area and aspect ratio).
        flip: Whether to mirror half of the samples from left to right.
        masks: The names of the fields that hold label or depth maps, as images or `.npy` arrays. They keep their stored
            values and dtype, are resized by nearest neighbour, and have shape (height, width), or (channels, height,
            width) if they have channels.
        device: A CUDA device, on which `WebLoader` then decodes each batch. Until then an image is a `DeferredImage`.
            "cuda" means the loader's `device`, or else the current GPU. None and "cpu" decode at once.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        resize: int | None = None,
        crop: str = "center",
        flip: bool = False,
        masks: str | Iterable[str] = (),
        device: torch.device | str | int | None = None,
    ) -> None:
        self.size = parse_size(size)
        self.crop = crop.replace("_", "-")
        if self.crop not in _CROP_MODES:
            raise ValueError(f"crop must be one of {', '.join(_CROP_MODES)}, not {crop!r}")
        if resize is not None and self.crop == "random-resized":
            raise ValueError('resize cannot be combined with crop="random-resized", which chooses its own scale')
        if resize is not None and not (isinstance(resize, Integral) and resize >= max(self.size)):
            raise ValueError(f"resize must be an integer of at least {max(self.size)} to cover size, not {resize!r}")
        self.resize = None if resize is None else int(resize)
        self.flip = bool(flip)
        self.masks = frozenset(map(_normalize_field_name, masks.split() if isinstance(masks, str) else masks))
        for field in self.masks:
            if get_extension(field) not in IMAGE_EXTENSIONS | {"npy"}:
                raise ValueError(f'masks must be whole names of image or .npy fields, such as "seg.png", not {field!r}')
        self.uses_rng = self.flip or self.crop != "center"
        self.gpu = _parse_gpu(device)
        self.defers_images = self.gpu is not None

    def get_codec(self, key: str) -> Codec | None:
        extension = get_extension(key)
        if _normalize_field_name(key) in self.masks:
            return create_column_codec(self._decode_array_mask if extension == "npy" else self._decode_image_mask)
        return create_column_codec(self.decode) if extension in IMAGE_EXTENSIONS else None

    def decode(self, data: bytes) -> torch.Tensor | DeferredImage:
        """Return the cropped and resized RGB image in `data`, whose format is identified by its content."""
        import torch

        if self.gpu is None:
            return torch.from_numpy(self._decode_pixels(data))
        if (jpeg := prepare_gpu_jpeg(data)) is None:
            return DeferredImage(self._decode_pixels(data), self.size, self.gpu)
        stripped_data, shape = jpeg
        crop, is_flipped = self._choose_geometry(shape)
        rows, columns = round_crop(crop, shape)
        return DeferredImage(CroppedJpeg(stripped_data, shape, rows, columns, is_flipped), self.size, self.gpu)

    def _decode_pixels(self, data: bytes) -> np.ndarray:
        shape = read_jpeg_shape(data)
        pixels = None
        if shape is None:
            pixels = np.array(load_image(data, "RGB"))
            shape = pixels.shape[0], pixels.shape[1]
        crop, is_flipped = self._choose_geometry(shape)
        reduction = compute_jpeg_reduction(crop) if pixels is None else 1
        windows = compute_windows(crop, shape, self.size, reduction)
        if pixels is None:
            pixels = decode_jpeg_rows(data, shape, reduction, windows[0].source.stop)
        if pixels is None:  # Pillow distinguishes an irregular JPEG from a truncated one.
            pixels = np.array(load_image(data, "RGB"))
            windows = compute_windows(crop, shape, self.size)
        pixels = resize_window(pixels, windows)
        # One copy crops, flips and transposes. With the channels last in memory, `view` would fail in many models.
        return (pixels[:, ::-1] if is_flipped else pixels).transpose(2, 0, 1).copy()

    def _decode_image_mask(self, data: bytes) -> torch.Tensor:
        return self._crop_mask(load_stored_pixels(data))

    def _decode_array_mask(self, data: bytes) -> torch.Tensor:
        (values,) = decode_npy_column([data])
        if values.ndim not in (2, 3) or values.size == 0:
            raise DecodingError(f"a mask must have shape (H, W) or (H, W, C), not {values.shape}")
        return self._crop_mask(values.astype(values.dtype.newbyteorder("="), copy=False))

    def _crop_mask(self, values: np.ndarray) -> torch.Tensor:
        crop, is_flipped = self._choose_geometry((values.shape[0], values.shape[1]))
        rows, columns = map(compute_nearest_indices, crop, self.size)
        if is_flipped:
            columns = columns[::-1]
        return convert_to_tensor(values.take(rows, axis=0).take(columns, axis=1))

    def _choose_geometry(self, shape: Shape) -> tuple[list[AxisCrop], bool]:
        """Return the crop of an image of `shape`, and whether to flip it. The fields of a sample share both."""
        if self.crop == "random-resized":
            first_shape, first_crop = choose_for_sample(
                self, lambda uniform: (shape, choose_random_resized_crop(shape, self.size, uniform))
            )
            crop = rescale_crop(first_crop, first_shape, shape)
        elif self.crop == "random":
            position = choose_for_sample(self, lambda uniform: (uniform(), uniform()))
            crop = compute_fixed_scale_crop(shape, self.size, self.resize, position)
        else:
            crop = compute_fixed_scale_crop(shape, self.size, self.resize, None)
        is_flipped = self.flip and choose_for_sample(self, lambda uniform: uniform() < 0.5)
        return crop, is_flipped


def _parse_gpu(device: torch.device | str | int | None) -> str | None:
    """Return the name of the CUDA device `device`, or None for the CPU."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device or "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f'device must be "cpu" or a CUDA device, such as "cuda" or "cuda:1", not {device!r}')
    return None if name == "cpu" else name


def _normalize_field_name(name: str) -> str:
    return name.lower().removeprefix(".").removesuffix(".gz")
