import random
import shutil
import time
from itertools import islice

import pytest
import torch

import streamshard as ss
from streamshard.codecs.decode import Decoder
from streamshard.pipeline import sizes
from tests.loader.pipelines import (
    PIPELINES,
    REPLAYED,
    SIZES,
    Shards,
    add_noise,
    create_loader,
    create_mix,
    get_tokens,
    is_not_multiple_of_three,
)
from tests.loader.resuming import check_resumes_at_every_step, get_json_state, record_epochs, to_nested_lists
from tests.shards import collect_batches, create_numbered_sample, flatten, get_labels, write_shards

SAMPLE_COUNT = sum(SIZES)


@pytest.fixture(scope="module")
def urls_by_format(tmp_path_factory):
    formats = {"indexed": {}, "unindexed": {"indexed": False}, "gzip": {"suffix": ".tar.gz"}}
    return {
        shard_format: write_shards(tmp_path_factory.mktemp(shard_format), SIZES, **options)
        for shard_format, options in formats.items()
    }


def open_seeded(urls, **options):
    return ss.WebDataset(urls, seed=3, **options)


def open_shuffled(urls, **options):
    return open_seeded(urls, **options).shuffle(20).decode()


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_every_pipeline_resumes(urls_by_format, name, shard_format, stride):
    check_resumes_at_every_step(lambda: PIPELINES[name](Shards(urls_by_format[shard_format])), stride=stride)


@pytest.fixture(scope="module")
def large_urls_by_format(tmp_path_factory):
    sizes = [40 * size for size in SIZES]
    return {
        shard_format: write_shards(tmp_path_factory.mktemp(shard_format), sizes, indexed=shard_format == "indexed")
        for shard_format in ("indexed", "unindexed")
    }


@pytest.fixture
def decoded_counts(monkeypatch):
    """Receives the number of samples in each call of the decoder, which decodes at most 8 ahead."""
    counts, decode_sample, decode_column = [], Decoder.__call__, Decoder.decode_column

    def count_sample(self, *args):
        counts.append(1)
        return decode_sample(self, *args)

    def count_column(self, name, column):
        counts.append(len(column) if name == "cls" else 0)
        return decode_column(self, name, column)

    monkeypatch.setattr(sizes, "_MAX_CHUNK_SIZE", 8)
    monkeypatch.setattr(Decoder, "__call__", count_sample)
    monkeypatch.setattr(Decoder, "decode_column", count_column)
    return counts


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
@pytest.mark.parametrize("name", PIPELINES)
def test_resume_work_does_not_grow_with_the_step(large_urls_by_format, decoded_counts, name, shard_format):
    first, max_count = PIPELINES[name](Shards(large_urls_by_format[shard_format])), 0
    # Where epochs are short, the later ones show whether the earlier ones are replayed.
    batches = islice((batch for _ in range(50) for batch in first), 300)
    states = [get_json_state(first) for step, _ in enumerate(batches) if step in (3, 298)]
    for state in states:
        loader = PIPELINES[name](Shards(large_urls_by_format[shard_format]))
        decoded_counts.clear()
        loader.load_state_dict(state)
        next(iter(loader), None)
        max_count = max(max_count, sum(decoded_counts))
    assert max_count > 2000 if name in REPLAYED else 0 < max_count <= 200


@pytest.mark.parametrize("name", ["shuffled", "rebatched", "resampled, filtered"])
def test_streams_resume_at_every_step(urls_by_format, name):
    check_resumes_at_every_step(lambda: PIPELINES[name](Shards(urls_by_format["gzip"])))


@pytest.mark.parametrize(
    ("name", "shard_format"),
    [
        ("shuffled", "indexed"),
        ("bounded", "indexed"),
        ("resampled", "indexed"),
        ("rebatched", "indexed"),
        ("augmented", "unindexed"),
        ("buffer, then filter", "unindexed"),
        ("rebatched by stages", "unindexed"),
        ("generator", "unindexed"),
    ],
)
def test_prefetching_workers_resume(urls_by_format, name, shard_format):
    check_resumes_at_every_step(
        lambda: PIPELINES[name](Shards(urls_by_format[shard_format]), num_workers=3), epochs=1, stride=4
    )


