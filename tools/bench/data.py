"""The datasets, and the forms in which the contenders store them.

| Form | Content |
|---|---|
| indexed | streamshard's compact tars, with their indexes |
| bare | The same tars without indexes |
| pax | The same samples from webdataset's TarWriter |
| gz, pax-gz | Bare and pax, compressed |
| dali | The compact tars, with DALI's indexes |
| litdata | litdata's chunks |
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tools.bench import samples

WRITER_BY_FORM = {"pax": "webdataset", "dali": "dali", "litdata": "litdata"}
_SOURCE_BY_FORM = {"bare": "indexed", "gz": "indexed", "dali": "indexed", "pax-gz": "pax"}
_INDEX_SUFFIX = ".ssidx"


@dataclass(frozen=True)
class Data:
    """`shard_count` shards are written, then hard-linked `copies` times, so that long epochs fit in the page cache."""

    name: str
    create_sample: Callable[[int], dict]
    field: str
    """The main field, which the consumer reads."""
    shard_count: int
    samples_per_shard: int
    copies: int = 1

    @property
    def count(self):
        return self.shard_count * self.samples_per_shard * self.copies

    def with_copies(self, copies):
        return replace(self, copies=copies)

    def shrink(self):
        """Return a tiny version of this dataset, for tests."""
        create_sample = self.create_sample
        if create_sample is samples.create_blob_sample:
            create_sample = partial(create_sample, size=10_000)
        counts = min(self.shard_count, 3), min(self.samples_per_shard, 8), min(self.copies, 2)
        return Data(self.name, create_sample, self.field, *counts)

    def get_directory(self, form):
        return f"{self.name}-{self.shard_count}x{self.samples_per_shard}x{self.copies}/{form}"

    def get_shard_names(self, form):
        suffix = ".tar.gz" if form.endswith("gz") else ".tar"
        return [f"part-{index:06d}{suffix}" for index in range(self.shard_count * self.copies)]

    def generate_samples(self):
        return (
            {"__key__": f"{n:09d}"} | self.create_sample(n) for n in range(self.shard_count * self.samples_per_shard)
        )

    def get_source(self, form):
        """Return the data and form from which `form` is derived, or None if it is written from samples."""
        if self.copies > 1:
            return self.with_copies(1), form
        return (self, _SOURCE_BY_FORM[form]) if form in _SOURCE_BY_FORM else None


SMALL = Data("small", samples.create_small_sample, "txt", 16, 10_000, copies=3)
IMAGES = Data("images", samples.create_image_sample, "jpg", 12, 1000, copies=5)
PHOTOS = Data("photos", samples.create_image_sample, "jpg", 8, 384)
ARRAYS = Data("arrays", samples.create_array_sample, "npy", 16, 256, copies=7)
TOKENS = Data("tokens", samples.create_token_sample, "npy", 4, 5000, copies=2)
ZIPPED = Data("zipped", samples.create_small_sample, "txt", 4, 10_000, copies=4)
ZIPPED_IMAGES = Data("zipped-images", samples.create_image_sample, "jpg", 4, 500, copies=4)


def write_form(data, form, root):
    """Create the directory of `form` under `root` atomically. The form that it is derived from must exist."""
    target = root / data.get_directory(form)
    directory = target.with_name(f"{form}.unfinished")
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    if (source := data.get_source(form)) is None:
        {"indexed": _write_indexed, "pax": _write_pax, "litdata": _write_litdata}[form](data, directory)
    else:
        source_data, source_form = source
        source_directory = root / source_data.get_directory(source_form)
        if form == "litdata":
            _link_chunks(data, source_directory, directory)
        else:
            _derive_shards(data, form, source_directory, source_data.get_shard_names(source_form), directory)
    directory.rename(target)


def _write_indexed(data, directory):
    import streamshard

    with streamshard.ShardWriter(directory / "part-%06d.tar", maxcount=data.samples_per_shard) as writer:
        for sample in data.generate_samples():
            writer.write(sample)


def _write_pax(data, directory):
    import webdataset

    with webdataset.ShardWriter(str(directory / "part-%06d.tar"), maxcount=data.samples_per_shard, verbose=0) as writer:
        for sample in data.generate_samples():
            writer.write(sample)


def _write_litdata(data, directory):
    from litdata.streaming import Cache

    chunks = Cache(str(directory), chunk_size=data.samples_per_shard)
    for index, sample in enumerate(data.generate_samples()):
        del sample["__key__"]
        chunks[index] = sample | {"cls": int(sample["cls"])}
    chunks.done()
    chunks.merge()


def _link_chunks(data, source_directory, directory):
    index = json.loads((source_directory / "index.json").read_text())
    index["chunks"] = [dict(chunk) for chunk in index["chunks"] * data.copies]
    for chunk_index, chunk in enumerate(index["chunks"]):
        os.link(source_directory / chunk["filename"], directory / f"chunk-0-{chunk_index}.bin")
        chunk["filename"] = f"chunk-0-{chunk_index}.bin"
    (directory / "index.json").write_text(json.dumps(index))


def _derive_shards(data, form, source_directory, originals, directory):
    pairs = list(zip(originals * data.copies, data.get_shard_names(form)))
    for original, name in pairs:
        if name.endswith(".gz") and not original.endswith(".gz"):
            (directory / name).write_bytes(gzip.compress((source_directory / original).read_bytes(), 6, mtime=0))
            continue
        os.link(source_directory / original, directory / name)
        if form == "dali" and data.copies == 1:
            command = [Path(sys.executable).with_name("wds2idx"), directory / name, directory / f"{name}.idx"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        elif suffix := {"indexed": _INDEX_SUFFIX, "dali": ".idx"}.get(form):
            os.link(source_directory / (original + suffix), directory / (name + suffix))
    if form == "indexed":
        manifest = json.loads((source_directory / "part.manifest.json").read_text())
        manifest["shards"] = {name: manifest["shards"][original] for original, name in pairs}
        (directory / "part.manifest.json").write_text(json.dumps(manifest))
