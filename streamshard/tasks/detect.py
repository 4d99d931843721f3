"""Detecting the kind of source that a path refers to."""

import dataclasses
import os
from typing import Any

from streamshard.storage.patterns import Urls
from streamshard.storage.store import INDEX_SUFFIX, METADATA_SUFFIX
from streamshard.storage.urls import SHARD_SUFFIXES, get_local_path, is_local, redact_url
from streamshard.tasks.directory import FolderSource
from streamshard.tasks.output_pattern import OutputPattern
from streamshard.tasks.rows import get_table_format
from streamshard.tasks.shards import ShardSource
from streamshard.tasks.source import WriteSource
from streamshard.tasks.table_directories import is_table_directory
from streamshard.tasks.tables import TableSource

_SOURCE_CLASSES: dict[str, Any] = {"folder": FolderSource, "table": TableSource, "shards": ShardSource}
_SIDECAR_SUFFIXES: tuple[str, ...] = (
    INDEX_SUFFIX,
    ".json",
    ".jsonl",
    ".idx",
    ".index",
    ".parquet",
    ".csv",
    ".md",
    ".txt",
    ".yaml",
)
_SIDECAR_SUFFIXES += (METADATA_SUFFIX,)
_UNSUPPORTED_TABLE_SUFFIXES = (".xlsx", ".xls", ".ods", ".txt")


def create_source(urls: Urls, target: OutputPattern, kind: str | None = None, **options: Any) -> WriteSource:
    """Return the source for `urls`.

    Args:
        urls: The paths or URLs that the user passed.
        target: The output of the write, whose files are ignored.
        kind: "folder", "table" or "shards". The default is to detect it.
        **options: Keyword arguments for the source class.
    """
    url_list = [os.fspath(url) for url in ([urls] if isinstance(urls, (str, os.PathLike)) else urls)]
    has_directory_options = not options.keys().isdisjoint(("subfolders", "first_dot"))
    kinds = {kind} if kind else {_detect_kind(url, target, has_directory_options) for url in url_list}
    if len(kinds) != 1 or ("folder" in kinds and len(url_list) > 1):
        raise ValueError("The source must be one directory, or tables, or shards. Write each separately, then merge.")
    (kind,) = kinds
    supported_options = {field.name for field in dataclasses.fields(_SOURCE_CLASSES[kind])}
    if unsupported_options := options.keys() - supported_options:
        option = min(unsupported_options).replace("_", "-")
        raise ValueError(f"--{option} does not apply to this kind of source ({kind}).")
    return _SOURCE_CLASSES[kind](url_list[0] if kind == "folder" else url_list, **options)


def _detect_kind(url: str, target: OutputPattern, has_directory_options: bool) -> str:
    path = get_local_path(url)
    if is_local(url) and os.path.isdir(path):
        directory = os.path.abspath(path)
        kind = _detect_directory_kind(directory, target)
        if kind == "folder" and not has_directory_options and is_table_directory(directory, target):
            return "table"
        return kind
    if is_local(url) and not os.path.exists(path) and not set(url) & set("*?[{:"):
        raise FileNotFoundError(f"{url} does not exist.")
    if redact_url(url).lower().endswith(_UNSUPPORTED_TABLE_SUFFIXES):
        raise ValueError(f"{redact_url(url)} is not a supported table format. Save it as .csv, .jsonl or .parquet.")
    return "table" if get_table_format(url) else "shards"


def _detect_directory_kind(directory: str, target: OutputPattern) -> str:
    names = [name for name in os.listdir(directory) if not name.startswith(".")]
    tar_names = [name for name in names if name.lower().endswith(SHARD_SUFFIXES)]
    shard_names = [name for name in tar_names if not target.is_output_path(os.path.join(directory, name))]
    other_names = [name for name in names if not name.lower().endswith(SHARD_SUFFIXES)] if tar_names else names
    if not shard_names:
        has_only_output = all(target.is_output_path(os.path.join(directory, name)) for name in other_names)
        return "shards" if tar_names and has_only_output else "folder"
    output_name = target.get_shard_url(0).removeprefix(os.path.join(directory, "")).partition("/")[0]
    data_names = [name for name in other_names if "." in name or os.path.isdir(os.path.join(directory, name))]
    data_names = [name for name in data_names if name != output_name and not name.lower().endswith(_SIDECAR_SUFFIXES)]
    if data_names or len(other_names) > 4 * len(tar_names) + 16:
        raise ValueError(
            f"{directory} contains both shards ({shard_names[0]}) and other data ({(data_names or other_names)[0]}). "
            "Pass --from shards or --from folder."
        )
    return "shards"
