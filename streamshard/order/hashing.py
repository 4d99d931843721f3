"""Randomness as a pure function of a seed and a position.

Saved states rely on these numbers, so they are implemented here: numpy does not promise stable streams.
"""

import math
from hashlib import blake2b

import numpy as np

_INCREMENT, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK_64 = (1 << 64) - 1
_FEISTEL_ROUNDS = 6
_MAX_SORTED_SIZE = 4096
"""Up to this size a permutation is a sort by random numbers, which is exactly uniform."""


def derive_seed(*parts: int | str) -> int:
    """Return a 64-bit seed for one purpose, such as `derive_seed(seed, epoch, purposes.SAMPLE_ORDER)`."""
    text = "/".join(part if isinstance(part, str) else str(int(part)) for part in parts)
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def generate_bits(seed: int, positions: np.ndarray) -> np.ndarray:
    """Return 64 random bits for each position: the SplitMix64 stream that starts at `seed`."""
    bits = positions.astype(np.uint64) * np.uint64(_INCREMENT) + np.uint64(seed)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(_FIRST_MULTIPLIER)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(_SECOND_MULTIPLIER)
    bits ^= bits >> np.uint64(31)
    return bits


def generate_scalar_bits(seed: int, position: int) -> int:
    """Return `generate_bits` for one position, without the overhead of numpy."""
    bits = (position * _INCREMENT + seed) & _MASK_64
    bits = ((bits ^ (bits >> 30)) * _FIRST_MULTIPLIER) & _MASK_64
    bits = ((bits ^ (bits >> 27)) * _SECOND_MULTIPLIER) & _MASK_64
    return bits ^ (bits >> 31)


def generate_uniform(seed: int, positions: np.ndarray) -> np.ndarray:
    """Return a number in [0, 1) for each position."""
    return (generate_bits(seed, positions) >> np.uint64(11)).view(np.int64) * 2.0**-53


def generate_integers(seed: int, positions: np.ndarray, limits: np.ndarray | int) -> np.ndarray:
    """Return an integer in [0, limit) for each position."""
    return (generate_uniform(seed, positions) * limits).astype(np.int64)


def choose_weighted(seed: int, positions: np.ndarray, cumulative_weights: np.ndarray) -> np.ndarray:
    """Return an index into `cumulative_weights` for each position, with probability proportional to its weight."""
    return cumulative_weights.searchsorted(generate_uniform(seed, positions) * cumulative_weights[-1], "right")


def permute(seed: int, size: int, positions: np.ndarray) -> np.ndarray:
    """Return the images of `positions` under a permutation of range(size). Memory does not grow with `size`."""
    if size <= _MAX_SORTED_SIZE:
        return np.argsort(generate_bits(seed, np.arange(size)), kind="stable")[positions]
    result = _apply_feistel_network(seed, size, positions)
    while len(out_of_range := np.flatnonzero(result >= size)):
        result[out_of_range] = _apply_feistel_network(seed, size, result[out_of_range])
    return result


def _apply_feistel_network(seed: int, size: int, values: np.ndarray) -> np.ndarray:
    """Permute the smallest near-square grid that contains range(size)."""
    column_count = math.isqrt(size - 1) + 1
    row_count = -(-size // column_count)
    left, right = np.divmod(values, column_count)
    for round_seed in generate_bits(seed, np.arange(_FEISTEL_ROUNDS)).tolist():
        high_bits = generate_bits(round_seed, right) >> np.uint64(32)
        left += (high_bits * np.uint64(row_count) >> np.uint64(32)).view(np.int64)
        left -= row_count * (left >= row_count)
        left, right, row_count, column_count = right, left, column_count, row_count
    return left * column_count + right
