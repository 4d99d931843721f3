"""WebLoader forks its workers. A torch DataLoader may not, and its workers must still know their rank and epoch."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

import streamshard as ss
from tests.ranks import run_ranks
from tests.shards import flatten

ALL_LABELS = list(range(641))

SCRIPT_WITHOUT_MAIN_GUARD = """
import multiprocessing, os, sys
import streamshard as ss

print("imported")
{setup}
ss.write(ss.FunctionSource(lambda n: dict(__key__=str(n), cls=n), range(40)), "%d.tar", max_count=10, workers=2)
pids = ss.WebDataset("./").map(lambda _: os.getpid())
print(len(set(ss.WebLoader(pids, None, num_workers=2)) - {{os.getpid()}}))
print(list(ss.WebLoader(range(4), 2, num_workers=1, collate_fn=lambda batch: sum(batch))))
print(multiprocessing.get_start_method(allow_none=True))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork")
@pytest.mark.parametrize(("setup", "method"), [("", "None"), ("multiprocessing.Lock()", "forkserver")])
@pytest.mark.slow
def test_script_with_lambdas_and_no_main_guard_runs_once(tmp_path, setup, method):
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD.format(setup=setup))
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.splitlines() == ["imported", "2", "[1, 5]", method], process.stderr


def test_explicit_spawn_start_method_is_respected():
    code = "import multiprocessing as m, streamshard as ss; m.set_start_method('spawn')\n"
    code += "print(ss.children.get_default_start_context().get_start_method())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "spawn\n"


def create_dataset(urls):
    return ss.WebDataset(urls).shuffle(10).decode().to_tuple("cls")


class DatasetCreatedInWorker(IterableDataset):
    def __init__(self, urls):
        self.urls = urls

    def __iter__(self):
        return iter(create_dataset(self.urls))


def read_with_torch_loader(dataset, worker_count=1):
    context = "forkserver" if worker_count else None
    return flatten(
        batch.tolist()
        for (batch,) in DataLoader(dataset, 50, num_workers=worker_count, multiprocessing_context=context)
    )


@pytest.mark.parametrize("dataset_factory", [create_dataset, DatasetCreatedInWorker])
def test_forkserver_workers_follow_wds_epoch(indexed, monkeypatch, dataset_factory):
    orders = []
    for epoch in ("3", "4"):
        monkeypatch.setenv("WDS_EPOCH", epoch)
        orders.append(read_with_torch_loader(dataset_factory(indexed)))
        assert orders[-1] == read_with_torch_loader(create_dataset(indexed), worker_count=0)
    assert orders[0] != orders[1]


def test_sampler_with_generator_works_in_forkserver_workers(indexed):
    dataset = ss.WebDataset(indexed, sampler=RandomSampler(ALL_LABELS, generator=torch.Generator()))
    assert sorted(read_with_torch_loader(dataset.decode().to_tuple("cls"))) == ALL_LABELS


def send_two_epochs(dataset, loader, pipe):
    torch_loader = DataLoader(dataset, 50, num_workers=1, multiprocessing_context="fork")
    pipe.send(
        [[flatten(batch.tolist() for (batch,) in iterable) for _ in range(2)] for iterable in (torch_loader, loader)]
    )


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_child_processes_count_epochs_independently(indexed, method):
    context = multiprocessing.get_context(method)
    iterables = (create_dataset(indexed), ss.WebLoader(create_dataset(indexed), 50))
    results = []
    for _ in range(2):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=send_two_epochs, args=(*iterables, sender))
        process.start()
        sender.close()
        results.append(receiver.recv())
        process.join()
    assert results[0] == results[1] and all(first != second for first, second in results[0])


def read_without_variables(*datasets):
    del os.environ["RANK"], os.environ["WORLD_SIZE"]  # Lightning, for one, sets no RANK.
    assert dist.get_world_size() == 2
    return [read_with_torch_loader(datasets[0], worker_count=0), *map(read_with_torch_loader, datasets)]


def test_dataset_from_launcher_is_split_by_the_process_group(indexed):
    for labels_by_rank in zip(
        *run_ranks(2, read_without_variables, create_dataset(indexed), DatasetCreatedInWorker(indexed))
    ):
        assert sorted(flatten(labels_by_rank)) == ALL_LABELS
