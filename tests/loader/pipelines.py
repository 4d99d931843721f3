"""One pipeline of each kind, for the tests of resume and of stored states."""

import random
from typing import NamedTuple

import numpy as np
import torch

import streamshard as ss
from tests.shards import write_shards

SIZES = (23, 4, 0, 37, 11, 1, 19)
SHARD_FORMATS = {"indexed": {}, "unindexed": {"indexed": False}, "gzip": {"suffix": ".tar.gz"}}


class Shards(NamedTuple):
    urls: list
    rank: int | None = None
    world_size: int | None = None

    def select(self, start, stop):
        return self._replace(urls=self.urls[start:stop])


def write_all_formats(directory):
    return {name: write_shards(directory / name, SIZES, **options) for name, options in SHARD_FORMATS.items()}


def add_noise(sample):
    return {**sample, "noise": random.random() + float(np.random.rand()) + float(torch.rand(()))}


def is_not_multiple_of_three(sample):
    return int(sample["cls"]) % 3 != 0


def fail_on_multiple_of_seven(sample):
    if int(sample["cls"]) % 7 == 0:
        raise ValueError("seven")
    return sample


def swap_pairs(samples):
    for first in samples:
        second = next(samples, None)
        yield from (first,) if second is None else (second, first) if random.random() < 0.5 else (first, second)


def add_batch_noise(batch):
    return {**batch, "mix": np.full(len(batch["cls"]), random.random())}


def duplicate(sample):
    return [sample, sample]


def get_tokens(sample):
    return [sample["cls"]] * (sample["cls"] % 5 + 1)


def get_length(sample):
    return sample["cls"] % 9 + 1


def open_shards(shards, **options):
    return ss.WebDataset(shards.urls, seed=3, rank=shards.rank, world_size=shards.world_size, **options)


def open_shuffled(shards, **options):
    return open_shards(shards, **options).shuffle(20).decode()


def create_mix(shards, stop):
    return ss.RandomMix([open_shuffled(shards.select(0, 3)), open_shuffled(shards.select(3, None))], [1, 2], stop=stop)


def create_loader(dataset, batch_size=8, *, extra_batch_size=0, **options):
    return ss.WebLoader(dataset, batch_size=batch_size and batch_size + extra_batch_size, **options)


