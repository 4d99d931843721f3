import io
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.lib.format import read_array, write_array

from streamshard import DecodingError
from streamshard.codecs.arrays import decode_npy_column
from streamshard.codecs.npy_header import MAX_HEADER_BYTES, PREFIX_BYTES, parse_header, parse_header_size
from tests.codecs.assertions import assert_identical

QUICK_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def create_npy_with_header(text):
    return b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text.encode("latin-1") + bytes(range(256))


def create_npy(descr="'<f4'", shape="(2, 3)", fortran_order="False"):
    return create_npy_with_header(f"{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}\n")


def assert_matches_numpy_or_raises(data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes in strings, and Python 2
        try:
            (array,) = decode_npy_column([data])
        except DecodingError:
            return
        expected = read_array(io.BytesIO(data))
    assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
    if not array.size:
        return
    assert repr(array.tolist()) == repr(expected.tolist())  # not the bytes: numpy leaves padding unset


@settings(QUICK_SETTINGS, max_examples=60)
@given(
    npst.scalar_dtypes() | npst.array_dtypes(max_size=2, allow_subarrays=True) | npst.unicode_string_dtypes(),
    npst.array_shapes(min_dims=0, min_side=0, max_side=3),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_file_written_by_numpy_round_trips(dtype, shape, order, version):
    size = dtype.itemsize * int(np.prod(shape))
    array = np.ndarray(shape, dtype, np.random.default_rng(0).bytes(size), order=order)
    stream = io.BytesIO()
    write_array(stream, array, version if str(dtype).isascii() else (3, 0))
    data = stream.getvalue()
    header = parse_header(data[: parse_header_size(data[:PREFIX_BYTES])])
    assert (header.offset, header.nbytes) == (len(data) - size, size)
    assert_identical(decode_npy_column([data])[0], array)


@QUICK_SETTINGS
@given(
    st.sampled_from([create_npy(), create_npy("[('a', '>i2'), ('b', '<M8[5s]', (2,))]", "(1,)", "True")]),
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 255) | st.sampled_from(b"0123456789,()[]'-L ")), max_size=3),
    st.none() | st.integers(0, 130),
)
def test_damaged_file_matches_numpy_or_is_rejected(data, changes, length):
    damaged = bytearray(data)
    for offset, byte in changes:
        damaged[offset] = byte
    assert_matches_numpy_or_raises(bytes(damaged[:length]))


LITERALS = st.recursive(
    st.sampled_from(["<f4", "|u1", "|V2", "<U0", "|O", "<i3", "a", "", None, True, 1.5, 0, 1, 2, -1, 2**31, 2**64]),
    lambda inner: st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple),
    max_leaves=5,
).map(repr)


@QUICK_SETTINGS
@given(LITERALS | st.just("'<f4'") | LITERALS.map("[('a', '<f4', {})]".format), LITERALS | st.just("(2,)"))
def test_any_header_literal_matches_numpy_or_is_rejected(descr, shape):
    assert_matches_numpy_or_raises(create_npy(descr, shape))


@pytest.mark.parametrize(
    "data",
    [
        create_npy(descr="'m8[s/0]'"),
        create_npy(descr="('<f4', (2,))"),
        create_npy(descr="'|V0'", shape=f"({2**60},)"),
        create_npy(descr="[('a', '<f4', (0,))]", shape=f"({2**60},)"),
        create_npy(shape="(-1,)"),
        create_npy(shape="(True,)"),
        create_npy(shape=f"(0, {2**63})"),
        create_npy(shape=repr((1,) * 65)),
        create_npy(fortran_order="1"),
        create_npy_with_header("(" * 30_000),
        create_npy_with_header("-" * 30_000 + "1"),
        create_npy_with_header("1+" * 30_000 + "1"),
        create_npy_with_header("{[]: 1}"),
        create_npy_with_header("\0"),
        b"\x93NUMPY\4\0" + bytes(20),
        b"",
    ],
    ids=lambda data: repr(data[12:70]),
)
def test_malformed_header_is_rejected(data):
    with pytest.raises(DecodingError):
        parse_header(data)


def test_header_over_limit_is_rejected_from_prefix():
    with pytest.raises(DecodingError, match="limit"):
        parse_header_size(create_npy_with_header(" " * MAX_HEADER_BYTES)[:PREFIX_BYTES])


def test_python_2_long_integers_in_shape_are_parsed():
    assert parse_header(create_npy(shape="(2L, 3L)")).shape == (2, 3)
