"""The Lightning callback. Importing this module imports `lightning`."""

from math import inf
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage

from streamshard.distributed.collectives import gather_states
from streamshard.integrations.lightning_caller import get_length, is_loader_state


class LoaderCheckpoint(Callback):
    """Stores all ranks' loader states in each checkpoint, so that training resumes directly and on any world size.

        trainer = lightning.Trainer(callbacks=[LoaderCheckpoint()])

    Without it Lightning stores only the state of rank 0.
    """

    updates_epoch_length = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning passes each entry to `load_state_dict`, which also takes a list.
        states = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
        for index, state in enumerate(states):
            if is_loader_state(state):
                states[index] = gather_states(state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _update_epoch_length(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # `on_train_epoch_start` is skipped after a checkpoint at an epoch's last batch.
        if batch_idx == 0:
            _update_epoch_length(trainer)


def _update_epoch_length(trainer: Trainer) -> None:
    """Lightning measures its loaders once, but an epoch that changes its layout has a length of its own."""
    loop: Any = trainer.fit_loop
    if trainer.ckpt_path is None or loop.max_batches == inf:
        return
    combined_loader = loop._combined_loader
    # The list is shared with the iterator in progress.
    combined_loader.limits[:] = [
        _parse_num_batches(RunningStage.TRAINING, get_length(loader), trainer.limit_train_batches)
        for loader in combined_loader.flattened
    ]
    if (length := len(combined_loader)) == loop.max_batches:
        return
    loop.max_batches = loop._data_fetcher.length = length
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch not in (None, inf):
        trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))