PIPELINES = {
    "plain": lambda shards, **kw: create_loader(open_shards(shards).decode(), **kw),
    "shuffled": lambda shards, **kw: create_loader(open_shuffled(shards), **kw),
    "buffer only": lambda shards, **kw: create_loader(open_shuffled(shards, shardshuffle=False), **kw),
    "growing buffer": lambda shards, **kw: create_loader(
        open_shards(shards, shardshuffle=False).shuffle(30, initial=4).decode(), **kw
    ),
    "capped buffer": lambda shards, **kw: create_loader(
        open_shards(shards, shardshuffle=False).shuffle(30, max_bytes=1500).decode(), **kw
    ),
    "two buffers": lambda shards, **kw: create_loader(open_shuffled(shards).shuffle(7), **kw),
    "augmented": lambda shards, **kw: create_loader(
        open_shards(shards).decode().map(add_noise).shuffle(20).map(add_noise), **kw
    ),
    "filter, then buffer": lambda shards, **kw: create_loader(
        open_shards(shards).select(is_not_multiple_of_three).shuffle(20).decode(), **kw
    ),
    "buffer, then filter": lambda shards, **kw: create_loader(
        open_shuffled(shards).select(is_not_multiple_of_three).rsample(0.8), **kw
    ),
    "skipping": lambda shards, **kw: create_loader(
        open_shuffled(shards).map(fail_on_multiple_of_seven, handler=ss.ignore_and_continue), **kw
    ),
    "own batches": lambda shards, **kw: create_loader(
        open_shuffled(shards).batched(8).map(add_batch_noise), None, **kw
    ),
    "full batches": lambda shards, **kw: create_loader(open_shuffled(shards), drop_last=True, **kw),
    "padded": lambda shards, **kw: create_loader(open_shuffled(shards), tail="pad", **kw),
    "unbatched": lambda shards, **kw: create_loader(open_shuffled(shards).slice(12), None, **kw),
    "rebatched": lambda shards, **kw: create_loader(open_shuffled(shards).map(add_noise), **kw).rebatch(10, buffer=25),
    "rebatched by stages": lambda shards, **kw: (
        create_loader(open_shuffled(shards).select(is_not_multiple_of_three).batched(8), None, **kw)
        .unbatched()
        .shuffle(25)
        .batched(6)
    ),
    "rebatched after a map": lambda shards, **kw: create_loader(
        open_shuffled(shards).batched(8).map(add_batch_noise), None, **kw
    ).rebatch(9, 20),
    "stages after the loader": lambda shards, **kw: (
        create_loader(open_shuffled(shards), **kw).unbatched().select(is_not_multiple_of_three).batched(7)
    ),
    "whole shards": lambda shards, **kw: create_loader(open_shuffled(shards, split="shard"), **kw),
    "sliced": lambda shards, **kw: create_loader(open_shuffled(shards, split="slice"), **kw),
    "resampled": lambda shards, **kw: create_loader(open_shuffled(shards, resampled=True).with_epoch(45), **kw),
    "resampled, filtered": lambda shards, **kw: create_loader(
        open_shuffled(shards, resampled=True).select(is_not_multiple_of_three).batched(8).with_epoch(6), None, **kw
    ),
    "resampled, rebatched": lambda shards, **kw: (
        create_loader(open_shuffled(shards, resampled=True), **kw).rebatch(8, 20).with_epoch(9)
    ),
    "bounded": lambda shards, **kw: create_loader(open_shuffled(shards).with_epoch(70), **kw),
    "bounded batches": lambda shards, **kw: create_loader(open_shuffled(shards).batched(8).with_epoch(9), None, **kw),
    "bounded in order": lambda shards, **kw: create_loader(open_shards(shards).decode().with_epoch(70), **kw),
    "bounded loader": lambda shards, **kw: create_loader(open_shuffled(shards), **kw).with_epoch(15),
    "bounded loader in order": lambda shards, **kw: create_loader(open_shards(shards).decode(), **kw).with_epoch(15),
    "repeated": lambda shards, **kw: create_loader(open_shuffled(shards).batched(16).repeat(2), None, **kw),
    "generator": lambda shards, **kw: create_loader(open_shuffled(shards).compose(swap_pairs), **kw),
    "flat map": lambda shards, **kw: create_loader(open_shuffled(shards).flat_map(duplicate).map(add_noise), 16, **kw),
    "buckets": lambda shards, **kw: create_loader(open_shuffled(shards).bucketed(60, get_length, pool=20), None, **kw),
    "packed": lambda shards, **kw: create_loader(
        open_shuffled(shards).flat_map(lambda s: [get_tokens(s)]).packed(8, eos=0), 4, **kw
    ),
    "mixed": lambda shards, **kw: create_loader(
        ss.RandomMix([open_shuffled(shards.select(0, 3)), open_shuffled(shards.select(3, None))], [1, 2], longest=True),
        **kw,
    ),
    "list style": lambda shards, **kw: create_loader(
        ss.DataPipeline(
            ss.SimpleShardList(shards.urls),
            ss.shuffle(9),
            swap_pairs,
            ss.split_by_worker,
            ss.tarfile_to_samples(),
            ss.decode(),
        ),
        **kw,
    ),
    "filtered mix": lambda shards, **kw: create_loader(create_mix(shards, "all").rsample(0.7).map(add_noise), **kw),
    "infinite mix": lambda shards, **kw: create_loader(create_mix(shards, "never"), **kw).with_epoch(14),
    "packed mix": lambda shards, **kw: create_loader(
        create_mix(shards, "all").shuffle(6).map(get_tokens).packed(8, eos=0).shuffle(4), 4, **kw
    ),
    "nested repeat": lambda shards, **kw: create_loader(
        ss.DataPipeline(open_shuffled(shards).repeat(2), ss.shuffle(5), ss.rsample(0.6)), **kw
    ),
    "resampled shard count": lambda shards, **kw: create_loader(
        ss.DataPipeline(
            ss.ResampledShards(shards.urls, 5, seed=3), ss.tarfile_to_samples(), ss.shuffle(9), ss.decode()
        ),
        **kw,
    ),
}
REPLAYED = ["generator", "list style"]
