"""Seeded samples of each kind. Values are bytes, so that every library stores the same ones."""

import io
import json
from functools import cache, partial
from random import Random

import numpy as np

_WORDS = [f"{start}{end}" for start in ("ba", "che", "dro", "fi", "glu", "mo") for end in ("", "n", "st", "ller", "ry")]
_PHOTO_COUNT = 128


def create_small_sample(index):
    """About 560 bytes in three fields."""
    random = Random(index)
    metadata = {"id": index, "width": 500, "height": 375, "score": random.random(), "source": f"crawl/{index:012x}"}
    text = " ".join(random.choices(_WORDS, k=random.randint(70, 101)))
    return {"cls": _encode_label(index), "json": json.dumps(metadata).encode(), "txt": text.encode()}


def create_image_sample(index):
    """A JPEG of about 500 by 375 pixels and 78 KB, with its class."""
    return {"cls": _encode_label(index), "jpg": _generate_jpeg(index % _PHOTO_COUNT)}


def create_array_sample(index):
    """256 KB of float32."""
    return {
        "cls": _encode_label(index),
        "npy": _save_to_bytes(np.save, np.random.default_rng(index).random((256, 256), np.float32)),
    }


def create_twenty_field_sample(index):
    random = Random(index)
    return {f"{field}.txt": random.randbytes(40).hex().encode() for field in range(19)} | {"txt": _encode_label(index)}


def create_varying_field_sample(index):
    random = Random(index)
    return create_small_sample(index) | {
        f"{field}.txt": _encode_label(index) for field in random.sample(range(8), random.randint(0, 3))
    }


def create_long_key_sample(index):
    return create_small_sample(index) | {"__key__": f"{'a-folder-with-a-long-name/' * 11}{index:09d}"}


def create_hundred_byte_sample(index):
    return {"txt": Random(index).randbytes(50).hex().encode()}


def create_blob_sample(index, size=100_000_000):
    return {"bin": np.random.default_rng(index).bytes(size)}


def create_token_sample(index):
    """The tokens of one document. Every eight consecutive documents have 4,096 tokens in total."""
    length = (40, 90, 170, 260, 410, 630, 996, 1500)[index % 8]
    return {"npy": _save_to_bytes(np.save, np.random.default_rng(index).integers(50_000, size=length, dtype=np.int32))}


def create_format_sample(field, index):
    """One field, with a size that is typical of its format."""
    return {field: _encode_formats(index % 16)[field]}


@cache
def _encode_formats(seed):
    import msgpack
    import soundfile
    import torch
    from PIL import Image

    random, photo = np.random.default_rng(seed), Image.open(io.BytesIO(_generate_jpeg(seed)))
    boxes = [{"box": random.uniform(0, 500, 4).round(2).tolist(), "label": _WORDS[n % 30]} for n in range(100)]
    arrays = {name: random.random((64, 64), np.float32) for name in ("depth", "flow", "pose")}
    waveform = np.sin(np.arange(80_000) * random.uniform(0.05, 0.5)) / 2 + random.normal(0, 0.02, 80_000)
    return {
        "flac": _save_to_bytes(soundfile.write, waveform, 16_000, format="FLAC"),
        "json": json.dumps(boxes).encode(),
        "json.gz": json.dumps(boxes).encode(),  # The writers compress it.
        "mp": msgpack.packb(boxes),
        "npz": _save_to_bytes(np.savez, **arrays),
        "png": _save_to_bytes(photo.resize((128, 128)).save, "PNG"),
        "pth": _save_to_bytes(partial(torch.save, torch.from_numpy(arrays["depth"]))),
        "parts.pth": _save_to_bytes(
            partial(torch.save, {f"part{n}": torch.tensor(arrays["pose"][n]) for n in range(10)})
        ),
    }


def _save_to_bytes(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def _encode_label(index):
    return b"%d" % (index % 1000)


@cache
def _generate_jpeg(seed):
    """Patches with sharp edges, under texture whose power falls with frequency as a photograph's does."""
    from PIL import Image

    random = np.random.default_rng(seed)
    shape = [(375, 500), (375, 500), (500, 375), (333, 500), (400, 500)][seed % 5]
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])) + 0.004

    def generate_noise(slope):
        field = np.fft.irfft2(np.fft.rfft2(random.standard_normal(shape)) / frequency**slope, shape)
        return (field - field.mean()) / field.std()

    patches = random.uniform(50, 200, (8, 3))[np.digitize(generate_noise(2.2), np.linspace(-1.5, 1.5, 7))]
    texture = generate_noise(0.9) * np.exp(0.6 * generate_noise(2.5)) * random.uniform(4, 9)
    tint = np.stack([generate_noise(1.5) for _ in range(3)], -1) * 10
    image_object = Image.fromarray((patches + texture[..., None] + tint).clip(0, 255).astype(np.uint8))
    return _save_to_bytes(image_object.save, "JPEG", quality=88)
