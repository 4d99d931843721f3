import datetime
import gzip
import json

import pytest

from streamshard.tasks.tables import TableSource
from streamshard.tasks.write import write
from tests.tasks.data import create_files, list_shards, read_samples

CLEAN = 'path,txt,cls,weight,zip\na/1.jpg,"Café, au lait",dog,1.5,02134\na/é.PNG,1.10,cat,2,10001\n'
EXPECTED = [
    {"jpg": b"one", "txt": "Café, au lait".encode(), "cls": b"1", "json": {"weight": 1.5, "zip": "02134"}},
    {"png": b"two", "txt": b"1.10", "cls": b"0", "json": {"weight": 2, "zip": "10001"}},
]
ROWS = [
    {"path": "a/1.jpg", "txt": "Café, au lait", "cls": "dog", "weight": 1.5, "zip": "02134"},
    {"path": "a/é.PNG", "txt": "1.10", "cls": "cat", "weight": 2, "zip": "10001"},
]
FILE_VARIANTS = {
    "clean.csv": CLEAN,
    "bom-crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "path;txt;cls;weight;zip\na/1.jpg;Café, au lait;dog;1,5;02134\na/é.PNG;1.10;cat;2;10001",
    "tabs.tsv": "path\ttxt\tcls\tweight\tzip\na/1.jpg\tCafé, au lait\tdog\t1.5\t02134\na/é.PNG\t1.10\tcat\t2\t10001\n",
    "empty-rows.csv": CLEAN.replace("\n", "\n\n,,,,\n"),
    "title.csv": "Pets, 2024\n\n" + CLEAN,
    "excel-title.csv": "Pets,,,,\n,,,,\n" + CLEAN,
    "trailing-commas.csv": CLEAN.replace("\n", ",\n"),
    "pandas-index.csv": "".join(f"{n},{line}\n" for n, line in zip(("", 0, 1), CLEAN.splitlines())),
    "typed.csv": CLEAN.replace("path,txt,cls", "Path , TXT, Cls").replace(",dog,", ", dog ,"),
    "windows-and-mac-paths.csv": CLEAN.replace("a/", "a\\").replace("é.PNG", "e\u0301.PNG"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
}


def write_and_read(tmp_path, name, data=None, **settings):
    create_files(tmp_path, {"a/1.jpg": "one", "a/é.PNG": "two", **({} if data is None else {name: data})})
    write(TableSource(tmp_path / name, **settings), tmp_path / "out/t-%d.tar", shuffle=False, workers=1)
    samples = read_samples(tmp_path / "out").values()
    return [{field: json.loads(data) if field == "json" else data for field, data in s.items()} for s in samples]


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_the_same_samples(tmp_path, name):
    assert write_and_read(tmp_path, name, FILE_VARIANTS[name]) == EXPECTED
    assert json.loads((tmp_path / "out/t.classes.json").read_text()) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        ("path,txt\na/1.jpg,a\n\na/2.jpg,b\n", "row 4: a/2.jpg does not exist", None),
        ("path,txt\na/1.jpg,a\n,b\n", "row 3: the column 'path' names no file", None),
        ("path,txt\na/1.jpg,a, b\n", "row 2: 'b' is in column 3", None),
        ("txt,cls\na,1\nb\n", "row 3: it has 1 of the header's 2 cells", None),
        ('txt,cls\n"a,1\nb,2\n', "row 2: a quote is misplaced", {"no_quotes": True}),
        ("txt,cls\na,1\ntxt,cls\nb,2\n", "row 3: this repeats the header", None),
        ("txt,txt\na,b\n", "2 columns are called 'txt'", None),
        ("a/1.jpg,3\n", "row 1: .* looks like data", None),
        ("txt,cls\na,0.5\n", "row 2: the class '0.5' is neither", {"rename": {"cls": "score"}}),
        ("txt,cls\na,1\nb,one\n", "row 3: the class is 'one', and others are numbers", {"text": ["cls"]}),
        ("txt,cls\na,Cat\nb,cat\n", "row 3: the class 'cat' looks like 'Cat' of row 2", {"text": ["cls"]}),
        ('txt,w\na,"1,234"\n', "row 2: '1,234' .* more than one way", {"decimal": "."}),
        ("txt;w\na;1.234\n", "row 2: '1.234' .* more than one way", {"decimal": ","}),
        ("txt,w\na,1\nb,#DIV/0!\nc,2\n", "row 3: '#DIV/0!' is among numbers", {"text": ["w"]}),
        ("Pets,2024\ntxt,cls\na,1\n", "row 2: this looks like the header, but so does row 1", {"header_row": 2}),
        ("__key__,txt\na.b,x\n", "row 2: The key 'a.b' would not read back", None),
        ("__key__,txt\na,x\na,y\n", "Two samples have the key 'a'", None),
        (CLEAN.encode("cp1252"), "--encoding cp1252", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "--encoding utf-16", {"encoding": "utf-16"}),
    ],
)
def test_invalid_or_ambiguous_table_error_names_row_and_remedy(tmp_path, text, message, remedy):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        write_and_read(tmp_path, "t.csv", text)
    assert not list_shards(tmp_path / "out")
    if remedy:
        assert write_and_read(tmp_path, "t.csv", text, **remedy)


