"""`where` expressions: DuckDB parses and evaluates them, with access to nothing but the columns that they name."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson

from streamshard.codecs.extras import import_optional
from streamshard.metadata.dataset import create_unknown_column_error

duckdb = import_optional("duckdb", "query")
pa = import_optional("pyarrow", "query")
pc = import_optional("pyarrow.compute", "query")

_CONFIG = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,  # Every rank of a node evaluates the expression, and the process forks afterwards.
}
_FILTER_QUERY = "SELECT 1 FROM samples WHERE {}\n"
_MASK_QUERY = "SELECT CASE WHEN true THEN true ELSE false END FROM samples"
_ROW_COLUMN = "__row__"
_REJECTED_NODES = {
    "SUBQUERY": "a subquery",
    "STAR": "* or COLUMNS",
    "POSITIONAL_REFERENCE": "a column number",
    "PARAMETER": "a parameter",
}
# DuckDB marks all date arithmetic as CONSISTENT_WITHIN_QUERY, because it depends on the time zone, which is fixed here.
_UNREPEATABLE_FUNCTIONS = """
    SELECT function_name FROM duckdb_functions()
    WHERE stability = 'VOLATILE'
        OR (len(parameters) = 0 AND (function_type = 'macro' OR stability <> 'CONSISTENT'))
        OR function_name IN ('age', 'ago', 'current_setting', 'version')
"""


class Predicate:
    """A SQL condition on one row of the metadata. Close it after use.

    Args:
        expression: The text of the condition.
        types: The Arrow type of each column, by name.

    Attributes:
        aliases: The name in the query of each column that the expression uses.

    Raises:
        ValueError: The expression is invalid, or its value depends on anything but the row.
    """

    def __init__(self, expression: str, types: Mapping[str, Any]) -> None:
        self._expression, self._types = expression, types
        self.aliases: dict[str, str] = {}
        self._function_names: set[str] = set()
        self._connection = duckdb.connect(config=_CONFIG)
        try:
            self._run_query("SET TimeZone = 'UTC'")
            self._run_query("SET lock_configuration = true")
            with self._translate_errors():
                self._query = self._compile_query()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the database connection."""
        self._connection.close()

    def compute_mask(self, columns: Mapping[str, Any], row_count: int) -> np.ndarray:
        """Return whether the condition is true for each of the `row_count` rows of `columns`."""
        with self._translate_errors():
            self._register_columns(columns, row_count)
            (mask,) = self._connection.execute(self._query).fetchnumpy().values()
        return mask

    def _register_columns(self, columns: Mapping[str, Any], row_count: int) -> None:
        arrays = {alias: _replace_nan(columns[name]) for name, alias in self.aliases.items()}
        self._connection.register("samples", pa.table(arrays or {_ROW_COLUMN: pa.nulls(row_count)}))

    def _create_error(self, reason: str) -> ValueError:
        return ValueError(f"where={self._expression!r} is invalid: {reason.rstrip('.')}.")

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            raise self._create_error(str(error).partition("\n")[0]) from None

    def _run_query(self, query: str, *parameters: str) -> list[Any]:
        """Return the first column of the result of `query`."""
        return [row[0] for row in self._connection.execute(query, parameters).fetchall()]

    def _parse_query(self, query: str) -> dict[str, Any]:
        tree = orjson.loads(self._run_query("SELECT json_serialize_sql(?)", query)[0])
        if tree["error"]:
            raise self._create_error(tree["error_message"].partition("\n")[0])
        return tree

    def _format_query(self, tree: dict[str, Any]) -> str:
        return self._run_query("SELECT json_deserialize_sql(?)", orjson.dumps(tree).decode())[0]

    def _compile_query(self) -> str:
        """Return the query that gives one boolean for each row."""
        tree, template = (self._parse_query(_FILTER_QUERY.format(text)) for text in (self._expression, "true"))
        condition = tree["statements"][0]["node"].get("where_clause")
        template["statements"][0]["node"]["where_clause"] = condition
        if condition is None or self._format_query(tree) != self._format_query(template):
            raise self._create_error("it must be one condition, without other clauses or statements")
        self._resolve_names(condition, frozenset())
        if self._function_names and (names := self._function_names & set(self._run_query(_UNREPEATABLE_FUNCTIONS))):
            raise self._create_error(
                f"{min(names)}() may differ between ranks and runs. For a fixed fraction of the samples, use a "
                "condition such as md5_number(__key__) % 100 < 10"
            )
        # As a WHERE clause, DuckDB rejects aggregates and window functions, which would see only one batch of rows.
        self._register_columns({name: pa.nulls(0, self._types[name]) for name in self.aliases}, 0)
        self._run_query(self._format_query(template))
        # That clause is not used to filter, because DuckDB would delegate it to Arrow, whose comparisons differ.
        mask_tree = self._parse_query(_MASK_QUERY)
        mask_tree["statements"][0]["node"]["select_list"][0]["case_checks"][0]["when_expr"] = condition
        return self._format_query(mask_tree)

    def _resolve_names(self, node: Any, lambda_parameters: frozenset[str]) -> None:
        """Replace each dotted name in the syntax tree `node` with its column's alias, and collect the functions."""
        if isinstance(node, list):
            for child in node:
                self._resolve_names(child, lambda_parameters)
        if not isinstance(node, dict):
            return
        node_class = node.get("class")
        if node_class in _REJECTED_NODES:
            raise self._create_error(f"it has {_REJECTED_NODES[node_class]}, and may use only the columns of one row")
        if node_class == "COLUMN_REF":
            if node["column_names"][0].lower() not in lambda_parameters:
                node["column_names"] = self._resolve_column(node["column_names"])
            return
        if node_class == "LAMBDA":
            lambda_parameters |= set(_iterate_identifiers(node["lhs"]))
        if node_class == "FUNCTION" and not node["is_operator"]:
            self._function_names.add(node["function_name"].lower())
        self._resolve_names(list(node.values()), lambda_parameters)

    def _resolve_column(self, parts: list[str]) -> list[str]:
        """Return the alias of the column that the identifiers `parts` name, followed by any fields of a struct."""
        for length in range(len(parts), 0, -1):
            name = ".".join(parts[:length])
            matches = [name] if name in self._types else [key for key in self._types if key.lower() == name.lower()]
            if len(matches) == 1 and (length == len(parts) or pa.types.is_struct(self._types[matches[0]])):
                return [self._get_alias(matches[0]), *parts[length:]]
        raise create_unknown_column_error(".".join(parts), self._types)

    def _get_alias(self, name: str) -> str:
        if name not in self.aliases:
            alias = name
            while alias.lower() in map(str.lower, self.aliases.values()):  # DuckDB ignores the case of names.
                alias += "_"
            self.aliases[name] = alias
        return self.aliases[name]


def _iterate_identifiers(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        yield from map(str.lower, node.get("column_names", ()))
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _iterate_identifiers(child)


def _replace_nan(column: Any) -> Any:
    """Return `column` with null for NaN, which DuckDB would treat as greater than every number."""
    if not pa.types.is_floating(column.type):
        return column
    column = column.cast(pa.float32()) if column.type == pa.float16() else column
    return pc.if_else(pc.is_nan(column), None, column)
