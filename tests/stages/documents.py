"""Shards of token sequences, in which each token identifies its document and its offset there."""

import json
from itertools import islice

import numpy as np

import streamshard as ss

MAX_DOCUMENT_LENGTH = 1000


def create_tokens(number, length):
    return np.arange(length) + number * MAX_DOCUMENT_LENGTH


def write_documents(directory, lengths, first_number=0):
    with ss.ShardWriter(f"{directory}/%02d.tar", maxcount=40) as writer:
        for number, length in enumerate(lengths, first_number):
            writer.write({"__key__": str(number), "npy": create_tokens(number, length), "cls": number})
    return f"{directory}/*.tar"


def get_tokens(batch):
    return np.asarray(batch["npy"])[np.asarray(batch["segments"]) > 0].tolist()


def read_on_layouts(create_loader, layouts, states=None):
    """Return the batches of one epoch that continues on each (rank count, worker count, step count), and the states."""
    batches = []
    for rank_count, worker_count, step_count in layouts:
        options = {"num_workers": worker_count, "worker_type": "thread", "tail": "uneven"}
        loaders = [create_loader(rank, rank_count, **options) for rank in range(rank_count)]
        for loader in loaders:
            if states is not None:
                loader.load_state_dict(states)
            loader.set_epoch(0)
            batches += islice(loader, step_count)
        states = [json.loads(json.dumps(loader.state_dict())) for loader in loaders]
    return batches, states
