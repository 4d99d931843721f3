import numpy as np
import pytest
import torch

from tests.shards import write_shards


@pytest.fixture(scope="package", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="package")
def arrays(tmp_path_factory):
    """200 samples of 512 KB, each filled with its number."""

    def make(n):
        return {"__key__": f"{n}", "cls": n, "npy": np.full((256, 512), n, np.float32)}

    return write_shards(tmp_path_factory.mktemp("arrays"), [60, 60, 80], sample_factory=make)
