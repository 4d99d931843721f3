import numpy as np
import pytest
import torch

import streamshard as ss
from tests.shards import collect_batches, flatten, write_shards


def create_label_sample(n):
    return {"__key__": f"{n:06d}", "cls": n}


def compute_neighbor_fraction(batches):
    """Return the fraction of samples whose batch contains another sample with a label within 20."""
    close_gaps = [np.diff(sorted(batch)) <= 20 for batch in batches]
    return np.concatenate([np.append(gaps, False) | np.append(False, gaps) for gaps in close_gaps]).mean()


def read_all_ranks(urls, rank_count, worker_count, buffer, add_stages=lambda loader: loader):
    datasets = (
        ss.WebDataset(urls, rank=rank, world_size=rank_count).shuffle(buffer).decode() for rank in range(rank_count)
    )
    return flatten(
        collect_batches(add_stages(ss.WebLoader(dataset, 10, num_workers=worker_count, tail="uneven")))
        for dataset in datasets
    )


def test_indexed_shards_mix_as_well_as_a_full_shuffle(tmp_path):
    batches = read_all_ranks(write_shards(tmp_path, [100] * 100, sample_factory=create_label_sample), 4, 4, 10_000)
    assert sorted(flatten(batches)) == list(range(10_000))
    assert compute_neighbor_fraction(batches) <= 1.3 * 0.036


def test_block_reads_mix_as_well_as_a_full_shuffle(tmp_path):
    batches = read_all_ranks(write_shards(tmp_path, [7000] * 10, sample_factory=create_label_sample), 2, 2, 1000)
    assert sorted(flatten(batches)) == list(range(70_000))
    shuffled_batches = np.random.default_rng(0).permutation(70_000).reshape(-1, 10)
    assert compute_neighbor_fraction(batches) <= 1.3 * compute_neighbor_fraction(shuffled_batches)


def test_rebatch_improves_mixing_of_unindexed_shards(tmp_path):
    urls = write_shards(tmp_path, [100] * 100, indexed=False, sample_factory=create_label_sample)
    before = read_all_ranks(urls, 4, 4, 10_000)
    after = read_all_ranks(urls, 4, 4, 10_000, lambda loader: loader.rebatch(10, buffer=1000))
    assert sorted(flatten(after)) == sorted(flatten(before)) == list(range(10_000))
    assert compute_neighbor_fraction(after) < 0.5 * compute_neighbor_fraction(before)


def test_accuracy_on_class_sorted_shards_matches_a_full_shuffle(tmp_path):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(40, 32)) * 0.6
    classes = np.repeat(np.arange(40), 1000)
    inputs, test_inputs = (torch.tensor(centers[classes] + rng.normal(size=(40_000, 32))).float() for _ in range(2))
    targets = torch.tensor(classes)

    def train_and_evaluate(batches):
        weights = torch.zeros(32, 40)
        for batch in map(torch.as_tensor, batches):
            errors = (inputs[batch] @ weights).softmax(1) - torch.nn.functional.one_hot(targets[batch], 40)
            weights -= 0.3 * inputs[batch].T @ errors / len(batch)
        return ((test_inputs @ weights).argmax(1) == targets).float().mean().item()

    dataset = (
        ss.WebDataset(write_shards(tmp_path, [1000] * 40, sample_factory=create_label_sample)).shuffle(1000).decode()
    )
    full_shuffle_accuracy = train_and_evaluate(rng.permutation(40_000).reshape(-1, 64))
    assert train_and_evaluate(np.arange(40_000).reshape(-1, 64)) < full_shuffle_accuracy - 0.1
    accuracy = train_and_evaluate(collect_batches(ss.WebLoader(dataset, 64, num_workers=2)))
    assert accuracy == pytest.approx(full_shuffle_accuracy, abs=0.01)
