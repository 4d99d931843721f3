"""Photographs for tests, and reference crops computed with Pillow."""

import io
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image


@cache
def load_photograph(width, height, name="china"):
    # Found without importing scikit-learn, which takes a second.
    path = Path(find_spec("sklearn").origin).parent / "datasets" / "images" / f"{name}.jpg"
    with Image.open(path) as image:
        return image.resize((width, height), Image.LANCZOS)


def encode_image(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def crop_centre_with_pillow(data, size, resize):
    image = Image.open(io.BytesIO(data)).convert("RGB")
    width, height = (side * resize // min(image.size) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return image.resize((width, height), Image.BILINEAR).crop((left, top, left + size, top + size))


def compute_difference(tensor, image):
    return np.abs(tensor.permute(1, 2, 0).numpy().astype(int) - np.asarray(image))
