"""transformers' Trainer on a WebLoader. Importing this module imports `transformers`."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers import Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

from streamshard.datasets.data_pipeline import DataPipeline, is_plain_pipeline
from streamshard.distributed.collectives import gather_rows
from streamshard.errors import StateError
from streamshard.loader.web_loader import WebLoader
from streamshard.stages.batch import Batcher

_STATE_KEY = "streamshard"


class StreamingTrainerMixin:
    """Gives a `Trainer` rank-local reading, exact resume on any world size, and evaluation of each sample once.

        class StreamingSeq2SeqTrainer(StreamingTrainerMixin, Seq2SeqTrainer): ...

    `train_dataset` and `eval_dataset` may be streamshard datasets, which Trainer's batch size, collator and
    `dataloader_*` arguments then apply to, or `WebLoader`s, which are used as they are. Other datasets are unaffected.
    """

    args: Any
    state: Any
    train_dataset: Any
    compute_metrics: Any
    data_collator: Any
    _train_loader: WebLoader | None = None
    _resume_directory: str | None = None
    _resumed_epoch: _ResumedEpoch | None = None
    _evaluation: _Evaluation | None = None

    @property
    def _base(self) -> Any:
        """The Trainer class that follows the mixin."""
        return super()

    def _validate_args(self) -> None:
        # Trainer demands max_steps of a dataset without a length, though its loader may have one.
        dataset = self.train_dataset
        self.train_dataset = None if isinstance(dataset, DataPipeline) else dataset
        try:
            self._base._validate_args()
        finally:
            self.train_dataset = dataset

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, **keywords: Any) -> Any:
        if not isinstance(dataset, (DataPipeline, WebLoader)):
            return self._base._get_dataloader(dataset, description, batch_size, **keywords)
        if isinstance(dataset, WebLoader):
            loader = dataset
        else:
            loader = self._create_loader(dataset, description, batch_size, keywords.get("is_training", False))
        model_parallel_size = self._base.get_tp_size() * self._base.get_cp_size() * self._base.get_sp_size()
        expected_count = self.args.world_size // model_parallel_size
        if (rank_count := loader._create_context().layout.rank_count) != expected_count:
            raise ValueError(
                f"The dataset is split among {rank_count} ranks, and Trainer has {expected_count} data-parallel ranks. "
                'Leave out split="none", add split_by_node to a list-style pipeline, or under model parallelism pass '
                "the dataset mesh=, or rank= and world_size=."
            )
        return loader

    def _create_loader(self, dataset: DataPipeline, description: str, batch_size: int, is_training: bool) -> WebLoader:
        args = self.args
        settings = {
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers and is_training,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
        }
        if is_plain_pipeline(dataset) and any(isinstance(stage, Batcher) for stage in dataset._get_stages()):
            raise ValueError(
                "The dataset makes batches, which Trainer would batch again. Pass WebLoader(dataset, batch_size=None)."
            )
        # Batches of one sample cannot be split to equalize the ranks' steps.
        tail = "drop" if args.dataloader_drop_last else "pad" if batch_size == 1 else "exact"
        collator = self._base._get_collator_with_removed_columns(self.data_collator, description)
        return WebLoader(dataset, batch_size, collate_fn=collator, tail=tail, **settings)

    def _prepare_inputs(self, inputs: Any) -> Any:
        # Without remove_unused_columns, a batch still has `__key__` and `__url__`.
        inputs = self._base._prepare_inputs(inputs)
        for name in ("__key__", "__url__"):
            inputs.pop(name, None)
        return inputs

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: str | None = None, **keywords: Any) -> Any:
        self._resume_directory, self._resumed_epoch = resume_from_checkpoint, None
        try:
            return self._base._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **keywords)
        finally:
            if self._train_loader is not None:
                self._train_loader.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Load the loader's state. Trainer derives its position from the global step, which fits only one layout."""
        values = self._base.set_initial_training_values(args, dataloader)
        self._train_loader = dataloader if isinstance(dataloader, WebLoader) else None
        if self._train_loader is None or self._resume_directory is None or args.ignore_data_skip:
            return values
        state = TrainerState.load_from_json(str(Path(self._resume_directory, TRAINER_STATE_NAME)))
        if _STATE_KEY not in state.stateful_callbacks:
            raise StateError(
                f"{self._resume_directory} has no loader state, because a Trainer without StreamingTrainerMixin saved "
                "it. Pass ignore_data_skip=True to start its epoch again."
            )
        self._resumed_epoch = resumed = _ResumedEpoch(
            dataloader, state.stateful_callbacks[_STATE_KEY], state.global_step, args.gradient_accumulation_steps
        )
        epoch_count, updates_per_epoch, *other_values, max_steps = values
        if resumed.remaining_count is None:
            return values
        step_after_epoch = state.global_step + ceil(resumed.remaining_count / args.gradient_accumulation_steps)
        if args.max_steps > 0:
            epoch_count = resumed.epoch + 1 + max(ceil((max_steps - step_after_epoch) / updates_per_epoch), 0)
        else:
            later_count = ceil((args.num_train_epochs - resumed.epoch - 1) * updates_per_epoch)
            max_steps = max(step_after_epoch + later_count, state.global_step)
        return epoch_count, updates_per_epoch, *other_values, max_steps

    def _init_training_state(self, *args: Any, **keywords: Any) -> tuple[int, int]:
        position, resumed = self._base._init_training_state(*args, **keywords), self._resumed_epoch
        if resumed is None:
            return position
        if self.state.global_step >= self.state.max_steps:
            return self.state.num_train_epochs, 0
        return (resumed.epoch + 1, 0) if resumed.remaining_count == 0 else (resumed.epoch, resumed.batch_count)

    def _run_epoch(self, **keywords: Any) -> None:
        resumed = self._resumed_epoch
        if resumed is not None and resumed.epoch == keywords["epoch"] and resumed.remaining_count is not None:
            keywords["steps_in_epoch"] = step_count = resumed.batch_count + resumed.remaining_count
            keywords["num_update_steps_per_epoch"] = ceil(step_count / self.args.gradient_accumulation_steps)
        self._base._run_epoch(**keywords)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return a WebLoader unchanged: its state has been loaded."""
        is_loaded = isinstance(dataloader, WebLoader)
        return dataloader if is_loaded else self._base.get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, *args: Any, **keywords: Any) -> None:
        if self._train_loader is not None:
            # Trainer writes this dict last, so no complete checkpoint lacks it.
            self.state.stateful_callbacks[_STATE_KEY] = self._train_loader.gather_state_dict()
        self._base._save_checkpoint(*args, **keywords)

    def num_examples(self, dataloader: Any) -> int:
        """Return an upper bound for the samples of all ranks, which Trainer uses in its log."""
        if not isinstance(dataloader, WebLoader):
            return self._base.num_examples(dataloader)
        return len(dataloader) * (dataloader.batch_size or 1) * dataloader._create_context().layout.rank_count

    def evaluation_loop(self, dataloader: Any, *args: Any, **keywords: Any) -> Any:
        """Evaluate each sample once. Accelerate's gathering needs batches of one size on all ranks."""
        if not isinstance(dataloader, WebLoader):
            return self._base.evaluation_loop(dataloader, *args, **keywords)
        self._evaluation = evaluation = _Evaluation(dataloader)
        self.gather_function, compute_metrics = evaluation.gather, self.compute_metrics
        if self.args.batch_eval_metrics and compute_metrics is not None:
            self.compute_metrics = lambda prediction, compute_result: compute_metrics(
                prediction, compute_result=evaluation.is_last_batch
            )
        try:
            output = self._base.evaluation_loop(evaluation, *args, **keywords)
        finally:
            self._evaluation, self.compute_metrics = None, compute_metrics
        return output._replace(num_samples=evaluation.count_samples(self.args.device))

    def prediction_step(self, *args: Any, **keywords: Any) -> Any:
        """Run Trainer's step, and note whether it has returned a loss."""
        loss, logits, labels = self._base.prediction_step(*args, **keywords)
        if self._evaluation is not None:
            self._evaluation.expects_loss = loss is not None
        return loss, logits, labels


