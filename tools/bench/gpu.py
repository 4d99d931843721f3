"""Feeding a GPU with arrays and with images, and how small records scale with the workers. It needs 16 cores.

python -m tools.bench gpu
"""

import os
from functools import partial
from itertools import islice
from time import perf_counter

from tools.bench.consumer import time_epoch
from tools.bench.contenders import CROP_SIZE, SHUFFLE_BUFFER_SIZE, Workload, build_streamshard
from tools.bench.data import ARRAYS, IMAGES, SMALL
from tools.bench.rows import RATE, Entry, Row, Target

BATCH_SIZE, WORKER_COUNT = 256, 8
"""A batch of arrays has 64 MB."""
MAX_WORKER_COUNT = 14
GPU_DECODING_CORES, GPU_DECODING_WORKERS = 8, 5
PRODUCT_COUNT = 28
"""The number of large matrix products in a step."""


def _build_streamshard(shards, rebatches, worker_count=WORKER_COUNT, **options):
    import streamshard as ss

    dataset = ss.WebDataset(shards.urls).decode().to_tuple("npy", "cls")
    loader = ss.WebLoader(dataset, BATCH_SIZE, num_workers=worker_count, **options)
    return loader.rebatch(BATCH_SIZE, SHUFFLE_BUFFER_SIZE) if rebatches else loader


def _build_webdataset(shards, rebatches):
    import webdataset as wds

    dataset = wds.WebDataset(shards.urls, shardshuffle=False).decode().to_tuple("npy", "cls").batched(BATCH_SIZE)
    # Pinning is lost on batches that are then taken apart.
    loader = wds.WebLoader(dataset, batch_size=None, num_workers=WORKER_COUNT, pin_memory=not rebatches)
    return loader.unbatched().shuffle(SHUFFLE_BUFFER_SIZE).batched(BATCH_SIZE) if rebatches else loader


def _build_resident_batches(shards, rebatches):
    import torch

    batch = torch.zeros(BATCH_SIZE, 1 << 16, device="cuda"), torch.zeros(BATCH_SIZE, device="cuda")
    return [batch] * (shards.data.count // BATCH_SIZE)


def _time_training(build, product_count, reads_loss, shards):
    import torch

    torch.set_num_threads(1)  # As torchrun sets it.
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")

    def run_step(values):
        for _ in range(product_count):
            matrix @ matrix
        return values.sum()

    run_step(torch.zeros(1, device="cuda")).item()
    count, start = 0, perf_counter()
    for batch in build(shards):
        values, labels = (column.to("cuda", non_blocking=True) for column in batch)
        loss, count = run_step(values), count + len(labels)
        if reads_loss:
            loss.item()
    torch.cuda.synchronize()
    seconds = perf_counter() - start
    if count != shards.data.count:
        raise RuntimeError(f"The epoch had {count:,} samples instead of {shards.data.count:,}.")
    return {RATE: count / seconds}


def _create_training_row(name, product_count, *, reads_loss, rebatches=False):
    def create_entry(name, build, form="indexed", library="streamshard.api"):
        return Entry(
            name,
            partial(_time_training, partial(build, rebatches=rebatches), product_count, reads_loss),
            ARRAYS,
            form,
            (library,),
        )

    entries = [
        create_entry("streamshard device", partial(_build_streamshard, device="cuda")),
        create_entry("streamshard pin_memory", partial(_build_streamshard, pin_memory=True)),
        create_entry("webdataset", _build_webdataset, "pax", "webdataset"),
    ]
    targets = [Target(entry.name, "webdataset", 1) for entry in entries[:2]]
    if product_count:
        entries.append(create_entry("steps alone", _build_resident_batches))
        targets.append(Target("streamshard device", "steps alone"))
    return Row(name, entries, targets)


def _time_second_epoch(batches, sample_count):
    """Return the rate of `batches` on the GPU, after a short pass in which kernels compile and memory is allocated."""
    import torch

    torch.set_num_threads(1)  # As torchrun sets it.
    for _ in islice(batches, 4 * MAX_WORKER_COUNT):
        pass
    torch.cuda.synchronize()
    count, start = 0, perf_counter()
    for values, _ in batches:
        count += len(values.to("cuda", non_blocking=True))
    torch.cuda.synchronize()
    seconds = perf_counter() - start
    if count != sample_count:
        raise RuntimeError(f"The epoch had {count:,} samples instead of {sample_count:,}.")
    return {RATE: count / seconds}


def _measure_arrays(shards):
    loader = _build_streamshard(shards, False, MAX_WORKER_COUNT, device="cuda", persistent_workers=True)
    return _time_second_epoch(loader, shards.data.count)


def _measure_pinned_copy(shards):
    import torch

    batch = torch.zeros(BATCH_SIZE, 1 << 16).pin_memory(), None
    return _time_second_epoch([batch] * (shards.data.count // BATCH_SIZE), shards.data.count)


def _measure_random_crops(device, core_count, worker_count, shards):
    import streamshard as ss

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    handler = ss.ImageDecoder(CROP_SIZE, crop="random-resized", flip=True, device=device)
    dataset = ss.WebDataset(shards.urls).shuffle(SHUFFLE_BUFFER_SIZE).decode(handler).to_tuple("jpg", "cls")
    loader = ss.WebLoader(dataset, BATCH_SIZE, num_workers=worker_count, device="cuda", persistent_workers=True)
    return _time_second_epoch(loader, shards.data.count)


def _create_scaling_row():
    entries = []
    for worker_count in (2, 4, 8, MAX_WORKER_COUNT):
        workload = Workload(SMALL.with_copies(24), worker_count, decode=True, shuffle=True)
        entries.append(
            Entry(
                f"streamshard {worker_count} workers",
                partial(time_epoch, partial(build_streamshard, workload)),
                workload.data,
            )
        )
    return Row("Small records by workers", entries, [Target(entry.name, entries[0].name) for entry in entries[1:]])


ROWS = [
    Row(
        "Arrays against a pinned copy",
        [
            Entry("streamshard", _measure_arrays, ARRAYS.with_copies(20)),
            Entry("pinned copy", _measure_pinned_copy, ARRAYS.with_copies(20)),
        ],
        [Target("streamshard", "pinned copy", 0.8)],
    ),
    Row(
        "Random crops",
        [
            Entry(
                "streamshard cuda",
                partial(_measure_random_crops, "cuda", GPU_DECODING_CORES, GPU_DECODING_WORKERS),
                IMAGES.with_copies(10),
            ),
            Entry(
                "streamshard cpu", partial(_measure_random_crops, "cpu", None, MAX_WORKER_COUNT), IMAGES.with_copies(10)
            ),
        ],
        [Target("streamshard cuda", minimum=19_000), Target("streamshard cuda", "streamshard cpu", 2)],
    ),
    _create_scaling_row(),
    _create_training_row("No step", 0, reads_loss=True),
    _create_training_row("Steps that are queued", PRODUCT_COUNT, reads_loss=False),
    _create_training_row("Steps whose loss is read", PRODUCT_COUNT, reads_loss=True),
    _create_training_row("Steps whose loss is read, rebatched", PRODUCT_COUNT, reads_loss=True, rebatches=True),
]
