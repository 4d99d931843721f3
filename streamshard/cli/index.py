"""Write the indexes, the manifest and optionally the metadata of any shards."""

import argparse

from streamshard.cli import options
from streamshard.cli.output import format_count, print_error, print_json, print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    options.add_shards(parser)
    options.add_metadata(parser)
    options.add_execution(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command with the parsed `arguments`, and return the exit status."""
    from streamshard.storage.urls import redact_url
    from streamshard.tasks.index import index

    metadata = options.load_metadata_argument(arguments)
    with options.open_execution(arguments) as execution:
        result = index(arguments.shards, metadata=metadata, index_dir=arguments.index_dir, **execution)
    for message in result.warnings:
        print_error(f"streamshard: {message}")
    shards = [
        {"url": redact_url(url), "samples": entry.samples, "indexed": entry.digest is not None}
        for url, entry in result.shards.items()
    ]
    if arguments.json:
        print_json({"shards": shards, "changed": list(map(redact_url, result.changed)), "faults": result.faults})
        return int(bool(result.faults))
    for message in result.faults:
        print_error(f"streamshard: {message}")
    for url in result.changed:
        print_line(f"{redact_url(url)} did not match its earlier index.")
    indexed_counts = [entry.samples for entry in result.shards.values() if entry.digest is not None]
    unindexed_counts = [entry.samples for entry in result.shards.values() if entry.digest is None]
    if indexed_counts:
        print_line(
            f"Indexed {format_count(sum(indexed_counts), 'sample')} in {format_count(len(indexed_counts), 'shard')}."
        )
    if unindexed_counts:
        print_line(
            f"Counted {format_count(sum(unindexed_counts), 'sample')} in "
            f"{format_count(len(unindexed_counts), 'shard')} without an index: "
            "only an uncompressed or seekable zstd tar that supports "
            "range reads has one."
        )
    return int(bool(result.faults))
