"""Runs in the launcher process."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import streamshard as ss
from streamshard.integrations.transformers import StreamingTrainer
from tests.integrations import jobs
from tests.ranks import run_ranks
from tests.shards import flatten, write_shards


class LabelModel(torch.nn.Module):
    """The loss is the mean label, and the logits are the labels."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids, labels):
        return {"loss": labels.float().mean() + 0 * self.weight.sum(), "logits": input_ids}


class StepRecorder(TrainerCallback):
    def __init__(self, model, kill_step=None):
        self.steps, self.epoch, self.kill_step = [], None, kill_step
        model.register_forward_pre_hook(self.record_step, with_kwargs=True)

    def record_step(self, model, args, inputs):
        if model.training:
            self.steps.append(inputs["input_ids"].ravel().tolist())

    def on_step_begin(self, args, state, control, **keywords):
        if state.global_step == self.kill_step:
            jobs.kill_all_ranks()

    def on_substep_end(self, args, state, control, train_dataloader=None, **keywords):
        epoch = train_dataloader.state_dict()["epoch"] if isinstance(train_dataloader, ss.WebLoader) else None
        self.steps[-1] = epoch, self.steps[-1]

    on_step_end = on_substep_end


def create_arguments(directory, **keywords):
    defaults = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    return TrainingArguments(str(directory), ddp_find_unused_parameters=False, **defaults | keywords)


def create_dataset(urls, **keywords):
    dataset = ss.WebDataset(urls, **keywords).shuffle(10).decode()
    return dataset.map(lambda sample: {"input_ids": [sample["cls"]], "labels": sample["cls"]})


def train_stock_trainer(urls, directory):
    results = []
    for dispatches, worker_count in ((True, 0), (False, 0), (True, 1), (False, 2)):
        model = LabelModel()
        recorder = StepRecorder(model)
        arguments = create_arguments(
            directory,
            max_steps=12,
            per_device_train_batch_size=4,
            save_strategy="no",
            dataloader_num_workers=worker_count,
            accelerator_config={"dispatch_batches": dispatches},
        )
        Trainer(model, arguments, train_dataset=create_dataset(urls), callbacks=[recorder]).train()
        results.append([labels for _, labels in recorder.steps])
    return results


def check_stock_trainer(directory):
    for ranks in zip(*run_ranks(2, train_stock_trainer, write_shards(directory, [30, 18]), directory)):
        first, second = (flatten(flatten(steps[start : start + 6] for steps in ranks)) for start in (0, 6))
        assert sorted(first) == sorted(second) == list(range(48))
        assert first != second


def evaluate(urls, directory):
    for batch_size, is_batched in ((4, False), (1, False), (4, True)):
        predictions = []

        def compute_metrics(prediction, compute_result=True, predictions=predictions):
            predictions += prediction.predictions.ravel().tolist()
            return {"count": len(predictions)} if compute_result else None

        arguments = create_arguments(directory, per_device_eval_batch_size=batch_size, batch_eval_metrics=is_batched)
        trainer = StreamingTrainer(LabelModel(), arguments, compute_metrics=compute_metrics)
        metrics = trainer.evaluate(create_dataset(urls))
        assert sorted(predictions) == list(range(17))
        assert (metrics["eval_count"], metrics["eval_loss"]) == (17, pytest.approx(8))
    with pytest.raises(ValueError, match="split among 1 ranks"):
        trainer.evaluate(create_dataset(urls, split="none"))


def check_evaluation(directory):
    run_ranks(2, evaluate, write_shards(directory, [10, 7]), directory)


def train_with_length(urls, directory, checkpoint_path, accumulation):
    model = LabelModel()
    recorder = StepRecorder(model)
    arguments = create_arguments(
        directory,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=accumulation,
        save_steps=1,
    )
    trainer = StreamingTrainer(model, arguments, train_dataset=create_dataset(urls), callbacks=[recorder])
    trainer.train(checkpoint_path)
    assert trainer.state.global_step == trainer.state.max_steps
    return recorder.steps


def check_epoch_length_after_layout_change(directory):
    urls = write_shards(directory, [30, 15])
    first = run_ranks(2, train_with_length, urls, directory / "first", None, 1)
    for world_size, accumulation, step in ((3, 1, 5), (1, 2, 3), (1, 1, 6), (1, 3, 8)):
        path = str(directory / f"first/checkpoint-{step}")
        second = run_ranks(world_size, train_with_length, urls, directory / f"from-{step}", path, accumulation)
        steps = flatten(steps[:step] for steps in first) + flatten(second)
        for expected_epoch in range(2):
            assert sorted(flatten(labels for epoch, labels in steps if epoch == expected_epoch)) == list(range(45)), (
                step
            )


class StopAfterTwoEpochs(TrainerCallback):
    def on_epoch_end(self, args, state, control, train_dataloader=None, **keywords):
        control.should_training_stop = train_dataloader.state_dict()["epoch"] == 1


def train_on_packed_mix(directory, name, checkpoint_name, kill_step):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=600, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    recorder = StepRecorder(model, kill_step)
    dataset = jobs.create_packed_mix(directory).map(lambda row: {"input_ids": row["npy"], "labels": row["npy"]})
    arguments = create_arguments(
        directory / name, max_steps=100, per_device_train_batch_size=3, save_steps=jobs.CHECKPOINT_STEP
    )
    trainer = StreamingTrainer(model, arguments, train_dataset=dataset, callbacks=[recorder, StopAfterTwoEpochs()])
    trainer.train(checkpoint_name and str(directory / checkpoint_name / f"checkpoint-{jobs.CHECKPOINT_STEP}"))
    return jobs.list_weights(model), recorder.steps


def check_kill_and_restart(directory):
    jobs.check_kill_and_restart(train_on_packed_mix, directory)


def check_example(directory):
    path = Path(__file__).parents[2] / "tools/examples/trainer_language_model.py"
    ((loss, resumed_loss),) = run_ranks(1, run_example, str(path), str(directory))
    assert loss == resumed_loss < 0.5


def run_example(path, directory):
    return runpy.run_path(path)["main"](directory)
