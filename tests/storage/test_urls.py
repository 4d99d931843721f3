import pytest

from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename, get_sibling_url, is_local, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:SECRET@host/d/a.tar?sig=SECRET#SECRET", "https://host/d/a.tar"),
        ("az://box/d/a.tar?sv=1&sig=SECRET", "az://box/d/a.tar"),
        ("abfs://box@account/d/a.tar", "abfs://box@account/d/a.tar"),
        ("hf://datasets/me/set@main/a.tar", "hf://datasets/me/set@main/a.tar"),
        ("simplecache::https://me:SECRET@host/a.tar?SECRET", "simplecache::https://host/a.tar"),
        ("zip://a.tar::https://host/all.zip?t=SECRET", "zip://a.tar::https://host/all.zip"),
        ("pipe:aws s3 cp s3://b/a.tar -", "pipe:aws s3 cp s3://b/a.tar -"),
        (
            "pipe:curl -sL -H 'Authorization: Bearer SECRET' 'https://host/a.tar?s=SECRET' -ume:SECRET",
            "pipe:curl -sL -H ... https://host/a.tar ...",
        ),
        ("pipe:KEY=SECRET fetch --token SECRET d/a.tar", "pipe:... --token ... d/a.tar"),
        ("my #1?/x=y@/a.tar", "my #1?/x=y@/a.tar"),
    ],
)
def test_redacted_url_contains_no_secret(url, expected):
    assert redact_url(url) == expected
    assert get_basename(url) == "a.tar"


def test_only_a_leading_scheme_makes_a_url():
    assert all(map(is_local, ["C://data/a.tar", "mirror/http://host/a.tar", "file:///a.tar"]))


def test_sidecars_keep_the_query():
    url = "https://host/d/a.tar?sig=x/y"
    assert get_sibling_url(url, "b #.json") == "https://host/d/b%20%23.json?sig=x/y"
    assert Storage().get_index_url(url) == "https://host/d/a.tar.ssidx?sig=x/y"
    assert Storage().get_metadata_url(url, "m.json") == "https://host/d/m.json?sig=x/y"
    assert Storage().get_index_url("pipe:cat a.tar") is Storage().get_metadata_url("pipe:cat a.tar", "m.json") is None


@pytest.mark.parametrize("index_dir", ["indexes", "s3://b/indexes/"])
def test_index_dir_gives_each_shard_distinct_index_url(index_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage = Storage(index_dir=index_dir)
    shards = [
        "train/0.tar",
        "val/0.tar",
        "s3://a/val/0.tar",
        "s3://b/val/0.tar",
        "http://h/get?i=1",
        "http://h/get?i=2",
    ]
    indexes = set(map(storage.get_index_url, shards))
    assert len(indexes) == len(shards)
    assert all(index.startswith(index_dir) for index in indexes)
    assert storage.get_index_url(f"{tmp_path}/val/0.tar") in indexes
    assert storage.get_index_url("http://h/0.tar?sig=1") == storage.get_index_url("http://h/0.tar?sig=2")
    assert storage.get_metadata_url("val/0.tar", "m.json") == get_sibling_url(
        storage.get_index_url("val/1.tar"), "m.json"
    )
