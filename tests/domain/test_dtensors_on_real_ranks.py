"""DTensors on four gloo ranks. All checks share one launch of the ranks."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import streamshard as ss
from tests.domain.helpers import write_shard
from tests.ranks import gather_from_ranks, run_ranks
from tools.examples import domain_mesh

GRID = np.arange(45.0).reshape(5, 9)


def create_sample(n):
    return {"x.npy": GRID + 100 * n, "name.npy": np.array(list("abcde")), "cls": n}


def create_loader(urls, domain, **settings):
    return ss.WebLoader(ss.WebDataset(urls, domain=domain).shuffle(4).decode(), **settings)


def check_against_distribute_tensor(urls):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    mesh_1d = init_device_mesh("cpu", (4,))
    mesh_2d = init_device_mesh("cpu", (2, 2), mesh_dim_names=("x", "y"))
    for mesh, dim, axes in [
        (mesh_1d, None, (0,)),
        (mesh_1d, None, (1,)),
        (mesh_2d, ("x", "y"), (0, 1)),
        (mesh_2d, ("x", "y"), (1, 1)),
        (mesh_2d, ("x", "y"), (None, 0)),
    ]:
        for batch_size in (None, 2):
            loader = create_loader(
                urls, ss.DomainSplit(mesh, dim, placements={"x": axes, "name": 0}), batch_size=batch_size
            )
            with CommDebugMode() as communication:
                batch = next(iter(loader))
            global_tensor = torch.from_numpy(GRID) + 100 * torch.as_tensor(batch["cls"])[..., None, None]
            placements = [Replicate() if axis is None else Shard(axis + bool(batch_size)) for axis in axes]
            expected, actual = distribute_tensor(global_tensor, mesh, placements), batch["x.npy"]
            assert communication.get_total_counts() == 0
            assert (actual.shape, actual.stride(), actual.placements) == (
                global_tensor.shape,
                global_tensor.stride(),
                expected.placements,
            )
            assert torch.equal(actual.to_local(), expected.to_local())
            assert torch.equal(actual.full_tensor(), global_tensor)


def read_with_data_and_domain_dims(mesh, urls, **settings):
    """Return the labels of each step. With unindexed shards, one group receives batches from the other."""
    step_labels = []
    loader = create_loader(urls, ss.DomainSplit(mesh, "domain", auto_shard_size=5), batch_size=2, **settings)
    for batch in loader.rebatch(2, buffer=3):
        assert np.array_equal(batch["x.npy"].full_tensor(), GRID + 100 * batch["cls"].numpy()[:, None, None])
        assert isinstance(batch["name.npy"], ss.LocalArray)
        step_labels.append(batch["cls"].tolist())
    return step_labels


def check_halo(mesh, urls):
    domain = ss.DomainSplit(mesh, placements={"x": 1}, halo=1)
    batch = next(iter(create_loader(urls, domain, batch_size=None)))
    assert batch["x.npy"].data.shape == (5, 6 - mesh["domain"].get_local_rank())
    assert np.array_equal(batch["x.npy"].to_dtensor(domain.group_mesh).full_tensor(), GRID + 100 * batch["cls"])


def detects_divergence(loader):
    message = ""
    try:
        list(loader)
    except ss.RankError as error:
        message = str(error)
    return any(gather_from_ranks("domain group have read different samples" in message))


def run_rank_checks(indexed, unindexed, cloud_urls):
    check_against_distribute_tensor(indexed)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "domain"))
    check_halo(mesh, indexed)
    with pytest.raises(ValueError, match="only some of the processes"):
        len(create_loader(indexed, ss.DomainSplit(mesh["domain"])))
    results = {
        "indexed": read_with_data_and_domain_dims(mesh, indexed, num_workers=1),
        "unindexed": read_with_data_and_domain_dims(mesh, unindexed),
        "losses": domain_mesh.train_on_ranks(cloud_urls),
    }
    if dist.get_rank() == 3:
        settings = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "spawn"}
        batch = next(iter(create_loader(indexed, ss.DomainSplit(mesh, auto_shard_size=5), **settings)))
        results["spawned"] = tuple(batch["x.npy"].to_local().shape)
    dataset = ss.WebDataset(indexed, domain=ss.DomainSplit(auto_shard_size=5)).decode()
    results["by key"] = detects_divergence(ss.WebLoader(dataset.select(lambda s: s["cls"] % 3)))
    results["by part"] = detects_divergence(ss.WebLoader(dataset.select(lambda s: s["cls"] != 4 or s["x.npy"].nbytes)))
    loader = ss.WebLoader(dataset)
    loader.set_epoch(dist.get_rank() == 2)
    results["by epoch"] = detects_divergence(loader)
    return results


@pytest.fixture(scope="module")
def cloud_urls(tmp_path_factory):
    return domain_mesh.write_dataset(tmp_path_factory.mktemp("clouds"))


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory, cloud_urls):
    directory = tmp_path_factory.mktemp("ranks")
    shards = [[create_sample(n) for n in indices] for indices in (range(13), range(13, 16))]
    indexed = [write_shard(directory, samples, f"i{n}.tar") for n, samples in enumerate(shards)]
    unindexed = [write_shard(directory, samples, f"b{n}.tar", indexed=False) for n, samples in enumerate(shards)]
    return run_ranks(4, run_rank_checks, indexed, unindexed, cloud_urls)


@pytest.mark.parametrize("kind", ["indexed", "unindexed"])
def test_groups_partition_samples_and_take_equal_steps(results_by_rank, kind):
    step_labels = [results[kind] for results in results_by_rank]
    assert step_labels[0] == step_labels[1]
    assert step_labels[2] == step_labels[3]
    assert len(step_labels[0]) == len(step_labels[2])
    assert sorted(n for step in step_labels[0] + step_labels[2] for n in step) == list(range(16))


def test_example_matches_single_process_loss(results_by_rank, cloud_urls):
    expected = domain_mesh.train_in_one_process(cloud_urls)
    assert len(expected) == 8 and expected[-1] < expected[0]
    for results in results_by_rank:
        assert results["losses"] == pytest.approx(expected, rel=1e-5)


def test_spawned_worker_reads_part_of_its_rank(results_by_rank):
    assert results_by_rank[3]["spawned"] == (2, 2, 9)


def test_diverging_ranks_raise_rank_error(results_by_rank):
    assert [results_by_rank[0][cause] for cause in ("by key", "by part", "by epoch")] == [False, True, True]
