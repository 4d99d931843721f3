import json

import numpy as np
import pytest
from PIL import Image

from streamshard import TarWriter
from streamshard.tasks.index import index
from streamshard.tasks.verify import verify
from tests.servers import HttpServer
from tests.tasks.data import create_tar, read_directory, write_numbered


def find_errors(urls, **settings):
    return [(f.kind, f.shard.rpartition("/")[2], f.key) for f in verify(urls, workers=1, **settings).faults]


def edit_file(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize("name", ["t-%d.tar", "t-%d.tar.zst"])
def test_index_output_matches_writer_output(tmp_path, name):
    write_numbered(tmp_path / name)
    before = read_directory(tmp_path)
    for path in [*tmp_path.glob("*.ssidx"), tmp_path / "t.manifest.json"]:
        path.unlink()
    assert not index(tmp_path, workers=2).changed
    assert read_directory(tmp_path) == before


def test_index_replaces_stale_index_and_continues_after_damaged_shard(tmp_path):
    write_numbered(tmp_path / "t-%d.tar")
    create_tar(tmp_path / "t-0.tar", {"a.txt": b"new"})
    create_tar(tmp_path / "t-1.tar", {"b.txt": b"new"}, "w:gz")
    edit_file(tmp_path / "t-2.tar", lambda data: data[:5000])
    result = index(tmp_path, workers=1)
    assert result.changed == [str(tmp_path / "t-0.tar"), str(tmp_path / "t-1.tar")]
    assert len(result.faults) == 1 and "t-2.tar ends at byte 5,000" in result.faults[0]
    assert not (tmp_path / "t-1.tar.ssidx").exists()
    assert find_errors(f"{tmp_path}/t-{{0,1,3}}.tar", require=[]) == []


def test_index_dir_does_not_modify_data_directory(tmp_path):
    (data := tmp_path / "data").mkdir()
    create_tar(data / "a.tar", {"a.txt": b"text"})
    with HttpServer(data) as server:
        for url in (data, f"{server.url}/a.tar"):
            index(url, index_dir=tmp_path / "indexes", workers=1)
            assert verify(url, index_dir=tmp_path / "indexes", workers=1).checksummed == 1
    assert list(read_directory(data)) == ["a.tar"]


def test_verify_reports_every_error_of_every_shard(tmp_path):
    write_numbered(tmp_path / "t-%d.tar", 180, shuffle=False)
    assert find_errors(tmp_path, decode=True) == []
    edit_file(tmp_path / "t-0.tar", lambda data: data.replace(b"text 3", b"test 3").replace(b"text 7", b"test 7"))
    edit_file(tmp_path / "t-1.tar", lambda data: data[:9000])
    (tmp_path / "t-2.tar").unlink()
    edit_file(tmp_path / "t-3.tar.ssidx", lambda data: data[:-1] + bytes([data[-1] ^ 1]))
    (tmp_path / "t-4.tar.ssidx").unlink()
    members = {"00000.cls": b"1", "00000.json": b"{", "00000.txt": b"", "new.txt": b"", "new.json": b"1"}
    create_tar(tmp_path / "t-4.tar", members)
    assert sorted(find_errors(tmp_path, decode=True), key=lambda error: error[1]) == [
        ("checksum", "t-0.tar", "00003"),
        ("checksum", "t-0.tar", "00007"),
        ("index", "t-1.tar", None),
        ("structure", "t-1.tar", None),
        ("incomplete", "t-2.tar", None),
        ("index", "t-3.tar", None),
        ("decoding", "t-4.tar", "00000"),
        ("count", "t-4.tar", None),
        ("field", "t-4.tar", "new"),
        ("duplicate", "t-4.tar", "00000"),
    ]


def test_verify_decodes_float_depth_map(tmp_path):
    with TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "a", "tiff": Image.fromarray(np.array([[0.5, 900]], np.float32))})
    assert find_errors(tmp_path, decode=True) == []


def test_verify_checks_compression_and_other_tools_counts(tmp_path):
    for name in "ab":
        create_tar(tmp_path / f"{name}.tar.gz", {f"{name}.txt": b"text"}, "w:gz")
    (tmp_path / "sizes.json").write_text(json.dumps({"a.tar.gz": 2, "b.tar.gz": 1}))
    edit_file(tmp_path / "b.tar.gz", lambda data: data[:-8] + bytes(4) + data[-4:])
    assert find_errors(tmp_path) == [("structure", "b.tar.gz", None), ("count", "a.tar.gz", None)]


def test_image_formats_are_alternatives_and_repeated_keys_is_respected(tmp_path):
    create_tar(tmp_path / "a.tar", [("1.jpg", b""), ("2.jpg", b""), ("2.jpg", b""), ("3.png", b"")])
    create_tar(tmp_path / "b.tar", {"1.jpg": b""})
    assert find_errors(tmp_path) == [("duplicate", "a.tar", "2"), ("duplicate", "b.tar", "1")]
    assert find_errors(tmp_path, repeated_keys=True) == [("duplicate", "a.tar", "2")]
    assert ("field", "a.tar", "3") in find_errors(tmp_path, require=["jpg;webp"])


def test_damaged_manifest_does_not_hide_errors_of_other_manifests(tmp_path):
    for name in "ab":
        write_numbered(tmp_path / f"{name}-%d.tar", 40)
    (tmp_path / "a.manifest.json").write_text("{")
    (tmp_path / "b-1.tar").unlink()
    found = find_errors(f"{tmp_path}/{{a,b}}-0.tar", repeated_keys=True)
    assert found == [("count", "a.manifest.json", None), ("incomplete", "b-1.tar", None)]


@pytest.mark.parametrize("require", ["jpg;png, cls", [".JPG;.png", "cls"]])
def test_require_accepts_dots_case_and_comma_separated_strings(tmp_path, require):
    create_tar(tmp_path / "a.tar", {"a.png": b"", "a.cls": b"1", "b.jpg": b""})
    assert find_errors(tmp_path, require=require) == [("field", "a.tar", "b")]
