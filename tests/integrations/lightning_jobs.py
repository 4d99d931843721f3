"""Runs in the launcher process."""

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader

import streamshard as ss
from streamshard.integrations.lightning import LoaderCheckpoint
from tests.integrations import jobs
from tests.ranks import run_ranks
from tests.shards import flatten, write_shards


class RecordingModule(lightning.LightningModule):
    def __init__(self, kill_step=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.kill_step = torch.nn.Embedding(600, 2), kill_step
        self.steps, self.validated = [], []

    def training_step(self, batch, _):
        if self.global_step == self.kill_step:
            jobs.kill_all_ranks()
        parts = batch if isinstance(batch, list) else [batch]
        tokens = torch.cat([part["npy" if "npy" in part else "cls"].ravel() for part in parts if part is not None])
        self.steps.append((self.current_epoch, tokens.tolist()))
        return self.embedding(tokens).mean(0).square().sum()

    def validation_step(self, batch, _):
        self.validated += self.trainer.val_dataloaders.gather(batch["cls"]).tolist()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def fit(loaders, directory, checkpoint_path=None, *, kill_step=None, interval=1, callbacks=(), **keywords):
    world_size, module = dist.get_world_size(), RecordingModule(kill_step)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world_size,
        strategy="ddp" if world_size > 1 else "auto",
        max_epochs=2,
        callbacks=[ModelCheckpoint(directory, "{step}", every_n_train_steps=interval, save_top_k=-1), *callbacks],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **keywords,
    )
    trainer.fit(module, *loaders, ckpt_path=checkpoint_path)
    return module


def create_loader(urls, batch_size=4, *, has_length, **keywords):
    dataset = ss.WebDataset(urls).shuffle(10).decode()
    return ss.WebLoader(dataset if has_length else dataset.select(bool), batch_size, **keywords)


def resume_at_every_step(directory, mode, has_length, limit):
    urls = []
    for name, sample_count in (("long", 20), ("short", 8)):
        (directory / name).mkdir()
        urls.append(write_shards(directory / name, [sample_count]))

    def run(name, checkpoint_path=None):
        loaders = [create_loader(shards, has_length=has_length) for shards in urls]
        combined = CombinedLoader(loaders, mode) if mode else loaders[0]
        interval = 100 if checkpoint_path else 1
        return fit([combined], directory / name, checkpoint_path, interval=interval, limit_train_batches=limit).steps

    expected = run("undisturbed")
    assert {epoch for epoch, _ in expected} == {0, 1}
    for step in range(1, len(expected) // 2 + 2):
        assert run("resumed", directory / f"undisturbed/step={step}.ckpt") == expected[step:], step


def check_resume_at_every_step(*args):
    run_ranks(1, resume_at_every_step, *args)


def train_on_packed_mix(directory, name, checkpoint_name, kill_step):
    path = checkpoint_name and directory / checkpoint_name / f"step={jobs.CHECKPOINT_STEP}.ckpt"
    loader = ss.WebLoader(jobs.create_packed_mix(directory), 3)
    module = fit(
        [loader],
        directory / name,
        path,
        kill_step=kill_step,
        interval=jobs.CHECKPOINT_STEP,
        callbacks=[LoaderCheckpoint()],
    )
    return jobs.list_weights(module), module.steps


def check_kill_and_restart(directory):
    jobs.check_kill_and_restart(train_on_packed_mix, directory)


def train_with_validation(urls, directory, checkpoint_path):
    def run(*callbacks):
        loaders = create_loader(urls, has_length=True), create_loader(urls, has_length=False, tail="pad")
        return fit(loaders, directory, checkpoint_path, callbacks=callbacks)

    if checkpoint_path is not None:
        with pytest.raises(ss.StateError, match="LoaderCheckpoint"):
            run()
    module = run(LoaderCheckpoint())
    return module.steps, module.validated


def check_epoch_length_after_layout_change(directory):
    urls, all_labels = write_shards(directory, [30, 15]), list(range(45))
    first = run_ranks(2, train_with_validation, urls, directory / "first", None)
    for world_size, step in ((1, 2), (3, 5), (1, 6)):
        path = directory / f"first/step={step}.ckpt"
        second = run_ranks(world_size, train_with_validation, urls, directory / f"from-{step}", path)
        steps = flatten(steps[:step] for steps, _ in first) + flatten(steps for steps, _ in second)
        for expected_epoch in range(2):
            assert sorted(flatten(labels for epoch, labels in steps if epoch == expected_epoch)) == all_labels, step
        # Each epoch that has a step left ends in a validation, in which Lightning reads ahead.
        assert sorted(second[0][1]) == sorted(all_labels * (1 if step == 6 else 2)), step


def run_fabric(urls, directory):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    loader, resumed = (create_loader(urls, has_length=False, device=fabric.device) for _ in range(2))
    batches = []
    for batch in loader:
        batches.append(batch["cls"].tolist())
        if len(batches) == 2:
            fabric.save(directory / "fabric.ckpt", {"loader": loader.gather_state_dict()})
    resumed.load_state_dict(fabric.load(directory / "fabric.ckpt")["loader"])
    assert [batch["cls"].tolist() for batch in resumed] == batches[2:] != []
    return flatten(batches)


def check_fabric(directory):
    assert sorted(flatten(run_ranks(2, run_fabric, write_shards(directory, [30, 15]), directory))) == list(range(45))
