"""Benchmarks of writing and indexing against peers, and of how writing scales.

    python -m tools.bench.write

Each measurement runs in a fresh process, and the best of several counts, except in scaling. Library calls are timed
after their imports, and commands from start to exit.
"""

import argparse
import importlib.util
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import types
from functools import partial
from pathlib import Path

from tools.bench.environments import ROOT, get_interpreter

# Without its dependencies, which hold numpy back to a release with no build for this Python.
_MDS = ["--no-deps", "mosaicml-streaming==0.13.0", "Brotli", "python-snappy", "cramjam", "zstd", "catalogue"]
COMMAND = [sys.executable, "-m", "streamshard"]
SHARD_SAMPLES = 25_000
_CONTROLS = {"function": "dd", "table": "dd", "shards": "cp", "folder": "GNU tar"}
_USAGE_FORMAT = (
    "{seconds:.2f} s ({user:.2f} user, {system:.2f} system), {read:,.0f} MB from disk, {megabytes:,.0f} MB peak"
)
_WORDS = "the quick brown fox jumps over the lazy dog " * 8


def create_fields(number):
    """Return the fields of a record of about 250 bytes."""
    return {"txt": _WORDS[: 150 + number % 100], "cls": number % 1000, "json": {"id": number, "source": "bench"}}


def create_sample(number):
    return {"__key__": f"{number:09d}", **create_fields(number)}


def _load_write():
    from streamshard.tasks.function import FunctionSource
    from streamshard.tasks.write import write

    return lambda count, output_directory: write(
        FunctionSource(create_sample, range(count)), f"{output_directory}/%06d.tar", max_count=SHARD_SAMPLES
    )


def _load_shard_writer(package):
    writer_class = importlib.import_module(package).ShardWriter

    def run(count, output_directory):
        with writer_class(f"{output_directory}/%06d.tar", maxcount=SHARD_SAMPLES, verbose=0) as writer:
            for number in range(count):
                writer.write(create_sample(number))

    return run


