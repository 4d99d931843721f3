import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamshard.errors import MissingShardError, ShardError
from streamshard.storage.patterns import expand_urls
from streamshard.storage.store import Storage
from tests.storage.conftest import DATA, read_into, read_stream, replace_file
from tools.servers import MinioS3, Nginx

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def minio():
    with MinioS3() as server:
        yield server


@pytest.fixture(params=["nginx", "s3"])
def served(request, tmp_path):
    """Storage options, the URL of a directory behind 30 ms of latency, and a function that replaces its one shard."""
    directory = tmp_path / "served"
    directory.mkdir()
    shard = directory / "é #1+.tar"
    shard.write_bytes(DATA * 7)
    if request.param == "nginx":
        with Nginx(directory, latency=0.03) as web:
            yield {}, web.url + "/", lambda data: replace_file(shard, data)
    else:
        s3 = request.getfixturevalue("minio")
        with s3.add_latency(0.03) as options:
            url = s3.upload(directory, tmp_path.name)
            yield options, url, lambda data: (replace_file(shard, data), s3.upload(directory, tmp_path.name))


@pytest.mark.parametrize("cached", [False, True])
def test_listing_reading_and_replacing(served, tmp_path, cached):
    options, directory, replace_shard = served
    storage = Storage(options, tmp_path / "cache" if cached else None)
    (url,) = expand_urls(directory, storage)
    blob = storage.open(url)
    start = time.monotonic()
    assert blob.read(5, 5) == DATA[5:10]
    assert time.monotonic() - start >= 0.029  # The latency is really there.
    assert blob.size == 7 * len(DATA)
    assert storage.open(url).read(7 * len(DATA), 5) == b""
    assert read_into(storage.open(url), 1, 7 * len(DATA)) == (DATA * 7)[1:]
    assert read_stream(blob) == DATA * 7
    with pytest.raises(MissingShardError):
        storage.open(url + ".none").read(0, 1)
    pinned = Storage(options).open(url)
    pinned.read(0, 1)
    replace_shard(DATA[::-1])
    with pytest.raises(ShardError, match="was replaced"):
        pinned.read(9, 1)
    assert read_stream(storage.open(url)) == DATA[::-1]


def test_uploads_in_several_parts_and_wrong_keys(minio):
    storage, url = Storage(minio.options), f"{minio.url}/out/big.tar"
    output = storage.create(url)
    output.write(DATA * 40)
    assert not storage.exists(url)
    output.commit()
    assert read_stream(storage.open(url)) == read_stream(Storage().open(minio.presign_url(url))) == DATA * 40
    assert Storage().exists(minio.presign_url(url))
    with pytest.raises(ShardError, match="forbidden"):
        Storage(minio.options | {"secret": "mistyped"}).open(url).read(0, 1)


def test_listings_of_several_pages(minio):
    keys = [f"many/{number:04}.tar" for number in range(1100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: minio.client.put_object(Bucket=minio.bucket, Key=key), keys))
    for source in ("many", "many/*.tar"):
        assert expand_urls(f"{minio.url}/{source}", Storage(minio.options)) == [f"{minio.url}/{key}" for key in keys]
