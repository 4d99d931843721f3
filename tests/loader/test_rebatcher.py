import time

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.shards import collect_batches, flatten, get_labels


def create_nested_sample(sample):
    n = sample["cls"]
    return {
        "cls": n,
        "txt": sample["txt"],
        "json": {"n": n, "pair": [n, n + 0.5]},
        "array": np.full((2, 3), n, np.float32),
        "half": torch.full((2,), n % 100, dtype=torch.bfloat16),
    }


def open_nested_samples(urls):
    return ss.WebDataset(urls).decode().map(create_nested_sample)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_fields_stay_with_their_sample_and_keep_their_types(unindexed, worker_count):
    loader = ss.WebLoader(open_nested_samples(unindexed), 16, num_workers=worker_count).rebatch(25, buffer=100)
    batches = list(loader)
    assert [len(batch["cls"]) for batch in batches] == [25] * 25 + [16]
    assert sorted(flatten(map(get_labels, batches))) == list(range(641))
    for batch in batches:
        expected = torch.utils.data.default_collate(
            [create_nested_sample({"cls": n, "txt": f"text {n}"}) for n in get_labels(batch)]
        )
        assert batch.pop("txt") == expected.pop("txt")
        assert batch.pop("__key__") == [f"{n:06d}" for n in get_labels(batch)]
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_rebatch_mixes_samples_across_workers(unindexed):
    dataset = ss.WebDataset(unindexed).decode().map(lambda s: (s["cls"], torch.utils.data.get_worker_info().id))
    loader = ss.WebLoader(dataset, 20, num_workers=2)
    assert sum(len(set(worker_ids.tolist())) == 2 for _, worker_ids in loader) <= 1
    assert sum(len(set(worker_ids.tolist())) == 2 for _, worker_ids in loader.rebatch(20, buffer=200)) > 25


def test_unbatched_then_batched_equals_the_per_sample_result(unindexed):
    loader = ss.WebLoader(ss.WebDataset(unindexed).decode().to_tuple("cls", "txt", "json").batched(16), batch_size=None)
    columnar, per_sample = loader.unbatched().batched(25), loader.unbatched().compose(iter).batched(25)
    for actual, expected_batch in zip(columnar, per_sample, strict=True):
        assert type(actual) is type(expected_batch) is tuple and actual[1:] == expected_batch[1:]
        torch.testing.assert_close(actual[0], expected_batch[0])
    shuffled = flatten(collect_batches(loader.unbatched().shuffle(100).batched(25)))
    assert sorted(shuffled) == list(range(641)) != shuffled


def test_buffer_fills_before_the_first_batch(indexed):
    first = flatten(collect_batches(ss.WebLoader(ss.WebDataset(indexed).decode(), 10).rebatch(10, buffer=200)))
    assert 150 < max(first[:20]) < 220
    assert all(n < index + 200 for index, n in enumerate(first))


def test_lists_of_samples_can_be_rebatched(unindexed):
    loader = ss.WebLoader(ss.WebDataset(unindexed).decode().listed(16), batch_size=None).rebatch(30, buffer=50)
    assert sorted(sample["cls"] for batch in loader for sample in batch) == list(range(641))
    pairs = ss.WebLoader(ss.WebDataset(unindexed).decode().to_tuple("cls", "txt").listed(16), batch_size=None)
    assert sorted(flatten(pairs.rebatch(30, buffer=50).rebatch(7, buffer=20))) == [[n, f"text {n}"] for n in range(641)]


@pytest.mark.parametrize("size", [2, 4])
def test_user_lists_of_samples_are_not_treated_as_columns(unindexed, size):
    pairs = ss.WebDataset(unindexed).decode().to_tuple("cls", "txt")
    lists = ss.WebLoader(pairs.listed(size), None)
    for loader in (
        ss.WebLoader(pairs, size, collate_fn=list),
        lists.map(list),
        ss.WebLoader(lists.dataset.map(list), None),
    ):
        with pytest.raises(ValueError, match="lists of samples"):
            list(loader.rebatch(8))
    columns = ss.WebLoader(pairs, size, collate_fn=lambda samples: list(zip(*samples))).rebatch(8)
    assert sorted(flatten(zip(*batch) for batch in columns)) == [(n, f"text {n}") for n in range(641)]


def test_lengthened_columns_are_not_treated_as_samples(unindexed):
    doubled = (
        ss.WebDataset(unindexed).decode().to_tuple("cls", "txt").batched(2).map(lambda b: (b[0].repeat(2), b[1] * 2))
    )
    assert sorted(flatten(collect_batches(ss.WebLoader(doubled, None).rebatch(8)))) == sorted([*range(641)] * 2)


def create_two_type_loader(first, second):
    return ss.WebLoader(ss.FluidWrapper([(first,)] * 8 + [(second,)] * 8).batched(4), None).rebatch(16)


@pytest.mark.parametrize("order", [1, -1])
def test_different_dtypes_are_promoted_without_loss_or_rejected(order):
    ((mixed,),) = create_two_type_loader(*[torch.tensor(70_001), torch.tensor(1.5).half()][::order])
    assert sorted(mixed.tolist()) == [1.5] * 8 + [70_001] * 8
    ((optional,),) = create_two_type_loader(*[None, 1.5][::order])
    assert optional.count(None) == optional.count(1.5) == 8
    with pytest.raises(ValueError, match="bfloat16"):
        list(create_two_type_loader(*[torch.tensor(1.5), torch.tensor(1.5).bfloat16()][::order]))


def test_ragged_or_unbatched_input_is_rejected_with_a_remedy(unindexed):
    dataset = ss.WebDataset(unindexed).decode()
    ragged = ss.WebLoader(dataset, 16, collate_fn=lambda samples: torch.zeros(len(samples), samples[0]["cls"] + 1))
    with pytest.raises(ValueError, match="pad after rebatching"):
        list(ragged.rebatch(8))
    with pytest.raises(ValueError, match="Give the loader a batch_size"):
        list(ss.WebLoader(dataset, batch_size=None).rebatch(8))


def test_batches_do_not_depend_on_worker_speed_or_type(indexed):
    """A fast worker sends many batches in one message, and a slow worker sends few."""

    def delay(sample):
        time.sleep(0.002)
        return sample

    def read_rebatched(dataset, **options):
        return collect_batches(ss.WebLoader(dataset, 2, num_workers=2, **options).rebatch(5, buffer=20))

    dataset = ss.WebDataset(indexed, seed=0).decode()
    expected = read_rebatched(dataset.map(dict, uses_rng=False))
    assert sorted(flatten(expected)) == list(range(641))
    dataset.set_epoch(0)
    assert read_rebatched(dataset.map(delay, uses_rng=False)) == expected
    assert read_rebatched(dataset.map(dict, uses_rng=False), worker_type="thread") == expected
