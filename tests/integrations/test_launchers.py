import os
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

import streamshard as ss
from tests.ranks import FORKSERVER_CONTEXT


def read_keys(dataset):
    return [key for batch in ss.WebLoader(dataset, 50) for key in batch["__key__"]]


def test_horovod_variables_set_the_rank(indexed, monkeypatch):
    expected = read_keys(ss.WebDataset(indexed, rank=1, world_size=3))
    monkeypatch.setenv("HOROVOD_RANK", "1")
    monkeypatch.setenv("HOROVOD_SIZE", "3")
    assert read_keys(ss.WebDataset(indexed)) == expected


def test_initialized_horovod_sets_the_rank_under_mpirun(indexed, monkeypatch):
    expected = read_keys(ss.WebDataset(indexed, rank=1, world_size=3))
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    horovod = SimpleNamespace(is_initialized=lambda: True, rank=lambda: 1, size=lambda: 3)
    monkeypatch.setitem(sys.modules, "horovod.torch", horovod)
    assert read_keys(ss.WebDataset(indexed)) == expected


@pytest.mark.parametrize(
    ("rank_name", "size_name"),
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
    ],
)
def test_launcher_without_rank_is_an_error_with_both_remedies(indexed, monkeypatch, rank_name, size_name):
    monkeypatch.setenv(rank_name, "0")
    monkeypatch.setenv(size_name, "2")
    dataset = ss.WebDataset(indexed)
    list_style = ss.DataPipeline(ss.SimpleShardList(indexed), ss.split_by_node, ss.tarfile_to_samples())
    for iterable in (dataset, ss.WebLoader(dataset), ss.RandomMix([dataset]), list_style, ss.ShardList(indexed)):
        with pytest.raises(ss.RankError, match=f"{rank_name}=0.*init_process_group.*rank=0, world_size=1"):
            next(iter(iterable))

    assert len(read_keys(ss.WebDataset(indexed, rank=0, world_size=1))) == 641
    assert len(read_keys(ss.WebDataset(indexed, split="none"))) == 641
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(read_keys(dataset)) == 321


@pytest.mark.parametrize("variables", [{}, {"SLURM_STEP_NUM_TASKS": "1"}, {"RANK": "", "WORLD_SIZE": ""}])
def test_single_process_in_a_slurm_allocation_reads_everything(indexed, monkeypatch, variables):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", **variables}.items():
        monkeypatch.setenv(name, value)
    assert len(read_keys(ss.WebDataset(indexed))) == 641


def count_samples_in_workers(urls):
    os.environ.update(RANK="1", WORLD_SIZE="2")
    return [
        sum(
            map(
                len,
                DataLoader(ss.WebDataset(urls), 100, num_workers=1, collate_fn=list, multiprocessing_context=method),
            )
        )
        for method in ("fork", "forkserver")
    ]


def test_workers_see_the_variables_that_an_unforked_rank_has_set(indexed):
    with ProcessPoolExecutor(1, FORKSERVER_CONTEXT) as launcher:
        assert launcher.submit(count_samples_in_workers, indexed).result() == [320, 320]
