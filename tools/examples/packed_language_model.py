"""Train a small language model on documents of uneven length, packed into rows of one length."""

import random
import tempfile

import torch
from torch import nn

import streamshard as ss

EOS_TOKEN = 256
WORDS = ["shard", "member", "field", "rank", "worker", "epoch", "batch", "loader"]


def write_shards(directory: str) -> None:
    """Write documents that cycle through WORDS, each with a random start and length."""
    rng = random.Random(0)
    for split, document_count in (("train", 600), ("test", 50)):
        with ss.ShardWriter(f"{directory}/{split}-%02d.tar", maxcount=100) as writer:
            for index in range(document_count):
                first = rng.randrange(len(WORDS))
                words = (WORDS[position % len(WORDS)] for position in range(first, first + rng.randint(2, 25)))
                writer.write({"__key__": f"{index:04d}", "txt": " ".join(words)})


def pack_rows(dataset: ss.DataPipeline) -> ss.DataPipeline:
    """Tokenize each text as its bytes, and pack the tokens into rows."""
    return dataset.rename(tokens="txt").map_dict(tokens=list).packed(33, "tokens", eos=EOS_TOKEN)


def main(directory: str) -> float:
    write_shards(directory)
    loader = ss.WebLoader(
        pack_rows(ss.WebDataset(f"{directory}/train-*.tar").shuffle(1000)), batch_size=32, num_workers=2
    )

    torch.manual_seed(0)
    model = nn.ModuleList(
        [nn.Embedding(EOS_TOKEN + 1, 16), nn.GRU(16, 32, batch_first=True), nn.Linear(32, EOS_TOKEN + 1)]
    )
    embedding, gru, output_layer = model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def compute_loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        tokens, segments = batch["tokens"], batch["segments"]
        # Padding is not predicted, nor is a document's first token from the document before it.
        is_predicted = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
        states = gru(embedding(tokens[:, :-1]))[0]
        return nn.functional.cross_entropy(output_layer(states[is_predicted]), tokens[:, 1:][is_predicted])

    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = compute_loss(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    [batch] = ss.WebLoader(pack_rows(ss.WebDataset(f"{directory}/test-*.tar")), batch_size=1000)
    perplexity = compute_loss(batch).exp().item()
    print(f"perplexity on held-out documents: {perplexity:.2f}")
    assert perplexity < 1.5, "The model has not learnt the words and their order."
    return perplexity


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work_directory:
        main(work_directory)
