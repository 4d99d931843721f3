import io
import os
import pickle

import pytest
import torch

from streamshard import Decoder, DecodingError
from tests.codecs.assertions import assert_identical

MATRIX = torch.arange(24.0).reshape(4, 6)


def save_to_bytes(value, **options):
    output = io.BytesIO()
    torch.save(value, output, **options)
    return output.getvalue()


def decode_pth(data):
    return Decoder()({"pth": data})["pth"]


@pytest.mark.parametrize(
    "value",
    [
        [MATRIX.bfloat16(), MATRIX.bool(), MATRIX.T, MATRIX[1:, ::2], torch.empty(0, 3)],
        {"values": [None, True, 1 << 70, 0.5, b"bytes", "é", torch.Size([2]), torch.float32]},
        torch.nn.Linear(2, 2).state_dict(),
    ],
)
def test_tensors_and_plain_values_round_trip(value):
    assert_identical(decode_pth(save_to_bytes(value)), value)


def test_legacy_format_loads_or_is_named_in_error():
    data = save_to_bytes(MATRIX, _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(DecodingError, match=r"before torch 1\.6"):
            decode_pth(data)
    else:
        assert_identical(decode_pth(data), MATRIX)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("protocol", [2, 4])
def test_pickled_code_is_not_run(tmp_path, protocol):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(DecodingError, match="more than tensors"):
        decode_pth(save_to_bytes(CreatesDirectory(), pickle_protocol=protocol))
    assert not (tmp_path / "created").exists()
