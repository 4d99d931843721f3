import fractions
import gzip
import io
import json
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamshard import (
    Continue,
    Decoder,
    DecodingError,
    ImageDecoder,
    ImageHandler,
    basichandlers,
    gzfilter,
    handle_extension,
    numpy_dumps,
    torch_audio,
    unpickle,
)
from streamshard.codecs.encode import encode_field
from streamshard.codecs.views import ViewColumn, materialize_column
from tests.codecs.assertions import assert_identical
from tests.codecs.test_encoding import create_sample_of_all_formats

PUBLIC_SHARDS = Path(__file__).parents[3] / "shared" / "shards"


def test_bytes_from_webdataset_decode_as_in_webdataset():
    sample = webdataset.writer.make_encoder(True)(create_sample_of_all_formats())
    sample["ten"] = bytes(sample["ten"])
    expected = webdataset.Decoder([webdataset.imagehandler("rgb8")])(sample)
    decoder = Decoder(["rgb8", "pickle"])
    assert_identical(decoder(sample), expected)
    for field, value in sample.items():
        assert_identical(materialize_column(decoder.decode_column(field, [value] * 2)), [expected[field]] * 2)


@pytest.mark.skipif(not PUBLIC_SHARDS.is_dir(), reason="the public shards are absent")
@pytest.mark.parametrize("source", ["clip-retrieval", "vla_foundry", "webdataset"])
def test_public_shards_decode_as_in_webdataset(source):
    decoder, webdataset_decoder = Decoder(["rgb8"]), webdataset.Decoder([webdataset.imagehandler("rgb8")])
    decoded_count = 0
    for path in sorted((PUBLIC_SHARDS / source).glob("*.t[ag][rz]"))[:5]:
        with tarfile.open(path) as archive:
            for member in [member for member in archive if member.isfile()][:30]:
                field = Path(member.name).name.partition(".")[2].lower()
                sample = {field: archive.extractfile(member).read()}
                value = decoder(sample)
                assert_identical(value, webdataset_decoder(sample))
                decoded_count += not isinstance(value[field], bytes)
    assert decoded_count > 5


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=5) | st.integers(-(2**66), 2**66),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=5,
)
NUMERALS = st.from_regex(r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists((JSON_VALUES.map(json.dumps) | NUMERALS).map(str.encode), max_size=3))
@example([b"null", b"-0", b"-0.0", b'{"a":1,"b":2,"a":3}'])
@example([b"18446744073709551616"])
@example([b"1", b"[-9223372036854775809]"])
@example([b"\xef\xbb\xbf{}", '["é"]'.encode("utf-16"), b"1e999", b'"\\ud800"', b"NaN"])
def test_json_decoding_matches_json_module(texts):
    assert_identical(Decoder([]).decode_column("json", texts), [json.loads(text) for text in texts])


def test_null_is_none_and_msgpack_keys_may_be_numbers():
    sample = {"json": b"null", "mp": b"\xc0", "a.mp": encode_field("mp", {1: 2})}
    assert Decoder([])(sample) == {"json": None, "mp": None, "a.mp": {1: 2}}


def test_npy_column_has_read_only_views_until_copied():
    arrays = [np.arange(3), np.arange(3) + 1, np.ones((2, 2), ">f4"), np.arange(3)]
    values = [numpy_dumps(array) for array in arrays]
    column = Decoder([]).decode_column("npy", values)
    assert isinstance(column, ViewColumn)
    assert all(view.base is data and not view.flags.writeable for view, data in zip(column, values))
    assert_identical(column.materialize(), arrays)
    assert all(array.flags.writeable for array in column.materialize())


def test_decoded_arrays_are_writable():
    array = np.arange(3)
    data = numpy_dumps(array)
    sample = Decoder([])({"npy": data, "npz": encode_field("npz", {"a": array}), "ten": encode_field("ten", array)})
    arrays = [sample["npy"], sample["npz"]["a"], sample["ten"][0], basichandlers(".npy", data)]
    arrays.append(Decoder([]).decode_column("npy", [data, None])[0])
    arrays.append(Decoder([lambda key, data: None]).decode_column("npy", [data])[0])
    assert [array.flags.writeable for array in arrays] == [True] * 6


def test_unselected_fields_and_decoded_values_are_unchanged():
    sample = {"__key__": b"k", "__x.json": b"1", "cls": 3, "bin": b"1", "a.CLS": b"4", "b.cls": b"5"}
    assert Decoder([])(sample) == {**sample, "a.CLS": 4, "b.cls": 5}
    assert Decoder([], only="b.cls txt")(sample) == {**sample, "b.cls": 5}
    assert Decoder([], only=["txt"]).decode_column("cls", [b"1"]) == [b"1"]
    assert Decoder([]).decode_column("cls", [b"1", None, "2"]) == [1, None, "2"]
    assert Decoder([], pre=[], post=[])({"cls": b"1", "x.gz": b"?"}) == {"cls": b"1", "x.gz": b"?"}


def test_user_handler_precedes_defaults_and_may_return_none():
    def decode_odd_numbers(key, data):
        return (key, data) if int(data) % 2 else None

    column = [gzip.compress(b"1"), gzip.compress(b"2")]
    assert Decoder([decode_odd_numbers]).decode_column("a.cls.gz", column) == [(".a.cls", b"1"), 2]


