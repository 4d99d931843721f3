"""A substitute for the training loop: it times an epoch, reads from every page of the data, and checks the count."""

from itertools import chain, islice
from operator import itemgetter
from time import perf_counter

import numpy as np

from tools.bench.rows import RATE

_PAGE_SIZE = 4096


def time_epoch(build, shards, time_limit=15.0, expected_fraction=1.0):
    """Time `build(shards)` and one iteration over its result, which must yield `expected_fraction` of the samples.

    Items are samples as dicts, or batches whose first column is the main field. After `time_limit` seconds the
    iteration stops, and the rate up to then is returned.
    """
    field, sample_count, chunk_size = shards.data.field, 0, 1
    start = perf_counter()
    items = iter(build(shards))
    first = next(items)
    consume, items = _create_consumer(first, field), chain([first], items)
    del first
    # Reading the clock after each small sample would add a tenth to the measured time.
    while consumed_count := consume(islice(items, chunk_size)):
        sample_count, chunk_size = sample_count + consumed_count, min(2 * chunk_size, 256)
        if (seconds := perf_counter() - start) > time_limit:
            return {RATE: sample_count / seconds, "cut": True}
    seconds = perf_counter() - start
    if sample_count != shards.data.count * expected_fraction:
        raise RuntimeError(
            f"The epoch had {sample_count:,} samples instead of {shards.data.count * expected_fraction:,.0f}."
        )
    return {RATE: sample_count / seconds}


def _create_consumer(first, field):
    """Return a function that reads items of the same type as `first`, and returns their sample count."""
    if isinstance(first, dict):
        read = _create_page_reader(first[field])
        return lambda samples: len(list(map(read, map(itemgetter(field), samples))))
    if hasattr(first[0], "shape"):
        return _consume_array_batches
    read = _create_page_reader(first[0][0])
    return lambda batches: sum(len(list(map(read, batch[0]))) for batch in batches)


def _consume_array_batches(batches):
    sample_count = 0
    for batch in batches:
        _read_array(batch[0])
        sample_count += len(batch[0])
    return sample_count


def _create_page_reader(value):
    return itemgetter(slice(None, None, _PAGE_SIZE)) if isinstance(value, (bytes, str)) else _read_array


def _read_array(value):
    array = np.asarray(value)
    return array.reshape(-1)[:: _PAGE_SIZE // array.itemsize].tobytes()
