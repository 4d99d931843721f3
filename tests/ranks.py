"""Real ranks on 127.0.0.1."""

import datetime
import multiprocessing
import os
import socket
import traceback

import torch
import torch.distributed as dist

# A fork server imports torch once, and is not affected by threads that other tests have left in this process.
FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(["streamshard.api", "torch.distributed", "pytest"])


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_rank(function, args, rank, size, port, pipe, backend):
    torch.set_num_threads(1)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=90))
    try:
        pipe.send((function(*args), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def run_ranks(rank_count, function, *args, dead_ranks=(), backend="gloo"):
    """Return the result of `function(*args)` on each rank. Ranks that are expected to die give None."""
    port, pipes, processes = find_free_port(), [], []
    try:
        for rank in range(rank_count):
            receiver, sender = FORKSERVER_CONTEXT.Pipe(duplex=False)
            processes.append(
                FORKSERVER_CONTEXT.Process(
                    target=_run_rank, args=(function, args, rank, rank_count, port, sender, backend)
                )
            )
            processes[-1].start()
            sender.close()
            pipes.append(receiver)
        outcomes = [(None, None) if rank in dead_ranks else pipe.recv() for rank, pipe in enumerate(pipes)]
        errors = [f"rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]
        assert not errors, "\n".join(errors)
        for rank, process in enumerate(processes):
            if rank not in dead_ranks:
                process.join(20)
                assert process.exitcode == 0
        return [result for result, _ in outcomes]
    finally:
        for process in processes:
            process.kill()


def gather_from_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def iterate_with_all_reduce(loader):
    """Yield the loader's batches, with an all-reduce in every step as in training."""
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        yield batch
