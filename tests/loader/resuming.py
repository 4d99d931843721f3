"""The resume check that is applied to every kind of pipeline."""

import json

import numpy as np
import torch


def to_nested_lists(value):
    """Return a batch as nested lists, for comparison."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.tolist()
    if isinstance(value, dict):
        return {key: to_nested_lists(part) for key, part in value.items()}
    return [to_nested_lists(part) for part in value] if isinstance(value, (list, tuple)) else value


def get_json_state(loader):
    return json.loads(json.dumps(loader.state_dict()))


def record_epochs(loader, epochs):
    """Return the batches of `epochs` epochs, and the states at the start, after each batch and after each epoch."""
    batches, states = [], [(0, 0, get_json_state(loader))]
    for epoch in range(epochs):
        for batch in loader:
            batches.append((epoch, to_nested_lists(batch)))
            states.append((len(batches), epoch, get_json_state(loader)))
        states.append((len(batches), epoch + 1, get_json_state(loader)))
    return batches, states


def check_resumes_at_every_step(create_loader, epochs=2, stride=1, transform_state=lambda state: state):
    """Check that a new loader, given the state of any step, yields the remaining batches, also after a second resume.

    Only every `stride`-th state is tried. The last argument replaces a state before it is loaded, for example with
    that of another rank.
    """
    batches, states = record_epochs(create_loader(), epochs)
    assert len(batches) > epochs
    for step, epoch, state in states[::stride]:
        if epoch == epochs:
            continue
        loader = create_loader()
        loader.load_state_dict(transform_state(state))
        resumed, second_checkpoint = [], None
        for current_epoch in range(epoch, min(epoch + 2, epochs)):
            for batch in loader:
                resumed.append((current_epoch, to_nested_lists(batch)))
                if len(resumed) == 2:
                    second_checkpoint = current_epoch, get_json_state(loader)
        assert resumed == [entry for entry in batches[step:] if entry[0] < epoch + 2], f"resumed after step {step}"
        if second_checkpoint is not None:
            loader = create_loader()
            loader.load_state_dict(transform_state(second_checkpoint[1]))
            remaining = [(second_checkpoint[0], to_nested_lists(batch)) for batch in loader]
            assert remaining == [entry for entry in resumed[2:] if entry[0] == second_checkpoint[0]], (
                f"resumed twice from step {step}"
            )
    return batches
