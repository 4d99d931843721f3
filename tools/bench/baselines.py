"""Hardware baselines: the minimum time that each workload takes without any library."""

import mmap
import os
import socket
import subprocess
from contextlib import contextmanager
from itertools import chain, cycle, islice
from multiprocessing import get_context
from random import Random
from time import perf_counter
from urllib.request import urlopen

import numpy as np

from tools.bench.contenders import CROP_SIZE, compute_center_crop
from tools.bench.rows import RATE

_LABEL_SIZE = 1536
"""The bytes of a label, its header, and the header of the large member that follows it."""


def _iterate_sample_offsets(shards, urls):
    """Yield each shard's file descriptor, its mean sample size, and the offsets of its samples at that size."""
    for url in urls:
        with open(url, "rb") as file:
            size = os.path.getsize(url) // shards.data.samples_per_shard
            yield file.fileno(), size, range(0, size * shards.data.samples_per_shard, size)


def read_with_pread(shards):
    """Make one call for each sample, with no parsing and no checksum."""
    for descriptor, size, offsets in _iterate_sample_offsets(shards, shards.urls):
        for offset in offsets:
            yield {shards.data.field: os.pread(descriptor, size, offset)}


def read_with_checked_pread(shards):
    """Read the label and the large member separately, as the latter must be a `bytes` object, and hash both."""
    from xxhash import xxh3_64_intdigest as digest

    for descriptor, size, offsets in _iterate_sample_offsets(shards, shards.urls):
        for offset in offsets:
            label = os.pread(descriptor, _LABEL_SIZE, offset)
            value = os.pread(descriptor, size - _LABEL_SIZE, offset + _LABEL_SIZE)
            yield {shards.data.field: value, "cls": label, "hash": digest(label) + digest(value)}


def run_minimal_loader(workload, shards, buffer=0):
    """Run checked `pread` calls in two workers, which fill ring buffers of shared batches and signal with one byte.

    Nothing is looked up, parsed or pickled. Bytes are copied out of the ring, and arrays are views of it. With
    `buffer`, the bytes then pass through a shuffle buffer of that many samples.
    """
    from xxhash import xxh3_64_intdigest as digest

    from streamshard.allocator import keep_some_freed_memory

    keep_some_freed_memory()
    ring_size, shuffle_buffer, random = 2, [], Random(0)
    size = (os.path.getsize(shards.urls[0]) // shards.data.samples_per_shard - _LABEL_SIZE) & -512
    samples_per_worker = shards.data.count // 2
    slots = np.frombuffer(mmap.mmap(-1, 2 * ring_size * workload.batch_size * size), np.uint8)
    slots = slots.reshape(2, ring_size, workload.batch_size, size)
    socket_pairs = [socket.socketpair() for _ in range(2)]

    def run_worker(worker):
        connection, targets = socket_pairs[worker][1], cycle(map(memoryview, slots[worker].reshape(-1, size)))
        locations = (
            (fd, offset)
            for fd, _, offsets in _iterate_sample_offsets(shards, shards.urls[worker::2])
            for offset in offsets
        )
        for step in range(-(-samples_per_worker // workload.batch_size)):
            if step >= ring_size:
                connection.recv(1)
            for (descriptor, offset), target in zip(islice(locations, workload.batch_size), targets):
                digest(os.pread(descriptor, _LABEL_SIZE, offset))
                os.preadv(descriptor, (target,), (offset + _LABEL_SIZE) & -512)
                digest(target)
            connection.send(b"1")

    with _run_in_two_processes(run_worker):
        for step, remaining_count in enumerate(range(samples_per_worker, 0, -workload.batch_size)):
            for (connection, _), batches in zip(socket_pairs, slots):
                connection.recv(1)
                batch = batches[step % ring_size, :remaining_count]
                batch = batch if workload.decode else list(map(bytes, batch))
                if len(shuffle_buffer) < buffer:
                    shuffle_buffer += batch
                else:
                    for index in range(len(batch) if buffer else 0):
                        buffer_index = random.randrange(len(shuffle_buffer))
                        batch[index], shuffle_buffer[buffer_index] = shuffle_buffer[buffer_index], batch[index]
                    yield [batch]
                connection.send(b"1")
    if shuffle_buffer:
        yield [shuffle_buffer]


def time_jpeg_decoding(shards, resized=False):
    """Decode the JPEGs from memory in two processes and, with `resized`, resize their centers. There is no I/O."""
    import simplejpeg
    import torch

    import streamshard as ss

    def decode(worker):
        torch.set_num_threads(1)
        for pixels in map(simplejpeg.decode_jpeg, jpegs[worker::2]):
            if resized:
                top, left, side = compute_center_crop(*pixels.shape[:2])
                crop = torch.from_numpy(pixels[None, top : top + side, left : left + side].copy()).permute(0, 3, 1, 2)
                torch.nn.functional.interpolate(crop, (CROP_SIZE, CROP_SIZE), mode="bilinear", antialias=True)

    jpegs, start = [sample["jpg"] for sample in ss.WebDataset(shards.urls)], perf_counter()
    with _run_in_two_processes(decode):
        pass
    return {RATE: len(jpegs) / (perf_counter() - start)}


@contextmanager
def _run_in_two_processes(function):
    processes = [get_context("fork").Process(target=function, args=(n,), daemon=True) for n in range(2)]
    for process in processes:
        process.start()
    yield
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError(f"The processes exited with the codes {[process.exitcode for process in processes]}.")


def time_curl(shards, range_count=1):
    """Download the shards in two processes, each shard in `range_count` requests, and discard the data."""
    requests = []
    for url in shards.presigned_urls:
        spans = [[]]
        if range_count > 1:
            with urlopen(url) as reply:
                step = -(-reply.length // range_count)
            spans = [["--range", f"{n * step}-{(n + 1) * step - 1}"] for n in range(range_count)]
        requests += [["--next", "--fail", *span, url, "-o", os.devnull] for span in spans]
    halves = [list(chain.from_iterable(requests[n::2]))[1:] for n in range(2)]
    start = perf_counter()
    processes = [subprocess.Popen(["curl", "--no-progress-meter", "--fail-early", *half]) for half in halves]
    if any([process.wait() for process in processes]):  # noqa: C419
        raise RuntimeError("curl could not fetch the shards.")
    return {RATE: shards.data.count / (perf_counter() - start)}
