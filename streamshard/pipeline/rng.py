"""Seeding the global generators of `random`, numpy and torch for user code, and restoring them after it.

Only the main thread does either. Another thread would interfere with the random numbers of the main thread.
"""

import ctypes
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_LOW_BITS = 0xFFFFFFFF
_MT19937_STATE_BYTES = 4 * 625
"""624 words and a position."""
_END = object()

_installed_stream: RngStream | None = None
_latest_numpy_state: tuple[bytes | None, dict[str, Any]] = None, {}


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def seed_global_rng(seed: int) -> None:
    if _installed_stream is not None:
        _installed_stream.uninstall()
    # numpy and torch run the same algorithm from 32 bits, so each gets a different half of the seed.
    random.seed(seed)
    np.random.seed(seed & _LOW_BITS)
    torch.default_generator.manual_seed(seed >> 32)


class RngStream:
    """One continuous sequence of the global generators, for a generator stage.

    It stays installed until other code needs the generators, because exchanging their states is slow.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, torch.Tensor] | None = None
        self._bit_generator: np.random.BitGenerator | None = None
        """This stream's generator for numpy or, while the stream is installed, the one that it replaced."""

    def install(self) -> None:
        global _installed_stream
        if _installed_stream is self or not is_main_thread():
            return
        if _installed_stream is not None:
            _installed_stream.uninstall()
        self._exchange_bit_generator()
        if self._states is None:
            seed_global_rng(self._seed)
        else:
            random.setstate(self._states[0])
            torch.default_generator.set_state(self._states[1])
        _installed_stream = self

    def uninstall(self) -> None:
        global _installed_stream
        self._states, _installed_stream = (random.getstate(), torch.default_generator.get_state()), None
        self._exchange_bit_generator()

    def _exchange_bit_generator(self) -> None:
        replaced = np.random.get_bit_generator()
        np.random.set_bit_generator(self._bit_generator or np.random.MT19937(0))
        self._bit_generator = replaced


class preserve_rng:
    """A context manager that restores the global generators after its block."""

    def __init__(self, is_enabled: bool = True) -> None:
        self._is_enabled = is_enabled and is_main_thread()

    def __enter__(self) -> None:
        global _installed_stream
        if self._is_enabled:
            self._states = random.getstate(), _get_numpy_state(), torch.default_generator.get_state()
            self._outer_stream, _installed_stream = _installed_stream, None

    def __exit__(self, *_: object) -> None:
        global _installed_stream
        if self._is_enabled:
            if _installed_stream is not None:
                _installed_stream.uninstall()
            random.setstate(self._states[0])
            np.random.set_state(self._states[1])
            torch.default_generator.set_state(self._states[2])
            _installed_stream = self._outer_stream


def _get_numpy_state() -> dict[str, Any]:
    """Return numpy's state. Converting it takes half of the time of `preserve_rng`, so an unchanged one is reused."""
    global _latest_numpy_state
    generator = np.random.get_bit_generator()
    is_default = type(generator) is np.random.MT19937
    words = ctypes.string_at(generator.ctypes.state_address, _MT19937_STATE_BYTES) if is_default else None
    # Taking the cached normal deviate is the one draw that leaves the words unchanged.
    if words is None or words != _latest_numpy_state[0] or _latest_numpy_state[1]["has_gauss"]:
        _latest_numpy_state = words, _read_numpy_state()
    return _latest_numpy_state[1]


def _read_numpy_state() -> dict[str, Any]:
    state = np.random.get_state(legacy=False)
    # numpy restores a state from lists more than ten times as fast as from arrays.
    values = {name: item.tolist() if isinstance(item, np.ndarray) else item for name, item in state["state"].items()}
    return {**state, "state": values}


def preserve_rng_around_each[T](items: Iterator[T]) -> Iterator[T]:
    """Yield the same items, and restore the global generators after the creation of each."""
    while True:
        with preserve_rng():
            item: Any = next(items, _END)
        if item is _END:
            return
        yield item
        del item
