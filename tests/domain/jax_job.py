"""One JAX process: python -m tests.domain.jax_job DIRECTORY URL PROCESS_COUNT PROCESS_INDEX PORT. Prints JSON."""

import json
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import streamshard as ss
from streamshard.jax import JaxLoader

SAMPLE_COUNT, SHAPE = 19, (512, 512)


def create_array(n):
    return np.arange(np.prod(SHAPE), dtype="f4").reshape(SHAPE) + 100_000 * n


def read_epoch(loader, array_key="x.npy", label_key="cls"):
    """Check the rows of each local device, and return the labels of this process's unpadded samples in each step."""
    labels_by_step = []
    for batch in loader:
        assert batch[array_key].shape == (8, *SHAPE) and batch[label_key].shape == loader.padding.shape == (8,)
        labels_by_row = {}
        for tile, tile_labels, padding in zip(
            *(array.addressable_shards for array in (batch[array_key], batch[label_key], loader.padding))
        ):
            tile_labels = np.asarray(tile_labels.data).tolist()
            assert np.array_equal(
                tile.data, np.stack([create_array(n) for n in tile_labels])[(slice(None), *tile.index[1:])]
            )
            labels_by_row[tile.index[0].start] = [
                n for n, is_padding in zip(tile_labels, np.asarray(padding.data)) if not is_padding
            ]
        labels_by_step.append([n for row in sorted(labels_by_row) for n in labels_by_row[row]])
    return labels_by_step


def check_single_process(directory, mesh):
    def create_sharding(*spec):
        return NamedSharding(mesh, P(*spec))

    dataset = ss.WebDataset(f"{directory}/a.tar").shuffle(10).decode()
    shardings = {
        "x.npy": create_sharding("batch", "model"),
        "cls": create_sharding("batch"),
        "w.safetensors": {"b": create_sharding("batch", None, "model")},
    }
    loader = JaxLoader(dataset, 8, shardings)
    batches = list(loader)
    for batch in batches:
        assert batch["x.npy"].sharding == shardings["x.npy"] and batch["cls"].sharding == shardings["cls"]
        assert batch["w.safetensors"]["b"].dtype == jax.numpy.bfloat16
        assert np.array_equal(np.asarray(batch["w.safetensors"]["b"])[:, 1, 3], batch["cls"])
    assert batches[-1]["__pad__"].tolist() == [False] * 3 + [True] * 5
    next(iter(loader))
    resumed = JaxLoader(dataset, 8, shardings)
    assert loader.gather_state_dict() == [loader.state_dict()] and "19 samples" in loader.explain()
    resumed.load_state_dict(loader.gather_state_dict())
    assert read_epoch(resumed) == read_epoch(loader)[1:]
    assert len(list(JaxLoader(dataset, 8, shardings, drop_last=True))) == 2
    assert [len(step) for step in read_epoch(JaxLoader(dataset.copy().with_epoch(28), 8, shardings))] == [8, 8, 8, 4]
    renamed = dataset.rename(image="x.npy").to_tuple("cls", "image")
    tuples = JaxLoader(renamed, 8, (create_sharding("batch"), create_sharding("batch", None, "model")), num_workers=1)
    assert sorted(n for step in read_epoch(tuples, 1, 0) for n in step) == list(range(SAMPLE_COUNT))
    windows = ss.WebDataset(f"{directory}/a.tar", domain=ss.DomainSplit(subsample={"x": 6})).decode()
    assert next(iter(JaxLoader(windows, 8, {"x.npy": create_sharding("batch", "model")})))["x.npy"].shape == (8, 6, 512)
    with pytest.raises(ValueError, match="does not divide"):
        JaxLoader(dataset, 6, shardings)
    with pytest.raises(ss.ShardError, match=r"0000.w.safetensors.*cannot split axis 0 of length 3"):
        list(
            JaxLoader(
                ss.WebDataset(f"{directory}/a.tar"), 8, {"w.safetensors": {"b": create_sharding("batch", "model")}}
            )
        )
    with pytest.raises(OverflowError, match="cls has integers that do not fit into int32"):
        list(JaxLoader(dataset.map_dict(cls=lambda n: n + (1 << 40)), 8, shardings))
    with pytest.raises(TypeError, match="must stay a LocalArray"):
        list(JaxLoader(dataset.map_dict(**{"x.npy": lambda part: part.data}), 8, shardings))


def main(directory, url, process_count, process_index, port):
    if process_count > 1:
        # The loader needs no collectives, and gloo would listen on the host's own address.
        if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
            jax.config.update("jax_cpu_collectives_implementation", None)
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            process_count,
            process_index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    devices, results = np.array(jax.devices()), {}
    # With two processes, the first mesh separates them along the batch and the second along the model axis.
    for name, grid in {"rows": devices.reshape(4, 2), "columns": devices.reshape(2, 4).T}.items():
        mesh = Mesh(grid, ("batch", "model"))
        shardings = {"x.npy": NamedSharding(mesh, P("batch", "model")), "cls": NamedSharding(mesh, P("batch"))}
        loader = JaxLoader(ss.WebDataset(f"{url}/{name}-{process_index}.tar").shuffle(10).decode(), 8, shardings)
        results[name] = {"length": len(loader), "epochs": [read_epoch(loader), read_epoch(loader)]}
    if process_count > 1:
        batch_shardings = {"cls": NamedSharding(Mesh(devices, ("batch",)), P("batch"))}
        with pytest.raises(ss.RankError, match="different numbers of steps"):
            JaxLoader(ss.WebDataset(f"{directory}/a.tar").select(bool), 8, batch_shardings)
    else:
        check_single_process(directory, jax.make_mesh((4, 2), ("batch", "model")))
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
