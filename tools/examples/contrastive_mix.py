"""Train image and text encoders to match, on a weighted mix of two sources of captioned images."""

import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn

import streamshard as ss

DIGIT_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDS = [*DIGIT_NAMES, "a", "white", "black"]


def write_shards(directory: str) -> None:
    """Write a large source of white digits, a small source of black digits, and a test set with both."""
    digits = load_digits()
    sources = {"white": range(1200), "black": range(1200, 1500), "test": range(1500, 1797)}
    for source, indices in sources.items():
        with ss.ShardWriter(f"{directory}/{source}-%02d.tar", maxcount=250) as writer:
            for index in indices:
                color = ("white", "black")[index % 2] if source == "test" else source
                pixels = digits.images[index] / 16 if color == "white" else 1 - digits.images[index] / 16
                writer.write(
                    {"__key__": f"{index:04d}", "png": pixels, "txt": f"a {color} {DIGIT_NAMES[digits.target[index]]}"}
                )


def tokenize(caption: str) -> torch.Tensor:
    return torch.tensor([WORDS.index(word) for word in caption.split()])


def decode_pairs(dataset: ss.DataPipeline) -> ss.DataPipeline:
    return dataset.decode("torchl").to_tuple("png", "txt").map_tuple(torch.flatten, tokenize)


def main(directory: str) -> float:
    write_shards(directory)
    sources = [ss.WebDataset(f"{directory}/{source}-*.tar").shuffle(1000) for source in ("white", "black")]
    # The small source restarts whenever it is exhausted, so an epoch is a fixed number of steps.
    mix = ss.RandomMix(sources, [0.6, 0.4], stop="never")
    loader = ss.WebLoader(decode_pairs(mix), batch_size=48, num_workers=2).with_epoch(60)

    torch.manual_seed(0)
    image_encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))
    text_encoder = nn.EmbeddingBag(len(WORDS), 32)
    optimizer = torch.optim.Adam([*image_encoder.parameters(), *text_encoder.parameters()], lr=0.01)

    def compute_similarity(images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return (
            10 * nn.functional.normalize(image_encoder(images - 0.5)) @ nn.functional.normalize(text_encoder(tokens)).T
        )

    for epoch in range(3):
        loader.set_epoch(epoch)
        for images, tokens in loader:
            scores, targets = compute_similarity(images, tokens), torch.arange(len(images))
            loss = nn.functional.cross_entropy(scores, targets) + nn.functional.cross_entropy(scores.T, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    [(images, tokens)] = ss.WebLoader(decode_pairs(ss.WebDataset(f"{directory}/test-*.tar")), batch_size=1000)
    captions = tokens.unique(dim=0)
    accuracy = (captions[compute_similarity(images, captions).argmax(1)] == tokens).all(1).float().mean().item()
    print(f"held-out images matched to the right one of {len(captions)} captions: {accuracy:.1%}")
    assert accuracy > 0.7, "The encoders have not learnt to match."
    return accuracy


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work_directory:
        main(work_directory)
