"""Replacing webdataset's stages with the equivalent built-in stages.

The originals would run, but as opaque generators: their shuffle is seeded from the clock, their splitters ignore a
mesh, and their batches cannot be split to keep ranks in step.
"""

import copy
import random
from collections.abc import Callable
from typing import Any

from streamshard.sources.simple_lists import ResampledShards, SimpleShardList
from streamshard.sources.urls import ReadShards, tarfile_samples
from streamshard.stages.batch import Batched
from streamshard.stages.decode import Decode
from streamshard.stages.fields import Rename, ToTuple
from streamshard.stages.flatten import Unbatched, Unlisted
from streamshard.stages.map import Map, MapDict, MapTuple, Select
from streamshard.stages.shuffle import DetShuffle, Shuffle
from streamshard.stages.subsample import RandomSample, split_by_node, split_by_worker


def _create_shuffle(bufsize: int = 1000, initial: int | None = None, rng: Any = None, *args: Any, **kw: Any) -> Shuffle:
    # A pipeline is translated each time that it is compiled, and must get the same seed.
    return Shuffle(bufsize, initial, None if rng is random else copy.deepcopy(rng), *args, **kw)


_FILTERS: dict[str, Callable[..., Any]] = {
    "_batched": Batched,
    "_decode": Decode,
    "_map": lambda *args, **kwargs: Map(*args, **kwargs, drops=True),
    "_map_dict": MapDict,
    "_map_tuple": MapTuple,
    "_rename": Rename,
    "_rsample": RandomSample,
    "_select": Select,
    "_shuffle": _create_shuffle,
    "_to_tuple": ToTuple,
    "_unbatched": Unbatched,
    "_unlisted": Unlisted,
    "tarfile_samples": ReadShards,
}
_OBJECTS: dict[str, Callable[[Any], Any]] = {
    "detshuffle": lambda stage: DetShuffle(stage.bufsize, seed=stage.seed, epoch=stage.epoch),
    "SimpleShardList": lambda stage: SimpleShardList(stage.urls, stage.seed),
    "ResampledShards": lambda stage: ResampledShards(stage.urls, stage.nshards, getattr(stage, "seed", 0) or None),
}
_FUNCTIONS = {"single_node_only": split_by_node, "split_by_node": split_by_node, "split_by_worker": split_by_worker}


def _get_webdataset_name(value: Any) -> str | None:
    return getattr(value, "__name__", None) if str(getattr(value, "__module__", "")).startswith("webdataset.") else None


def translate_stage(stage: Any) -> Any:
    type_name, name = _get_webdataset_name(type(stage)), _get_webdataset_name(stage)
    if type_name == "FilterFunction" and (function := _get_webdataset_name(stage.f)) in _FILTERS:
        return _FILTERS[function](*stage.args, **stage.kw)
    if type_name in _OBJECTS:
        return _OBJECTS[type_name](stage)
    if stage is tarfile_samples or (name == "tarfile_samples" and type_name is None):
        return ReadShards()
    return _FUNCTIONS.get(name or "", stage)
