import json
import math
import os
import resource
import traceback
from itertools import islice

import pytest

import streamshard as ss
from tests.remote.conftest import create_photo_sample, get_pattern
from tests.shards import collect_batches, collect_labels, flatten, write_shards
from tests.tar.helpers import create_index, read_samples, read_with_skipping_handler, remove_url

pytestmark = pytest.mark.slow

for_each_kind = pytest.mark.parametrize("kind", ["indexed", "unindexed", "compressed"])
INSIDE_A_MEMBER, BETWEEN_MEMBERS = 10 * 4608 + 2000, 10 * 4608


@for_each_kind
@pytest.mark.parametrize(
    "fault, at",
    [
        (429, 0),
        (503, 0),
        *((fault, at) for fault in ("drop", "short", "stall") for at in (INSIDE_A_MEMBER, BETWEEN_MEMBERS)),
    ],
)
def test_samples_equal_local_samples_under_network_faults(directory, server, kind, fault, at):
    server.fail(fault, at=at, times=2 if at == 0 else 1, path="000.tar.gz" if kind == "compressed" else "000.tar")
    if kind == "indexed" and at == 0:
        server.fail(fault, times=2, path=".ssidx")
    assert read_samples(get_pattern(server.url, kind), timeout=0.2 if fault == "stall" else 30) == read_samples(
        get_pattern(directory, kind)
    )
    assert server.pending_fault_count == 0


@for_each_kind
def test_s3_directory_and_glob_give_local_samples(directory, s3, kind):
    url = s3.upload(directory / kind, kind)
    expected = read_samples(directory / kind)
    assert (
        read_samples(url, storage_options=s3.options)
        == read_samples(f"{url}/part-*", storage_options=s3.options)
        == expected
    )
    if kind == "indexed":
        assert remove_url(ss.IndexedDataset(url, storage_options=s3.options)["000075"]) == expected[75]


@pytest.mark.parametrize(
    "kind, protocol, context", [("indexed", "s3", "fork"), ("unindexed", "http", "fork"), ("indexed", "http", "spawn")]
)
def test_workers_open_new_connections(directory, server, s3, kind, protocol, context):
    url = s3.upload(directory / kind, kind) if protocol == "s3" else get_pattern(server.url, kind)
    dataset = ss.WebDataset(url, storage_options={"s3": s3.options}).shuffle(50).decode().to_tuple("cls")
    assert len(list(dataset)) == 120  # The parent now has connections and threads.
    loader = ss.WebLoader(dataset, 8, num_workers=2, multiprocessing_context=context)
    assert sorted(flatten(collect_batches(loader))) == list(range(120))


@pytest.mark.parametrize("with_index", [True, False])
def test_object_replaced_during_a_read_is_an_error(tmp_path, tmp_server, with_index):
    (path,) = write_shards(tmp_path / "old", [200], sample_factory=create_photo_sample, indexed=with_index)
    (other,) = write_shards(tmp_path / "new", [200], sample_factory=lambda index: create_photo_sample(index + 1000))
    if not with_index:
        tmp_server.fail("drop", at=19_000_000)
    seen = []
    with pytest.raises(ss.ShardError, match=r"old/part-000\.tar was replaced"):
        for sample in ss.WebDataset(f"{tmp_server.url}/old/part-000.tar", readahead=4e6):
            if not seen:
                os.replace(other, path)
            seen.append(int(sample["cls"]))
    assert seen == list(range(len(seen)))


def test_s3_object_replaced_during_a_read_is_an_error(tmp_path, s3):
    write_shards(tmp_path / "old", [30], sample_factory=create_photo_sample)
    write_shards(tmp_path / "new", [30], sample_factory=lambda index: create_photo_sample(index + 1000))
    samples = iter(ss.WebDataset(s3.upload(tmp_path / "old", "replaced"), storage_options=s3.options, readahead=1e6))
    next(samples)
    s3.upload(tmp_path / "new", "replaced")
    with pytest.raises(ss.ShardError, match=r"part-000\.tar was replaced"):
        list(samples)


@pytest.mark.parametrize("kind", ["indexed", "unindexed"])
@pytest.mark.parametrize("fault, cause", [("html", "HTML page"), (403, "forbidden"), (404, "does not exist")])
def test_html_page_or_denied_access_is_not_retried(server, kind, fault, cause):
    server.fail(fault, times=math.inf, path="001.tar")
    with pytest.raises(ss.ShardError, match=rf"part-001\.tar .*{cause}"):
        read_samples(get_pattern(server.url, kind))
    assert sum(request.path.endswith("001.tar") for request in server.requests) <= 2
    samples, _, skipped = read_with_skipping_handler(get_pattern(server.url, kind))
    assert collect_labels(samples) == [*range(70), *range(80, 120)]
    assert skipped == ({"read: damaged sample": 10} if kind == "indexed" else {"read: rest of a shard": 1})


