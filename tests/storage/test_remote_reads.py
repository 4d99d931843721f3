import math
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage import process
from streamshard.storage.store import Storage
from tests.servers import HttpServer
from tests.storage.conftest import DATA, read_into, read_stream, replace_file

RANGES = [(0, 1), (5, 100_000), (len(DATA) - 7, 100), (len(DATA), 5), (len(DATA) + 9, 5), (3, 0), (0, 1 << 40)]


@pytest.fixture(params=["http", "no ranges", "no length", "s3", "s3fs", "memory", "chain", "pipe"])
def storage_and_url(request, server):
    """A storage and the URL of `DATA`, for each way of reading."""
    if request.param in ("s3", "s3fs"):
        s3 = request.getfixturevalue("s3")
        extra = {"requester_pays": True} if request.param == "s3fs" else {}
        return Storage(s3.options | extra), s3.put("a.tar", DATA)
    if request.param == "memory":
        fsspec.filesystem("memory").pipe("/reads/a.tar", DATA)
        return Storage(), "memory://reads/a.tar"
    if request.param == "chain":
        return Storage(), f"dir://a.tar::file://{server.directory}"
    server.ignore_range, server.send_length = request.param == "no ranges", request.param != "no length"
    return Storage(), f"pipe:cat {server.directory}/a.tar" if request.param == "pipe" else f"{server.url}/a.tar"


def test_every_protocol_gives_the_same_bytes(storage_and_url, request):
    storage, url = storage_and_url
    expected = [DATA[offset : offset + size] for offset, size in RANGES]
    assert [storage.open(url).read(*byte_range) for byte_range in RANGES] == expected
    blob = storage.open(url)
    assert [future.result() for future in [blob.submit_read(*byte_range) for byte_range in RANGES]] == expected
    assert read_into(blob, 1, len(DATA)) == DATA[1:]
    assert read_stream(blob) == DATA
    seekable = request.node.callspec.id not in ("no ranges", "no length", "pipe")
    assert blob.size == storage.open(url).size == (len(DATA) if seekable else None)


def test_empty_objects(server, s3):
    (server.directory / "e.tar").touch()
    for url in (f"{server.url}/e.tar", s3.put("e.tar", b"")):
        storage = Storage(s3.options)
        assert (storage.open(url).size, storage.open(url).read(0, 9), read_stream(storage.open(url))) == (0, b"", b"")


def test_one_request_gives_bytes_and_size(server):
    blob = Storage().open(f"{server.url}/a.tar")
    assert not server.requests
    assert (blob.read(10, 10), blob.size) == (DATA[10:20], len(DATA))
    assert [(request.method, request.sent) for request in server.requests] == [("GET", 10)]


@pytest.mark.parametrize("ignore_range", [False, True])
@pytest.mark.parametrize("fault", ["drop", "short", "stall", 429, 503])
def test_transient_faults_do_not_change_data(server, fault, ignore_range):
    server.ignore_range = ignore_range
    for read in (read_stream, lambda blob: blob.read(0, len(DATA)), lambda blob: read_into(blob, 0, len(DATA))):
        server.fail(fault, at=1_500_000)
        assert read(Storage(timeout=0.15).open(f"{server.url}/a.tar")) == DATA
        assert not server.pending_fault_count


def test_progress_resets_retry_count(server):
    for offset in range(500_000, len(DATA), 500_000):
        server.fail("short", at=offset)
    assert read_stream(Storage(retries=1).open(f"{server.url}/a.tar")) == DATA
    assert server.sent["a.tar"] == len(DATA)


def test_backoff_grows_and_honours_retry_after(server, sleeps):
    server.fail(429, retry_after=7)
    server.fail(503, times=math.inf)
    with pytest.raises(ShardError, match=r"a\.tar could not be reached in 6 tries: HTTP 503"):
        Storage(retries=5).open(f"{server.url}/a.tar").read(0, 1)
    assert sleeps[0] == 7
    assert sleeps[1:] == sorted(sleeps[1:])


