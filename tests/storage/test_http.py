"""TLS, proxies, redirects and content codings."""

import gzip
import zlib
from compression import zstd
from urllib.parse import quote

import pytest

import streamshard as ss
from streamshard.errors import ShardError
from streamshard.storage.store import Storage
from tests.servers import HttpServer, Response
from tests.shards import collect_labels, write_shards
from tests.storage.conftest import DATA, read_in_subprocess, read_stream


def test_idle_connections_are_closed_at_exit(server, capfd):
    assert read_in_subprocess(f"{server.url}/a.tar", PYTHONWARNINGS="always::ResourceWarning") == DATA[:200_000]
    assert "unclosed" not in capfd.readouterr().err


def test_certificates_are_verified(server, certificate, tls_context):
    with HttpServer(server.directory, tls=tls_context) as tls_server:
        with pytest.raises(ShardError, match="not trusted"):
            Storage().open(f"{tls_server.url}/a.tar").read(0, 1)
        assert read_in_subprocess(f"{tls_server.url}/a.tar", SSL_CERT_FILE=certificate) == DATA[:200_000]


@pytest.mark.parametrize("proxy_scheme", ["http", "https"])
@pytest.mark.parametrize("origin_scheme", ["http", "https"])
def test_requests_use_proxy_from_environment(server, certificate, tls_context, proxy_scheme, origin_scheme):
    contexts = {"http": None, "https": tls_context}
    with (
        HttpServer(server.directory, tls=contexts[proxy_scheme]) as proxy,
        HttpServer(server.directory, tls=contexts[origin_scheme]) as origin,
    ):
        environment = {f"{origin_scheme}_proxy": proxy.url.replace("//", "//me:secret@"), "SSL_CERT_FILE": certificate}
        assert read_in_subprocess(f"{origin.url}/a.tar", **environment) == DATA[:200_000]
    assert [request.method for request in proxy.requests] == (["CONNECT"] if origin_scheme == "https" else ["GET"] * 2)
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6c2VjcmV0"
    assert len(origin.requests) == (2 if origin_scheme == "https" else 0)
    assert not any("Proxy-Authorization" in request.headers for request in origin.requests)


def test_redirect_cookies_are_sent_to_matching_paths(server):
    def require_cookie(request):
        if request.path == "files/a.tar" and "session=1" not in request.headers["Cookie"]:
            return Response(302, headers={"Location": "/login", "Set-Cookie": "session=1; Path=/files"})
        if request.path == "login":
            return Response(302, headers={"Location": "/files/a.tar"})
        return server.directory / "a.tar"

    server.intercept = require_cookie
    blob = Storage({"headers": {"Cookie": "user=me"}}).open(f"{server.url}/files/a.tar")
    assert blob.read(0, 5) + blob.read(5, 5) == DATA[:10]
    assert [request.headers["Cookie"] for request in server.requests] == ["user=me"] * 2 + ["user=me; session=1"] * 2


def test_redirect_cookies_are_not_sent_to_another_host(server):
    with HttpServer(server.directory) as front:
        location = f"{server.url.replace('127.0.0.1', 'localhost')}/a.tar"
        front.intercept = lambda request: Response(302, headers={"Location": location, "Set-Cookie": "session=1"})
        assert Storage().open(f"{front.url}/a.tar").read(0, 5) == DATA[:5]
    assert "Cookie" not in server.requests[0].headers


@pytest.mark.parametrize("location", ["/à données 猫.tar".encode().decode("latin-1"), quote("/à données 猫.tar")])
def test_non_ascii_redirect_location_is_followed(server, location):
    (server.directory / "a.tar").rename(server.directory / "à données 猫.tar")
    server.fail(302, headers={"Location": location})
    assert Storage().open(f"{server.url}/a.tar").read(0, 5) == DATA[:5]


def serve_encoded(server, coding, encode, suffixes=("",)):
    """Replace the files that end in `suffixes` by their encoded form, with ranges over the encoded bytes as on S3."""
    for path in server.directory.iterdir():
        if path.name.endswith(suffixes):
            path.write_bytes(encode(path.read_bytes()))
            server.file_headers[path.name] = {"Content-Encoding": coding}


@pytest.mark.parametrize(
    ("coding", "encode"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("zstd", zstd.compress),
        ("gzip, zstd", lambda data: zstd.compress(gzip.compress(data))),
        ("aws-chunked", bytes),
    ],
)
def test_content_encoding_is_decoded(server, coding, encode):
    serve_encoded(server, coding, encode)
    blob = Storage().open(f"{server.url}/a.tar")
    assert blob.read(2_000_000, 10) == DATA[2_000_000:2_000_010]
    server.fail("short", at=1_000_000)
    assert read_stream(blob) == DATA
    assert not server.pending_fault_count


def test_unsupported_content_encoding_is_named(server):
    serve_encoded(server, "br", bytes)
    with pytest.raises(ShardError, match="Content-Encoding: br"):
        Storage().open(f"{server.url}/a.tar").read(0, 1)


@pytest.mark.parametrize("suffix", [".tar", ".ssidx", ".json", ""])
def test_dataset_with_encoded_files_is_read(tmp_path, suffix):
    with ss.ShardWriter(str(tmp_path / "train-%d.tar"), maxcount=10) as writer:
        for index in range(20):
            writer.write({"__key__": str(index), "cls": index})
    with HttpServer(tmp_path) as server:
        serve_encoded(server, "gzip", gzip.compress, (suffix,))
        assert collect_labels(ss.WebDataset(f"{server.url}/train-{{0..1}}.tar")) == list(range(20))


@pytest.mark.parametrize("encode", [bytes, gzip.compress], ids=["labelled", "compressed twice"])
def test_gzip_shard_with_gzip_encoding_is_read(tmp_path, encode):
    write_shards(tmp_path, [10], suffix=".tar.gz")
    with HttpServer(tmp_path) as server:
        serve_encoded(server, "gzip", encode)
        assert collect_labels(ss.WebDataset(f"{server.url}/part-000.tar.gz")) == list(range(10))
        assert Storage().read_object(f"{server.url}/part-000.tar.gz") == (tmp_path / "part-000.tar.gz").read_bytes()
