import pickle
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import streamshard as ss
from tests.shards import UNEVEN_SIZES, collect_batches, collect_labels, flatten, get_labels, write_shards

ALL_LABELS = list(range(641))


def create_dataset(urls, rank=0, rank_count=1, **options):
    return ss.WebDataset(urls, rank=rank, world_size=rank_count, **options).shuffle(50).decode()


@settings(max_examples=25)
@example(sizes=list(UNEVEN_SIZES), rank_count=3, worker_count=2, batch_size=16, is_batched=False, rebatch_size=0)
@example(sizes=list(UNEVEN_SIZES), rank_count=4, worker_count=3, batch_size=32, is_batched=True, rebatch_size=0)
@example(sizes=list(UNEVEN_SIZES), rank_count=5, worker_count=2, batch_size=7, is_batched=False, rebatch_size=64)
@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(lambda sizes: sum(sizes) >= 12),
    rank_count=st.integers(1, 5),
    worker_count=st.sampled_from([0, 0, 0, 2, 3]),
    batch_size=st.integers(2, 12),
    is_batched=st.booleans(),
    rebatch_size=st.sampled_from([0, 0, 2, 5]),
)
def test_every_sample_is_yielded_once_in_equal_steps(
    tmp_path_factory, sizes, rank_count, worker_count, batch_size, is_batched, rebatch_size
):
    urls = write_shards(tmp_path_factory.mktemp("shards"), sizes)
    epochs = []
    for rank in range(rank_count):
        dataset = create_dataset(urls, rank, rank_count)
        dataset, loader_batch_size = (dataset.batched(batch_size), None) if is_batched else (dataset, batch_size)
        loader = ss.WebLoader(
            dataset, batch_size=loader_batch_size, num_workers=worker_count, persistent_workers=worker_count > 0
        )
        loader = loader.rebatch(rebatch_size, buffer=20) if rebatch_size else loader
        epochs.append([collect_batches(loader), collect_batches(loader)])
        assert [len(epoch) for epoch in epochs[-1]] == [len(loader)] * 2 == [len(epochs[0][0])] * 2
        assert all(0 < len(batch_labels) <= (rebatch_size or batch_size) for batch_labels in flatten(epochs[-1]))
    for epoch in zip(*epochs):
        assert sorted(flatten(flatten(epoch))) == list(range(sum(sizes)))
    if rank_count > 1 and sum(sizes) > 40:
        assert all(set(flatten(first)) != set(flatten(second)) for first, second in epochs)


@pytest.mark.filterwarnings("ignore:Ranks may take different")
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_one_unindexed_tar_is_split_over_three_ranks_of_two_workers(tmp_path, suffix):
    urls = write_shards(tmp_path, [200], indexed=False, suffix=suffix)
    loaders = [ss.WebLoader(create_dataset(urls, rank, 3), batch_size=8, num_workers=2) for rank in range(3)]
    first, second = ([flatten(collect_batches(loader)) for loader in loaders] for _ in range(2))
    assert sorted(flatten(first)) == sorted(flatten(second)) == list(range(200))
    assert all(len(rank_labels) in (66, 67, 68) for rank_labels in first)
    assert all(set(one) != set(two) for one, two in zip(first, second))


def test_unindexed_shards_without_process_group_warn_once(unindexed):
    loader = ss.WebLoader(create_dataset(unindexed, 0, 2), batch_size=8)
    with pytest.warns(UserWarning, match="streamshard index") as caught:
        collect_batches(loader), collect_batches(loader)
    assert len(caught) == 1
    with pytest.raises(TypeError, match="streamshard index"):
        len(loader)