@pytest.mark.parametrize(("fault", "message"), [(404, "does not exist"), (403, "forbidden"), ("html", "HTML page")])
def test_denied_request_is_not_retried_and_counts_as_absent(server, fault, message):
    server.fail(fault, times=2)
    with pytest.raises(ShardError, match=message):
        read_stream(Storage().open(f"{server.url}/a.tar"))
    assert len(server.requests) == 1
    assert Storage().read_optional(f"{server.url}/a.tar") is None


def test_read_optional_raises_for_failing_server(server):
    assert Storage().read_optional_many([f"{server.url}/b", f"{server.url}/a.tar"]) == [None, DATA]
    server.fail(500)
    with pytest.raises(ShardError, match="HTTP 500"):
        Storage(retries=0).read_optional_many([f"{server.url}/b", f"{server.url}/a.tar"])


@pytest.mark.parametrize("new", [DATA[::-1], b"short"], ids=["same size", "shorter"])
def test_replaced_object_is_an_error(server, s3, new):
    url = s3.put("replaced.tar", DATA)
    blobs = [Storage(s3.options | extra).open(url) for extra in ({}, {"requester_pays": True})]
    blobs.append(Storage().open(f"{server.url}/a.tar"))
    assert [blob.read(0, 9) for blob in blobs] == [DATA[:9]] * 3
    replace_file(server.directory / "a.tar", new)
    s3.put("replaced.tar", new)
    for blob in blobs:
        with pytest.raises(ShardError, match="was replaced"):
            blob.read(100, 9)


def test_missing_objects_in_buckets(s3):
    for extra in ({}, {"requester_pays": True}):
        with pytest.raises(MissingShardError, match=r"none\.tar"):
            Storage(s3.options | extra).open(f"{s3.url}/none.tar").read(0, 1)


def test_reads_overlap_and_can_be_cancelled(server):
    barrier = threading.Barrier(32, timeout=20)

    def wait_for_other_requests(request):
        barrier.wait()

    server.intercept = wait_for_other_requests
    blob = Storage(retries=0).open(f"{server.url}/a.tar")
    futures = [blob.submit_read(offset, 10) for offset in range(32)]
    assert [future.result() for future in futures] == [DATA[offset : offset + 10] for offset in range(32)]
    release = threading.Event()
    busy = [process.submit_task(release.wait) for _ in range(process.get_max_request_count())]
    assert blob.submit_read(0, 1).cancel()
    release.set()
    assert all(future.result() for future in busy)
    assert len(server.requests) == 32


@pytest.fixture
def back_end():
    """A file system that is not asynchronous, for `custom://`."""

    class CustomFileSystem(MemoryFileSystem):
        protocol, store, logins = "custom", {}, []

        def __init__(self, **options):
            super().__init__(**options)
            self.logins.append(self)

    fsspec.register_implementation("custom", CustomFileSystem, clobber=True)
    return CustomFileSystem


def test_threads_share_one_login(back_end):
    Storage().write_object("custom://a.tar", DATA)
    futures = [Storage().open("custom://a.tar").submit_read(offset, 10) for offset in range(20)]
    assert [future.result() for future in futures] == [DATA[offset : offset + 10] for offset in range(20)]
    assert len(back_end.logins) == 1


def test_denied_upload_is_not_retried_when_back_end_wraps_error(back_end):
    attempts = []

    def raise_like_adlfs(*arguments, **keywords):
        attempts.append(arguments)
        raise RuntimeError("Failed to upload block") from PermissionError("Wrong key.\n<?xml ...")

    back_end._open = raise_like_adlfs
    with pytest.raises(ShardError, match=r"forbidden \(PermissionError: Wrong key\)"):
        Storage(retries=1).write_object("custom://a.tar", DATA)
    assert len(attempts) == 1


def test_stream_reads_ahead_within_a_budget(server):
    (server.directory / "big.tar").write_bytes(bytes(64 << 20))
    with Storage().open(f"{server.url}/big.tar").stream():
        while server.sent["big.tar"] < 8 << 20:
            time.sleep(0.01)
        time.sleep(0.2)
        assert server.sent["big.tar"] < 48 << 20  # The kernel's buffers hold some too.


