import math

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard as ss
from tests.domain.helpers import assemble_parts, read_on_each_rank, save_to_bytes, write_shard

DTYPES = [
    "?",
    "u1",
    "<i2",
    ">i4",
    "<f2",
    ">f8",
    "<c8",
    ">c16",
    "S3",
    ">U2",
    ">M8[s]",
    [("a", ">i2"), ("b", "<f4", (2,))],
]


def create_random_array(shape, dtype):
    values = np.random.default_rng(0).integers(0, 30_000, shape)
    return (values % 2 if dtype == "?" else values).astype(dtype)


@st.composite
def generate_split_cases(draw):
    shape = tuple(draw(st.lists(st.sampled_from([0, *[1, 2, 3, 5, 9, 14] * 3]), min_size=1, max_size=4)))
    group_shape = draw(st.sampled_from([(1,), (2,), (3,), (4,), (7,), (2, 2), (3, 2)]))
    axes = tuple(draw(st.integers(0, len(shape) - 1)) for _ in group_shape)
    return shape, group_shape, axes


@settings(max_examples=250)
@given(
    generate_split_cases(),
    st.sampled_from(DTYPES),
    st.sampled_from("CF"),
    st.sampled_from(["npy", "npz"]),
    st.integers(0, 3),
    st.none() | st.integers(1, 10),
)
def test_assembled_parts_equal_the_stored_array(tmp_path_factory, case, dtype, order, extension, halo, window):
    shape, group_shape, axes = case
    array = np.asarray(create_random_array(shape, dtype), order=order)
    data = save_to_bytes(np.save, array) if extension == "npy" else save_to_bytes(np.savez, other=np.arange(4), x=array)
    path = write_shard(tmp_path_factory.mktemp("case"), [{f"v.{extension}": data}], indexed=bool(halo % 2))
    placements = {"v": axes} if extension == "npy" else {"v.x": axes}
    samples = read_on_each_rank(path, group_shape, placements=placements, halo=halo, subsample=window)
    parts = [sample["v.npy"] if extension == "npy" else sample["v.npz"]["x"] for sample in samples]
    start, row_count = parts[0].origin[axes[0]], min(window or math.inf, shape[axes[0]])
    expected = array.take(np.arange(start, start + row_count), axes[0])
    assert parts[0].global_shape == expected.shape
    assert np.array_equal(assemble_parts(parts), expected)
    for part in parts:
        assert part.data.dtype == array.dtype.newbyteorder("=")
        assert np.array_equal(part.data, expected[part.index])
        for interior, with_halo, length in zip(part.without_halo().index, part.index, expected.shape):
            if interior.stop > interior.start:
                assert (with_halo.start, with_halo.stop) == (
                    max(interior.start - halo, 0),
                    min(interior.stop + halo, length),
                )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5_000_003,), 0), ((2, 5_000_003), 1), ((200_000, 6), 1), ((40, 5000), 1), ((300, 300, 5), 2)],
    ids=["one-long-run", "several-long-runs", "many-nearby-runs", "distant-runs", "two-outer-axes"],
)
def test_parts_of_large_arrays_equal_numpy_slices(tmp_path, shape, axis):
    """A run is a contiguous byte range of a part. Long runs are read in several ranges, and nearby runs together."""
    array = np.arange(math.prod(shape), dtype="i4").reshape(shape)
    samples = read_on_each_rank(write_shard(tmp_path, [{"npy": array}]), 2, placements={"npy": axis})
    for sample, expected in zip(samples, np.array_split(array, 2, axis), strict=True):
        assert np.array_equal(sample["npy"].data, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64, torch.uint16])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_safetensors_parts_are_tensors(tmp_path, dtype, axis):
    tensors = {"x": (torch.arange(90).reshape(9, 2, 5) % 7).to(dtype), "t": torch.tensor(1.5), "none": torch.ones(0)}
    path = write_shard(tmp_path, [{"w.safetensors": safetensors.torch.save(tensors, {"note": "n"})}])
    samples = [sample["w.safetensors"] for sample in read_on_each_rank(path, 4, placements={"w.x": axis})]
    concatenated = torch.cat([sample["x"].data.float() for sample in samples], axis)
    assert samples[3]["x"].data.dtype == dtype
    assert torch.equal(concatenated, tensors["x"].float())
    assert samples[3]["t"].item() == 1.5 and samples[3]["none"].shape == (0,)


def test_chunk_sizes_match_dtensor(tmp_path):
    path = write_shard(tmp_path, [{"x.npy": np.arange(9)}])
    parts = [sample["x.npy"] for sample in read_on_each_rank(path, 4, auto_shard_size=9)]
    assert [part.data.tolist() for part in parts] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], []]
    assert [part.offset for part in parts] == [(0,), (3,), (6,), (9,)]


def test_other_formats_are_split_as_bytes_when_named(tmp_path):
    path = write_shard(tmp_path, [{"log.bin": b"0123456789", "rest.bin": b"abcdefghij"}])
    samples = read_on_each_rank(path, 3, placements={"log.bin": "shard"})
    assert [sample["log.bin"].data.tobytes() for sample in samples] == [b"0123", b"4567", b"89"]
    assert {sample["rest.bin"] for sample in samples} == {b"abcdefghij"}


def test_tar_writer_output_can_be_read_by_range(tmp_path):
    transposed = np.arange(4096.0).reshape(2, 2048).T
    path = write_shard(
        tmp_path,
        [{"a.npy": transposed, "b.npz": {"x": transposed}, "c.safetensors": {"x": transposed}, "é" * 90: b"pax"}],
    )
    samples = read_on_each_rank(path, 3)
    for get_part in (lambda s: s["a.npy"], lambda s: s["b.npz"]["x"], lambda s: s["c.safetensors"]["x"]):
        assert np.array_equal(assemble_parts([get_part(sample) for sample in samples]), transposed)


def test_with_data_preserves_offset(tmp_path):
    part = read_on_each_rank(write_shard(tmp_path, [{"x.npy": np.ones((2000, 3))}]), 2)[1]["x.npy"]
    wider = part.with_data(np.ones((1000, 5)))
    assert isinstance(wider, ss.LocalArray) and (wider.offset, wider.global_shape) == ((1000, 0), (2000, 5))
    assert part.to("cpu", torch.float16).data.dtype == torch.float16
    with pytest.raises(ValueError, match="lengths of the split axes"):
        part.with_data(np.ones((999, 3)))
