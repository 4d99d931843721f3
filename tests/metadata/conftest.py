import pytest

import streamshard as ss
from tests.metadata.data import SHARD_SIZES, count_words, create_sample
from tests.shards import write_shards


@pytest.fixture(scope="session")
def urls(tmp_path_factory):
    """Shards of 100 samples with metadata, which no test may change."""
    paths = write_shards(tmp_path_factory.mktemp("metadata"), SHARD_SIZES, sample_factory=create_sample)
    ss.index(paths, metadata=count_words, workers=1)
    return paths
