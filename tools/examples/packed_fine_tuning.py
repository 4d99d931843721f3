"""Fine-tune a small transformer on packed rows, and check that they give the loss of the unpacked documents."""

import tempfile

import numpy as np
import torch
from torch import nn

import streamshard as ss

VOCABULARY_SIZE, ROW_LENGTH, WIDTH, HEAD_COUNT = 20, 64, 32, 2
IGNORED_LABEL = -100


def write_shards(directory: str) -> None:
    """Each document is a prompt, which is not trained on, and a response that counts on from its last token."""
    rng = np.random.default_rng(0)
    with ss.ShardWriter(f"{directory}/%02d.tar", maxcount=100) as writer:
        for number in range(200):
            prompt = rng.integers(VOCABULARY_SIZE, size=rng.integers(1, 12))
            response = (prompt[-1] + np.arange(1, rng.integers(2, 20))) % VOCABULARY_SIZE
            tokens, labels = np.append(prompt, response), np.append(np.full_like(prompt, IGNORED_LABEL), response)
            writer.write({"__key__": f"{number:04d}", "tokens.npy": tokens, "labels.npy": labels})


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.position_embedding = nn.Embedding(ROW_LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEAD_COUNT, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return the summed loss. A token attends only to the earlier tokens of its segment."""
        segments, position_ids = batch["segments"], batch["position_ids"]
        is_visible = (segments[:, :, None] == segments[:, None, :]).tril()
        states = self.token_embedding(batch["tokens"]) + self.position_embedding(position_ids)
        logits = self.head(self.layer(states, ~is_visible.repeat_interleave(HEAD_COUNT, 0)))
        # The first token of a document is not predicted from the document before it.
        labels = batch["labels"].masked_fill(position_ids == 0, IGNORED_LABEL)
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def create_single_batch(document: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    tokens, labels = (torch.tensor(document[name])[None] for name in ("tokens", "labels"))
    position_ids = torch.arange(tokens.shape[1])[None]
    return {"tokens": tokens, "labels": labels, "segments": torch.ones_like(tokens), "position_ids": position_ids}


def main(directory: str) -> tuple[float, float, float]:
    """Return the loss before training, and after it on packed rows and on single documents."""
    write_shards(directory)
    documents = (
        ss.WebDataset(f"{directory}/*.tar").shuffle(200).decode().rename(tokens="tokens.npy", labels="labels.npy")
    )
    rows = documents.packed(
        ROW_LENGTH, "tokens", strategy="best_fit", parallel={"labels": IGNORED_LABEL}, positions=True, overlong="error"
    )
    loader = ss.WebLoader(rows, batch_size=4)

    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    initial_loss = sum(model(batch).item() for batch in loader)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()

    packed_loss = sum(model(batch).item() for batch in loader)
    unpacked_loss = sum(model(create_single_batch(document)).item() for document in documents)
    print(f"loss before training {initial_loss:.3f}, packed {packed_loss:.3f}, unpacked {unpacked_loss:.3f}")
    return initial_loss, packed_loss, unpacked_loss


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(temporary_directory)
