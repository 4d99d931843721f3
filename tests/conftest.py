import multiprocessing.forkserver
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import tests.ranks  # noqa: F401 - Sets the modules that the fork server preloads.
from tests.shards import write_shards

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Tests inherit no rank, cache, proxy or cloud settings. huggingface_hub reads its variables when it is imported.
for name in list(os.environ):
    is_library_setting = name.startswith(
        ("WDS_", "SLURM_", "OMPI_", "PMI_", "HOROVOD_", "AWS_", "HF_", "HUGGINGFACE_", "HUGGING_FACE_", "FSSPEC_")
    )
    if is_library_setting or name in ("RANK", "WORLD_SIZE") or name.lower().endswith("_proxy"):
        del os.environ[name]
os.environ.update(
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_TOKEN_PATH=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
)

# A background job ignores SIGINT, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Start the fork server before any test, because it keeps the environment that it was started with."""
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session")
def indexed(tmp_path_factory):
    """641 samples in seven uneven, indexed shards."""
    return write_shards(tmp_path_factory.mktemp("indexed"))


@pytest.fixture(scope="session")
def unindexed(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("unindexed"), indexed=False)


@pytest.fixture(scope="session")
def compressed(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("compressed"), suffix=".tar.gz")
