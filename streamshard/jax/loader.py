"""`JaxLoader`: batches as global `jax.Array`s, of which each process reads only the tiles that its devices store."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import orjson
import torch

from streamshard.codecs.extras import import_optional
from streamshard.datasets.data_pipeline import DataPipeline, is_plain_pipeline
from streamshard.distributed.collectives import deduplicate_states
from streamshard.domain.local_array import LocalArray
from streamshard.errors import MissingFieldError, RankError
from streamshard.executors.serialization import view_as_array
from streamshard.jax.dataset import ProcessDataset
from streamshard.jax.shardings import OutputPath, flatten_shardings, partition_batch, unflatten_outputs
from streamshard.loader.web_loader import WebLoader
from streamshard.stages.batch import Batcher
from streamshard.stages.collate import combine_column

jax = import_optional("jax", "jax")


class JaxLoader:
    """Yields batches of global `jax.Array`s, with a `NamedSharding` for each output.

        shardings = {"x.npy": NamedSharding(mesh, P("batch", "model")), "cls": NamedSharding(mesh, P("batch"))}
        for batch in JaxLoader(WebDataset(urls).shuffle(1000).decode(), 64, shardings): ...

    `set_epoch`, `state_dict`, `load_state_dict`, `explain`, `stats`, `close` and `len` work as in `WebLoader`.

    Args:
        dataset: A `WebDataset` or `DataPipeline` of unbatched samples.
        batch_size: The global batch size, over all processes.
        shardings: A `NamedSharding` for each output: a dict for dict samples or a tuple for tuple samples, with an
            inner dict for the arrays of a .npz or .safetensors field. Batches have the same structure.
        drop_last: Whether to drop a short last batch. By default it is padded with repeated samples.
        **settings: Further arguments of `WebLoader`, such as `num_workers`. Workers are spawned by default, because
            a process must not fork after JAX has started.

    Attributes:
        padding: A boolean array that marks the repeated samples in the latest batch, or None with `drop_last`. A
            dict batch also has it as `__pad__`.
    """

    def __init__(
        self,
        dataset: DataPipeline,
        batch_size: int,
        shardings: Mapping[str, Any] | Sequence[Any],
        *,
        drop_last: bool = False,
        **settings: Any,
    ) -> None:
        if not is_plain_pipeline(dataset) or any(isinstance(stage, Batcher) for stage in dataset._get_stages()):
            raise TypeError("JaxLoader takes a WebDataset or DataPipeline of samples, and does the batching itself.")
        self.batch_size, self._shardings = batch_size, shardings
        self._output_shardings = dict(flatten_shardings(shardings))
        partitions = {partition_batch(sharding, batch_size) for sharding in self._output_shardings.values()}
        if len(partitions) != 1:
            raise ValueError(
                "shardings must have at least one output, and all outputs must partition the batch axis identically."
            )
        self._local_rows, rank = partitions.pop()
        first_sharding = next(iter(self._output_shardings.values()))
        batch_spec = jax.sharding.PartitionSpec(*first_sharding.spec[:1])
        self._padding_sharding = jax.sharding.NamedSharding(first_sharding.mesh, batch_spec)
        if settings.get("num_workers"):
            settings.setdefault("multiprocessing_context", "spawn")
        self._dataset = ProcessDataset(dataset, self._output_shardings, rank)
        self._loader = WebLoader(
            self._dataset,
            len(self._local_rows),
            collate_fn=partial(_collate_outputs, list(self._output_shardings)),
            tail="drop" if drop_last else "pad",
            **settings,
        )
        self._check_partitioning(rank.world_size)
        self.padding: Any = None
        self.set_epoch, self.stats, self.close = self._loader.set_epoch, self._loader.stats, self._loader.close
        self.state_dict, self.load_state_dict = self._loader.state_dict, self._loader.load_state_dict
        self.explain = self._loader.explain

    def gather_state_dict(self) -> list[dict[str, Any]]:
        """Return the states of all ranks, for `load_state_dict`. It is a collective: all processes must call it."""
        from jax.experimental.multihost_utils import process_allgather

        encoded = np.frombuffer(orjson.dumps(self.state_dict()), np.uint8)
        sizes = process_allgather(np.array([len(encoded)], np.int32), tiled=True)
        rows = process_allgather(np.pad(encoded, (0, sizes.max() - len(encoded)))[None], tiled=True)
        return deduplicate_states([orjson.loads(row[:size].tobytes()) for row, size in zip(rows, sizes)])

    def _check_partitioning(self, rank_count: int) -> None:
        """Check that `rank_count` data-parallel ranks read distinct samples in an equal number of steps."""
        loader_plan = self._loader._get_schedule().loader_plan
        context = loader_plan.create_context(0, 1)
        if context.layout.rank_count < rank_count:
            raise ValueError('With split="none", all processes would read the same samples. Use another split.')
        if (
            context.layout.rank_count > 1
            and not loader_plan.plan.is_infinite
            and loader_plan.count_steps(context) is None
        ):
            raise RankError(
                "The processes could take different numbers of steps, and would then deadlock. Run `streamshard "
                "index` on the shards and drop no samples, or set a fixed epoch length with with_epoch(n)."
            )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for columns in self._loader:
            arrays = (
                self._create_global_array(column, path, sharding)
                for column, (path, sharding) in zip(columns, self._output_shardings.items())
            )
            batch = unflatten_outputs(self._shardings, arrays)
            if (padding := self._loader.padding) is not None:
                self.padding = self._create_global_array(padding, ("__pad__",), self._padding_sharding)
                if isinstance(batch, dict):
                    batch["__pad__"] = self.padding
            yield batch

    def _create_global_array(self, column: Any, path: OutputPath, sharding: Any) -> Any:
        """Return the `jax.Array` of which `column` is this process's part."""
        is_part = isinstance(column, LocalArray)
        data = column.data if is_part else column
        name = ".".join(map(str, path))
        if not is_part and path in self._dataset.split_outputs:
            raise TypeError(f"The output {name} is read in parts, and must stay a LocalArray: use its with_data().")
        if isinstance(data, torch.Tensor):
            data = view_as_array(data).view(jax.numpy.dtype(str(data.dtype).removeprefix("torch.")))
        if not isinstance(data, np.ndarray) or data.dtype.kind in "SUO":
            raise TypeError(f"The output {name} is not numeric. Add decode() to the dataset, or convert it in map().")
        _check_integers_fit(data, name)
        global_shape = (self.batch_size, *(column.global_shape if is_part else data.shape)[1:])
        offsets = column.offset if is_part else (0,) * data.ndim

        def get_tile(global_slices: tuple[slice, ...]) -> np.ndarray:
            batch_rows, *inner_rows = (range(length)[index] for length, index in zip(global_shape, global_slices))
            first_row = self._local_rows.index(batch_rows.start)
            slices = [slice(rows.start - offset, rows.stop - offset) for rows, offset in zip(inner_rows, offsets[1:])]
            if any(index.start < 0 or index.stop > length for index, length in zip(slices, data.shape[1:])):
                raise ValueError(f"The output {name} comes from an array that was read for another sharding.")
            return data[(slice(first_row, first_row + len(batch_rows)), *slices)]

        return jax.make_array_from_callback(global_shape, sharding, get_tile)


def _check_integers_fit(data: np.ndarray, name: str) -> None:
    """Raise `OverflowError` where JAX would silently truncate 64-bit integers to 32 bits, as it does by default."""
    jax_dtype = jax.dtypes.canonicalize_dtype(data.dtype)
    if data.dtype.kind in "iu" and jax_dtype != data.dtype and not np.array_equal(data.astype(jax_dtype), data):
        raise OverflowError(f"The output {name} has integers that do not fit into {jax_dtype}. Set JAX_ENABLE_X64=1.")


def _collate_outputs(paths: list[OutputPath], samples: list[Any]) -> list[Any]:
    return [combine_column([_get_output(sample, path) for sample in samples]) for path in paths]


def _get_output(sample: Any, path: OutputPath) -> Any:
    value = sample
    for key in path:
        try:
            value = value[key]
        except LookupError, TypeError:
            contents = list(value) if isinstance(value, dict) else f"a {type(value).__name__}"
            raise MissingFieldError(
                f"shardings has the key {key!r}, but at that level the sample has {contents}."
            ) from None
    return np.asarray(value) if isinstance(value, (np.generic, list, tuple)) else value
