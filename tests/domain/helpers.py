"""Writes samples, and reads the part of every rank of a group in one process."""

import io
import math
import os

import numpy as np

import streamshard as ss


def write_shard(directory, samples, name="a.tar", *, indexed=True):
    path = os.path.join(directory, name)
    with ss.TarWriter(path) as writer:
        for index, sample in enumerate(samples):
            writer.write({"__key__": f"{index:04d}", **sample})
    if not indexed:
        os.unlink(path + ".ssidx")
    return path


def save_to_bytes(save, *arrays, **named_arrays):
    """Return the bytes that the numpy function `save` writes, which keep the memory order and byte order."""
    stream = io.BytesIO()
    save(stream, *arrays, **named_arrays)
    return stream.getvalue()


def create_dataset(urls, rank, group_size, *, dataset_options=None, **split_options):
    return ss.WebDataset(
        urls, domain=ss.DomainSplit(rank=rank, world_size=group_size, **split_options), **(dataset_options or {})
    )


def read_on_each_rank(urls, group_size, **split_options):
    """Return the first decoded sample of each rank."""
    rank_count = math.prod(group_size) if isinstance(group_size, tuple) else group_size
    return [next(iter(create_dataset(urls, rank, group_size, **split_options).decode())) for rank in range(rank_count)]


def assemble_parts(parts):
    """Return the global array of `parts`, which must cover each element equally often."""
    global_array = np.zeros(parts[0].global_shape, np.asarray(parts[0].data).dtype)
    coverage_counts = np.zeros(global_array.shape, int)
    for part in (part.without_halo() for part in parts):
        global_array[part.index] = np.asarray(part.data)
        coverage_counts[part.index] += 1
    assert coverage_counts.size == 0 or coverage_counts.min() == coverage_counts.max() > 0
    return global_array