@pytest.mark.parametrize("name", ["shuffled", "whole shards", "resampled, rebatched", "bounded", "mixed", "packed mix"])
@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
def test_thread_workers_match_the_batches_and_states_of_processes(urls_by_format, name, shard_format):
    def create_test_loader(worker_type):
        if name != "packed mix":
            return PIPELINES[name](Shards(urls_by_format[shard_format]), num_workers=3, worker_type=worker_type)
        mix = create_mix(Shards(urls_by_format[shard_format]), "all")
        mix = mix.map(get_tokens, uses_rng=False).packed(8).shuffle(4)
        dataset = mix.random_map(lambda row, rng: {**row, "noise": rng.random()})
        return create_loader(dataset, 4, num_workers=3, worker_type=worker_type)

    assert record_epochs(create_test_loader("thread"), 2) == record_epochs(create_test_loader("process"), 2)
    check_resumes_at_every_step(lambda: create_test_loader("thread"), stride=3)


@pytest.mark.parametrize("name", ["augmented", "generator", "own batches", "buckets"])
def test_threads_reject_code_that_may_use_the_global_generators(urls_by_format, name):
    with pytest.raises(ValueError, match=r"cannot be seeded.*random_map.*uses_rng=False"):
        list(PIPELINES[name](Shards(urls_by_format["indexed"]), num_workers=2, worker_type="thread"))


