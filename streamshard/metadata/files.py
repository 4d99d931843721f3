"""The metadata file of a shard: Parquet, with a row for each sample. docs/metadata.md describes the format."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from streamshard.codecs.extras import import_optional
from streamshard.errors import ShardError
from streamshard.metadata.columns import KEY_COLUMN
from streamshard.storage.seekable import open_seekable
from streamshard.storage.store import METADATA_SUFFIX, Storage
from streamshard.storage.urls import redact_url

pa = import_optional("pyarrow", "parquet")
pq = import_optional("pyarrow.parquet", "parquet")

VERSION = 1
REMEDY = "Run `streamshard index --metadata` on the shards."

_FOOTER_KEY = b"streamshard"


def pack_metadata(columns: Mapping[str, Any], digest: int) -> bytes:
    """Return the metadata file with the Arrow arrays `columns`, for the shard whose index has `digest`."""
    table, sink = pa.table(dict(columns)), pa.BufferOutputStream()
    dictionary_columns = [name for name in columns if name != KEY_COLUMN]
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        use_dictionary=dictionary_columns,
        write_statistics=False,
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_FOOTER_KEY: orjson.dumps({"version": VERSION, "digest": f"{digest:016x}"})})
    return sink.getvalue().to_pybytes()


@contextlib.contextmanager
def open_parquet_file(url: str, storage: Storage, remedy: str) -> Iterator[Any]:
    """Yield the `ParquetFile` at `url`. If it is damaged, raise a `ShardError` that ends with `remedy`."""
    with storage.open(url) as blob, open_seekable(blob) as file:
        try:
            # Without pre_buffer, no thread of Arrow calls into Python, which would be unsafe at a fork or at exit.
            with pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True) as parquet_file:
                yield parquet_file
        except ShardError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ShardError(f"{redact_url(url)} cannot be read as Parquet ({str(error).strip()}). {remedy}") from None


@contextlib.contextmanager
def open_metadata_file(shard_url: str, storage: Storage, sample_count: int, digest: int) -> Iterator[Any]:
    """Yield the `ParquetFile` of a shard, after checking it against the `sample_count` and `digest` of the index."""
    url = storage.get_sidecar_url(shard_url, METADATA_SUFFIX) or ""
    with open_parquet_file(url, storage, REMEDY) as parquet_file:
        try:
            footer = orjson.loads(parquet_file.metadata.metadata[_FOOTER_KEY])
            version = footer["version"]
        except ValueError, TypeError, KeyError:
            raise ShardError(f"{redact_url(url)} is not a metadata file of streamshard. {REMEDY}") from None
        if version != VERSION:
            raise ShardError(
                f"{redact_url(url)} has format version {version}, and this streamshard reads version {VERSION}. "
                "Upgrade streamshard, or run `streamshard index --metadata` on the shards."
            )
        if (footer.get("digest"), parquet_file.metadata.num_rows) != (f"{digest:016x}", sample_count):
            raise ShardError(
                f"The metadata of {redact_url(shard_url)} is stale: the shard changed after it was written. {REMEDY}"
            )
        yield parquet_file
