"""What the tests that kill and restart a job share, under any framework."""

import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

import streamshard as ss
from tests.ranks import run_ranks
from tests.shards import flatten

ROW_LENGTH = 8
KILL_STEP = 5
CHECKPOINT_STEP = 3


def write_documents(directory):
    """Write two sources in which the tokens from 1 on occur once each, and return the last token."""
    token = 1
    for source, document_count in (("a", 50), ("b", 30)):
        with ss.ShardWriter(f"{directory}/{source}/%02d.tar", maxcount=12) as writer:
            for index in range(document_count):
                length = 2 + index * 7 % 9
                writer.write({"__key__": f"{source}{index}", "npy": np.arange(token, token + length)})
                token += length
    return token - 1


def create_packed_mix(directory):
    sources = [ss.WebDataset(f"{directory}/{source}/").shuffle(20).decode() for source in "ab"]
    return ss.RandomMix(sources, [0.6, 0.4], stop="all").packed(ROW_LENGTH, "npy")


def kill_all_ranks():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def check_kill_and_restart(train, directory):
    """`train(directory, name, checkpoint_name, kill_step)` runs two epochs, and returns weights and (epoch, tokens)."""
    all_tokens = list(range(1, write_documents(directory) + 1))
    undisturbed = run_ranks(2, train, directory, "undisturbed", None, None)
    with pytest.raises(EOFError):
        run_ranks(2, train, directory, "killed", None, KILL_STEP)

    restarted = run_ranks(2, train, directory, "restarted", "killed", None)
    assert [steps for _, steps in restarted] == [steps[CHECKPOINT_STEP:] for _, steps in undisturbed]
    assert restarted[0][0] == undisturbed[0][0]

    on_three_ranks = run_ranks(3, train, directory, "three", "killed", None)
    steps = flatten(steps[:CHECKPOINT_STEP] for _, steps in undisturbed) + flatten(steps for _, steps in on_three_ranks)
    for expected_epoch in range(2):
        tokens = flatten(tokens for epoch, tokens in steps if epoch == expected_epoch)
        assert sorted(token for token in tokens if token) == all_tokens


def list_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
