"""Small datasets for the tests. Sample n has the key "%06d" % n, and n in its cls, txt and json."""

import os

import streamshard as ss

UNEVEN_SIZES = (131, 7, 0, 260, 58, 1, 184)


def create_numbered_sample(n):
    return {"__key__": f"{n:06d}", "cls": n, "txt": f"text {n}", "json": {"n": n}}


def write_shards(directory, sizes=UNEVEN_SIZES, *, indexed=True, suffix=".tar", sample_factory=create_numbered_sample):
    """Write one shard for each of `sizes`, with the samples 0, 1, 2 and so on, and return their paths."""
    paths, first_label = [], 0
    for shard_index, size in enumerate(sizes):
        paths.append(os.path.join(directory, f"part-{shard_index:03d}{suffix}"))
        with ss.TarWriter(paths[-1]) as writer:
            for n in range(first_label, first_label + size):
                writer.write(sample_factory(n))
        first_label += size
        if not indexed and suffix == ".tar":
            os.unlink(paths[-1] + ".ssidx")
    return paths


def get_labels(batch):
    """Return the labels of a batch of dicts, or of tuples that start with cls."""
    column = batch["cls"] if isinstance(batch, dict) else batch[0]
    return [int(n) for n in column]


def collect_batches(loader):
    """Return the labels of each batch of one epoch."""
    return [get_labels(batch) for batch in loader]


def flatten(lists):
    return [item for inner in lists for item in inner]


def collect_labels(dataset):
    """Return the label of each sample of one epoch."""
    return [int(sample["cls"]) for sample in dataset]
