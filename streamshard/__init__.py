"""Write tar shards and stream them into PyTorch training.

Names are imported when they are first used, so that writing shards and starting the CLI import no torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from streamshard import children  # noqa: F401 - It must be imported before any worker starts.

if TYPE_CHECKING:
    # The names that are re-exported from webdataset. Its rarely used stages run unchanged in streamshard's pipelines.
    from webdataset import Cached as Cached
    from webdataset import LMDBCached as LMDBCached
    from webdataset import LRUCleanup as LRUCleanup
    from webdataset import MockDataset as MockDataset
    from webdataset import MultiShardSample as MultiShardSample
    from webdataset import associate as associate
    from webdataset import autodecode as autodecode
    from webdataset import cache as cache
    from webdataset import compat as compat
    from webdataset import extract_keys as extract_keys
    from webdataset import extradatasets as extradatasets
    from webdataset import filters as filters
    from webdataset import getfirst as getfirst
    from webdataset import gopen as gopen
    from webdataset import gopen_schemes as gopen_schemes
    from webdataset import handlers as handlers
    from webdataset import info as info
    from webdataset import mix as mix
    from webdataset import non_empty as non_empty
    from webdataset import pipe_cleaner as pipe_cleaner
    from webdataset import pytorch as pytorch
    from webdataset import pytorch_weights_only as pytorch_weights_only
    from webdataset import rename_keys as rename_keys
    from webdataset import repeatedly as repeatedly
    from webdataset import resampled as resampled
    from webdataset import shardlists as shardlists
    from webdataset import shardspec as shardspec
    from webdataset import tariterators as tariterators
    from webdataset import tenbin as tenbin
    from webdataset import torch_loads as torch_loads
    from webdataset import transform_with as transform_with
    from webdataset import utils as utils
    from webdataset import writer as writer
    from webdataset import xdecode as xdecode

    from streamshard.api import *  # noqa: F403
    from streamshard.torch_free_api import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [
            public for module in ("torch_free_api", "api") for public in import_module(f"{__name__}.{module}").__all__
        ]
    if not name.startswith("_") and find_spec(f"{__name__}.{name}") is None:
        # The installed webdataset is searched last, because its names differ between the supported versions.
        for module in (import_module(path) for path in (f"{__name__}.torch_free_api", f"{__name__}.api", "webdataset")):
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