@pytest.mark.parametrize(("sizes", "batch_size"), [([7], 1), ([7], None), ([2], 4)])
def test_tail_that_cannot_be_split_raises_before_the_first_step(tmp_path, sizes, batch_size):
    urls = write_shards(tmp_path, sizes)

    def create_loaders(tail):
        return [ss.WebLoader(create_dataset(urls, rank, 3), batch_size=batch_size, tail=tail) for rank in range(3)]

    for loader in create_loaders("exact"):
        with pytest.raises(ss.RankError, match=r'"pad".*"drop".*"uneven"'):
            next(iter(loader))
    size = batch_size or 1
    assert [len(list(loader)) for loader in create_loaders("drop")] == [sizes[0] // (3 * size)] * 3
    assert sum(len(list(loader)) for loader in create_loaders("uneven")) == sizes[0]
    padded = [list(loader) for loader in create_loaders("pad")]
    assert [len(batches) for batches in padded] == [-(-sizes[0] // (3 * size))] * 3
    unpadded_labels = [
        torch.as_tensor(batch["cls"]).reshape(size)[~batch["__pad__"]].tolist() for batch in flatten(padded)
    ]
    assert sorted(flatten(unpadded_labels)) == list(range(sizes[0]))


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed", "compressed"])
def test_split_modes_partition_samples(request, shard_format):
    urls = request.getfixturevalue(shard_format)

    def read_each_rank(split, shuffle=True):
        return [
            collect_labels(ss.WebDataset(ss.ShardList(urls, split, shuffle, rank=rank, world_size=3)))
            for rank in range(3)
        ]

    assert collect_labels(ss.WebDataset(urls)) == ALL_LABELS
    assert all(sorted(flatten(read_each_rank(split))) == ALL_LABELS for split in ("auto", "shard", "slice"))
    assert all(sorted(rank_labels) == ALL_LABELS for rank_labels in read_each_rank("none"))
    shard_ends = np.cumsum(UNEVEN_SIZES)
    shards_by_rank = [set(shard_ends.searchsorted(rank_labels, "right")) for rank_labels in read_each_rank("shard")]
    assert sum(map(len, shards_by_rank)) == len(set().union(*shards_by_rank))
    assert read_each_rank("slice", False)[1][:5] == [1, 4, 7, 10, 13]


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
def test_resampling_follows_the_weights_and_differs_between_ranks(tmp_path, shard_format):
    urls = write_shards(tmp_path, [10, 20, 10, 5], indexed=shard_format == "indexed")

    def read_resampled(rank):
        shards = ss.ShardList(urls, "resample", weights=[1, 1, 3, 0], seed=0, rank=rank, world_size=2)
        return collect_labels(ss.WebDataset(shards).with_epoch(6000))

    first = read_resampled(0)
    assert np.histogram(first, [0, 10, 30, 40, 45])[0] / 6000 == pytest.approx([1 / 6, 2 / 6, 3 / 6, 0], abs=0.05)
    assert first == read_resampled(0) != read_resampled(1)
    with pytest.raises(ValueError, match="resample"):
        ss.ShardList(urls, weights=[1, 1, 3, 0])


def read_epoch_orders(urls, epoch_count):
    loader = ss.WebLoader(create_dataset(urls), batch_size=None)
    return [collect_labels(loader) for _ in range(epoch_count)]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_follow_the_epoch(indexed, monkeypatch, method, persistent):
    expected = read_epoch_orders(indexed, 6)
    loader = ss.WebLoader(
        create_dataset(indexed), 64, num_workers=1, persistent_workers=persistent, multiprocessing_context=method
    )
    assert flatten(collect_batches(loader)) == expected[0]
    if persistent or method == "fork":  # Otherwise each epoch starts a worker that imports torch.
        assert flatten(collect_batches(loader)) == expected[1]
        monkeypatch.setenv("WDS_EPOCH", "4")
        assert flatten(collect_batches(loader)) == expected[4]
    loader.set_epoch(5)
    assert flatten(collect_batches(loader)) == expected[5]
    loader.close()


def test_peek_keeps_the_epoch_and_early_exit_advances_it(indexed):
    expected = read_epoch_orders(indexed, 3)
    assert len(set(map(tuple, expected))) == 3
    loader = ss.WebLoader(create_dataset(indexed), batch_size=8)
    assert get_labels(next(iter(loader))) == expected[0][:8]
    assert flatten(get_labels(batch) for _, batch in zip(range(3), loader)) == expected[0][:24]
    assert flatten(collect_batches(loader)) == expected[1]


def test_two_iterations_can_run_concurrently(indexed):
    loader = ss.WebLoader(create_dataset(indexed), batch_size=50, num_workers=2, persistent_workers=True)
    loader.set_epoch(1)
    assert [(get_labels(one), get_labels(two)) for one, two in zip(loader, loader)] == [
        (b, b) for b in collect_batches(loader)
    ]


@pytest.mark.parametrize(("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_torch_dataloader_splits_by_rank_and_follows_set_epoch(indexed, monkeypatch, method, persistent):
    monkeypatch.setenv("WORLD_SIZE", "2")
    labels_by_rank = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        dataset = ss.WebDataset(indexed).shuffle(50).decode()
        worker_count = 2 if method == "fork" else 1
        loader = DataLoader(
            dataset, 16, num_workers=worker_count, persistent_workers=persistent, multiprocessing_context=method
        )
        labels_by_rank.append([])
        for epoch in (0, 1, 0):
            dataset.set_epoch(epoch)
            labels_by_rank[-1].append(flatten(collect_batches(loader)))
    assert all(sorted(one + two) == ALL_LABELS for one, two in zip(*labels_by_rank))
    assert labels_by_rank[0][0] == labels_by_rank[0][2] and set(labels_by_rank[0][0]) != set(labels_by_rank[0][1])


@pytest.mark.parametrize("worker_count", [0, 2])
def test_torch_dataloader_on_one_rank_advances_the_epoch(unindexed, worker_count):
    loader = DataLoader(create_dataset(unindexed), 16, num_workers=worker_count)
    first, second = flatten(collect_batches(loader)), flatten(collect_batches(loader))
    assert sorted(first) == sorted(second) == ALL_LABELS and first != second


def test_order_does_not_depend_on_the_process(unindexed):
    script = "import sys, streamshard as ss; print([int(s['cls']) for s in ss.WebDataset(sys.argv[1:]).shuffle(50)])"
    output = subprocess.run(
        [sys.executable, "-c", script, *unindexed], capture_output=True, text=True, check=True
    ).stdout
    assert output.strip() == str(collect_labels(create_dataset(unindexed)))


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize(("shard_format", "shuffle"), [("indexed", True), ("indexed", False), ("unindexed", False)])
def test_step_bounded_epochs_continue_through_the_data(tmp_path, shard_format, shuffle, worker_count):
    urls = write_shards(tmp_path, [60, 60], indexed=shard_format == "indexed")
    dataset = ss.WebDataset(urls, shardshuffle=shuffle).decode()
    for loader in (
        ss.WebLoader(dataset.copy().batched(10).with_epoch(4 // max(worker_count, 1)), None, num_workers=worker_count),
        ss.WebLoader(dataset.copy().with_epoch(40 // max(worker_count, 1)), 10, num_workers=worker_count),
        ss.WebLoader(dataset, 10, num_workers=worker_count).with_epoch(4),
    ):
        epochs = [collect_batches(loader) for _ in range(6)]
        assert len(loader) == 4 and all(len(epoch) == 4 for epoch in epochs)
        assert sorted(flatten(flatten(epochs[:3]))) == sorted(flatten(flatten(epochs[3:]))) == list(range(120))
        loader.set_epoch(4)
        assert collect_batches(loader) == epochs[4]


@pytest.mark.parametrize("resampled", [False, True])
def test_short_shuffled_epochs_cover_all_samples_of_unindexed_shards(tmp_path, resampled):
    dataset = ss.WebDataset(write_shards(tmp_path, [40] * 4, indexed=False), resampled=resampled).shuffle(5).decode()
    for loader in (
        ss.WebLoader(dataset.batched(10).with_epoch(3), None),
        ss.WebLoader(dataset.batched(10), None).unbatched().shuffle(5).batched(10).with_epoch(3),
    ):
        epochs = [collect_batches(loader) for _ in range(60)]
        assert set(flatten(flatten(epochs))) == set(range(160))
        loader.set_epoch(7)
        assert collect_batches(loader) == epochs[7]


def test_map_returning_none_raises_only_if_the_loader_counts_steps(indexed, unindexed):
    def keep_odd(sample):
        return sample if sample["cls"] % 2 else None

    with pytest.raises(ss.ShardError, match="drops=True"):
        collect_batches(ss.WebLoader(create_dataset(indexed).map(keep_odd), 8))
    assert len(flatten(collect_batches(ss.WebLoader(create_dataset(indexed).map(keep_odd, drops=True), 8)))) == 320
    assert len(flatten(collect_batches(ss.WebLoader(create_dataset(unindexed).map(keep_odd), 8)))) == 320
    assert len(collect_labels(create_dataset(indexed).map(keep_odd))) == 320


@pytest.mark.parametrize("worker_count", [0, 2])
def test_global_rng_states_are_unchanged(indexed, worker_count):
    def draw_random_values():
        return random.random(), float(np.random.rand()), float(torch.rand(()))

    def seed_global_generators():
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)

    seed_global_generators()
    expected = [draw_random_values() for _ in range(11)]
    seed_global_generators()
    loader = ss.WebLoader(
        create_dataset(indexed).map(lambda s: {"noise": draw_random_values()}), 64, num_workers=worker_count
    )
    loader = loader.rebatch(64).map(lambda batch: (batch, draw_random_values()))
    assert [draw_random_values() for _ in loader] == expected


def test_loader_can_be_pickled_without_warnings(indexed):
    loader = ss.WebLoader(create_dataset(indexed), 8).rebatch(16)
    loader.set_epoch(3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert collect_batches(loader) == collect_batches(pickle.loads(pickle.dumps(loader)))


def test_map_style_datasets_are_supported(indexed):
    loader = ss.WebLoader(ss.IndexedDataset(indexed, ss.Decoder()), 32, shuffle=True, num_workers=2)
    assert sorted(flatten(collect_batches(loader))) == ALL_LABELS != flatten(collect_batches(loader))
    other = ss.WebLoader(torch.utils.data.TensorDataset(torch.arange(10)), 4)
    assert len(other) == 3 and collect_batches(other) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
