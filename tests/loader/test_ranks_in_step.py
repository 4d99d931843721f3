import json
import os
import time

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import streamshard as ss
from tests.loader.resuming import check_resumes_at_every_step, get_json_state
from tests.ranks import gather_from_ranks, iterate_with_all_reduce, run_ranks
from tests.shards import collect_batches, flatten, get_labels, write_shards

SIZES = (300, 41, 90, 12)
EXPECTED_LABELS = [n for n in range(443) if n >= 300 or n % 4 == 0]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("uneven"), SIZES, indexed=False)


def is_selected(sample):
    """Drop three quarters of the first shard, so that the ranks' sample counts differ."""
    return sample["cls"] >= 300 or sample["cls"] % 4 == 0


def create_dataset(urls, **options):
    return ss.WebDataset(urls, **options).shuffle(30).decode().select(is_selected)


def create_loader(urls, batch_size=8, **options):
    return ss.WebLoader(create_dataset(urls), batch_size=batch_size, **{"sync_timeout": 60, **options})


def get_length(sample):
    return sample["cls"] % 9 + 1


def collate_labels(samples):
    return {"cls": [sample["cls"] for sample in samples]}


def yield_unchanged(samples):
    yield from samples


def create_exact_loaders(urls):
    list_style = ss.DataPipeline(
        ss.SimpleShardList(urls),
        ss.shuffle(10),
        yield_unchanged,
        ss.split_by_node,
        ss.split_by_worker,
        ss.tarfile_to_samples(),
        ss.decode(),
        ss.select(is_selected),
        ss.batched(8),
    )
    return {
        "in process": create_loader(urls),
        "workers": create_loader(urls, num_workers=2, persistent_workers=True),
        "batches of two": create_loader(urls, 2),
        "one large batch": create_loader(urls, 500),
        "custom collation": create_loader(urls, collate_fn=collate_labels),
        "rebatched": create_loader(urls, num_workers=2).rebatch(16, buffer=40),
        "stages after the loader": create_loader(urls).unbatched().compose(yield_unchanged).batched(5),
        "one shard": ss.WebLoader(create_dataset(urls[:1], split="shard"), batch_size=4),
        "list style": ss.WebLoader(list_style, batch_size=None),
        "buckets": ss.WebLoader(
            create_dataset(urls).bucketed(40, get_length, collate_labels, pool=25), batch_size=None
        ),
        "mixed": ss.WebLoader(
            ss.RandomMix([create_dataset(urls[:2]), create_dataset(urls[2:])], longest=True), batch_size=8
        ),
    }


def run_exact(urls):
    return {
        name: [collect_batches(iterate_with_all_reduce(loader)) for _ in range(2)]
        for name, loader in create_exact_loaders(urls).items()
    }


