"""The task that computes and stores the metadata of one indexed shard."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from streamshard.codecs.extras import import_optional
from streamshard.errors import ShardError
from streamshard.metadata.extraction import Row, extract_columns, get_size_column
from streamshard.storage.store import METADATA_SUFFIX, Storage
from streamshard.storage.urls import redact_url
from streamshard.tar.catalog import read_index_headers
from streamshard.tasks.pickling import pickle_code
from streamshard.tasks.reading import read_shard
from streamshard.tasks.runner import Runner

type MetadataFunction = Callable[[dict[str, Any]], Mapping[str, Any] | None]

MAX_COLUMN_COUNT = 1000


@dataclass(frozen=True)
class MetadataTask:
    """Writes the metadata files of shards in `storage`. `code` is the pickle of the user's function, or of None."""

    storage: Storage
    code: bytes

    @staticmethod
    def create(metadata: bool | MetadataFunction | None, storage: Storage) -> MetadataTask | None:
        """Return the task for the argument `metadata` of `index` or `write`, or None if it asks for no metadata."""
        if metadata is None or metadata is False:
            return None
        if metadata is not True and not callable(metadata):
            raise TypeError(f"metadata must be True, or a function from a sample to columns, not {metadata!r}.")
        import_optional("pyarrow", "parquet")
        return MetadataTask(storage, pickle_code(None if metadata is True else metadata))

    def write_files(self, runner: Runner, urls: list[str]) -> tuple[list[str], list[str]]:
        """Write the metadata of `urls`. Return messages on the shards that failed, and those with damaged fields."""
        results = runner.map_shards("Metadata", self._run, urls)
        errors = [result for result in results if isinstance(result, str)]
        return errors, [message for result in results if isinstance(result, list) for message in result]

    def _run(self, url: str) -> list[str] | str:
        from streamshard.metadata.files import pack_metadata

        builder = _ColumnBuilder(redact_url(url), pickle.loads(self.code))
        try:
            (header,) = read_index_headers([url], self.storage)
            if header is None:
                return (
                    f"{redact_url(url)} has no index, so it cannot have metadata. Write it again as .tar or .tar.zst."
                )
            for sample_range in read_shard(url, self.storage):
                for key, fields in sample_range.samples():
                    builder.add_sample(key, fields)
        except ShardError as error:
            return str(error)
        data = pack_metadata(builder.build_columns(), header.digest)
        self.storage.write_object(self.storage.get_sidecar_url(url, METADATA_SUFFIX) or "", data)
        return builder.describe_unreadable_fields()


class _ColumnBuilder:
    """Collects the rows of the shard at `url`, with the columns that the user's `function` adds."""

    def __init__(self, url: str, function: MetadataFunction | None) -> None:
        self._url, self._function = url, function
        self._keys: list[str] = []
        self._columns: dict[str, list[Any]] = {}
        self._unreadable_count = 0
        self._first_unreadable = ""

    def add_sample(self, key: str, fields: dict[str, bytes]) -> None:
        row: Row = {}
        for field, data in fields.items():
            row[get_size_column(field)] = len(data)
            try:
                row |= extract_columns(field, data)
            except ImportError, MemoryError:
                raise
            except Exception as error:  # The media libraries raise many types for a damaged file.
                self._unreadable_count += 1
                self._first_unreadable = self._first_unreadable or f"{key}.{field} ({type(error).__name__})"
        if self._function is not None:
            try:
                row |= _convert_columns(self._function({"__key__": key, "__url__": self._url, **fields}))
            except Exception as error:
                error.add_note(f"The metadata function failed on the sample {key!r} in {self._url}.")
                raise
        for name, value in row.items():
            column = self._columns.setdefault(name, [])
            column += [None] * (len(self._keys) - len(column))
            column.append(value)
        self._keys.append(key)
        if len(self._columns) > MAX_COLUMN_COUNT:
            raise ShardError(
                f"The metadata of {self._url} has more than the limit of {MAX_COLUMN_COUNT:,} columns, such as "
                f"{next(reversed(self._columns))!r}. Each field name and each key of a JSON object is a column."
            )

    def build_columns(self) -> dict[str, Any]:
        from streamshard.metadata.columns import KEY_COLUMN, create_column, create_text_column

        columns = {KEY_COLUMN: create_text_column(self._keys)}
        for name, values in sorted(self._columns.items()):
            padded_values = values + [None] * (len(self._keys) - len(values))
            columns[name.encode(errors="backslashreplace").decode()] = create_column(padded_values)
        return columns

    def describe_unreadable_fields(self) -> list[str]:
        if not self._unreadable_count:
            return []
        return [
            f"{self._url}: {self._unreadable_count:,} of its members cannot be parsed, such as "
            f"{self._first_unreadable}. Their columns are null, except for the size."
        ]


def _convert_columns(result: Any) -> Row:
    """Return the `result` of the user's function with built-in Python values."""
    if result is not None and not isinstance(result, Mapping):
        raise TypeError(f"The metadata function must return a dict of columns or None, not {type(result).__name__}.")
    row: Row = {}
    for name, value in (result or {}).items():
        if not isinstance(name, str) or not name or name.startswith("__"):
            raise ValueError(f"A column's name must be a non-empty string that does not start with __, not {name!r}.")
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if value is None or isinstance(value, bool):
            row[name] = value
        elif isinstance(value, Real):
            row[name] = int(value) if isinstance(value, Integral) else float(value)
        elif isinstance(value, str):
            row[name] = value
        else:
            raise TypeError(f"The column {name!r} must be a number, bool, str or None, not {type(value).__name__}.")
    return row
