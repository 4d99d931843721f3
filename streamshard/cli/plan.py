"""Show the steps, balance, memory and mixing that a training job would get."""

import argparse
import dataclasses

from streamshard.cli import options
from streamshard.cli.output import format_count, format_size, print_json, print_line

_ROWS, _COLUMNS = 12, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser)
    add = parser.add_argument
    add("--ranks", type=options.parse_count, default=1, metavar="N", help="data-parallel ranks (default: 1)")
    add(
        "--workers",
        type=options.parse_count_or_zero,
        default=0,
        metavar="N",
        help="loader workers of each rank (default: 0)",
    )
    add("--batch-size", type=options.parse_count, required=True, metavar="N", help="samples in a batch of one rank")
    add(
        "--buffer",
        type=options.parse_count_or_zero,
        default=1000,
        metavar="N",
        help="shuffle(N), or 0 for none (default: 1000)",
    )
    add(
        "--rebatch",
        type=options.parse_count_or_zero,
        default=0,
        metavar="N",
        help="the rebatcher's buffer (default: none)",
    )
    add("--split", choices=("auto", "shard", "slice"), default="auto", help="(default: auto)")
    add("--tail", choices=("exact", "drop", "pad"), default="exact", help="(default: exact)")
    add("--seed", type=int, help="(default: derived from the data, as in a dataset)")
    options.add_json(parser)


def run(given: argparse.Namespace) -> None:
    from streamshard.cli.forecast import Setup, forecast

    result = forecast(Setup(**{field.name: getattr(given, field.name) for field in dataclasses.fields(Setup)}))
    if given.json:
        print_json(dataclasses.asdict(result))
        return
    kind = "indexed" if result.indexed else "bare"
    print_line(f"Data     {format_count(result.samples, 'sample')} in {format_count(result.shards, f'{kind} shard')}")
    per_step = given.ranks * given.batch_size
    print_line(f"Steps    {result.steps:,} in an epoch, of up to {format_count(per_step, 'sample')} over all ranks")
    if given.tail == "drop":
        print_line(f"         which leaves out {format_count(result.samples - result.steps * per_step, 'sample')}")
    print_line(
        f"Balance  a rank reads {_span(result.rank_samples)} samples, and a worker {_span(result.worker_samples)}"
    )
    if result.moved_samples:
        print_line(
            f"         about {result.moved_samples:,} samples pass between ranks to keep them in step (in epoch 0)"
        )
    print_line(
        f"Memory   about {format_size(result.worker_bytes)} in each worker and {format_size(result.rank_bytes)} for a "
        "rank, in samples before decoding"
    )
    print_line(
        f"Mixing   a batch draws on {result.parts_in_batch:.1f} of the data's {format_count(result.parts, 'part')}, "
        f"and under a full shuffle on {result.parts_in_shuffled_batch:.1f}"
    )
    print_line()
    print_line("The first batches of rank 0. Each digit is the tenth of the data that a sample comes from:")
    for batch in result.picture[:_ROWS]:
        ordered, width = sorted(batch), min(len(batch), _COLUMNS)
        print_line("  " + "".join(str(ordered[place * len(batch) // width]) for place in range(width)))
    if not result.indexed:
        print_line()
        print_line(
            "Bare shards need a process group to stay in step. `streamshard index` gives equal shares and full mixing."
        )


def _span(counts: list[int]) -> str:
    return f"{min(counts):,}" if min(counts) == max(counts) else f"{min(counts):,} to {max(counts):,}"
