"""From the list of stages that a user wrote to a source, and the stages that run after it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from streamshard.integrations.webdataset import translate_stage
from streamshard.pipeline.nesting import PlanOptions
from streamshard.pipeline.stage import Stage
from streamshard.sources.batch_sampler import BatchSamplerSource
from streamshard.sources.indexed import IndexedSource
from streamshard.sources.iterable import IterableSource, SequenceSource, is_sequence
from streamshard.sources.join import Join
from streamshard.sources.sequential import SequentialSource
from streamshard.sources.shard_list import ShardList
from streamshard.sources.simple_lists import ResampledShards, SimpleShardList
from streamshard.sources.source import Source
from streamshard.sources.urls import ReadShards, UrlSource
from streamshard.stages.decode import Decode
from streamshard.stages.fields import Rename, ToTuple
from streamshard.stages.generator import GeneratorStage
from streamshard.stages.sample_stage import SampleStage
from streamshard.stages.shuffle import DetShuffle, Shuffle
from streamshard.stages.subsample import RandomSample, Slice, Splitter, split_by_node, split_by_worker


@dataclass(frozen=True)
class ShuffledWithSamples:
    """A shard list that is shuffled if the pipeline has a shuffle stage: `WebDataset(shardshuffle=None)`."""

    shard_list: ShardList


class UserSplitter(GeneratorStage):
    """A user-defined `nodesplitter`."""


def convert_to_stage(stage: Any, options: PlanOptions) -> Stage:
    stage = translate_stage(stage)
    if options.is_version1 and isinstance(stage, Shuffle) and stage.rng_seed is not None:
        return stage.without_rng()
    overrides_run = isinstance(stage, DetShuffle) and stage.overrides_run
    return stage if isinstance(stage, Stage) and not overrides_run else GeneratorStage(stage)


def create_source(head: Any, options: PlanOptions) -> Source:
    """Return the source for anything but a shard list."""
    if hasattr(head, "create_source"):
        return head.create_source(options)
    return SequenceSource(head) if is_sequence(head) and not options.is_version1 else IterableSource(head)


def assemble(pipeline: list[Any], options: PlanOptions) -> tuple[Source, list[Stage]]:
    if not pipeline:
        raise ValueError("The pipeline has no stages.")
    head, stages = translate_stage(pipeline[0]), [convert_to_stage(stage, options) for stage in pipeline[1:]]
    if isinstance(head, ShuffledWithSamples):
        head = replace(head.shard_list, shuffle=any(isinstance(stage, Shuffle) for stage in stages))
    is_simple = type(head).__iter__ in _SIMPLE_ITERATORS if isinstance(head, SimpleShardList) else False
    if not is_simple and not isinstance(head, ShardList):
        source = create_source(head, options)
        if source.splits:
            stages = [stage for stage in stages if stage is not split_by_node]
        source.splits |= _splits_ranks(stages)
        return source, stages
    shard_list = head.get_shard_list() if is_simple else head
    if shard_list.split == "none" and split_by_node in stages:
        shard_list = replace(shard_list, split="auto")
    is_partitioned = not is_simple or shard_list.split == "resample"
    if isinstance(head, ResampledShards) and head.nshards < sys.maxsize:
        return _assemble_on_urls(UrlSource(shard_list, options, is_partitioned=True, limit=head.nshards), stages)
    reader_index = len(_get_leading(stages, Shuffle, Splitter))
    reader = stages[reader_index] if reader_index < len(stages) else None
    # The source partitions among the workers. If a user's stage does so too, most of the samples are lost.
    has_generator = any(isinstance(stage, GeneratorStage) for stage in stages)
    user_may_split = not is_partitioned and split_by_worker not in stages and has_generator
    # After the split, each rank may have another `rng`, which cannot seed the order that all ranks partition.
    rank_stages = stages[stages.index(split_by_node) : reader_index] if split_by_node in stages else []
    has_rank_rng = any(isinstance(stage, Shuffle) and stage.rng_seed is not None for stage in rank_stages)
    if not isinstance(reader, ReadShards) or user_may_split or has_rank_rng:
        return _assemble_on_urls(UrlSource(shard_list, options, is_partitioned=is_partitioned), stages)
    if shuffles := [stage for stage in stages[:reader_index] if isinstance(stage, Shuffle)]:
        shard_list = replace(shard_list, shuffle=True, seed=shuffles[0].seed or shuffles[0].rng_seed or shard_list.seed)
    later_stages = [stage for stage in stages[reader_index + 1 :] if not isinstance(stage, Splitter)]
    source, later_stages = _assemble_on_shards(shard_list, reader, later_stages, options)
    if any(stage.seed is None for stage in shuffles):
        source.buffer_seeds = [*source.buffer_seeds, None]
    return source, later_stages


_SIMPLE_ITERATORS = (SimpleShardList.__iter__, ResampledShards.__iter__)


def _splits_ranks(stages: list[Stage]) -> bool:
    return any(stage is split_by_node or isinstance(stage, UserSplitter) for stage in stages)


def _assemble_on_urls(source: UrlSource, stages: list[Stage]) -> tuple[Source, list[Stage]]:
    """Other stages see the shards' URLs, so the list runs as it is written."""
    if source.shard_list.selects_samples:
        raise ValueError(
            "A shard list with sampler, subset or where must be followed directly by tarfile_to_samples()."
        )
    if source.is_partitioned:
        redundant = (split_by_worker, split_by_node) if source.splits else (split_by_worker,)
        stages = [stage for stage in stages if stage not in redundant]
    source.splits |= _splits_ranks(stages)
    url_stages = takewhile(lambda stage: not isinstance(stage, ReadShards), stages)
    source.is_shuffled |= any(isinstance(stage, Shuffle) for stage in stages)
    source.is_shuffled |= any(isinstance(stage, GeneratorStage) for stage in url_stages)
    return source, stages


