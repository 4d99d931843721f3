"""A directory of files as a source of samples."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched, islice
from typing import Any, NamedTuple

from streamshard.storage.urls import get_local_path
from streamshard.tar.records import Record, describe_invalid_key, encode_name, get_layout
from streamshard.tasks import layouts
from streamshard.tasks.files import create_file_reference, inline_small_files, is_system_file, split_extension
from streamshard.tasks.output_pattern import OutputPattern
from streamshard.tasks.runner import Runner
from streamshard.tasks.source import SourceSamples, WriteSource
from streamshard.tasks.spill import SpillDirectory, SpillIndex

SUBFOLDERS = ("classes", "fields", "plain")
_DOCUMENTATION_STEMS = ("readme", "license", "licence")
_TABLE_FIELDS = frozenset(
    extension + suffix for extension in ("csv", "tsv", "jsonl", "ndjson", "json", "parquet") for suffix in ("", ".gz")
)
_SAMPLES_PER_TASK = 8192
_COMPARED_SAMPLE_COUNT = 500


class FieldFile(NamedTuple):
    """The file of a sample's `field`. For the sample `name`, its path is `directory + name + suffix`."""

    field: str
    suffix: str
    directory: str = ""


Samples = dict[str, tuple[FieldFile, ...]]
"""The files of each sample, by name. Samples with the same fields share one tuple, to save memory."""


@lru_cache(maxsize=4096)
def _append_file(files: tuple[FieldFile, ...], field: str, suffix: str, directory: str = "") -> tuple[FieldFile, ...]:
    return (*files, FieldFile(field, suffix, directory))


def _get_paths(name: str, files: tuple[FieldFile, ...]) -> list[str]:
    return [file.directory + name + file.suffix for file in files]


@lru_cache(maxsize=4096)
def _get_fields(files: tuple[FieldFile, ...]) -> frozenset[str]:
    return frozenset(file.field for file in files)


def _get_all_fields(samples: Samples) -> set[str]:
    return set().union(*map(_get_fields, set(samples.values())))


@dataclass(frozen=True)
class FolderSource(WriteSource):
    """A source for `write` in which the files with the same stem form one sample.

    Args:
        folder: The local directory to read, including its subdirectories.
        subfolders: What the immediate subdirectories are: "classes" (numbered in sorted order, as `cls`), "fields"
            (`images/7.jpg` and `labels/7.txt` are one sample) or "plain" (only a part of the key). The default is
            "classes", but a layout that does not look like classes raises `ValueError`.
        first_dot: Whether a stem always ends at the first dot. By default, `7.seg.png` is a field of the sample `7`
            only if there is a file such as `7.jpg`, and otherwise it is the sample `7_seg`.
    """

    folder: str | os.PathLike[str]
    subfolders: str | None = None
    first_dot: bool = False

    def __post_init__(self) -> None:
        if self.subfolders not in (None, *SUBFOLDERS):
            raise ValueError(f"subfolders={self.subfolders!r} is not one of {', '.join(SUBFOLDERS)}.")

    def spill_samples(self, spill: SpillDirectory, runner: Runner, target: OutputPattern) -> SourceSamples:
        """List the directory, then read its files in parallel. See `WriteSource.spill_samples`."""
        root = os.path.abspath(get_local_path(os.fspath(self.folder)))
        with runner.create_progress_bar("Listing", "files") as progress_bar:
            walker = _DirectoryWalker(root, target, self.first_dot, progress_bar)
            root_samples, names = walker.read_directory("")
            subdirectories = {name: walker.read_tree(f"{name}/", (os.path.realpath(root),)) for name in names}
        # The output directory is not a class.
        subdirectories = {
            name: samples for name, samples in subdirectories.items() if samples or not walker.contains_output(name)
        }
        # In a layout of fields, a subdirectory of tables is one of the fields.
        candidates = [root_samples] if self.subfolders == "fields" else [root_samples, *subdirectories.values()]
        tables = _find_dataset_tables(candidates)
        for name in tables:
            root_samples.pop(name, None)
        mode = self.subfolders or _infer_subfolders(root, root_samples, subdirectories)
        for name, files in tables.items():
            walker.left_out["a table or annotation file, not a sample"] += _get_paths(name, files)
            subdirectories.get(name.partition("/")[0], {}).pop(name, None)
        classes = None
        groups: list[tuple[Samples, int | None]]
        if mode == "plain":
            groups = [(root_samples, None), *((samples, None) for samples in subdirectories.values())]
        else:
            walker.left_out["beside the subfolders, not in one"] += [
                path for item in root_samples.items() for path in _get_paths(*item)
            ]
            classes = list(subdirectories) if mode == "classes" else None
            if classes:
                groups = [(samples, number) for number, samples in enumerate(subdirectories.values())]
            else:
                groups = [(_merge_field_directories(subdirectories), None)]
        records = (record for samples, number in groups for record in walker.generate_records(samples, number))
        chunks = enumerate(batched(records, _SAMPLES_PER_TASK, strict=False))
        sample_count = sum(len(samples) for samples, _ in groups)
        with runner.create_progress_bar("Reading", "samples", sample_count) as progress_bar:
            parts = runner.map(
                partial(_spill_files, spill), chunks, lambda part: progress_bar.update(len(part.entries))
            )
        return SourceSamples(parts, classes, {reason: names for reason, names in walker.left_out.items() if names})


