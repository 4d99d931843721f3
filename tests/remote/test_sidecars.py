import json

import pytest

import streamshard as ss
from tests.shards import collect_batches, collect_labels, flatten, write_shards
from tests.tar.helpers import create_index

COUNTS = {"part-000": 13, "part-001": 0, "part-002": 8}


def create_wids_list(counts, prefix=""):
    return {
        "wids_version": 1,
        "shardlist": [{"url": f"{prefix}{stem}.tar", "nsamples": count} for stem, count in counts.items()],
    }


def create_timm_info(counts):
    train = {"filenames": [f"{stem}.tar" for stem in counts], "shard_lengths": list(counts.values())}
    return {"splits": {"train": train, "validation": {"filenames": ["other.tar"], "shard_lengths": [5]}}}


def create_energon_info(counts, prefix):
    return {"shard_counts": {f"{prefix}{stem}.tar": count for stem, count in counts.items()}}


SIDECARS = {
    "open_clip": lambda counts: {"sizes.json": {f"{stem}.tar": count for stem, count in counts.items()}},
    "img2dataset": lambda counts: {
        f"{stem}_stats.json": {"count": 100, "successes": count} for stem, count in counts.items()
    },
    "timm": lambda counts: {"_info.json": create_timm_info(counts)},
    "open_lm": lambda counts: {
        "manifest.jsonl": "".join(
            json.dumps({"shard": stem, "num_sequences": count}) + "\r\n" for stem, count in counts.items()
        )
    },
    "wids": lambda counts: {"shardindex.json": create_wids_list(counts)},
    "energon": lambda counts: {".nv-meta/.info.json": create_energon_info(counts, "")},
    "energon above": lambda counts: {"../../.nv-meta/.info.json": create_energon_info(counts, "set/train/")},
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def shards(tmp_path):
    write_shards(tmp_path / "set/train", COUNTS.values(), indexed=False)
    return tmp_path / "set/train"


def create_loader(urls, workers=0, **settings):
    return ss.WebLoader(ss.WebDataset(urls, **settings).decode().to_tuple("cls"), 4, num_workers=workers)


@pytest.mark.parametrize("tool", SIDECARS)
@pytest.mark.parametrize("remote", [False, True])
def test_sidecar_gives_the_length_and_is_then_checked(shards, tmp_server, monkeypatch, tool, remote):
    monkeypatch.chdir(shards.parent)
    url = f"{tmp_server.url}/set/train/part-{{000..002}}.tar" if remote else "train"
    write_files(shards, SIDECARS[tool](COUNTS))
    loader = create_loader(url)
    assert len(loader) == len(collect_batches(loader)) == 6
    for wrong_count in (7, 9):
        write_files(shards, SIDECARS[tool]({**COUNTS, "part-002": wrong_count}))
        loader = create_loader(url)
        assert flatten(collect_batches(loader)) == list(range(21))
        len(loader)
        with pytest.raises(ss.ShardError, match=rf"part-002\.tar has 8 samples, and .*json.* says {wrong_count}"):
            collect_batches(loader)


def test_sidecars_are_requested_only_by_len(shards, tmp_server):
    write_files(shards, SIDECARS["open_clip"](COUNTS))
    collect_batches(create_loader(f"{tmp_server.url}/set/train/part-{{000..002}}.tar"))
    assert not any("sizes.json" in request.path for request in tmp_server.requests)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"sizes.json": "not JSON"},
        {"sizes.json": {"part-000.tar": 13}},
        {"sizes.json": {f"{stem}.tar": "9" * 5000 for stem in COUNTS}},
        {f"{stem}_stats.json": {"successes": 1, "failed_to_subsample": 0} for stem in COUNTS},
    ],
)
def test_without_a_count_for_every_shard_there_is_no_length(shards, files):
    write_files(shards, files)
    with pytest.raises(TypeError, match="streamshard index"):
        len(create_loader(shards))


def test_manifest_counts_compressed_shards(tmp_path):
    create_index(write_shards(tmp_path, COUNTS.values(), suffix=".tar.gz"))
    loader = create_loader(tmp_path, 2)
    assert len(loader) == len(collect_batches(loader)) == 6


@pytest.mark.parametrize("location", ["local", "http", "s3"])
@pytest.mark.parametrize(
    "layout", [create_wids_list(COUNTS, "../train/"), {**create_wids_list(COUNTS), "base": "../train"}]
)
def test_wids_list_expands_to_its_shards(shards, tmp_server, s3, location, layout):
    write_files(shards.parent / "lists", {"list.json": layout})
    root = {"local": shards.parent, "http": f"{tmp_server.url}/set"}.get(location) or s3.upload(shards.parent, "wids")
    query = "?token=t" if location == "http" else ""
    loader = create_loader(f"{root}/lists/list.json{query}", storage_options={"s3": s3.options})
    assert len(loader) == 6 and flatten(collect_batches(loader)) == list(range(21))
    assert all(request.query == "token=t" for request in tmp_server.requests)


def test_wids_list_is_checked_in_workers_and_may_name_remote_shards(shards, tmp_server):
    write_files(shards, {"list.json": create_wids_list({**COUNTS, "part-000": 12}, f"{tmp_server.url}/set/train/")})
    assert collect_labels(ss.WebDataset(shards / "list.json")) == list(range(21))
    assert {type(sample["__url__"]) for sample in ss.WebDataset(shards)} == {str}
    loader = create_loader(shards / "list.json", 2)
    assert len(loader) == 5
    with pytest.raises(ss.ShardError, match=r"list\.json says 12"):
        collect_batches(loader)


@pytest.mark.parametrize(
    "content, cause",
    [
        (create_wids_list({"ran": 1}, "pipe:touch "), "never run"),
        ({**create_wids_list({"ran": 1}), "base": "pipe:touch "}, "never run"),
        (create_wids_list({"a": 1}, "file:///"), "local files"),
        (create_wids_list({"a": 1}, "simplecache::file:///"), "local files|protocol"),
        (create_wids_list({"a": 1}, "https://127.0.0.1:PORT/"), "another host"),
        ({"shardlist": []}, "no shard"),
        ({"datasets": [{"source_url": "other.json"}]}, "other datasets"),
        ({"part-000.tar": 13}, "wids list"),
    ],
)
def test_wids_list_cannot_name_commands_local_files_or_other_hosts(tmp_path, tmp_server, content, cause):
    write_files(tmp_path, {"list.json": json.dumps(content).replace("PORT", tmp_server.url.rpartition(":")[2])})
    with pytest.raises(ss.ShardError, match=rf"list\.json .*({cause})"):
        ss.WebDataset(f"{tmp_server.url}/list.json", storage_options={"headers": {"X-Token": "t"}})