def _assemble_on_shards(
    shard_list: ShardList, reader: ReadShards, stages: list[Stage], options: PlanOptions
) -> tuple[Source, list[Stage]]:
    join_stages = [stage for stage in _get_leading(stages, Shuffle, Join) if isinstance(stage, Join)]
    stages = [stage for stage in stages if stage not in join_stages]
    settings = replace(reader.settings, selected_fields=None if join_stages else _find_selected_fields(stages))
    if settings.domain is not None:
        if join_stages:
            raise ValueError("join cannot be combined with a domain split. Write the fields into one set of shards.")
        domain = settings.domain.resolve_coordinates()
        settings, data_rank = replace(settings, domain=domain), domain.get_data_rank(shard_list.explicit_rank)
        shard_list = replace(shard_list, rank=None, world_size=None, _mesh_rank=data_rank)
    catalog = shard_list.get_catalog(settings.storage, strict=not settings.may_skip)
    joins = [stage.resolve_shards(shard_list, catalog, settings.storage) for stage in join_stages]
    seed = shard_list.resolve_seed(catalog, options, has_replicas=settings.domain is not None)
    sample_stages = list(
        takewhile(lambda stage: not stage.regroups, _get_leading(stages, Shuffle, SampleStage, RandomSample))
    )
    buffers = [stage for stage in sample_stages if isinstance(stage, Shuffle)]
    source: Source
    if not catalog.indexed or shard_list.split == "shard" or settings.member_filter is not None:
        source = SequentialSource(shard_list, seed, catalog, settings, joins)
        source.rotates_streams = not options.is_version1
    else:
        settings = replace(settings, accepts_file=None if joins else _find_file_predicate(stages))
        source = IndexedSource(shard_list, seed, catalog, settings, joins, has_buffer=bool(buffers))
        if source.sampler is not None and source.sampler.is_batch_sampler:
            source = BatchSamplerSource.from_source(source)
        if source.is_fully_mixed:
            omitted = [stage for stage in buffers if stage.rng_seed is None]
            stages = [stage for stage in sample_stages if stage not in omitted] + stages[len(sample_stages) :]
    source.buffer_seeds, source.domain = [stage.seed for stage in buffers], settings.domain
    return source, stages


def _get_leading(stages: list[Stage], *stage_types: type) -> list[Stage]:
    return list(takewhile(lambda stage: isinstance(stage, stage_types), stages))


def _find_file_predicate(stages: list[Stage]) -> Callable[[str], bool] | None:
    """Return whether a field may be given as a file, if a decode stage is the first to use the values."""
    first_user = next((stage for stage in stages if not isinstance(stage, (Shuffle, RandomSample, Slice))), None)
    return first_user.decoder.accepts_file if type(first_user) is Decode and first_user.opens_members else None


def _find_selected_fields(stages: list[Stage]) -> tuple[tuple[str, ...], ...] | None:
    """Return the fields that the stages select, unless user code could see the others first."""
    renames: list[Rename] = []
    for stage in stages:
        if isinstance(stage, ToTuple) or (isinstance(stage, Rename) and not stage.keep):
            selected = list(stage.fields.values()) if isinstance(stage, Rename) else list(stage.fields)
            for rename in reversed(renames):
                selected = [[old for name in names for old in rename.fields.get(name, [name])] for names in selected]
                selected += rename.fields.values()
            fields = tuple(tuple(names) for names in selected if not all(name.startswith("__") for name in names))
            return fields or None
        ignores_fields = isinstance(stage, (Shuffle, RandomSample, Slice)) and not isinstance(stage, Splitter)
        if isinstance(stage, Rename):
            renames.append(stage)
        elif not ignores_fields and not (isinstance(stage, Decode) and not stage.changes_count):
            return None
    return None
