"""All metadata of a dataset: the stored columns and those of user-defined tables, in the order of the catalog."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from streamshard.codecs.extras import import_optional
from streamshard.errors import ShardError
from streamshard.metadata.columns import KEY_COLUMN, URL_COLUMN, create_text_column, is_number_type
from streamshard.metadata.stored import StoredMetadata, create_missing_metadata_error
from streamshard.metadata.tables import JoinedTables
from streamshard.storage.store import Storage
from streamshard.storage.urls import redact_url
from streamshard.tar.catalog import Catalog
from streamshard.tar.indexed import IndexedShards
from streamshard.tar.table import find_run_boundaries

pa = import_optional("pyarrow", "parquet")
pc = import_optional("pyarrow.compute", "parquet")

_BATCH_ROW_COUNT = 1 << 18
_INT32 = np.iinfo(np.int32)


def create_unknown_column_error(name: str, column_names: Collection[str]) -> ValueError:
    """Return the error for `name`, which is none of `column_names`."""
    return ValueError(f"The metadata has no column {name!r}. Its columns are: {', '.join(column_names)}.")


class DatasetMetadata:
    """A table with a row for each sample of `catalog`, which is read by column and in batches.

    Args:
        catalog: The shards, which must be indexed.
        storage: The settings for accessing the metadata.
        tables: User-defined tables, as `JoinedTables` takes them. Their columns replace stored ones of the same name.

    Attributes:
        types: The Arrow type of each column, by name.
    """

    def __init__(self, catalog: Catalog, storage: Storage, tables: Sequence[Any] = ()) -> None:
        if catalog.counts is None:
            raise ShardError(
                f"Metadata needs an index for every shard, such as {redact_url(catalog.urls[0])}. "
                "Run `streamshard index --metadata` on them; they must be readable by range."
            )
        self._catalog, self._counts, self._storage = catalog, catalog.counts, storage
        self._shards = np.flatnonzero(catalog.counts)
        self._stored = StoredMetadata(catalog, storage, self._shards.tolist())
        if not self._stored.types and not tables and catalog.total:
            raise create_missing_metadata_error(catalog.urls[int(self._shards[0])])
        self._joined = JoinedTables(tables, storage, lambda: self._read_keys(self._shards.tolist()))
        identity_types = {KEY_COLUMN: pa.large_string(), URL_COLUMN: pa.dictionary(pa.int32(), pa.string())}
        self.types: dict[str, Any] = identity_types | self._stored.types | self._joined.types | identity_types

    def check_columns(self, names: Collection[str]) -> None:
        """Raise a `ValueError` that lists the columns, unless all of `names` are among them."""
        for name in names:
            if name not in self.types:
                raise create_unknown_column_error(name, self.types)

    def iterate_batches(self, names: Sequence[str]) -> Iterator[tuple[slice, dict[str, Any]]]:
        """Yield consecutive ranges of sample positions, each with a chunked array for each of the columns `names`."""
        self.check_columns(names)
        joined_columns = {name: self._joined.read_column(name) for name in names if name in self._joined.types}
        stored_names = [name for name in names if name not in (KEY_COLUMN, URL_COLUMN, *joined_columns)]
        firsts = self._catalog.firsts
        boundaries = find_run_boundaries(firsts[self._shards] // _BATCH_ROW_COUNT).tolist()
        for start, stop in zip(boundaries, boundaries[1:]):
            shards = self._shards[start:stop].tolist()
            positions = slice(int(firsts[shards[0]]), int(firsts[shards[-1] + 1]))
            columns = self._stored.read_columns(stored_names, shards)
            columns |= {name: column[positions] for name, column in joined_columns.items()}
            if KEY_COLUMN in names:
                columns[KEY_COLUMN] = self._read_keys(shards)
            if URL_COLUMN in names:
                columns[URL_COLUMN] = self._create_url_column(shards)
            yield positions, {name: columns[name] for name in names}
        pa.default_memory_pool().release_unused()  # A training process has no further use for Arrow's free pages.

    def _read_keys(self, shards: list[int]) -> Any:
        if self._stored.types:
            return self._stored.read_columns([KEY_COLUMN], shards)[KEY_COLUMN].cast(pa.large_string())
        chunks = []
        for shard in shards:
            with closing(IndexedShards(self._catalog, self._storage)) as indexed_shards:
                chunks.append(create_text_column(indexed_shards.read_shard_table(shard).get_keys()))
        return pa.chunked_array(chunks, pa.large_string())

    def _create_url_column(self, shards: list[int]) -> Any:
        urls = create_text_column([redact_url(self._catalog.urls[shard]) for shard in shards])
        encoded_urls = urls.cast(pa.string()).dictionary_encode()
        return pa.chunked_array([encoded_urls.take(np.arange(len(shards)).repeat(self._counts[shards]))])

    def read_numbers(self, name: str, subset: np.ndarray | None) -> np.ndarray:
        """Return the numeric column `name` for all samples, as int32 if its values fit, or else int64 or float64.

        A missing value is an error if its position is in the sorted array `subset`, or if that is None. Otherwise it
        becomes 0.
        """
        self.check_columns([name])
        if not is_number_type(data_type := self.types[name]):
            raise ValueError(f"The column {name!r} must be numeric, and it has the type {data_type}.")
        values = np.empty(self._catalog.total, np.int32 if pa.types.is_integer(data_type) else np.float64)
        for positions, columns in self.iterate_batches([name]):
            column = columns[name]
            if column.null_count or pa.types.is_floating(data_type):
                is_missing = pc.is_null(column, nan_is_null=True)
                self._reject_missing_values(name, np.flatnonzero(is_missing.to_numpy()) + positions.start, subset)
                column = pc.if_else(is_missing, pa.scalar(0, data_type), column)
            batch = column.to_numpy()
            if values.dtype == np.int32 and not _INT32.min <= batch.min() <= batch.max() <= _INT32.max:
                values = values.astype(np.int64)
            values[positions] = batch
        values.flags.writeable = False
        return values

    def _reject_missing_values(self, name: str, positions: np.ndarray, subset: np.ndarray | None) -> None:
        if subset is not None:
            positions = positions.astype(subset.dtype)  # Otherwise `searchsorted` converts all of `subset`.
            positions = positions[subset.searchsorted(positions, "right") > subset.searchsorted(positions)]
        if len(positions):
            (shard,), (index,) = self._catalog.locate(positions[:1])
            quoted_name = '"' + name.replace('"', '""') + '"'
            raise ShardError(
                f"The sample {self._read_keys([int(shard)])[int(index)].as_py()!r} in "
                f"{redact_url(self._catalog.urls[shard])} has no value in the column {name!r}. Write the metadata "
                f"again, or exclude such samples with where='{quoted_name} IS NOT NULL'."
            )
