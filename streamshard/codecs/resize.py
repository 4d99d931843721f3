"""Bilinear, antialiased resizing of RGB pixels."""

import numpy as np

from streamshard.codecs.crops import AxisWindow


def resize_window(pixels: np.ndarray, windows: list[AxisWindow]) -> np.ndarray:
    """Resize the part of the uint8 (H, W, 3) array `pixels` that `windows` select, and return a view in that layout."""
    import torch

    rows, columns = windows
    # torch's fastest kernel needs contiguous pixels with the channels last.
    source = torch.from_numpy(np.ascontiguousarray(pixels[rows.source, columns.source])).unsqueeze(0)
    resized = torch.nn.functional.interpolate(
        source.permute(0, 3, 1, 2), scale_factor=(rows.scale, columns.scale), mode="bilinear", antialias=True
    )
    return resized.numpy()[0].transpose(1, 2, 0)[rows.output, columns.output]
