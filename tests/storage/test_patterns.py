import os
import subprocess
import sys
from pathlib import Path

import pytest
from braceexpand import braceexpand

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage import patterns, urls
from streamshard.storage.braces import count_expansions
from streamshard.storage.store import Storage
from tests.storage.conftest import read_stream


def expand(source, **keywords):
    return patterns.expand_urls(source, Storage(**keywords))


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(name.encode())
    return [str(directory / name) for name in names]


@pytest.mark.parametrize("name", ["plain", "my data #1", "set [v2]", "C:", "100% é"])
def test_every_form_of_directory_name_gives_same_shards(tmp_path, monkeypatch, name):
    directory = tmp_path / name
    shards = create_files(directory, "0.tar", "1.tar")
    create_files(directory, "0.tar.ssidx", "0.tar.idx", "0.parquet", "0_stats.json", "README", "._0.tar", "sub/2.tar")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WDS_ROOT", str(directory))
    for source in [
        directory,
        directory.as_uri(),
        f"~/{name}",
        f"{directory}/*",
        f"{directory}/?.tar",
        f"{directory}/[01].tar",
        f"{directory}/{{0..1}}.tar",
        "${ROOT}/{0,1}.tar",
        "::".join(shards),
        [Path(shard) for shard in shards],
        iter(shards),
    ]:
        assert expand(source) == shards, source
    assert len(expand(f"{directory}/**/*.tar")) == 3


def test_shards_without_suffix_are_distinguished_from_sidecars(tmp_path):
    shards = create_files(tmp_path, "part-0", "part-1")
    sidecars = create_files(tmp_path, "part-0.json", "part-0.ssidx")
    assert expand(f"{tmp_path}/part-*") == shards
    assert expand(f"{tmp_path}/*.json") == sidecars[:1]


@pytest.mark.parametrize(
    ("source", "groups"),
    [
        ("s3://a/0.tar::s3://b/{0,1}.tar", [["s3://a/0.tar"], ["s3://b/0.tar", "s3://b/1.tar"]]),
        ("simplecache::s3://a/0.tar::b.tar", [["simplecache::s3://a/0.tar"], ["b.tar"]]),
        ("zip://0.tar::s3://a/all.zip", [["zip://0.tar::s3://a/all.zip"]]),
        ("http://[::1]:80/0.tar?a=*", [["http://[::1]:80/0.tar?a=*"]]),
        ("pipe:cat ${HOME}/{0,1}*", [["pipe:cat ${HOME}/0*", "pipe:cat ${HOME}/1*"]]),
        (r"C:\data\{0..1}.tar", [[r"C:\data\0.tar", r"C:\data\1.tar"]]),
    ],
)
def test_sources_are_split_without_a_request(source, groups):
    assert patterns.expand_urls_by_source(source, Storage()) == groups


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{0..99999999999999}.tar", "more than 10,000,000"),
        ("{0..999}{0..999}{a,b{0..99}}.tar", "more than 10,000,000"),
        ("{0..3.tar", "unbalanced"),
        ("${UNSET}/a.tar", "WDS_UNSET"),
        ("nowhere/*.tar", "matches no shard"),
        ("", "empty"),
        ([], "empty"),
    ],
)
def test_invalid_pattern_error_names_cause(source, message):
    with pytest.raises(ShardError, match=message):
        expand(source)


@pytest.mark.parametrize("pattern", ["{1..9..2}{a..e}", "{a,b{1..3},{c,d}e}{x}", "{05..-3}{,a}", "a,b{{1,2}}"])
def test_braces_are_counted_as_they_expand(pattern):
    assert count_expansions(pattern) == len(list(braceexpand(pattern)))


def test_literal_shard_names_need_no_stat_call(monkeypatch):
    names = [f"data/{number}.tar" for number in range(1000)]
    storage = Storage()
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", None)
        assert patterns.expand_urls(names, storage) == names


def test_file_named_like_a_command_is_read_as_a_file(tmp_path, monkeypatch):
    name = "pipe:touch ran.tar"
    create_files(tmp_path, name)
    monkeypatch.chdir(tmp_path)
    for url in [*expand("*.tar"), *expand("."), *expand(Path(name)), urls.get_sibling_url("sizes.json", name)]:
        assert read_stream(Storage().open(url)) == name.encode()
    assert Storage().read_optional(name) is None
    assert not (tmp_path / "ran.tar").exists()


def test_http_directories_and_globs_are_expanded(server):
    create_files(server.directory, "d/b 1.tar", "d/a.tar", "d/a.json", "d/e/c.tar")
    shards = [f"{server.url}/d/a.tar", f"{server.url}/d/b%201.tar"]
    assert expand(f"{server.url}/d/") == expand(f"{server.url}/d/*") == shards
    assert expand(f"{server.url}/d/*.tar?k=v") == [f"{shard}?k=v" for shard in shards]
    assert expand(f"{server.url}/d/**/*.tar") == [*shards, f"{server.url}/d/e/c.tar"]
    assert expand(f"{server.url}/*/e/*.tar") == [f"{server.url}/d/e/c.tar"]
    with pytest.raises(MissingShardError, match="braces"):
        expand(f"{server.url}/none/*.tar")


def test_bucket_directories_and_globs_are_expanded(s3):
    shards = [s3.put(f"list/{name}", name.encode()) for name in ("a #1.tar", "b[1].tar")]
    s3.put("list/a.json", b"{}")
    for source in ["list", "list/", "list/*", "l*/*.tar"]:
        assert expand(f"{s3.url}/{source}", options=s3.options) == shards
    assert expand(shards, options=s3.options) == shards
    assert read_stream(Storage(s3.options).open(shards[0])) == b"a #1.tar"
    late = s3.put("list/c.tar", b"")
    assert expand(f"{s3.url}/list", options=s3.options) == [*shards, late]


def test_importing_storage_loads_no_client():
    code = "import sys, streamshard.storage.patterns; print({'torch', 'fsspec', 'http.client'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
