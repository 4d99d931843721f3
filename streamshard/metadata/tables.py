"""User-defined tables, such as the Parquet files of img2dataset, joined to the samples by key."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamshard.codecs.extras import import_optional
from streamshard.errors import MissingShardError, ShardError
from streamshard.metadata.columns import (
    KEY_COLUMN,
    URL_COLUMN,
    concatenate_columns,
    conform_column,
    find_common_type,
)
from streamshard.metadata.files import open_parquet_file
from streamshard.metadata.stored import MAX_CONCURRENT_READS
from streamshard.storage import listing
from streamshard.storage.patterns import expand_urls
from streamshard.storage.process import map_concurrently
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename, is_local, is_stream_url, redact_url

pa = import_optional("pyarrow", "parquet")
pc = import_optional("pyarrow.compute", "parquet")

_KEY_COLUMNS = (KEY_COLUMN, "key")
_REMEDY = "metadata= takes Parquet files, such as 'data/*.parquet'."


@dataclass(frozen=True, eq=False)
class _Part:
    """A Parquet file or an in-memory table. `read_columns` returns a table with the named columns."""

    name: str
    schema: Any
    read_columns: Callable[[list[str]], Any]

    @property
    def key_column(self) -> str:
        for name in _KEY_COLUMNS:
            if name in self.schema.names:
                return name
        raise ShardError(
            f"{self.name} has no column '__key__' or 'key', so its rows cannot be joined to samples. "
            f"Its columns are: {', '.join(self.schema.names)}."
        )


class JoinedTables:
    """The columns of user-defined tables. A column consists of the rows of all files that have it.

    Args:
        sources: Paths, URLs, directories, globs or brace patterns of Parquet files, or pyarrow tables.
        storage: The settings for accessing the files.
        read_sample_keys: Returns the keys of all samples, as a chunked array.

    Attributes:
        types: The Arrow type of each column, by name.
    """

    def __init__(self, sources: Sequence[Any], storage: Storage, read_sample_keys: Callable[[], Any]) -> None:
        self._read_sample_keys = read_sample_keys
        urls = [url for source in sources if not isinstance(source, pa.Table) for url in _find_files(source, storage)]
        self._concurrency = 1 if all(map(is_local, urls)) else MAX_CONCURRENT_READS
        parts = map_concurrently(partial(_open_part, storage), list(dict.fromkeys(urls)), self._concurrency)
        parts += [_Part("the table", table.schema, table.select) for table in sources if isinstance(table, pa.Table)]
        self._parts_by_column: dict[str, list[_Part]] = defaultdict(list)
        for part in parts:
            for name in part.schema.names:
                if name not in (part.key_column, URL_COLUMN):
                    self._parts_by_column[name].append(part)
        self.types = {
            name: _widen_string_type(find_common_type([part.schema.field(name).type for part in column_parts]))
            for name, column_parts in self._parts_by_column.items()
        }
        self._row_indices: dict[tuple[_Part, ...], Any] = {}

    def read_column(self, name: str) -> Any:
        """Return the column `name` with a value for each sample, which is null if no row has the sample's key."""
        parts, data_type = tuple(self._parts_by_column[name]), self.types[name]
        if parts not in self._row_indices:
            self._row_indices[parts] = self._match_keys(parts, name)
        columns = map_concurrently(
            lambda part: conform_column(part.read_columns([name]), name, data_type), parts, self._concurrency
        )
        return concatenate_columns(columns, data_type).take(self._row_indices[parts])

    def _match_keys(self, parts: Sequence[_Part], column_name: str) -> Any:
        """Return the index of each sample's row in the concatenation of `parts`, or null."""
        key_type = find_common_type([part.schema.field(part.key_column).type for part in parts])
        has_integer_keys = pa.types.is_integer(key_type)
        key_type = pa.int64() if has_integer_keys else pa.large_string()

        def read_keys(part: _Part) -> Any:
            return conform_column(part.read_columns([part.key_column]), part.key_column, key_type)

        table_keys = concatenate_columns(map_concurrently(read_keys, parts, self._concurrency), key_type)
        if pc.count_distinct(table_keys).as_py() < len(table_keys) - table_keys.null_count:
            counts = pc.value_counts(table_keys.drop_null())
            key = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
            names = [part.name for part in parts if pc.index(read_keys(part), key).as_py() >= 0]
            raise ShardError(
                f"The column {column_name!r} has several rows for the key {key!r}, in {' and '.join(names[:2])}. "
                "Remove the duplicate rows, or rename the column in one of the tables."
            )
        sample_keys = self._read_sample_keys()
        row_indices = pc.index_in(
            _parse_integer_keys(sample_keys) if has_integer_keys else sample_keys, table_keys, skip_nulls=True
        )
        if len(row_indices) and row_indices.null_count == len(row_indices):
            raise ShardError(
                f"No key in {parts[0].name} belongs to a sample: it has keys such as {table_keys[:3].to_pylist()}, and "
                f"the shards have {sample_keys[:3].to_pylist()}. A sample's key is its file name without extensions."
            )
        return row_indices


def _widen_string_type(data_type: Any) -> Any:
    """Return `large_string` for `string`, of which one array cannot exceed 2 GB."""
    return pa.large_string() if data_type == pa.string() else data_type


def _parse_integer_keys(keys: Any) -> Any:
    """Return `keys` as integers, so that 7 matches "000007". Other keys become null."""
    return pc.if_else(pc.match_substring_regex(keys, r"^0*[0-9]{1,18}$"), keys, None).cast(pa.int64())


def _find_files(source: Any, storage: Storage) -> list[str]:
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"metadata= takes Parquet paths or URLs, or pyarrow tables, not {type(source).__name__}.")
    url = os.fspath(source)
    if is_stream_url(url) or listing.has_glob(url) or not listing.is_directory(url, storage):
        return expand_urls(source, storage, allow_incomplete=True)
    if urls := [file for file in listing.list_files(url, storage) if get_basename(file).lower().endswith(".parquet")]:
        return urls
    raise MissingShardError(f"{redact_url(url)} has no .parquet file. {_REMEDY}")


def _open_part(storage: Storage, url: str) -> _Part:
    def read_columns(names: list[str]) -> Any:
        with open_parquet_file(url, storage, _REMEDY) as file:
            return file.read(names, use_threads=False)

    with open_parquet_file(url, storage, _REMEDY) as file:
        return _Part(redact_url(url), file.schema_arrow, read_columns)
