"""Requests to Google Cloud Storage through gcsfs, against a loopback mock of its JSON API."""

import json
from urllib.parse import parse_qs

import pytest

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.store import Storage
from tests.servers import Response
from tests.storage.conftest import DATA, read_stream


@pytest.fixture
def metadata():
    return {"kind": "storage#object", "bucket": "b", "name": "a.tar", "size": len(DATA), "generation": "1"}


@pytest.fixture
def storage(server, metadata, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    pytest.importorskip("gcsfs")

    def handle_request(request):
        query = parse_qs(request.query)
        is_current_generation = query.get("generation", [metadata["generation"]]) == [metadata["generation"]]
        if not request.path.endswith("/o/a.tar") or not is_current_generation:
            return Response(404)
        return server.directory / "a.tar" if "alt" in query else Response(200, json.dumps(metadata).encode())

    server.intercept = handle_request
    return Storage({"token": "anon", "endpoint_url": server.url, "project": "dummy"})


def test_range_costs_one_request(server, storage):
    blob = storage.open("gs://b/a.tar")
    futures = [blob.submit_read(offset, 10) for offset in range(20)]
    assert [future.result() for future in futures] == [DATA[offset : offset + 10] for offset in range(20)]
    assert len(server.requests) == 1 + 20


def test_replaced_object_is_an_error(storage, metadata):
    blob = storage.open("gs://b/a.tar")
    assert blob.read(0, 5) == DATA[:5]
    metadata["generation"] = "2"
    with pytest.raises(ShardError, match="was replaced"):
        blob.read(5, 5)


def test_missing_object_costs_one_request(server, storage):
    with pytest.raises(MissingShardError):
        storage.open("gs://b/absent.tar").read(0, 1)
    assert len(server.requests) == 1


def test_transcoded_object_is_read_whole(server, storage, metadata):
    metadata.update(contentEncoding="gzip", size=1000)
    server.ignore_range = True
    blob = storage.open("gs://b/a.tar")
    assert (blob.size, read_stream(blob)) == (None, DATA)
