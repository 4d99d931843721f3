"""The training script in docs/distributed.md resumes on two ranks."""

import os
from unittest.mock import patch

import torch.distributed as dist
from torch.nn.functional import cross_entropy

from tests.ranks import find_free_port, run_ranks
from tests.test_docs import CODE_BLOCK, ROOT

PAGE_TEXT = (ROOT / "docs" / "distributed.md").read_text()
WRITING_CODE, TRAINING_CODE, *_ = (code for _, code in CODE_BLOCK.findall(PAGE_TEXT))


class Interruption(Exception):
    pass


def run_script(directory, port, max_step_count=None):
    """Run the script until it ends or has taken `max_step_count` steps. Return its step count and its weights."""
    os.chdir(directory)
    os.environ["MASTER_PORT"] = str(port)
    losses, namespace = [], {}

    def compute_loss(outputs, labels):
        if len(losses) == max_step_count:
            raise Interruption
        losses.append(cross_entropy(outputs, labels))
        return losses[-1]

    try:
        with patch("torch.nn.functional.cross_entropy", compute_loss):
            exec(TRAINING_CODE, namespace)
    except Interruption:
        dist.destroy_process_group()
    return len(losses), namespace["model"].module.weight.tolist()


def run_three_jobs(reference_directory, directory, ports):
    dist.barrier()
    dist.destroy_process_group()  # The script creates its own.
    jobs = [(reference_directory, ports[0]), (directory, ports[1], 23), (directory, ports[2])]
    return [run_script(*job) for job in jobs]


def test_interrupted_job_reaches_the_weights_of_an_uninterrupted_job(tmp_path, monkeypatch):
    directories = [tmp_path / "reference", tmp_path / "interrupted"]
    for directory in directories:
        directory.mkdir()
        monkeypatch.chdir(directory)
        exec(WRITING_CODE, {})

    for reference, interrupted, resumed in run_ranks(
        2, run_three_jobs, *directories, [find_free_port() for _ in range(3)]
    ):
        # An epoch has 16 steps, so the last checkpoint before step 23 is after step 5 of the second epoch.
        assert (reference[0], interrupted[0], resumed[0]) == (48, 23, 48 - 21)
        assert resumed[1] == reference[1] != interrupted[1]
