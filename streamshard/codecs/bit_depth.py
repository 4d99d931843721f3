"""The range of 16-bit, 32-bit and float images, and their reduction to 8 bits.

Such a file may be a photograph that uses the whole range of its type, or a label map with small ids. Its header does
not say which, so the values decide.
"""

import numpy as np

from streamshard.errors import DecodingError

_MIN_LEVEL_COUNT = 16
_REMEDY = 'decode it with the image mode "raw" or "torchraw", or name its field in ImageDecoder(masks=...)'


def find_white_level(values: np.ndarray) -> int:
    """Return the value that stands for white in `values`: 1, 255 or 65,535.

    It is 255 wherever webdataset, which clips at 255, keeps the values. That includes 16-bit label maps whose only
    larger value is 65,535, the usual id of ignored pixels.
    """
    min_value, max_value = values.min(), values.max()
    if values.dtype == np.uint16:
        has_large_values = max_value > 255 and np.any((values > 255) & (values < 65_535))
        return 65_535 if has_large_values else 255
    if not (min_value >= 0 and max_value <= 255):  # also true of NaN
        raise DecodingError(
            f"its {values.dtype} pixels range from {min_value} to {max_value}, and an image mode needs 0 to 255, "
            f"or floats from 0 to 1; {_REMEDY}"
        )
    has_fractions = values.dtype.kind == "f" and np.any(values != np.floor(values))
    return 1 if has_fractions and max_value <= 1 else 255


def reduce_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Return `values` as uint8, or raise `DecodingError` if that merges its values into very few levels."""
    if values.ndim == 3 and values.shape[2] in (2, 4):
        alpha = (values[:, :, -1] >> 8).astype(np.uint8)
        return np.dstack([reduce_to_8_bits(values[:, :, :-1]), alpha])
    white_level = find_white_level(values)
    if white_level == 65_535:
        reduced = (values >> 8).astype(np.uint8)
    elif white_level == 255:
        reduced = np.minimum(values, 255).astype(np.uint8)
    else:
        reduced = np.rint(values * 255).astype(np.uint8)
    level_count = np.count_nonzero(np.bincount(reduced.ravel()))
    is_lossless = white_level == 255 and values.dtype.kind != "f"
    if not is_lossless and level_count <= _MIN_LEVEL_COUNT and (value_count := len(np.unique(values))) > level_count:
        raise DecodingError(
            f"8 bits would reduce its {value_count:,} distinct {values.dtype} values, from {values.min()} to "
            f"{values.max()}, to {level_count}; {_REMEDY}"
        )
    return reduced
