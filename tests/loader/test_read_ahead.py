"""Where the loader reads ahead of the training loop, a buffer that user code refills stays intact."""

import time
from itertools import islice

import numpy as np
import pytest

import streamshard as ss
from tests.ranks import run_ranks

BUFFER = np.zeros(8, int)


def collate_into_buffer(samples):
    BUFFER[: len(samples)] = [int(sample["cls"]) for sample in samples]
    return BUFFER[: len(samples)]


def create_loader(urls, **options):
    return ss.WebLoader(ss.WebDataset(urls).batched(8, collate_into_buffer, uses_rng=False), None, **options)


def read_labels(batches):
    return [label for batch in batches for label in (time.sleep(0.001) or batch.tolist())]


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_workers_and_resume(unindexed, worker_type):
    first, second = (create_loader(unindexed, num_workers=1, worker_type=worker_type) for _ in range(2))
    labels = read_labels(islice(first, 20))
    second.load_state_dict(first.state_dict())
    assert labels + read_labels(second) == list(range(641))


def refill_buffer(samples):
    for sample in samples:
        yield collate_into_buffer([sample])


def read_on_rank(urls):
    single_items = ss.WebLoader(ss.WebDataset(urls).compose(refill_buffer), None, tail="drop")
    padded_items = ss.WebLoader(ss.WebDataset(urls[:1]).compose(refill_buffer), None, tail="pad")
    return [read_labels(loader) for loader in (create_loader(urls), single_items, padded_items)]


def test_ranks_that_balance_their_steps(unindexed):
    batched, single, padded = (first + second for first, second in zip(*run_ranks(2, read_on_rank, unindexed)))
    assert sorted(batched) == list(range(641))
    assert len(set(single)) == len(single) == 640
    assert set(padded) == set(range(131))
