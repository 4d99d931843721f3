"""Arrow columns from Python values, and the common type of columns from several files."""

import json
from collections.abc import Collection
from typing import Any

from streamshard.codecs.extras import import_optional

pa = import_optional("pyarrow", "parquet")

KEY_COLUMN = "__key__"
URL_COLUMN = "__url__"

_INT64_RANGE = range(-(2**63), 2**63)


def create_column(values: list[Any]) -> Any:
    """Return an Arrow array of `values`, which are None, bool, int, float or str. NaN becomes null."""
    value_types = set(map(type, values)) - {type(None)}
    is_in_range = int not in value_types or all(value in _INT64_RANGE for value in values if type(value) is int)
    if value_types <= {bool} or (value_types == {int} and is_in_range):
        return pa.array(values)
    if value_types <= {int, float} and is_in_range:
        return pa.array([value if value is None else float(value) for value in values], from_pandas=True)
    return create_text_column([_convert_to_text(value) for value in values])


def _convert_to_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value) if value == value else None  # pandas writes NaN for missing text.


def create_text_column(texts: Collection[str | None]) -> Any:
    """Return an Arrow array of `texts`. Lone surrogates, which Parquet cannot store, become escape sequences."""
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.large_string())


def is_number_type(data_type: Any) -> bool:
    """Return whether the Arrow type `data_type` is an integer or a floating-point type."""
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type))


def find_common_type(data_types: Collection[Any]) -> Any:
    """Return the type for a column that has `data_types` in several files, by the rule of `create_column`."""
    distinct_types = {
        data_type.value_type if pa.types.is_dictionary(data_type) else data_type for data_type in data_types
    } - {pa.null()}
    if len(distinct_types) <= 1:
        return next(iter(distinct_types), pa.null())
    if all(map(pa.types.is_integer, distinct_types)):
        return pa.int64()
    return pa.float64() if all(map(is_number_type, distinct_types)) else pa.large_string()


def conform_column(table: Any, name: str, data_type: Any) -> Any:
    """Return the column `name` of `table` as a chunked array of `data_type`, which is all null if it is absent."""
    if name not in table.schema.names:
        return pa.chunked_array([pa.nulls(table.num_rows, data_type)])
    column = table[name]
    # An integer above 2**53 is rounded, as `create_column` rounds it.
    return column if column.type == data_type else column.cast(data_type, safe=not pa.types.is_floating(data_type))


def concatenate_columns(columns: Collection[Any], data_type: Any) -> Any:
    """Return the chunked arrays `columns`, which all have `data_type`, as one. Nothing is copied."""
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], data_type)
