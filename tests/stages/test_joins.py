import io
import tarfile

import pytest

import streamshard as ss
from tests.shards import write_shards

SIZES = (30, 0, 1, 19)
SHARD_FORMATS = {"indexed": {}, "unindexed": {"indexed": False}, "compressed": {"suffix": ".tar.gz"}}
PAIRS = [("indexed", "indexed"), ("unindexed", "indexed"), ("unindexed", "unindexed"), ("compressed", "compressed")]


def create_joined_sample(n):
    return {"__key__": f"{n:06d}", "txt": f"better {n}", **({"extra.cls": n} if n != 3 else {})}


def create_reversed_sample(n):
    return create_joined_sample(29 - n if n < 30 else 80 - n if n > 30 else n)


@pytest.fixture
def write_format(tmp_path_factory):
    return lambda shard_format, sizes=SIZES, **options: write_shards(
        tmp_path_factory.mktemp(shard_format), sizes, **SHARD_FORMATS[shard_format], **options
    )


@pytest.mark.parametrize("sample_factory", [create_joined_sample, create_reversed_sample])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_joined_fields_match_their_samples_in_any_order(write_format, first, second, sample_factory):
    originals, additions = write_format(first), write_format(second, sample_factory=sample_factory)
    for split in ("auto", "slice"):
        datasets = [ss.WebDataset(originals, split=split, rank=rank, world_size=2) for rank in range(2)]
        samples = [sample for dataset in datasets for sample in dataset.shuffle(9).join(additions).decode()]
        assert sorted(sample["cls"] for sample in samples) == list(range(50))
        for sample in samples:
            n = sample["cls"]
            assert sample["txt"] == f"better {n}" and sample["json"] == {"n": n} and sample["__url__"] in originals
            assert sample.get("extra.cls") == (n if n != 3 else None)


def test_several_joins_run_in_workers_and_keep_the_length(write_format):
    id_urls = write_format("indexed", sample_factory=lambda n: {"__key__": f"{n:06d}", "id": 2 * n})
    dataset = (
        ss.WebDataset(write_format("indexed"))
        .join(write_format("indexed", sample_factory=create_reversed_sample))
        .join(id_urls)
    )
    loader = ss.WebLoader(dataset.decode().to_tuple("cls txt id"), batch_size=10, num_workers=2)
    actual = sorted((int(n), text, int(double)) for batch in loader for n, text, double in zip(*batch))
    assert len(loader) == 5 and actual == [(n, f"better {n}", 2 * n) for n in range(50)]


def test_joined_tar_may_have_members_in_any_order(write_format, tmp_path):
    with tarfile.open(tmp_path / "more.tar", "w") as tar:
        for name in (f"{n:06d}.{field}" for field in "ab" for n in range(3)):
            member = tarfile.TarInfo(name)
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    joined = ss.WebDataset(write_format("unindexed", [3])).join(tmp_path / "more.tar").to_tuple("a", "b")
    assert list(joined) == [(b"%06d.a" % n, b"%06d.b" % n) for n in range(3)]


MISMATCHES = {
    "another key": (SIZES, lambda n: create_joined_sample(99 if n == 7 else n), "part-000.* has no sample '000007'"),
    "one sample fewer": ((30, 0, 1, 18), create_joined_sample, "part-003.* has (18 samples|no sample '000049')"),
    "one sample more": ((30, 0, 1, 20), create_joined_sample, "part-003.* has 20 samples, and .* has 19"),
    "other shard boundaries": ((29, 1, 1, 19), create_joined_sample, "part-000.* has (29 samples|no sample '000029')"),
    "one shard fewer": ((30, 0, 1), create_joined_sample, "3 shards cannot be joined to 4"),
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
@pytest.mark.parametrize(("first", "second"), PAIRS[2:])
def test_every_mismatch_of_unindexed_partners_is_an_error(write_format, first, second, mismatch):
    sizes, sample_factory, message = MISMATCHES[mismatch]
    with pytest.raises(ss.ShardError, match=message):
        list(ss.WebDataset(write_format(first)).join(write_format(second, sizes, sample_factory=sample_factory)))


def test_duplicate_key_in_joined_shard_raises(write_format, tmp_path):
    with tarfile.open(tmp_path / "more.tar", "w") as tar:
        for n in (1, 0, 1):
            tar.addfile(tarfile.TarInfo(f"{n:06d}.a"))
    with pytest.raises(ss.ShardError, match="'000001' twice"):
        list(ss.WebDataset(write_format("unindexed", [3])).join(tmp_path / "more.tar"))


def test_unsupported_join_error_names_the_remedy(write_format):
    with pytest.raises(ss.ShardError, match="streamshard index"):
        list(ss.WebDataset(write_format("indexed")).join(write_format("unindexed")))
    with pytest.raises(ValueError, match="right after"):
        list(ss.WebDataset(write_format("indexed")).decode().join(write_format("indexed")))
