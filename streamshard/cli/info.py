"""Count the samples, bytes and fields of shards."""

import argparse
import os
from collections import Counter
from functools import partial

from streamshard.cli import options
from streamshard.cli.output import format_count, format_size, print_json, print_line, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    options.add_shards(parser)
    parser.add_argument("--each", action="store_true", help="add a line for each shard")
    options.add_execution(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    """Run the command with the parsed `arguments`."""
    from streamshard.tasks.index import open_shards
    from streamshard.tasks.summary import summarize_shard

    urls, storage = open_shards(arguments.shards, arguments.index_dir, arguments.storage_options)
    with options.open_runner(arguments) as runner:
        shards = runner.map_shards("Reading", partial(summarize_shard, storage), urls)
    member_counts: Counter[str] = Counter()
    field_sizes: Counter[str] = Counter()
    for shard in shards:
        member_counts.update(shard.members)
        field_sizes.update(shard.data)
    sample_counts = [shard.samples for shard in shards]
    size = None if any(shard.size is None for shard in shards) else sum(shard.size or 0 for shard in shards)
    if arguments.json:
        fields = {name: {"samples": member_counts[name], "bytes": field_sizes[name]} for name in sorted(member_counts)}
        shard_rows = [
            {"url": shard.url, "samples": shard.samples, "bytes": shard.size, "indexed": shard.indexed}
            for shard in shards
        ]
        print_json({"samples": sum(sample_counts), "bytes": size, "fields": fields, "shards": shard_rows})
        return
    indexed_count = sum(shard.indexed for shard in shards)
    size_text = "" if size is None else f", {format_size(size)}"
    totals = f"{format_count(sum(sample_counts), 'sample')} in {format_count(len(shards), 'shard')}"
    print_line(f"{totals} ({indexed_count:,} indexed){size_text}")
    if len(shards) > 1:
        print_line(f"{min(sample_counts):,} to {max(sample_counts):,} samples in a shard")
    print_line()
    rows = [
        (
            name,
            f"{member_counts[name]:,}",
            format_size(field_sizes[name] / member_counts[name]),
            format_size(field_sizes[name]),
        )
        for name in sorted(member_counts)
    ]
    print_table([("field", "samples", "mean", "total"), *rows])
    if arguments.each:
        has_one_directory = len({os.path.dirname(shard.url) for shard in shards}) == 1
        rows = [
            (
                os.path.basename(shard.url) if has_one_directory else shard.url,
                f"{shard.samples:,}",
                "?" if shard.size is None else format_size(shard.size),
                "yes" if shard.indexed else "no",
            )
            for shard in shards
        ]
        print_line()
        print_table([("shard", "samples", "size", "indexed"), *rows])
