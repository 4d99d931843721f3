import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import streamshard as ss
from tests.domain.helpers import assemble_parts, create_dataset, write_shard
from tests.loader.resuming import get_json_state

ARRAY = np.arange(18).reshape(9, 2)


@pytest.fixture(scope="module", params=[True, False], ids=["indexed", "unindexed"])
def urls(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("domain")
    shards = [[{"x.npy": ARRAY + 100 * n, "cls": n} for n in range(first, first + 7)] for first in (0, 7, 14)]
    return [write_shard(directory, samples, f"{n}.tar", indexed=request.param) for n, samples in enumerate(shards)]


def add_random_values(sample):
    return {**sample, "random_values": np.array([random.random(), np.random.rand(), torch.rand(()).item()])}


def create_loader(urls, rank, group_size, *, subsample=5, num_workers=0):
    dataset = (
        create_dataset(urls, rank, group_size, auto_shard_size=9, subsample=subsample, halo=1)
        .shuffle(5)
        .decode()
        .map(add_random_values)
    )
    return ss.WebLoader(dataset, batch_size=2, num_workers=num_workers).rebatch(4, buffer=6)


def collect_group_steps(loaders):
    """Check that the ranks agree, and return the labels, windows and random values of each step."""
    group_steps = []
    for batches in zip(*loaders, strict=True):
        first = batches[0]
        assert all(
            torch.equal(b["cls"], first["cls"]) and torch.equal(b["random_values"], first["random_values"])
            for b in batches
        )
        windows = assemble_parts([batch["x.npy"] for batch in batches])
        for window, n, origin in zip(windows, first["cls"].tolist(), first["x.npy"].origin, strict=True):
            assert np.array_equal(window, ARRAY[origin[0] : origin[0] + 5] + 100 * n)
        group_steps.append((first["cls"].tolist(), windows.tolist(), first["random_values"].tolist()))
    return group_steps


def test_ranks_agree_after_shuffle_map_and_rebatch(urls):
    loaders = [create_loader(urls, rank, 4, num_workers=2) for rank in range(4)]
    first, second = collect_group_steps(loaders), collect_group_steps(loaders)
    assert sorted(n for step in first for n in step[0]) == list(range(21))
    assert first != second


def test_state_resumes_with_another_group_size_but_rejects_another_subsample(urls):
    expected = collect_group_steps([create_loader(urls, rank, 4) for rank in range(4)])
    loader = create_loader(urls, 3, 4)
    for step, _ in enumerate(loader, 1):
        resumed = [create_loader(urls, rank, 2) for rank in range(2)]
        for other in resumed:
            other.load_state_dict(get_json_state(loader))
        assert collect_group_steps(resumed) == expected[step:]
    with pytest.raises(ss.StateError, match="subsample"):
        create_loader(urls, 3, 4, subsample=6).load_state_dict(get_json_state(loader))


def test_random_values_do_not_depend_on_part_size(tmp_path):
    """The second rank's part is empty, and the function first uses the RNG after 150 samples."""
    path = write_shard(tmp_path, [{"x.npy": np.zeros(1, "u1"), "cls": n} for n in range(200)])

    def draw_after_150_samples(sample):
        large_array = np.broadcast_to(0, (len(sample["x.npy"].data) << 20,))
        return large_array, random.random() if sample["cls"] > 150 else 0

    random_values = [
        [value for _, value in create_dataset(path, rank, 2, auto_shard_size=1).decode().map(draw_after_150_samples)]
        for rank in range(2)
    ]
    assert random_values[0] == random_values[1] and len(set(random_values[0])) == 50


def test_data_parallel_rank_is_global_rank_divided_by_group_size(urls, monkeypatch):
    dataset = ss.WebDataset(urls, domain=ss.DomainSplit(world_size=2, auto_shard_size=9)).shuffle(4).decode()
    pickled_dataset = pickle.dumps(dataset)  # A launcher pickles it for the ranks that it starts.
    labels_by_rank = []
    monkeypatch.setenv("WORLD_SIZE", "4")
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        batches = list(ss.WebLoader(pickle.loads(pickled_dataset), batch_size=3, tail="uneven"))
        assert {batch["x.npy"].offset for batch in batches} == {(0, 5 * (rank % 2), 0)}
        labels_by_rank.append([n for batch in batches for n in batch["cls"].tolist()])
    assert labels_by_rank[0] == labels_by_rank[1]
    assert labels_by_rank[2] == labels_by_rank[3]
    assert sorted(labels_by_rank[0] + labels_by_rank[2]) == list(range(21))
    monkeypatch.setenv("WORLD_SIZE", "5")
    with pytest.raises(ValueError, match="5 processes cannot form domain groups of 2"):
        list(ss.WebLoader(dataset))


def test_parts_are_batched_by_every_loader_and_can_be_unbatched(urls):
    dataset = create_dataset(urls, 1, 2, auto_shard_size=9).decode().to_tuple("x.npy", "cls")
    for loader in (dataset.batched(3), DataLoader(dataset, 3), ss.WebLoader(dataset.batched(3), batch_size=None)):
        part, _ = next(iter(loader))
        assert (part.global_shape, part.offset, part.axes) == ((3, 9, 2), (0, 5, 0), (1,))
        assert np.array_equal(part.data[2], ARRAY[5:] + 200)
    for part, n in dataset.batched(4).unbatched():
        assert (part.global_shape, part.axes) == ((9, 2), (0,)) and np.array_equal(part.data, ARRAY[5:] + 100 * n)


def test_batching_different_global_shapes_fails_on_every_rank(tmp_path):
    """The first rank's part has five rows in both samples."""
    path = write_shard(tmp_path, [{"x.npy": np.zeros(9)}, {"x.npy": np.zeros(10)}])
    for rank in range(2):
        with pytest.raises(ValueError, match=r"\(10,\) split on"):
            list(create_dataset(path, rank, 2, auto_shard_size=2).batched(2))


def test_handlers_skip_only_errors_that_occur_on_all_ranks(tmp_path):
    path = write_shard(tmp_path, [{"x.npy": ARRAY, "json": b"{"}, {"x.npy": ARRAY, "json": b"1"}])
    dataset = create_dataset(path, 3, 4, auto_shard_size=9).decode(handler=ss.ignore_and_continue)
    assert [sample["json"] for sample in dataset] == [1]
    with pytest.raises(ss.ShardError, match=r"IndexError.*no handler may skip"):
        list(dataset.map(lambda sample: sample["x.npy"].data[0], handler=ss.ignore_and_continue))


def test_stages_that_depend_on_the_rank_are_rejected(urls):
    with pytest.raises(ValueError, match="max_bytes"):
        list(create_dataset(urls, 0, 2, dataset_options={"split": "shard"}).shuffle(5, max_bytes=100))
    with pytest.raises(ValueError, match="default splitters"):
        list(create_dataset(urls, 0, 2, dataset_options={"nodesplitter": lambda shards: shards}))
    with pytest.raises(ValueError, match="join"):
        list(create_dataset(urls, 0, 2).join(urls))


def test_ranks_agree_on_mixed_datasets(urls):
    def create_mixed_loader(rank):
        datasets = [create_dataset(url, rank, 4, auto_shard_size=9, subsample=5).shuffle(3).decode() for url in urls]
        return ss.WebLoader(ss.RandomMix(datasets, longest=True).map(add_random_values), batch_size=2)

    assert sorted(
        n for step in collect_group_steps([create_mixed_loader(rank) for rank in range(4)]) for n in step[0]
    ) == list(range(21))


def test_rebatch_preserves_point_ids(tmp_path):
    cells = np.arange(3000).reshape(-1, 3)[::-1]
    path = write_shard(tmp_path, [{"points.npy": np.arange(3000), "cells.npy": cells}] * 5)
    dataset = create_dataset(path, 1, 2, subsample={"cells": 10}, connectivity={"cells": "points"})
    parts = [batch["points.npy"] for batch in ss.WebLoader(dataset).rebatch(2, buffer=3)]
    assert [part.global_shape for part in parts] == [(2, 30), (2, 30), (1, 30)]
    assert all(np.array_equal(part.data, part.ids) for part in parts)


def test_samples_may_differ_in_their_fields(tmp_path):
    path = write_shard(tmp_path, [{"x.npy": ARRAY}, {"txt": "a", "x.npy": ARRAY[:2]}, {"txt": "b", "y.npy": ARRAY}])
    first, second, third = create_dataset(path, 1, 2, auto_shard_size=9).decode()
    assert np.array_equal(first["x.npy"].data, ARRAY[5:]) and np.array_equal(third["y.npy"].data, ARRAY[5:])
    assert np.array_equal(second["x.npy"], ARRAY[:2]) and (second["txt"], third["txt"]) == ("a", "b")