class SumPairs(ss.PipelineStage):
    """Keeps the first of each pair in its state."""

    def __init__(self):
        self.first, self.input_count = None, 0

    def run(self, samples):
        for item in samples:
            self.input_count += 1
            first, self.first = self.first, item["cls"] if self.first is None else None
            yield {"cls": item["cls"] + (first or 0), "noise": random.random()}
        self.first = None

    def state_dict(self):
        return {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
def test_stateful_generator_stage_is_not_replayed(large_urls_by_format, urls_by_format, shard_format):
    def create_test_loader(urls, stage):
        return create_loader(open_shuffled(urls).compose(stage).shuffle(10), 7)

    check_resumes_at_every_step(lambda: create_test_loader(urls_by_format[shard_format], SumPairs()))
    stage, urls = SumPairs(), large_urls_by_format[shard_format]
    loader = create_test_loader(urls, stage)
    loader.load_state_dict(get_state_after_steps(create_test_loader(urls, SumPairs()), 500))
    assert to_nested_lists(next(iter(loader))) == to_nested_lists(
        next(islice(create_test_loader(urls, SumPairs()), 500, None))
    )
    assert stage.input_count < 200


def test_samplers_resume_at_every_step(urls_by_format):
    sampler = torch.utils.data.WeightedRandomSampler(torch.arange(SAMPLE_COUNT) + 1.0, 50)
    batches = torch.utils.data.BatchSampler(sampler, 7, drop_last=False)
    check_resumes_at_every_step(lambda: create_loader(open_seeded(urls_by_format["indexed"], sampler=sampler).decode()))
    check_resumes_at_every_step(
        lambda: create_loader(open_seeded(urls_by_format["indexed"], sampler=batches).decode().map(add_noise), None)
    )


@pytest.mark.parametrize("name", ["shuffled", "rebatched", "buffer only", "padded", "bounded"])
def test_state_of_rank_0_resumes_every_rank(urls_by_format, name):
    def create_test_loader(rank):
        return PIPELINES[name](Shards(urls_by_format["indexed"], rank, 3))

    first, batches = create_test_loader(0), [to_nested_lists(batch) for batch in create_test_loader(2)]
    for step, _ in enumerate(first, 1):
        loader = create_test_loader(2)
        loader.load_state_dict(get_json_state(first))
        assert [to_nested_lists(batch) for batch in loader] == batches[step:]


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed", "gzip"])
@pytest.mark.parametrize("rebatch", [False, True])
def test_resuming_decodes_nothing_that_was_consumed(urls_by_format, shard_format, rebatch):
    decoded = []

    def create_test_loader():
        loader = create_loader(
            open_seeded(urls_by_format[shard_format])
            .decode()
            .map(lambda s: decoded.append(s["cls"]) or s)
            .shuffle(20)
            .select(is_not_multiple_of_three)
        )
        return loader.rebatch(8, buffer=16) if rebatch else loader

    first = create_test_loader()
    batches = iter(first)
    consumed = flatten(get_labels(next(batches)) for _ in range(5))
    loader = create_test_loader()
    loader.load_state_dict(get_json_state(first))
    decoded.clear()
    assert len(flatten(collect_batches(loader))) == sum(n % 3 != 0 for n in range(SAMPLE_COUNT)) - 40
    assert not set(decoded) & set(consumed)


def run_layouts(loader_factory, layouts, *, all_states):
    """Take some steps on each layout (ranks, workers, batch size, steps), and return all labels."""
    actual_labels, state = [], None
    for rank_count, worker_count, batch_size, step_count in layouts:
        states = []
        for rank in range(rank_count):
            loader = loader_factory(rank, rank_count, worker_count, batch_size)
            if state is not None:
                loader.load_state_dict(state)
            for step, batch in enumerate(loader, 1):
                actual_labels += get_labels(batch)
                if step == step_count:
                    break
            states.append(get_json_state(loader))
        state = states if all_states else states[0]
    return actual_labels


LAYOUTS = [(4, 2, 8, 5), (3, 0, 5, 7), (2, 3, 16, None)]


@pytest.mark.parametrize("split", ["auto", "slice"])
def test_state_of_one_rank_resumes_exactly_on_other_layouts(indexed, split):
    def create_test_loader(rank, rank_count, worker_count, batch_size):
        dataset = open_shuffled(indexed, rank=rank, world_size=rank_count, split=split, shardshuffle=True)
        dataset = (
            dataset if split == "auto" else open_seeded(indexed, rank=rank, world_size=rank_count, split=split).decode()
        )
        return create_loader(dataset, batch_size, num_workers=worker_count)

    assert sorted(run_layouts(create_test_loader, LAYOUTS, all_states=False)) == list(range(641))


@pytest.mark.parametrize("step", [19, 20, 21])
def test_layout_can_change_in_the_last_steps(indexed, step):
    def create_test_loader(rank, rank_count, worker_count, batch_size):
        tail = "exact" if rank_count == 4 else "uneven"
        return create_loader(open_shuffled(indexed, rank=rank, world_size=rank_count), batch_size, tail=tail)

    layouts = [(4, 0, 8, step), (3, 0, 2, None)]
    assert sorted(run_layouts(create_test_loader, layouts, all_states=False)) == list(range(641))


def test_layout_can_change_with_block_reads(tmp_path):
    urls = write_shards(tmp_path, (30_000, 5, 40_002), sample_factory=lambda n: {"__key__": str(n), "cls": n})

    def create_test_loader(rank, rank_count, worker_count, batch_size):
        return create_loader(
            open_shuffled(urls, rank=rank, world_size=rank_count), batch_size, num_workers=worker_count
        )

    layouts = [(4, 2, 100, 37), (3, 0, 64, 101), (2, 0, 500, None)]
    assert sorted(run_layouts(create_test_loader, layouts, all_states=False)) == list(range(70_007))


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed", "compressed"])
@pytest.mark.parametrize("rebatch", [False, True])
def test_states_of_all_ranks_resume_exactly_on_other_layouts(request, shard_format, rebatch):
    urls = request.getfixturevalue(shard_format)

    def create_test_loader(rank, rank_count, worker_count, batch_size):
        dataset = open_shuffled(urls, rank=rank, world_size=rank_count).select(is_not_multiple_of_three)
        loader = create_loader(dataset, batch_size, num_workers=worker_count, tail="uneven")
        return loader.rebatch(batch_size, buffer=30) if rebatch else loader

    assert sorted(run_layouts(create_test_loader, LAYOUTS, all_states=True)) == [n for n in range(641) if n % 3]


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
def test_repeated_dataset_resumes_on_another_layout(request, shard_format):
    urls = request.getfixturevalue(shard_format)

    def create_test_loader(rank, rank_count, worker_count, batch_size):
        return create_loader(open_shuffled(urls, rank=rank, world_size=rank_count).repeat(2), batch_size, tail="uneven")

    layouts = [(4, 0, 8, 25), (3, 0, 5, 7), (2, 0, 16, None)]
    assert sorted(run_layouts(create_test_loader, layouts, all_states=True)) == sorted([*range(641)] * 2)


@pytest.mark.parametrize("resampled", [False, True])
def test_bounded_epoch_keeps_its_size_on_another_layout(indexed, resampled):
    def create_test_loader(rank, rank_count, worker_count, batch_size):
        return create_loader(
            open_shuffled(indexed, rank=rank, world_size=rank_count, resampled=resampled).with_epoch(120), batch_size
        )

    actual_labels = run_layouts(create_test_loader, [(4, 0, 8, 5), (2, 0, 8, None)], all_states=False)
    assert len(actual_labels) == 480
    assert resampled or len(set(actual_labels)) == 480


def test_global_batches_are_the_same_on_any_layout_also_after_a_resume(indexed):
    def read_global_batches(rank_count, worker_count, state=None):
        loaders = [
            create_loader(
                open_seeded(indexed, shardshuffle=True, rank=rank, world_size=rank_count).decode(),
                24 // rank_count,
                num_workers=worker_count,
            )
            for rank in range(rank_count)
        ]
        if state is not None:
            for loader in loaders:
                loader.load_state_dict(state)
        return [sorted(flatten(step)) for step in zip(*map(collect_batches, loaders))]

    expected = read_global_batches(1, 0)
    assert read_global_batches(2, 3) == read_global_batches(4, 0) == read_global_batches(3, 2) == expected
    first = create_loader(open_seeded(indexed, shardshuffle=True, rank=0, world_size=4).decode(), 6)
    for _ in zip(range(10), first):
        pass
    assert read_global_batches(3, 2, get_json_state(first)) == expected[10:]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": 4}, r"seeds \[3, None\].* has \[4, None\]"),
        ({"split": "shard"}, "its split is 'auto', and this dataset's is 'shard'"),
        ({"shardshuffle": False}, "its shardshuffle is True, and this dataset's is False"),
        ({"urls": slice(1, None)}, "its shard count is 7, and this dataset's is 6"),
    ],
)
def test_rejected_state_names_both_values(urls_by_format, options, expected):
    state, options = (
        get_state_after_steps(create_loader(open_shuffled(urls_by_format["unindexed"]))),
        {"seed": 3, **options},
    )
    dataset = (
        ss.WebDataset(urls_by_format["unindexed"][options.pop("urls", slice(None))], **options).shuffle(20).decode()
    )
    with pytest.raises(ss.StateError, match=expected):
        create_loader(dataset).load_state_dict(state)


