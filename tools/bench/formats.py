"""Decoding each kind of field."""

import io
from functools import partial

import numpy as np

from tools.bench import samples
from tools.bench.contenders import CROP_SIZE
from tools.bench.data import PHOTOS, Data
from tools.bench.pipelines import create_dataset, create_row, create_shuffled_dataset, create_two_worker_loader

_PAX = ("pax",)
_PILLOW_IMPORTS = ("PIL.JpegImagePlugin", "PIL.PngImagePlugin")


def _create_decoding_builder(*handlers):
    return lambda lib, shards: create_dataset(lib, shards).decode(*handlers)


def _create_format_row(name, field, build, samples_per_shard, **options):
    data = Data(field, partial(samples.create_format_sample, field), field, 4, samples_per_shard)
    return create_row(name, build, data, _PAX, **options)


def _build_containers(lib, shards, stage=None):
    """Yield the first element of each decoded container, for the consumer to read."""
    field, dataset = shards.data.field, _create_decoding_builder()(lib, shards)
    return ({field: next(iter(sample[field]))} for sample in (dataset.compose(stage) if stage else dataset))


def _yield_unchanged(samples):
    yield from samples


def _build_audio(lib, shards):
    return ({"flac": sample["flac"][0]} for sample in _create_decoding_builder(lib.torch_audio)(lib, shards))


def _build_soundfile_audio(lib, shards):
    """webdataset's own handler needs torchaudio."""
    import soundfile

    def decode_flac(data):
        return soundfile.read(io.BytesIO(data), dtype="float32")[0]

    return _create_decoding_builder(lib.handle_extension("flac", decode_flac))(lib, shards)


def _build_image_transform(lib, shards):
    """The most common pipeline in image training."""
    import torch

    def transform(image):
        return torch.from_numpy(np.array(image.resize((CROP_SIZE, CROP_SIZE)))).permute(2, 0, 1).float().div_(255)

    dataset = create_shuffled_dataset(lib, shards).decode("pil").to_tuple("jpg", "cls").map_tuple(transform, None)
    return create_two_worker_loader(lib, dataset.batched(64))


ROWS = [
    *(
        create_row(f'JPEG as "{mode}"', _create_decoding_builder(mode), PHOTOS, _PAX, imports=_PILLOW_IMPORTS)
        for mode in ("pil", "rgb8", "rgb", "torchrgb")
    ),
    create_row(
        'JPEG as "pil", a transform, two workers',
        _build_image_transform,
        PHOTOS,
        ("indexed", "pax"),
        imports=_PILLOW_IMPORTS,
    ),
    _create_format_row('PNG as "rgb8"', "png", _create_decoding_builder("rgb8"), 1000, imports=_PILLOW_IMPORTS),
    _create_format_row("JSON with 100 boxes", "json", _build_containers, 5000),
    _create_format_row(
        "JSON with 100 boxes, then a user's generator", "json", partial(_build_containers, stage=_yield_unchanged), 5000
    ),
    _create_format_row("JSON with 100 boxes, gzipped", "json.gz", _build_containers, 5000),
    _create_format_row("msgpack with 100 boxes", "mp", _build_containers, 5000),
    _create_format_row("npz", "npz", _build_containers, 2000),
    _create_format_row("pth, one tensor", "pth", _create_decoding_builder(), 2000),
    _create_format_row("pth, ten small tensors", "parts.pth", _build_containers, 1000),
    _create_format_row(
        "FLAC of five seconds",
        "flac",
        _build_audio,
        500,
        webdataset_build=_build_soundfile_audio,
        imports=("soundfile",),
    ),
]
