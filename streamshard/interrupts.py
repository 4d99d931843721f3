"""Deferring signal handlers during short critical sections, such as starting a process.

A `KeyboardInterrupt` raised there loses the id of the new process, or is swallowed by an at-fork hook.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

DEFERRED_SIGNALS = {signal.SIGINT}
"""SIGTERM is not deferred by default: in torch's workers, Python cannot see its native handler."""

_original_handlers: dict[int, Callable[[int, Any], object]] = {}


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer the handlers of `DEFERRED_SIGNALS` until the end of the block."""
    # Signal handlers run only in the main thread.
    if _original_handlers or threading.current_thread() is not threading.main_thread():
        yield
        return
    deferred_calls: list[Callable[[], object]] = []
    try:
        for signal_number in DEFERRED_SIGNALS:
            if callable(handler := signal.getsignal(signal_number)):
                signal.signal(signal_number, partial(_defer_call, deferred_calls, handler))
                _original_handlers[signal_number] = handler
        yield
    finally:
        _restore_handlers()
        for call in deferred_calls:
            call()


def _defer_call(deferred_calls: list[Callable[[], object]], handler: Callable[..., object], *arguments: object) -> None:
    deferred_calls.append(partial(handler, *arguments))


def _restore_handlers() -> None:
    while _original_handlers:
        signal.signal(*_original_handlers.popitem())


os.register_at_fork(after_in_child=_restore_handlers)
