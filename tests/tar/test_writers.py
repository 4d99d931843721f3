import io
import json
import random
import shlex
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from streamshard.storage.store import Storage
from streamshard.tar.index_builder import build_index
from streamshard.tar.pack import HeaderDefaults, compute_packed_sizes, create_header_prefixes, create_member_columns
from streamshard.tar.records import create_record_encoder
from streamshard.tar.shard_writer import ShardWriter
from streamshard.tar.writer import TarWriter
from streamshard.tasks.reading import read_shard
from tests.servers import HttpServer
from tests.tasks.data import create_sample, list_shards, read_directory, read_samples

EDGE_CASE_SAMPLES = [
    {"__key__": "plain", "txt": b"", "seg.png": bytes(512), "JPG": b"x" * 513},
    {"__key__": "x" * 96, "txt": b"a name of 100 bytes", "json": b"{}"},
    {"__key__": "dir.v2/" + "long/" * 60 + "name", "txt": b"long"},
    {"__key__": "größe/猫 #1", "txt": "é".encode()},
    {"__key__": "猫" * 40, "bin": bytes(range(256)) * 5000},
    {"__key__": "_under", "cls": b"3"},
]


def write_shard(target, samples, **settings):
    with TarWriter(target, **settings) as writer:
        for sample in samples:
            writer.write(sample)
    return target


def normalize_samples(samples):
    return [(s["__key__"], {k.lower(): v for k, v in s.items() if not k.startswith("__")}) for s in samples]


def read_with_streamshard(path):
    return [sample for sample_range in read_shard(str(path), Storage()) for sample in sample_range.samples()]


def rebuild_index(path):
    with Storage().open(str(path)) as blob:
        return build_index(blob)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tar.xz", "a.tar.bz2"])
def test_long_and_non_ascii_names_are_read_by_webdataset_gnu_tar_and_streamshard(tmp_path, name):
    path = write_shard(tmp_path / name, EDGE_CASE_SAMPLES)
    assert (
        normalize_samples(webdataset.WebDataset(str(path), shardshuffle=False))
        == normalize_samples(EDGE_CASE_SAMPLES)
        == read_with_streamshard(path)
    )
    (out := tmp_path / "out").mkdir()
    assert subprocess.run(["tar", "xf", path, "-C", out], capture_output=True, check=True).stderr == b""
    expected = {
        f"{s['__key__']}.{field}": data for s in EDGE_CASE_SAMPLES for field, data in s.items() if field != "__key__"
    }
    assert {name: data for name, data in read_directory(out).items() if data is not None} == expected


@pytest.mark.parametrize(("name", "magic"), [("a.tar.zst", b"\x28\xb5"), ("a.tgz", b"\x1f\x8b"), ("a.tar", b"pl")])
def test_output_is_independent_of_field_order(tmp_path, name, magic):
    write_shard(tmp_path / "one" / name, EDGE_CASE_SAMPLES)
    write_shard(tmp_path / "two" / name, [dict(reversed(sample.items())) for sample in EDGE_CASE_SAMPLES])
    assert read_directory(tmp_path / "one") == read_directory(tmp_path / "two")
    assert (tmp_path / "one" / name).read_bytes().startswith(magic)
    assert read_with_streamshard(tmp_path / "one" / name) == normalize_samples(EDGE_CASE_SAMPLES)


def test_members_of_any_size_and_name_are_contiguous_across_batches(tmp_path):

    rng = random.Random(0)
    sizes = [0, 1, 511, 512, 513, 3000, *[20] * 30]
    samples = {
        f"{n}{'x' * rng.choice([0] * 9 + [120])}": {field: rng.randbytes(rng.choice(sizes)) for field in "ab"}
        for n in range(2000)
    }
    path = write_shard(tmp_path / "a.tar", [{"__key__": key, **fields} for key, fields in samples.items()])
    assert list(read_samples(path).items()) == list(samples.items())
    assert (tmp_path / "a.tar.ssidx").read_bytes() == rebuild_index(path)


def test_member_has_one_header(tmp_path):
    assert write_shard(tmp_path / "a.tar", map(create_sample, range(10))).stat().st_size == 10 * 3 * 1024 + 1024


@pytest.mark.parametrize(
    "samples",
    [EDGE_CASE_SAMPLES, [], [create_sample(n) for n in range(3000)], [*EDGE_CASE_SAMPLES, *EDGE_CASE_SAMPLES]],
)
def test_written_index_equals_rebuilt_index(tmp_path, samples):
    path = write_shard(tmp_path / "a.tar", samples)
    assert (tmp_path / "a.tar.ssidx").read_bytes() == rebuild_index(path)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.text("ab._/\0é", max_size=5) | st.sampled_from(["__x__", "Thumbs", "k" * 120]),
            st.dictionaries(st.sampled_from(["txt", "TXT", "a.b", "B", "db"]), st.binary(max_size=600), max_size=3),
        ),
        max_size=12,
    )
)
def test_accepted_samples_read_back_unchanged(tmp_path_factory, samples):
    path, accepted = tmp_path_factory.mktemp("any") / "a.tar", []
    with TarWriter(path) as writer:
        for key, fields in samples:
            try:
                writer.write({"__key__": key, **fields})
            except ValueError:
                continue
            accepted.append({"__key__": key, **fields})
    assert read_with_streamshard(path) == normalize_samples(accepted)
    assert path.with_name("a.tar.ssidx").read_bytes() == rebuild_index(path)
    if records := list(map(create_record_encoder(), accepted)):
        assert compute_packed_sizes(create_member_columns(records)).sum() + 1024 == path.stat().st_size


