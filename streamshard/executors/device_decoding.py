"""Decoding the images of the next few batches on the GPU, in threads, while the training loop works."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

import torch

from streamshard.codecs import deferred_images
from streamshard.codecs.deferred_images import DeferredImage, DeferredImageBatch
from streamshard.executors.batch_tree import map_leaves
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.stream import Node
from streamshard.stages.decode import Decode
from streamshard.stages.sample_stage import FusedStages

_THREAD_COUNT = 3
"""A thread waits while the GPU decodes its batch, so the GPU is busy only if other threads prepare the next ones."""

_SCALAR_TYPES = {str, bytes, int, float}

type _Deferred = DeferredImage | DeferredImageBatch


def _find_deferred_images(batch: Any) -> list[_Deferred]:
    """Return what is still to be decoded in the dicts, lists and tuples of `batch`."""
    if isinstance(batch, (DeferredImage, DeferredImageBatch)):
        return [batch]
    if isinstance(batch, (dict, list, tuple)):
        parts = batch.values() if isinstance(batch, dict) else batch
        return [leaf for part in parts if type(part) not in _SCALAR_TYPES for leaf in _find_deferred_images(part)]
    return []


def _get_member_stages(stage: Stage) -> list[Stage]:
    return [member for member, _ in stage.members] if isinstance(stage, FusedStages) else [stage]


@cache
def _get_stream(device: torch.device, stream_index: int) -> torch.cuda.Stream:
    """The same for all epochs: torch reuses the memory that a stream has freed only for that stream."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def run_on_stream(device: torch.device, stream_index: int) -> Iterator[None]:
    """Queue the block's work on a decoding stream of `device`, and wait for it at the end."""
    stream = _get_stream(device, stream_index)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
        stream.synchronize()


def _decode_leaf(leaf: _Deferred, device: torch.device, stream_index: int) -> torch.Tensor:
    with run_on_stream(device, stream_index):
        return leaf.decode(device.index)


class DeviceDecoder:
    """Replaces the deferred images of one repetition's batches by tensors.

    Args:
        root: The dataset's pipeline.
        peek_batches: Returns up to a number of the batches that are likely to come next.
        default_gpu: The loader's GPU, for images whose device has no index.
    """

    def __init__(self, root: Node, peek_batches: Callable[[int], list[Any]], default_gpu: int | None) -> None:
        self._peek_batches, self._default_gpu = peek_batches, default_gpu
        stages = [stage for node in root.iterate_nodes() for stage in _get_member_stages(node.stage)]
        self._has_deferring_stage = any(isinstance(stage, Decode) and stage.decoder.defers_images for stage in stages)
        self.is_needed = True
        """Becomes false if neither a stage nor the first batch has deferred images, as searching a batch takes time."""
        self._threads: ThreadPoolExecutor | None = None
        self._task_numbers = count()
        self._tasks: dict[int, tuple[_Deferred, Future[torch.Tensor]]] = {}
        """By the identity of the leaf, which the entry keeps alive."""

    def decode(self, batch: Any) -> Any:
        """Return `batch` with its images decoded, and start on those of the next batches."""
        leaves = _find_deferred_images(batch)
        if not leaves and self._threads is None:
            self.is_needed = self._has_deferring_stage
            return batch
        self._start_tasks(leaves)
        leaves += _find_deferred_images(self._peek_batches(_THREAD_COUNT))
        self._start_tasks(leaves)
        # The other leaves have been delivered, or sent to another rank.
        self._tasks = {id(leaf): self._tasks[id(leaf)] for leaf in leaves}
        return map_leaves(self._wait_for_leaf, batch)

    def _start_tasks(self, leaves: list[_Deferred]) -> None:
        self._threads = self._threads or ThreadPoolExecutor(_THREAD_COUNT, "streamshard-decode")
        for leaf in leaves:
            if id(leaf) not in self._tasks:
                first_image = leaf if isinstance(leaf, DeferredImage) else leaf[0]
                # This is the thread whose current GPU counts.
                device = deferred_images.resolve_device(first_image.device, self._default_gpu)
                stream_index = next(self._task_numbers) % _THREAD_COUNT
                self._tasks[id(leaf)] = leaf, self._threads.submit(_decode_leaf, leaf, device, stream_index)

    def _wait_for_leaf(self, leaf: Any) -> Any:
        if id(leaf) not in self._tasks:
            return leaf
        tensor = self._tasks[id(leaf)][1].result()
        if tensor.is_cuda:
            # Otherwise the allocator could give a freed batch's memory to the next one while a step still reads it.
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
        self._tasks.clear()
