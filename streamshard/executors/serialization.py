"""Pickling batches, with the data of their arrays and tensors kept out of band."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_INTEGER_TYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def view_as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's memory as an array: as integers, where numpy lacks its type."""
    try:
        return tensor.numpy()
    except TypeError:
        return tensor.view(_INTEGER_TYPE_BY_SIZE[tensor.element_size()]).numpy()


def view_as_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def is_dense_cpu_tensor(tensor: Any) -> bool:
    """Whether this is a tensor that is nothing but numbers in the CPU's memory."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    return not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())


def _rebuild_tensor(shape: tuple[int, ...], array_dtype: str, data: Any, dtype: str) -> torch.Tensor:
    return view_as_tensor(np.ndarray(shape, array_dtype, data), getattr(torch, dtype.removeprefix("torch.")))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not is_dense_cpu_tensor(value):
            return NotImplemented
        array = view_as_array(value)
        if not array.flags.c_contiguous:
            return view_as_tensor, (array, value.dtype)
        # Types are several times as quick to pickle by their names.
        return _rebuild_tensor, (array.shape, array.dtype.str, pickle.PickleBuffer(array.data), str(value.dtype))


class _PartList(list):
    """A file that keeps what is written to it. Pickle hands over large bytes as they are, so nothing is copied."""

    write = list.append


def serialize(value: Any, in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> list[Any]:
    """Return the pickle of `value`, in parts. `in_band` receives each array's buffer, and returns false to take it."""
    parts = _PartList()
    _Pickler(parts, 5, buffer_callback=in_band).dump(value)
    return [part.raw() if isinstance(part, pickle.PickleBuffer) else part for part in parts]
