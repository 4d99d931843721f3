"""The layouts of published datasets are read correctly, or rejected with the option that resolves them."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import streamshard as ss
from tests.tasks.data import create_files, create_tar, read_samples

MEDIA_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def write_and_read(source, tmp_path):
    result = ss.write(source, tmp_path / "out/t-%d.tar", shuffle=False, workers=1)
    return list(read_samples(tmp_path / "out").values()), result


def write_parquet(path, /, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def encode_image(image_format):
    Image.new("RGB", (4, 4)).save(stream := io.BytesIO(), image_format)
    return stream.getvalue()


def encode_audio(audio_format):
    soundfile.write(stream := io.BytesIO(), np.zeros(800), 8000, format=audio_format)
    return stream.getvalue()


def create_paths(directories, names):
    return [f"{directory}/{name}" for directory in directories.split() for name in names.split()]


@pytest.mark.parametrize(
    "paths",
    [
        ["train/a/1.jpg", "train/b/2.jpg", "val/3.jpg"],
        ["Training/1.jpg", "seg_test/2.jpg"],
        ["train/1.jpg", "train/2.jpg"],
        ["annotations/instances.json", "train2017/1.jpg"],
        ["photos/1.jpg", "boxes/other.xml"],
        create_paths("images masks", "1.png 2.png"),
        create_paths("hazy clear", "2007_000032.png 2008_001234.png"),
        create_paths("art photo", "cat/1.jpg dog/1.jpg"),
        create_paths("pets", "cat/1.jpg dog/2.jpg"),
    ],
)
def test_non_class_layout_requires_subfolders_option(tmp_path, paths):
    source = create_files(tmp_path / "in", paths)
    with pytest.raises(ValueError, match="--subfolders"):
        write_and_read(source, tmp_path)
    assert write_and_read(ss.FolderSource(source, subfolders="plain"), tmp_path)[1].classes is None


@pytest.mark.parametrize(
    "paths",
    [
        create_paths("bus car train", "0.jpg 1.jpg 2.jpg"),
        create_paths("with_mask without_mask", "img_1.jpg img_2.jpg"),
        ["cat/a.jpg", "dog/b.png"],
        create_paths("run walk", "1.csv 2.csv"),
        create_paths("n01 n02", "images/1.jpg"),
    ],
)
def test_class_layout_needs_no_option(tmp_path, paths):
    samples, result = write_and_read(create_files(tmp_path / "in", paths), tmp_path)
    assert result.classes == sorted({path.partition("/")[0] for path in paths})
    assert len(samples) == len(paths)


@pytest.mark.parametrize("name", ["labels.csv", "annotations.json", "index.parquet"])
def test_table_among_images_is_reported_and_is_not_a_sample(tmp_path, name):
    samples, result = write_and_read(create_files(tmp_path / "in", ["1.jpg", "2.jpg", name]), tmp_path)
    assert [list(sample) for sample in samples] == [["jpg"], ["jpg"]]
    assert list(result.left_out.values()) == [[name]]


@pytest.mark.parametrize("directory", ["", "train/"])
@pytest.mark.parametrize("table_name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_hugging_face_image_folder_joins_metadata(tmp_path, directory, table_name):
    source = create_files(tmp_path / "in" / directory, ["a/1.png", "m/1.png", "unlisted.png", "README.md"])
    row = {"file_name": "a/1.png", "mask_file_name": "m/1.png", "text": "a cat", "score": 3}
    if table_name == "metadata.parquet":
        write_parquet(source / table_name, **{column: [value] for column, value in row.items()})
    else:
        csv_text = ",".join(row) + "\n" + ",".join(map(str, row.values()))
        (source / table_name).write_text(csv_text if table_name == "metadata.csv" else json.dumps(row))
    samples, result = write_and_read(tmp_path / "in", tmp_path)
    assert samples == [{"png": b"a/1.png", "mask_file_name.png": b"m/1.png", "text": b"a cat", "json": b'{"score":3}'}]
    assert result.left_out == {"not in the metadata table": [f"{directory}unlisted.png"]}


def test_metadata_table_without_file_name_column_names_both_options(tmp_path):
    source = create_files(tmp_path / "in", {"1.jpg": "1", "metadata.csv": "image,txt\n1.jpg,a\n"})
    with pytest.raises(ValueError, match=r"--paths COLUMN.*--from folder"):
        write_and_read(source, tmp_path)
    assert write_and_read(ss.TableSource(source, paths=["image"]), tmp_path)[0] == [{"jpg": b"1", "txt": b"a"}]


def test_partitioned_parquet_directory_gives_rows_with_partition_columns(tmp_path):
    create_files(tmp_path / "in", ["README.md", "_SUCCESS", ".gitattributes"])
    for year, label in ((2023, "cat"), (2024, "sea%20lion")):
        write_parquet(tmp_path / f"in/data/year={year}/cls={label}/part-0.parquet", txt=["a", "b"])
    samples, result = write_and_read(tmp_path / "in", tmp_path)
    assert result.classes == ["cat", "sea lion"]
    assert len(samples) == 4 and samples[3] == {"txt": b"b", "cls": b"1", "json": b'{"year":2024}'}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["data/train-0.parquet", "data/test-0.parquet"], "several dataset splits"),
        (["train/metadata.csv", "validation/metadata.csv"], "several dataset splits"),
        (["en/0.parquet", "de/0.parquet"], "--from table"),
        (["0.parquet", "1.parquet", "stats.json"], "--from table"),
        (["0.jsonl", "1.jsonl"], "--from table"),
    ],
)
def test_ambiguous_table_directory_is_rejected(tmp_path, paths, message):
    with pytest.raises(ValueError, match=message):
        write_and_read(create_files(tmp_path / "in", paths), tmp_path)


def test_field_refers_to_one_column_even_if_an_earlier_column_is_empty(tmp_path):
    table = "image,mask\n1.jpg,m.png\n2.png,m.png\n,m.png\n"
    source = create_files(tmp_path / "in", {"t.csv": table, "1.jpg": "1", "2.png": "2", "m.png": "m"}) / "t.csv"
    samples, _ = write_and_read(ss.TableSource(source, paths=["image", "mask"]), tmp_path)
    assert samples == [{"jpg": b"1", "mask.png": b"m"}, {"png": b"2", "mask.png": b"m"}, {"mask.png": b"m"}]


def test_embedded_file_without_path_gets_extension_from_content(tmp_path):
    images = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP", "tiff": "TIFF", "gif": "GIF", "bmp": "BMP"}
    files = {extension: encode_image(name) for extension, name in images.items()}
    files |= {extension: encode_audio(extension) for extension in ("wav", "flac", "ogg", "mp3")}
    cells = [{"bytes": data, "path": None if index % 2 else "stem"} for index, data in enumerate(files.values())]
    source = write_parquet(tmp_path / "t.parquet", media=pa.array([*cells, None], MEDIA_TYPE), txt=["a"] * 11)
    samples, _ = write_and_read(source, tmp_path)
    assert samples == [*({extension: data, "txt": b"a"} for extension, data in files.items()), {"txt": b"a"}]


def test_nested_files_become_numbered_fields(tmp_path):
    png = encode_image("PNG")
    images = pa.array([[{"bytes": png, "path": None}, None, {"bytes": b"x", "path": "x.jpg"}]], pa.list_(MEDIA_TYPE))
    source = write_parquet(tmp_path / "t.parquet", images=images, turns=[[{"role": "user", "image": png}]])
    (sample,), _ = write_and_read(source, tmp_path)
    assert json.loads(sample.pop("json")) == {
        "images": ["images.0.png", None, "images.2.jpg"],
        "turns": [{"role": "user", "image": "turns.0.image.png"}],
    }
    assert sample == {"images.0.png": png, "images.2.jpg": b"x", "turns.0.image.png": png}


def test_path_of_embedded_audio_is_kept_as_metadata(tmp_path):
    audio = pa.array([{"bytes": b"ID3", "path": "1.mp3"}], MEDIA_TYPE)
    samples, _ = write_and_read(write_parquet(tmp_path / "t.parquet", path=["/cache/1.mp3"], audio=audio), tmp_path)
    assert samples == [{"mp3": b"ID3", "json": b'{"path":"/cache/1.mp3"}'}]


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "uint64", "bool"])
def test_array_column_keeps_dtype_and_shape(tmp_path, dtype):
    expected = np.arange(6).reshape(2, 3).astype(dtype)
    item_type = pa.from_numpy_dtype(expected.dtype)
    tensor_type = pa.fixed_shape_tensor(item_type, [2, 3])
    columns = [
        pa.array([list(expected)], pa.large_list(pa.list_(item_type, 3))),
        pa.ExtensionArray.from_storage(tensor_type, pa.array([expected.ravel()], tensor_type.storage_type)),
    ]
    tables = [write_parquet(tmp_path / f"{index}.parquet", tokens=column) for index, column in enumerate(columns)]
    samples, _ = write_and_read(ss.TableSource(tables, rename={"tokens": "npy"}), tmp_path)
    assert len(samples) == 2
    for sample in samples:
        np.testing.assert_array_equal(np.load(io.BytesIO(sample["npy"])), expected, strict=True)


@pytest.mark.parametrize("pattern", ["a.json", "*.json", "{a,a}.json"])
def test_json_lines_with_json_extension_is_a_table(tmp_path, pattern):
    create_files(tmp_path, {"a.json": '{"txt": "a"}\n{"txt": "b"}\n'})
    assert write_and_read(f"{tmp_path}/{pattern}", tmp_path)[0][:2] == [{"txt": b"a"}, {"txt": b"b"}]


@pytest.mark.parametrize("text", ['{"images": [1, 2]}', '[{"txt": "a"}]', '{\n "txt": "a"\n}'])
def test_json_document_is_rejected(tmp_path, text):
    with pytest.raises(ValueError, match="on each line"):
        write_and_read(create_files(tmp_path, {"a.json": text}) / "a.json", tmp_path)


@pytest.mark.parametrize("text", ['txt\tcls\n"a\t1\nb"\t2\n', 'cls\ttxt\r\n1\t"a\r\n2\tb"\r\n', 'txt\n"a\nb"\n'])
def test_stray_quotes_in_tsv_do_not_merge_rows(tmp_path, text):
    source = create_files(tmp_path, {"t.tsv": text}) / "t.tsv"
    with pytest.raises(ValueError, match=r"row 2: .*--no-quotes"):
        write_and_read(source, tmp_path)
    samples, _ = write_and_read(ss.TableSource(source, no_quotes=True), tmp_path)
    assert [sample["txt"] for sample in samples] == [b'"a', b'b"']


def test_quoted_line_break_in_tsv_is_kept(tmp_path):
    source = create_files(tmp_path, {"t.tsv": 'txt\tcls\n"a\nb"\t1\n'}) / "t.tsv"
    assert write_and_read(source, tmp_path)[0] == [{"txt": b"a\nb", "cls": b"1"}]


@pytest.mark.parametrize(
    ("names", "is_reported"),
    [
        ([f"{animal}.{index}.jpg" for animal in ("cat", "dog") for index in range(20)], True),
        ([f"{second}.{second * 7 + offset}.png" for second in range(5) for offset in (1, 2)], True),
        ([f"{index}.{view}.jpg" for index in range(3) for view in ("left", "right")], False),
        ([f"{index}.{frame}.jpg" for index in range(10) for frame in range(16)], False),
    ],
)
def test_verify_reports_samples_merged_by_dotted_names(tmp_path, names, is_reported):
    shard = create_tar(tmp_path / "a.tar", dict.fromkeys(names, b""))
    messages = [error.message for error in ss.verify(shard, workers=1).faults]
    assert any("first dot" in message for message in messages) == is_reported
    assert not ss.verify(shard, require=[], workers=1).faults
