"""Every interface, and inputs that the code was not tuned for."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from tools.bench import samples
from tools.bench.contenders import SHUFFLE_BUFFER_SIZE
from tools.bench.data import IMAGES, ZIPPED, ZIPPED_IMAGES, Data
from tools.bench.pipelines import (
    BATCH_SIZE,
    FIELDS,
    INDEXED,
    create_dataset,
    create_row,
    create_shuffled_dataset,
    create_two_worker_loader,
    decode_and_batch,
)

_ALL_FORMS = ("indexed", "bare", "pax")


def _build_chained(lib, shards):
    return create_two_worker_loader(lib, decode_and_batch(create_shuffled_dataset(lib, shards)))


def _build_stage_list(lib, shards):
    urls = [lib.SimpleShardList(shards.urls), lib.shuffle(100), lib.split_by_node, lib.split_by_worker]
    stages = [lib.shuffle(SHUFFLE_BUFFER_SIZE), lib.decode(), lib.to_tuple(*FIELDS), lib.batched(BATCH_SIZE)]
    return create_two_worker_loader(lib, lib.DataPipeline(*urls, lib.tarfile_to_samples(), *stages))


def _build_torch_loader(lib, shards):
    from torch.utils.data import DataLoader

    return DataLoader(create_shuffled_dataset(lib, shards).decode().to_tuple(*FIELDS), BATCH_SIZE, num_workers=2)


def _build_indexed_torch_loader(lib, shards):
    from torch.utils.data import DataLoader

    decoder = lib.Decoder([])
    dataset = lib.IndexedDataset(shards.urls, lambda sample: itemgetter(*FIELDS)(decoder(sample)))
    return DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=2, multiprocessing_context="fork")


def _build_random_access(lib, shards):
    dataset = lib.IndexedDataset(shards.urls)
    return map(dataset.__getitem__, np.random.default_rng(0).permutation(len(dataset)).tolist())


def _create_builder_with_stage(stage):
    """Return a builder of the chained pipeline with the user-defined `stage` before decoding."""
    return lambda lib, shards: create_two_worker_loader(
        lib, decode_and_batch(stage(create_shuffled_dataset(lib, shards)))
    )


def _uppercase_text(sample):
    sample["txt"] = sample["txt"].upper()
    return sample


class _UppercaseText:
    """A callable object, as most transforms are."""

    def __call__(self, sample):
        return _uppercase_text(sample)


def _uppercase_samples(source):
    for sample in source:
        yield _uppercase_text(sample)


def _is_even(sample):
    return int(sample["cls"]) % 2 == 0


def _build_mix(lib, shards):
    halves = [create_shuffled_dataset(lib, replace(shards, urls=shards.urls[first::2])) for first in range(2)]
    return lib.RandomMix(halves, [0.7, 0.3], longest=True)


ROWS = [
    create_row("Chained style, two workers", _build_chained, forms=_ALL_FORMS),
    create_row("List style, two workers", _build_stage_list),
    create_row("Stock DataLoader, two workers", _build_torch_loader),
    # webdataset has no random access, so its shuffled stream is the comparison.
    create_row(
        "IndexedDataset, stock DataLoader, two workers",
        _build_indexed_torch_loader,
        forms=INDEXED,
        webdataset_build=_build_torch_loader,
    ),
    create_row(
        "IndexedDataset, one sample at a time",
        _build_random_access,
        forms=INDEXED,
        webdataset_build=create_shuffled_dataset,
    ),
    create_row("A user's map, two workers", _create_builder_with_stage(lambda dataset: dataset.map(_uppercase_text))),
    create_row(
        "A user's callable object, two workers",
        _create_builder_with_stage(lambda dataset: dataset.map(_UppercaseText())),
    ),
    create_row(
        "A user's generator, two workers",
        _create_builder_with_stage(lambda dataset: dataset.compose(_uppercase_samples)),
    ),
    create_row(
        "A filter that keeps half, two workers",
        _create_builder_with_stage(lambda dataset: dataset.select(_is_even)),
        expected_fraction=0.5,
    ),
    create_row(
        "Unbatched loader, two workers",
        lambda lib, shards: create_two_worker_loader(lib, create_shuffled_dataset(lib, shards).decode()),
    ),
    create_row(
        "Loader, then unbatched, shuffle and batched",
        lambda lib, shards: _build_chained(lib, shards).unbatched().shuffle(SHUFFLE_BUFFER_SIZE).batched(BATCH_SIZE),
    ),
    create_row("Mix of two datasets", _build_mix),
    create_row("Shuffle on bare shards", create_shuffled_dataset, forms=("bare", "pax")),
    create_row(
        "20 fields", create_dataset, Data("fields", samples.create_twenty_field_sample, "txt", 4, 2500, 5), _ALL_FORMS
    ),
    create_row(
        "Fields that vary",
        create_dataset,
        Data("varying", samples.create_varying_field_sample, "txt", 4, 5000, 8),
        _ALL_FORMS,
    ),
    create_row(
        "Keys of 295 characters",
        create_dataset,
        Data("keys", samples.create_long_key_sample, "txt", 4, 5000, 6),
        _ALL_FORMS,
    ),
    create_row(
        "100-byte samples",
        create_dataset,
        Data("bytes", samples.create_hundred_byte_sample, "txt", 4, 25_000, 6),
        _ALL_FORMS,
    ),
    create_row("100 MB samples", create_dataset, Data("blobs", samples.create_blob_sample, "bin", 2, 3, 4), _ALL_FORMS),
    create_row(
        "One huge shard, shuffled",
        create_shuffled_dataset,
        Data("huge", samples.create_small_sample, "txt", 1, 400_000),
        _ALL_FORMS,
    ),
    create_row("100,000 tiny shards", create_dataset, Data("tiny", samples.create_small_sample, "txt", 5000, 2, 20)),
    create_row("Cold page cache, small, shuffled", create_shuffled_dataset, cold=True),
    create_row("Cold page cache, images, shuffled", create_shuffled_dataset, IMAGES.with_copies(1), cold=True),
    create_row(".tar.gz, small", create_dataset, ZIPPED, ("gz",)),
    create_row(".tar.gz, images", create_dataset, ZIPPED_IMAGES, ("gz",)),
]
