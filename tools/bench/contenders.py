"""The fastest known way to run each workload with each library."""

import io
import mmap
import tempfile
from dataclasses import dataclass
from functools import partial

import numpy as np
import orjson

from tools.bench.consumer import time_epoch
from tools.bench.data import Data
from tools.bench.rows import Entry

CROP_SIZE, RESIZE_SIZE = 224, 256
SHUFFLE_BUFFER_SIZE = 1000
WEBDATASET_SECONDS = 2.5
"""The time limit for webdataset, whose full epochs would take minutes."""


@dataclass(frozen=True)
class Workload:
    """Without workers, samples are yielded one at a time as dicts. With workers, they are batches of `fields`."""

    data: Data
    worker_count: int = 0
    decode: bool = False
    shuffle: bool = False

    @property
    def fields(self):
        return ("txt", "cls", "json") if self.data.field == "txt" else (self.data.field, "cls")

    @property
    def batch_size(self):
        return {"txt": 256, "jpg": 64, "npy": 32}[self.data.field]

    @property
    def resizes(self):
        return self.decode and self.data.field == "jpg"


def build_streamshard(workload, shards, **options):
    import streamshard as ss

    dataset = ss.WebDataset(shards.urls, shardshuffle=workload.shuffle, storage_options=shards.options)
    if workload.shuffle:
        dataset = dataset.shuffle(SHUFFLE_BUFFER_SIZE)
    if workload.decode:
        handlers = [ss.ImageDecoder(CROP_SIZE, resize=RESIZE_SIZE)] if workload.resizes else []
        dataset = dataset.decode(*handlers)
    if not workload.worker_count:
        return dataset
    return ss.WebLoader(
        dataset.to_tuple(*workload.fields), batch_size=workload.batch_size, num_workers=workload.worker_count, **options
    )


def build_webdataset(workload, shards):
    import webdataset as wds

    dataset = wds.WebDataset(shards.presigned_urls, shardshuffle=100 if workload.shuffle else False)
    if workload.shuffle:
        dataset = dataset.shuffle(SHUFFLE_BUFFER_SIZE)
    if workload.decode:
        handlers = [wds.handle_extension("jpg", _decode_with_pillow)] if workload.resizes else []
        dataset = dataset.decode(*handlers)
    if not workload.worker_count:
        return dataset
    return wds.WebLoader(
        dataset.to_tuple(*workload.fields).batched(workload.batch_size),
        batch_size=None,
        num_workers=workload.worker_count,
    )


def build_spdl(workload, shards, mapped):
    """SPDL parses either a file object or a buffer. With `mapped` it gets a memory-mapped file, the fastest buffer."""
    from spdl.io import iter_tarfile

    def read_samples(paths):
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                source = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)) if mapped else file
                sample, current_key = None, None
                for name, value in iter_tarfile(source):
                    key, _, field = name.partition(".")
                    if key != current_key:
                        if sample:
                            yield sample
                        sample, current_key = {"__key__": key}, key
                    # Collation copies arrays, so they need no copy here.
                    sample[field] = value if workload.decode and field == "npy" else bytes(value)
                yield sample

    if not workload.worker_count:
        return read_samples(shards.urls)
    return _create_torch_loader(workload, lambda worker: read_samples(shards.urls[worker :: workload.worker_count]))


def build_litdata(workload, shards, batch_decode):
    import litdata as ld
    from torch.utils.data import DataLoader

    with tempfile.TemporaryDirectory() as cache:
        remote = {}
        if options := shards.options:
            # Its fastest downloader expects TLS, and has no public setting for a server without.
            ld.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
            keys = {"aws_access_key_id": options["key"], "aws_secret_access_key": options["secret"]}
            remote = {"cache_dir": cache, "storage_options": {"endpoint_url": options["endpoint_url"], **keys}}
        dataset = ld.StreamingDataset(shards.directory, shuffle=workload.shuffle, batch_decode=batch_decode, **remote)
        if not workload.worker_count:
            yield from dataset
            return
        # StreamingDataLoader would only add state tracking.
        yield from DataLoader(
            dataset, workload.batch_size, num_workers=workload.worker_count, collate_fn=partial(_collate, workload)
        )


