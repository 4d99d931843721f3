"""`LocalArray`: one rank's part of an array. Parts can be stacked into batches and converted to DTensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True, eq=False)
class LocalArray:
    """The part of a global array that one rank has read: `part.data` equals `global_array[part.index]`.

    The global array is the stored array or, with `subsample`, its window. In a batch, axis 0 is the sample axis,
    and `origin` and `ids` have a row for each sample.

    Attributes:
        data: This rank's rows as an array or a tensor, including the halo.
        offset: The start of `data` in the global array, on each axis.
        global_shape: The shape of the global array.
        axes: For each domain dimension, the axis that it splits, or None.
        halo: For each axis, the number of halo rows at the start and at the end of `data`. None without `halo=`.
        origin: The start of the window in the stored array, on each axis.
        ids: For points selected by a window of cells, the index of each row of `data` in the stored array.
    """

    data: Any
    offset: tuple[int, ...]
    global_shape: tuple[int, ...]
    axes: tuple[int | None, ...]
    halo: tuple[tuple[int, int], ...] | None
    origin: np.ndarray
    ids: np.ndarray | None = None

    @property
    def index(self) -> tuple[slice, ...]:
        """The slices that select `data` from the global array."""
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.data.shape))

    @property
    def nbytes(self) -> int:
        """The size of `data` in bytes."""
        return int(self.data.nbytes)

    def with_data(self, data: Any) -> LocalArray:
        """Return the same part with other values.

        Args:
            data: An array or a tensor with the same number of axes. Only axes that are not split may change length.
        """
        old_shape, new_shape = tuple(self.data.shape), tuple(data.shape)
        if len(new_shape) != len(old_shape) or any(
            axis is not None and new_shape[axis] != old_shape[axis] for axis in self.axes
        ):
            raise ValueError(
                f"A part of shape {old_shape} cannot take data of shape {new_shape}: the number of axes and the "
                f"lengths of the split axes {self.axes} must not change."
            )
        global_shape = tuple(
            self.global_shape[axis] if axis in self.axes else length for axis, length in enumerate(new_shape)
        )
        return replace(self, data=data, global_shape=global_shape)

    def without_halo(self) -> LocalArray:
        """Return a view of the part without its halo rows."""
        if self.halo is None:
            return self
        interior = tuple(slice(before, length - after) for (before, after), length in zip(self.halo, self.data.shape))
        ids = self.ids
        if ids is not None:
            row_axis = next(axis for axis in self.axes if axis is not None)
            ids = ids[..., interior[row_axis]]
        offset = tuple(start + rows.start for start, rows in zip(self.offset, interior))
        return replace(self, data=self.data[interior], offset=offset, halo=None, ids=ids)

    def as_torch(self) -> LocalArray:
        """Return the part with a tensor as its data, or unchanged if torch does not support its dtype."""
        is_numeric = isinstance(self.data, np.ndarray) and self.data.dtype.kind in "biufc"
        if not is_numeric or self.data.dtype.char in "gG":  # torch has no long double.
            return self
        return replace(self, data=torch.from_numpy(self.data))

    def to(self, *args: Any, **kwargs: Any) -> LocalArray:
        """Return the part with `Tensor.to` applied to its data. Lightning and Accelerate call this to move a batch.

        Args:
            *args: Positional arguments of `Tensor.to`, such as a device or a dtype.
            **kwargs: Keyword arguments of `Tensor.to`, such as `non_blocking`.
        """
        part = self.as_torch()
        return replace(part, data=part.data.to(*args, **kwargs)) if isinstance(part.data, torch.Tensor) else part

    def to_dtensor(self, mesh: Any) -> Any:
        """Return the part, without its halo, as a DTensor. The ranks do not communicate.

        Args:
            mesh: The `DeviceMesh` of the domain dimensions, which is `DomainSplit.group_mesh`.
        """
        from torch.distributed.tensor import DTensor, Replicate, Shard

        local, shape = torch.as_tensor(self.without_halo().data).contiguous(), self.global_shape
        placements = [Replicate() if axis is None else Shard(axis) for axis in self.axes]
        # Without both shape and stride, DTensor assumes that every rank's part has the same length.
        stride = tuple(math.prod(max(length, 1) for length in shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride)

    def __iter__(self) -> Iterator[LocalArray]:
        """Iterate over the samples of a batch."""
        if self.origin.ndim < 2:
            raise TypeError("This LocalArray is one sample's part, not a batch. Its rows are in .data.")
        axes = tuple(None if axis is None else axis - 1 for axis in self.axes)
        halo = self.halo and self.halo[1:]
        ids_per_sample = [None] * len(self.data) if self.ids is None else self.ids
        return (
            LocalArray(data, self.offset[1:], self.global_shape[1:], axes, halo, origin, ids)
            for data, origin, ids in zip(self.data, self.origin, ids_per_sample)
        )


def stack_parts(parts: Sequence[Any], stack: Callable[[list[Any]], Any]) -> LocalArray:
    """Return the batch of `parts`, whose data is combined by `stack`.

    The check compares global shapes, not local ones, so that it fails on all ranks of a group or on none.
    """
    layouts = {(part.global_shape, part.axes) if isinstance(part, LocalArray) else None for part in parts}
    if len(layouts) > 1:
        descriptions = sorted(
            "not split" if layout is None else f"{layout[0]} split on the axes {layout[1]}" for layout in layouts
        )
        raise ValueError(
            f"A batch cannot stack arrays that are {' and '.join(descriptions[:2])}. Use subsample and placements to "
            "give them one shape, or use a batch size of 1."
        )
    first = parts[0]
    return LocalArray(
        # A single part is not copied: it may be too large to fit in memory twice.
        data=first.data[None] if len(parts) == 1 else stack([part.data for part in parts]),
        offset=(0, *first.offset),
        global_shape=(len(parts), *first.global_shape),
        axes=tuple(None if axis is None else axis + 1 for axis in first.axes),
        halo=first.halo and ((0, 0), *first.halo),
        origin=np.stack([part.origin for part in parts]),
        ids=None if first.ids is None else np.stack([part.ids for part in parts]),
    )
