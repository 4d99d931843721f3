"""Tars created by other tools, and the three modes in which a shard is read."""

import gzip
import io
import os
import random
import shutil
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import pytest

import streamshard as ss
from streamshard.tasks.index import index

# The exhaustive run tries every byte and bit. The default uses strides that are coprime to 8 and 512.
EXHAUSTIVE = bool(os.environ.get("STREAMSHARD_FUZZ"))
READ_MODES = ("unindexed", "indexed", "stream")
each_read_mode = pytest.mark.parametrize("read_mode", READ_MODES)
each_size = pytest.mark.parametrize("filler", [0, 150], ids=["small", "over the window"])
_TAR = shutil.which("tar")
needs_gnu_tar = pytest.mark.skipif(
    not _TAR or b"GNU" not in subprocess.run([_TAR, "--version"], capture_output=True).stdout, reason="needs GNU tar"
)


def create_members(count, filler=0, prefix=""):
    """Return two members for each of `count` small samples, followed by `filler` samples of 30 KB."""
    rng, files = random.Random(count), {}
    for n in range(count + filler):
        files[f"{prefix}{n:04d}.cls"] = b"%d" % n
        files[f"{prefix}{n:04d}.jpg"] = rng.randbytes(rng.randrange(700) if n < count else 30_000)
    return files


def get_expected_samples(files):
    """Return the samples that `files` form, computed without streamshard."""
    samples = {}
    for name, data in files.items():
        directory, slash, base = name.rpartition("/")
        stem, _, field = base.partition(".")
        samples.setdefault(directory + slash + stem, {"__key__": directory + slash + stem})[field.lower()] = data
    return list(samples.values())


def create_link(kind, target):
    info = tarfile.TarInfo()
    info.type, info.linkname = kind, target
    return info


def create_tar_bytes(members, format=tarfile.USTAR_FORMAT, mtime=0):
    """Return a tar written by tarfile. `members` maps each name to bytes or to a `create_link` result."""
    target = io.BytesIO()
    with tarfile.open(fileobj=target, mode="w", format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = data if isinstance(data, tarfile.TarInfo) else tarfile.TarInfo()
            info.name, info.mtime = name, mtime
            info.size = 0 if info is data else len(data)
            tar.addfile(info, None if info is data else io.BytesIO(data))
    return target.getvalue()


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def run_gnu_tar(directory, *arguments):
    return subprocess.run(["tar", "-C", directory, "-cf", "-", *arguments], check=True, capture_output=True).stdout


def create_index(urls, **settings):
    for error in index(urls, workers=1, **settings).faults:
        raise ss.ShardError(error)


def save_shard(directory, data, read_mode):
    """Save the tar `data` so that it is read in `read_mode`, and return its path."""
    path = Path(directory) / f"{read_mode}-shard.tar"
    path.write_bytes(gzip.compress(data, 0) if read_mode == "stream" else data)
    if read_mode == "indexed":
        create_index(path)
    return str(path)


def remove_url(sample):
    return {field: value for field, value in sample.items() if field != "__url__"}


def read_samples(urls, **settings):
    return [remove_url(sample) for sample in ss.WebDataset(urls, **settings)]


def read_with_skipping_handler(urls, **settings):
    """Return the samples that pass a skipping handler, the errors that it saw, and the loader's skip counts."""
    errors = []
    dataset = ss.WebDataset(urls, handler=lambda error: errors.append(error) or True, empty_check=False, **settings)
    loader = ss.WebLoader(dataset, batch_size=None)
    return [remove_url(sample) for sample in loader], errors, dict(loader.stats().skipped)


def sort_by_key(samples):
    return sorted(samples, key=lambda sample: sample["__key__"])


def run_script(code, *arguments):
    """Run `code` in a subprocess, which may lower its resource limits, and return its output lines."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(os.fspath, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()
