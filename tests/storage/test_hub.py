"""The Hugging Face Hub's resolver, rate limits, access errors and commits, against a loopback mock."""

import base64
import json
from urllib.parse import parse_qs, urlencode

import pytest
from huggingface_hub import HfFileSystem, constants

import streamshard as ss
from streamshard.storage.patterns import expand_urls
from streamshard.storage.store import Storage
from tests.servers import Response
from tests.shards import collect_labels
from tests.storage.conftest import DATA, advance_clock

REPOSITORY = "hf://datasets/me/set"


class MockHub:
    """One dataset repository with the files of `server`. A download URL is signed for the resolver's `Range`."""

    def __init__(self, server):
        self.server, self.directory = server, server.directory
        self.options = {"endpoint": server.url, "token": "dummy"}
        self.commits = []
        self.signature = "1"
        self.resolver_errors, self.api_errors = [], []
        server.intercept = self.handle_request

    @property
    def resolver_requests(self):
        return [request for request in self.server.requests if "/resolve/" in request.path]

    def handle_request(self, request):
        name = request.path.rpartition("/")[2]
        requested_range = request.headers.get("Range", "any")
        if request.path.startswith("api/"):
            return self.api_errors.pop(0) if self.api_errors else self.handle_api_request(request)
        if "/resolve/" in request.path:
            if self.resolver_errors:
                return self.resolver_errors.pop(0)
            if not (self.directory / name).exists():
                return Response(404, headers={"X-Error-Code": "EntryNotFound"})
            query = urlencode({"range": requested_range, "signature": self.signature})
            return Response(302, headers={"Location": f"/cdn/{name}?{query}"})
        query = parse_qs(request.query)
        if query["signature"] != [self.signature] or query["range"][0] not in ("any", requested_range):
            return Response(403)
        return self.directory / name

    def handle_api_request(self, request):
        result = {"id": "me/set"}
        if "/tree/" in request.path:
            paths = self.directory.iterdir()
            result = [{"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "1"} for path in paths]
        elif "/preupload/" in request.path:
            files = json.loads(request.body)["files"]
            result = {"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        elif "/commit/" in request.path:
            self.apply_commit([json.loads(line) for line in request.body.splitlines()])
            result = {"commitUrl": f"{self.server.url}/datasets/me/set/commit/{'a' * 40}", "commitOid": "a" * 40}
        return Response(200, json.dumps(result).encode())

    def apply_commit(self, operations):
        changes = [operation["value"] for operation in operations if operation["key"] != "header"]
        self.commits.append(sorted(change["path"] for change in changes))
        for change in changes:
            if "content" in change:
                (self.directory / change["path"]).write_bytes(base64.b64decode(change["content"]))
            else:
                (self.directory / change["path"]).unlink()


@pytest.fixture
def hub(server, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setenv("HF_ENDPOINT", server.url)  # For worker processes.
    HfFileSystem.clear_instance_cache()
    return MockHub(server)


def test_file_is_listed_and_resolved_once_for_concurrent_ranges(hub):
    storage = Storage(hub.options)
    (url,) = expand_urls(f"{REPOSITORY}@v1/*.tar", storage)
    hub.server.reset()
    blob = storage.open(url)
    futures = [blob.submit_read(offset, 10) for offset in range(40)]
    assert [future.result() for future in futures] == [DATA[offset : offset + 10] for offset in range(40)]
    (request,) = hub.resolver_requests
    assert (request.path, request.headers["Authorization"]) == ("datasets/me/set/resolve/v1/a.tar", "Bearer dummy")


def test_file_is_resolved_again_only_when_download_url_expires(hub, monkeypatch):
    blob = Storage(hub.options).open(f"{REPOSITORY}/a.tar")
    assert blob.read(0, 5) == DATA[:5]
    advance_clock(monkeypatch, 1800)
    assert blob.read(5, 5) == DATA[5:10]
    assert len(hub.resolver_requests) == 1
    hub.signature = "2"
    assert blob.read(10, 5) == DATA[10:15]
    assert len(hub.resolver_requests) == 2


@pytest.mark.parametrize("endpoint", ["resolver", "api"])
def test_rate_limit_reset_is_awaited(hub, sleeps, endpoint):
    response = Response(429, headers={"RateLimit": '"pages";r=5;t=900, "resolvers";r=0;t=280'})
    getattr(hub, f"{endpoint}_errors").append(response)
    with pytest.warns(UserWarning, match="rate limit"):
        assert Storage(hub.options).open(f"{REPOSITORY}/a.tar").read(0, 5) == DATA[:5]
    assert sleeps == [280]


@pytest.mark.parametrize("path", ["", "/", "/*.tar", "/a.tar"])
@pytest.mark.parametrize(
    ("status", "headers", "expected_message"),
    [
        (401, {"X-Error-Code": "RepoNotFound"}, "private"),
        (403, {"X-Error-Code": "GatedRepo"}, "gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "Invalid credentials"),
    ],
)
def test_repository_access_error_is_named_and_not_retried(hub, sleeps, path, status, headers, expected_message):
    hub.server.intercept = lambda request: Response(status, headers=headers)
    with pytest.raises(ss.ShardError, match=expected_message):
        list(ss.WebDataset(REPOSITORY + path, storage_options=hub.options))
    assert not sleeps


def test_gated_download_is_named(hub):
    hub.resolver_errors += [Response(403, headers={"X-Error-Code": "GatedRepo"})] * 10
    with pytest.raises(ss.ShardError, match="gated"):
        list(ss.WebDataset(f"{REPOSITORY}/a.tar", storage_options=hub.options))


def write_dataset(hub, sample_count):
    source = ss.FunctionSource(lambda index: {"__key__": str(index), "cls": index}, range(sample_count))
    pattern = f"{REPOSITORY}/train-%d.tar"
    ss.write(source, pattern, max_count=1, workers=1, overwrite=True, storage_options=hub.options)


def test_write_makes_one_commit_for_each_shard(hub):
    write_dataset(hub, 5)
    assert ["train-0.tar", "train-0.tar.ssidx"] in hub.commits
    assert len(hub.commits) == 5 + 3
    hub.commits.clear()
    write_dataset(hub, 2)
    assert len(hub.commits) == 2 + 3
    assert sorted(collect_labels(ss.WebDataset(f"{REPOSITORY}/train-*.tar", storage_options=hub.options))) == [0, 1]


def test_batch_commits_last_change_to_each_file_or_nothing(hub):
    storage = Storage(hub.options)
    with pytest.raises(KeyError), storage.batch_changes():
        storage.remove(f"{REPOSITORY}/a.tar")
        raise KeyError
    with storage.batch_changes():
        storage.remove(f"{REPOSITORY}/a.tar")
        storage.write_object(f"{REPOSITORY}/a.tar", b"new")
        storage.write_object(f"{REPOSITORY}/b.tar", b"temporary")
        storage.remove(f"{REPOSITORY}/b.tar")
    assert hub.commits == [["a.tar"]]
    assert storage.read_object(f"{REPOSITORY}/a.tar") == b"new"
