"""Ranks that die, stall or restart. A launcher ends a job whose rank has died, so the loader only bounds its waits."""

import ctypes
import os
import signal
import time

import psutil
import pytest
import torch.distributed as dist

import streamshard as ss
from streamshard.distributed import store
from tests.ranks import gather_from_ranks, run_ranks
from tests.shards import collect_batches, flatten, write_shards


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("unindexed"), (60, 50, 40, 30), indexed=False)


def create_loader(urls, sync_timeout=60, **options):
    return ss.WebLoader(ss.WebDataset(urls).decode(), batch_size=2, sync_timeout=sync_timeout, **options)


def iterate_until_error(urls, dying_rank, pid_directory):
    def record_pid(_):
        (pid_directory / str(os.getpid())).touch()

    loader = create_loader(urls, num_workers=1, worker_init_fn=record_pid)
    collect_batches(loader)  # All ranks have started, so the timeout can be short.
    dist.barrier()
    with pytest.raises(ss.RankError) as caught:
        for step, _ in enumerate(create_loader(urls, 3, num_workers=1, worker_init_fn=record_pid)):
            if step == 5 and dist.get_rank() == dying_rank:
                os.kill(os.getpid(), signal.SIGKILL)
    return str(caught.value), len(psutil.Process().children())


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("dying_rank", "expected"), [(1, "for rank 1 to reach step"), (0, "has lost the store")])
def test_dead_rank_raises_and_leaves_no_worker(urls, tmp_path, dying_rank, expected):
    results = run_ranks(2, iterate_until_error, urls, dying_rank, tmp_path, dead_ranks=[dying_rank])
    message, child_count = results[1 - dying_rank]
    assert expected in message and child_count == 0
    pids, deadline = [int(path.name) for path in tmp_path.iterdir()], time.monotonic() + 20
    while running := list(filter(is_running, pids)):
        assert time.monotonic() < deadline, running
        time.sleep(0.05)
    assert len(pids) == 4


def list_new_sockets(urls):
    dist.barrier()
    before = set(psutil.Process().net_connections("inet"))
    batches = iter(create_loader(urls))
    next(batches), next(batches)
    during = set(psutil.Process().net_connections("inet"))
    list(batches)
    dist.barrier()
    return {connection.laddr for connection in during} - {connection.laddr for connection in before}


def test_loader_opens_no_port(urls):
    assert run_ranks(2, list_new_sockets, urls) == [set(), set()]


def iterate_with_stalls(urls):
    rank, pids, labels = dist.get_rank(), gather_from_ranks(os.getpid()), []
    for step, batch in enumerate(create_loader(urls)):
        labels += batch["cls"].tolist()
        if (rank, step) == (1, 5):
            ctypes.PyDLL(None).sleep(1)  # Holds the GIL.
        if (rank, step) == (2, 5):
            os.kill(pids[1], signal.SIGSTOP)
            time.sleep(0.8)
            os.kill(pids[1], signal.SIGCONT)
    return labels


def test_ranks_wait_for_a_rank_that_is_stopped_or_holds_the_gil(urls):
    assert sorted(flatten(run_ranks(3, iterate_with_stalls, urls))) == list(range(180))


def iterate_with_restarts(urls):
    """As under torchrun on two nodes: the store stays, and only the node that failed counts a restart."""
    os.environ.update(GROUP_WORLD_SIZE="2", TORCHELASTIC_RESTART_COUNT="0")
    runs = []
    for shards in (urls, urls[:2], urls):
        runs.append(flatten(collect_batches(create_loader(shards))))
        dist.barrier()
        store._get_run_prefix.cache_clear()
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(dist.get_rank())
    return runs


def test_restarted_job_reads_no_store_keys_of_its_previous_run(urls):
    runs = zip(*run_ranks(2, iterate_with_restarts, urls))
    assert [sorted(flatten(run)) for run in runs] == [list(range(180)), list(range(110)), list(range(180))]
