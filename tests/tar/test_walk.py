import io
import random
import tarfile

import numpy as np
import pytest

from streamshard.tar.headers import parse_headers
from streamshard.tar.slicing import copy_slices
from streamshard.tar.walk import find_headers_sequentially
from tests.tar.helpers import create_tar_bytes

SIZES = [0, 1, 511, 512, 513, 1024, 3000, 4095, 4096, 4097, 70_000]


@pytest.mark.parametrize("reach", [512, 4096])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_header_walk_matches_tarfile(format, reach):
    rng = random.Random(0)
    sizes = [*rng.choices(SIZES, k=400), (16 << 20) - 1, 16 << 20, 1]
    files = {f"{'n' * rng.choice([1, 1, 120, 700])}{n}.bin": b"7" * size for n, size in enumerate(sizes)}
    data, found, offset = create_tar_bytes(files, format, mtime=1.5), [], 0
    while parsed := parse_headers(
        find_headers_sequentially(lambda at, size: data[at : at + size], offset, rng.randint(3, 40), reach)
    ):
        members, offset = parsed
        found += zip(map(bytes.decode, members.names), members.offsets, members.sizes)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        assert found == [(member.name, member.offset_data, member.size) for member in tar]


@pytest.mark.parametrize("longest", [31_999, 32_000])
def test_slices_are_exact_for_any_length(longest):
    rng = random.Random(0)
    lengths = np.array(rng.choices([0, 1, 9, 10, 999, 1000, 1001, 10_000, longest], k=600))
    data, starts, sizes = rng.randbytes(int(lengths.sum())), lengths.cumsum()[::2], lengths[1::2]
    assert copy_slices(data, starts, sizes) == [data[start : start + size] for start, size in zip(starts, sizes)]
