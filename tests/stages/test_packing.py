import runpy
from collections import defaultdict
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard as ss
from tests.loader.resuming import check_resumes_at_every_step
from tests.stages.documents import create_tokens, get_tokens, read_on_layouts, write_documents

STRATEGIES = ["concatenate", "best_fit"]
LENGTHS = [number * 7 % 23 for number in range(90)]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents"), LENGTHS)


def create_sample(number, length):
    tokens = create_tokens(number, length)
    return {"npy": tokens, "labels": -tokens, "weights": np.full(length, 0.5), "number": number}


@settings(max_examples=50)
@given(
    lengths=st.lists(st.integers(0, 30), max_size=40),
    row_length=st.integers(1, 20),
    has_eos=st.booleans(),
    strategy=st.sampled_from(STRATEGIES),
    pool=st.integers(1, 6),
)
def test_rows_have_each_token_once_with_its_other_fields(lengths, row_length, has_eos, strategy, pool):
    rows = ss.FluidWrapper(list(map(create_sample, count(), lengths))).packed(
        row_length,
        "npy",
        strategy=strategy,
        pool=pool,
        eos={"npy": 999, "labels": -999, "weights": 0.5} if has_eos else None,
        pad=-1,
        parallel={"labels": 1, "weights": 0.0},
        keep=["number"],
        positions=True,
    )
    segments_by_number = defaultdict(list)
    for row in rows:
        sizes = np.bincount(row["segments"]).tolist()
        expected_segments = np.repeat([*range(1, len(sizes)), 0], [*sizes[1:], sizes[0]])
        assert row["segments"].tolist() == expected_segments.tolist() and len(row["npy"]) == row_length
        assert row["position_ids"].tolist() == [offset for size in (*sizes[1:], sizes[0]) for offset in range(size)]
        assert (row["labels"] == -row["npy"]).all() and (row["weights"] == 0.5 * (row["segments"] > 0)).all()
        assert row["weights"].dtype == np.float32 and len(row["number"]) == len(sizes) - 1 > 0
        for segment, number in enumerate(row["number"], 1):
            segments_by_number[number].append(row["npy"][row["segments"] == segment].tolist())
    for number, length in enumerate(lengths):
        tokens, segments = create_tokens(number, length).tolist() + [999] * has_eos, segments_by_number[number]
        if strategy == "concatenate":
            assert [token for segment in segments for token in segment] == tokens
        else:
            expected = [tokens[start : start + row_length] for start in range(0, len(tokens), row_length)]
            assert sorted(segments) == sorted(expected)


def test_best_fit_fills_rows_of_log_normal_documents():
    lengths = np.random.default_rng(0).lognormal(np.log(245), 1.0, 10_000).astype(int)
    rows = ss.FluidWrapper([np.ones(length, np.int8) for length in lengths]).packed(4096, strategy="best_fit")
    assert np.mean([row["tokens"].mean() for row in rows]) > 0.995


def test_best_fit_emits_a_document_that_shares_a_row_with_no_other():
    lengths = [7, 7, 4, *[7] * 100]
    rows = ss.FluidWrapper([[length] * length for length in lengths]).packed(8, strategy="best_fit", pool=4)
    assert 4 in [row["tokens"][0] for row in islice(rows, 10)]


def test_overlong_documents_are_counted_or_named(urls):
    documents = ss.WebDataset(urls).decode()
    loader = ss.WebLoader(documents.packed(20, "npy", strategy="best_fit", eos=0, overlong="drop"), batch_size=None)
    assert sum(len(get_tokens(row)) for row in loader) == sum(length + 1 for length in LENGTHS if length < 20)
    assert loader.stats().skipped == {"packed": sum(length >= 20 for length in LENGTHS)}
    with pytest.raises(ValueError, match=r"has 20 tokens, and the sample '3' of .*00.tar needs 21"):
        list(documents.packed(20, "npy", strategy="best_fit", overlong="error"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "first_fit"}, "not one of"),
        ({"overlong": "drop"}, "needs strategy"),
        ({"parallel": {"labels": -100}, "eos": 2}, "must map each of the fields"),
        ({"parallel": {"weights": 0}}, "integers in 'weights'"),
        ({"parallel": {"short": 0}}, "different lengths: {'npy': 3, 'short': 1}"),
        ({"keep": ["npy"]}, "each must come once"),
    ],
)
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        list(ss.FluidWrapper([{**create_sample(1, 3), "short": [1]}]).packed(4, "npy", **options))


@pytest.mark.parametrize("batches_in_dataset", [False, True])
def test_batches_have_a_list_of_kept_values_for_each_row(urls, batches_in_dataset):
    rows = ss.WebDataset(urls).decode().packed(32, "npy", strategy="best_fit", keep=["__key__", "cls"])
    loader = ss.WebLoader(rows.batched(4), None) if batches_in_dataset else ss.WebLoader(rows, 4, num_workers=1)
    for batch in loader:
        for tokens, segments, keys, numbers in zip(*batch.values(), strict=True):
            assert list(dict.fromkeys((tokens[segments > 0] // 1000).tolist())) == numbers == list(map(int, keys))


def test_cu_seqlens_delimit_the_segments_and_the_padding_of_each_row():
    offsets = ss.compute_cu_seqlens(np.array([[1, 1, 1, 1], [1, 2, 2, 0], [1, 1, 0, 0]]))
    assert offsets.tolist() == [0, 4, 5, 7, 8, 10, 12] and offsets.dtype == torch.int32
    assert ss.compute_cu_seqlens(torch.tensor([1, 2, 2])).tolist() == [0, 1, 3]


def create_loader(urls, strategy, rank=None, world_size=None, **options):
    documents = ss.WebDataset(urls, seed=1, rank=rank, world_size=world_size).shuffle(10).decode()
    rows = documents.packed(16, "npy", strategy=strategy, pool=5, eos=999, keep=["cls"], positions=True)
    return ss.WebLoader(rows, batch_size=4, **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("worker_count", [0, 2])
def test_packing_resumes_at_every_step(urls, strategy, worker_count):
    check_resumes_at_every_step(
        lambda: create_loader(urls, strategy, num_workers=worker_count, worker_type="thread"), epochs=1
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_token_comes_once_across_layout_changes(urls, strategy):
    layouts = [(3, 2, 1), (2, 0, 2), (1, 3, None)]
    batches, _ = read_on_layouts(lambda *rank, **options: create_loader(urls, strategy, *rank, **options), layouts)
    expected = [token for number, length in enumerate(LENGTHS) for token in [*create_tokens(number, length), 999]]
    assert sorted(token for batch in batches for token in get_tokens(batch)) == sorted(expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_resume_detects_documents_of_other_lengths(urls, strategy):
    def create_truncating_loader(max_length):
        documents = ss.WebDataset(urls).decode().map(lambda sample: sample["npy"][:max_length])
        return ss.WebLoader(documents.packed(16, strategy=strategy), batch_size=2)

    loader, changed_loader = create_truncating_loader(30), create_truncating_loader(3)
    next(iter(loader))
    changed_loader.load_state_dict(loader.state_dict())
    with pytest.raises(ss.StateError, match="must return the same result"):
        next(iter(changed_loader))


def test_packed_rows_give_the_loss_of_the_unpacked_documents(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "examples" / "packed_fine_tuning.py"))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        initial_loss, packed_loss, unpacked_loss = example["main"](str(tmp_path))
    finally:
        torch.set_num_threads(thread_count)
    assert packed_loss == pytest.approx(unpacked_loss, rel=1e-5) and packed_loss < initial_loss / 4
