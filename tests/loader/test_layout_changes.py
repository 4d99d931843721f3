"""Every pipeline of built-in stages continues its epoch on other numbers of ranks and workers."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

import streamshard as ss
from tests.loader.pipelines import PIPELINES, REPLAYED, Shards
from tests.loader.resuming import get_json_state

RANDOM_SUBSETS = ["buffer, then filter", "filtered mix", "full batches"]
FIXED_LAYOUTS = [*REPLAYED, "unbatched", "resampled shard count"]
OTHER_COUNTS = [name for name in PIPELINES if name.startswith(("resampled", "bounded", "infinite", "nested"))]
COMPLETE = [name for name in PIPELINES if name not in [*RANDOM_SUBSETS, *FIXED_LAYOUTS, *OTHER_COUNTS, "padded"]]
# The ranks, the workers, the change of the loader's batch size, and the steps.
LAYOUTS = [(4, 0, 0, 2), (3, 0, -1, 3), (2, 0, 5, None)]
LAYOUTS_WITH_WORKERS = [(4, 2, 0, 2), (3, 0, -1, 3), (2, 3, 5, None)]
QUICK_PIPELINES = ["buckets", "rebatched after a map", "packed mix"]

pytestmark = pytest.mark.filterwarnings("ignore:Ranks may take different numbers of steps")


def get_values(batch):
    """Return the labels of a batch's samples, or the tokens of its rows, without padding."""
    if isinstance(batch, list):
        return [sample["cls"] for sample in batch]
    if "tokens" in batch:
        return np.asarray(batch["tokens"])[np.asarray(batch["segments"]) > 0].tolist()
    labels = np.asarray(batch["cls"])
    return labels[~batch["__pad__"].numpy() if "__pad__" in batch else ...].tolist()


def read_on_layouts(name, urls, layouts):
    values, states = [], None
    options = {} if name == "padded" else {"tail": "uneven"}  # These ranks have no process group to balance steps in.
    for rank_count, worker_count, extra_batch_size, step_count in layouts:
        loaders = [
            PIPELINES[name](
                Shards(urls, rank, rank_count), num_workers=worker_count, extra_batch_size=extra_batch_size, **options
            )
            for rank in range(rank_count)
        ]
        for loader in loaders:
            if states is not None:
                loader.load_state_dict(states)
            loader.set_epoch(0)
            values += [value for batch in islice(loader, step_count) for value in get_values(batch)]
        states = list(map(get_json_state, loaders))
    return Counter(values)


@pytest.fixture(params=["indexed", "unindexed"])
def urls(request):
    return request.getfixturevalue(request.param)


def test_padded_batches_yield_every_sample_once(indexed):
    assert read_on_layouts("padded", indexed, LAYOUTS) == Counter(range(641))


@pytest.mark.parametrize("name", COMPLETE)
def test_every_sample_or_token_is_yielded_once(urls, name):
    assert read_on_layouts(name, urls, LAYOUTS) == read_on_layouts(name, urls, [(1, 0, 0, None)])


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK_PIPELINES else pytest.param(name, marks=pytest.mark.slow) for name in COMPLETE],
)
def test_the_number_of_workers_can_change_too(urls, name):
    assert read_on_layouts(name, urls, LAYOUTS_WITH_WORKERS) == read_on_layouts(name, urls, [(1, 0, 0, None)])


@pytest.mark.parametrize("name", RANDOM_SUBSETS)
def test_no_sample_of_a_random_subset_is_repeated(urls, name):
    counts, expected = read_on_layouts(name, urls, LAYOUTS), read_on_layouts(name, urls, [(1, 0, 0, None)])
    assert set(counts.values()) == {1} and len(counts) == pytest.approx(len(expected), rel=0.15)


@pytest.mark.parametrize("name", [name for name in OTHER_COUNTS if name not in FIXED_LAYOUTS])
def test_bounded_and_infinite_epochs_continue(indexed, name):
    counts, first_counts = read_on_layouts(name, indexed, LAYOUTS), read_on_layouts(name, indexed, LAYOUTS[:1])
    assert counts > first_counts
    assert name.startswith("resampled") or max(counts.values()) <= 2


@pytest.mark.parametrize("name", FIXED_LAYOUTS)
def test_stages_that_count_for_each_worker_reject_another_layout(urls, name):
    loader = PIPELINES[name](Shards(urls))
    list(islice(loader, 2))
    with pytest.raises(ss.StateError, match=r"number of workers is 1, and this loader's is 2.*cannot change"):
        PIPELINES[name](Shards(urls), num_workers=2).load_state_dict(get_json_state(loader))
