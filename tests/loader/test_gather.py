import pickle

import pytest
import torch
import torch.distributed as dist

import streamshard as ss
from tests.ranks import run_ranks
from tests.shards import write_shards


def gather_on_rank(urls):
    # With four processes, the second case has two processes for each data-parallel rank.
    for keywords in ({}, {"rank": dist.get_rank() // 2, "world_size": 2}, {"split": "none"}):
        for tail in ("exact", "pad"):
            loader = ss.WebLoader(ss.WebDataset(urls, **keywords).decode(), 3, tail=tail)
            assert sorted(label for batch in loader for label in loader.gather(batch["cls"]).tolist()) == [*range(17)]

    loader, weight = ss.WebLoader(ss.WebDataset(urls).decode(), 3), torch.ones((), requires_grad=True)
    for batch in loader:
        loader.gather(weight * batch["cls"][:, None]).square().sum().backward()
    with pytest.raises(ss.RankError, match="one shape"):
        loader.gather(torch.zeros(1, dist.get_rank() + 1))
    return weight.grad.item()


def test_gather_returns_each_sample_once_and_the_gradient_of_a_global_loss(tmp_path):
    gradients = run_ranks(4, gather_on_rank, write_shards(tmp_path, [10, 7]))
    # DistributedDataParallel averages the ranks' gradients.
    assert sum(gradients) / 4 == sum(2 * label**2 for label in range(17))


def test_gather_rejects_wrong_row_count_and_missing_process_group(indexed):
    loader = ss.WebLoader(ss.WebDataset(indexed, rank=0, world_size=2), 3, tail="pad")
    next(iter(loader))
    with pytest.raises(ValueError, match=r"2 rows.*3 samples"):
        loader.gather(torch.zeros(2))
    with pytest.raises(ss.RankError, match="init_process_group"):
        loader.gather(torch.zeros(3))


def test_padded_batch_unpacks_without_its_padding_mark(tmp_path):
    dataset = ss.WebDataset(write_shards(tmp_path, [3])).decode().rename(labels="cls", keep=False)
    (batch,) = ss.WebLoader(dataset, 4, tail="pad", device="cpu")
    assert len((lambda labels: labels)(**batch)) == 4
    for copy in (batch, pickle.loads(pickle.dumps(batch))):
        assert copy["__pad__"].tolist() == copy.get("__pad__").tolist() == [False, False, False, True]