class StreamingTrainer(StreamingTrainerMixin, Trainer):
    """`transformers.Trainer` with `StreamingTrainerMixin`. It takes the same arguments."""


class _ResumedEpoch:
    """Loads `states` into `loader`, and describes the rest of their epoch in Trainer's terms."""

    def __init__(self, loader: WebLoader, states: list[dict[str, Any]], global_step: int, accumulation: int) -> None:
        loader.load_state_dict(states)
        self.epoch, step = states[0]["epoch"], states[0]["step"]
        loader.set_epoch(self.epoch)
        self.remaining_count = max(len(loader) - step, 0) if has_length(loader) else None
        self.batch_count = min(ceil(step / accumulation), global_step) * accumulation
        """The batches so far, as whole updates: the number of accumulation steps often changes with the world size."""


class _Evaluation:
    """One iteration over an evaluation loader, and the gathering of its results."""

    def __init__(self, loader: WebLoader) -> None:
        context = loader._create_context()
        self._loader, self._rank, self._rank_count = loader, context.reader.rank, context.layout.rank_count
        self._padding: torch.Tensor | None = None
        self._row_count = self._sample_count = 0
        self.expects_loss = self.is_last_batch = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # Every evaluation gets the same samples and random numbers, also after a resume.
        self._loader.set_epoch(0)
        steps = ((batch, self._loader.padding) for batch in self._loader)
        next_step = next(steps, None)
        while next_step is not None:
            (batch, self._padding), next_step = next_step, next(steps, None)
            self._row_count, self.is_last_batch = find_batch_size(batch) or 0, next_step is None
            self._sample_count += self._row_count - (0 if self._padding is None else int(self._padding.sum()))
            yield batch

    def gather(self, tensors: Any) -> Any:
        if self.expects_loss:
            # Trainer gathers the loss first, repeated for a full batch even if this one is short.
            tensors, self.expects_loss = tensors[:1].repeat(self._row_count), False
        return recursively_apply(gather_rows, tensors, self._padding, self._rank, self._rank_count)

    def count_samples(self, device: torch.device) -> int:
        counts = gather_rows(torch.tensor([self._sample_count], device=device), None, self._rank, self._rank_count)
        return int(counts.sum())
