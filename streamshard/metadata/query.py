"""Reading and filtering the metadata of a dataset. pyarrow and DuckDB are imported when they are first needed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from streamshard.codecs.extras import import_optional
from streamshard.storage.patterns import Urls, expand_urls
from streamshard.storage.store import Storage
from streamshard.tar.catalog import Catalog, build_catalog

if TYPE_CHECKING:
    from streamshard.metadata.dataset import DatasetMetadata


def normalize_tables(tables: Any) -> tuple[Any, ...]:
    """Return the argument `metadata=`, which is None, one source or an iterable of sources, as a tuple."""
    if tables is None:
        return ()
    if isinstance(tables, (str, os.PathLike)) or hasattr(tables, "columns"):
        return (tables,)
    if isinstance(tables, bool) or callable(tables):
        raise TypeError(
            f"metadata= takes Parquet paths or URLs, or pyarrow tables, not {tables!r}. The columns that index or "
            "write has stored are available without it."
        )
    return tuple(tables)


def open_metadata(catalog: Catalog, storage: Storage, tables: Any = None) -> DatasetMetadata:
    """Return the metadata of the shards in `catalog`, joined with the user-defined `tables`."""
    from streamshard.metadata.dataset import DatasetMetadata

    return DatasetMetadata(catalog, storage, normalize_tables(tables))


def iterate_matches(
    metadata: DatasetMetadata, where: str | None, names: Sequence[str] = ()
) -> Iterator[tuple[slice, np.ndarray, dict[str, Any]]]:
    """Yield ranges of sample positions, each with the mask of `where` and the matching rows of the columns `names`."""
    if where is None:
        for positions, columns in metadata.iterate_batches(names):
            yield positions, np.ones(positions.stop - positions.start, bool), columns
        return
    from streamshard.metadata.predicate import Predicate

    with closing(Predicate(where, metadata.types)) as predicate:
        for positions, columns in metadata.iterate_batches(list(dict.fromkeys([*names, *predicate.aliases]))):
            mask = predicate.compute_mask(columns, positions.stop - positions.start)
            yield positions, mask, {name: columns[name].filter(mask) for name in names}


def select_positions(metadata: DatasetMetadata, where: str, sample_count: int) -> np.ndarray:
    """Return the sorted positions, among `sample_count`, of the samples for which `where` is true."""
    # The pages of the unused remainder are never touched, so they take no memory.
    selected = np.empty(sample_count, np.int32 if sample_count < 2**31 else np.int64)
    selected_count = 0
    for positions, mask, _ in iterate_matches(metadata, where):
        indices = np.flatnonzero(mask)
        selected[selected_count : selected_count + len(indices)] = indices + positions.start
        selected_count += len(indices)
    return selected[:selected_count]


def read_metadata(
    urls: Urls,
    columns: str | Sequence[str] | None = None,
    *,
    where: str | None = None,
    metadata: Any = None,
    index_dir: str | os.PathLike[str] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Return a `pyarrow.Table` with a row for each sample, in dataset order. No sample is read.

        labels = read_metadata("train-*.tar", ["cls"])["cls"].to_numpy()

    Args:
        urls: The shards, as `WebDataset` takes them.
        columns: The names of the columns to read. The default is all, with `__key__` and `__url__`.
        where: A SQL condition. Row `i` is then sample `i` of the dataset with the same `where`.
        metadata: Parquet files or pyarrow tables whose columns are joined by key.
        index_dir: The directory or URL of the indexes and the metadata, if they are not beside the shards.
        storage_options: fsspec's options for remote URLs.

    Raises:
        ShardError: A shard has no index, or its metadata is missing, damaged or stale.
        ValueError: A column is unknown, or `where` is invalid.
    """
    pa = import_optional("pyarrow", "parquet")
    storage = Storage(options=storage_options, index_dir=index_dir)
    dataset_metadata = open_metadata(build_catalog(expand_urls(urls, storage), storage), storage, metadata)
    columns = [columns] if isinstance(columns, str) else columns
    names = list(dict.fromkeys(dataset_metadata.types if columns is None else columns))
    tables = [pa.table(batch) for _, _, batch in iterate_matches(dataset_metadata, where, names)]
    empty_table = pa.schema({name: dataset_metadata.types[name] for name in names}).empty_table()
    return pa.concat_tables(tables or [empty_table])
