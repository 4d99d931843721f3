"""The collectives that users call through a loader. Every process of the default group must take part."""

from typing import Any

import torch
import torch.distributed as dist

from streamshard.distributed.ranks import has_process_group
from streamshard.errors import RankError


def gather_states(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the loader states of all data-parallel ranks, given this rank's `state`."""
    if not has_process_group():
        return [state]
    states: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(states, state)
    return deduplicate_states(states)


def deduplicate_states(states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return one state for each data-parallel rank. The processes of a model-parallel group have equal states."""
    return list({state["cursor"]: state for state in states}.values())


def gather_rows(tensor: torch.Tensor, padding: torch.Tensor | None, rank: int, rank_count: int) -> torch.Tensor:
    """Concatenate the `tensor` of each data-parallel rank along dimension 0, without the rows that `padding` marks."""
    if tensor.ndim == 0:
        raise ValueError("tensor has no dimensions, and gather concatenates along the first. Pass tensor[None].")
    if padding is not None:
        if len(tensor) != len(padding):
            raise ValueError(f"tensor has {len(tensor):,} rows, and the latest batch has {len(padding):,} samples.")
        tensor = tensor[~padding.to(tensor.device)] if padding.any() else tensor
    if rank_count == 1:
        return tensor
    if not has_process_group():
        raise RankError(f"gather needs the other {rank_count - 1} ranks. Call torch.distributed.init_process_group.")
    header = torch.tensor([rank, len(tensor), tensor.shape[1:].numel()], device=tensor.device)
    ranks, row_counts, row_sizes = _AllGather.apply(header).T.tolist()
    if len(set(row_sizes)) > 1:
        raise RankError(f"The ranks' rows have {row_sizes} elements. Pad the other dimensions of tensor to one shape.")
    filler = tensor.new_zeros(max(row_counts) - len(tensor), *tensor.shape[1:])
    gathered = _AllGather.apply(torch.cat([tensor, filler]))
    # Processes that share a data-parallel rank have the same samples. Each takes the rows of its counterparts.
    replica = ranks[: dist.get_rank()].count(rank)
    processes = [[index for index, other in enumerate(ranks) if other == peer][replica] for peer in range(rank_count)]
    return torch.cat([gathered[process, : row_counts[process]] for process in processes])


class _AllGather(torch.autograd.Function):
    """Stacks the tensors of all processes. Each tensor's gradient is the sum over all processes that have used it."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        gathered = tensor.new_empty(dist.get_world_size(), *tensor.shape)
        dist.all_gather(list(gathered.unbind()), tensor.contiguous())
        return gathered

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[dist.get_rank()]