def _load_mds_writer():
    # The package's own __init__ files import torchvision and transformers, which the writer does not use.
    (root,) = importlib.util.find_spec("streaming").submodule_search_locations
    for name, path in (("streaming", root), ("streaming.base", f"{root}/base")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [path]
    from streaming.base.format.mds import MDSWriter

    def run(count, output_directory):
        with MDSWriter(out=output_directory, columns={"txt": "str", "cls": "int", "json": "json"}) as writer:
            for number in range(count):
                writer.write(create_fields(number))

    return run


_WRITERS = {
    "streamshard.write": _load_write,
    "streamshard.ShardWriter": lambda: _load_shard_writer("streamshard"),
    "webdataset.ShardWriter": lambda: _load_shard_writer("webdataset"),
    "MDSWriter": _load_mds_writer,
}


def _reset_directory(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    os.sync()  # Flush the dirty pages of earlier runs, so that this run does not pay for them.
    return directory


def _time_command(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def _run_in_child(interpreter, *arguments):
    command = [interpreter, "-m", "tools.bench.write", "--child", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE)
    return json.loads(result.stdout.splitlines()[-1])


def _measure_alternately(repeats, rates):
    """Return the best result of each function in `rates`. They alternate, so that noise affects all."""
    rounds = [{name: measure_rate() for name, measure_rate in rates.items()} for _ in range(repeats)]
    return {name: max(results[name] for results in rounds) for name in rates}


def _run_child_benchmark(name, *arguments):
    if name == "command":
        result = {"seconds": _time_command(arguments)}
    else:
        run, start = _WRITERS[name](), time.perf_counter()
        run(int(arguments[0]), arguments[1])
        result = {"seconds": time.perf_counter() - start}
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    result["user"], result["system"] = sum(usage.ru_utime for usage in usages), sum(usage.ru_stime for usage in usages)
    result["read"] = sum(usage.ru_inblock for usage in usages) * 512 / 1e6
    # A process's own ru_maxrss starts at that of the one which launched it.
    peak_rss = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(json.dumps({**result, "megabytes": max(peak_rss, usages[1].ru_maxrss) / 1000}))


def measure_small_records(work_directory, count=300_000, repeats=5):
    """Records a second. `write` uses every core and shuffles; the three writers use one core and do not."""

    def measure_rate(name):
        interpreter = get_interpreter("mds", _MDS) if name == "MDSWriter" else sys.executable
        sample_count = count // 20 if name.startswith("webdataset") else count
        return (
            sample_count
            / _run_in_child(interpreter, name, sample_count, _reset_directory(work_directory / "out"))["seconds"]
        )

    return _measure_alternately(repeats, {name: partial(measure_rate, name) for name in _WRITERS})


def _create_class_directories(directory, count, contents):
    for number in range(count):
        if number % 1000 == 0:
            (subdirectory := directory / f"class{number // 1000:04d}").mkdir(parents=True)
        (subdirectory / f"{number:08d}.jpg").write_bytes(contents[number % len(contents)])
    return directory


def _generate_jpegs():
    """Yield photographs of about 110 kB, the mean size in ImageNet."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    for pixels in load_sample_images().images:
        for quality in range(88, 96):
            Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=quality)
            yield stream.getvalue()


def measure_jpeg_directory(work_directory, count=20_000, repeats=5):
    """Files a second, from the page cache. We also shuffle, label, checksum and index them."""
    directory = _create_class_directories(work_directory / "jpegs", count, list(_generate_jpegs()))
    output_directory = work_directory / "out"
    commands = {
        "streamshard write": [*COMMAND, "write", directory, output_directory / "%06d.tar", "--max-count", "1000"],
        "GNU tar": ["tar", "cf", output_directory / "all.tar", "-C", directory, "."],
    }

    def measure_rate(name):
        _reset_directory(output_directory)
        return count / _time_command(commands[name])

    rates = _measure_alternately(repeats, {name: partial(measure_rate, name) for name in commands})
    shutil.rmtree(directory)
    return rates


def measure_indexing(work_directory, count=300_000, repeats=5):
    """Small records a second. wds2idx takes one shard at a time, and gets one process for each core as we do."""
    output_directory = _reset_directory(work_directory / "out")
    tool = Path(get_interpreter("dali")).with_name("wds2idx")
    _load_shard_writer("streamshard")(count, output_directory)

    def measure_rate(*command):
        for path in [*output_directory.glob("*idx"), *output_directory.glob("*.json")]:
            path.unlink()
        return count / _time_command(command)

    peer_script = 'printf "%s\\0" "$2"/*.tar | xargs -0 -P "$(nproc)" -I {} "$1" {} {}.idx'
    streamshard_rate = partial(measure_rate, *COMMAND, "index", output_directory)
    peer_rate = partial(measure_rate, "sh", "-c", peer_script, "sh", tool, output_directory)
    return _measure_alternately(repeats, {"streamshard index": streamshard_rate, "wds2idx": peer_rate})


def _create_scaling_inputs(directory, count):
    """Create a table and shards for each tenth of the samples, and files linked into `N/` and `all/`."""
    if (directory / "ready").exists():
        return
    _load_write()(count, _reset_directory(_reset_directory(directory) / "shards"))
    classes = sorted(_create_class_directories(directory / "files", count, [bytes(200)]).iterdir())
    for index, path in enumerate(classes):
        for view in (directory / "all", directory / str(10 * index // len(classes))):
            view.mkdir(exist_ok=True)
            (view / path.name).symlink_to(path.resolve())
    for tenth in range(10):
        with open(directory / f"{tenth}.csv", "w") as table:
            table.write("txt,cls,id\n")
            numbers = range(tenth * count // 10, (tenth + 1) * count // 10)
            table.writelines(f"{create_fields(number)['txt']},{number % 1000},{number}\n" for number in numbers)
    (directory / "ready").touch()


def _get_scaling_sources(kind, directory):
    """Return the input paths of each tenth, and those of the whole dataset."""
    if kind == "folder":
        return [[directory / str(tenth)] for tenth in range(10)], [directory / "all"]
    all_paths = sorted(directory.glob("shards/*.tar" if kind == "shards" else "*.csv"))
    return [
        all_paths[tenth * len(all_paths) // 10 : (tenth + 1) * len(all_paths) // 10] for tenth in range(10)
    ], all_paths


def _get_streamshard_command(kind, paths, count, output_directory):
    if kind == "function":
        return ["streamshard.write", count, output_directory]
    return ["command", *COMMAND, "write", *paths, output_directory / "%06d.tar", "--max-count", SHARD_SAMPLES]


def _get_control_command(kind, paths, count, output_directory):
    """Return a standard tool that copies the same number of bytes in linear time."""
    if kind == "folder":
        return ["command", "tar", "chf", output_directory / "all.tar", "-C", *paths, "."]
    if kind == "shards":
        return ["command", "cp", "--reflink=never", *paths, output_directory]
    return ["command", *_get_zero_fill_command(output_directory, count)]


def _get_zero_fill_command(output_directory, count):
    """Return a command that writes as many bytes as `count` small records occupy in a tar."""
    return ["dd", "if=/dev/zero", f"of={output_directory}/zeros", "bs=307200", f"count={count // 100}", "status=none"]


def measure_scaling(work_directory, kinds, count=1_000_000):
    """Seconds for 100,000 samples and for a million, compared with a control.

    One small job fits in caches and in recently used memory that a large one outruns. So the same million inputs are
    written as ten jobs, whose outputs all stay, and as one. Growth is the one's time over the mean of the ten. Both
    start with their inputs just read, and with the memory for their outputs just used.
    """
    _create_scaling_inputs(directory := work_directory / "inputs", count)

    def measure(get_command, kind, sources):
        output_directory = _reset_directory(work_directory / "out")
        paths = [path for paths in sources for path in paths]
        cache = 'find -L "$@" -type f -print0 | xargs -0 -P 8 cat'
        subprocess.run(["sh", "-c", cache, "sh", *paths], check=True, stdout=subprocess.DEVNULL)
        # A virtual machine hands free memory back to its host, and the first use of it is then many times as slow.
        subprocess.run(_get_zero_fill_command(output_directory, count * 5 // 4), check=True)
        (output_directory / "zeros").unlink()
        for number, paths in enumerate(sources):
            (output_directory / str(number)).mkdir()
            yield _run_in_child(
                sys.executable, *get_command(kind, paths, count // len(sources), output_directory / str(number))
            )

    results = {}
    for kind in kinds:
        tenths, all_paths = _get_scaling_sources(kind, directory)
        for label, get_command in (
            (kind, _get_streamshard_command),
            (f"{kind}, {_CONTROLS[kind]}", _get_control_command),
        ):
            runs = list(measure(get_command, kind, tenths))
            small = {name: sum(run[name] for run in runs) / 10 for name in runs[0]}
            (large,) = measure(get_command, kind, [all_paths])
            results[label] = (
                f"growth {large['seconds'] / small['seconds']:.1f}"
                f"\n    {count // 10:>9,}: {_USAGE_FORMAT.format(**small)}"
                f"; fastest {min(run['seconds'] for run in runs):.2f} s"
                f"\n    {count:>9,}: {_USAGE_FORMAT.format(**large)}"
            )
    shutil.rmtree(work_directory / "out")
    return results


def measure_start_up(work_directory, repeats=5):
    """Seconds."""
    return {"streamshard --help": min(_time_command([*COMMAND, "--help"]) for _ in range(repeats))}


def main():
    if sys.argv[1:2] == ["--child"]:
        return _run_child_benchmark(*sys.argv[2:])
    benchmarks = {
        "start_up": measure_start_up,
        "small_records": measure_small_records,
        "jpeg_folder": measure_jpeg_directory,
        "indexing": measure_indexing,
        "scaling": measure_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--folder", help="the directory for up to 14 GB of data (default: a temporary one)")
    parser.add_argument("--keep", action="store_true", help="leave the inputs of scaling in --folder for the next run")
    parser.add_argument("--sources", nargs="+", choices=_CONTROLS, default=list(_CONTROLS), help="those of scaling")
    options = parser.parse_args()
    if options.keep and not options.folder:
        parser.error("--keep needs --folder")
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as work_directory:
            print(f"{name}: {benchmarks[name].__doc__.splitlines()[0]}", flush=True)
            if name == "scaling":
                results = measure_scaling(
                    Path(options.folder if options.keep else work_directory, "scaling"), options.sources
                )
            else:
                results = benchmarks[name](Path(work_directory))
            for label, result in results.items():
                if isinstance(result, float):
                    result = f"{result:,.0f}" if result >= 100 else f"{result:.3f}"
                print(f"  {label:<28}{result}", flush=True)
    return None


if __name__ == "__main__":
    main()
