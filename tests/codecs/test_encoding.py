import gzip
import io
import json
import subprocess
import sys
import uuid
import zipfile
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from streamshard.codecs.decode import Decoder
from streamshard.codecs.encode import ENCODERS, encode_field, make_encoder, numpy_dumps, torch_dumps
from streamshard.codecs.json_text import json_dumps
from tests.codecs.assertions import assert_identical
from tests.codecs.photographs import load_photograph


def create_sample_of_all_formats():
    pixels = np.asarray(load_photograph(40, 30))
    return {
        "__key__": "a",
        "txt": "naïve",
        "cls": 3,
        "id": np.int64(-7),
        "json": {"a": [1, 2.5, None, "é"], "big": 2**70, "inf": float("inf"), "pair": (1, 2)},
        "meta.json.gz": {"a": 1},
        "txt.gz": "hello",
        "bin": b"\x00\xff",
        "mp": {"a": [1, b"x"]},
        "cbor": {"a": [1, 2]},
        "npy": np.arange(6.0).reshape(2, 3),
        "npz": {"a": np.arange(3), "b": np.eye(2)},
        "pth": {"w": torch.arange(4)},
        "ten": [np.arange(3.0), np.ones((2, 2), np.int32)],
        "pyd": {"a": (1, 2)},
        "png": pixels,
        "float.png": pixels / 255.0,
        "jpg": load_photograph(40, 30),
        "ppm": pixels,
    }


def encode_and_decode(field, value):
    return Decoder([])({field: encode_field(field, value)})[field]


def test_webdataset_decodes_encoded_sample_to_same_values():
    decode_with_webdataset = webdataset.Decoder([webdataset.imagehandler("rgb8")])
    webdataset_sample = webdataset.writer.make_encoder(True)(create_sample_of_all_formats())
    webdataset_sample["ten"] = bytes(webdataset_sample["ten"])
    assert_identical(
        decode_with_webdataset(make_encoder(True)(create_sample_of_all_formats())),
        decode_with_webdataset(webdataset_sample),
    )


def test_encoding_does_not_depend_on_time(monkeypatch):
    def encode_sample():
        return make_encoder(True)(
            {**create_sample_of_all_formats(), "safetensors": {name: torch.ones(2) for name in "dcbae"}}
        )

    first = encode_sample()
    monkeypatch.setattr("time.time", lambda: 2e9)
    assert encode_sample() == first
    assert first["txt.gz"][4:8] == bytes(4)
    for field in ("npz", "pth"):
        assert {member.date_time[0] for member in zipfile.ZipFile(io.BytesIO(first[field])).infolist()} == {1980}


def test_tensor_slice_is_saved_without_unused_storage():
    table = torch.arange(100_000).reshape(-1, 10)
    assert torch_dumps({"row": [table[5]]}) == torch_dumps({"row": [table[5].clone()]})


def test_npz_members_are_stored_in_c_order():
    array = np.zeros((100, 50)).T
    data = encode_field("npz", {"file": array})
    assert numpy_dumps(array.copy(order="C")) in data


@pytest.mark.parametrize("dtype", ["?", ">i4", "<f2", "c8", "U3", "M8[ns]", [("a", "<i2"), ("名", "<f4", (2,))]])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy_encoding_matches_numpy(dtype, shape):
    array = np.ones(shape, dtype)
    stream = io.BytesIO()
    np.save(stream, array)
    assert [numpy_dumps(array), numpy_dumps(array)] == [stream.getvalue()] * 2  # the second reuses the header
    assert_identical(encode_and_decode("npy", array), array)


def test_safetensors_encodes_views_shared_tensors_and_arrays():
    tensor = torch.arange(6).reshape(2, 3).bfloat16()
    array = np.arange(6).reshape(2, 3).T
    assert_identical(encode_and_decode("safetensors", {"a": tensor, "b": tensor.T}), {"a": tensor, "b": tensor.T})
    assert_identical(encode_and_decode("safetensors", {"a": array}), {"a": torch.tensor(array)})
    assert_identical(
        encode_and_decode("safetensors", {"a": array, "b": tensor}), {"a": torch.tensor(array), "b": tensor}
    )


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([float("nan"), None, float("-inf")], [float("nan"), None, float("-inf")]),
        ([2**64, -(2**63) - 1], [2**64, -(2**63) - 1]),
        ([np.float32(0.1), np.int8(3), np.bool_(True)], [float(np.float32(0.1)), 3, True]),
        ({"a": np.array([1.5, np.nan]), "t": torch.tensor([2])}, {"a": [1.5, float("nan")], "t": [2]}),
        (["\ud800"], ["\ud800"]),
        (None, None),
    ],
)
def test_json_encoding_preserves_values(value, expected):
    assert_identical(json.loads(encode_field("json", value)), expected)


