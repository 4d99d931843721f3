"""Train a small GPT-2 with transformers' Trainer on a mixed and packed stream, and resume it from a checkpoint."""

import random
import tempfile

import numpy as np
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed

import streamshard as ss
from streamshard.integrations.transformers import StreamingTrainer

ROW_LENGTH = 32
FIRST_TOKENS = {"prose": 1, "code": 11}
"""Each source has ten tokens, and a document cycles through them."""


def write_shards(data_directory: str) -> None:
    rng = random.Random(0)
    for source, first_token in FIRST_TOKENS.items():
        for split, document_count in (("train", 300), ("test", 20)):
            with ss.ShardWriter(f"{data_directory}/{source}-{split}-%02d.tar", maxcount=100) as writer:
                for index in range(document_count):
                    tokens = (rng.randrange(10) + np.arange(rng.randint(20, 60))) % 10 + first_token
                    writer.write({"__key__": f"{index:04d}", "npy": tokens})


def add_labels(row: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Neither padding nor a document's first token is predicted."""
    is_ignored = (row["segments"] == 0) | (row["position_ids"] == 0)
    return {"input_ids": row["npy"], "labels": np.where(is_ignored, -100, row["npy"])}


def create_dataset(data_directory: str, split: str, stop: str) -> ss.DataPipeline:
    sources = [ss.WebDataset(f"{data_directory}/{name}-{split}-*.tar").shuffle(1000).decode() for name in FIRST_TOKENS]
    return ss.RandomMix(sources, [0.7, 0.3], stop=stop).packed(ROW_LENGTH, "npy", positions=True).map(add_labels)


def train(directory: str, checkpoint_directory: str | None) -> float:
    """Return the loss on held-out documents."""
    set_seed(0)
    config = GPT2Config(
        vocab_size=21, n_positions=ROW_LENGTH, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    arguments = TrainingArguments(
        f"{directory}/checkpoints",
        max_steps=60,
        save_steps=50,
        learning_rate=0.03,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = StreamingTrainer(
        GPT2LMHeadModel(config), arguments, train_dataset=create_dataset(directory, "train", stop="never")
    )
    trainer.train(resume_from_checkpoint=checkpoint_directory)
    return trainer.evaluate(create_dataset(directory, "test", stop="all"))["eval_loss"]


def main(directory: str) -> tuple[float, float]:
    write_shards(directory)
    loss, resumed_loss = train(directory, None), train(directory, f"{directory}/checkpoints/checkpoint-50")
    print(f"held-out loss: {loss:.4f}; after a resume from step 50: {resumed_loss:.4f}")
    return loss, resumed_loss


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(temporary_directory)
