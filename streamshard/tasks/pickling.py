"""Pickling user code whose annotations may name types that are imported only for a type checker."""

import io
from annotationlib import Format, ForwardRef, get_annotations
from types import FunctionType
from typing import Any

import cloudpickle


class CodePickler(cloudpickle.Pickler):
    """A cloudpickle pickler that converts a function's annotations to strings if evaluating them fails."""

    def reducer_override(self, value: Any) -> Any:
        """Return the reduction of `value`, as `pickle.Pickler.reducer_override` specifies."""
        if type(value) is ForwardRef:
            return ForwardRef, (value.__forward_arg__,)
        try:
            return super().reducer_override(value)
        except NameError:
            if type(value) is not FunctionType:
                raise
            value.__annotations__ = get_annotations(value, format=Format.STRING)
            return super().reducer_override(value)


def pickle_code(value: Any) -> bytes:
    """Return the pickle of `value`, which may contain lambdas and closures."""
    CodePickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
