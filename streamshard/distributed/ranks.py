"""Which data-parallel rank this process is."""

import os
import re
import sys
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from streamshard.children import get_parent_value, get_process_group_rank, pass_to_children
from streamshard.errors import RankError

_DATA_DIMENSION = re.compile(r"(^|_)(dp|ddp|fsdp|hsdp|data|batch)($|_|\d)", re.IGNORECASE)
_DEFAULT_DATA_DIMENSION = re.compile(r"(^|_)(replicate|replica|shard)($|_|\d)", re.IGNORECASE)
"""These are data-parallel unless the name also says otherwise, as "tp_shard" does."""
_MODEL_DIMENSION = re.compile(
    r"(^|_)(tp|pp|cp|sp|mp|tensor|pipeline|pipe|context|sequence|model|domain)($|_|\d)", re.IGNORECASE
)
# sbatch sets SLURM_NTASKS even for a single process. Only srun sets SLURM_STEP_NUM_TASKS.
_LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Rank:
    rank: int = 0
    world_size: int = 1
    replica: int | None = 0
    """Distinguishes the processes that share this rank's samples. None where the caller did not specify it."""
    launcher_variables: str | None = field(default=None, compare=False, repr=False)
    """The settings of a launcher that has started several processes, which may or may not be one job."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank={self.rank} must be at least 0 and less than world_size={self.world_size}.")

    def check_unambiguous(self) -> None:
        """Raise if data cannot be split by this rank, because other processes may have the same."""
        if self.launcher_variables is not None:
            raise RankError(
                f"This process is one of several ({self.launcher_variables}), but there is no process group and no "
                "RANK, so all would read the same batches. If they train one model, call "
                "torch.distributed.init_process_group first, or set RANK and WORLD_SIZE. If they are independent runs, "
                "pass rank=0, world_size=1 to the dataset, or set RANK=0 and WORLD_SIZE=1."
            )


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_global_rank() -> Rank:
    """Return the rank by `torch.distributed`, or else by `RANK` and `WORLD_SIZE`, or else by Horovod."""
    if in_group := get_process_group_rank():
        return Rank(*in_group)
    if in_environment := _read_rank_variables("RANK", "WORLD_SIZE"):
        return Rank(*in_environment)
    # Horovod's variables are absent under MPI, and out of date in an elastic job.
    horovod = sys.modules.get("horovod.torch")
    if horovod is not None and horovod.is_initialized():
        return Rank(horovod.rank(), horovod.size())
    if in_environment := _read_rank_variables("HOROVOD_RANK", "HOROVOD_SIZE"):
        return Rank(*in_environment)
    for rank_name, size_name in _LAUNCHER_VARIABLES:
        rank, world_size = _read_rank_variables(rank_name, size_name) or (0, 1)
        if world_size > 1:
            return Rank(launcher_variables=f"{rank_name}={rank}, {size_name}={world_size}")
    return Rank()


def _read_rank_variables(rank_name: str, size_name: str) -> tuple[int, int] | None:
    # A worker of the fork server has the environment of the server's start.
    parent_variables = None if get_worker_info() is None else get_parent_value("rank variables")
    variables = os.environ if parent_variables is None else parent_variables
    if variables.get(rank_name) and variables.get(size_name):
        return int(variables[rank_name]), int(variables[size_name])
    return None


def _copy_rank_variables() -> dict[str, str]:
    names = chain(("RANK", "WORLD_SIZE", "HOROVOD_RANK", "HOROVOD_SIZE"), *_LAUNCHER_VARIABLES)
    return {name: os.environ[name] for name in names if name in os.environ}


pass_to_children("rank variables", _copy_rank_variables)


def get_explicit_rank(rank: int | None, world_size: int | None) -> Rank | None:
    if (rank is None) != (world_size is None):
        raise ValueError(f"Pass both rank and world_size, or neither; got rank={rank}, world_size={world_size}.")
    return None if rank is None or world_size is None else Rank(rank, world_size, None)


def get_mesh_rank(mesh: Any, model_axes: tuple[int, ...] | None = None) -> Rank:
    """Return the rank along a `DeviceMesh`, whose dimensions `model_axes` get the same samples.

    By default those are identified by their names, such as "tp" or "model" beside "dp" or "data".
    """
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError("This process is not in the mesh.")
    if model_axes is None:
        model_axes = _find_model_axes(mesh)
    rank, world_size = 0, 1
    for axis, size in enumerate(mesh.shape):
        if axis not in model_axes:
            rank, world_size = rank * size + coordinate[axis], world_size * size
    # The processes that differ from this one only in the data they get are named by the first of them.
    first = tuple(index if axis in model_axes else 0 for axis, index in enumerate(coordinate))
    return Rank(rank, world_size, int(mesh.mesh[first]))


def _find_model_axes(mesh: Any) -> tuple[int, ...]:
    names = tuple(mesh.mesh_dim_names or ("",) * mesh.ndim)
    model_axes = tuple(axis for axis, name in enumerate(names) if _MODEL_DIMENSION.search(name))
    for axis, name in enumerate(names):
        is_data = _DATA_DIMENSION.search(name)
        if is_data and axis in model_axes and mesh.shape[axis] > 1:
            raise ValueError(
                f"The mesh's dimension {name!r} is named as both data-parallel and model-parallel. Pass the mesh from "
                'before it was flattened, such as accelerator.torch_device_mesh, or only mesh["dp"].'
            )
        if not (is_data or axis in model_axes or _DEFAULT_DATA_DIMENSION.search(name)) and mesh.ndim > 1:
            raise ValueError(
                f"The mesh's dimensions {names} do not say which are data-parallel. "
                'Pass only those, as in mesh=mesh["dp"].'
            )
    return model_axes
