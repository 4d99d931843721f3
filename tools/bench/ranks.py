"""An epoch on real gloo ranks with a filter, so that step counts must be balanced at run time.

The shards are equal, so tail="uneven" takes the same steps without balancing. The difference is the cost of
balancing.
"""

import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context

RANK_COUNT = 3
STEP_SECONDS = 0.02
"""The time that a step sleeps before its all-reduce, to simulate waiting for an accelerator."""


def time_training(tail, shards):
    # The store would listen on every interface, unless given a socket.
    with socket.create_server(("127.0.0.1", 0)) as server, ProcessPoolExecutor(RANK_COUNT, get_context("fork")) as pool:
        address = server.fileno(), server.getsockname()[1]
        results = [pool.submit(_run_rank, rank, *address, tail, shards.urls) for rank in range(RANK_COUNT)]
        counts, seconds, cpu_seconds = zip(*(result.result() for result in results))
    if sum(counts) != shards.data.count // 2:
        raise RuntimeError(f"The ranks yielded {counts} of {shards.data.count // 2:,} samples.")
    return {"ms a step": max(seconds) * 1000, "ms of CPU a step": max(cpu_seconds) * 1000}


def _run_rank(rank, descriptor, port, tail, urls):
    import torch
    import torch.distributed as dist

    import streamshard as ss

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = timedelta(seconds=60)
    listen_options = {"master_listen_fd": descriptor} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port, RANK_COUNT, rank == 0, timeout, **listen_options)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANK_COUNT, timeout=timeout)
    dist.barrier()
    start, cpu_seconds, step_count, sample_count = time.perf_counter(), time.process_time(), 0, 0
    dataset = ss.WebDataset(urls).decode().select(lambda sample: sample["cls"] % 2).to_tuple("txt", "cls")
    for _, labels in ss.WebLoader(dataset, batch_size=64, num_workers=1, tail=tail):
        time.sleep(STEP_SECONDS)
        dist.all_reduce(torch.ones(1))
        step_count, sample_count = step_count + 1, sample_count + len(labels)
    result = sample_count, (time.perf_counter() - start) / step_count, (time.process_time() - cpu_seconds) / step_count
    dist.barrier()
    dist.destroy_process_group()
    return result
