"""Reading Parquet files, and the column types that Python values do not preserve."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from streamshard.codecs.extras import import_optional
from streamshard.storage.urls import is_local, redact_url


class ArrayType(NamedTuple):
    """The NumPy dtype of a numeric column, and the shape of its cells if they are stored flattened."""

    dtype: np.dtype
    shape: tuple[int, ...] | None = None
    axes: tuple[int, ...] | None = None

    def convert(self, value: Any) -> np.ndarray:
        """Return the cell `value` as an array."""
        array = np.asarray(value, self.dtype)
        if self.shape is not None:
            array = array.reshape(self.shape)
        return array if self.axes is None else array.transpose(self.axes)


class ColumnTypes(NamedTuple):
    """What a table's schema says about its columns. Text tables have no schema.

    Attributes:
        media: The columns whose cells are one file each, as struct<bytes, path>.
        binary: The columns with binary data at any depth, including `media`.
        arrays: The array type of each column of numbers or of nested lists of numbers.
    """

    media: tuple[str, ...]
    binary: frozenset[str]
    arrays: dict[str, ArrayType]


@contextlib.contextmanager
def open_parquet(file: IO[bytes], url: str) -> Iterator[Any]:
    """Yield a `ParquetFile` for `file`. Arrow errors become a `ValueError` that names `url`."""
    arrow = import_optional("pyarrow", "parquet")
    parquet = import_optional("pyarrow.parquet", "parquet")
    buffer_size = 1 << 20 if is_local(url) else 8 << 20  # For each column. A remote read costs a round trip.
    try:
        with parquet.ParquetFile(file, pre_buffer=False, buffer_size=buffer_size) as table:
            yield table
    except arrow.ArrowException as error:
        raise ValueError(f"{redact_url(url)} cannot be read as Parquet: {error}") from None


def get_column_types(schema: Any) -> ColumnTypes:
    """Return the `ColumnTypes` of the Arrow `schema`."""
    types = import_optional("pyarrow", "parquet").types

    def is_media(data_type: Any) -> bool:
        return types.is_struct(data_type) and {field.name for field in data_type} == {"bytes", "path"}

    def contains_binary(data_type: Any) -> bool:
        data_type = data_type.value_type if types.is_dictionary(data_type) else data_type
        checks = (types.is_binary, types.is_large_binary, types.is_fixed_size_binary, types.is_binary_view, is_media)
        children = (data_type.field(index).type for index in range(data_type.num_fields))
        return any(check(data_type) for check in checks) or any(map(contains_binary, children))

    arrays = {}
    for field in schema:
        item_type = getattr(field.type, "storage_type", field.type)
        while hasattr(item_type, "value_type"):
            item_type = item_type.value_type
        if types.is_integer(item_type) or types.is_floating(item_type) or types.is_boolean(item_type):
            arrays[field.name] = _create_array_type(field.type, np.dtype(item_type.to_pandas_dtype()))
    media = tuple(field.name for field in schema if is_media(field.type))
    return ColumnTypes(media, frozenset(field.name for field in schema if contains_binary(field.type)), arrays)


def _create_array_type(data_type: Any, dtype: np.dtype) -> ArrayType:
    if getattr(data_type, "extension_name", None) != "arrow.fixed_shape_tensor":
        return ArrayType(dtype)
    return ArrayType(dtype, tuple(data_type.shape), tuple(data_type.permutation) if data_type.permutation else None)