def test_retries_end_in_an_error(server):
    server.fail(503, times=math.inf)
    with pytest.raises(ss.ShardError, match=r"part-000\.tar could not be reached in 3 tries: HTTP 503"):
        read_samples(f"{server.url}/unindexed/part-000.tar", retries=2)


@for_each_kind
@pytest.mark.parametrize("setting", [{"ignore_range": True}, {"send_length": False}])
def test_server_without_range_support_is_streamed(directory, server, kind, setting):
    vars(server).update(setting)
    server.fail("drop", at=INSIDE_A_MEMBER, path="002.tar")
    assert read_samples(get_pattern(server.url, kind)) == read_samples(get_pattern(directory, kind))


@pytest.mark.parametrize(
    "command", ["cat {}; exit 3", "head -c 9216 {}; exit 3", "exit 3", "(cat {}; exit 3) | gzip", "cat {} {}; exit 3"]
)
def test_exit_status_of_a_command_is_always_checked(directory, command):
    with pytest.raises(ss.ShardError, match="exit status 3"):
        read_samples("pipe:" + command.replace("{}", f"{directory}/unindexed/part-000.tar"))


def test_listed_name_is_never_run(tmp_path, monkeypatch, s3):
    monkeypatch.chdir(tmp_path)
    s3.put("listed/a::pipe:touch ran.tar", b"")
    for name, value in (("ENDPOINT_URL", s3.endpoint), ("ACCESS_KEY_ID", "key"), ("SECRET_ACCESS_KEY", "secret")):
        monkeypatch.setenv(f"AWS_{name}", value)
    shards = ss.SimpleShardList(f"{s3.url}/listed/*")
    assert [shard["url"] for shard in shards] == [f"{s3.url}/listed/a::pipe:touch ran.tar"]


@for_each_kind
def test_tokens_stay_out_of_samples_states_errors_and_the_cache(tmp_path, server, kind):
    secret = "hunter" + "2"
    url = get_pattern(server.url.replace("//", f"//me:{secret}@"), kind) + f"?token={secret}"
    options = {"headers": {"X-Token": secret}}
    loader = ss.WebLoader(ss.WebDataset(url, storage_options=options, cache_dir=tmp_path), batch_size=None)
    outputs = []
    for sample in loader:
        outputs += [sample["__url__"], json.dumps(loader.state_dict())]
    assert outputs[0] == get_pattern(server.url, kind).replace("{000..002}", "000")
    assert {request.query for request in server.requests} == {f"token={secret}"}
    for fault in (403, 404, 500, "html"):
        server.reset()
        server.fail(fault, times=math.inf, path="")
        with pytest.raises(ss.ShardError) as caught:
            read_samples(url, storage_options=options, retries=1)
        outputs += traceback.format_exception(caught.value)
    assert secret not in "".join([*outputs, repr(loader.dataset), str(loader.stats()), *os.listdir(tmp_path)])


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize("copied", [[""], ["", ".ssidx"]], ids=["stale index", "stale manifest"])
def test_stale_remote_metadata_gives_no_wrong_sample(tmp_path, tmp_server, shard, copied):
    paths = write_shards(tmp_path / "old", [5, 5, 5])
    create_index(paths)
    others = write_shards(
        tmp_path / "new", [5, 5, 5], sample_factory=lambda index: create_photo_sample(index + 100, 10)
    )
    url, cache = get_pattern(tmp_server.url, "old"), tmp_path / "cache"
    before = read_samples(url, cache_dir=cache)
    for suffix in copied:
        os.replace(others[shard] + suffix, paths[shard] + suffix)
    current_samples = read_samples([f"pipe:cat {path}" for path in paths])
    assert current_samples != before
    if shard == 0 and len(copied) == 2:  # The first shard's index is always read.
        assert read_samples(url, cache_dir=cache) == current_samples
        return
    with pytest.raises(ss.ShardError, match=rf"part-00{shard}\.tar .*streamshard index"):
        read_samples(url, cache_dir=cache)
    samples, _, skipped = read_with_skipping_handler(url, cache_dir=cache)
    assert all(sample in current_samples for sample in samples)
    assert len(samples) + sum(skipped.values()) == 15


def test_missing_index_listed_in_manifest_is_an_error(tmp_path, tmp_server):
    paths = write_shards(tmp_path / "data", [5, 5, 5])
    create_index(paths)
    os.unlink(paths[1] + ".ssidx")
    with pytest.raises(ss.MissingShardError, match=r"part-001\.tar\.ssidx .*streamshard index"):
        read_samples(get_pattern(tmp_server.url, "data"))


def test_local_and_remote_shards_in_one_list_keep_few_files_open(tmp_path, server, monkeypatch):
    paths = write_shards(tmp_path, [1] * 100)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    before = len(os.listdir("/dev/fd"))
    samples = iter(ss.WebDataset([*paths, f"{server.url}/indexed/part-001.tar"]))
    assert collect_labels(islice(samples, 109)) == [*range(100), *range(70, 79)]
    assert len(os.listdir("/dev/fd")) < before + 50
