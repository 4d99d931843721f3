"""Random choices that the fields of one sample share, such as the crop of an image and of its mask."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

type Uniform = Callable[[], float]
"""Returns a new random number in [0, 1) on each call."""


class SampleRandom:
    """The random choices for one sample. `Decoder` enters this context while it decodes that sample.

    The n-th choice of a handler in one field is also its n-th choice in every other field. So fields stay aligned,
    and a user-defined handler that decodes one image twice still gets two different crops.

    Args:
        rng: The source of random numbers, or None for the global `random` module.
    """

    def __init__(self, rng: np.random.Generator | None) -> None:
        self._uniform: Uniform = random.random if rng is None else rng.random
        self._choices: dict[tuple[int, int], Any] = {}
        self._call_counts: dict[int, int] = {}

    def __enter__(self) -> SampleRandom:
        self._token = _current_sample.set(self)
        return self

    def __exit__(self, *exception_info: object) -> None:
        _current_sample.reset(self._token)

    def start_field(self) -> None:
        """Make each handler start again from its first choice."""
        self._call_counts.clear()

    def get_choice[T](self, handler: object, choose: Callable[[Uniform], T]) -> T:
        """Return the next choice of `handler`, calling `choose` unless an earlier field has made that choice."""
        call_index = self._call_counts.get(id(handler), 0)
        self._call_counts[id(handler)] = call_index + 1
        key = (id(handler), call_index)
        if key not in self._choices:
            self._choices[key] = choose(self._uniform)
        return self._choices[key]


# A context variable, because the handler protocol `f(key, data)` has no parameter for the sample.
_current_sample: ContextVar[SampleRandom | None] = ContextVar("current_sample", default=None)


def choose_for_sample[T](handler: object, choose: Callable[[Uniform], T]) -> T:
    """Return the result of `choose(uniform)` that `handler` uses for all fields of the current sample.

    Outside a `Decoder`, each call makes a new choice with the global `random` module.
    """
    sample_random = _current_sample.get()
    if sample_random is None:
        return choose(random.random)
    return sample_random.get_choice(handler, choose)
