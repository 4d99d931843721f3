"""Pipelines and rows that run the same code under streamshard and webdataset. `lib` is one of the two modules."""

from functools import partial
from importlib import import_module

from tools.bench.consumer import time_epoch
from tools.bench.contenders import SHUFFLE_BUFFER_SIZE, WEBDATASET_SECONDS
from tools.bench.data import SMALL
from tools.bench.rows import Entry, Row, Target

RECORDS = SMALL.with_copies(1)
FIELDS = ("txt", "cls", "json")
BATCH_SIZE = 256
NAMES_BY_FORM = {"indexed": "streamshard", "bare": "streamshard bare", "pax": "streamshard PAX", "gz": "streamshard"}
INDEXED = ("indexed",)


def create_dataset(lib, shards, **options):
    return lib.WebDataset(shards.urls, shardshuffle=False, **options)


def create_shuffled_dataset(lib, shards, **options):
    return lib.WebDataset(shards.urls, shardshuffle=100, **options).shuffle(SHUFFLE_BUFFER_SIZE)


def decode_and_batch(dataset):
    return dataset.decode().to_tuple(*FIELDS).batched(BATCH_SIZE)


def create_two_worker_loader(lib, dataset):
    return lib.WebLoader(dataset, batch_size=None, num_workers=2)


def create_row(
    name,
    build,
    data=RECORDS,
    forms=("indexed", "bare"),
    *,
    expected_fraction=1.0,
    cold=False,
    webdataset_build=None,
    imports=(),
):
    """Return a row that times one epoch of `build(lib, shards)` with each library.

    `expected_fraction` is the fraction of the samples that the epoch must yield. `webdataset_build` replaces `build`
    for webdataset where it lacks the feature.
    """

    def create_library_entry(name, build, library, form, time_limit):
        measure = partial(
            time_epoch,
            lambda shards: build(import_module(library), shards),
            time_limit=time_limit,
            expected_fraction=expected_fraction,
        )
        library_imports = (
            ("webdataset",) if library == "webdataset" else ("streamshard.api", "streamshard.torch_free_api")
        )
        return Entry(name, measure, data, form, library_imports + imports, cold=cold)

    streamshard_entries = [create_library_entry(NAMES_BY_FORM[form], build, "streamshard", form, 5) for form in forms]
    peer = create_library_entry(
        "webdataset", webdataset_build or build, "webdataset", "pax-gz" if "gz" in forms else "pax", WEBDATASET_SECONDS
    )
    return Row(name, [*streamshard_entries, peer], [Target(entry.name, peer.name, 1) for entry in streamshard_entries])
