"""The last step of a batch: into pinned memory, and onto the device, where parts become DTensors."""

from collections import deque
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from streamshard.domain.local_array import LocalArray
from streamshard.domain.split import DomainSplit
from streamshard.executors.batch_tree import map_leaves

_MAX_QUEUED_STEPS = 2
"""How far the loop may run ahead of the GPU. Each step that waits there holds its batch in the GPU's memory."""


@cache
def _get_copy_stream(gpu: int) -> torch.cuda.Stream:
    """One for all epochs: torch reuses the memory that a stream has freed only for that stream."""
    return torch.cuda.Stream(gpu)


class DeviceTransfer:
    """Serves one epoch. `pin` and `start_copy` do part of the work ahead, in any thread; a call does the rest."""

    def __init__(self, device: torch.device | str | int | None, pin: bool, domain: DomainSplit | None) -> None:
        self._mesh = None if domain is None else domain.group_mesh
        self._device = device = None if device is None else torch.device(device)
        to_gpu = device is not None and device.type == "cuda"
        self.pins = to_gpu or (pin and torch.cuda.is_available())
        explicit_gpu = device.index if device is not None and to_gpu else None
        self._gpu = torch.cuda.current_device() if self.pins and explicit_gpu is None else explicit_gpu
        self.target_gpu: int | None = self._gpu if to_gpu else None
        self._stream = _get_copy_stream(self._gpu) if to_gpu else None
        self._queued: deque[torch.cuda.Event] = deque()
        self.is_noop = not self.pins and (device is None or device.type == "cpu") and self._mesh is None

    def __call__(self, batch: Any) -> Any:
        if self._mesh is not None:
            batch = map_leaves(lambda leaf: leaf.as_torch() if isinstance(leaf, LocalArray) else leaf, batch)
        batch = self.start_copy(batch)
        if self._stream is not None:
            self._wait_for_copies(self._stream)
        if self._device is not None:
            batch = map_leaves(self._finish_leaf, batch, leaf_method="to")
        return batch if self._mesh is None else map_leaves(self._distribute, batch)

    def pin(self, batch: Any) -> Any:
        # A new thread's current GPU is the first, on which every rank would then open a context.
        with torch.cuda.device(self._gpu):
            return map_leaves(_pin_leaf, batch, leaf_method="pin_memory")

    def allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return a pinned array, whose `base` is its tensor."""
        torch_dtype = torch.from_numpy(np.empty(0, dtype)).dtype
        with torch.cuda.device(self._gpu):
            return torch.empty(shape, dtype=torch_dtype, device="cpu", pin_memory=True).numpy()

    def start_copy(self, batch: Any) -> Any:
        """Return the batch with the copies of its tensors queued on a stream of their own."""
        batch = self.pin(batch) if self.pins else batch
        if self._stream is None:
            return batch
        with torch.cuda.stream(self._stream):
            return map_leaves(self._copy_leaf, batch, leaf_method="to")

    def _copy_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, LocalArray):
            return replace(leaf, data=self._copy_leaf(leaf.data))
        return leaf.to(self._gpu, non_blocking=True) if _is_dense(leaf) and leaf.is_cpu else leaf

    def _wait_for_copies(self, stream: torch.cuda.Stream) -> None:
        compute = torch.cuda.current_stream(self._gpu)
        self._queued.append(compute.record_event())
        compute.wait_stream(stream)
        if len(self._queued) > _MAX_QUEUED_STEPS:
            self._queued.popleft().synchronize()

    def _finish_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, LocalArray):
            return replace(leaf, data=self._finish_leaf(leaf.data))
        if self._stream is not None and _is_dense(leaf) and leaf.get_device() == self._gpu:
            # Otherwise the allocator could give a freed batch's memory to the next copy while a step still reads it.
            leaf.record_stream(torch.cuda.current_stream(self._gpu))
            return leaf
        return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf

    def _distribute(self, leaf: Any) -> Any:
        # A DTensor cannot represent a halo.
        fits = isinstance(leaf, LocalArray) and leaf.halo is None and isinstance(leaf.data, torch.Tensor)
        return leaf.to_dtensor(self._mesh) if fits else leaf


def _is_dense(leaf: Any) -> bool:
    """Whether this is a tensor with one storage, which `record_stream` can protect."""
    return type(leaf) is torch.Tensor and leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized)


def _pin_leaf(leaf: Any) -> Any:
    if isinstance(leaf, LocalArray):
        return replace(leaf, data=_pin_leaf(leaf.data))
    if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
        return leaf
    if _is_dense(leaf) and 0 in leaf.stride():
        leaf = leaf.contiguous()  # torch cannot pin an expanded tensor.
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
