"""Helpers that run webdataset-style pipelines on several ranks."""

import random
from itertools import islice

import webdataset

import streamshard as wds
from tests.shards import collect_batches, collect_labels

ALL_LABELS = list(range(641))


def run_as_each_rank(monkeypatch, run, rank_count=2):
    results = []
    for rank in range(rank_count):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(rank_count))
        results.append(run())
    return results


def load_labels(dataset, epoch=0):
    loader = wds.WebLoader(dataset, batch_size=None, num_workers=2, tail="uneven")
    loader.set_epoch(epoch)
    return collect_labels(loader)


def assert_resumes(create_loader, step_count=3):
    first, second = create_loader(), create_loader()
    first.set_epoch(2)
    batches = iter(first)
    assert len(list(islice(batches, step_count))) == step_count
    second.load_state_dict(first.state_dict())
    assert collect_batches(second) == collect_batches(batches)


class SharedEpochShuffle(wds.PipelineStage):
    def __init__(self, epoch):
        self.epoch = epoch

    def run(self, source):
        return webdataset.filters._shuffle(source, 100, 100, random.Random(self.epoch.value))
