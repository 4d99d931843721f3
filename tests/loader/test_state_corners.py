"""States that are saved at boundary conditions, or loaded into a job that differs in more than its ranks."""

import os

import pytest

import streamshard as ss
from tests.loader.resuming import get_json_state
from tests.servers import HttpServer
from tests.shards import collect_batches, flatten, get_labels

ALL_LABELS = list(range(641))


def create_dataset(urls, rank=0, rank_count=1, **options):
    return ss.WebDataset(urls, rank=rank, world_size=rank_count, **options).shuffle(20).decode()


def create_loaders(
    urls, rank_count, batch_size, state=None, *, add_stages=lambda dataset: dataset, tail="exact", **options
):
    loaders = [
        ss.WebLoader(add_stages(create_dataset(urls, rank, rank_count, **options)), batch_size, tail=tail)
        for rank in range(rank_count)
    ]
    if state is not None:
        for loader in loaders:
            loader.load_state_dict(state)
    return loaders


def take_steps(loaders, step_counts):
    """Take `step_counts` steps on the ranks, and return the labels and each rank's state."""
    consumed = [
        n
        for loader, step_count in zip(loaders, step_counts)
        for _, batch in zip(range(step_count), loader)
        for n in get_labels(batch)
    ]
    return consumed, [get_json_state(loader) for loader in loaders]


def read_remaining(loaders):
    return flatten(flatten(map(collect_batches, loaders)))


def test_indexed_shards_may_move_to_a_server_within_an_epoch(indexed):
    consumed, states = take_steps(create_loaders(indexed, 2, 8), [9, 9])
    samples = iter(create_dataset(indexed))
    next(samples)
    with HttpServer(os.path.dirname(indexed[0])) as server:
        remote = [f"{server.url}/{os.path.basename(url)}" for url in indexed]
        assert sorted(consumed + read_remaining(create_loaders(remote, 2, 8, states[0]))) == ALL_LABELS
        with pytest.raises(ss.StateError, match="still local"):
            iter(create_dataset(remote)).load_state_dict(samples.state_dict())


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
def test_node_affinity_requires_the_same_ranks_per_node_within_an_epoch(request, monkeypatch, shard_format):
    def create_job(rank_count, ranks_per_node, state=None):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_per_node))
        return create_loaders(
            request.getfixturevalue(shard_format), rank_count, 8, state, tail="uneven", node_affinity=True
        )

    consumed, states = take_steps(create_job(4, 2), [3] * 4)
    for rank_count in (4, 2):
        with pytest.raises(ss.StateError, match="2 ranks on each node, and this job has 1"):
            create_job(rank_count, 1, states)
    remaining, final_states = take_steps(create_job(2, 2, states), [1000] * 2)
    assert sorted(consumed + remaining) == ALL_LABELS
    assert sorted(read_remaining(create_job(3, 1, final_states))) == ALL_LABELS


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
@pytest.mark.parametrize("step_counts", [(2, 9, 5), (0, 4, 1000)])
def test_uneven_ranks_at_different_steps_resume_on_another_layout(request, shard_format, step_counts):
    urls = request.getfixturevalue(shard_format)
    consumed, states = take_steps(create_loaders(urls, 3, 8, tail="uneven"), step_counts)
    assert sorted(consumed + read_remaining(create_loaders(urls, 2, 5, states, tail="uneven"))) == ALL_LABELS
    with pytest.raises(ss.StateError, match=r"all their states|every rank's state_dict"):
        create_loaders(urls, 2, 5, states[:2], tail="uneven")


def test_finished_epoch_can_be_saved_again_on_a_layout_with_fewer_steps(indexed):
    _, states = take_steps(create_loaders(indexed, 2, 8), [1000] * 2)
    _, resaved_states = take_steps(create_loaders(indexed, 3, 50, states[0]), [0] * 3)
    last = create_loaders(indexed, 1, 100, resaved_states[0])
    assert len(last[0]) == 7
    assert sorted(read_remaining(last)) == ALL_LABELS


def test_bounded_epoch_may_change_layout_twice_without_a_step(indexed):
    def create_job(rank_count, state=None):
        return create_loaders(indexed, rank_count, 8, state, add_stages=lambda dataset: dataset.with_epoch(120))

    consumed, states = take_steps(create_job(4), [5] * 4)
    _, states = take_steps(create_job(5, states), [0] * 5)
    consumed += read_remaining(create_job(2, states))
    assert len(consumed) == len(set(consumed)) == 480


@pytest.mark.parametrize("tail", ["exact", "uneven"])
def test_batch_size_and_epoch_length_may_change_with_the_layout(indexed, tail):
    def create_job(rank_count, batch_size, state=None):
        loaders = create_loaders(
            indexed,
            rank_count,
            None,
            state,
            add_stages=lambda dataset: dataset.batched(batch_size).with_epoch(240 // rank_count // batch_size),
            tail=tail,
        )
        for loader in loaders:
            loader.set_epoch(1)
        return loaders

    first = create_job(4, 6)
    for loader in first:
        loader.set_epoch(0)
    earlier, full_epoch = read_remaining(first), read_remaining(create_job(4, 6))
    consumed, states = take_steps(create_job(4, 6), [5] * 4 if tail == "exact" else [2, 8, 4, 6])
    consumed += read_remaining(create_job(2, 10, states))
    assert len(consumed) == len(full_epoch) == 240
    assert len(set(earlier + consumed)) == 480


@pytest.mark.parametrize("repetition_count", [1, 2])
def test_length_is_constant_during_an_epoch_after_a_layout_change(indexed, repetition_count):
    _, states = take_steps([loader.repeat(repetition_count) for loader in create_loaders(indexed, 2, 8)], [10, 10])
    loader = create_loaders(indexed, 1, 100)[0].repeat(repetition_count)
    loader.load_state_dict(states[0])
    lengths = [len(loader)] + [len(loader) for _ in loader]
    assert set(lengths) == {10 + len(lengths) - 1}
    assert len(loader) == 7 * repetition_count


def test_rank_with_an_empty_repetition_continues_to_the_next(indexed):
    loaders = create_loaders(
        indexed, 3, 8, add_stages=lambda dataset: dataset.select(lambda sample: sample["cls"] == 5), tail="uneven"
    )
    assert read_remaining([loader.repeat(6) for loader in loaders]) == [5] * 6


def test_peek_during_an_iteration_does_not_change_the_state(indexed):
    (loader,) = create_loaders(indexed, 1, 100)
    for step, _ in enumerate(loader, 1):
        before = get_json_state(loader)
        assert (before["epoch"], before["step"]) == (0, step)
        if step == 2:
            next(iter(loader))
            assert get_json_state(loader) == before
        if step == 4:
            open_iterator = iter(loader)
            next(open_iterator)


def test_loaded_state_applies_to_a_derived_loader(indexed):
    consumed, states = take_steps(create_loaders(indexed, 1, 8), [9])
    loader = create_loaders(indexed, 1, 8, states[0])[0].map(dict)
    assert sorted(consumed + read_remaining([loader])) == ALL_LABELS
    assert sorted(read_remaining([loader.map(dict)])) == ALL_LABELS
