"""Make one HTML page that shows samples of shards, with plots of their sizes, fields and classes."""

import argparse
from functools import partial

from streamshard.cli import options
from streamshard.cli.output import format_count, print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    options.add_shards(parser)
    add = parser.add_argument
    add("-o", "--output", default="shards.html", metavar="FILE", help="(default: shards.html)")
    add("--samples", type=options.parse_count_or_zero, default=48, metavar="N", help="in the gallery (default: 48)")
    options.add_execution(parser)


def run(arguments: argparse.Namespace) -> None:
    """Run the command with the parsed `arguments`."""
    from streamshard.cli.page.document import render_document
    from streamshard.cli.page.shard_data import collect_shard_data
    from streamshard.tasks.index import open_shards
    from streamshard.tasks.output_pattern import get_classes_url
    from streamshard.tasks.shards import parse_class_names

    if not arguments.output.lower().endswith((".html", ".htm")):
        raise ValueError(f"--output must end in .html, but is {arguments.output}.")
    urls, storage = open_shards(arguments.shards, arguments.index_dir, arguments.storage_options)
    edges = [-(-number * arguments.samples // len(urls)) for number in range(len(urls) + 1)]
    with options.open_runner(arguments) as runner:
        tasks = [(url, last - first) for url, first, last in zip(urls, edges, edges[1:])]
        shards = runner.map_shards("Reading", partial(collect_shard_data, storage), tasks)
    classes_urls = set(map(get_classes_url, urls))
    class_names = None
    if len(classes_urls) == 1 and (classes_url := classes_urls.pop()):
        class_names = parse_class_names(storage.read_optional(classes_url))
    storage.write_object(arguments.output, render_document(shards, class_names or []).encode(errors="backslashreplace"))
    print_line(
        f"Wrote {arguments.output}, with {format_count(sum(len(shard.cards) for shard in shards), 'sample')} in its "
        "gallery."
    )
