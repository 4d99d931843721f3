"""List the samples of shards, with the size of each field."""

import argparse
from collections.abc import Iterator
from itertools import islice
from typing import Any

from streamshard.cli import options
from streamshard.cli.output import print_json_array, print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    options.add_shards(parser)
    parser.add_argument("--limit", type=options.parse_count, metavar="N", help="stop after this many samples")
    options.add_json(parser, "print a JSON array")


def _list_samples(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from streamshard.storage.urls import redact_url
    from streamshard.tasks.index import open_shards
    from streamshard.tasks.reading import read_shard

    urls, storage = open_shards(arguments.shards, arguments.index_dir, arguments.storage_options)
    for url in urls:
        for table, _, _ in read_shard(url, storage, data=False):
            members = list(zip(map(table.names.__getitem__, table.fields.tolist()), table.sizes.tolist()))
            shard, bounds = redact_url(url), table.bounds.tolist()
            for key, first, last in zip(table.get_keys(), bounds, bounds[1:]):
                yield {"shard": shard, "key": key, "fields": dict(members[first:last])}


def run(arguments: argparse.Namespace) -> None:
    """Run the command with the parsed `arguments`."""
    from streamshard.storage.urls import get_basename

    samples = islice(_list_samples(arguments), arguments.limit)
    if arguments.json:
        print_json_array(samples)
        return
    for sample in samples:
        fields = " ".join(f"{name}:{size}" for name, size in sample["fields"].items())
        print_line(f"{get_basename(sample['shard'])}  {sample['key']}  {fields}")
