"""Train a small convolutional network on JPEG images of handwritten digits."""

import tempfile

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import streamshard as ss


def write_shards(directory: str) -> None:
    """Write the shards. The training samples are sorted by class, so training depends on the shuffle."""
    digits = load_digits()
    with (
        ss.ShardWriter(f"{directory}/train-%02d.tar", maxcount=200) as train,
        ss.TarWriter(f"{directory}/test.tar") as test,
    ):
        for index in digits.target.argsort(kind="stable"):
            image = Image.fromarray((digits.images[index] * 15).astype("uint8")).resize((48, 48))
            writer = test if index % 5 == 0 else train
            writer.write({"__key__": f"{index:04d}", "jpg": image, "cls": digits.target[index]})


def main(directory: str) -> float:
    write_shards(directory)
    train = (
        ss.WebDataset(f"{directory}/train-*.tar").shuffle(1000).decode(ss.ImageDecoder(16, resize=18, crop="random"))
    )
    test = ss.WebDataset(f"{directory}/test.tar").decode(ss.ImageDecoder(16, resize=18))
    loader = ss.WebLoader(train.to_tuple("jpg", "cls"), batch_size=32, num_workers=2)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 5), nn.ReLU(), nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(3):
        loader.set_epoch(epoch)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f} after {len(loader)} steps")

    batches = ss.WebLoader(test.to_tuple("jpg", "cls"), batch_size=128)
    accuracy = torch.cat([model(images / 255).argmax(1) == labels for images, labels in batches]).float().mean().item()
    print(f"accuracy on held-out images: {accuracy:.1%}")
    assert accuracy > 0.85, "The model has not learnt the digits."
    return accuracy


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work_directory:
        main(work_directory)
