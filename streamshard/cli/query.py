"""List or count the samples whose metadata matches a SQL condition."""

import argparse
import csv
import json
import math
import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from streamshard.cli import options
from streamshard.cli.output import escape_control_characters, print_json, print_json_array, print_line, print_table

if TYPE_CHECKING:
    from streamshard.metadata.dataset import DatasetMetadata

_CONVERSION_ROW_COUNT = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    options.add_shards(parser)
    add = parser.add_argument
    add("--where", metavar="SQL", help="a condition, such as 'cls = 3 AND jpg.width >= 256' (default: all samples)")
    add("--metadata", action="append", metavar="TABLES", help="Parquet files whose columns are joined by key")
    add("--limit", type=options.parse_count, metavar="N", help="stop after this many samples")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--columns", type=options.parse_names, action="extend", help="such as __key__,cls (default: all)")
    add("--count", action="store_true", help="print only the number of samples")
    add("--schema", action="store_true", help="print only the names and types of the columns")
    options.add_json(parser, "print JSON instead of CSV")


def run(arguments: argparse.Namespace) -> None:
    """Run the command with the parsed `arguments`."""
    from streamshard.metadata.query import iterate_matches, open_metadata
    from streamshard.storage.patterns import expand_urls
    from streamshard.storage.store import Storage
    from streamshard.tar.catalog import build_catalog

    storage = Storage(options=arguments.storage_options, index_dir=arguments.index_dir)
    metadata = open_metadata(
        build_catalog(expand_urls(arguments.shards, storage), storage), storage, arguments.metadata
    )
    if arguments.schema:
        types = {name: str(data_type) for name, data_type in metadata.types.items()}
        if arguments.json:
            print_json(types)
        else:
            print_table([("column", "type"), *types.items()])
    elif arguments.count:
        match_count = sum(int(mask.sum()) for _, mask, _ in iterate_matches(metadata, arguments.where))
        print_line(str(min(match_count, arguments.limit or match_count)))
    else:
        names = list(dict.fromkeys(arguments.columns or metadata.types))
        rows = islice(_iterate_rows(metadata, arguments.where, names), arguments.limit)
        if arguments.json:
            print_json_array({name: _convert_to_json(value) for name, value in zip(names, row)} for row in rows)
        else:
            _print_csv(names, rows)


def _iterate_rows(metadata: DatasetMetadata, where: str | None, names: list[str]) -> Iterator[tuple[Any, ...]]:
    from streamshard.metadata.query import iterate_matches

    for _, mask, columns in iterate_matches(metadata, where, names):
        for start in range(0, int(mask.sum()), _CONVERSION_ROW_COUNT):
            yield from zip(*(column.slice(start, _CONVERSION_ROW_COUNT).to_pylist() for column in columns.values()))


def _convert_to_json(value: Any) -> Any:
    """Return `value` in the types of JSON. User-defined tables may have dates, decimals, bytes and NaN."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (int, str)):
        return value
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def _print_csv(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    first_rows = list(islice(rows, 1))  # An invalid query prints no header.
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row in chain([names], first_rows, rows):
        writer.writerow("" if value is None else escape_control_characters(str(value)) for value in row)