@pytest.mark.parametrize("continue_class", [Continue, webdataset.autodecode.Continue])
def test_continue_passes_new_bytes_to_later_handlers(continue_class):
    def reverse_bytes(key, data):
        return continue_class(key[:-4], data[::-1]) if key.endswith(".rev") else None

    assert Decoder([reverse_bytes])({"cls.rev": b"21", "bin.rev": b"ab"}) == {"cls.rev": 12, "bin.rev": b"ba"}


def test_built_in_handlers_are_callable():
    assert gzfilter(".txt.gz", gzip.compress(b"a") + gzip.compress(b"b")) == Continue(".txt", b"ab")
    assert gzfilter(".txt", b"a") is basichandlers(".bin", b"a") is None
    assert basichandlers(".cls", b" 3\n") == 3


def test_handle_extension_matches_whole_suffixes():
    sample = dict.fromkeys(["seg.png", "a.seg.png", "xseg.png", "png", "a.raw"], b"abc")
    assert list(Decoder([handle_extension("SEG.png .raw", len)])(sample).values()) == [3, 3, b"abc", b"abc", 3]


def test_subclass_may_override_call():
    class UserHandler(ImageHandler):
        def __call__(self, key, data):
            return "overridden"

    assert Decoder([UserHandler("l")])({"png": b""}) == {"png": "overridden"}


def test_decoder_is_picklable_after_use():
    decoder = Decoder(["pil", "pickle", torch_audio, ImageDecoder(8)])
    sample = {"cls.gz": gzip.compress(b"1"), "bin": b"2"}
    decoded = decoder(sample)
    copy = pickle.loads(pickle.dumps(decoder))
    assert copy(sample) == decoded == {"cls.gz": 1, "bin": b"2"}
    assert not copy.has_user_code


def test_pickles_load_only_on_request():
    value = fractions.Fraction(1, 3)
    sample = {"pkl": pickle.dumps(value)}
    assert Decoder([])(sample) == sample
    assert Decoder(["pickle"])(sample) == Decoder([unpickle])(sample) == {"pkl": value}
    for field, save in {
        "npy": lambda file: np.save(file, np.array([value])),
        "npz": lambda file: np.savez(file, a=np.array([value])),
        "pth": lambda file: torch.save(value, file),
    }.items():
        save(stream := io.BytesIO())
        with pytest.raises(DecodingError, match=r"pickled|more than tensors"):
            Decoder([])({field: stream.getvalue()})


@pytest.mark.parametrize("field", ["json", "meta.json.gz", "mp", "npy", "npz", "pth", "png", "jpg", "safetensors"])
def test_error_names_truncated_member(field):
    data = encode_field(field, {**create_sample_of_all_formats(), "safetensors": {"a": np.ones(4)}}[field])
    with pytest.raises(DecodingError, match=rf"0007\.{field} in s\.tar: .*warn_and_continue") as caught:
        Decoder(["rgb"])({"__key__": "0007", "__url__": "s.tar", field: data[: len(data) * 9 // 10]})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.url, copy.key, copy.k) == (str(caught.value), "s.tar", "0007", field)


def test_wrong_gzip_checksum_raises():
    data = bytearray(gzip.compress(b"hello"))
    data[-6] ^= 1
    with pytest.raises(DecodingError, match="CRC"):
        Decoder([])({"txt.gz": bytes(data)})


def test_npz_over_decompression_limit_is_rejected_from_its_directory():
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("a.npy", "b.npy"):
            archive.writestr(name, numpy_dumps(np.zeros(1000)))
            archive.getinfo(name).file_size = 2**29 + 1
    with pytest.raises(DecodingError, match="limit of 1,073,741,824 bytes"):
        Decoder([])({"npz": stream.getvalue()})


def test_compressed_npz_decodes():
    np.savez_compressed(stream := io.BytesIO(), a=np.zeros(1000))
    assert_identical(Decoder([])({"npz": stream.getvalue()})["npz"], {"a": np.zeros(1000)})


def test_invalid_argument_errors_name_expected_values():
    with pytest.raises(ValueError, match="torchrgb8"):
        Decoder(["rbg"])
    with pytest.raises(TypeError, match="list"):
        Decoder("rgb")
    with pytest.raises(TypeError, match="to_tuple"):
        Decoder([])((b"1",))


def test_byte_order_mark_is_removed_from_text():
    assert Decoder().decode_column("txt", [b"\xef\xbb\xbfa cat\r\n", b"a\xef\xbb\xbf"]) == ["a cat\r\n", "a\ufeff"]


def test_integer_may_have_byte_order_mark_or_float_notation():
    column = [b"\xef\xbb\xbf3\r\n", b"3.0", b"-3.000000000000000000e+00\n", b"\xef\xbb\xbf%d" % (2**70 + 1)]
    assert_identical(Decoder().decode_column("cls", column), [3, 3, -3, 2**70 + 1])


@pytest.mark.parametrize("data", [b"3.5", b"nan", b"inf", b"9007199254740993.0", b"", b"cat"])
def test_inexact_integer_raises(data):
    with pytest.raises(DecodingError):
        Decoder()({"cls": data})