def test_state_of_other_stages_is_rejected_and_names_both(urls_by_format):
    loader = create_loader(open_seeded(urls_by_format["unindexed"]).shuffle(30).decode())
    loader.load_state_dict(get_state_after_steps(create_loader(open_shuffled(urls_by_format["unindexed"]))))
    with pytest.raises(ss.StateError, match=r"saved with the stages .*shuffle\(20.* has .*shuffle\(30"):
        collect_batches(loader)


def test_threads_reject_a_stateful_stage(urls_by_format):
    dataset = open_shuffled(urls_by_format["unindexed"]).compose(SumPairs(), uses_rng=False)
    with pytest.raises(ValueError, match="would share the state"):
        list(create_loader(dataset, num_workers=2, worker_type="thread"))


def get_state_after_steps(loader, step_count=3):
    for _ in zip(range(step_count), loader):
        pass
    return get_json_state(loader)


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
def test_state_accepts_moved_shards_but_rejects_other_data_or_seed(urls_by_format, shard_format, tmp_path):
    urls = urls_by_format[shard_format]
    state = get_state_after_steps(create_loader(open_shuffled(urls)))
    expected = collect_batches(create_loader(open_shuffled(urls)))[3:]
    moved = create_loader(open_shuffled(shutil.copytree(urls[0].rpartition("/")[0], tmp_path / "moved")))
    moved.load_state_dict(state)
    assert collect_batches(moved) == expected
    other = write_shards(
        tmp_path, SIZES, indexed=shard_format == "indexed", sample_factory=lambda n: create_numbered_sample(n + 1)
    )
    with pytest.raises(ss.StateError, match="other data"):
        create_loader(open_shuffled(other)).load_state_dict(state)
    with pytest.raises(ss.StateError, match="seeds"):
        create_loader(ss.WebDataset(urls, seed=4).shuffle(20)).load_state_dict(state)
    with pytest.raises(ss.StateError, match="format version 3"):
        create_loader(open_shuffled(urls)).load_state_dict({**state, "version": 3})
    with pytest.raises(ss.StateError, match="damaged"):
        create_loader(open_shuffled(urls)).load_state_dict(
            {**state, "cursor": state["cursor"].replace('"step":3', '"step":4')}
        )


