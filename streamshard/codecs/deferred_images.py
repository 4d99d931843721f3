"""Images that workers leave compressed, and their decoding on a GPU."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from streamshard.codecs.crops import Shape
from streamshard.codecs.extras import import_optional
from streamshard.codecs.handlers import create_field_error
from streamshard.codecs.images import convert_to_tensor
from streamshard.codecs.jpeg import CroppedJpeg
from streamshard.codecs.pillow import load_image

if TYPE_CHECKING:
    import torch

type Location = tuple[str, str | None, str | None]
"""The field, the key and the URL of an image."""

_MAX_GROUP_PIXELS = 80_000_000
"""How many pixels are decoded at once. At full size they take 3 bytes each in the GPU's memory."""
_REJECTION_MESSAGES = ("Failed to decode", "Failed to get image info", "Unknown chroma subsampling")
"""How torchcodec rejects a file. Its other errors, such as a lack of memory or of CUDA, must not select the CPU."""


class _Deferred:
    __slots__ = ()

    def decode(self, default_gpu: int | None = None) -> torch.Tensor:
        """Return the pixels on the GPU. For a device without an index, that is `default_gpu` or the current one."""
        raise NotImplementedError

    def to(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        """Decode, and pass `arguments` and `keywords` to `Tensor.to`. So a loop over any other loader gets tensors."""
        return self.decode().to(*arguments, **keywords)


class DeferredImage(_Deferred):
    """The value of an image field between `ImageDecoder(device="cuda")` and the end of the loader.

    Args:
        content: A JPEG that the GPU can decode, or else the finished uint8 pixels, of shape (3, *size).
        size: The (height, width) of the result.
        device: The device of the result.
        location: What an error names.
    """

    __slots__ = ("content", "device", "location", "size")

    def __init__(
        self,
        content: CroppedJpeg | np.ndarray,
        size: Shape,
        device: str,
        location: Location = ("jpg", None, None),
    ) -> None:
        self.content, self.size, self.device, self.location = content, size, device, location

    def __reduce__(self) -> tuple[Any, ...]:
        return DeferredImage, (self.content, self.size, self.device, self.location)

    def __repr__(self) -> str:
        return f"<DeferredImage: becomes a tensor of shape {(3, *self.size)} on {self.device} when WebLoader yields it>"

    @property
    def nbytes(self) -> int:
        return len(self.content.data) if isinstance(self.content, CroppedJpeg) else self.content.nbytes

    def decode(self, default_gpu: int | None = None) -> torch.Tensor:
        return _decode_images([self], default_gpu)[0]


class DeferredImageBatch(_Deferred, list[DeferredImage]):
    """A collated column of `DeferredImage`s, which is decoded to one tensor of shape (N, 3, height, width)."""

    def decode(self, default_gpu: int | None = None) -> torch.Tensor:
        return _decode_images(self, default_gpu)


def resolve_device(device: str, default_gpu: int | None) -> torch.device:
    """Return `device` with an index: its own, or `default_gpu`, or that of the current GPU."""
    import torch

    index = torch.device(device).index
    if index is None:
        index = torch.cuda.current_device() if default_gpu is None else default_gpu
    return torch.device("cuda", index)


def _decode_images(images: Sequence[DeferredImage], default_gpu: int | None) -> torch.Tensor:
    import torch

    import_optional("triton", "cuda")
    from streamshard.codecs.resize_kernel import resize_images

    if len(settings := {(getattr(image, "size", None), getattr(image, "device", None)) for image in images}) > 1:
        raise ValueError(
            "The images of one batch must come from ImageDecoders with the same size and device, and these have "
            f"{' and '.join(sorted(map(str, settings)))}."
        )
    device = resolve_device(images[0].device, default_gpu)
    output = torch.empty((len(images), 3, *images[0].size), dtype=torch.uint8, device=device)
    # Triton launches on the current GPU.
    with torch.cuda.device(device.index if output.is_cuda else -1):
        for group in _group_jpegs(images):
            indices, jpegs = list(group), list(group.values())
            locations = [images[index].location for index in indices]
            resize_images(_decode_jpegs(jpegs, locations, device), jpegs, output, indices)
    pixels = {index: image.content for index, image in enumerate(images) if isinstance(image.content, np.ndarray)}
    if pixels:
        output[list(pixels)] = torch.from_numpy(np.stack(list(pixels.values()))).to(device)
    return output


def _group_jpegs(images: Sequence[DeferredImage]) -> Iterator[dict[int, CroppedJpeg]]:
    """Yield the JPEGs of `images` by their indices, in groups that end once they reach `_MAX_GROUP_PIXELS`."""
    group: dict[int, CroppedJpeg] = {}
    pixel_count = 0
    for index, image in enumerate(images):
        if isinstance(jpeg := image.content, CroppedJpeg):
            group[index] = jpeg
            pixel_count += jpeg.shape[0] * jpeg.shape[1]
        if pixel_count >= _MAX_GROUP_PIXELS:
            yield group
            group, pixel_count = {}, 0
    if group:
        yield group


def _decode_jpegs(jpegs: list[CroppedJpeg], locations: list[Location], device: torch.device) -> list[torch.Tensor]:
    """Return `jpegs` at full size. One that the GPU rejects fails the whole call, which is then repeated in halves."""
    import torch

    decode_jpeg = import_optional("torchcodec.decoders", "cuda").decode_jpeg
    try:
        sources = decode_jpeg([torch.frombuffer(jpeg.data, dtype=torch.uint8) for jpeg in jpegs], device=device)
    except RuntimeError as error:
        if not any(message in str(error) for message in _REJECTION_MESSAGES):
            raise
    else:
        if all(source.shape == (3, *jpeg.shape) for source, jpeg in zip(sources, jpegs)):
            return sources
    if len(jpegs) == 1:
        return [_decode_on_cpu(jpegs[0], locations[0]).to(device)]
    halves = slice(len(jpegs) // 2), slice(len(jpegs) // 2, None)
    return [source for half in halves for source in _decode_jpegs(jpegs[half], locations[half], device)]


def _decode_on_cpu(jpeg: CroppedJpeg, location: Location) -> torch.Tensor:
    try:
        pixels = np.array(load_image(bytes(jpeg.data), "RGB"))
        if pixels.shape[:2] != jpeg.shape:
            raise ValueError(f"its headers state the different shapes {jpeg.shape} and {pixels.shape[:2]}")
    except Exception as error:
        remedy = "Repair or remove the member: no handler can skip a sample once the steps have been equalized."
        raise create_field_error(error, *location, remedy=remedy) from error
    return convert_to_tensor(pixels)
