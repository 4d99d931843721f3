"""NCCL takes one rank for each GPU, so several ranks share this one through gloo."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import streamshard as ss
from tests.ranks import iterate_with_all_reduce, run_ranks
from tests.shards import flatten


def read_uneven_epoch(urls):
    # The ranks cannot count what the filter keeps, so one is given the other's batches.
    data = ss.WebDataset(urls).decode().to_tuple("cls", "npy").select(lambda sample: sample[0] >= 70)
    steps = []
    for labels, values in iterate_with_all_reduce(ss.WebLoader(data, 4, num_workers=2, device="cuda")):
        assert values.is_cuda and (values == labels[:, None, None]).all()
        steps.append(labels.tolist())
    return steps


def test_ranks_stay_in_step(arrays):
    first, second = run_ranks(2, read_uneven_epoch, arrays)
    assert len(first) == len(second) and sorted(flatten(first + second)) == list(range(70, 200))


def read_dtensors(urls):
    torch.zeros(1, device="cuda:0")  # Or the mesh would pick a GPU by the rank.
    mesh = init_device_mesh("cuda", (1, dist.get_world_size()), mesh_dim_names=("data", "domain"))
    data = ss.WebDataset(urls, domain=ss.DomainSplit(mesh, "domain", auto_shard_size=8)).decode()
    shapes, seen = set(), []
    for batch in ss.WebLoader(data, 8, num_workers=2, device="cuda"):
        part = batch["npy"].to_local()
        assert part.is_cuda and (part == batch["cls"][:, None, None]).all()
        if dist.get_backend() == "nccl":
            assert torch.equal(batch["npy"].full_tensor(), part)
        shapes.add((batch["npy"].shape[1:], part.shape[1:]))
        seen += batch["cls"].tolist()
    return shapes, np.sort(seen).tolist()


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_parts_become_dtensors_on_a_mesh_of_gpus(arrays, backend, ranks):
    expected = {((256, 512), (256 // ranks, 512))}, list(range(200))
    assert run_ranks(ranks, read_dtensors, arrays, backend=backend) == [expected] * ranks
