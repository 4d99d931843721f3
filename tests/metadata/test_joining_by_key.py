import pickle

import numpy as np
import pytest

import streamshard as ss
from tests.loader.resuming import check_resumes_at_every_step
from tests.metadata.data import write_samples
from tests.shards import write_shards

SIZES = (8, 0, 6, 6)
SHARDINGS = {
    "one shard": [range(20)],
    "strided": [range(rank, 20, 3) for rank in range(3)],
    "equal counts": [range(19, 11, -1), [], range(6), range(6, 12)],
    "equal first shard": [range(8), [], range(14, 20), range(8, 14)],
    "further samples": [range(10, 30), range(10)],
}


def write_partners(directory, sharding):
    return [
        write_samples(directory / f"partner-{shard}.tar", [{"__key__": f"{n:06d}", "id": 2 * n} for n in numbers])
        for shard, numbers in enumerate(sharding)
    ]


def read_pairs(dataset):
    return sorted(dataset.decode().to_tuple("cls", "id"))


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("indexed", [True, False])
def test_indexed_partners_join_in_any_sharding(tmp_path, sharding, indexed):
    originals, partners = write_shards(tmp_path, SIZES, indexed=indexed), write_partners(tmp_path, SHARDINGS[sharding])
    assert read_pairs(ss.WebDataset(originals).shuffle(5).join(partners)) == [(n, 2 * n) for n in range(20)]


def test_embeddings_that_each_rank_wrote_join_back_and_resume(tmp_path):
    originals = write_shards(tmp_path, SIZES)
    for rank in range(3):
        with ss.ShardWriter(str(tmp_path / f"embeddings-{rank}-%d.tar"), maxcount=4) as writer:
            for sample in ss.WebDataset(originals, rank=rank, world_size=3).shuffle(5).decode():
                writer.write({"__key__": sample["__key__"], "npy": np.full(2, sample["cls"])})

    def create_loader(worker_count=0):
        dataset = ss.WebDataset(originals).shuffle(5).join(f"{tmp_path}/embeddings-*.tar")
        return ss.WebLoader(dataset.decode().to_tuple("cls", "npy"), 6, num_workers=worker_count)

    rows = [(int(label), embedding.tolist()) for batch in create_loader(2) for label, embedding in zip(*batch)]
    assert sorted(rows) == [(n, [n, n]) for n in range(20)]
    check_resumes_at_every_step(create_loader, epochs=1)


def test_a_copy_in_a_worker_does_not_hash_the_keys_again(tmp_path, monkeypatch):
    dataset = ss.WebDataset(write_shards(tmp_path, SIZES)).join(write_partners(tmp_path, SHARDINGS["equal counts"]))
    assert len(ss.WebLoader(dataset, 5)) == 4
    monkeypatch.setattr("streamshard.sources.key_index.KeyIndex.__init__", None)
    assert len(read_pairs(pickle.loads(pickle.dumps(dataset)))) == 20


def test_keys_that_restart_in_each_shard_join_shard_for_shard(tmp_path):
    originals = [write_samples(tmp_path / f"{n}.tar", [{"cls": 2 * n}, {"cls": 2 * n + 1}]) for n in range(2)]
    partners = [
        write_samples(tmp_path / f"partner-{n}.tar", [{"__key__": f"{k:06d}", "id": 2 * n + k} for k in (1, 0)])
        for n in range(2)
    ]
    assert read_pairs(ss.WebDataset(originals).join(partners)) == [(n, n) for n in range(4)]


def test_only_the_selected_samples_need_partners(urls, tmp_path):
    partners = write_partners(tmp_path, [[50, 3]])
    assert read_pairs(ss.WebDataset(urls, where="cls IN (3, 50)").join(partners)) == [(3, 6), (50, 100)]


def test_keys_with_equal_hashes_are_distinguished(tmp_path, monkeypatch):
    monkeypatch.setattr("streamshard.sources.key_index.xxh3_64_intdigest", lambda key: int(key) // 2)
    originals = ss.WebDataset(write_shards(tmp_path, SIZES))
    assert read_pairs(originals.join(write_partners(tmp_path, [range(20)]))) == [(n, 2 * n) for n in range(20)]
    with pytest.raises(ss.ShardError, match="no sample '000000'"):
        read_pairs(originals.join(write_partners(tmp_path, [range(1, 21)])))


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ([range(19)], "have 19 samples, and the dataset has 20"),
        ([range(7), range(8, 21)], "no sample '000007', which .*part-000.tar has"),
        ([range(8), [], range(8, 14), [*range(14, 19), 99]], "no sample '000019', which .*part-003.tar has"),
        ([range(10), range(9, 20)], "'000009' twice, in .*partner-0.tar and .*partner-1.tar"),
    ],
)
def test_missing_and_duplicate_keys_are_errors(tmp_path, sharding, message):
    with pytest.raises(ss.ShardError, match=message):
        read_pairs(ss.WebDataset(write_shards(tmp_path, SIZES)).join(write_partners(tmp_path, sharding)))
