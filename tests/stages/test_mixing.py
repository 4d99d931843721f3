from contextvars import ContextVar
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard as ss
from tests.shards import collect_batches, collect_labels, create_numbered_sample, flatten, write_shards


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The samples 1000 to 1059, in bare shards."""
    return write_shards(
        tmp_path_factory.mktemp("other"),
        [15] * 4,
        indexed=False,
        sample_factory=lambda n: create_numbered_sample(1000 + n),
    )


@settings(max_examples=25)
@given(weights=st.lists(st.floats(0.001, 100), min_size=1, max_size=6), seed=st.integers(0, 99))
def test_every_stretch_of_a_thousand_is_true_to_the_weights(weights, seed):
    parts = [[number] * 5000 for number in range(len(weights))]
    drawn = np.array(list(islice(ss.RandomMix(parts, weights, seed=seed), 4000)))
    for number, weight in enumerate(weights):
        counts = np.convolve(drawn == number, np.ones(1000), "valid")
        assert np.abs(counts - 1000 * weight / sum(weights)).max() <= 5


def test_the_turns_follow_from_seed_and_epoch():
    def turns(seed, epoch):
        mix = ss.RandomMix(["a" * 50, "b" * 50], seed=seed)
        mix.set_epoch(epoch)
        return "".join(mix)

    assert turns(0, 0) == turns(0, 0) and len({turns(0, 0), turns(1, 0), turns(0, 1)}) == 3


def test_the_rules_for_a_dataset_that_runs_out():
    parts = ["abcd", "1"]
    assert "".join(ss.RoundRobin(parts)) == "a1b"
    assert "".join(ss.RoundRobin(parts, longest=True)) == "a1bcd"
    assert "".join(ss.RoundRobin(parts, stop="never").with_epoch(10)) == "a1b1c1d1a1"
    assert sorted(ss.RandomMix([range(2000), [-1], "never"], [1, 9, 0], stop="all")) == list(range(-1, 2000))
    with pytest.raises(ss.ShardError, match="has no sample"):
        list(ss.RoundRobin(["abcd", ""], stop="never").with_epoch(10))


@pytest.mark.parametrize("settings", [{"probs": [1]}, {"probs": [0, 0]}, {"probs": [2, -1]}, {"stop": "soon"}])
def test_impossible_mixes_are_refused(settings):
    with pytest.raises(ValueError):
        ss.RandomMix(["a", "b"], **settings)


def test_epochs_ranks_and_workers_reach_the_parts(indexed, other, monkeypatch):
    def share(rank, epoch):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        mix = ss.RandomMix([ss.WebDataset(urls).shuffle(10).decode() for urls in (indexed, other)], longest=True)
        loader = ss.WebLoader(mix, batch_size=8, num_workers=2, tail="uneven")
        loader.set_epoch(epoch)
        return flatten(collect_batches(loader))

    first, second = [share(0, 0), share(1, 0)], [share(0, 1), share(1, 1)]
    assert sorted(flatten(first)) == sorted(flatten(second)) == [*range(641), *range(1000, 1060)]
    assert {n for n in first[0] if n < 1000} != {n for n in second[0] if n < 1000}


def twice(dataset):
    return lambda: (item for _ in range(2) for item in dataset)


LOOPS = {
    "the mix": lambda part: ss.RandomMix([part]).repeat(2),
    "the part": lambda part: ss.RandomMix([part], stop="never").slice(1282),
    "a user's code": lambda part: ss.DataPipeline(twice(part)),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_part_is_shuffled_anew_each_time_it_starts_again(indexed, loop):
    seen = collect_labels(LOOPS[loop](ss.WebDataset(indexed).shuffle(10)))
    assert seen[:641] != seen[641:] and sorted(seen[:641]) == sorted(seen[641:]) == list(range(641))


def test_the_loader_counts_what_the_parts_read_and_skip(indexed, other):
    parts = [ss.WebDataset(indexed).select(lambda sample: int(sample["cls"]) >= 41), ss.WebDataset(other)]
    loader = ss.WebLoader(ss.RandomMix(parts, stop="all"), batch_size=None, num_workers=2)
    assert (len(collect_labels(loader)), loader.stats().samples, loader.stats().skipped.total()) == (660, 701, 41)


def test_a_part_that_is_cut_short_ends_in_the_context_in_which_it_began():
    variable, ended = ContextVar("variable"), []

    class Endless:
        def __iter__(self):
            token = variable.set(1)
            try:
                yield from count()
            finally:
                ended.append(variable.reset(token))

    assert list(ss.RoundRobin([Endless(), range(3)])) and ended == [None]
