"""`packed(column=)`. Ranks are simulated in one process, because planned rows need no communication."""

import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard as ss
from tests.loader.resuming import check_resumes_at_every_step
from tests.servers import HttpServer
from tests.stages.documents import create_tokens, get_tokens, read_on_layouts, write_documents

STRATEGIES = ["concatenate", "best_fit"]
LENGTHS = [number * 7 % 23 for number in range(90)]
ALL_TOKENS = np.concatenate(list(map(create_tokens, range(90), LENGTHS))).tolist()


def write_indexed_documents(directory, lengths):
    urls = write_documents(directory, lengths)
    ss.index(urls, metadata=True, workers=1)
    return urls


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_indexed_documents(tmp_path_factory.mktemp("documents"), LENGTHS)


def add_noise(sample):
    return {**sample, "noise": random.random()}


def create_loader(urls, strategy, batch_size, rank=0, world_size=1, **options):
    documents = ss.WebDataset(urls, rank=rank, world_size=world_size).shuffle(10).decode().map(add_noise)
    rows = documents.packed(16, "npy", strategy=strategy, column="npy.length", pool=5, keep=["__key__", "noise"])
    return ss.WebLoader(rows, batch_size, **options)


def collect_global_batches(loaders):
    steps = zip(*loaders, strict=True)
    return [sorted(row for batch in step for row in zip(batch["npy"].tolist(), batch["noise"])) for step in steps]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("eos", [None, 999])
def test_unshuffled_planned_rows_equal_the_streamed_rows(urls, strategy, eos, monkeypatch):
    monkeypatch.setattr("streamshard.order.planned_rows._MIN_WINDOW_SIZE", 7)
    documents = ss.WebDataset(urls, where="cls % 4 > 0").decode()
    streamed, planned = (
        [
            {name: list(values) for name, values in row.items()}
            for row in documents.packed(16, "npy", strategy=strategy, eos=eos, pool=3, keep=["cls"], column=column)
        ]
        for column in (None, "npy.length")
    )
    assert planned == streamed


@settings(max_examples=6)
@given(strategy=st.sampled_from(STRATEGIES), rank_count=st.sampled_from([2, 3, 4, 6]), worker_count=st.integers(0, 2))
def test_global_batches_are_the_same_on_any_layout_and_any_state_resumes(urls, strategy, rank_count, worker_count):
    def create_loaders():
        options = {"num_workers": 0, "tail": "drop"}
        return [
            create_loader(urls, strategy, 12 // rank_count, rank, rank_count, **options) for rank in range(rank_count)
        ]

    single = create_loader(urls, strategy, 12, tail="drop", num_workers=worker_count)
    expected, loaders = collect_global_batches([single]), create_loaders()
    assert collect_global_batches(loaders) == expected and len(loaders[0]) == len(expected) == 5
    loaders[-1].set_epoch(0)
    list(islice(loaders[-1], 2))
    state = json.loads(json.dumps(loaders[-1].state_dict()))
    for resumed in (create_loaders(), [single]):
        for loader in resumed:
            loader.load_state_dict(state)
        assert collect_global_batches(resumed) == expected[2:]


@settings(max_examples=6)
@given(
    strategy=st.sampled_from(STRATEGIES),
    layouts=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 2)), min_size=2, max_size=3),
)
def test_each_token_comes_once_across_layouts_and_batch_sizes(urls, strategy, layouts):
    tokens, states = [], None
    for rank_count, batch_size, step_count in [*layouts, (2, 3, None)]:

        def create_rank_loader(rank, world_size, batch_size=batch_size, **options):
            return create_loader(urls, strategy, batch_size, rank, world_size, **options)

        batches, states = read_on_layouts(create_rank_loader, [(rank_count, 0, step_count)], states)
        tokens += [token for batch in batches for token in get_tokens(batch)]
    assert sorted(tokens) == ALL_TOKENS


