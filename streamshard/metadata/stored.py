"""The metadata files of a list of shards, as one table."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import Any

from streamshard.errors import MissingShardError, ShardError
from streamshard.metadata.columns import concatenate_columns, conform_column, find_common_type
from streamshard.metadata.extraction import JSON_SIZE_SUFFIX
from streamshard.metadata.files import REMEDY, open_metadata_file
from streamshard.storage.process import map_concurrently
from streamshard.storage.store import METADATA_SUFFIX, Storage
from streamshard.storage.urls import is_local, redact_url
from streamshard.tar.catalog import Catalog

MAX_CONCURRENT_READS = 32


def create_missing_metadata_error(shard_url: str) -> ShardError:
    """Return the error for the shard at `shard_url`, which has no metadata file."""
    return ShardError(f"{redact_url(shard_url)} has no metadata. {REMEDY} If they have an index_dir, pass that too.")


class StoredMetadata:
    """The columns in the metadata files of the non-empty `shards` of `catalog`. Opening it checks every file.

    Attributes:
        types: The Arrow type of each column, by name. It is empty if the first shard has no metadata file.
    """

    def __init__(self, catalog: Catalog, storage: Storage, shards: Sequence[int]) -> None:
        self._catalog, self._storage = catalog, storage
        self._is_remote = any(
            not is_local(storage.get_sidecar_url(catalog.urls[shard], METADATA_SUFFIX) or "") for shard in shards
        )
        self._schemas: dict[bytes, Any] = {}
        if len(shards) > 0 and storage.probe_sidecar(lambda _: self._add_schema(shards[0]), catalog.urls[shards[0]]):
            self._map_shards(self._add_required_schema, shards[1:])
        types_by_name = defaultdict(set)
        for schema in self._schemas.values():
            for field in schema:
                types_by_name[field.name].add(field.type)
        self._stored_names = {_get_public_name(name, types_by_name): name for name in types_by_name}
        self.types = {
            name: find_common_type(types_by_name[stored_name])
            for name, stored_name in sorted(self._stored_names.items())
        }

    def _map_shards[T](self, function: Callable[[int], T], shards: Sequence[int]) -> list[T]:
        return map_concurrently(function, shards, MAX_CONCURRENT_READS if self._is_remote else 1)

    def _open_file(self, shard: int) -> AbstractContextManager[Any]:
        catalog = self._catalog
        assert catalog.counts is not None and catalog.digests is not None
        sample_count, digest = int(catalog.counts[shard]), int(catalog.digests[shard])
        return open_metadata_file(catalog.urls[shard], self._storage, sample_count, digest)

    def _add_schema(self, shard: int) -> bool:
        with self._open_file(shard) as file:
            schema = file.schema_arrow.remove_metadata()
        self._schemas[schema.serialize().to_pybytes()] = schema
        return True

    def _add_required_schema(self, shard: int) -> None:
        try:
            self._add_schema(shard)
        except MissingShardError:
            raise create_missing_metadata_error(self._catalog.urls[shard]) from None

    def read_columns(self, names: Sequence[str], shards: Sequence[int]) -> dict[str, Any]:
        """Return a chunked array for each of `names`, with the rows of `shards`."""

        def read_shard(shard: int) -> list[Any]:
            with self._open_file(shard) as file:
                # `ParquetFile.read` would take a name as a prefix of dotted names.
                stored_names = file.schema.names
                indices = [index for index, name in enumerate(stored_names) if name in requested_names]
                table = file.reader.read_all(column_indices=indices, use_threads=False)
            return [conform_column(table, self._stored_names[name], self.types[name]) for name in names]

        requested_names = {self._stored_names[name] for name in names}
        parts = self._map_shards(read_shard, shards) if names else []
        return {
            name: concatenate_columns([part[index] for part in parts], self.types[name])
            for index, name in enumerate(names)
        }


def _get_public_name(stored_name: str, stored_names: Container[str]) -> str:
    """Return FIELD.size for the size of a JSON field, unless a JSON value has that name."""
    size_name = stored_name.removesuffix(JSON_SIZE_SUFFIX) + ".size"
    return size_name if stored_name.endswith(JSON_SIZE_SUFFIX) and size_name not in stored_names else stored_name
