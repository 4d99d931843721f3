"""The task that converts table rows to samples."""

import datetime
import decimal
import os
import unicodedata
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from streamshard.codecs.encode import encode_field
from streamshard.codecs.json_text import decode_json_column, json_dumps
from streamshard.tar.records import check_key, encode_name, get_layout
from streamshard.tasks.files import FileReference, create_file_reference, inline_small_files
from streamshard.tasks.media_cells import detect_extension, get_media_extension, get_path_extension, is_media_cell
from streamshard.tasks.parquet import ArrayType, ColumnTypes
from streamshard.tasks.rows import Row
from streamshard.tasks.spill import SpillDirectory, SpillIndex
from streamshard.tasks.type_inference import MISSING_VALUES

TEXT_FIELDS = ("txt", "text", "transcript")
KNOWN_FIELDS = (*TEXT_FIELDS, "cls", "json", "npy")
_MAX_REPORTED_FILES = 5

type _Fields = dict[str, bytes | FileReference]


@dataclass(frozen=True)
class ColumnRoles:
    """The role of each column of a table. All column names are in lower case.

    Attributes:
        paths: The columns that name files.
        key: The column that contains the key.
        rename: The new name of each renamed column.
    """

    paths: tuple[str, ...]
    key: str
    rename: Mapping[str, str]

    def get_role(self, column: str) -> str | None:
        """Return "path", "key", a field name, or None if `column` is an entry in `json`."""
        name = column.strip().lower()
        if name in self.paths:
            return "path"
        if name == self.key:
            return "key"
        name = self.rename.get(name, name).lower()
        return name if name in KNOWN_FIELDS else None

    def has_role(self, column: str) -> bool:
        """Return whether `column` is a path, the key or a field."""
        return self.get_role(column) is not None

    def is_class(self, column: str) -> bool:
        """Return whether `column` becomes the field `cls`."""
        return self.get_role(column) == "cls"

    def get_name(self, column: str) -> str:
        """Return the name of `column` after renaming."""
        return self.rename.get(column.strip().lower(), column)


