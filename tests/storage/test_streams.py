"""Standard input and output, and the handlers in webdataset's `gopen_schemes`."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

import streamshard as ss
from tests.shards import collect_labels, write_shards


@pytest.fixture
def shard_path(tmp_path):
    return Path(write_shards(tmp_path, [10])[0])


def test_dash_connects_writer_and_reader_processes(tmp_path):
    script = """if True:
        import streamshard as ss
        with ss.TarWriter("-", compress="gz") as writer:
            for index in range(3):
                writer.write({"__key__": f"key{index}", "cls": index})
    """
    shard = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    output = subprocess.check_output([sys.executable, "-m", "streamshard", "ls", "-"], input=shard, cwd=tmp_path)
    assert all(f"key{index}".encode() in output for index in range(3))
    assert not list(tmp_path.iterdir())


def test_standard_input_is_read_once(shard_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(shard_path.read_bytes())))
    dataset = ss.WebDataset("-")
    assert collect_labels(dataset) == list(range(10))
    assert not sys.stdin.closed
    with pytest.raises(ss.ShardError, match="only once"):
        collect_labels(dataset)


@pytest.mark.parametrize("url", ["./-", Path("-"), "file:-"])
def test_file_named_dash_is_read_by_path(shard_path, monkeypatch, url):
    monkeypatch.chdir(shard_path.parent)
    shard_path.rename("-")
    assert collect_labels(ss.WebDataset(url)) == list(range(10))


@pytest.mark.parametrize("scheme", ["custom", "s3", "gs"])
def test_registered_handler_writes_and_reads(tmp_path, monkeypatch, scheme):
    opened_names = []

    def open_url(url, mode, bufsize):
        opened_names.append(url.rpartition("/")[2])
        return (tmp_path / opened_names[-1]).open(mode)

    monkeypatch.setitem(ss.gopen_schemes, scheme, open_url)
    with ss.ShardWriter(f"{scheme}://bucket/%d.tar", maxcount=5) as writer:
        for index in range(10):
            writer.write({"__key__": str(index), "cls": index})
    assert collect_labels(ss.WebDataset(f"{scheme}://bucket/{{0..1}}.tar")) == list(range(10))
    assert sorted(opened_names) == ["0.tar", "0.tar", "1.tar", "1.tar"]
    with pytest.raises(ss.ShardError, match=r"absent\.tar failed in its gopen_schemes handler"):
        collect_labels(ss.WebDataset(f"{scheme}://bucket/absent.tar"))


def test_default_ais_handler_is_used_and_its_exit_status_checked(shard_path, tmp_path, monkeypatch):
    program = tmp_path / "ais"
    program.write_text(f'#!/bin/sh\ncat "{shard_path}"\ntest "$2" = ais://bucket/a.tar\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert collect_labels(ss.WebDataset("ais://bucket/a.tar")) == list(range(10))
    with pytest.raises(ss.ShardError, match="exit 1"):
        collect_labels(ss.WebDataset("ais://bucket/b.tar"))
