"""The commands that read shards, in one process, compared with a loop over all samples in webdataset.

Such a loop is how webdataset's users inspect shards. `info`, `ls`, `view` and `plan` gain most by reading less data.
"""

import io
import os
import subprocess
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from time import perf_counter

from tools.bench.consumer import time_epoch
from tools.bench.contenders import WEBDATASET_SECONDS
from tools.bench.data import IMAGES, PHOTOS, ZIPPED
from tools.bench.pipelines import NAMES_BY_FORM, RECORDS, create_dataset
from tools.bench.rows import RATE, Entry, Row, Target


def _time_command(run, shards):
    """Return the rate of `run(shards, directory)`, which gets an empty directory."""
    with tempfile.TemporaryDirectory() as directory, open(os.devnull, "w") as null, redirect_stdout(null):
        start = perf_counter()
        run(shards, directory)
        return {RATE: shards.data.count / (perf_counter() - start)}


def _run_streamshard(command_line, shards, directory):
    from streamshard.cli import main

    name, *arguments = command_line.split()
    if status := main([name, *shards.urls, *(word.format(directory=directory) for word in arguments)]):
        raise RuntimeError(f"streamshard {name} exited with status {status}.")


def _run_tar(flags, shards, directory):
    for url in shards.urls:
        subprocess.run(["tar", flags, url, "-C", directory], check=True, stdout=subprocess.DEVNULL)


def _time_webdataset_loop(process_sample, shards):
    import webdataset

    with tempfile.TemporaryDirectory() as directory:
        dataset = create_dataset(webdataset, shards)
        return time_epoch(
            lambda _: dataset.map(partial(process_sample, directory)) if process_sample else dataset,
            shards,
            WEBDATASET_SECONDS,
        )


def _decode_image(_, sample):
    from PIL import Image

    Image.open(io.BytesIO(sample["jpg"])).load()
    return sample


def _save_members(directory, sample):
    for field, value in sample.items():
        if not field.startswith("__"):
            Path(directory, f"{sample['__key__']}.{field}").write_bytes(value)
    return sample


def _create_row(name, command_line, data, *, process_sample=None, tar_flags=None):
    measure_command = partial(_time_command, partial(_run_streamshard, command_line))
    entries = [
        Entry(NAMES_BY_FORM[form], measure_command, data, form, ("streamshard.cli",)) for form in ("indexed", "bare")
    ]
    targets = [Target(entry.name, "webdataset", 1) for entry in entries]
    entries.append(Entry("webdataset", partial(_time_webdataset_loop, process_sample), data, "pax", ("webdataset",)))
    if tar_flags:
        entries.append(Entry("GNU tar", partial(_time_command, partial(_run_tar, tar_flags)), data, "bare", ()))
        targets.append(Target("streamshard bare", "GNU tar"))
    return Row(name, entries, targets)


_IMAGES = IMAGES.with_copies(1)

ROWS = [
    _create_row("verify, small", "verify --workers 1", RECORDS),
    _create_row("verify, images", "verify --workers 1", _IMAGES),
    _create_row("verify --decode, images", "verify --decode --workers 1", PHOTOS, process_sample=_decode_image),
    _create_row("info, small", "info --workers 1", RECORDS),
    _create_row("ls, small", "ls", RECORDS, tar_flags="-tvf"),
    _create_row("ls, images", "ls", _IMAGES, tar_flags="-tvf"),
    _create_row(
        "extract, small", "extract {directory}", ZIPPED.with_copies(1), process_sample=_save_members, tar_flags="-xf"
    ),
    _create_row("extract, images", "extract {directory}", _IMAGES, process_sample=_save_members, tar_flags="-xf"),
    _create_row("view, images", "view --workers 1 -o {directory}/page.html", _IMAGES),
    _create_row("plan, small", "plan --ranks 8 --workers 4 --batch-size 64 --buffer 1000", RECORDS),
]
