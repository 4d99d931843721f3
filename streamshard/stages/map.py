"""Stages that call a user-defined function for each sample."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streamshard.errors import ShardError
from streamshard.pipeline.context import Context
from streamshard.pipeline.handlers import Handler, reraise_exception
from streamshard.pipeline.stage import describe_function
from streamshard.stages.fields import create_missing_field_error
from streamshard.stages.sample_stage import DROP, SampleStage


class Map(SampleStage):
    """Replace each sample with `f(sample)`. A dict keeps the `__key__` of the sample.

    Args:
        f: The function. If it returns None, the sample is dropped.
        handler: Receives each exception of `f`, and returns true to skip the sample.
        drops: Must be true if `f` may return None and the loader could otherwise count the samples.
        uses_rng: False promises that `f` does not use the global random generators, which saves seeding them.
    """

    def __init__(
        self, f: Callable[..., Any], handler: Handler = reraise_exception, *, drops: bool = False, uses_rng: bool = True
    ) -> None:
        super().__init__(handler)
        self.declare_user_code(uses_rng)
        self.function = f
        self.name = describe_function("map", f)
        self.changes_count |= drops

    def process_sample(self, sample: Any, *rng: np.random.Generator) -> Any:
        result = self.function(sample, *rng)
        if result is None:
            return DROP
        if isinstance(result, dict) and isinstance(sample, dict) and "__key__" in sample:
            result["__key__"] = sample["__key__"]
        return result

    def check_drop(self, sample: Any, context: Context) -> None:
        if context.requires_counts and not self.changes_count:
            key = f" for {sample.get('__key__')!r} of {sample.get('__url__')}" if isinstance(sample, dict) else ""
            raise ShardError(
                f"{self.name} returned None{key}, but the loader has computed its steps from the number of samples. "
                "If the function is meant to drop samples, pass drops=True."
            )


class RandomMap(Map):
    """Replace each sample with `f(sample, rng)`, where `rng` is a `numpy.random.Generator` seeded for the sample.

    Args:
        f: The function. It must take all its random numbers from `rng`, and so can run in worker threads.
        handler: Receives each exception of `f`, and returns true to skip the sample.
        drops: Must be true if `f` may return None and the loader could otherwise count the samples.
    """

    takes_rng = True

    def __init__(
        self, f: Callable[[Any, np.random.Generator], Any], handler: Handler = reraise_exception, *, drops: bool = False
    ) -> None:
        super().__init__(f, handler, drops=drops, uses_rng=False)
        self.name = describe_function("random_map", f)


class MapDict(SampleStage):
    """Apply a function to each named field of a dict.

    Args:
        handler: Receives each exception, and returns true to skip the sample.
        uses_rng: False promises that the functions do not use the global random generators.
        **functions: The function for each field.
    """

    name = "map_dict"

    def __init__(
        self, handler: Handler = reraise_exception, *, uses_rng: bool = True, **functions: Callable[[Any], Any]
    ) -> None:
        super().__init__(handler)
        self.declare_user_code(uses_rng)
        self.functions = functions

    def process_sample(self, sample: Any) -> Any:
        for field, function in self.functions.items():
            if field not in sample:
                raise create_missing_field_error(sample, [field])
            sample[field] = function(sample[field])
        return sample


class MapTuple(SampleStage):
    """Apply the first function to the first element of a tuple, and so on.

    Args:
        *functions: The function for each element. None leaves an element unchanged.
        handler: Receives each exception, and returns true to skip the sample.
        uses_rng: False promises that the functions do not use the global random generators.
    """

    name = "map_tuple"

    def __init__(
        self, *functions: Callable[[Any], Any] | None, handler: Handler = reraise_exception, uses_rng: bool = True
    ) -> None:
        super().__init__(handler)
        self.declare_user_code(uses_rng)
        self.functions = [(index, function) for index, function in enumerate(functions) if function is not None]

    def process_sample(self, sample: Any) -> Any:
        if not isinstance(sample, (tuple, list)):
            raise TypeError(f"map_tuple needs tuples, not {type(sample).__name__}: put to_tuple before it.")
        values = list(sample)
        for index, function in self.functions:
            if index < len(values):
                values[index] = function(values[index])
        return tuple(values)


class Select(SampleStage):
    """Keep the samples for which `predicate` is true.

    Args:
        predicate: A function of the sample.
        handler: Receives each exception of `predicate`, and returns true to skip the sample.
        uses_rng: False promises that `predicate` does not use the global random generators.
    """

    def __init__(
        self, predicate: Callable[[Any], object], handler: Handler = reraise_exception, *, uses_rng: bool = True
    ) -> None:
        super().__init__(handler)
        self.declare_user_code(uses_rng)
        self.predicate = predicate
        self.name = describe_function("select", predicate)
        self.changes_count = True

    def process_sample(self, sample: Any) -> Any:
        return sample if self.predicate(sample) else DROP
