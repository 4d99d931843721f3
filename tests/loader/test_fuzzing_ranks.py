"""Random pipelines on real ranks, with peeks, early exits, delays and layout changes.

`python -m tests.loader.test_fuzzing_ranks FIRST_SEED COUNT` runs more cases.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import torch.distributed as dist

import streamshard as ss
from tests.loader.pipelines import SHARD_FORMATS, duplicate, get_length, get_tokens, is_not_multiple_of_three
from tests.loader.resuming import get_json_state
from tests.loader.test_layout_changes import get_values
from tests.ranks import gather_from_ranks, run_ranks
from tests.shards import write_shards

SIZES = (181, 4, 0, 270, 103, 1, 147)
"""Enough to outlast the first two layouts: a peek at an exhausted epoch is a complete iteration."""
RANK_COUNTS = (4, 3, 2)


def create_dataset(urls_by_format, seed):
    """Return a dataset that is the same on any layout, and whether its items are batches."""
    rng = random.Random(seed)

    def open_shards(start, stop):
        urls = urls_by_format[rng.choice(list(urls_by_format))][start:stop]
        dataset = ss.WebDataset(urls, rng.random() < 0.7, seed, split=rng.choice(["auto", "auto", "shard"]))
        return (dataset.shuffle(rng.randint(1, 40)) if rng.random() < 0.6 else dataset).decode()

    if rng.random() < 0.3:
        dataset = ss.RandomMix([open_shards(0, 3), open_shards(3, None)], [1, rng.randint(1, 3)], stop="all")
    else:
        dataset = open_shards(0, None)
    if rng.random() < 0.5:
        dataset = dataset.select(is_not_multiple_of_three, uses_rng=False)
    if rng.random() < 0.2:
        dataset = dataset.flat_map(duplicate, uses_rng=False)
    if rng.random() < 0.2:
        dataset = dataset.shuffle(rng.randint(1, 20))
    ending = rng.choice(["none", "none", "packed", "bucketed", "repeat"])
    if ending == "packed":
        return dataset.map(get_tokens, uses_rng=False).packed(rng.randint(2, 6), eos=0), False
    if ending == "bucketed":
        return dataset.bucketed(60, get_length, pool=rng.randint(20, 40), max_size=12, uses_rng=False), True
    return dataset.repeat(2) if ending == "repeat" else dataset, False


def create_loader(urls_by_format, seed, phase):
    dataset, is_batched = create_dataset(urls_by_format, seed)
    rng, layout_rng = random.Random(f"{seed}/loader"), random.Random(f"{seed}/{phase}")
    batch_size = layout_rng.randint(4, 12)
    loader = ss.WebLoader(
        dataset,
        None if is_batched else batch_size,
        num_workers=layout_rng.choice([0, 0, 1, 2, 3]),
        worker_type=layout_rng.choice(["thread"] * 5 + ["process"]),
        multiprocessing_context="fork",
        tail="exact" if is_batched else rng.choice(["exact", "exact", "pad"]),
        sync_timeout=60,
    )
    return loader.rebatch(batch_size + 1, 25) if not is_batched and rng.random() < 0.3 else loader


def get_unpadded_values(loader, batch):
    if loader.padding is not None and "tokens" in batch:
        batch = {name: batch[name][~loader.padding] for name in ("tokens", "segments")}
    return get_values(batch)


def run_phase(urls_by_format, seed, phase, states):
    """Return the values that this rank has read, and its state."""
    shared_rng, rank_rng = random.Random(f"{seed}/{phase}/all"), random.Random(f"{seed}/{phase}/{dist.get_rank()}")
    loader, values = create_loader(urls_by_format, seed, phase), []
    if shared_rng.random() < 0.2:  # Another epoch first, which each rank exits at a different step.
        loader.set_epoch(7)
        list(islice(loader, rank_rng.randint(2, 6)))
    if states:
        loader.load_state_dict(states)
    loader.set_epoch(0)
    step_count = None if phase == len(RANK_COUNTS) - 1 else shared_rng.randint(0, 3)
    if shared_rng.random() < 0.3 and step_count:  # A restart on the same layout.
        values += read_steps(loader, 1, rank_rng)
        state, loader = get_json_state(loader), create_loader(urls_by_format, seed, phase)
        loader.load_state_dict(state)
        loader.set_epoch(0)
        step_count -= 1
    if step_count != 0:
        for _ in range(rank_rng.choice([0, 0, 1, 2])):
            next(iter(loader), None)
        values += read_steps(loader, step_count, rank_rng)
    state = get_json_state(loader)
    dist.barrier()
    return values, state


def read_steps(loader, step_count, rng):
    values, step = [], 0
    for step, batch in enumerate(islice(loader, step_count), 1):
        values += get_unpadded_values(loader, batch)
        time.sleep(rng.choice([0] * 20 + [0.002, 0.02]))
        assert set(gather_from_ranks(step)) == {step}
    assert set(gather_from_ranks(-step)) == {-step}
    return values


def run_cases(urls_by_format, phase, states_by_seed):
    results = {}
    for seed, states in states_by_seed.items():
        try:
            results[seed] = run_phase(urls_by_format, seed, phase, states)
        except Exception as error:
            error.add_note(f"In the case with seed {seed}, on {dist.get_world_size()} ranks.")
            raise
    return results


def check_cases(directory, seeds):
    urls_by_format = {name: write_shards(directory / name, SIZES, **options) for name, options in SHARD_FORMATS.items()}
    counts, states_by_seed = {seed: Counter() for seed in seeds}, dict.fromkeys(seeds)
    for phase, rank_count in enumerate(RANK_COUNTS):
        results = run_ranks(rank_count, run_cases, urls_by_format, phase, states_by_seed)
        for seed in seeds:
            counts[seed].update(value for result in results for value in result[seed][0])
            states_by_seed[seed] = [result[seed][1] for result in results]
    for seed in seeds:
        loader = create_loader(urls_by_format, seed, 0)
        expected = Counter(value for batch in loader for value in get_unpadded_values(loader, batch))
        assert counts[seed] == expected, (
            f"seed {seed} lost {expected - counts[seed]}, repeated {counts[seed] - expected}"
        )


def test_no_sample_is_lost_or_repeated_and_no_rank_hangs(tmp_path):
    check_cases(tmp_path, range(16))


if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as directory:
        check_cases(Path(directory), range(first_seed, first_seed + count))
    print(f"{count} cases passed.")
