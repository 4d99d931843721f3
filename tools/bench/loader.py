"""The cost of the loader's features, and the growth of time and memory with the data."""

import json
import resource
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from tools.bench import ranks, samples
from tools.bench.baselines import run_minimal_loader
from tools.bench.consumer import time_epoch
from tools.bench.contenders import SHUFFLE_BUFFER_SIZE, Workload, build_streamshard, create_entry
from tools.bench.data import ARRAYS, IMAGES, PHOTOS, SMALL, Data
from tools.bench.rows import RATE, Entry, Row, Target

_RECORDS = Workload(SMALL, 2, decode=True, shuffle=True)
_PHOTOS = Workload(PHOTOS, 2, decode=True, shuffle=True)
_ARRAYS = Workload(ARRAYS, 2, decode=True, shuffle=True)
_MAX_NOISE_RATIO = 1.1
"""The bound on a ratio that should be 1."""


def _read_memory_megabytes(field):
    """Return this process's resident memory. `field` is VmRSS for the current value, or VmHWM for the peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def _build_rebatched(workload, shards):
    return build_streamshard(workload, shards).rebatch(workload.batch_size, buffer=SHUFFLE_BUFFER_SIZE)


def _measure_rebatcher_memory(workload, shards):
    """Measure how much `rebatch` raises the peak memory of the training process, including shared memory."""
    sample_size = next(iter(build_streamshard(workload, shards)))[0][0].nbytes
    time_epoch(partial(build_streamshard, workload), shards)
    before = _read_memory_megabytes("VmHWM")
    time_epoch(partial(_build_rebatched, workload), shards)
    return {
        "times the buffer's bytes": (_read_memory_megabytes("VmHWM") - before)
        * 1e6
        / (SHUFFLE_BUFFER_SIZE * sample_size)
    }


def _time_first_batch(loader):
    """Return the milliseconds until the first batch, and the open iterator."""
    start = perf_counter()
    batches = iter(loader)
    next(batches)
    return (perf_counter() - start) * 1000, batches


def _time_later_epochs(workload, shards):
    loader, latencies = build_streamshard(workload, shards, persistent_workers=True), []
    for _ in range(3):
        latency, remaining_batches = _time_first_batch(loader)
        latencies.append(latency)
        sum(1 for _ in remaining_batches)
    loader.close()
    return {"ms": max(latencies[1:])}


def _measure_growth(shards):
    """Measure the time of an epoch, and the peak memory of the largest process."""
    seconds = shards.data.count / time_epoch(partial(build_streamshard, _RECORDS), shards, time_limit=np.inf)[RATE]
    worker_megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    return {"s": seconds, "MB": max(_read_memory_megabytes("VmHWM"), worker_megabytes)}


def _time_resume(fraction, shards):
    """Measure the time from creating a loader to its first batch, when it resumes at `fraction` of the epoch."""
    loader = build_streamshard(_RECORDS, shards)
    batches = iter(loader)
    sum(1 for _ in islice(batches, int(len(loader) * fraction)))
    state, latencies = json.dumps(loader.state_dict()), []
    sum(1 for _ in batches)  # The process that forks the workers is then in the same state for any fraction.
    for _ in range(5):
        start = perf_counter()
        loader = build_streamshard(_RECORDS, shards)
        loader.load_state_dict(json.loads(state))
        setup_time = (perf_counter() - start) * 1000
        latency, batches = _time_first_batch(loader)
        latencies.append(setup_time + latency)
        batches.close()
    return {"ms": median(latencies), "bytes of state": len(state)}


def measure_planning(_, shards=1_000_000, world_size=4096):
    """Measure planning on the last rank: its length, its state, and the locations of its first 100,000 samples."""
    import streamshard as ss
    from streamshard.order.partitioning import Layout, Reader
    from streamshard.order.remainder import RemainderPartitioning
    from streamshard.order.sample_order import choose_blocks, shuffle_blocks
    from streamshard.tar.catalog import Catalog

    class SyntheticShardList(ss.ShardList):
        def _expand_sources(self, storage):
            return [catalog.urls]

        def get_catalog(self, storage, *, strict=True):
            return catalog

    before, start = _read_memory_megabytes("VmRSS"), perf_counter()
    urls, counts = [f"train-{n:07d}.tar" for n in range(shards)], 9999 + np.arange(shards) % 2 * 2
    catalog = Catalog(urls, counts, counts * 100_000, np.arange(shards, dtype=np.uint64))
    dataset = ss.WebDataset(SyntheticShardList(urls, rank=world_size - 1, world_size=world_size)).shuffle(
        SHUFFLE_BUFFER_SIZE
    )
    loader = ss.WebLoader(dataset, batch_size=64, num_workers=4)
    step_count, layout, reader = len(loader), Layout(world_size, 4, 64), Reader(world_size - 1, 0)
    loader.state_dict()
    blocks = choose_blocks(catalog, catalog.total, layout, is_shuffled=True, has_buffer=True)
    positions = RemainderPartitioning(catalog.total, layout, blocks, ()).compute_positions(reader, np.arange(100_000))
    catalog.locate(shuffle_blocks(1, catalog.total, blocks.length if blocks else 1)(positions))
    figures = {"s": perf_counter() - start, "MB": _read_memory_megabytes("VmHWM") - before}
    if step_count != -(-catalog.total // (world_size * 64)):
        raise RuntimeError(f"The plan has {step_count:,} steps for {catalog.total:,} samples.")
    return figures


def _create_rebatcher_row(name, workload):
    baseline = create_entry("streamshard", workload)
    rebatched = replace(
        baseline, name="streamshard rebatched", measure=partial(time_epoch, partial(_build_rebatched, workload))
    )
    entries, targets = [baseline, rebatched], [Target(rebatched.name, baseline.name, 0.9)]
    if not workload.decode and workload.worker_count == 2:
        for label, buffer in {"least loader": 0, "least loader with a buffer": SHUFFLE_BUFFER_SIZE}.items():
            entries.append(
                Entry(
                    label,
                    partial(time_epoch, partial(run_minimal_loader, workload, buffer=buffer)),
                    workload.data,
                    "bare",
                )
            )
        targets.append(Target(entries[-1].name, entries[-2].name))
    return Row(f"Rebatcher's cost, {name}", entries, targets)


def _create_single_entry_row(name, measure, data, bounds, form="indexed"):
    targets = [Target("streamshard", maximum=maximum, unit=unit) for unit, maximum in bounds.items()]
    return Row(name, [Entry("streamshard", measure, data, form)], targets)


def _create_growth_row(form):
    entries = [Entry(f"streamshard {n}x", _measure_growth, SMALL.with_copies(n), form) for n in (1, 10)]
    targets = [
        Target("streamshard 10x", "streamshard 1x", maximum=maximum, unit=unit) for unit, maximum in _MAX_GROWTH.items()
    ]
    return Row(f"Ten times the data, {form}", entries, targets)


def _create_later_epoch_row(name, workload, form):
    data = workload.data.with_copies(1)
    return _create_single_entry_row(
        f"A later epoch's first batch, {name}, {form}", partial(_time_later_epochs, workload), data, {"ms": 100}, form
    )


_MAX_GROWTH = {"s": 11, "MB": _MAX_NOISE_RATIO}
_MAX_REBATCHER_MEMORY = {"times the buffer's bytes": 1.3}
_THREE_SHARDS = Data("ranks", samples.create_small_sample, "txt", ranks.RANK_COUNT, 12_800)

ROWS = [
    _create_rebatcher_row("small", _RECORDS),
    # An epoch is many times the buffer size, so that the initial fill does not count as a steady cost.
    _create_rebatcher_row("images to 224 by 224", replace(_PHOTOS, data=PHOTOS.with_copies(4))),
    _create_rebatcher_row("images as bytes", Workload(IMAGES.with_copies(15), 2, shuffle=True)),
    # The training process then has a core to itself.
    _create_rebatcher_row("small, one worker", replace(_RECORDS, worker_count=1)),
    _create_rebatcher_row("images as bytes, one worker", Workload(IMAGES.with_copies(15), 1, shuffle=True)),
    _create_single_entry_row(
        "Rebatcher's memory, images", partial(_measure_rebatcher_memory, _PHOTOS), PHOTOS, _MAX_REBATCHER_MEMORY
    ),
    _create_single_entry_row(
        "Rebatcher's memory, arrays",
        partial(_measure_rebatcher_memory, _ARRAYS),
        ARRAYS.with_copies(1),
        _MAX_REBATCHER_MEMORY,
    ),
    _create_later_epoch_row("small", _RECORDS, "indexed"),
    _create_later_epoch_row("small", _RECORDS, "bare"),
    _create_later_epoch_row("arrays", _ARRAYS, "indexed"),
    _create_later_epoch_row("images", _PHOTOS, "indexed"),
    _create_growth_row("indexed"),
    _create_growth_row("bare"),
    Row(
        "Resuming",
        [Entry(f"streamshard at {fraction:.0%}", partial(_time_resume, fraction), SMALL) for fraction in (0.01, 0.95)],
        [
            Target("streamshard at 95%", "streamshard at 1%", maximum=_MAX_NOISE_RATIO, unit="ms"),
            Target("streamshard at 95%", maximum=4000, unit="bytes of state"),
        ],
    ),
    _create_single_entry_row("Planning 10 billion samples on 4,096 ranks", measure_planning, None, {"s": 2, "MB": 200}),
    Row(
        f"Agreement between three ranks, steps of {ranks.STEP_SECONDS * 1000:.0f} ms",
        [
            Entry(f"streamshard {tail}", partial(ranks.time_training, tail), _THREE_SHARDS, "bare")
            for tail in ("exact", "uneven")
        ],
        [Target("streamshard exact", "streamshard uneven", maximum=1.02, unit="ms a step")],
    ),
]
