"""What a dataset and a loader have in common: a list of stages, looping and a length."""

import sys
from dataclasses import replace
from typing import Any, Self

from streamshard.datasets.fluid import FluidInterface
from streamshard.integrations.webdataset import translate_stage
from streamshard.stages.generator import GeneratorStage
from streamshard.stages.repeat import Looping


class StageList(FluidInterface):
    _looping = Looping()  # A subclass may assign `nsamples` before it calls `__init__`.

    def __init__(self, stages: list[Any]) -> None:
        self.pipeline = stages
        self._looping = Looping()
        self._length: int | None = None
        self._reset()

    def _reset(self) -> None:
        """Discard what has been compiled or started, which a copy must not share."""

    def _derive(self, stages: list[Any]) -> Self:
        derived = object.__new__(type(self))
        vars(derived).update(vars(self), pipeline=stages)
        derived._reset()
        return derived

    def compose(self, *stages: Any, uses_rng: bool = True) -> Self:
        """Return a new pipeline with more stages.

        Args:
            *stages: Built-in stages, functions from iterator to iterator, or objects with a method `run`.
            uses_rng: False promises that those functions and objects do not use the global random generators.
        """
        if not uses_rng:
            stages = tuple(GeneratorStage.wrap(translate_stage(stage), uses_rng=False) for stage in stages)
        return self._derive([*self.pipeline, *stages])

    def copy(self) -> Self:
        """Return an independent pipeline with the same stages, settings and epoch."""
        return self._derive(list(self.pipeline))

    def append(self, f: Any) -> None:
        """Add the stage `f` to this object."""
        self.pipeline.append(f)

    def stage(self, i: int) -> Any:
        """Return the stage at index `i`."""
        return self.pipeline[i]

    def with_epoch(self, nsamples: int = -1, nbatches: int = -1) -> Self:
        """End each epoch after a number of items, repeating the data as needed. It changes and returns this object.

        Args:
            nsamples: The number of items. A dataset counts them in each worker, and a loader counts its steps.
            nbatches: The same. The larger of the two applies.
        """
        limit = max(nsamples, nbatches)
        return self._set_looping(Looping(None, int(limit) if limit > 0 else None))

    def repeat(self, nepochs: int = -1, nbatches: int = -1) -> Self:
        """Traverse the data several times in each epoch. It changes and returns this object.

        Args:
            nepochs: The number of repetitions. By default it is infinite.
            nbatches: If positive, the epoch also ends after this many items.
        """
        repetition_count, limit = (int(count) if count > 0 else None for count in (nepochs, nbatches))
        return self._set_looping(Looping(repetition_count, limit))

    def with_length(self, n: int, silent: bool = True) -> Self:
        """Give `len` a value, which affects nothing else. It changes and returns this object.

        Args:
            n: The length.
            silent: Has no effect.
        """
        self._length = int(n)
        return self

    @property
    def nsamples(self) -> int:
        """The number of items from `with_epoch` or `repeat`, or -1. It can be assigned."""
        return self._looping.limit or -1

    @nsamples.setter
    def nsamples(self, count: int | None) -> None:
        self._set_looping(replace(self._looping, limit=int(count) if count is not None and count > 0 else None))

    @property
    def repetitions(self) -> int:
        """The traversals of the data in each epoch, or `sys.maxsize` for infinitely many. It can be assigned."""
        return self._looping.repetition_count or sys.maxsize

    @repetitions.setter
    def repetitions(self, count: int) -> None:
        self._set_looping(replace(self._looping, repetition_count=int(count) if 0 < count < sys.maxsize else None))

    def _set_looping(self, looping: Looping) -> Self:
        if looping != self._looping:
            self._looping = looping
            self._reset()
        return self

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Call `close` on each stage that has it."""
        for stage in self.pipeline:
            if hasattr(stage, "close"):
                stage.close()
