import json
import os
import random
import ssl
import subprocess
import sys
import time

import pytest

from tests.servers import HttpServer, S3Server

DATA = random.Random(1).randbytes(3_000_001)


@pytest.fixture
def server(tmp_path):
    """An HTTP server that serves `DATA` as a.tar."""
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "a.tar").write_bytes(DATA)
    with HttpServer(tmp_path / "served") as server:
        yield server


@pytest.fixture(scope="package")
def s3():
    with S3Server() as server:
        yield server


@pytest.fixture(scope="package")
def certificate(tmp_path_factory):
    """The path of a self-signed certificate for 127.0.0.1, with its key."""
    path = str(tmp_path_factory.mktemp("tls") / "server.pem")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.fixture
def tls_context(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return context


@pytest.fixture
def sleeps(monkeypatch):
    """The durations of this process's sleeps, which return at once. The test server's sleeps of 0 are left out."""
    durations = []

    def record_sleep(seconds):
        if seconds:
            durations.append(seconds)

    monkeypatch.setattr(time, "sleep", record_sleep)
    return durations


def advance_clock(monkeypatch, seconds):
    get_time = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: get_time() + seconds)


def read_stream(blob):
    with blob.stream() as stream:
        return stream.read()


def read_into(blob, offset, size):
    target = bytearray(size)
    return bytes(target[: blob.read_into(offset, memoryview(target))])


def replace_file(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


def read_in_subprocess(url, options=None, **environment):
    """Return the first 200,000 bytes of `url`, read in two ranges. A process reads its proxy settings only once."""
    code = (
        "import json, sys; from streamshard.storage.store import Storage\n"
        "blob = Storage(json.loads(sys.argv[2]), retries=0).open(sys.argv[1])\n"
        "sys.stdout.buffer.write(blob.read(0, 100_000) + blob.read(100_000, 100_000))"
    )
    return subprocess.check_output([sys.executable, "-c", code, url, json.dumps(options)], env=os.environ | environment)