@pytest.mark.parametrize("value", [1, True, 1.0, np.uint8(1), np.array(1), torch.tensor(1), torch.tensor([1.0])])
def test_whole_number_of_any_type_encodes_as_class(value):
    assert encode_field("cls", value) == b"1"


def test_png_encoding_preserves_16_bit_pixels():
    depth = np.array([[0, 300, 65535]], np.uint16)
    assert np.asarray(Image.open(io.BytesIO(encode_field("png", depth)))).tolist() == depth.tolist()


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("cls", 2.5, "whole number"),
        ("cls", torch.tensor(2.5), "whole number"),
        ("cls", torch.tensor([1, 2]), "2 elements"),
        ("cls", None, "whole number"),
        ("txt", 5, "expected str"),
        ("txt", "\ud800", "surrogates"),
        ("a.json", {"a": [{1: "x"}]}, "key 1"),
        ("json", [uuid.UUID(int=1)], "UUID"),
        ("json", np.datetime64(1, "ns"), "datetime64"),
        ("mp", 2**64, "range"),
        ("npy", np.array([{}]), "pickled"),
        ("npy", [1, "a"], "expected an array"),
        ("npy", np.ma.array([1], mask=[True]), "mask"),
        ("npz", np.zeros(2), "dict"),
        ("npz", {"a\0b": np.zeros(2)}, "name"),
        ("png", np.full((2, 2), 7.0), "from 0 to 1"),
        ("png", np.full((2, 2), np.nan), "from 0 to 1"),
        ("png", np.full((2, 2), 70_000, np.int32), "int32"),
        ("png", np.zeros((3, 8, 8), np.uint8), "shape"),
        ("label.gz", 5, "no encoder turns int into .label"),
        (7, b"", "string"),
    ],
)
def test_lossy_encoding_error_names_field(field, value, cause):
    with pytest.raises(ValueError, match=f"field {field!r}.*{cause}"):
        make_encoder(True)({field: value})


def test_bytes_and_text_are_not_encoded_again():
    sample = {"_meta": object(), "json": "not json", "npy": b"raw", "x.GZ": b"a", "v": memoryview(np.ones(1, "<u2"))}
    encoded = make_encoder(True)(sample)
    assert gzip.decompress(encoded.pop("x.GZ")) == b"a"
    assert encoded == {"_meta": sample["_meta"], "json": b"not json", "npy": b"raw", "v": b"\1\0"}


def test_encoder_argument_may_be_false_dict_or_function():
    sample = {"cls": 3, "hex": 255}
    assert make_encoder(False)(sample) == make_encoder(None)(sample) == sample
    assert make_encoder({**ENCODERS, ".hex": hex})(sample) == {"cls": b"3", "hex": b"0xff"}
    assert make_encoder(lambda sample: {"n": b"%d" % len(sample)})(sample) == {"n": b"2"}
    with pytest.raises(ValueError, match=r"'cls'.*returned int"):
        make_encoder({"cls": abs})(sample)
    with pytest.raises(ValueError, match="encoder must be"):
        make_encoder("yes")


def test_basic_formats_import_neither_torch_nor_media_libraries():
    script = """
import sys, numpy
from streamshard.codecs import decode, encode, image_decoder, media
sample = encode.make_encoder(True)({"cls": 1, "json.gz": {}, "npz": {"a": numpy.ones(2)}})
decode.Decoder(["pil", image_decoder.ImageDecoder(8), media.torch_audio])(sample)
encode.encode_field("safetensors", {"a": numpy.ones(2)})
print(sorted({"torch", "PIL", "webdataset", "av", "soundfile"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("item", [1, 2**70, True, None, "é", "\ud800", float("nan"), (1, "é")])
def test_flat_dict_encoding_matches_general_json_encoding(item):
    assert encode_field("json", {"a": item}) == json_dumps({"a": item})
    with pytest.raises(ValueError, match="key 1"):
        encode_field("json", {1: item})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("npy", np.ones(2, ml_dtypes.bfloat16)),
        ("npy", np.zeros(2, [("a", int), ("b", ml_dtypes.bfloat16, 3)])),
        ("npz", {"a": np.ones(2, ml_dtypes.float8_e5m2)}),
        ("webp", np.full((2, 2), 300, np.uint16)),
        ("ppm", np.zeros((2, 2, 4), np.uint8)),
    ],
)
def test_unsupported_dtype_or_image_mode_is_rejected(field, value):
    with pytest.raises(ValueError, match="cannot hold"):
        encode_field(field, value)


def test_big_endian_values_and_ordered_dict_order_are_preserved():
    assert Decoder().decode1("ten", encode_field("ten", np.array([1, 2], ">i4")))[0].tolist() == [1, 2]
    reordered = OrderedDict(a=1, b=2)
    reordered.move_to_end("a")
    assert encode_field("json", {"inner": reordered}) == b'{"inner":{"b":2,"a":1}}'
