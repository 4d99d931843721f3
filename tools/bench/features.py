"""The ways to partition shards, and the stages."""

import random
from dataclasses import replace
from itertools import chain, islice, repeat
from shlex import quote

import numpy as np

from tools.bench.contenders import SHUFFLE_BUFFER_SIZE
from tools.bench.data import ARRAYS, IMAGES, TOKENS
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

_ROW_LENGTH = 2048
_UNINDEXED = ("bare",)


def _build_resampled(lib, shards):
    dataset = lib.WebDataset(shards.urls, resampled=True, shardshuffle=False).shuffle(SHUFFLE_BUFFER_SIZE)
    dataset = dataset.decode().to_tuple(*FIELDS).with_epoch(shards.data.count // 2)
    return lib.WebLoader(dataset, batch_size=BATCH_SIZE, num_workers=2)


def _build_short_epochs(lib, shards):
    dataset = lib.WebDataset(shards.urls, resampled=True, shardshuffle=False).with_epoch(100)
    return islice(chain.from_iterable(repeat(dataset)), shards.data.count // 8)


def _build_loader_map(lib, shards):
    return lib.WebLoader(create_dataset(lib, shards).decode().to_tuple(*FIELDS)).map(tuple)


def _build_sliced(lib, shards):
    return create_two_worker_loader(lib, decode_and_batch(create_shuffled_dataset(lib, shards, split="slice")))


def _build_split_by_worker(lib, shards):
    dataset = lib.DataPipeline(lib.SimpleShardList(shards.urls), lib.tarfile_to_samples(), lib.split_by_worker)
    return create_two_worker_loader(lib, decode_and_batch(lib.FluidWrapper(dataset).shuffle(SHUFFLE_BUFFER_SIZE)))


def _build_weighted_sampler(lib, shards):
    from torch.utils.data import WeightedRandomSampler

    count = shards.data.count
    return lib.WebDataset(shards.urls, sampler=WeightedRandomSampler(np.arange(count) % 10 + 1, count))


def _build_custom_shard_list(lib, shards):
    return lib.DataPipeline(lambda: ({"url": url} for url in shards.urls), lib.tarfile_to_samples())


def _build_piped(lib, shards):
    return create_dataset(lib, replace(shards, urls=[f"pipe:cat {quote(url)}" for url in shards.urls]))


def _build_skipping_handlers(lib, shards):
    """Every stage that takes a handler has one."""
    skip = {"handler": lib.warn_and_continue}
    dataset = create_shuffled_dataset(lib, shards, **skip).decode(**skip).to_tuple(shards.data.field, "cls", **skip)
    return create_two_worker_loader(lib, dataset.batched(BATCH_SIZE if shards.data.field == "txt" else 32))


def _build_field_stages(lib, shards):
    dataset = create_dataset(lib, shards).decode().rename(text="txt", label="cls").map_dict(text=str.upper)
    return dataset.to_tuple("text", "label").map_tuple(str.strip, float).batched(BATCH_SIZE)


def _build_random_map(lib, shards):
    import torch

    def augment(sample):
        return sample | {"noise": (random.random(), np.random.rand(), torch.rand(1))}

    return create_dataset(lib, shards).map(augment)


def _build_custom_collation(lib, shards):
    return (
        create_dataset(lib, shards)
        .decode()
        .to_tuple(*FIELDS)
        .batched(BATCH_SIZE, collation_fn=lambda rows: list(zip(*rows)))
    )


def _build_join(lib, shards):
    return create_dataset(lib, shards).join(shards.urls)


def _build_zip(lib, shards):
    return map(dict.__or__, create_dataset(lib, shards), create_dataset(lib, shards))


def _build_packed(lib, shards):
    return create_dataset(lib, shards).decode().packed(_ROW_LENGTH, "npy")


def _pack_in_generator(lib, shards):
    remainder = np.empty(0, np.int64)
    for sample in create_dataset(lib, shards).decode():
        remainder = np.concatenate((remainder, sample["npy"]))
        while len(remainder) >= _ROW_LENGTH:
            yield {"npy": remainder[:_ROW_LENGTH]}
            remainder = remainder[_ROW_LENGTH:]


def _build_bucketed(lib, shards):
    return chain.from_iterable(create_dataset(lib, shards).decode().bucketed(8 * _ROW_LENGTH, "npy"))


def _sort_in_generator(lib, shards):
    samples = iter(create_dataset(lib, shards).decode())
    while pool := sorted(islice(samples, 2000), key=lambda sample: len(sample["npy"])):
        yield from pool


def _build_select_files(lib, shards):
    return create_dataset(lib, shards, select_files=lambda name: not name.endswith(".json"))


ROWS = [
    create_row("Resampled, with_epoch, two workers", _build_resampled),
    create_row("Resampled, epochs of 100 samples", _build_short_epochs, expected_fraction=1 / 8),
    create_row("Sliced shards, two workers", _build_sliced, webdataset_build=_build_split_by_worker),
    create_row("A weighted sampler", _build_weighted_sampler, forms=INDEXED, webdataset_build=create_shuffled_dataset),
    create_row("A shard list of the user's", _build_custom_shard_list),
    create_row("Piped, small", _build_piped, forms=_UNINDEXED),
    create_row("Piped, images", _build_piped, IMAGES.with_copies(1), _UNINDEXED),
    create_row("select_files", _build_select_files),
    create_row("Skipping handlers, small, two workers", _build_skipping_handlers),
    create_row("Skipping handlers, images, two workers", _build_skipping_handlers, IMAGES),
    create_row("Skipping handlers, arrays, two workers", _build_skipping_handlers, ARRAYS),
    create_row("rename, map_dict and map_tuple", _build_field_stages),
    create_row("A map that draws from all three generators", _build_random_map, imports=("torch",)),
    create_row("A collation function of the user's", _build_custom_collation),
    create_row("Batches of one, then a map in the training process", _build_loader_map),
    create_row("A join", _build_join, webdataset_build=_build_zip),
    create_row("Packed tokens", _build_packed, TOKENS, expected_fraction=0.25, webdataset_build=_pack_in_generator),
    create_row("Length buckets", _build_bucketed, TOKENS, webdataset_build=_sort_in_generator),
]
