"""Tables as a source of samples."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from braceexpand import braceexpand

from streamshard.storage.listing import has_glob
from streamshard.storage.patterns import Urls, expand_urls
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename, get_local_path, is_local, redact_url
from streamshard.tasks.columns import ColumnRoles, RowConverter, RowTask, find_file, spill_rows
from streamshard.tasks.media_cells import get_file_name
from streamshard.tasks.output_pattern import OutputPattern, get_absolute_url
from streamshard.tasks.rows import Row, TableFile
from streamshard.tasks.runner import Runner
from streamshard.tasks.source import SourceSamples, WriteSource
from streamshard.tasks.spill import TASK_MEMORY_BYTES, SpillDirectory
from streamshard.tasks.table_directories import (
    is_file_name_column,
    is_metadata_table,
    list_tables,
    parse_partitions,
    walk_data_files,
)
from streamshard.tasks.table_scan import TableScan

_MAX_ROWS_PER_TASK = 8192
_SIZE_SAMPLING_INTERVAL = 16


@dataclass(frozen=True)
class TableSource(WriteSource):
    """A source for `write` with one sample for each row of CSV, TSV, JSON Lines or Parquet files.

    A column called txt, text, transcript, cls, json or npy becomes that field. Files and binary data become fields
    too, and all other columns become entries in `json`. Class names are numbered in sorted order. Column names are
    case-insensitive.

    Args:
        tables: Paths, URLs, globs or brace patterns of tables, or a local directory that contains tables.
        paths: The columns that name local files. The default is `path`, and in a Hugging Face `metadata.csv`,
            `metadata.jsonl` or `metadata.parquet` also `file_name` and `*_file_name`.
        root: The directory that relative paths start from. The default is the table's directory.
        key: The column that contains the sample keys. The default is `__key__`, or else the row index.
        rename: New column names by old name, such as `{"caption": "txt", "label": "cls"}`.
        text: The CSV columns that are not parsed as numbers.
        encoding: The encoding of text tables.
        delimiter: The CSV delimiter. The default is the one of `,`, `;`, tab and `|` that the header uses.
        header_row: The 1-based number of the CSV row that names the columns. The default is to detect it.
        decimal: The decimal mark, "." or ",". It is required only where a CSV column is ambiguous.
        no_quotes: Whether quotes in a CSV or TSV file are ordinary characters.
    """

    tables: Urls
    _: KW_ONLY
    paths: Sequence[str] = ()
    root: str | os.PathLike[str] | None = None
    key: str | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    text: Sequence[str] = ()
    encoding: str = "utf-8"
    delimiter: str | None = None
    header_row: int | None = None
    decimal: str | None = None
    no_quotes: bool = False

    duplicate_key_remedy = "Correct the table, or omit its key column so that the rows are numbered."

    def __post_init__(self) -> None:
        if isinstance(self.paths, str) or isinstance(self.text, str):
            raise ValueError(f"paths={self.paths!r} and text={self.text!r} must be lists of column names.")
        if len(self.delimiter or ",") != 1:
            raise ValueError(f"delimiter={self.delimiter!r} must be one character.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal={self.decimal!r} must be "." or ",".')

    def spill_samples(self, spill: SpillDirectory, runner: Runner, target: OutputPattern) -> SourceSamples:
        """Scan the tables, then convert their rows in parallel. See `WriteSource.spill_samples`."""
        tables: list[TableFile] = []
        media_directories: list[str] = []
        for item in [self.tables] if isinstance(self.tables, (str, os.PathLike)) else self.tables:
            url = os.fspath(item)
            if is_local(url) and os.path.isdir(get_local_path(url)):
                directory = get_absolute_url(url)
                paths = list_tables(directory, target)
                for path, partition in zip(paths, parse_partitions(directory, paths)):
                    tables.append(self._open_table(path, spill.storage, partition))
                if is_metadata_table(paths[0]):
                    media_directories.append(directory)
            else:
                tables += [self._open_table(path, spill.storage, {}) for path in _expand_tables(item, spill.storage)]
        if not tables:
            raise ValueError("tables is empty.")
        roles = self._create_roles(self.paths or self._find_path_columns(tables, bool(media_directories)))

        required_columns = [*self.paths, *self.rename, *filter(None, [self.key])]
        required_columns += [name for name in self.text if name.lower() not in self.rename.values()]
        scan = TableScan(roles, self.text, required_columns)
        with runner.create_progress_bar("Checking", "rows") as progress_bar:
            for table in tables:
                scan.scan_table(table, progress_bar.update)
        class_names = scan.get_class_names()
        with runner.create_progress_bar("Reading", "rows", scan.row_count) as progress_bar:
            tasks = self._create_tasks(spill, tables, roles, scan, class_names)
            parts = runner.map(spill_rows, tasks, lambda part: progress_bar.update(len(part.entries)))
        if media_directories and (unlisted := self._find_unlisted_files(media_directories, tables, roles, target)):
            scan.left_out["not in the metadata table"] = unlisted
        return SourceSamples(parts, class_names, dict(scan.left_out))

    def _create_roles(self, path_columns: Sequence[str]) -> ColumnRoles:
        rename = {old_name.lower(): new_name for old_name, new_name in self.rename.items()}
        return ColumnRoles(tuple(map(str.lower, path_columns)), (self.key or "__key__").lower(), rename)

    def _open_table(self, url: str, storage: Storage, partition: dict[str, Any]) -> TableFile:
        roles = self._create_roles(self.paths or ["path", "file_name"])
        return TableFile(
            url, storage, self.encoding, self.delimiter, self.header_row, self.no_quotes, roles.has_role, partition
        )

    def _get_root(self, table: TableFile) -> str | None:
        if self.root:
            return get_absolute_url(os.fspath(self.root))
        return os.path.dirname(get_absolute_url(table.url)) if is_local(table.url) else None

    def _find_path_columns(self, tables: list[TableFile], is_media_directory: bool) -> list[str]:
        """Return the default for `paths`, based on the first row of the first table."""
        table = tables[0]
        if not is_metadata_table(table.url) and not table.types.media:
            return ["path"]
        with contextlib.closing(table.read_rows()) as rows:
            _, row = next(rows, (0, {}))
        row = {column.strip().lower(): value for column, value in row.items()}
        if table.types.media:
            return ["path"] if self._names_separate_file(table, row) else []
        if columns := list(filter(is_file_name_column, row)):
            return columns
        if is_media_directory and "path" not in row:
            raise ValueError(
                f"{redact_url(table.url)} has no column file_name. Pass --paths COLUMN to name the column with the "
                "file paths, or --from folder (FolderSource) to write the files without the table."
            )
        return ["path"]

    def _names_separate_file(self, table: TableFile, row: dict[str, Any]) -> bool:
        """Return whether the `path` cell of `row` names a file to add, rather than the origin of an embedded file."""
        if not isinstance(path := row.get("path"), str):
            return False
        embedded_cells = (row[column.strip().lower()] for column in table.types.media)
        if any(cell and get_file_name(cell["path"] or "") == get_file_name(path) for cell in embedded_cells):
            return False
        try:
            find_file(self._get_root(table), path)
        except ValueError, OSError:
            return False
        return True

    def _create_tasks(
        self,
        spill: SpillDirectory,
        tables: list[TableFile],
        roles: ColumnRoles,
        scan: TableScan,
        class_names: list[str] | None,
    ) -> Iterator[RowTask]:
        class_numbers = None if class_names is None else {name: number for number, name in enumerate(class_names)}
        reserved_fields = scan.find_reserved_fields(tables)
        first_index = 0
        for table in tables:
            parsers = scan.create_cell_parsers(table, self.decimal) if table.is_text else None
            converter = RowConverter(
                redact_url(table.url),
                self._get_root(table),
                roles,
                table.types,
                parsers,
                class_numbers,
                reserved_fields,
            )
            for rows in _batch_rows(table.read_rows()):
                yield RowTask(spill, converter, first_index, rows)
                first_index += len(rows)

    def _find_unlisted_files(
        self, directories: list[str], tables: list[TableFile], roles: ColumnRoles, target: OutputPattern
    ) -> list[str]:
        """Return the data files in `directories` that no row of `tables` names."""
        listed_paths = {table.url for table in tables}
        for table in tables:
            root = self._get_root(table)
            for _, row in table.read_rows():
                for value in (value for column, value in row.items() if roles.get_role(column) == "path"):
                    for path in value if isinstance(value, list) else [value]:
                        if isinstance(path, str) and path.strip():
                            listed_paths.add(os.path.normpath(os.fsdecode(find_file(root, path).path)))
        return [
            os.path.relpath(path, directory)
            for directory in directories
            for path in sorted(walk_data_files(directory, target))
            if path not in listed_paths
        ]


def _expand_tables(item: str | os.PathLike[str], storage: Storage) -> list[str]:
    url = os.fspath(item)
    if not get_basename(url).lower().endswith(".json"):
        return expand_urls(item, storage)
    # `expand_urls` would parse a .json file as a list of shards.
    if is_local(url) and os.path.exists(get_local_path(url)):
        return [url]
    patterns = braceexpand(url, escape=False)
    return [
        match for pattern in patterns for match in (expand_urls(pattern, storage) if has_glob(pattern) else [pattern])
    ]


def _batch_rows(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    estimated_size = 0
    for row in rows:
        batch.append(row)
        if len(batch) % _SIZE_SAMPLING_INTERVAL == 1:
            estimated_size += _SIZE_SAMPLING_INTERVAL * _estimate_size(row[1])
        if len(batch) == _MAX_ROWS_PER_TASK or estimated_size > TASK_MEMORY_BYTES // 2:
            yield batch
            batch, estimated_size = [], 0
    if batch:
        yield batch


def _estimate_size(value: Any) -> int:
    if isinstance(value, (dict, list)):
        return sum(map(_estimate_size, value.values() if isinstance(value, dict) else value))
    return 32 + (len(value) if isinstance(value, (str, bytes)) else 0)