def test_layout_change_is_rejected_if_it_cannot_be_exact(urls_by_format):
    state = get_state_after_steps(PIPELINES["generator"](Shards(urls_by_format["indexed"])))
    with pytest.raises(ss.StateError, match="only by replay"):
        PIPELINES["generator"](Shards(urls_by_format["indexed"]), num_workers=2).load_state_dict(state)
    state = get_state_after_steps(
        create_loader(open_shuffled(urls_by_format["unindexed"], rank=0, world_size=2), tail="uneven")
    )
    with pytest.raises(ss.StateError, match="every rank's state_dict"):
        create_loader(open_shuffled(urls_by_format["unindexed"], rank=0, world_size=3), tail="uneven").load_state_dict(
            state
        )


def test_nondeterministic_pipeline_is_rejected_on_replay(urls_by_format):
    def filter_nondeterministically(samples):
        rng = random.Random(time.time_ns())
        return (sample for sample in samples if rng.random() < 0.5)

    loader = create_loader(open_shuffled(urls_by_format["indexed"]).compose(filter_nondeterministically))
    loader.load_state_dict(get_state_after_steps(loader))
    with pytest.raises(ss.StateError, match="does not repeat itself"):
        collect_batches(loader)


def test_late_resume_reads_only_remaining_samples_and_state_is_small(indexed):
    first = create_loader(open_shuffled(indexed), 4)
    state = get_state_after_steps(first, 152)
    loader = create_loader(open_shuffled(indexed), 4)
    loader.load_state_dict(state)
    assert len(flatten(collect_batches(loader))) == loader.stats().samples == 641 - 152 * 4
    assert len(str(state)) < 1000


@pytest.mark.parametrize("sets_epoch_first", [False, True])
def test_peek_after_the_last_step_does_not_repeat_the_epoch(indexed, sets_epoch_first):
    first, loader = create_loader(open_shuffled(indexed)), create_loader(open_shuffled(indexed))
    loader.load_state_dict(get_state_after_steps(first, len(first)))
    if sets_epoch_first:
        loader.set_epoch(0)
    assert next(iter(loader), None) is None
    step_counts = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        step_counts.append(len(list(loader)))
    assert step_counts == [0, len(first)]


def test_peek_and_set_epoch_keep_a_loaded_state(indexed):
    first = create_loader(open_shuffled(indexed))
    first.set_epoch(5)
    expected, state = collect_batches(first)[3:], get_state_after_steps(first)
    loader = create_loader(open_shuffled(indexed))
    loader.load_state_dict(state)
    assert get_json_state(loader) == state
    next(iter(loader))
    batches = iter(loader)
    loader.set_epoch(5)
    assert collect_batches(batches) == expected
    assert len(collect_batches(loader)) == len(expected) + 3
