import random

import pytest

from tests.servers import HttpServer, S3Server
from tests.shards import write_shards
from tests.tar.helpers import create_index

SHARD_SAMPLE_COUNTS = (420, 35, 145)
SAMPLES_PER_CLASS = 6
SAMPLE_BYTES = 100_000


def create_photo_sample(index, size=SAMPLE_BYTES):
    return {"__key__": f"{index:06d}", "cls": index, "jpg": random.Random(index).randbytes(size)}


@pytest.fixture(scope="package")
def directory(tmp_path_factory):
    """photos/ has 60 MB in three uneven shards. indexed/, unindexed/ and compressed/ have 120 samples of 3 KB."""
    root = tmp_path_factory.mktemp("served")
    create_index(write_shards(root / "photos", SHARD_SAMPLE_COUNTS, sample_factory=create_photo_sample))
    settings_by_kind = {"indexed": {}, "unindexed": {"indexed": False}, "compressed": {"suffix": ".tar.gz"}}
    for kind, settings in settings_by_kind.items():
        write_shards(
            root / kind, (70, 10, 40), sample_factory=lambda index: create_photo_sample(index, 3000), **settings
        )
    return root


@pytest.fixture
def server(directory):
    with HttpServer(directory) as server:
        yield server


@pytest.fixture
def tmp_server(tmp_path):
    """An HTTP server for `tmp_path`."""
    with HttpServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="package")
def s3():
    with S3Server() as server:
        yield server


def get_pattern(root, kind):
    suffix = ".tar.gz" if kind == "compressed" else ".tar"
    return f"{root}/{kind}/part-{{000..002}}{suffix}"


def count_shard_bytes_sent(server):
    return sum(size for path, size in server.sent.items() if path.endswith((".tar", ".gz")))
