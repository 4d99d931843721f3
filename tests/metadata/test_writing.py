import io
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import streamshard as ss
from streamshard.storage.store import Storage
from tests.metadata.data import SHARD_SIZES, count_words, create_sample, select_numbers, write_samples
from tests.servers import HttpServer
from tests.shards import write_shards


def compute_metadata(directory, *shards, metadata=True):
    paths = [write_samples(directory / f"{number}.tar", samples) for number, samples in enumerate(shards)]
    assert ss.index(paths, metadata=metadata, workers=1).faults == []
    return ss.read_metadata(paths).to_pydict()


def encode_audio(format, frame_count=12_000):
    stream = io.BytesIO()
    soundfile.write(stream, np.sin(np.arange(frame_count) / 9), 16_000, format=format)
    return stream.getvalue()


def encode_video(format, codec, rotation=0):
    import av

    stream = io.BytesIO()
    with av.open(stream, "w", format=format) as container:
        video = container.add_stream(codec, rate=10, width=48, height=32)
        if rotation:
            video.set_display_rotation(rotation)
        for _ in range(15):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 48, 3), np.uint8))))
        container.mux(video.encode(None))
    return stream.getvalue()


def test_rows_follow_the_order_of_the_shard_list(urls):
    for paths in (urls, urls[::-1], [urls[2], urls[0], urls[2]]):
        rows = ss.read_metadata(paths).to_pylist()
        samples = list(ss.WebDataset(paths))
        assert len(rows) == len(samples)
        for row, sample in zip(rows, samples):
            number = int(sample["cls"])
            assert row == {
                "__key__": sample["__key__"],
                "__url__": sample["__url__"],
                "cls": number,
                "json.number": number,
                "json.lang": ("en", "de", "fr")[number % 3],
                "json.score": number / 100 if number % 4 else None,
                "json.source.year": 2000 + number % 10,
                "words": number % 7 + 1,
                **{f"{field}.size": len(sample[field]) for field in ("cls", "json", "txt")},
            }


def test_headers_give_dimensions_durations_and_lengths(tmp_path):
    sample = {
        "jpg": Image.new("RGB", (30, 20)),
        "mask.png": Image.new("L", (7, 9)),
        "wav": encode_audio("WAV"),
        "flac": encode_audio("FLAC"),
        "mp3": encode_audio("MP3"),
        "ogg": encode_audio("OGG"),
        "mp4": encode_video("mp4", "h264"),
        "rotated.mp4": encode_video("mp4", "h264", rotation=90),
        "mkv": encode_video("matroska", "h264"),
        "npy": np.zeros((5, 3)).T,
        "scalar.npy": np.float32(1),
        "npz": {"ids": np.arange(11)},
        "safetensors": {"ids": np.arange(13)},
        "info.json.gz": {"tags": [1, 2], "ok": True},
    }
    columns = compute_metadata(tmp_path, [sample])
    actual = {name: value for name, (value,) in columns.items() if not name.endswith((".size", "__"))}
    expected = {"jpg.width": 30, "jpg.height": 20, "mask.png.width": 7, "mask.png.height": 9}
    expected |= {f"{field}.duration": 0.75 for field in ("wav", "flac", "mp3", "ogg")}
    for field, (width, height) in {"mp4": (48, 32), "rotated.mp4": (32, 48), "mkv": (48, 32)}.items():
        expected |= {f"{field}.width": width, f"{field}.height": height, f"{field}.duration": 1.5}
    expected |= {"npy.length": 3, "npz.ids.length": 11, "safetensors.ids.length": 13}
    assert actual == expected | {"info.json.gz.tags.length": 2, "info.json.gz.ok": True}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 1, 2.5], [None, 1.0, 2.5]),
        ([1, "a", True], ["1", "a", "true"]),
        ([float("nan"), "a", None], [None, "a", None]),
        ([float("nan"), 0.5], [None, 0.5]),
        ([1, 2**64 - 1], ["1", str(2**64 - 1)]),
        (["\ud800", "é"], ["\\ud800", "é"]),
    ],
)
def test_mixed_types_give_the_same_column_in_any_sharding(tmp_path, values, expected):
    samples = [{"json": {"value": value}} for value in values]
    assert compute_metadata(tmp_path, samples)["json.value"] == expected
    assert compute_metadata(tmp_path, *([sample] for sample in samples))["json.value"] == expected


