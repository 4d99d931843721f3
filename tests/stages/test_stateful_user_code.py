"""Functions and generators that mutate, reuse and share state give the values that they give under webdataset."""

import copy

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard
from tests.shards import write_shards


def create_stages():
    """Return new user-defined stages by name. All share `shared`, and take and return dicts with "value"."""
    shared, buffer, record = {"call_count": 0, "latest": 0}, np.zeros(2, int), {}

    def count_calls(sample):
        shared["call_count"] += 1
        return {**sample, "value": sample["value"] + shared["call_count"]}

    def store_latest(sample):
        shared["latest"] = int(np.sum(sample["value"]))
        return sample

    def add_latest(sample):
        sample["value"] = sample["value"] + shared["latest"]
        return sample

    def fill_buffer(value):
        buffer[:] = np.sum(value)
        return buffer

    def fill_record(sample):
        record.update(value=sample["value"], __key__=sample["__key__"])
        return record

    def yield_one_dict(samples):
        result = {}
        for sample in samples:
            for offset in range(2):
                result.update(value=sample["value"] + offset, __key__=sample["__key__"])
                yield result

    def modify_after_yield(samples):
        for sample in samples:
            yield sample
            shared["latest"] = int(np.sum(sample["value"])) % 5

    def add_previous(samples):
        previous = 0
        for sample in samples:
            previous, sample["value"] = int(np.sum(sample["value"])), sample["value"] + previous
            yield sample

    return {
        **{function.__name__: ("map", function) for function in (count_calls, store_latest, add_latest, fill_record)},
        **{stage.__name__: ("compose", stage) for stage in (yield_one_dict, modify_after_yield, add_previous)},
        "fill_buffer": ("map", lambda sample: {**sample, "value": fill_buffer(sample["value"])}),
        "select": ("select", lambda _: (shared["call_count"] + shared["latest"]) % 4 != 3),
    }


@pytest.fixture(scope="module")
def urls_by_format(tmp_path_factory):
    return {kind: write_shards(tmp_path_factory.mktemp("shards"), (9, 1, 14), indexed=kind) for kind in (True, False)}


def read_values(library, urls, names, ending):
    dataset, stages = library.WebDataset(urls, shardshuffle=False).decode().rename(value="cls"), create_stages()
    for method_name, function in map(stages.get, names):
        dataset = getattr(dataset, method_name)(function)
    if ending == "samples":
        return [np.asarray(sample["value"]).tolist() for sample in dataset]
    dataset = dataset.to_tuple("value").map(copy.deepcopy)
    batches = dataset.batched(5) if ending == "batched" else library.WebLoader(dataset, batch_size=5)
    return [values.tolist() for (values,) in batches]


@settings(max_examples=150)
@given(
    names=st.lists(st.sampled_from(list(create_stages())), min_size=1, max_size=5),
    ending=st.sampled_from(["samples", "batched", "loader"]),
    is_indexed=st.booleans(),
)
def test_the_values_equal_those_of_webdataset(urls_by_format, names, ending, is_indexed):
    urls = urls_by_format[is_indexed]
    assert read_values(streamshard, urls, names, ending) == read_values(webdataset, urls, names, ending)
