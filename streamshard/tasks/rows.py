"""Reading the rows of CSV, TSV, JSON Lines and Parquet files, with the row numbers that an editor shows."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import IO, Any, cast

from isal import igzip, isal_zlib

from streamshard.codecs.json_text import decode_json_column
from streamshard.storage.seekable import open_seekable
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename, get_local_path, is_local, redact_url
from streamshard.tasks.parquet import ColumnTypes, get_column_types, open_parquet

Row = tuple[int, dict[str, Any]]

_FORMATS = {
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
}
_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 30
"""The last row in which the header is searched for."""
_DATA_CELL = re.compile(r"[-+]?[\d.,]+|.*\.[A-Za-z]\w{1,3}")
_MAX_CELL_LENGTH = 1 << 28
_READ_ERRORS: Any = (LookupError, EOFError, igzip.BadGzipFile, isal_zlib.error)


def _get_extension(url: str) -> str:
    return get_basename(url).lower().removesuffix(".gz").rpartition(".")[2]


def get_table_format(url: str) -> str | None:
    """Return "csv", "jsonl" or "parquet" according to the extension of `url`, or None."""
    return _FORMATS.get(_get_extension(url))


@dataclass(frozen=True)
class TableFile:
    """The table at `url` in `storage`. `encoding` to `no_quotes` are the arguments of `TableSource`."""

    url: str
    storage: Storage
    encoding: str
    delimiter: str | None
    header_row: int | None
    no_quotes: bool
    has_role: Callable[[str], bool]
    """Whether a column name has a role, which distinguishes a header from a title."""
    partition: Mapping[str, Any] = field(default_factory=dict)
    """Columns with one value for the whole file, from Hive-style directory names. They apply only to Parquet."""

    @cached_property
    def types(self) -> ColumnTypes:
        """The column types in the file's schema."""
        if get_table_format(self.url) != "parquet":
            return ColumnTypes((), frozenset(), {})
        with self._open(needs_seek=True) as file, open_parquet(file, self.url) as table:
            return get_column_types(table.schema_arrow)

    @property
    def is_text(self) -> bool:
        """Whether all values are strings that need type inference."""
        return get_table_format(self.url) == "csv"

    def create_row_error(self, row: int, problem: str) -> ValueError:
        """Return the error for `problem` in the 1-based `row`."""
        return ValueError(f"{redact_url(self.url)}, row {row}: {problem}")

    def read_rows(self, is_selected: Callable[[str], bool] = lambda _: True) -> Generator[Row]:
        """Yield the non-empty rows. Columns for which `is_selected` returns false may be omitted."""
        table_format = get_table_format(self.url)
        if table_format is None:
            raise ValueError(f"{redact_url(self.url)} is not named as a table: .csv, .tsv, .jsonl or .parquet.")
        if table_format == "parquet":
            return self._read_parquet(is_selected)
        return self._read_csv() if table_format == "csv" else self._read_json_lines()

    @contextlib.contextmanager
    def _open(self, needs_seek: bool = False) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as stack:
            file: Any
            if is_local(self.url):
                file = stack.enter_context(open(get_local_path(self.url), "rb"))
            else:
                blob = stack.enter_context(self.storage.open(self.url))
                file = stack.enter_context(
                    open_seekable(blob) if needs_seek else io.BufferedReader(cast(Any, blob.stream()))
                )
            if get_basename(self.url).lower().endswith(".gz"):
                file = stack.enter_context(igzip.open(file))
            yield file

    def _read_lines(self) -> Iterator[str]:
        try:
            with self._open() as file, io.TextIOWrapper(file, self.encoding, newline="") as text:
                first = text.readline().removeprefix("\ufeff")
                if "\0" in first:
                    raise UnicodeError
                yield first
                yield from text
        except UnicodeError:
            raise ValueError(
                f"{redact_url(self.url)} is not {self.encoding} text. Save it as UTF-8, or name its encoding: Excel on "
                "Windows writes --encoding cp1252, or for Unicode text --encoding utf-16."
            ) from None
        except _READ_ERRORS as error:
            raise ValueError(f"{redact_url(self.url)} cannot be read: {error}.") from None

    def _read_json_lines(self) -> Generator[Row]:
        rows = self._parse_json_lines()
        first_rows = list(islice(rows, 2))
        if len(first_rows) == 1 and _get_extension(self.url) == "json":
            row_number, row = first_rows[0]
            if any(isinstance(value, (list, dict)) for value in row.values()):
                raise self.create_row_error(
                    row_number,
                    "this is one nested JSON document, not a table. Write one object on each line, or rename the file "
                    "to .jsonl if it is a single row.",
                )
        yield from first_rows
        yield from rows

    def _parse_json_lines(self) -> Generator[Row]:
        for row_number, line in enumerate(self._read_lines(), 1):
            if line.strip():
                try:
                    (row,) = decode_json_column([line.encode()])
                except (ValueError, RecursionError) as error:
                    cause = getattr(error, "msg", error)
                    raise self.create_row_error(
                        row_number, f"this is not JSON ({cause}). Write one object on each line."
                    ) from None
                if not isinstance(row, dict):
                    raise self.create_row_error(
                        row_number, f"this is a {type(row).__name__}. Write one JSON object on each line."
                    )
                yield row_number, row

    def _read_parquet(self, is_selected: Callable[[str], bool]) -> Generator[Row]:
        with self._open(needs_seek=True) as file, open_parquet(file, self.url) as table:
            columns = list(filter(is_selected, table.schema_arrow.names))
            batches = table.iter_batches(256, columns=columns, use_threads=False)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            if self.partition:
                rows = ({**self.partition, **row} for row in rows)  # type: ignore[assignment]
            yield from enumerate(rows, 1)

    def _read_cells(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
        quoting: Any = csv.QUOTE_NONE if self.no_quotes else csv.QUOTE_MINIMAL
        reader = csv.reader(
            self._read_lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
        )
        is_tsv = delimiter == "\t" or _get_extension(self.url) == "tsv"
        row_number = line_count = 0
        try:
            for row_number, cells in enumerate(reader, 1):
                if is_tsv:
                    if reader.line_num > line_count + 1:
                        self._reject_merged_rows(row_number, cells)
                    line_count = reader.line_num
                if any(map(str.strip, cells)):
                    yield row_number, cells
        except csv.Error as error:
            raise self.create_row_error(
                row_number + 1,
                f"a quote is misplaced ({error}). Correct it, or pass --no-quotes if quotes are only text.",
            ) from None

    def _reject_merged_rows(self, row_number: int, cells: list[str]) -> None:
        """Raise if a quoted cell of a TSV row that spans several lines may be several rows between stray quotes."""
        for cell in cells:
            if ("\n" in cell or "\r" in cell) and ("\t" in cell or len(cells) == 1):
                raise self.create_row_error(
                    row_number,
                    f"the quote before {cell.splitlines()[0][:40]!r} is closed on a later line, which would merge "
                    "rows. Pass --no-quotes if quotes are only text, or else save the table as CSV or JSON Lines.",
                )

    def find_header(self) -> tuple[str, int, list[str]]:
        """Return the delimiter of a CSV file, and the row number and the cells of its header."""
        rows_by_delimiter: dict[str, list[tuple[int, list[str]]]] = {}
        errors = []
        for delimiter in self.delimiter or _DELIMITERS:
            rows_by_delimiter[delimiter] = []
            try:
                for row_number, cells in self._read_cells(delimiter):
                    if row_number > (self.header_row or _MAX_HEADER_ROW) and rows_by_delimiter[delimiter]:
                        break
                    if self.header_row in (None, row_number):
                        rows_by_delimiter[delimiter].append((row_number, [cell.strip() for cell in cells]))
            except ValueError as error:
                errors.append(error)
        candidates = [
            (delimiter, row_number, cells)
            for delimiter, rows in rows_by_delimiter.items()
            for row_number, cells in rows
        ]
        if not candidates:
            raise errors[0] if errors else ValueError(f"{redact_url(self.url)} has no header row.")
        named_candidates = [row for row in candidates if any(map(self.has_role, row[2]))]
        delimiter, row_number, cells = min(
            named_candidates or candidates, key=lambda row: (row[1], -_count_filled_cells(row[2]))
        )
        remedy = "Say which row names the columns with --header-row, or add a header."
        for earlier_number, title in rows_by_delimiter[delimiter]:
            if (
                earlier_number < row_number
                and _count_filled_cells(title) >= _count_filled_cells(cells)
                and " " not in title[0]
            ):
                raise self.create_row_error(
                    row_number, f"this looks like the header, but so does row {earlier_number}. {remedy}"
                )
        if not named_candidates and self.header_row is None:
            if any(map(_DATA_CELL.fullmatch, cells)):
                raise self.create_row_error(
                    row_number, f"{delimiter.join(cells)[:80]!r} looks like data, not like a header. {remedy}"
                )
            if _count_filled_cells(cells) == 1 and any(_count_filled_cells(row[2]) > 1 for row in candidates):
                raise self.create_row_error(
                    row_number, f"{cells[0][:80]!r} looks like a title, not like a header. {remedy}"
                )
        for name, column_count in Counter(filter(None, cells)).items():
            if column_count > 1:
                raise self.create_row_error(row_number, f"{column_count} columns are called {name!r}. Rename one.")
        return delimiter, row_number, cells

    def _read_csv(self) -> Generator[Row]:
        delimiter, header_row, header = self.find_header()
        unnamed_columns = [index for index, name in enumerate(header) if not name]
        for row_number, cells in self._read_cells(delimiter):
            if row_number <= header_row:
                continue
            if len(cells) != len(header) or unnamed_columns:
                self._check_shape(row_number, cells, header, delimiter)
            if cells[0] == header[0] and cells == header:
                raise self.create_row_error(
                    row_number, "this repeats the header. Delete the row, or pass the files separately."
                )
            row = dict(zip(header, cells))
            row.pop("", None)
            yield row_number, row

    def _check_shape(self, row_number: int, cells: list[str], header: list[str], delimiter: str) -> None:
        # pandas writes its row index as a first column without a name.
        first_column = 1 if not header[0] and cells[0].isdecimal() else 0
        for column_index, cell in islice(enumerate(cells), first_column, None):
            if cell.strip() and (column_index >= len(header) or not header[column_index]):
                raise self.create_row_error(
                    row_number,
                    f"{cell[:40]!r} is in column {column_index + 1}, which has no name in the header. Name the "
                    f"column, put quotes around a cell that contains {delimiter!r}, or pass --header-row.",
                )
        if any(header[len(cells) :]):
            raise self.create_row_error(
                row_number,
                f"it has {len(cells)} of the header's {_count_filled_cells(header)} cells, and starts "
                f"{cells[0][:40]!r}. Complete the row, or delete it.",
            )


def _count_filled_cells(cells: list[str]) -> int:
    return sum(map(bool, cells))