@pytest.mark.parametrize("cached", [False, True])
def test_large_read_needs_no_second_copy(server, tmp_path, cached):
    (server.directory / "big.tar").write_bytes(DATA * 20)
    blob = Storage(cache_dir=tmp_path / "cache" if cached else None).open(f"{server.url}/big.tar")
    target = bytearray(len(DATA) * 20)
    tracemalloc.start()
    count = blob.read_into(3, memoryview(target))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert target[:count] == (DATA * 20)[3:]
    assert peak < 0.2 * len(target)
    assert len(server.requests) > 7


def test_redirect_is_cached_and_receives_no_credentials(server):
    with HttpServer(server.directory, redirect=server.url) as front:
        blob = Storage({"headers": {"authorization": "Bearer SECRET"}}).open(f"{front.url}/a.tar")
        assert blob.read(0, 5) + blob.read(5, 5) == DATA[:10]
        assert [request.headers["Authorization"] for request in front.requests] == ["Bearer SECRET"]
        server.fail(403)  # The link has expired.
        assert blob.read(0, 5) == DATA[:5]
        assert not any("Authorization" in request.headers for request in server.requests)


@pytest.mark.parametrize(
    ("chain", "fault"), [*(("", fault) for fault in (403, 404, 400, 503, "html", "drop")), ("simplecache::", 503)]
)
def test_errors_and_logs_contain_no_secret(server, caplog, fault, chain):
    caplog.set_level("INFO" if chain else "DEBUG")
    token = "hush" + "hush"
    storage = Storage({"headers": {"X-Key": token}} if not chain else None, retries=0)
    blob = storage.open(chain + server.url.replace("//", f"//me:{token}@") + f"/a.tar?sig={token}")
    server.fail(fault, times=math.inf)
    with pytest.raises(ShardError) as caught:
        read_stream(blob)
    assert caught.value.__context__ is caught.value.__cause__ is None
    assert token not in "".join([*traceback.format_exception(caught.value), caplog.text, repr(storage), repr(blob)])


@pytest.mark.parametrize("chained", [True, False])
def test_fsspec_does_not_retry_or_log_http_requests(server, caplog, chained):
    options = {} if chained else {"target_protocol": "http", "path": server.url}
    blob = Storage(options, retries=1).open(f"simplecache::{server.url}/a.tar" if chained else "dir://a.tar")
    server.fail(503, times=math.inf)
    with pytest.raises(ShardError):
        read_stream(blob)
    assert 0 < [request.method for request in server.requests].count("GET") <= 2 and not caplog.text


@pytest.mark.parametrize(("url", "extra"), [("gs://b/a.tar", "gcs"), ("az://b/a.tar", "azure")])
def test_missing_back_end_names_its_extra(url, extra):
    # This needs a new process. In this one, fsspec may have cached the back end, and would create a real client.
    code = (
        "import sys; sys.modules.update(gcsfs=None, adlfs=None)\n"
        "from streamshard.storage.store import Storage\n"
        "Storage(retries=0).open(sys.argv[1]).read(0, 1)"
    )
    result = subprocess.run([sys.executable, "-c", code, url], capture_output=True, text=True)
    assert f'pip install "streamshard[{extra}]"' in result.stderr


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_opens_new_connections(server, s3):
    storage = pickle.loads(pickle.dumps(Storage(s3.options)))
    urls = [f"{server.url}/a.tar", s3.put("fork.tar", DATA)]
    blobs = [storage.open(url) for url in urls]

    def check_reads():
        for blob in [*blobs, *map(storage.open, urls)]:
            assert blob.submit_read(7, 7).result(20) == DATA[7:14]

    check_reads()
    child = multiprocessing.get_context("fork").Process(target=check_reads, daemon=True)
    child.start()
    check_reads()
    child.join(30)
    assert child.exitcode == 0
