"""One rank's read of a 1 GB sample under a domain split, compared with zarr and tensorstore reading the same rows.

    python -m tools.bench.domain [--megabytes 1024] [--repeats 15]

The files are local and in the page cache. Each figure comes from a fresh process and is the median of its reads; each
read reopens the data. The peers read an uncompressed zarr array, and the best of their chunk sizes counts.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from operator import itemgetter
from pathlib import Path

import numpy as np

from tools.bench.environments import BENCH_DIRECTORY, ROOT, UnavailableError, get_child_environment, get_interpreter

PEERS = ["zarr==3.5.0", "tensorstore==0.1.87"]
COLUMN_COUNT = 4
CHUNK_MEGABYTES = (2, 32)
GROUP_SIZES = (2, 4, 8)
_SECONDS = itemgetter("seconds")


def create_rows(start, stop):
    return np.arange(start * COLUMN_COUNT, stop * COLUMN_COUNT, dtype=np.int32).reshape(-1, COLUMN_COUNT)


def write_tar(directory, row_count):
    import streamshard as ss

    for name, count in (("sample", row_count), ("small", 4096)):
        with ss.TarWriter(f"{directory}/{name}.tar") as writer:
            writer.write({"__key__": "0", "x.npy": create_rows(0, count)})


def write_zarr(directory, row_count):
    import zarr

    for megabytes in CHUNK_MEGABYTES:
        for name, count in (("sample", row_count), ("small", 4096)):
            chunks = (min((megabytes << 20) // (4 * COLUMN_COUNT), count), COLUMN_COUNT)
            zarr.create_array(
                f"{directory}/{name}-{megabytes}", data=create_rows(0, count), chunks=chunks, compressors=None
            )


def read_split(path, rank, group_size):
    import streamshard as ss

    (sample,) = ss.WebDataset(f"{path}.tar", domain=ss.DomainSplit(rank=rank, world_size=group_size))
    return sample["x.npy"].data


def read_unsplit(path, rank, group_size):
    import streamshard as ss

    (sample,) = ss.WebDataset(f"{path}.tar").decode()
    return sample["x.npy"]


def compute_local_rows(row_count, rank, group_size):
    length = -(-row_count // group_size)
    return slice(rank * length, min((rank + 1) * length, row_count))


def read_zarr(path, rank, group_size):
    import zarr

    array = zarr.open_array(path, mode="r")
    return array[compute_local_rows(array.shape[0], rank, group_size)]


def read_tensorstore(path, rank, group_size):
    import tensorstore

    array = tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": path}}, read=True).result()
    return array[compute_local_rows(array.shape[0], rank, group_size)].read().result()


def read_memory_bytes(field):
    return next(
        int(line.split()[1]) << 10 for line in Path("/proc/self/status").read_text().split("\n") if field in line
    )


def measure_reader(reader, directory, suffix, row_count, group_size, repeats):
    """Return the median seconds of the middle rank's read, and the growth of peak memory over the size of its part."""
    read, rank = globals()[reader], group_size // 2
    read(f"{directory}/small{suffix}", rank, group_size)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak RSS to the current RSS.
    before, seconds = read_memory_bytes("VmRSS"), []
    for _ in range(repeats):
        part = None
        started = time.perf_counter()
        part = read(f"{directory}/sample{suffix}", rank, group_size)
        seconds.append(time.perf_counter() - started)
    growth, local_rows = read_memory_bytes("VmHWM") - before, compute_local_rows(row_count, rank, group_size)
    if not np.array_equal(part, create_rows(local_rows.start, local_rows.stop)):
        raise AssertionError(f"{reader} returned the wrong rows")
    return {"seconds": statistics.median(seconds), "memory": growth / part.nbytes}


def call_in_interpreter(interpreter, function, *arguments):
    command = [interpreter, "-m", "tools.bench.domain", "--call", json.dumps([function.__name__, *arguments])]
    return json.loads(
        subprocess.run(command, cwd=ROOT, env=get_child_environment(), stdout=subprocess.PIPE, check=True).stdout
    )


def run_benchmark(megabytes=1024, repeats=15):
    """Return the results of `measure_reader` by contender and group size."""
    row_count = (megabytes << 20) // (4 * COLUMN_COUNT)
    try:
        peer_interpreter = get_interpreter("arrays", PEERS)
    except UnavailableError as error:
        print(error, file=sys.stderr)
        peer_interpreter = None
    BENCH_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BENCH_DIRECTORY) as directory:

        def measure_best(interpreter, reader, group_size, suffixes=("",)):
            runs = [
                call_in_interpreter(
                    interpreter, measure_reader, reader.__name__, directory, suffix, row_count, group_size, repeats
                )
                for suffix in suffixes
            ]
            return min(runs, key=_SECONDS)

        call_in_interpreter(sys.executable, write_tar, directory, row_count)
        if peer_interpreter:
            call_in_interpreter(peer_interpreter, write_zarr, directory, row_count)
        subprocess.run(["sync", "--file-system", directory], check=True)
        # The group sizes alternate, because they are compared with each other and the machine's speed may drift.
        rounds = [
            {group_size: measure_best(sys.executable, read_split, group_size) for group_size in (1, *GROUP_SIZES)}
            for _ in range(3)
        ]
        results = {
            "streamshard, no domain split": {1: measure_best(sys.executable, read_unsplit, 1)},
            "streamshard": {
                group_size: sorted((figures[group_size] for figures in rounds), key=_SECONDS)[1]
                for group_size in rounds[0]
            },
        }
        chunk_suffixes = [f"-{megabytes}" for megabytes in CHUNK_MEGABYTES]
        if peer_interpreter:
            for name, reader in (("zarr", read_zarr), ("tensorstore", read_tensorstore)):
                results[name] = {
                    group_size: measure_best(peer_interpreter, reader, group_size, chunk_suffixes)
                    for group_size in GROUP_SIZES
                }
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        name, *arguments = json.loads(options.call)
        print(json.dumps(globals()[name](*arguments)))
        return
    results = run_benchmark(options.megabytes, options.repeats)
    streamshard_figures = results["streamshard"]
    print("| Reader | Ranks | ms | Peak memory over the part | Speed over our whole read | Time over ours |")
    print("|---|---|---|---|---|---|")
    for name, figures_by_group_size in results.items():
        for group_size, figures in figures_by_group_size.items():
            seconds = figures["seconds"]
            speedup = streamshard_figures[1]["seconds"] / seconds
            relative_time = seconds / streamshard_figures[group_size]["seconds"]
            print(
                f"| {name} | {group_size} | {1000 * seconds:.0f} | {figures['memory']:.2f} | "
                f"{speedup:.1f} | {relative_time:.2f} |"
            )


if __name__ == "__main__":
    main()
