"""Check the structure, checksums, counts, keys and fields of shards."""

import argparse

from streamshard.cli import options
from streamshard.cli.output import format_count, print_json, print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    options.add_shards(parser)
    add = parser.add_argument
    add("--decode", action="store_true", help="also decode every field (but no pickle)")
    add(
        "--require",
        type=options.parse_names,
        metavar="FIELDS",
        help="required fields, such as 'jpg;png,cls', or '' for none (default: those that at least half have)",
    )
    add("--repeated-keys", action="store_true", help="allow the same key in different shards")
    options.add_execution(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command with the parsed `arguments`, and return the exit status."""
    from streamshard.tasks.verify import verify

    settings = {name: getattr(arguments, name) for name in ("decode", "require", "repeated_keys", "index_dir")}
    with options.open_execution(arguments) as execution:
        result = verify(arguments.shards, **settings, **execution)
    if arguments.json:
        print_json({**vars(result), "faults": [fault._asdict() for fault in result.faults]})
    else:
        for fault in result.faults:
            print_line(fault.message)
        verdict = format_count(len(result.faults), "fault") if result.faults else "No fault"
        checked = f"{format_count(result.samples, 'sample')} of {format_count(result.shards, 'shard')}"
        print_line(f"{verdict} in {checked} ({result.checksummed:,} with an index, and so with checksums).")
    return int(bool(result.faults))