@pytest.mark.parametrize(
    "key", ["a.b", "", "/abs", "a/", "../up", "./a", "a\0", "__meta__/a", 7, None, "first", "k" * 9999]
)
def test_invalid_key_is_rejected_and_writing_continues(tmp_path, key):
    with TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "first", "txt": "1"})
        with pytest.raises(ValueError, match="key"):
            writer.write({"__key__": key, "txt": "x"})
        writer.write({"__key__": "last", "txt": "2"})
    assert list(read_samples(tmp_path)) == ["first", "last"]


@pytest.mark.parametrize(
    "sample", [{"txt": "a"}, {"__key__": "a"}, {"__key__": "a", "x/y": b""}, {"__key__": "a", "z": 1}]
)
def test_sample_without_key_or_valid_field_is_rejected(sample):
    with pytest.raises(ValueError, match=r"key|field"):
        TarWriter(io.BytesIO()).write(sample)


def test_shard_is_written_atomically_and_error_keeps_old_shard(tmp_path):
    path = tmp_path / "a.tar"
    with TarWriter(path) as writer:
        writer.write(EDGE_CASE_SAMPLES[4])
        assert not path.exists()
    before = read_directory(tmp_path)
    with pytest.raises(KeyboardInterrupt), TarWriter(path) as writer:
        writer.write({**EDGE_CASE_SAMPLES[4], "__key__": "other"})
        raise KeyboardInterrupt
    assert read_directory(tmp_path) == before and sorted(before) == ["a.tar", "a.tar.ssidx"]


def test_compressed_shard_removes_index_of_replaced_shard(tmp_path):
    write_shard(write_shard(tmp_path / "a.tar", EDGE_CASE_SAMPLES), EDGE_CASE_SAMPLES[:1], compress=True)
    assert list(read_directory(tmp_path)) == ["a.tar"]


def test_webdataset_arguments_give_the_same_headers():
    arguments = {"user": "ann", "group": "lab", "mode": 0o640, "mtime": 1234, "keep_meta": True}
    sample = {**create_sample(1), "_note": "kept", "npy": np.arange(3)}
    members = []
    for writer in (TarWriter, webdataset.TarWriter):
        with writer(file := io.BytesIO(), **arguments) as writer:
            writer.write(sample)
        with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as tar:  # The file is still open.
            members.append({m.name: (m.uname, m.gname, m.mode, m.mtime) for m in tar if "__key__" not in m.name})
    assert members[0] == members[1] and len(members[0]) == 5


def test_header_of_member_over_8_gb_is_read_by_tarfile():
    template = HeaderDefaults("", "", 0o444, 0).create_template()
    (start,) = create_header_prefixes(np.array([b"a.bin"]), np.array([9 << 30]), template)
    assert tarfile.TarInfo.frombuf(bytes(start) + bytes(template[len(start) :]), "utf-8", "strict").size == 9 << 30


def test_shard_writer_splits_by_count_and_size_and_writes_manifest(tmp_path):
    finished = []
    with ShardWriter(tmp_path / "t-%02d.tar", maxcount=4, maxsize=1000, start_shard=3, post=finished.append) as writer:
        for number in range(9):
            writer.write({"__key__": f"{number}", "bin": bytes(2000 if number == 5 else 1)})
    assert finished == [str(tmp_path / f"t-0{number}.tar") for number in (3, 4, 5)] and writer.total == 9
    assert [len(read_samples(path)) for path in list_shards(tmp_path)] == [4, 2, 3]
    listed = json.loads((tmp_path / "t.manifest.json").read_text())["shards"]
    assert [entry[:2] for entry in listed.values()] == [
        [len(read_samples(p)), p.stat().st_size] for p in list_shards(tmp_path)
    ]


def test_shard_writer_keeps_finished_shards_after_an_error(tmp_path):
    with pytest.raises(ZeroDivisionError), ShardWriter(tmp_path / "t-%d.tar", maxcount=2) as writer:
        for number in range(5):
            writer.write({"__key__": f"{number}", "cls": 1 // (3 - number)})
    assert sorted(read_directory(tmp_path)) == ["t-0.tar", "t-0.tar.ssidx", "t.manifest.json"]


def test_shard_writer_uses_opener_and_requires_placeholder(tmp_path):
    with ShardWriter(tmp_path / "t-%d.tar", maxcount=2, opener=lambda name: open(name, "wb")) as writer:
        for number in range(3):
            writer.write(create_sample(number))
    assert sorted(read_directory(tmp_path)) == ["t-0.tar", "t-1.tar"] and len(read_samples(tmp_path)) == 3
    with pytest.raises(ValueError, match="%06d"):
        ShardWriter(tmp_path / "t.tar")


def test_http_and_pipe_outputs_match_local_output(tmp_path):
    def write_series(pattern):
        with ShardWriter(pattern, maxcount=4) as writer:
            for sample in EDGE_CASE_SAMPLES:
                writer.write(sample)

    for name in ("served", "piped"):
        (tmp_path / name).mkdir()
    write_series(tmp_path / "local" / "t-%d.tar")
    write_series(f"pipe:cat > {shlex.quote(str(tmp_path))}/piped/t-%d.tar")
    with HttpServer(tmp_path / "served") as server:
        server.fail(503)
        write_series(f"{server.url}/t-%d.tar")
        assert server.pending_fault_count == 0
    local = read_directory(tmp_path / "local")
    assert read_directory(tmp_path / "served") == local
    assert read_directory(tmp_path / "piped") == {name: local[name] for name in ("t-0.tar", "t-1.tar")}


def test_failing_pipe_command_raises():
    with pytest.raises(Exception, match="3"):
        write_shard("pipe:cat > /dev/null; exit 3", EDGE_CASE_SAMPLES)