def test_a_json_key_named_size_is_not_mixed_with_the_byte_size(tmp_path):
    columns = compute_metadata(tmp_path, [{"json": b"{}"}], [{"json": b'{"size":70}'}])
    assert (columns["json.size"], columns["json.__size__"]) == ([None, 70], [2, 11])


def test_a_column_is_not_confused_with_those_that_it_is_a_prefix_of(urls):
    assert ss.read_metadata(urls, "cls").column_names == ["cls"]


def test_an_unparsable_member_has_null_columns_and_is_reported(tmp_path):
    path = write_samples(tmp_path / "a.tar", [{"jpg": Image.new("RGB", (3, 2))}, {"jpg": b"<html>"}])
    (message,) = ss.index(path, metadata=True, workers=1).warnings
    assert "1 of its members" in message and "000001.jpg" in message
    assert ss.read_metadata(path, ["jpg.width"])["jpg.width"].to_pylist() == [3, None]


def test_write_runs_a_closure_in_worker_processes_and_overwrite_removes_the_files(urls, tmp_path):
    offset = np.int32(5)
    pattern = tmp_path / "train-%d.tar"
    ss.write(urls, pattern, max_count=30, workers=2, metadata=lambda sample: {"next": int(sample["cls"]) + offset})
    expected = [int(sample["cls"]) + 5 for sample in ss.WebDataset(tmp_path)]
    assert ss.read_metadata(tmp_path)["next"].to_pylist() == expected
    assert ss.write(tmp_path, tmp_path / "copy" / "%d.tar", workers=1).samples == 100
    ss.write(urls, pattern, overwrite=True, workers=1)
    assert list(tmp_path.glob("*.ssmeta")) == []