def build_dali(workload, shards, **options):
    """DALI's workers are threads. By default it memory-maps the shards, and returns views of them."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=workload.batch_size, num_threads=workload.worker_count, device_id=None)
    def define_pipeline():
        indexes = [f"{url}.idx" for url in shards.urls]
        value, label = fn.readers.webdataset(
            paths=shards.urls, index_paths=indexes, ext=list(workload.fields), **options
        )
        if workload.resizes:
            shape = fn.peek_image_shape(value, dtype=types.FLOAT)
            side = fn.reductions.min(shape[:2]) * CROP_SIZE / RESIZE_SIZE
            value = fn.decoders.image_crop(value, crop_h=side, crop_w=side)
            value = fn.resize(value, size=(CROP_SIZE, CROP_SIZE), antialias=True)
        elif workload.decode:
            value = fn.decoders.numpy(value)
        return value, label

    pipeline = define_pipeline()
    pipeline.build()
    # The reader is infinite, and pads the last batch from the next epoch.
    for remaining_count in range(shards.data.count, 0, -workload.batch_size):
        values, labels = pipeline.run()
        yield [values[n] for n in range(min(remaining_count, workload.batch_size))], labels


def create_entry(name, workload, **overrides):
    """Return the entry of the contender `name` for `workload`. `overrides` are further fields of `Entry`."""
    spdl_imports = _SPDL_IMPORTS + _TORCH_IMPORTS if workload.worker_count else _SPDL_IMPORTS
    build, form, imports = {
        "streamshard": (build_streamshard, "indexed", _STREAMSHARD_IMPORTS),
        "streamshard bare": (build_streamshard, "bare", _STREAMSHARD_IMPORTS),
        "streamshard PAX": (build_streamshard, "pax", _STREAMSHARD_IMPORTS),
        "webdataset": (build_webdataset, "pax", ("webdataset", "PIL.JpegImagePlugin")),
        "spdl": (partial(build_spdl, mapped=False), "bare", spdl_imports),
        "spdl mmap": (partial(build_spdl, mapped=True), "bare", spdl_imports),
        "spdl mmap PAX": (partial(build_spdl, mapped=True), "pax", _SPDL_IMPORTS),
        "litdata": (partial(build_litdata, batch_decode=0), "litdata", _LITDATA_IMPORTS),
        "litdata windows": (partial(build_litdata, batch_decode="auto"), "litdata", _LITDATA_IMPORTS),
        "dali": (build_dali, "dali", ("nvidia.dali",)),
        "dali unmapped": (partial(build_dali, dont_use_mmap=True), "dali", ("nvidia.dali",)),
    }[name]
    limit_option = {"time_limit": WEBDATASET_SECONDS} if name == "webdataset" else {}
    if name.startswith("streamshard") and overrides.get("server") == "s3":
        imports += ("s3fs",)
    measure = partial(time_epoch, partial(build, workload), **limit_option)
    return Entry(name, measure, workload.data, **{"form": form, "imports": imports} | overrides)


_STREAMSHARD_IMPORTS = ("streamshard.api", "streamshard.torch_free_api", "streamshard.codecs.image_decoder")
_TORCH_IMPORTS = ("torch.utils.data",)
_SPDL_IMPORTS = ("spdl.io",)
_LITDATA_IMPORTS = ("litdata", "torchvision.io", "torchvision.transforms.v2.functional", "obstore", "boto3")


def _create_torch_loader(workload, read_worker_samples):
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Samples(IterableDataset):
        def __iter__(self):
            return read_worker_samples(get_worker_info().id)

    return DataLoader(
        Samples(), workload.batch_size, num_workers=workload.worker_count, collate_fn=partial(_collate, workload)
    )


def _collate(workload, samples):
    """Collate for peers that leave decoding to the user, with the fastest decoders. Tensors go to shared memory."""
    from torch.utils.data import default_collate

    columns = [[sample[field] for sample in samples] for field in workload.fields]
    if workload.decode:
        columns = [list(map(_DECODERS[field], column)) for field, column in zip(workload.fields, columns)]
    return tuple(default_collate(column) if hasattr(column[0], "shape") else column for column in columns)


def compute_center_crop(height, width):
    """Return (top, left, side) of the box that survives a resize to RESIZE_SIZE and a center crop to CROP_SIZE.

    Cropping before resizing saves work.
    """
    side = round(min(height, width) * CROP_SIZE / RESIZE_SIZE)
    return (height - side) // 2, (width - side) // 2, side


def _decode_with_pillow(data):
    from PIL import Image

    image = Image.open(io.BytesIO(data)).convert("RGB")
    top, left, side = compute_center_crop(image.height, image.width)
    return np.asarray(image.resize((CROP_SIZE, CROP_SIZE), Image.BILINEAR, (left, top, left + side, top + side)))


def _decode_with_torchvision(data):
    import torch
    from torchvision.io import decode_jpeg
    from torchvision.transforms.v2.functional import resized_crop

    image = decode_jpeg(torch.frombuffer(data, dtype=torch.uint8))
    top, left, side = compute_center_crop(*image.shape[1:])
    return resized_crop(image, top, left, side, side, [CROP_SIZE, CROP_SIZE], antialias=True)


def _decode_npy(data):
    """Decode without parsing the header, which favors the peers: real user code would have to parse it."""
    import torch

    return torch.frombuffer(data, dtype=torch.float32, offset=128).view(256, 256)


_DECODERS = {"txt": bytes.decode, "cls": int, "json": orjson.loads, "npy": _decode_npy, "jpg": _decode_with_torchvision}