class _DirectoryWalker:
    def __init__(self, root: str, target: OutputPattern, first_dot: bool, progress_bar: Any) -> None:
        self._root, self._target, self._first_dot, self._progress_bar = root, target, first_dot, progress_bar
        self._output_directory = os.path.dirname(target.get_shard_url(0))
        self.left_out: dict[str, list[str]] = defaultdict(list)

    def contains_output(self, name: str) -> bool:
        return f"{self._output_directory}/".startswith(os.path.join(self._root, name, ""))

    def read_tree(self, prefix: str, ancestors: tuple[str, ...]) -> Samples:
        real_path = os.path.realpath(os.path.join(self._root, prefix))
        if real_path in ancestors:
            self.left_out["a link to a parent directory"].append(prefix)
            return {}
        samples, names = self.read_directory(prefix)
        for name in names:
            samples.update(self.read_tree(f"{prefix}{name}/", (*ancestors, real_path)))
        return samples

    def read_directory(self, prefix: str) -> tuple[Samples, list[str]]:
        """Return the samples in the directory `prefix`, and the names of its subdirectories."""
        path = os.path.join(self._root, prefix)
        files, subdirectory_names = [], []
        has_output = os.path.realpath(path) == os.path.realpath(self._output_directory)
        with os.scandir(path) as entries:
            for entry in entries:
                name = entry.name
                if is_system_file(name) or (
                    has_output and self._target.is_output_path(os.path.join(self._output_directory, name))
                ):
                    continue
                if name[0] == ".":
                    self.left_out["hidden"].append(prefix + name)
                elif entry.is_dir():
                    subdirectory_names.append(name)
                elif not entry.is_file():
                    self.left_out["a broken link, or not a regular file"].append(prefix + name)
                elif "." not in name or name[-1] == ".":
                    self.left_out["no extension"].append(prefix + name)
                else:
                    files.append(name)
        self._progress_bar.update(len(files))
        files.sort()
        return self._group_files(prefix, files), sorted(subdirectory_names)

    def _group_files(self, prefix: str, files: list[str]) -> Samples:
        stems = {split_extension(name)[0] for name in files}
        samples: Samples = {}
        for name in files:
            dot = name.index(".")
            while not self._first_dot and name[:dot] not in stems:
                dot = name.index(".", dot + 1)
            sample = prefix + name[:dot]
            samples[sample] = _append_file(samples.get(sample, ()), name[dot + 1 :].lower(), name[dot:])
        for stem in (stem for stem in stems if stem.lower() in _DOCUMENTATION_STEMS):
            if _get_fields(samples.get(prefix + stem, ())) in ({"md"}, {"txt"}):
                self.left_out["describes the data"] += _get_paths(prefix + stem, samples.pop(prefix + stem))
        return samples

    def generate_records(self, samples: Samples, class_number: int | None) -> Iterator[Record]:
        """Yield the records of `samples`, with each file's path as a `str` instead of its content."""
        root, label = os.path.join(self._root, ""), b"%d" % (class_number or 0)
        keys: set[str] = set()
        for name, files in samples.items():
            key = name
            directory, slash, stem = name.rpartition("/")
            if "." in stem:
                key = directory + slash + stem.replace(".", "_")
                while key in samples or key in keys:
                    key += "_"
                keys.add(key)
            try:
                ordered_files, layout = _arrange_files(files, class_number is not None)
            except ValueError as error:
                raise ValueError(f"{' and '.join(_get_paths(name, files))}: {error}") from None
            record: list[Any] = [encode_name(key), layout]
            if problem := describe_invalid_key(record[0], layout):
                self.left_out[problem] += _get_paths(name, files)
                continue
            for file in ordered_files:
                record.append(f"{root}{file.directory}{name}{file.suffix}" if file else label)
            yield record


