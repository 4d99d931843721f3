"""A readable shard is read, whatever the server answers to the requests for its index and other sidecars."""

import pytest

import streamshard as ss
from tests.servers import Response
from tests.shards import collect_labels, write_shards

RESPONSES = {
    "400": Response(400, b"invalid file id"),
    "405": Response(405),
    "501": Response(501),
    "204": Response(204),
    "empty": Response(200),
    "text": Response(200, b"No such file"),
    "JSON error": Response(200, b'{"version": "2.1", "error": "not found"}'),
    "unlabelled HTML": Response(200, b"<html></html>"),
    "redirect loop": Response(302, headers={"Location": "/loop"}),
    "redirect without location": Response(302),
}


@pytest.fixture
def shard_url(tmp_server):
    write_shards(tmp_server.directory, [10])
    return f"{tmp_server.url}/part-000.tar"


@pytest.mark.parametrize("response", RESPONSES.values(), ids=RESPONSES)
def test_unusable_probe_response_means_no_sidecar(tmp_server, shard_url, response):
    tmp_server.intercept = lambda request: None if request.path.endswith(".tar") else response
    batches = list(ss.WebLoader(ss.WebDataset(shard_url), batch_size=10))
    assert [len(batch["cls"]) for batch in batches] == [10]


def test_persistent_probe_failure_warns_and_reads_shard(tmp_server, shard_url):
    tmp_server.intercept = lambda request: None if request.path.endswith(".tar") else Response(500)
    with pytest.warns(UserWarning, match="HTTP 500.*read without it"):
        assert collect_labels(ss.WebDataset(shard_url, retries=1)) == list(range(10))


def test_outage_is_an_error_and_not_an_absent_index(tmp_server, shard_url):
    tmp_server.intercept = lambda request: Response(503)
    with pytest.raises(ss.ShardError, match="HTTP 503"):
        ss.WebDataset(shard_url, retries=1)


def test_index_is_found_if_outage_ends_after_last_retry(tmp_server, shard_url):
    tmp_server.fail(503, times=2, path=".ssidx")
    assert len(ss.WebLoader(ss.WebDataset(shard_url, retries=1), batch_size=1)) == 10


def test_server_that_ignores_file_name_does_not_send_whole_shard_to_probes(tmp_server):
    write_shards(
        tmp_server.directory, [60], sample_factory=lambda index: {"__key__": str(index), "bin": bytes(1_000_000)}
    )
    tmp_server.intercept = lambda request: tmp_server.directory / "part-000.tar"
    dataset = ss.WebDataset(f"{tmp_server.url}/share/data.tar?dl=1")
    assert max(tmp_server.sent.values()) < 30_000_000  # Socket buffers hold some megabytes.
    assert sum(1 for _ in dataset) == 60
