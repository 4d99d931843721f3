"""Measure the time and the peak memory until the first batch of a filtered dataset.

    python -m tools.bench.metadata DIRECTORY --samples 10e6

The shards are hard links to one shard of small samples, so they take little space. Each has its own metadata file.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from time import perf_counter, process_time

import numpy as np

import streamshard as ss

WHERE = "json.score > 0.5 AND tokens >= 32"


def create_dataset(directory, sample_count, shard_size):
    """Write shards with `sample_count` samples in all, whose metadata has random `tokens` and `json.score`."""
    import pyarrow as pa

    from streamshard.metadata.files import pack_metadata
    from streamshard.storage.store import INDEX_SUFFIX, METADATA_SUFFIX, Storage
    from streamshard.tar.manifest import update_manifests

    urls = [str(directory / f"train-{number:06d}.tar") for number in range(sample_count // shard_size)]
    keys = [f"{index:09d}" for index in range(shard_size)]
    with ss.TarWriter(urls[0]) as writer:
        for key in keys:
            writer.write({"__key__": key, "cls": 0})
    entry, rng, key_column = writer.manifest_entry, np.random.default_rng(0), pa.array(keys)
    for url in urls:
        if url != urls[0]:
            os.link(urls[0], url)
            os.link(urls[0] + INDEX_SUFFIX, url + INDEX_SUFFIX)
        tokens = rng.lognormal(5.5, 1, shard_size).astype(np.int64) + 1
        columns = {"__key__": key_column, "json.score": rng.random(shard_size).round(3), "tokens": tokens}
        Path(url + METADATA_SUFFIX).write_bytes(pack_metadata(columns, entry.digest))
    update_manifests(Storage(), dict.fromkeys(urls, entry))


def get_peak_megabytes():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def measure_first_batch(directory):
    """Return the cost of opening the dataset and reading one batch on a rank of 1,024, after torch is imported."""
    loader_type = ss.WebLoader
    initial_megabytes, start_time, start_cpu_time = get_peak_megabytes(), perf_counter(), process_time()
    dataset = ss.WebDataset(directory, where=WHERE, rank=0, world_size=1024)
    loader = loader_type(dataset.shuffle(1000).decode().to_tuple("cls"), 32)
    next(iter(loader))
    return {
        "steps": len(loader),
        "seconds": round(perf_counter() - start_time, 2),
        "cpu_seconds": round(process_time() - start_cpu_time, 2),
        "initial_megabytes": initial_megabytes,
        "peak_megabytes": get_peak_megabytes(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the dataset's directory; an existing one is measured as it is")
    parser.add_argument("--samples", type=float, default=1e6)
    parser.add_argument("--shard-size", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.directory.exists():
        print(json.dumps(measure_first_batch(arguments.directory)))
        return
    create_dataset(arguments.directory, int(arguments.samples), arguments.shard_size)
    # The peak memory of this process includes the writing.
    subprocess.run([sys.executable, "-m", __spec__.name, arguments.directory], check=True)


if __name__ == "__main__":
    main()
