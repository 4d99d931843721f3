"""Train on point clouds that are split across ranks, on a 2 by 2 (data, domain) mesh of gloo ranks.

    python tools/examples/domain_mesh.py

It writes a small dataset, trains on it once in one process with full samples and once on the four ranks, and prints
both runs' losses. On GPUs, `train_on_ranks` is the same under torchrun with a "cuda" mesh.
"""

import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_module

import streamshard as ss

SAMPLE_COUNT, POINT_COUNT, BATCH_SIZE, EPOCH_COUNT = 16, 2000, 4, 2


def write_dataset(directory):
    """Write point clouds, with a pressure at each point that depends on its position in the cloud."""
    generator = np.random.default_rng(0)
    with ss.ShardWriter(f"{directory}/clouds-%03d.tar", maxcount=6) as writer:
        for index in range(SAMPLE_COUNT):
            points = (generator.normal(size=(POINT_COUNT, 3)) + generator.normal(size=3)).astype(np.float32)
            pressure = np.tanh(points - points.mean(0)).sum(1, keepdims=True)
            writer.write({"__key__": f"{index:04d}", "points.npy": points, "pressure.npy": pressure})
    return f"{directory}/clouds-*.tar"


def create_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def compute_loss(model, points, pressure):
    """Work on both tensors and DTensors. The center and the loss each reduce over the ranks of a domain group."""
    center = points.sum(1, keepdim=True) / points.shape[1]
    return ((model(points - center) - pressure) ** 2).sum() / pressure.numel()


def iterate_batches(urls, batch_size, domain=None):
    dataset = ss.WebDataset(urls, domain=domain).shuffle(100).decode().to_tuple("points.npy", "pressure.npy")
    loader = ss.WebLoader(dataset, batch_size=batch_size)
    for epoch in range(EPOCH_COUNT):
        loader.set_epoch(epoch)
        yield from loader


def apply_gradients(model, gradients):
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients):
            (parameter.to_local() if hasattr(parameter, "to_local") else parameter).sub_(0.1 * gradient)


def train_in_one_process(urls):
    model, losses = create_model(), []
    for points, pressure in iterate_batches(urls, BATCH_SIZE):
        loss = compute_loss(model, points, pressure)
        apply_gradients(model, torch.autograd.grad(loss, list(model.parameters())))
        losses.append(loss.item())
    return losses


def train_on_ranks(urls):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "domain"))
    model, losses = distribute_module(create_model(), mesh["domain"]), []

    def average_over_data_ranks(value):
        value = value.full_tensor().detach().clone()
        dist.all_reduce(value, group=mesh.get_group("data"))
        return value / mesh["data"].size()

    for points, pressure in iterate_batches(
        urls, BATCH_SIZE // mesh["data"].size(), ss.DomainSplit(mesh, dim="domain")
    ):
        loss = compute_loss(model, points, pressure)
        gradients = torch.autograd.grad(loss.full_tensor(), list(model.parameters()))
        apply_gradients(model, [average_over_data_ranks(gradient) for gradient in gradients])
        losses.append(average_over_data_ranks(loss).item())
    return losses


def run_rank(rank, directory, urls, expected):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{directory}/rendezvous", rank=rank, world_size=4)
    losses = train_on_ranks(urls)
    if rank == 0:
        print("step  one process  four ranks")
        for step, (expected_loss, actual_loss) in enumerate(zip(expected, losses)):
            print(f"{step:4}  {expected_loss:11.6f}  {actual_loss:10.6f}")
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    dist.barrier()
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as directory:
        urls = write_dataset(directory)
        torch.multiprocessing.spawn(run_rank, (directory, urls, train_in_one_process(urls)), nprocs=4)


if __name__ == "__main__":
    main()
