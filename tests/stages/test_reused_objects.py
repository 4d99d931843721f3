"""User-defined code runs only when its result is needed, so it may reuse objects and keep state."""

import numpy as np
import pytest
import torch

import streamshard as ss


def create_mapped_dataset(function, uses_generator, count=2100):
    dataset = ss.FluidWrapper(range(count))
    return dataset.compose(lambda source: map(function, source)) if uses_generator else dataset.map(function)


@pytest.mark.parametrize("uses_generator", [False, True])
def test_user_code_does_not_run_ahead_of_the_loop(uses_generator):
    calls = []
    dataset = create_mapped_dataset(lambda number: calls.append(number) or number, uses_generator)
    assert [len(calls) for _ in dataset] == list(range(1, 2101))
    calls.clear()
    assert [len(calls) for _ in ss.WebLoader(dataset, 100)] == list(range(100, 2101, 100))


def _fill_buffer(buffer, number):
    buffer[0] = number % 256
    return buffer


REUSED_BUFFERS = {
    "an array": (lambda: np.zeros(2), lambda buffer, n: {"x": _fill_buffer(buffer, n)}, lambda sample: sample["x"][0]),
    "a view": (lambda: np.zeros(4), lambda buffer, n: _fill_buffer(buffer, n)[: 1 + n % 3], lambda array: array[0]),
    "a tensor": (lambda: torch.zeros(2), lambda buffer, n: (_fill_buffer(buffer, n), n), lambda pair: pair[0][0]),
    "a bytearray": (lambda: bytearray(2), _fill_buffer, lambda data: data[0]),
    "a dict": (dict, _fill_buffer, lambda sample: sample[0]),
}


@pytest.mark.parametrize("uses_generator", [False, True])
@pytest.mark.parametrize("name", REUSED_BUFFERS)
def test_reusing_one_buffer_loses_no_sample(name, uses_generator):
    create_buffer, fill, read = REUSED_BUFFERS[name]
    buffer = create_buffer()
    dataset = create_mapped_dataset(lambda number: fill(buffer, number), uses_generator, 200).map(
        lambda sample: int(read(sample))
    )
    assert list(dataset) == list(range(200))


def test_buffer_may_be_reused_after_dropped_samples():
    buffer = np.zeros(2)
    dataset = ss.FluidWrapper(range(200)).map(lambda n: _fill_buffer(buffer, n) if n % 5 == 3 else None)
    assert list(dataset.map(lambda array: int(array[0]))) == list(range(3, 200, 5))


@pytest.mark.parametrize("reuse", [False, True])
def test_batches_before_a_collation_error_are_intact(indexed, reuse):
    buffer, actual = torch.zeros(10), []

    def collate(samples):
        if samples[0]["cls"] == 300:
            raise ZeroDivisionError
        return (buffer if reuse else buffer.clone()).copy_(torch.tensor([sample["cls"] for sample in samples]))

    with pytest.raises(ZeroDivisionError):
        for batch in ss.WebLoader(ss.WebDataset(indexed).decode(), 10, collate_fn=collate):
            actual += batch.tolist()
    assert actual == list(range(300))


@pytest.mark.parametrize("bit_generator_class", [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_numpy_rng_state_is_restored_for_any_bit_generator_with_its_cached_normal(bit_generator_class):
    original_bit_generator = np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(bit_generator_class(1))
        expected = np.random.randn(5).tolist()
        np.random.set_bit_generator(bit_generator_class(1))
        dataset = ss.FluidWrapper(range(5)).map(lambda _: np.random.randn())
        assert [np.random.randn() for _ in dataset] == expected
    finally:
        np.random.set_bit_generator(original_bit_generator)


def test_reused_collation_buffer_is_transferred_intact_from_workers(indexed):
    buffer = np.zeros(8, int)

    def collate(samples):
        buffer[: len(samples)] = [int(sample["cls"]) for sample in samples]
        return buffer[: len(samples)]

    loader = ss.WebLoader(ss.WebDataset(indexed), 8, collate_fn=collate, num_workers=2)
    assert sorted(n for batch in loader for n in batch.tolist()) == list(range(641))
