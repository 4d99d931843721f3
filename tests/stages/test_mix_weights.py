"""Mixtures by amount, with a schedule, and with other weights or datasets after a resume."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import streamshard as ss
from tests.loader.resuming import check_resumes_at_every_step
from tests.stages.documents import create_tokens, get_tokens, read_on_layouts, write_documents

DATASET_SIZE = 60
LENGTHS = [[number * 5 % limit for number in range(DATASET_SIZE)] for limit in (7, 23, 12)]


def count_tokens(sample):
    return len(sample["npy"])


UNITS = [None, count_tokens, "npy.length"]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    patterns = [
        write_documents(tmp_path_factory.mktemp("part"), lengths, index * DATASET_SIZE)
        for index, lengths in enumerate(LENGTHS)
    ]
    for pattern in patterns:
        ss.index(pattern, metadata=True, workers=1)
    return patterns


def create_mix(urls, probs, rank=0, world_size=1, **options):
    dataset_count = len(probs[0] if isinstance(probs, dict) else probs)
    datasets = [
        ss.WebDataset(url, rank=rank, world_size=world_size).shuffle(9).decode() for url in urls[:dataset_count]
    ]
    return ss.RandomMix(datasets, probs, **options)


def get_numbers(batches):
    return [number for batch in batches for number in batch.tolist()]


def create_number_loader(mix, **options):
    return ss.WebLoader(mix.map(lambda sample: sample["cls"], uses_rng=False), batch_size=5, **options)


def save_state(loader):
    return json.loads(json.dumps(loader.state_dict()))


def test_token_shares_hold_in_every_window_of_ten_million_tokens():
    rng, weights = np.random.default_rng(0), [0.5, 0.3, 0.2]
    lengths = [rng.lognormal(np.log(median), 1.0, 5000).astype(int).tolist() for median in (120, 245, 490)]
    datasets = [[(index, length) for length in values] for index, values in enumerate(lengths)]
    mix = ss.RandomMix(datasets, weights, unit=lambda item: item[1], stop="never")
    indices, amounts = np.array(list(islice(mix, 45_000))).T
    totals = np.cumsum(amounts)
    starts = np.flatnonzero(totals + 10**7 < totals[-1])
    stops = totals.searchsorted(totals[starts] + 10**7)
    assert len(starts) > 1000
    for index, weight in enumerate(weights):
        sums = np.cumsum(amounts * (indices == index))
        assert np.abs((sums[stops] - sums[starts]) / (totals[stops] - totals[starts]) - weight).max() < 0.005


@pytest.mark.parametrize("stop", ["first", "all", "never"])
def test_a_column_and_a_function_give_the_same_order(urls, stop):
    by_function, by_column = (
        [sample["cls"] for sample in islice(create_mix(urls, [2, 1, 1], unit=unit, stop=stop), 400)]
        for unit in UNITS[1:]
    )
    assert by_function == by_column
    assert (sorted(by_column) == list(range(3 * DATASET_SIZE))) == (stop == "all")


@pytest.mark.parametrize("unit", UNITS)
def test_stats_report_the_shares_by_index_in_the_list(urls, unit):
    mix = create_mix(urls, [3, 0, 1], unit=unit, stop="never")
    loader = ss.WebLoader(
        ss.DataPipeline(mix.with_epoch(300), ss.to_tuple("cls")), 50, num_workers=2, worker_type="thread"
    )
    amounts = Counter()
    for number in get_numbers(numbers for (numbers,) in loader):
        amounts[number // DATASET_SIZE] += 1 if unit is None else LENGTHS[number // DATASET_SIZE][number % DATASET_SIZE]
    assert amounts[0] / amounts.total() == pytest.approx(0.75, abs=0.01)
    assert loader.stats().shares == pytest.approx({0: 0.75, 2: 0.25}, abs=0.01)
    assert "from dataset 2" in str(loader.stats())


@pytest.mark.parametrize("unit", [None, len])
def test_a_schedule_changes_the_weights_without_catching_up(unit):
    scale = 1 if unit is None else 2
    probs = {0: [1, 0], 100 * scale: [1, 1], 200 * scale: [0, 1]}
    text = "".join(item[0] for item in islice(ss.RandomMix([["aa"], ["bb"]], probs, unit=unit, stop="never"), 300))
    assert text[:100] == "a" * 100 and text[200:] == "b" * 100
    assert text[100:200].count("a") == 50 and "bbb" not in text[100:198]


def test_stop_all_skips_a_phase_whose_datasets_have_ended():
    assert "".join(ss.RandomMix(["aa", "bbb"], {0: [1, 0], 100: [0, 1]}, stop="all")) == "aabbb"


@pytest.mark.parametrize("unit", UNITS[::2])
def test_a_schedule_counts_all_readers_and_earlier_layouts(urls, unit):
    threshold = 200 if unit is None else 600

    def create_loader(rank, world_size, **options):
        mix = create_mix(urls, {0: [1, 0], threshold: [0, 1]}, rank, world_size, unit=unit, stop="never")
        return create_number_loader(mix, **options)

    batches, _ = read_on_layouts(create_loader, [(2, 2, 8), (3, 0, 30)])
    numbers = [number for number in get_numbers(batches) if number < DATASET_SIZE]
    amount = len(numbers) if unit is None else sum(LENGTHS[0][number] for number in numbers)
    assert threshold <= amount < threshold + 3 * (1 if unit is None else max(LENGTHS[0]))


@pytest.mark.parametrize("unit", UNITS[::2])
def test_a_scheduled_and_packed_mix_resumes_at_every_step(urls, unit):
    def create_loader():
        mix = create_mix(urls, {0: [1, 2, 0], 50: [1, 1, 3]}, unit=unit, stop="never")
        return ss.WebLoader(mix.packed(16, "npy", strategy="best_fit", pool=4), batch_size=6).with_epoch(4)

    check_resumes_at_every_step(create_loader)


@pytest.mark.parametrize("unit", UNITS)
def test_datasets_continue_where_they_stood_under_new_weights(urls, unit):
    numbers, state = [], None
    for probs in ([0, 1], [1, 1], [1, 0, 2], [1, 0, 2], [0, 1, 0]):
        # With user code in its datasets, the mix takes few samples ahead, which would keep the old weights.
        datasets = [dataset.map(dict, uses_rng=False) for dataset in create_mix(urls, probs).datasets]
        loader = create_number_loader(ss.RandomMix(datasets, probs, unit=unit, stop="never"))
        if state is not None:
            loader.load_state_dict(state)
        numbers += get_numbers(islice(loader, 4))
        assert {number // DATASET_SIZE for number in numbers[-10:]} == set(np.flatnonzero(probs).tolist())
        state = save_state(loader)
    assert len(set(numbers)) == len(numbers) == 100


@pytest.mark.parametrize("unit", UNITS[::2])
def test_each_token_comes_once_through_changes_of_layout_weights_and_datasets(urls, unit):
    tokens, states = [], None
    for probs, layout in [([1, 3], (2, 2, 2)), ([3, 1], (3, 0, 1)), ([1, 1, 2], (3, 0, 1)), ([1, 2, 1], (1, 2, None))]:

        def create_loader(rank, world_size, probs=probs, **options):
            rows = create_mix(urls, probs, rank, world_size, unit=unit, stop="all").shuffle(4).packed(8, "npy")
            return ss.WebLoader(rows, batch_size=2, **options)

        batches, states = read_on_layouts(create_loader, [layout], states)
        tokens += [token for batch in batches for token in get_tokens(batch)]
    assert sorted(tokens) == np.concatenate(list(map(create_tokens, range(999), np.ravel(LENGTHS)))).tolist()


def test_an_iterator_loads_a_state_with_other_weights(urls):
    first, second = iter(create_mix(urls, [1, 1], stop="all")), iter(create_mix(urls, [1, 5, 1], stop="all"))
    numbers = [sample["cls"] for sample in islice(first, 30)]
    second.load_state_dict(first.state_dict())
    assert sorted(numbers + [sample["cls"] for sample in second]) == list(range(3 * DATASET_SIZE))


def test_changes_that_cannot_continue_are_rejected(urls):
    loader = create_number_loader(create_mix(urls, [1, 1], 0, 2, stop="never"))
    next(iter(loader))
    unshuffled = ss.WebDataset(urls[2], rank=0, world_size=2)
    for mix, message in [
        (create_mix(urls, [1], 0, 2, stop="never"), "with weight 0"),
        (create_mix(urls[::-1], [1, 1], 0, 2, stop="never"), "other data"),
        (create_mix(urls, [1, 1], 0, 2, stop="never", unit="npy.length"), "unit is 'samples'"),
        (create_mix(urls, [1, 2], 1, 2, stop="never"), "cannot resume by replay"),
        (ss.RandomMix([*create_mix(urls, [1, 1], 0, 2).datasets, unshuffled], stop="never"), "are shuffled"),
    ]:
        with pytest.raises(ss.StateError, match=message):
            create_number_loader(mix).load_state_dict(save_state(loader))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probs": {5: [1, 1]}}, "from 0 on"),
        ({"probs": {0: [1, 1], 5: [1]}}, "as many weights"),
        ({"unit": lambda sample: -1}, "finite and at least 0"),
        ({"unit": "npy.length"}, "dataset 0 must read indexed shards"),
    ],
)
def test_invalid_schedules_and_units_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        list(ss.RandomMix(["a", "b"], **options))
