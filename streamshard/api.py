"""The public names that need torch. `streamshard` hands them out."""

from streamshard.datasets.data_pipeline import DataPipeline, FluidWrapper, with_epoch, with_length
from streamshard.datasets.fluid import FluidInterface
from streamshard.datasets.indexed_dataset import IndexedDataset
from streamshard.datasets.mix import RandomMix, RoundRobin
from streamshard.datasets.web_dataset import WebDataset
from streamshard.domain.local_array import LocalArray
from streamshard.domain.split import DomainSplit
from streamshard.loader.web_loader import WebLoader
from streamshard.pipeline.handlers import (
    ignore_and_continue,
    ignore_and_stop,
    reraise_exception,
    warn_and_continue,
    warn_and_stop,
)
from streamshard.pipeline.stats import Stats
from streamshard.sources.join import Join as join
from streamshard.sources.shard_list import ShardList
from streamshard.sources.simple_lists import ResampledShards, SimpleShardList
from streamshard.sources.urls import ReadShards as tarfile_to_samples
from streamshard.sources.urls import tarfile_samples
from streamshard.stages.batch import Batched as batched
from streamshard.stages.bucket import Bucketed as bucketed
from streamshard.stages.collate import default_collation_fn
from streamshard.stages.decode import Decode as decode
from streamshard.stages.fields import Rename as rename
from streamshard.stages.fields import ToTuple as to_tuple
from streamshard.stages.flatten import FlatMap as flat_map
from streamshard.stages.flatten import Unbatched as unbatched
from streamshard.stages.flatten import Unlisted as unlisted
from streamshard.stages.generator import PipelineStage, pipelinefilter
from streamshard.stages.map import Map as map
from streamshard.stages.map import MapDict as map_dict
from streamshard.stages.map import MapTuple as map_tuple
from streamshard.stages.map import RandomMap as random_map
from streamshard.stages.map import Select as select
from streamshard.stages.pack import Packed as packed
from streamshard.stages.packed_rows import compute_cu_seqlens
from streamshard.stages.shuffle import DetShuffle as detshuffle
from streamshard.stages.shuffle import Shuffle as shuffle
from streamshard.stages.subsample import RandomSample as rsample
from streamshard.stages.subsample import Slice as slice
from streamshard.stages.subsample import split_by_node, split_by_worker
from streamshard.stages.subsample import split_by_node as single_node_only

__all__ = [
    "DataPipeline",
    "DomainSplit",
    "FluidInterface",
    "FluidWrapper",
    "IndexedDataset",
    "LocalArray",
    "PipelineStage",
    "RandomMix",
    "ResampledShards",
    "RoundRobin",
    "ShardList",
    "SimpleShardList",
    "Stats",
    "WebDataset",
    "WebLoader",
    "batched",
    "bucketed",
    "compute_cu_seqlens",
    "decode",
    "default_collation_fn",
    "detshuffle",
    "flat_map",
    "ignore_and_continue",
    "ignore_and_stop",
    "join",
    "map",
    "map_dict",
    "map_tuple",
    "packed",
    "pipelinefilter",
    "random_map",
    "rename",
    "reraise_exception",
    "rsample",
    "select",
    "shuffle",
    "single_node_only",
    "slice",
    "split_by_node",
    "split_by_worker",
    "tarfile_samples",
    "tarfile_to_samples",
    "to_tuple",
    "unbatched",
    "unlisted",
    "warn_and_continue",
    "warn_and_stop",
    "with_epoch",
    "with_length",
]
