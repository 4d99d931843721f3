import json
from pathlib import Path

import numpy as np
import pytest

import streamshard as ss
from tests.domain.helpers import assemble_parts, create_dataset, read_on_each_rank, write_shard


def get_split_axes(tmp_path, shapes, group_size=2, **split_options):
    """Return the split axes of each array of a mesh.npz with these `shapes`, or None for a replicated array."""
    path = write_shard(tmp_path, [{"mesh.npz": {name: np.zeros(shape, "u1") for name, shape in shapes.items()}}])
    arrays = next(iter(create_dataset(path, 0, group_size, **split_options).decode()))["mesh.npz"]
    return {name: getattr(value, "axes", None) for name, value in arrays.items()}


def test_long_arrays_are_split_and_other_fields_are_replicated(tmp_path):
    sample = {"a.npy": np.ones(1024), "b.npy": np.ones((1023, 2000), "u1"), "c.npy": np.float32(2), "json": {"n": 1}}
    for actual in read_on_each_rank(write_shard(tmp_path, [sample]), 2):
        assert actual["a.npy"].data.shape == (512,) and actual["b.npy"].shape == (1023, 2000)
        assert actual["c.npy"] == 2 and actual["json"] == {"n": 1}


@pytest.mark.parametrize(
    ("placements", "expected"),
    [
        ({"mesh.points": "shard"}, {"points": (0,), "data.p": (0,), "data.t": None, "big": (0,)}),
        (
            {"mesh.npz.points": 0, "mesh.data": "replicate"},
            {"points": (0,), "data.p": None, "data.t": None, "big": (0,)},
        ),
        ({"mesh": "replicate", "mesh.data.p": "shard"}, {"points": None, "data.p": (0,), "data.t": None, "big": None}),
        ({"mesh": 1}, {"points": (1,), "data.p": None, "data.t": None, "big": None}),
    ],
)
def test_longest_name_wins_and_arrays_that_share_its_axis_inherit_it(tmp_path, placements, expected):
    shapes = {"points": (10, 3), "data.p": (10,), "data.t": (), "big": (2000,)}
    assert get_split_axes(tmp_path, shapes, placements=placements) == expected


def test_replicate_is_inherited(tmp_path):
    shapes = {"a": (2000, 3), "b": (2000,), "c": (3000, 3)}
    assert get_split_axes(tmp_path, shapes, placements={"mesh.a": "replicate"}) == {"a": None, "b": None, "c": (0,)}


def test_inner_axis_is_inherited_at_any_index(tmp_path):
    shapes = {"u": (3, 8, 8, 8), "p": (8, 8, 8), "v": (5, 8, 8, 8), "x": (8,), "gains": (3,)}
    expected = {"u": (1,), "p": (0,), "v": (1,), "x": (0,), "gains": None}
    assert get_split_axes(tmp_path, shapes, placements={"mesh.u": 1}) == expected


def test_several_dimensions_tile_several_axes(tmp_path):
    shapes = {"grid": (20, 30), "points": (50, 3)}
    assert get_split_axes(tmp_path, shapes, (2, 2), auto_shard_size=20) == {"grid": (0, 1), "points": (0, None)}
    shapes = {"u": (3, 20, 30), "lat": (20,), "lon": (30,)}
    expected = {"u": (1, 2), "lat": (0, None), "lon": (None, 0)}
    assert get_split_axes(tmp_path, shapes, (2, 2), placements={"mesh.u": 1}) == expected


@pytest.mark.parametrize("setting", [{"placements": {"mesh.poi": 0}}, {"halo": {"mesh.poi": 1}}])
def test_unmatched_name_warns(tmp_path, setting):
    with pytest.warns(UserWarning, match=r"'mesh.poi' .* matches nothing .*mesh.npz.points"):
        get_split_axes(tmp_path, {"points": (4,)}, **setting)


def test_placement_is_inherited_from_unselected_fields(tmp_path):
    path = write_shard(tmp_path, [{"a.npy": np.arange(10), "b.npy": np.arange(10)}])
    ((part,),) = create_dataset(path, 1, 2, placements={"a": "shard"}).to_tuple("b.npy")
    assert part.data.tolist() == [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "settings",
    [
        {"rank": 2, "world_size": 2},
        {"rank": 0},
        {"world_size": 0},
        {"dim": "domain"},
        {"placements": {"x": "split"}},
        {"placements": {"x": (0, 1)}},
        {"placements": {0: "shard"}},
        {"subsample": 0},
        {"subsample": 1.5},
        {"halo": {"x": -1}},
    ],
)
def test_constructor_rejects_invalid_settings(settings):
    with pytest.raises(ValueError):
        ss.DomainSplit(**settings)


