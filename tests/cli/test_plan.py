import warnings

import pytest

from streamshard import WebDataset, WebLoader
from tests.tasks.data import write_numbered


@pytest.mark.parametrize("name", ["t-%02d.tar", "t-%02d.tar.gz"])
def test_the_plan_is_what_the_loader_then_does(cli, tmp_path, name):
    write_numbered(tmp_path / name, 1000, max_count=90, shuffle=False)
    plan = cli("plan . --ranks 3 --workers 2 --batch-size 16 --buffer 20 --seed 4 --json").json
    ranks = []
    for rank in range(3):
        dataset = WebDataset(tmp_path, seed=4, rank=rank, world_size=3).shuffle(20)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ranks.append([list(map(int, batch["__key__"])) for batch in WebLoader(dataset, 16, num_workers=2)])
    assert plan["rank_samples"] == [sum(map(len, batches)) for batches in ranks]
    assert plan["steps"] == 21 and plan["indexed"] == name.endswith("tar")
    assert plan["parts_in_batch"] == pytest.approx(sum(len({n // 90 for n in b}) for b in ranks[0]) / len(ranks[0]))
    if plan["indexed"]:
        assert list(map(len, ranks)) == [21] * 3 and plan["moved_samples"] == 0
        assert plan["parts_in_batch"] == pytest.approx(plan["parts_in_shuffled_batch"], rel=0.1)
    else:
        assert plan["parts_in_batch"] < plan["parts_in_shuffled_batch"] / 3 and plan["moved_samples"] > 0


def test_the_picture_shows_an_unshuffled_shard_in_order(cli, tmp_path):
    write_numbered(tmp_path / "t-%d.tar", 100, max_count=100)
    text = cli("plan . --batch-size 20 --buffer 0").out
    assert "Steps    5 in an epoch" in text
    assert text.splitlines()[-5:] == [f"  {str(n) * 10}{str(n + 1) * 10}" for n in range(0, 10, 2)]


def test_a_tail_that_cannot_be_cut_is_told_beforehand(cli, tmp_path):
    write_numbered(tmp_path / "t-%d.tar", 5)
    result = cli("plan . --ranks 2 --batch-size 1")
    assert result.status == 1 and '"pad"' in result.err
    assert cli("plan . --ranks 2 --batch-size 1 --tail drop --json").json["steps"] == 2
