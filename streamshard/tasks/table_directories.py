"""Directories that are read as tables: Hugging Face image and audio folders, and Parquet datasets."""

import glob
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from streamshard.storage.urls import get_basename
from streamshard.tasks.files import is_system_file
from streamshard.tasks.layouts import get_split_name
from streamshard.tasks.output_pattern import OutputPattern
from streamshard.tasks.rows import get_table_format

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_NAME_COLUMN = re.compile(r"(?:.+_)?file_names?")
_DOCUMENTATION_SUFFIXES = (".md", ".yaml", ".yml", ".py")
_DOCUMENTATION_NAMES = ("dataset_info.json", "dataset_infos.json", "license.txt", "readme.txt")
_MAX_OTHER_FILE_COUNT = 16
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_metadata_table(url: str) -> bool:
    """Return whether `url` is named like the metadata table of a Hugging Face image or audio folder."""
    return get_basename(url).lower() in _METADATA_NAMES


def is_file_name_column(column: str) -> bool:
    """Return whether Hugging Face reads the `column` of a metadata table as file paths."""
    return bool(_FILE_NAME_COLUMN.fullmatch(column))


def find_metadata_tables(directory: str) -> list[str]:
    """Return the metadata tables in `directory`, or else those one level below it, or else two levels below."""
    for prefix in ("", "*/", "data/*/"):
        paths = [path for name in _METADATA_NAMES for path in glob.glob(prefix + name, root_dir=directory)]
        if paths:
            return [os.path.join(directory, path) for path in sorted(paths)]
    return []


def walk_data_files(directory: str, target: OutputPattern) -> Iterator[str]:
    """Yield the files under `directory`, except hidden files, documentation and the output of `target`."""
    with os.scandir(directory) as entries:
        for entry in entries:
            name = entry.name.lower()
            if name.startswith((".", "_")) or is_system_file(name) or target.is_output_path(entry.path):
                continue
            if entry.is_dir():
                real_path = os.path.join(os.path.realpath(entry.path), "")
                is_cycle = os.path.join(os.path.realpath(directory), "").startswith(real_path)
                if not is_cycle:
                    yield from walk_data_files(entry.path, target)
            elif "." in name and not name.endswith(_DOCUMENTATION_SUFFIXES) and name not in _DOCUMENTATION_NAMES:
                yield entry.path


def is_table_directory(directory: str, target: OutputPattern) -> bool:
    """Return whether `directory` is a dataset of tables, ignoring the output `target`. Raise if it is ambiguous."""
    if find_metadata_tables(directory):
        return True
    paths: list[str] = []
    other_count = 0
    for path in walk_data_files(directory, target):
        if _is_table_name(path):
            paths.append(path)
        elif (other_count := other_count + 1) > _MAX_OTHER_FILE_COUNT:
            return False
    parents = {_strip_partitions(os.path.relpath(os.path.dirname(path), directory)) for path in paths}
    parquet_count = sum(get_table_format(path) == "parquet" for path in paths)
    has_only_tables = other_count == 0 and len(parents) == 1
    if has_only_tables and parquet_count == len(paths):
        return True
    if has_only_tables or parquet_count >= max(other_count, 1):
        _reject_mixed_splits(directory, paths)
        raise ValueError(
            f"{directory} contains tables, such as {os.path.relpath(min(paths), directory)}. Pass --from table "
            "(TableSource) for one sample per row, or --from folder (FolderSource) for one sample per file."
        )
    return False


def _is_table_name(path: str) -> bool:
    """Return whether `path` is a table. In a directory, a `.json` file is more often a document than JSON Lines."""
    return get_table_format(path) is not None and not path.lower().endswith((".json", ".json.gz"))


def list_tables(directory: str, target: OutputPattern) -> list[str]:
    """Return the paths of the tables that make up the dataset in `directory`, ignoring the output `target`."""
    paths = find_metadata_tables(directory) or sorted(filter(_is_table_name, walk_data_files(directory, target)))
    if not paths:
        raise ValueError(f"{directory} contains no .csv, .tsv, .jsonl or .parquet file.")
    _reject_mixed_splits(directory, paths)
    return paths


def parse_partitions(directory: str, paths: list[str]) -> list[dict[str, Any]]:
    """Return the columns that Hive-style directory names such as `year=2024/` give to each table in `paths`."""
    partitions: list[dict[str, Any]] = []
    for path in paths:
        parts = (part.partition("=") for part in os.path.relpath(os.path.dirname(path), directory).split("/"))
        values = {unquote(column): unquote(value) for column, equals, value in parts if equals}
        partitions.append({column: None if value == _NULL_PARTITION else value for column, value in values.items()})
    for column in set().union(*partitions):
        with_value = [partition for partition in partitions if partition.get(column) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", partition[column]) for partition in with_value):
            for partition in with_value:
                partition[column] = int(partition[column])
    return partitions


def _strip_partitions(relative_directory: str) -> str:
    return "/".join(part for part in relative_directory.split("/") if "=" not in part and part != ".")


def _reject_mixed_splits(directory: str, paths: list[str]) -> None:
    examples: dict[str, str] = {}
    for path in sorted(paths):
        relative_path = os.path.relpath(path, directory)
        if split := get_split_name(_strip_partitions(relative_path)):
            examples.setdefault(split, relative_path)
    if len(examples) > 1:
        raise ValueError(
            f"{directory} contains several dataset splits: {' and '.join(examples.values())}. Write each split "
            "separately by naming its directory or a glob of its tables. To merge them, name all the tables."
        )
