"""The first pass over the tables of a source, for the properties of whole columns."""

import contextlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from streamshard.storage.urls import redact_url
from streamshard.tasks.columns import ColumnRoles, parse_label
from streamshard.tasks.media_cells import get_media_extension, get_path_extension, is_media_cell
from streamshard.tasks.rows import TableFile
from streamshard.tasks.type_inference import MISSING_VALUES, TypeInference

_PROGRESS_INTERVAL = 8192


class TableScan:
    """Finds the class names, the types of CSV columns, and the field names that several columns compete for.

    Args:
        roles: The role of each column.
        text_columns: The columns that are never parsed as numbers.
        required_columns: The columns that every table must have.
    """

    def __init__(self, roles: ColumnRoles, text_columns: Sequence[str], required_columns: Sequence[str]) -> None:
        self._roles = roles
        self._text_columns = set(map(str.lower, text_columns))
        self._required_columns = required_columns
        self._classes_are_names = any(map(roles.is_class, self._text_columns))
        self._type_inferences: dict[str, TypeInference] = {}
        self._label_locations: dict[int | str, tuple[TableFile, int]] = {}
        self._file_columns: dict[str, None] = {}
        self._other_fields: set[str] = set()
        self.row_count = 0
        self.left_out: dict[str, list[str]] = defaultdict(list)

    def scan_table(self, table: TableFile, report_progress: Callable[[int], object]) -> None:
        """Read `table`, calling `report_progress` with the number of rows read since the previous call."""
        columns: dict[str, None] = {}
        class_columns: list[str] = []
        inferences: list[tuple[str, TypeInference]] = []
        seen_labels: set[Any] = set()

        def register_column(column: str, value: Any = None) -> bool:
            """Classify `column`, and return whether the scan needs its values."""
            if column not in columns:
                columns[column] = None
                role = self._roles.get_role(column)
                if role == "path" or column in table.types.media or is_media_cell(value):
                    self._file_columns[column] = None
                elif role is None and column in table.types.binary:
                    self._other_fields.add(self._roles.get_name(column).lower())
                else:
                    self._other_fields.add(role or "json")
                if role == "cls":
                    class_columns.append(column)
                elif role is None and table.is_text:
                    inference = TypeInference(()) if column.lower() in self._text_columns else TypeInference()
                    inferences.append((column, self._type_inferences.setdefault(column, inference)))
            return column in class_columns

        initial_row_count = self.row_count
        for row_number, row in table.read_rows(register_column):
            if not row.keys() <= columns.keys():
                for column, value in row.items():
                    register_column(column, value)
            for column in class_columns:
                value = row.get(column)
                if value.__hash__ is None or value not in seen_labels:
                    self._add_label(table, row_number, value)
                    seen_labels.add(value)
            for column, inference in inferences:
                if inference.is_undecided:
                    inference.add_cell(row_number, row[column])
            self.row_count += 1
            if self.row_count % _PROGRESS_INTERVAL == 0:
                report_progress(_PROGRESS_INTERVAL)
        if self.row_count > initial_row_count:
            self._check_required_columns(table, list(columns))
        if table.is_text and (header_row := table.find_header()[1]) > 1:
            self.left_out["above the header"].append(f"rows 1 to {header_row - 1} of {redact_url(table.url)}")

    def _add_label(self, table: TableFile, row_number: int, value: Any) -> None:
        try:
            if isinstance(value, (list, dict)):
                raise ValueError("a class is one number or name. Use --rename cls=labels")
            label = None if type(value) is bytes else parse_label(value, self._classes_are_names)
        except ValueError as error:
            raise table.create_row_error(row_number, f"{error}, which keeps the column in json.") from None
        if label is not None:
            self._label_locations.setdefault(label, (table, row_number))

    def _check_required_columns(self, table: TableFile, columns: list[str]) -> None:
        normalized_columns = {column.strip().lower() for column in columns}
        for name in self._required_columns:
            if name.lower() not in normalized_columns:
                column_list = ", ".join(map(repr, columns[:30]))
                raise ValueError(f"{redact_url(table.url)} has no column {name!r}, only {column_list}.")

    def get_class_names(self) -> list[str] | None:
        """Return the sorted class names, or None if the classes are numbers."""
        names = sorted(label for label in self._label_locations if isinstance(label, str))
        if len(names) == len(self._label_locations):
            if not self._classes_are_names:
                self._reject_misspellings(names)
            return names or None
        for name in names:
            if name not in MISSING_VALUES:
                table, row_number = self._label_locations[name]
                raise table.create_row_error(
                    row_number, f"the class is {name[:40]!r}, and others are numbers. Correct it, or pass --text cls."
                )
        return None

    def _reject_misspellings(self, names: list[str]) -> None:
        spellings: dict[str, str] = {}
        for name in names:
            normalized = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".,;").split())
            # In a dataset of letters, A and a are different classes.
            if len(normalized) > 1 and (other_name := spellings.setdefault(normalized, name)) != name:
                table, row_number = self._label_locations[name]
                raise table.create_row_error(
                    row_number,
                    f"the class {name!r} looks like {other_name!r} of row {self._label_locations[other_name][1]}. "
                    "Spell them the same, or pass --text cls if they are two classes.",
                )

    def find_reserved_fields(self, tables: Sequence[TableFile]) -> dict[str, frozenset[str]]:
        """Return, for each file column of `tables`, the extensions that need the column name as a prefix.

        The decision covers all rows, so that a field name never refers to different columns in different samples.
        """
        extensions: dict[str, set[str]] = {column: set() for column in self._file_columns}
        if len(extensions) > 1:
            for table in tables:
                for _, row in table.read_rows(extensions.__contains__):
                    for column in extensions.keys() & row.keys():
                        if extension := _get_cell_extension(row[column]):
                            extensions[column].add(extension)
        # One column may be spelled in different cases in different tables.
        extensions_by_name: dict[str, set[str]] = defaultdict(set)
        for column, column_extensions in extensions.items():
            extensions_by_name[column.strip().lower()] |= column_extensions
        used_fields = set(self._other_fields)
        reserved_by_name = {}
        for name, column_extensions in extensions_by_name.items():
            if column_extensions.isdisjoint(used_fields):
                reserved_by_name[name] = frozenset(used_fields)
                used_fields |= column_extensions
            else:
                reserved_by_name[name] = frozenset(column_extensions)
        return {column: reserved_by_name[column.strip().lower()] for column in extensions}

    def create_cell_parsers(self, table: TableFile, decimal: str | None) -> dict[str, Callable[[str], Any]]:
        """Return the parser of each `json` column of the CSV `table`. `decimal` is the decimal mark, if specified."""
        delimiter, _, header = table.find_header()
        parsers = {}
        for column in header:
            if (inference := self._type_inferences.get(column)) is None:
                continue
            if inference.stray_word:
                row_number, cell = inference.stray_word
                raise table.create_row_error(
                    row_number,
                    f"{cell[:40]!r} is among numbers. Correct it, or keep the column as text with --text {column!r}.",
                )
            if (parser := inference.create_parser(decimal, delimiter)) is None:
                row_number, cell = inference.example or (0, "")
                raise table.create_row_error(
                    row_number,
                    f"{cell!r} in the column {column!r} can be read in more than one way. Name the decimal mark with "
                    f"--decimal . or --decimal , or keep the column as it is with --text {column!r}.",
                )
            parsers[column] = parser
        return parsers


def _get_cell_extension(value: Any) -> str | None:
    if is_media_cell(value):
        return get_media_extension(value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):  # The second pass reports the error with its row number.
            return get_path_extension(value)
    return None
