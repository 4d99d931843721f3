"""The checks of WebLoader's arguments."""

from streamshard.order.ids import MAX_WORKERS
from streamshard.order.tails import TAILS

WORKER_TYPES = ("process", "thread")


def check_arguments(
    batch_size: int | None,
    drop_last: bool,
    num_workers: int,
    timeout: float,
    prefetch_factor: int | None,
    tail: str,
    worker_type: str,
) -> None:
    for name, value, choices in (("tail", tail, TAILS), ("worker_type", worker_type, WORKER_TYPES)):
        if value not in choices:
            raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
    if not 0 <= num_workers <= MAX_WORKERS:
        raise ValueError(f"num_workers={num_workers} must be from 0 to {MAX_WORKERS}.")
    if timeout < 0 or (prefetch_factor is not None and prefetch_factor < 1):
        raise ValueError(f"timeout={timeout} must be at least 0, and prefetch_factor={prefetch_factor} at least 1.")
    if drop_last and batch_size is None:
        raise ValueError("drop_last needs a batch_size. For a dataset's own batches, use batched(n, partial=False).")
