"""Write shards from a directory, tables or other shards."""

import argparse
from typing import Any

from streamshard.cli import options
from streamshard.cli.output import format_count, format_size, print_error, print_json, print_line

_MAX_LISTED_NAMES = 5
_SOURCE_OPTIONS = ["subfolders", "first_dot", "paths", "root", "key", "rename", "text", "encoding", "delimiter"]
_SOURCE_OPTIONS += ["header_row", "decimal", "no_quotes", "fields", "drop", "require", "where", "rekey"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add = parser.add_argument
    add("source", nargs="+", metavar="SOURCE", help="a directory; CSV, TSV, JSON Lines or Parquet tables; or shards")
    add("pattern", metavar="PATTERN", help="the shards' path or URL, such as out/train-%%06d.tar")
    add(
        "--max-count",
        type=options.parse_count,
        default=100_000,
        metavar="N",
        help="samples in a shard (default: 100000)",
    )
    add("--max-size", type=options.parse_size, default=10**9, metavar="SIZE", help="bytes in a shard (default: 1GB)")
    add("--seed", type=int, default=0, help="the seed of the shuffle (default: 0)")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the source's order")
    add("--compress", choices=("gz", "zst", "xz", "bz2"), help="(default: as the pattern's extension says)")
    add("--overwrite", action="store_true", help="remove all shards that the pattern matches")
    add("--work-dir", metavar="DIRECTORY", help="a directory for temporary files that all workers can reach")
    options.add_metadata(parser)
    options.add_execution(parser)
    options.add_storage(parser)
    options.add_json(parser, "print JSON, with every file that was left out")
    add("--from", dest="kind", choices=("folder", "table", "shards"), help="the kind of source, where it is unclear")

    add = parser.add_argument_group("a directory", argument_default=argparse.SUPPRESS).add_argument
    add("--subfolders", choices=("classes", "fields", "plain"), help="what the subdirectories are (default: classes)")
    add("--first-dot", action="store_true", help="7.left.jpg and 7.right.jpg are always one sample")

    add = parser.add_argument_group("tables", argument_default=argparse.SUPPRESS).add_argument
    list_option: dict[str, Any] = {"type": options.parse_names, "action": "extend"}
    add("--paths", metavar="COLUMNS", help="the columns that name files (default: path)", **list_option)
    add("--root", metavar="DIRECTORY", help="where relative paths start (default: the table's directory)")
    add("--key", metavar="COLUMN", help="the column of keys (default: __key__, or else a running number)")
    add("--rename", type=_parse_pair, action="append", metavar="OLD=NEW", help="such as caption=txt or label=cls")
    add("--text", metavar="COLUMNS", help="columns that are not to be read as numbers", **list_option)
    add("--encoding", help="(default: utf-8)")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"), help="(default: as in the header)")
    add("--header-row", type=options.parse_count, metavar="N", help="the row that names the columns")
    add("--no-quotes", action="store_true", help="quotes are only text, as in many TSV files")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, where numbers are ambiguous")

    add = parser.add_argument_group("shards", argument_default=argparse.SUPPRESS).add_argument
    add("--fields", help="keep only these fields, such as jpg,cls", **list_option)
    add("--drop", metavar="FIELDS", help="leave out these fields", **list_option)
    add("--require", metavar="FIELDS", help="keep only the samples that have these fields", **list_option)
    add(
        "--where",
        type=_parse_pair,
        action="append",
        metavar="FIELD=VALUE",
        help="keep only those with cls=3 or json.lang=en",
    )
    add("--rekey", action="store_true", help="give new keys, for shards whose keys repeat")


def _parse_pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _get_source_options(arguments: argparse.Namespace) -> dict[str, Any]:
    settings = {name: value for name, value in vars(arguments).items() if name in _SOURCE_OPTIONS}
    if "rename" in settings:
        settings["rename"] = dict(arguments.rename)
    if "where" in settings:
        settings["where"] = {}
        for name, value in arguments.where:
            settings["where"].setdefault(name, []).append(value)
    return settings


def run(arguments: argparse.Namespace) -> None:
    """Run the command with the parsed `arguments`."""
    from streamshard.storage.store import Storage
    from streamshard.storage.urls import redact_url
    from streamshard.tasks.detect import create_source
    from streamshard.tasks.output_pattern import OutputPattern
    from streamshard.tasks.write import write

    source = create_source(
        arguments.source, OutputPattern(arguments.pattern, Storage()), arguments.kind, **_get_source_options(arguments)
    )
    settings = ("max_count", "max_size", "seed", "shuffle", "compress", "overwrite", "work_dir")
    keywords = {name: getattr(arguments, name) for name in settings}
    metadata = options.load_metadata_argument(arguments)
    with options.open_execution(arguments) as execution:
        result = write(source, arguments.pattern, metadata=metadata, **keywords, **execution)
    for message in result.warnings:
        print_error(f"streamshard: {message}")
    shards = [
        {"url": redact_url(url), "samples": entry.samples, "bytes": entry.size} for url, entry in result.shards.items()
    ]
    if arguments.json:
        extras = {"classes": result.classes, "left_out": result.left_out, "skipped": result.skipped}
        print_json({"samples": result.samples, "shards": shards, **extras})
        return
    for reason, names in result.left_out.items():
        name_list = ", ".join(sorted(names)[:_MAX_LISTED_NAMES]) + (
            ", ... (--json lists all)" if len(names) > _MAX_LISTED_NAMES else ""
        )
        print_error(f"Left out {len(names):,} ({reason}): {name_list}")
    classes = f" of {format_count(len(result.classes), 'class')}" if result.classes else ""
    size = format_size(sum(entry.size for entry in result.shards.values()))
    skipped = f"; {result.skipped:,} did not pass the filters" if result.skipped else ""
    print_line(
        f"Wrote {format_count(result.samples, 'sample')}{classes} to {format_count(len(shards), 'shard')}, "
        f"{size}{skipped}."
    )
