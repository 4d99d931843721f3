"""Write handwritten digits to shards with the CLI, then train on them with two torchrun ranks of two workers each.

python tools/demo.py [--epochs 8]
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

RANK_COUNT, WORKER_COUNT, BATCH_SIZE = 2, 2, 32


def write_shards(directory: Path) -> None:
    """Save scikit-learn's digits as a directory of PNG files for each class, and write shards from them."""
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target)):
        path = directory / ("test" if index % 5 == 0 else "train") / str(label) / f"{index:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype("uint8")).save(path)
    for split in ("train", "test"):
        command = ["write", split, f"shards/{split}-%03d.tar", "--max-count", "200", "--workers", "1"]
        print("$ streamshard", *command, flush=True)
        subprocess.run([sys.executable, "-m", "streamshard", *command], cwd=directory, check=True)


def launch_ranks(directory: Path, epochs: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={RANK_COUNT}", "--master-addr=127.0.0.1"]
    script = [__file__, f"--epochs={epochs}", f"--train={directory}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *torchrun, f"--master-port={port}", *script], env=environment).returncode


def train(directory: Path, epochs: int) -> None:
    """Train and evaluate the model. Each rank runs this."""
    import torch
    import torch.distributed as dist
    from torch import nn

    import streamshard as ss

    def gather_from_ranks(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def print_on_rank_0(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    def create_dataset(split: str, buffer_size: int) -> ss.WebDataset:
        shards = ss.WebDataset(directory / f"shards/{split}-*.tar")
        return shards.shuffle(buffer_size).decode("torchl").to_tuple("png", "cls", "__key__")

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = ss.WebLoader(
        create_dataset("train", 1000), batch_size=BATCH_SIZE, num_workers=WORKER_COUNT, persistent_workers=True
    )
    expected_keys = Counter(f"{path.parent.name}/{path.stem}" for path in directory.glob("train/*/*.png"))

    for epoch in range(epochs):
        loader.set_epoch(epoch)
        keys, step_count, started = [], 0, time.perf_counter()
        for images, labels, batch_keys in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            keys += batch_keys
            step_count += 1
        seconds = time.perf_counter() - started
        actual_keys = Counter(key for rank_values in gather_from_ranks(keys) for key in rank_values)
        step_counts = gather_from_ranks(step_count)
        if actual_keys != expected_keys or len(set(step_counts)) != 1:
            missing, repeated = expected_keys - actual_keys, actual_keys - expected_keys
            sys.exit(f"epoch {epoch}: {len(missing)} missing, {len(repeated)} repeated, steps {step_counts}")
        print_on_rank_0(
            f"epoch {epoch}: loss {loss.item():.3f}, {actual_keys.total() / seconds:,.0f} samples a second, "
            f"{step_count} steps on each of {len(step_counts)} ranks, each of {len(expected_keys):,} samples once"
        )

    with torch.no_grad():
        batches = ss.WebLoader(create_dataset("test", 0), batch_size=BATCH_SIZE)
        rank_values = torch.cat([network(images).argmax(1) == labels for images, labels, _ in batches])
    is_correct = torch.cat(gather_from_ranks(rank_values))
    print_on_rank_0(f"accuracy on {len(is_correct)} held-out digits: {is_correct.float().mean():.1%}")
    loader.close()
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train, options.epochs)
        return 0
    with tempfile.TemporaryDirectory() as directory:
        write_shards(Path(directory))
        return launch_ranks(Path(directory), options.epochs)


if __name__ == "__main__":
    sys.exit(main())