def test_a_write_whose_function_fails_names_the_sample_and_can_be_run_again(urls, tmp_path):
    with pytest.raises(KeyError) as caught:
        ss.write(urls, tmp_path / "%d.tar", shuffle=False, workers=1, metadata=lambda sample: sample["jpg"])
    assert "'000000' in" in caught.value.__notes__[0]
    ss.write(urls, tmp_path / "%d.tar", shuffle=False, workers=1, metadata=count_words)
    assert ss.read_metadata(tmp_path)["words"] == ss.read_metadata(urls)["words"]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("labels.parquet", "must be True, or a function"),
        (lambda sample: 3, "must return a dict"),
        (lambda sample: {"ids": [1]}, "'ids' must be a number"),
        (lambda sample: {"__key__": "a"}, "does not start with __"),
    ],
)
def test_invalid_functions_are_rejected(tmp_path, metadata, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compute_metadata(tmp_path, [{"cls": 1}], metadata=metadata)


def test_seekable_zstd_shards_have_metadata(urls, tmp_path):
    ss.write(urls, tmp_path / "%d.tar.zst", max_count=30, shuffle=False, workers=1, metadata=True)
    assert select_numbers(tmp_path, "json.number % 33 = 0") == [0, 33, 66, 99]


def test_shards_without_an_index_cannot_have_metadata(urls, tmp_path):
    with pytest.raises(ValueError, match="needs indexed shards"):
        ss.write(urls, tmp_path / "%d.tar.gz", metadata=True)
    path = write_samples(tmp_path / "a.tar.gz", [{"cls": 1}])
    assert "has no index" in ss.index(path, metadata=True, workers=1).faults[0]
    with pytest.raises(ss.ShardError, match="needs an index"):
        ss.WebDataset(path, where="cls = 1")


def test_too_many_columns_are_rejected(tmp_path):
    path = write_samples(tmp_path / "a.tar", [{"json": {f"id{number}": 1}} for number in range(1001)])
    assert "limit of 1,000 columns" in ss.index(path, metadata=True, workers=1).faults[0]


def test_remote_shards_with_a_local_index_dir_and_remote_metadata(urls, tmp_path):
    (tmp_path / "data").mkdir()
    write_shards(tmp_path / "data", SHARD_SIZES, sample_factory=create_sample, indexed=False)
    files, index_dir = sorted(os.listdir(tmp_path / "data")), tmp_path / "indexes"
    with HttpServer(tmp_path / "data") as server:
        pattern = server.url + "/part-{000..003}.tar"
        ss.index(pattern, metadata=True, index_dir=index_dir, workers=1)
        assert select_numbers(pattern, "cls > 96", index_dir=index_dir) == [97, 98, 99]
        assert ss.read_metadata(pattern, index_dir=index_dir).num_rows == 100
    assert sorted(os.listdir(tmp_path / "data")) == files
    with HttpServer(os.path.dirname(urls[0])) as server:
        assert select_numbers(server.url + "/part-{000..003}.tar", "cls > 96") == [97, 98, 99]


def replace_one_label(path):
    write_samples(path, [{"cls": 7}, {"cls": 9}])


def flip_byte(path):
    column = pq.read_metadata(f"{path}.ssmeta").row_group(0).column(1)
    with open(f"{path}.ssmeta", "r+b") as file:
        file.seek(column.dictionary_page_offset + column.total_compressed_size - 1)
        (byte,) = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def set_future_version(path):
    table = pq.read_table(f"{path}.ssmeta").replace_schema_metadata({"streamshard": '{"version": 2}'})
    pq.write_table(table, f"{path}.ssmeta")


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (replace_one_label, "is stale"),
        (lambda path: shutil.copy(path.with_name("2.tar.ssmeta"), f"{path}.ssmeta"), "is stale"),
        (lambda path: os.unlink(f"{path}.ssmeta"), "has no metadata"),
        (lambda path: os.truncate(f"{path}.ssmeta", 100), "cannot be read as Parquet"),
        (flip_byte, "cannot be read as Parquet"),
        (set_future_version, "format version 2"),
    ],
)
def test_stale_missing_and_damaged_metadata_is_an_error(tmp_path, shard, damage, message):
    compute_metadata(tmp_path, *([{"cls": 7}, {"cls": label}] for label in range(3)))
    damage(tmp_path / f"{shard}.tar")
    with pytest.raises(ss.ShardError, match=rf"(?s){shard}\.tar.*{message}.*index --metadata"):
        ss.WebDataset(tmp_path, where="cls = 7")
    ss.index(tmp_path, metadata=True, workers=1)
    assert select_numbers(tmp_path, "cls = 7") == [7, 7, 7]


def test_read_column_covers_all_samples_and_is_cached(urls):
    shard_list = ss.ShardList(urls, where="json.score IS NOT NULL")
    words = shard_list.read_column("words", Storage())
    assert words.tolist() == [number % 7 + 1 for number in range(100)]
    assert shard_list.read_column("words", Storage()) is words
    assert shard_list.read_column("json.score", Storage())[:5].tolist() == [0, 0.01, 0.02, 0.03, 0]
    with pytest.raises(ss.ShardError, match=r"'000000' in .*part-000.tar has no value in the column 'json.score'"):
        ss.ShardList(urls).read_column("json.score", Storage())
    with pytest.raises(ValueError, match=r"no column 'tokens'.*json.lang.*words"):
        shard_list.read_column("tokens", Storage())
    with pytest.raises(ValueError, match="must be numeric"):
        shard_list.read_column("json.lang", Storage())


def test_read_column_keeps_large_integers(tmp_path):
    compute_metadata(tmp_path, [{"cls": 1}], [{"cls": 2**40}])
    assert ss.ShardList(tmp_path).read_column("cls", Storage()).tolist() == [1, 2**40]
