"""A torchrun job that saves a checkpoint every third step and resumes from it. Arguments: a directory, then shards."""

import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import streamshard as ss


def compute_features(sample):
    return torch.tensor([sample["cls"] / 100, random.random()]) + torch.randn(2), torch.tensor([sample["cls"] % 2.0])


def train(directory, urls):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    dataset = ss.WebDataset(urls).shuffle(20).decode().select(lambda sample: sample["cls"] % 7).map(compute_features)
    loader = ss.WebLoader(dataset, batch_size=4, num_workers=2).rebatch(6, buffer=16)
    step = first_epoch = 0
    if (directory / "checkpoint.pt").exists():
        checkpoint = torch.load(directory / "checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loaders"])
        step, first_epoch = checkpoint["step"], checkpoint["loaders"][0]["epoch"]
    ddp_model, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(first_epoch, 3):
        loader.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(ddp_model(inputs), targets).backward()
            optimizer.step()
            step += 1
            if step % 3 == 0:
                states = [None] * dist.get_world_size()
                dist.all_gather_object(states, loader.state_dict())
                if dist.get_rank() == 0:
                    torch.save(
                        {"model": model.state_dict(), "loaders": states, "step": step}, directory / "checkpoint.pt"
                    )
            if str(step) == os.environ.get("PAUSE_AT") and dist.get_rank() == 0:
                print("paused", flush=True)
                time.sleep(60)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), directory / "weights.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1]), sys.argv[2:])
    dist.destroy_process_group()
