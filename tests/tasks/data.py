"""Small datasets, and readers for them that use only the standard library."""

import io
import tarfile
from pathlib import Path

from streamshard.tasks.function import FunctionSource
from streamshard.tasks.write import write


def create_files(directory, files):
    """Create `files`, a dict from name to content. In a list, each name is also its file's content."""
    for name, data in (files if isinstance(files, dict) else {name: name for name in files}).items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
    return Path(directory)


def create_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def list_shards(directory):
    return sorted(path for path in Path(directory).iterdir() if path.suffix in (".tar", ".gz", ".xz", ".bz2"))


def read_samples(*sources):
    """Return each sample's fields by key, in shard order. Each of `sources` is a shard or a directory."""
    samples = {}
    for path in (shard for source in sources for shard in (list_shards(source) if Path(source).is_dir() else [source])):
        with tarfile.open(path) as tar:
            for member in tar:
                directory, slash, name = member.name.rpartition("/")
                stem, _, field = name.partition(".")
                fields = samples.setdefault(directory + slash + stem, {})
                assert field not in fields
                fields[field] = tar.extractfile(member).read()
    return samples


def read_directory(directory):
    """Return the content of every file under `directory`, including hidden ones, by relative path."""
    return {str(p.relative_to(directory)): p.read_bytes() if p.is_file() else None for p in Path(directory).rglob("*")}


def create_sample(number):
    return {"__key__": f"{number:05d}", "txt": f"text {number}", "cls": number % 10, "json": {"even": number % 2 == 0}}


def write_numbered(pattern, count=100, **settings):
    settings = {"max_count": 30, **({} if "executor" in settings else {"workers": 1}), **settings}
    return write(FunctionSource(create_sample, range(count)), pattern, **settings)