def test_epochs_have_other_rows_and_the_same_length(urls):
    loader = create_loader(urls, "best_fit", 7)
    first, second = list(loader), list(loader)
    assert len(first) == len(second) == len(loader)
    assert sorted(token for batch in second for token in get_tokens(batch)) == ALL_TOKENS
    rows = [{tuple(keys) for batch in epoch for keys in batch["__key__"] if len(keys) > 1} for epoch in (first, second)]
    assert len(rows[0] & rows[1]) < len(rows[0]) / 2


def test_planned_rows_resume_through_a_later_buffer_and_a_mix(urls):
    def create_mixed_loader():
        rows = [
            ss.WebDataset(urls, where=where).shuffle(9).decode().packed(32, "npy", column="npy.length")
            for where in ("cls < 40", "cls >= 40")
        ]
        return ss.WebLoader(ss.RandomMix(rows, stop="all").shuffle(5), 6)

    batches = check_resumes_at_every_step(create_mixed_loader, epochs=1)
    assert sorted(token for _, batch in batches for token in get_tokens(batch)) == ALL_TOKENS


def test_seek_and_step_keys_apply_to_planned_rows(urls):
    loader = create_loader(urls, "best_fit", 4, 1, 2)
    loader.set_epoch(2)
    expected = [[key for keys in batch["__key__"] for key in keys] for batch in loader]
    assert [[key for _, key in loader.get_step_keys(step)] for step in range(len(loader))] == expected
    loader.seek(3)
    assert [[key for keys in batch["__key__"] for key in keys] for batch in loader] == expected[3:]


def test_the_costliest_of_eight_ranks_is_near_the_mean(tmp_path):
    lengths = np.random.default_rng(0).lognormal(np.log(30), 1.0, 2200).astype(int)
    urls, costs = write_indexed_documents(tmp_path, lengths), []
    for rank in range(8):
        documents = ss.WebDataset(urls, rank=rank, world_size=8).shuffle(9).decode()
        loader = ss.WebLoader(documents.packed(512, "npy", strategy="best_fit", column="npy.length"), 8, tail="drop")
        costs.append([sum((row.bincount()[1:] ** 2).sum().item() for row in batch["segments"]) for batch in loader])
    assert len(costs[0]) == 3 and np.mean(np.max(costs, axis=0) / np.mean(costs, axis=0)) < 1.03


def test_a_length_that_differs_from_its_column_is_an_error(urls):
    documents = ss.WebDataset(urls, where="cls = 3").decode().map_dict(npy=lambda tokens: tokens[1:])
    with pytest.raises(ss.ShardError, match=r"'npy.length' gives the sample '3' of .* 21 tokens, and packed got 20"):
        list(documents.packed(16, "npy", column="npy.length"))


@pytest.mark.parametrize(
    ("create_dataset", "cause"),
    [
        (lambda urls: ss.WebDataset(urls).select(bool), r"select\(bool\) before it"),
        (lambda urls: ss.WebDataset(urls, resampled=True), "one dataset of indexed shards"),
        (lambda urls: ss.RandomMix([ss.WebDataset(urls)]), "pack each dataset first"),
        (lambda urls: ss.WebLoader(ss.WebDataset(urls), None), "must be a stage of a dataset"),
    ],
)
def test_pipelines_that_cannot_be_planned_name_the_cause(urls, create_dataset, cause):
    with pytest.raises(ValueError, match=cause):
        next(iter(create_dataset(urls).packed(16, "npy", column="npy.length")))


def test_remote_shards_give_the_same_rows(urls):
    with HttpServer(Path(urls).parent) as server:
        remote, local = (
            ss.WebDataset(source, seed=1).shuffle(9).decode().packed(16, "npy", column="npy.length")
            for source in (server.url + "/{00..02}.tar", urls)
        )
        assert list(map(get_tokens, remote)) == list(map(get_tokens, local))