def test_windows_are_shared_by_ranks_and_fields_and_new_in_each_epoch(tmp_path):
    rows = np.arange(5000)
    sample = {"a.npy": rows, "b.npy": np.stack([rows, rows], 1), "c.npy": rows, "t.npy": np.stack([rows] * 2)}
    path = write_shard(tmp_path, [{**sample, "short.npy": np.arange(500)}] * 2)
    starts = []
    for epoch in range(5):
        ranks = [
            create_dataset(path, rank, 3, subsample=100, placements={"a": 0, "b": 0, "c": "replicate"})
            for rank in range(3)
        ]
        for rank in ranks:
            rank.set_epoch(epoch)
        for samples in zip(*(rank.decode() for rank in ranks)):
            window = assemble_parts([actual["a.npy"] for actual in samples])
            assert window.tolist() == list(range(window[0], window[0] + 100))
            assert np.array_equal(assemble_parts([actual["b.npy"] for actual in samples])[:, 1], window)
            assert np.array_equal(assemble_parts([actual["t.npy"] for actual in samples])[1], window)
            for actual in samples:
                assert np.array_equal(actual["c.npy"], window)
                assert len(actual["short.npy"]) == 500
            starts.append(window[0])
    assert len(set(starts)) == 10


def test_resampled_sample_gets_a_new_window(tmp_path):
    path = write_shard(tmp_path, [{"a.npy": np.arange(50_000)}])
    resampled = create_dataset(path, 0, 2, subsample=10, dataset_options={"resampled": True}).slice(6)
    assert len({sample["a.npy"].origin[0] for sample in resampled}) == 6


@pytest.mark.parametrize(("row_count", "window_length"), [(40, 8), (17, 8), (10, 1)])
def test_windows_select_every_row_at_least_as_often_as_a_middle_row(tmp_path, row_count, window_length):
    sample_count = 1500
    path = write_shard(tmp_path, [{"npy": np.arange(row_count)}] * sample_count)
    windows = np.stack([sample["npy"] for sample in create_dataset(path, 0, 1, subsample={"npy": window_length})])
    assert windows.shape == (sample_count, window_length) and (np.diff(windows) == 1).all()
    frequencies = np.bincount(windows.ravel(), minlength=row_count) / sample_count
    expected_frequency = window_length / (row_count + window_length - 1)
    assert frequencies[row_count // 2] == pytest.approx(expected_frequency, rel=0.2)
    assert 0.8 * expected_frequency < frequencies.min() <= frequencies.max() < 2.2 * expected_frequency


def test_epoch_resumed_from_a_version_1_state_keeps_its_windows(tmp_path):
    """Release 0.1.0 saved the state after one step, and the window starts of the remaining steps."""
    recorded = json.loads(Path(__file__).with_name("version1_windows.json").read_text())
    path = write_shard(tmp_path, [{"x.npy": np.arange(1000)}] * 10)
    loader = ss.WebLoader(create_dataset(path, 1, 2, subsample=100, auto_shard_size=10).decode(), 2)
    loader.load_state_dict(recorded["state"])
    assert [batch["x.npy"].origin[:, 0].tolist() for batch in loader] == recorded["starts"]


@pytest.fixture
def mesh():
    generator = np.random.default_rng(0)
    cells = generator.integers(0, 3000, (2000, 4)).astype("i4")
    cells[::7, 3] = -1
    return {"points": generator.random((3000, 3)), "heat": np.arange(3000.0), "cells": cells, "area": np.arange(2000)}


def test_points_and_cells_are_split_separately_with_global_ids(tmp_path, mesh):
    samples = read_on_each_rank(write_shard(tmp_path, [{"npz": mesh}]), 4, connectivity={"cells": "points"})
    for name, array in mesh.items():
        assert np.array_equal(assemble_parts([sample["npz"][name] for sample in samples]), array)


@pytest.mark.parametrize("extension", ["npz", "safetensors"])
def test_window_of_cells_selects_only_referenced_points(tmp_path, mesh, extension):
    path = write_shard(tmp_path, [{extension: mesh}])
    samples = read_on_each_rank(path, 3, subsample=50, halo=1, connectivity={"cells": "points"})
    actual = {name: assemble_parts([sample[extension][name] for sample in samples]) for name in mesh}
    stored_cells = mesh["cells"][actual["area"]]
    point_ids, is_vertex = np.unique(stored_cells[stored_cells >= 0]), stored_cells >= 0
    assert len(stored_cells) == 50 and np.array_equal(actual["heat"], point_ids)
    assert np.array_equal(actual["points"][actual["cells"][is_vertex]], mesh["points"][stored_cells[is_vertex]])
    assert (actual["cells"][~is_vertex] == -1).all()
    assert np.array_equal(
        np.concatenate([sample[extension]["points"].without_halo().ids for sample in samples]), point_ids
    )


def test_invalid_or_ambiguous_connectivity_raises(tmp_path, mesh):
    split_options = {"subsample": 50, "connectivity": {"cells": "points"}}
    with pytest.raises(
        ss.ShardError, match=r"0000 of .*a.tar: npz.cells must contain integers below its point count, 3,000"
    ):
        read_on_each_rank(write_shard(tmp_path, [{"npz": {**mesh, "cells": mesh["cells"] + 3000}}]), 2, **split_options)
    ambiguous_path = write_shard(
        tmp_path, [{"npz": {**mesh, "cells": np.zeros((3000, 4), int), "area": np.arange(3000)}}], "b.tar"
    )
    with pytest.raises(ss.ShardError, match="as many cells as points"):
        read_on_each_rank(ambiguous_path, 2, **split_options)
    actual = read_on_each_rank(ambiguous_path, 1, subsample=50, connectivity={"cells": ["points", "heat"]})[0]["npz"]
    assert (actual["heat"].global_shape, actual["area"].global_shape) == ((1,), (50,))
