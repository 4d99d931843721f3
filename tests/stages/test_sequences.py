import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard as ss
from tests.ranks import iterate_with_all_reduce, run_ranks
from tests.shards import collect_labels, flatten


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=120),
    budget=st.integers(30, 200),
    pool=st.integers(1, 50),
    most=st.none() | st.integers(1, 9),
)
def test_buckets_keep_the_budget_and_every_sample(lengths, budget, pool, most):
    samples = [(n, "x" * length) for n, length in enumerate(lengths)]
    dataset = ss.FluidWrapper(samples).bucketed(budget, 1, pool=pool, max_size=most)
    for batches in (list(dataset), list(ss.WebLoader(dataset, batch_size=None))):
        assert sorted(map(tuple, flatten(batches))) == samples
        assert all(len(batch) * max(len(text) for _, text in batch) <= budget for batch in batches)
        assert max(map(len, batches)) <= (most or pool)


def test_buckets_waste_little_and_come_in_random_order(indexed):
    def seconds(sample):
        return 1 + sample["cls"] * 37 % 100 / 10

    batches = list(ss.WebDataset(indexed).decode().bucketed(60.0, seconds))
    longest = [max(map(seconds, batch)) for batch in batches]
    padded = sum(len(batch) * length for batch, length in zip(batches, longest))
    assert sum(map(seconds, flatten(batches))) > 0.95 * padded > 0.8 * 60 * len(batches)
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.5


def test_buckets_use_their_collation_function_in_workers(indexed):
    loader = ss.WebLoader(ss.WebDataset(indexed).bucketed(80, "txt", collect_labels), batch_size=None, num_workers=2)
    assert sorted(flatten(loader)) == list(range(641))


def test_buckets_refuse_what_they_cannot_measure_or_fit(indexed):
    with pytest.raises(ss.ShardError, match=r"'000640' of .*part-006.tar has the length 8, over the budget of 7"):
        list(ss.WebDataset(indexed).bucketed(7, "txt"))
    with pytest.raises(ss.ShardError, match="length nan"):
        list(ss.FluidWrapper([1.0, float("nan")]).bucketed(7, float))
    with pytest.raises(ValueError, match="what to measure"):
        list(ss.WebDataset(indexed).bucketed(100))


@settings(max_examples=60)
@given(
    sequences=st.lists(st.lists(st.integers(2, 9), max_size=20), max_size=30),
    length=st.integers(1, 16),
    eos=st.none() | st.just(1),
)
def test_packing_keeps_every_token_in_order_and_marks_the_sequences(sequences, length, eos):
    rows = list(ss.FluidWrapper([{"ids": tokens} for tokens in sequences]).packed(length, "ids", eos=eos, pad=-1))
    marked = [(token, n) for n, tokens in enumerate(sequences) for token in tokens + [eos] * (eos is not None)]
    assert len(rows) == -(-len(marked) // length)
    for number, row in enumerate(rows):
        tokens, owners = zip(*marked[number * length : (number + 1) * length])
        gap = length - len(tokens)
        assert row["ids"].tolist() == [*tokens, *[-1] * gap] and row["ids"].dtype == np.int64
        assert row["segments"].tolist() == [sorted(set(owners)).index(n) + 1 for n in owners] + [0] * gap


def test_packed_rows_cross_from_the_workers(indexed):
    dataset = ss.WebDataset(indexed).decode().map(lambda sample: [sample["cls"]] * 3).packed(16)
    batches = ss.WebLoader(dataset, batch_size=4, num_workers=2)
    assert sorted(flatten(b["tokens"][b["segments"] > 0].tolist() for b in batches)) == sorted(list(range(641)) * 3)


def packed_steps(urls):
    documents = ss.WebDataset(urls).decode().flat_map(lambda sample: [[sample["cls"]] * 3] * (sample["cls"] % 3))
    loader = ss.WebLoader(documents.packed(16), batch_size=4, num_workers=2)
    return [batch["tokens"][batch["segments"] > 0].tolist() for batch in iterate_with_all_reduce(loader)]


def test_flat_map_and_packing_keep_ranks_in_step(unindexed):
    first, second = run_ranks(2, packed_steps, unindexed)
    assert len(first) == len(second)
    assert sorted(flatten(first + second)) == [n for n in range(641) for _ in range(3 * (n % 3))]


@pytest.mark.parametrize(("sample", "message"), [({"a": [1]}, "which field"), ([0.5], "integers"), ("ab", "integers")])
def test_packing_refuses_what_is_not_tokens(sample, message):
    with pytest.raises(ValueError, match=message):
        list(ss.FluidWrapper([sample]).packed(4))
