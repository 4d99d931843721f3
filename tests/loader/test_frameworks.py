import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader

import streamshard as ss
from tests.loader import training_job
from tests.ranks import find_free_port, iterate_with_all_reduce, run_ranks
from tests.shards import collect_batches, flatten, get_labels, write_shards

SIZES = (40, 7, 0, 33, 18)
ALL = list(range(sum(SIZES)))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {kind: write_shards(tmp_path_factory.mktemp(kind), SIZES, indexed=kind == "indexed") for kind in KINDS}


KINDS = ("indexed", "unindexed")


def dataset(urls):
    return ss.WebDataset(urls).shuffle(20).decode().to_tuple("cls")


def fit(urls, folder, checkpoint=None):
    """Train for three epochs, saving after each step and epoch. Returns (epoch, samples) for each step."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen, self.validated = torch.nn.Linear(1, 1), [], []

        def training_step(self, batch, _):
            self.seen.append((self.current_epoch, get_labels(batch)))
            return self.layer(batch[0].float()[:, None]).mean()

        def validation_step(self, batch, _):
            if not self.trainer.sanity_checking:
                self.validated += [(self.current_epoch, n) for n in get_labels(batch)]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    saving = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", every_n_epochs=1, save_top_k=-1),
        ModelCheckpoint(
            folder, "validated-{epoch}", every_n_epochs=1, save_top_k=-1, save_on_train_epoch_end=False, monitor="step"
        ),
    ]
    model, ranks = Model(), dist.get_world_size()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=3,
        callbacks=[] if checkpoint else saving,
        enable_checkpointing=not checkpoint,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    train, validation = (ss.WebLoader(dataset(urls), batch_size=24 // ranks) for _ in range(2))
    trainer.fit(model, train, validation, ckpt_path=checkpoint and f"{folder}/{checkpoint}.ckpt")
    return model.seen, model.validated


def run_lightning(data, folder):
    results = {}
    for kind, urls in data.items():
        whole, _ = results[kind] = fit(urls, f"{folder}/{kind}")
        assert len(whole) == 15
        for checkpoint, done in {"step=2": 2, "step=5": 5, "step=9": 9, "epoch=0": 5, "validated-epoch=1": 10}.items():
            assert fit(urls, f"{folder}/{kind}", checkpoint)[0] == whole[done:], (kind, checkpoint)
    return results


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_lightning_fits_validates_and_resumes(data, tmp_path, ranks):
    results = run_ranks(ranks, run_lightning, data, str(tmp_path))
    for kind in KINDS:
        trained, validated = (flatten(result[kind][part] for result in results) for part in range(2))
        orders = [flatten(batch for at, batch in trained if at == epoch) for epoch in range(3)]
        assert all(sorted(order) == ALL for order in orders) and orders[0] != orders[1] != orders[2]
        assert sorted(validated) == [(epoch, n) for epoch in range(3) for n in ALL]


def run_accelerate(data, folder):
    from accelerate import Accelerator

    results = []
    for urls in data.values():
        accelerator = Accelerator(cpu=True)
        loader, resumed = (accelerator.prepare(ss.WebLoader(dataset(urls), batch_size=8)) for _ in range(2))
        accelerator.register_for_checkpointing(loader)
        results.append([])
        for batch in iterate_with_all_reduce(loader):
            results[-1].append(get_labels(batch))
            if len(results[-1]) == 3:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
        accelerator = Accelerator(cpu=True)
        accelerator.register_for_checkpointing(resumed)
        accelerator.load_state(folder)
        assert collect_batches(iterate_with_all_reduce(resumed)) == results[-1][3:]
    return results


def test_accelerate_passes_the_loader_through_and_restores_its_state(data, tmp_path):
    for ranks in zip(*run_ranks(2, run_accelerate, data, str(tmp_path))):
        assert sorted(flatten(flatten(ranks))) == ALL


def run_distributed_checkpoint(data, folder):
    for kind, urls in data.items():
        loader, resumed = (ss.WebLoader(dataset(urls), batch_size=8, num_workers=2) for _ in range(2))
        loader.set_epoch(2)
        batches = []
        for batch in iterate_with_all_reduce(loader):
            batches.append(get_labels(batch))
            if len(batches) == 3:
                dcp.save({"loader": loader}, checkpoint_id=f"{folder}/{kind}")
        dcp.load({"loader": resumed}, checkpoint_id=f"{folder}/{kind}")
        assert collect_batches(iterate_with_all_reduce(resumed)) == batches[3:] != []
        if kind == "indexed":
            seen = flatten(batches[:3])
    return seen


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints_resume_on_this_layout_and_another(data, tmp_path):
    seen = flatten(run_ranks(2, run_distributed_checkpoint, data, str(tmp_path)))
    loader = ss.WebLoader(dataset(data["indexed"]), batch_size=5)
    dcp.load({"loader": loader}, checkpoint_id=tmp_path / "indexed")
    assert sorted(seen + flatten(collect_batches(loader))) == ALL


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stateful_dataloader_resumes(data, kind, workers, persistent):
    def make(workers=workers):
        return StatefulDataLoader(dataset(data[kind]), 16, num_workers=workers, persistent_workers=persistent)

    loader, batches, states = make(), [], []
    for epoch in range(3):
        for batch in loader:
            batches.append((epoch, get_labels(batch)))
            states.append(loader.state_dict())
    per_epoch = len(batches) // 3
    for done in (1, per_epoch - 1, per_epoch, per_epoch + 2):
        resumed, epoch = make(), batches[done - 1][0]
        resumed.load_state_dict(states[done - 1])
        rest = collect_batches(resumed) + collect_batches(resumed)
        assert rest[: (epoch + 2) * per_epoch - done] == [batch for at, batch in batches[done:] if at <= epoch + 1]


def kill_torchrun(urls, folder, step):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={find_free_port()}", training_job.__file__, str(folder)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PAUSE_AT": str(step)}
    with subprocess.Popen([*command, *urls], stdout=subprocess.PIPE, text=True, env=environment) as job:
        assert job.stdout.readline().strip() == "paused"
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.send_signal(signal.SIGKILL)


def train_each(folders, urls):
    for folder in folders:
        training_job.train(folder, urls)


@pytest.mark.slow
def test_a_job_that_is_killed_and_restarted_ends_with_the_same_weights(data, tmp_path_factory):
    killed, whole = tmp_path_factory.mktemp("killed"), tmp_path_factory.mktemp("whole")
    kill_torchrun(data["unindexed"], killed, step=11)
    assert torch.load(killed / "checkpoint.pt")["step"] == 9
    run_ranks(2, train_each, [killed, whole], data["unindexed"])
    torch.testing.assert_close(torch.load(killed / "weights.pt"), torch.load(whole / "weights.pt"), rtol=0, atol=0)