@lru_cache(maxsize=4096)
def _arrange_files(files: tuple[FieldFile, ...], with_class: bool) -> tuple[list[FieldFile | None], bytes]:
    """Return `files` in field order, with None for the directory's class, and their layout."""
    by_field = {file.field: file for file in files}
    if len(by_field) < len(files):
        raise ValueError("two of these would be the same field of one sample. Rename one.")
    if with_class and "cls" in by_field:
        raise ValueError("a file gives the class, and so does the directory. Pass --subfolders plain.")
    fields, layout = get_layout((*by_field, "cls") if with_class else tuple(by_field))
    return list(map(by_field.get, fields)), layout


def _spill_files(spill: SpillDirectory, item: tuple[int, tuple[Record, ...]]) -> SpillIndex:
    number, records = item
    with_references = (
        [create_file_reference(value) if type(value) is str else value for value in record] for record in records
    )
    return spill.store(f"files{number}", inline_small_files(with_references))


def _infer_subfolders(root: str, root_samples: Samples, subdirectories: dict[str, Samples]) -> str:
    """Return the default for `subfolders`, or raise `ValueError` if the layout is ambiguous."""
    nonempty = {name: samples for name, samples in subdirectories.items() if samples}
    if not nonempty or all("cls" in _get_fields(files) for samples in nonempty.values() for files in samples.values()):
        return "plain"
    remedy = "Pass --subfolders classes, fields or plain."
    if len(root_samples) > max(sum(map(len, nonempty.values())) // 2, 3) or (root_samples and len(nonempty) == 1):
        raise ValueError(
            f"{root} has files both directly inside and in subfolders such as {next(iter(nonempty))}/. {remedy}"
        )
    reason = layouts.describe_non_class_names(list(nonempty)) or layouts.describe_different_file_types(
        {name: _get_all_fields(samples) for name, samples in nonempty.items()}
    )
    if reason is None and len(nonempty) <= layouts.MAX_FIELD_DIRECTORY_COUNT:
        reason = layouts.describe_parallel_directories(
            {name: _get_first_samples(name, samples) for name, samples in nonempty.items()},
            max(map(len, nonempty.values())),
            {name: _get_child_directories(name, samples) for name, samples in nonempty.items()},
        )
    if reason is not None:
        raise ValueError(
            f"The subdirectories of {root} do not look like classes: {reason}. Write each split separately, or pass "
            "--subfolders classes, fields or plain."
        )
    return "classes"


def _get_first_samples(directory: str, samples: Samples) -> layouts.SampleFields:
    """Return the fields of the first `samples`, which are in sorted order, by path relative to `directory`."""
    first_samples = islice(samples.items(), _COMPARED_SAMPLE_COUNT)
    return {path[len(directory) + 1 :]: _get_fields(files) for path, files in first_samples}


def _get_child_directories(directory: str, samples: Samples) -> set[str]:
    start = len(directory) + 1
    return {path[start:end] for path in samples if (end := path.find("/", start)) >= 0}


def _find_dataset_tables(groups: list[Samples]) -> Samples:
    """Return the tables in `groups` that describe the dataset, such as `labels.csv` among images.

    Tables are samples if they are numerous, or if other samples have the same field beside further ones.
    """
    file_tuples = {files for samples in groups for files in set(samples.values())}
    table_tuples = {files for files in file_tuples if _get_fields(files) <= _TABLE_FIELDS}
    if not table_tuples or table_tuples == file_tuples:
        return {}
    sample_fields = set().union(*map(_get_fields, file_tuples - table_tuples))
    tables = {name: files for samples in groups for name, files in samples.items() if files in table_tuples}
    is_minority = len(tables) <= max(3, sum(map(len, groups)) // 10)
    return {
        name: files
        for name, files in tables.items()
        if os.path.basename(name).lower() == "metadata"
        or (is_minority and _get_fields(files).isdisjoint(sample_fields))
    }


def _merge_field_directories(subdirectories: dict[str, Samples]) -> Samples:
    """Merge samples across `subdirectories`. An extension in several of them gets the directory as a prefix."""
    extensions = {name: _get_all_fields(samples) for name, samples in subdirectories.items()}
    merged: Samples = {}
    for directory, samples in subdirectories.items():
        shared = {field for other, fields in extensions.items() if other != directory for field in fields}
        for path, files in samples.items():
            name = path[len(directory) + 1 :]
            for field, suffix, _ in files:
                field = f"{directory.lower()}.{field}" if field in shared else field
                merged[name] = _append_file(merged.get(name, ()), field, suffix, f"{directory}/")
    return merged
