"""Comparison of decoded values and their types."""

import numpy as np
import torch
from PIL import Image


def assert_identical(actual, expected):
    if isinstance(expected, Image.Image):
        assert (actual.mode, actual.size, actual.tobytes()) == (expected.mode, expected.size, expected.tobytes())
        return
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_identical(*pair)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual, expected)
    else:
        assert repr(actual) == repr(expected)  # This distinguishes 0.0 from -0.0, and treats NaN as equal to NaN.