@pytest.mark.parametrize(
    ("cells", "settings", "values"),
    [
        (["1", "", "NA", "-3"], {}, [1, None, None, -3]),
        (["TRUE", "false"], {}, [True, False]),
        (['"1,234.5"', "2e3"], {}, [1234.5, 2000.0]),
        (['"1,234"'], {"decimal": ","}, [1.234]),
        (['"1,234"'], {"decimal": "."}, [1234]),
        (["12345678901234567890123", "1"], {}, ["12345678901234567890123", "1"]),
        (["NA", "DE", "01/02/2024"], {}, ["NA", "DE", "01/02/2024"]),
    ],
)
def test_column_is_parsed_as_numbers_only_if_lossless(tmp_path, cells, settings, values):
    samples = write_and_read(tmp_path, "t.csv", "txt,v\n" + "".join(f"a,{cell}\n" for cell in cells), **settings)
    assert [(type(s["json"]["v"]), s["json"]["v"]) for s in samples] == [(type(value), value) for value in values]


def test_options_select_path_key_and_field_columns(tmp_path):
    text = "id,image,mask,caption,label\nk1,1.jpg,1.jpg,hi,3.0\nk2,é.PNG,,,\n"
    settings = {"key": "id", "rename": {"caption": "txt", "label": "cls"}, "root": tmp_path / "a"}
    samples = write_and_read(tmp_path, "t.csv", text, paths=["image", "mask"], **settings)
    assert samples == [{"jpg": b"one", "mask.jpg": b"one", "txt": b"hi", "cls": b"3"}, {"png": b"two", "txt": b""}]
    assert list(read_samples(tmp_path / "out")) == ["k1", "k2"]
    with pytest.raises(ValueError, match="has no column 'photo', only 'id', 'image'"):
        write(TableSource(tmp_path / "t.csv", paths=["photo"]), tmp_path / "other-%d.tar", workers=1)


def test_json_lines_keep_their_values_exactly(tmp_path):
    rows = [{"n": 2**70, "tags": ["a"], "json": {"own": 1}}, {"n": "x", "cls": 4}]
    samples = write_and_read(tmp_path, "t.jsonl", "\n".join(map(json.dumps, rows)))
    assert samples == [{"json": {"own": 1, "n": 2**70, "tags": ["a"]}}, {"cls": b"4", "json": {"n": "x"}}]


def test_parquet_gives_files_embedded_images_and_dates(tmp_path):
    import pyarrow.parquet

    extra = {"audio": {"bytes": b"RIFF", "path": "x.wav"}, "bin": b"\xff", "day": datetime.date(2024, 2, 1)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{**row, **extra} for row in ROWS]), tmp_path / "t.parquet")
    expected = [{**s, "wav": b"RIFF", "bin": b"\xff", "json": {**s["json"], "day": "2024-02-01"}} for s in EXPECTED]
    assert write_and_read(tmp_path, "t.parquet") == expected
    with pytest.raises(ValueError, match="cannot be read as Parquet"):
        write(create_files(tmp_path, ["bad.parquet"]) / "bad.parquet", tmp_path / "bad-%d.tar", workers=1)


def test_tables_share_class_numbers_and_have_distinct_keys(tmp_path):
    create_files(tmp_path, {"1.csv": "txt,cls\na,dog\n", "2.jsonl": '{"txt": "b", "cls": "cat"}'})
    write([tmp_path / "1.csv", tmp_path / "2.jsonl"], tmp_path / "out/t-%d.tar", workers=2)
    assert {s["txt"]: s["cls"] for s in read_samples(tmp_path / "out").values()} == {b"a": b"1", b"b": b"0"}


@pytest.mark.parametrize("error", ["truncated", "damaged", "not gzipped"])
def test_invalid_gzip_error_names_table(tmp_path, error):
    packed = FILE_VARIANTS["packed.csv.gz"]
    data = {"truncated": packed[:-20], "damaged": packed[:10] + b"\xff" * 50, "not gzipped": CLEAN}[error]
    with pytest.raises(ValueError, match=r"t\.csv\.gz cannot be read"):
        write_and_read(tmp_path, "t.csv.gz", data)
