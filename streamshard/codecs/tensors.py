"""Encoding and decoding of .pth and .safetensors files. torch is imported only when a value needs it."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

from streamshard.codecs.arrays import check_named_arrays, convert_to_array
from streamshard.errors import DecodingError


def torch_dumps(value: Any) -> bytes:
    """Return the bytes that `torch.save` writes, without the unused storage of tensor slices.

    Args:
        value: Any value that `torch.save` supports. Slices are found inside plain dicts, lists and tuples.
    """
    import torch

    stream = io.BytesIO()
    torch.save(compact_tensors(value), stream)
    return stream.getvalue()


def compact_tensors(value: Any) -> Any:
    """Return `value` with a copy of each tensor that views a larger storage, all of which torch would serialize."""
    import torch

    if type(value) is dict:
        return {key: compact_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple) and not set(map(type, value)) <= {int, float, str}:
        return type(value)(map(compact_tensors, value))
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        has_unused_storage = value.untyped_storage().nbytes() > value.nbytes
        if has_unused_storage:
            return value.detach().clone().requires_grad_(value.requires_grad)
    return value


def torch_loads(data: bytes) -> Any:
    """Load the .pth file `data` onto the CPU without running code from it."""
    import torch

    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not data.startswith(b"PK"):
            raise DecodingError(
                "it is damaged, or in the format from before torch 1.6, which torch does not load with weights_only; "
                "if you trust it, decode it with a user-defined handler that calls torch.load(weights_only=False)"
            ) from error
        raise DecodingError(
            "it is damaged, or holds more than tensors and plain values; "
            "if you trust it, allow its classes with torch.serialization.add_safe_globals"
        ) from error


def safetensors_dumps(arrays: Mapping[str, Any]) -> bytes:
    """Return the arrays or tensors in `arrays` as a .safetensors file."""
    check_named_arrays(arrays)
    if "__metadata__" in arrays:
        raise ValueError("safetensors reserves the name __metadata__")
    if not any(hasattr(value, "detach") for value in arrays.values()):
        import safetensors.numpy

        return safetensors.numpy.save({name: convert_to_array(value) for name, value in arrays.items()})

    import safetensors.torch
    import torch

    def copy_to_contiguous_tensor(value: Any) -> torch.Tensor:
        # Always a copy: safetensors rejects tensors that are not contiguous or that share memory.
        if isinstance(value, torch.Tensor):
            return value.detach().clone(memory_format=torch.contiguous_format)
        return torch.tensor(convert_to_array(value))

    return safetensors.torch.save({name: copy_to_contiguous_tensor(value) for name, value in arrays.items()})


def safetensors_loads(data: bytes) -> dict[str, Any]:
    """Return the contents of the .safetensors file `data` as torch tensors, because numpy has no bfloat16."""
    import safetensors.torch

    # The library returns the names in a different order on each call.
    return dict(sorted(safetensors.torch.load(data).items()))