def test_ranks_take_equal_steps_and_yield_each_selected_sample_once(urls):
    results = run_ranks(3, run_exact, urls)
    for name in results[0]:
        for epoch in range(2):
            steps_by_rank = [result[name][epoch] for result in results]
            assert len(set(map(len, steps_by_rank))) == 1, name
            assert all(flatten(steps_by_rank)), name
            expected = EXPECTED_LABELS[:75] if name == "one shard" else EXPECTED_LABELS
            assert sorted(flatten(flatten(steps_by_rank))) == expected, name
    assert len(results[0]["in process"][0]) == -(-len(EXPECTED_LABELS) // 24)
    assert all(len(b) * max(n % 9 + 1 for n in b) <= 40 for result in results for b in flatten(result["buckets"]))


def run_tails(urls):
    padded = create_loader(urls, tail="pad")
    singles = ss.WebLoader(create_dataset(urls), batch_size=None, tail="pad")
    with pytest.raises(ss.RankError, match=r'"pad".*"drop".*"uneven"'):
        next(iter(ss.WebLoader(create_dataset(urls), batch_size=None)))
    with pytest.raises(ss.RankError, match=r'"pad".*"drop".*"uneven"'):
        collect_batches(ss.WebLoader(create_dataset(urls).select(lambda sample: sample["cls"] < 5), batch_size=4))
    with pytest.raises(ss.ShardError, match=r"no batch to give.*'cls', 'json', 'txt'"):
        collect_batches(ss.WebLoader(create_dataset(urls).select(lambda sample: "png" in sample), batch_size=4))
    return {
        "drop": collect_batches(iterate_with_all_reduce(create_loader(urls, tail="drop"))),
        "drop_last": collect_batches(iterate_with_all_reduce(create_loader(urls, drop_last=True, num_workers=2))),
        "partial": collect_batches(
            iterate_with_all_reduce(ss.WebLoader(create_dataset(urls).batched(8, partial=False), batch_size=None))
        ),
        "pad": [(get_labels(batch), batch["__pad__"].tolist()) for batch in iterate_with_all_reduce(padded)],
        "pad singles": [([sample["cls"]], singles.padding.tolist()) for sample in iterate_with_all_reduce(singles)],
        "uneven": collect_batches(create_loader(urls, tail="uneven")),
    }


def test_drop_pad_and_uneven_tails(urls):
    results = run_ranks(3, run_tails, urls)
    for name in ("drop", "drop_last", "partial"):
        expected_sizes = [8] * (len(EXPECTED_LABELS) // 24)
        assert [[len(batch) for batch in result[name]] for result in results] == [expected_sizes] * 3
        actual_labels = flatten(flatten(result[name] for result in results))
        assert len(set(actual_labels)) == len(actual_labels)
    for name, size in (("pad", 8), ("pad singles", 1)):
        expected_sizes = [size] * -(-len(EXPECTED_LABELS) // (3 * size))
        assert [[len(batch) for batch, _ in result[name]] for result in results] == [expected_sizes] * 3
        pairs = flatten(zip(batch, padding) for result in results for batch, padding in result[name])
        assert sorted(label for label, is_padding in pairs if not is_padding) == EXPECTED_LABELS
    assert sorted(flatten(flatten(result["uneven"] for result in results))) == EXPECTED_LABELS
    assert len({len(result["uneven"]) for result in results}) > 1


def run_peeks_and_breaks(urls):
    rank, loader = dist.get_rank(), create_loader(urls, 4)
    if rank == 1:
        next(iter(loader))
    dist.barrier()
    after_peek = collect_batches(iterate_with_all_reduce(loader))
    for _ in zip(range(6), iterate_with_all_reduce(loader)):
        pass
    after_break = collect_batches(iterate_with_all_reduce(loader))
    early_exit_steps = [get_labels(batch) for _, batch in zip(range(3 if rank == 0 else 1000), loader)]
    dist.barrier()
    after_leaving = collect_batches(iterate_with_all_reduce(loader))
    single_shard_loader = ss.WebLoader(create_dataset(urls[:1], split="shard"), batch_size=4)
    next(iter(single_shard_loader))
    return (
        after_peek,
        after_break,
        after_leaving,
        early_exit_steps,
        collect_batches(iterate_with_all_reduce(single_shard_loader)),
    )


def test_peek_and_early_exit_cause_no_hang_and_lose_no_sample(urls):
    results = run_ranks(3, run_peeks_and_breaks, urls)
    for epoch in range(3):
        assert sorted(flatten(flatten(result[epoch] for result in results))) == EXPECTED_LABELS
    early_exit_labels = flatten(flatten(result[3] for result in results))
    assert len(set(early_exit_labels)) == len(early_exit_labels) > 12
    assert sorted(flatten(flatten(result[4] for result in results))) == EXPECTED_LABELS[:75]


def run_resumes(urls):
    check_resumes_at_every_step(lambda: create_loader(urls), epochs=2)
    check_resumes_at_every_step(lambda: create_loader(urls, tail="pad").rebatch(10, buffer=30), epochs=1)
    check_resumes_at_every_step(
        lambda: create_loader(urls), epochs=1, transform_state=lambda state: gather_from_ranks(state)[0]
    )
    check_resumes_at_every_step(
        lambda: create_loader(urls, num_workers=2), epochs=1, stride=3, transform_state=gather_from_ranks
    )
    checkpoints = []
    for stop in range(1, 10):
        loader = create_loader(urls)
        checkpoints.append(
            (
                [get_labels(batch) for _, batch in zip(range(stop), iterate_with_all_reduce(loader))],
                get_json_state(loader),
            )
        )
    return checkpoints


def test_balanced_ranks_resume_at_every_step_and_after_layout_change(urls):
    for stop in zip(*run_ranks(3, run_resumes, urls)):
        loader = create_loader(urls, 5)
        loader.load_state_dict([state for _, state in stop])
        assert (
            sorted(flatten(flatten(actual_labels for actual_labels, _ in stop)) + flatten(collect_batches(loader)))
            == EXPECTED_LABELS
        )


def run_mismatched_configs(urls, indexed):
    rank, errors = dist.get_rank(), []
    by_epoch = ss.WebLoader(ss.WebDataset(indexed).shuffle(10).decode(), batch_size=8)
    by_epoch.set_epoch(rank)
    for loader in (by_epoch, ss.WebLoader(create_dataset(urls[rank:], seed=0), batch_size=8, sync_timeout=60)):
        try:
            for step, _ in enumerate(loader):
                if step == 0:
                    dist.barrier()
                    time.sleep(0.1 * rank)
                time.sleep(0.01)
        except ss.RankError as error:
            errors.append(str(error))
    return errors


def test_mismatched_epoch_or_data_raises_on_every_rank(urls, indexed):
    for errors in run_ranks(2, run_mismatched_configs, urls, indexed):
        assert len(errors) == 2
        assert all("The ranks disagree" in error for error in errors)
        assert "epoch 0" in errors[0] and "epoch 1" in errors[0]


def fail_on_rank_1(sample):
    return 1 / (dist.get_rank() - 1) and sample


def collate_with_lambda(samples):
    return {**collate_labels(samples), "later": lambda: None}


def count_batches_or_get_error(batches):
    try:
        return sum(1 for _ in batches)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def run_error_cases(urls, indexed):
    failing = ss.WebLoader(create_dataset(urls).map(fail_on_rank_1), batch_size=8, sync_timeout=60)
    unpicklable = ss.WebLoader(create_dataset(urls[:1], split="shard"), batch_size=8, collate_fn=collate_with_lambda)
    concurrent = create_loader(urls, 5)
    concurrent.set_epoch(0)
    results = [
        count_batches_or_get_error(failing),
        count_batches_or_get_error(unpicklable),
        count_batches_or_get_error(zip(concurrent, concurrent)),
    ]
    os.environ["LOCAL_WORLD_SIZE"] = str(dist.get_rank() + 1)
    uneven_nodes = ss.WebLoader(create_dataset(indexed, node_affinity=True), batch_size=8, sync_timeout=60)
    results.append(count_batches_or_get_error(uneven_nodes))
    dist.barrier()
    return results


def test_failures_during_balancing_raise_instead_of_hanging(urls, indexed):
    failing, unpicklable, concurrent, uneven_nodes = zip(*run_ranks(2, run_error_cases, urls, indexed))
    assert failing[0] > 0 and failing[1].startswith("ZeroDivisionError")
    assert any("cannot be pickled" in str(result) for result in unpicklable)
    assert any("Make a second WebLoader" in str(result) for result in concurrent)
    assert all("The ranks disagree" in result for result in uneven_nodes)


def run_on_rank_0_only(urls):
    message = None
    if dist.get_rank() == 0:
        with pytest.raises(ss.RankError) as caught:
            collect_batches(create_loader(urls, sync_timeout=0.5))
        message = str(caught.value)
    dist.barrier()
    return message


def test_timeout_error_names_the_missing_ranks(urls):
    assert "Rank 0 has waited 1 s for rank 1, 2 to reach step 0" in run_ranks(3, run_on_rank_0_only, urls)[0]


def run_on_a_mesh(urls, indexed):
    mesh, rank = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), dist.get_rank()
    with pytest.raises(ValueError, match="which are data-parallel"):
        ss.WebDataset(urls, mesh=init_device_mesh("cpu", (2, 2)))
    datasets = [
        create_dataset(indexed, mesh=mesh),
        create_dataset(urls, mesh=mesh["dp"]),
        create_dataset(urls, rank=rank // 2, world_size=2, mesh=mesh["tp"]),
    ]
    return [collect_batches(iterate_with_all_reduce(ss.WebLoader(dataset, batch_size=8))) for dataset in datasets]


def test_tensor_parallel_ranks_get_the_same_samples(urls, indexed):
    results = run_ranks(4, run_on_a_mesh, urls, indexed)
    assert results[0] == results[1] and results[2] == results[3]
    for case, expected in enumerate(
        [[n for n in range(641) if n >= 300 or n % 4 == 0], EXPECTED_LABELS, EXPECTED_LABELS]
    ):
        assert sorted(flatten(results[0][case] + results[2][case])) == expected


def run_with_counts(urls):
    loader = ss.WebLoader(ss.WebDataset(urls).shuffle(10).decode(), batch_size=16)
    return len(loader), collect_batches(iterate_with_all_reduce(loader))


def test_sidecar_counts_give_the_exact_length(tmp_path):
    urls = write_shards(tmp_path, SIZES, indexed=False)
    (tmp_path / "sizes.json").write_text(json.dumps(dict(zip(map(os.path.basename, urls), SIZES))))
    assert [(count, len(batches)) for count, batches in run_ranks(3, run_with_counts, urls)] == [(10, 10)] * 3
