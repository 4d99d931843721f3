import os
import subprocess
import sys

import pytest

from streamshard.storage.store import Storage
from tests.storage.conftest import DATA


def start_output(storage, url, data):
    output = storage.create(url)
    output.write(data[:10])
    output.write(memoryview(data)[10:])
    return output


@pytest.mark.parametrize("kind", ["path", "file", "http", "s3", "memory", "pipe"])
def test_object_appears_only_at_commit(kind, tmp_path, server, s3):
    directories = {"file": tmp_path.as_uri(), "http": server.url, "s3": s3.url, "memory": "memory://out"}
    url = f"{directories.get(kind, tmp_path)}/{'' if kind == 'pipe' else 'new/'}b.tar"
    target = f"pipe:cat > {url}" if kind == "pipe" else url
    storage = Storage({"s3": s3.options})
    output = start_output(storage, target, DATA)
    assert not storage.exists(url)
    server.fail(503)
    output.commit()
    start_output(storage, target, b"other").abort()
    assert storage.read_optional(url) == DATA
    start_output(storage, target, b"newer").commit()
    assert storage.read_optional(url) == b"newer"
    storage.remove(url)
    storage.remove(url)
    assert not storage.exists(url)
    assert not list(tmp_path.rglob("*.partial"))


def test_partial_file_of_killed_writer_is_reused(tmp_path):
    code = (
        "import os, sys; from streamshard.storage.local import LocalOutput\n"
        "output = LocalOutput(sys.argv[1]); output.write(bytes(100_000)); os.kill(os.getpid(), 9)"
    )
    for _ in range(2):
        subprocess.run([sys.executable, "-c", code, tmp_path / "a.tar"])
        assert len(os.listdir(tmp_path)) == 1
    start_output(Storage(), str(tmp_path / "a.tar"), b"whole").commit()
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"a.tar": b"whole"}


def test_concurrent_writers_of_one_shard_do_not_interleave(tmp_path):
    contents = [DATA, DATA[::-1]]
    for output, data in [(start_output(Storage(), str(tmp_path / "a.tar"), data), data) for data in contents]:
        output.commit()
        assert (tmp_path / "a.tar").read_bytes() == data
    assert os.listdir(tmp_path) == ["a.tar"]