@lru_cache(maxsize=1 << 15, typed=True)
def parse_label(value: Any, as_name: bool) -> int | str | None:
    """Return the class number or name in the cell `value`, or None if it is empty. `as_name` disables numbers."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    if not text or value != value:
        return None
    if as_name:
        return text
    if isinstance(value, bool):
        return int(value)
    # pandas and spreadsheets write 3 as 3.0.
    integer_part, _, fraction = text.replace(",", ".").partition(".")
    is_numeric = integer_part.removeprefix("-").isdecimal()
    if is_numeric and fraction in ("", "0", "00"):
        return int(integer_part)
    if isinstance(value, str) and not (is_numeric and fraction.isdecimal()):
        return text
    raise ValueError(f"the class {text[:40]!r} is neither an integer nor a name. Use --rename cls=score")


@dataclass(frozen=True)
class RowConverter:
    """Converts the rows of one table to records.

    Attributes:
        table_name: The table's URL, for error messages.
        root: The directory that relative paths start from, or None for a remote table.
        roles: The role of each column.
        types: The column types from the table's schema.
        cell_parsers: The parser of each `json` column, or None unless the table is CSV.
        class_numbers: The number of each class name, or None if the classes are numbers.
        reserved_fields: For each file column, the extensions that another column uses as a field name in any row.
    """

    table_name: str
    root: str | None
    roles: ColumnRoles
    types: ColumnTypes
    cell_parsers: Mapping[str, Callable[[str], Any]] | None
    class_numbers: Mapping[str, int] | None
    reserved_fields: Mapping[str, frozenset[str]]

    def convert_rows(self, rows: list[Row], first_index: int) -> Iterator[list[Any]]:
        """Yield the record of each of `rows`. `first_index` is the dataset index of the first row."""
        roles_by_header: dict[tuple[str, ...], list[tuple[str | None, str]]] = {}
        missing_files = []
        for index, (row_number, row) in enumerate(rows, first_index):
            if (roles := roles_by_header.get(header := tuple(row))) is None:
                roles = [(self.roles.get_role(column), self.roles.get_name(column)) for column in header]
                roles_by_header[header] = roles
            try:
                yield self._convert_row(index, row, roles)
            except FileNotFoundError as error:
                missing_files.append(f"row {row_number}: {error}")
            except (ValueError, TypeError, OSError) as error:
                raise ValueError(f"{self.table_name}, row {row_number}: {str(error).rstrip('.')}.") from None
        if missing_files:
            ellipsis = "; and more" if len(missing_files) > _MAX_REPORTED_FILES else ""
            raise FileNotFoundError(
                f"{self.table_name}, {'; '.join(missing_files[:_MAX_REPORTED_FILES])}{ellipsis}. "
                f"Paths are relative to {self.root}; pass --root to use another directory."
            )

    def _convert_row(self, index: int, row: dict[str, Any], roles: list[tuple[str | None, str]]) -> list[Any]:
        key = empty_path_column = None
        fields: _Fields = {}
        files: list[tuple[str, str, str, bytes | FileReference]] = []
        json_entries: dict[str, Any] = {}
        binary_columns, cell_parsers = self.types.binary, self.cell_parsers
        for (column, value), (role, name) in zip(row.items(), roles):
            if type(value) is dict and is_media_cell(value):
                if (content := self._load_media(value)) is not None:
                    files.append((column, name, get_media_extension(value) or name.lower(), content))
            elif role is None and column not in binary_columns:
                json_entries[name] = value if cell_parsers is None else cell_parsers[column](value)
            elif role is None and isinstance(value, (list, dict)):
                json_entries[name] = self._extract_files(value, name.lower(), fields)
            elif role == "key":
                key = _parse_key(value)
            elif role == "path":
                if isinstance(value, list):
                    cells = [{"bytes": None, "path": path} for path in value]
                    json_entries[name] = self._extract_files(cells, name.lower(), fields)
                elif value is None or not str(value).strip():
                    empty_path_column = column
                else:
                    files.append((column, name, get_path_extension(str(value)), find_file(self.root, str(value))))
            elif (data := self._encode_cell(column, role, value)) is not None:
                _add_field(fields, role or name.lower(), data)
        if empty_path_column is not None and not files:
            raise ValueError(f"the column {empty_path_column!r} names no file. Fill it in, or delete the row")
        if json_entries:
            fields["json"] = _merge_json(fields.get("json"), json_entries)
        for column, name, extension, content in files:
            is_reserved = extension in fields or extension in self.reserved_fields.get(column, ())
            _add_field(fields, f"{name.lower()}.{extension}" if is_reserved else extension, content)
        field_order, layout = get_layout(tuple(fields))
        if key is not None:
            check_key(key, layout)
        elif self.roles.key != "__key__":
            raise ValueError(f"there is no column {self.roles.key!r}")
        return [key or b"%09d" % index, layout, *map(fields.__getitem__, field_order)]

    def _load_media(self, cell: dict[str, Any]) -> bytes | FileReference | None:
        if type(cell["bytes"]) is bytes:
            return cell["bytes"]
        return find_file(self.root, str(cell["path"])) if cell["path"] else None

    def _extract_files(self, value: Any, prefix: str, fields: _Fields) -> Any:
        """Move the files nested in `value` to `fields`, and return `value` with their field names in their place."""
        if type(value) is bytes:
            content, extension = value, detect_extension(value)
        elif is_media_cell(value):
            content, extension = self._load_media(value), get_media_extension(value)  # type: ignore[assignment]
        elif isinstance(value, dict):
            return {name: self._extract_files(item, f"{prefix}.{name.lower()}", fields) for name, item in value.items()}
        elif isinstance(value, (list, tuple)):
            return [self._extract_files(item, f"{prefix}.{index}", fields) for index, item in enumerate(value)]
        else:
            return value
        if content is None:
            return None
        field = f"{prefix}.{extension or 'bin'}"
        _add_field(fields, field, content)
        return field

    def _encode_cell(self, column: str, role: str | None, value: Any) -> bytes | None:
        if value is None or type(value) is bytes:
            return value
        if role == "cls":
            return self._encode_class(value)
        if role in TEXT_FIELDS:
            if isinstance(value, (list, dict)):
                raise ValueError(f"{role} is a {type(value).__name__}, not text. Use --rename to keep it in json")
            return str(value).encode()
        if isinstance(value, str):
            if not value.strip():
                return None
            data = value.encode()
            value = _parse_json(role, data)
            if role == "json":
                return data
        return _dump_json(value) if role == "json" else _encode_array(value, self.types.arrays.get(column))

    def _encode_class(self, value: Any) -> bytes | None:
        if self.class_numbers is None and isinstance(value, str) and value.strip() in MISSING_VALUES:
            return None
        label = parse_label(value, self.class_numbers is not None)
        if label is None:
            return None
        return b"%d" % (int(label) if self.class_numbers is None else self.class_numbers[str(label)])


@dataclass(frozen=True)
class RowTask:
    """A batch of `rows` to convert with `converter` and store in `spill`, starting at dataset index `first_index`."""

    spill: SpillDirectory
    converter: RowConverter
    first_index: int
    rows: list[Row]


def spill_rows(task: RowTask) -> SpillIndex:
    """Run `task`."""
    records = task.converter.convert_rows(task.rows, task.first_index)
    return task.spill.store(f"rows{task.first_index}", inline_small_files(records))


def _add_field(fields: _Fields, name: str, content: bytes | FileReference) -> None:
    if name in fields:
        raise ValueError(f"two columns map to the field {name}")
    fields[name] = content


def _parse_key(value: Any) -> bytes:
    if type(value) not in (int, str) or not str(value).strip():
        raise ValueError(f"the key is {value!r:.40}, not a string or an integer")
    return encode_name(str(value).strip())


def _encode_array(value: Any, array_type: ArrayType | None) -> bytes:
    return encode_field("npy", np.asarray(value) if array_type is None else array_type.convert(value))


def _parse_json(role: str | None, data: bytes) -> Any:
    try:
        return decode_json_column([data])[0]
    except ValueError:
        raise ValueError(f"the column {role} contains {data[:40]!r}, which is not JSON") from None


def _merge_json(json_data: Any, entries: dict[str, Any]) -> bytes:
    """Return the content of the field `json`: that of the column `json`, if there is one, with `entries` added."""
    if json_data is None:
        return _dump_json(entries)
    document = _parse_json("json", json_data)
    if not isinstance(document, dict) or document.keys() & entries.keys():
        raise ValueError("the other columns cannot be added to the column json. Use --rename json=another_name")
    return _dump_json({**document, **entries})


def _dump_json(value: Any) -> bytes:
    try:
        return json_dumps(value)
    except TypeError:
        return json_dumps(_convert_to_json_types(value))


def _convert_to_json_types(value: Any) -> Any:
    """Convert the Parquet types that JSON lacks to strings that preserve their exact values."""
    if isinstance(value, dict):
        return {name: _convert_to_json_types(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_convert_to_json_types, value))
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    return str(value) if isinstance(value, (decimal.Decimal, datetime.timedelta, uuid.UUID)) else value


def find_file(root: str | None, path: str) -> FileReference:
    """Return the local file that the cell `path` names, relative to the directory `root`."""
    if "://" in path or (root is None and not os.path.isabs(path)):
        raise ValueError("a path must name a local file. Download the files, and pass their directory as --root")
    for variant in _generate_path_variants(path):
        try:
            return create_file_reference(os.path.join(root or "", variant))
        except FileNotFoundError, NotADirectoryError:
            continue
    raise FileNotFoundError(f"{path.strip()} does not exist")


def _generate_path_variants(path: str) -> Iterator[str]:
    """Yield `path`, then variants without surrounding spaces, with POSIX separators, and in NFC and NFD."""
    yield path
    path = os.path.expanduser(path.strip().replace("\\", "/"))
    yield path
    yield unicodedata.normalize("NFC", path)
    yield unicodedata.normalize("NFD", path)
