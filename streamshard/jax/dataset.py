"""The dataset of one JAX process: its partition of the samples, and the array tiles that its devices store."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from streamshard.codecs.extras import import_optional
from streamshard.datasets.data_pipeline import DataPipeline
from streamshard.distributed.ranks import Rank
from streamshard.domain.group import GroupCoordinates
from streamshard.domain.layouts import StoredArray, get_array_format
from streamshard.domain.placement import Axes
from streamshard.domain.split import DomainSplit
from streamshard.errors import DecodingError
from streamshard.jax.shardings import OutputPath, compute_tiles
from streamshard.pipeline.nesting import Entropy, PlanOptions
from streamshard.sources.source import Source
from streamshard.sources.urls import ReadShards
from streamshard.stages.fields import Rename, ToTuple

jax = import_optional("jax", "jax")


class _TileRange(NamedTuple):
    """The tiles of one axis that this process reads, out of `tile_count`."""

    start: int
    stop: int
    tile_count: int


@dataclass(frozen=True, eq=False)
class _ShardingSplit(DomainSplit):
    """A domain split that follows shardings. It references no JAX object, so it can be pickled for workers."""

    _: KW_ONLY
    tile_ranges: Mapping[str, list[_TileRange]] = field(default_factory=dict)
    """For each split array by name, the range on each of its axes."""
    selected_names: frozenset[str] | None = None
    """The fields and arrays to read, or None if user code may access others."""

    def compute_local_rows(self, array: StoredArray, shape: Sequence[int], axes: Axes) -> list[range]:
        rows = [range(length) for length in shape]
        for axis, (length, (start, stop, tile_count)) in enumerate(zip(shape, self.tile_ranges.get(array.name, ()))):
            if length % tile_count:
                raise DecodingError(f"JAX cannot split axis {axis} of length {length:,} into {tile_count} equal tiles")
            rows[axis] = range(start * length // tile_count, stop * length // tile_count)
        return rows

    def can_split(self, array: StoredArray) -> bool:
        return array.name in self.tile_ranges

    def needs_array(self, array: StoredArray) -> bool:
        return self.selected_names is None or array.field in self.selected_names or array.name in self.selected_names


class ProcessDataset(DataPipeline):
    """A copy of `dataset` that reads the samples of the data-parallel `rank`, and only the tiles of this process."""

    def __init__(self, dataset: DataPipeline, output_shardings: Mapping[OutputPath, Any], rank: Rank) -> None:
        vars(self).update(vars(dataset.compose()), pipeline=dataset._get_stages())
        self._rank = rank
        self.split_outputs: set[OutputPath] = set()
        """The outputs that must arrive as `LocalArray`s."""
        fields = list(dict.fromkeys(path[0] for path in output_shardings))
        if all(isinstance(name, str) for name in fields):
            self.append(Rename(keep=False))
            self.pipeline[-1].fields = {name: [name] for name in fields}  # No other field is then read.
        reader = next((stage for stage in self.pipeline if isinstance(stage, ReadShards)), None)
        if reader is not None and (domain := self._create_domain(reader.settings.domain, output_shardings)) is not None:
            reader_index = self.pipeline.index(reader)
            self.pipeline[reader_index] = copy.copy(reader)
            self.pipeline[reader_index].settings = replace(reader.settings, domain=domain)

    def _create_domain(
        self, user_domain: DomainSplit | None, output_shardings: Mapping[OutputPath, Any]
    ) -> DomainSplit | None:
        """Return the split that the shardings require, with the windows of `user_domain`, or None if none is needed."""
        tile_ranges, split_axes, selected_names = {}, {}, set()
        for path, sharding in output_shardings.items():
            tile_counts, tiles_by_process = compute_tiles(sharding)
            # Axis 0 of an output is the batch axis, which a stored array does not have.
            tile_counts, local_tiles = tile_counts[1:], tiles_by_process[jax.process_index()][1:]
            ranges = [_TileRange(min(tiles), max(tiles) + 1, count) for tiles, count in zip(local_tiles, tile_counts)]
            stored_fields = self._find_stored_fields(path[0])
            for stored_field in stored_fields:
                name = ".".join(map(str, (stored_field, *path[1:])))
                selected_names.add(name)
                extension, is_gzipped = get_array_format(stored_field)
                if extension is not None and not is_gzipped and max(tile_counts, default=1) > 1:
                    tile_ranges[name] = ranges
                    split_axes[name] = [axis for axis, count in enumerate(tile_counts) if count > 1]
                    if len(stored_fields) == 1:
                        self.split_outputs.add(path)
        if not tile_ranges and user_domain is None:
            return None
        dim_count = max(map(len, split_axes.values()), default=1)
        read_settings = getattr(self.compile().source, "settings", None)
        selects_fields = read_settings is not None and read_settings.selected_fields is not None
        base_domain = user_domain or DomainSplit()
        domain = _ShardingSplit(
            world_size=(1,) * dim_count,
            auto_shard_size=base_domain.auto_shard_size,
            placements={name: (*axes, *[None] * (dim_count - len(axes))) for name, axes in split_axes.items()},
            subsample=base_domain.subsample,
            connectivity=base_domain.connectivity,
            tile_ranges=tile_ranges,
            selected_names=frozenset(selected_names) if selects_fields else None,
        )
        vars(domain)["_coordinates"] = GroupCoordinates((1,) * dim_count, (0,) * dim_count, self._rank)
        return domain

    def _find_stored_fields(self, key: Any) -> list[str]:
        """Return the stored fields that the output `key` may come from, through `to_tuple` and `rename`."""
        names = [key]
        for stage in reversed(self.pipeline):
            if isinstance(stage, ToTuple) and isinstance(key, int) and names == [key]:
                names = stage.fields[key] if key < len(stage.fields) else []
            elif isinstance(stage, Rename):
                names = [old_name for name in names for old_name in stage.fields.get(name, [name])]
        return [name for name in names if isinstance(name, str)]

    def _assemble(self, options: PlanOptions) -> tuple[Source, list[Any]]:
        # Processes that differ only along a model axis must read the same samples, and cannot share a random seed.
        if jax.process_count() > self._rank.world_size and options.entropy is None:
            options = options._replace(entropy=Entropy(0, None, 0))
        source, stages = super()._assemble(options)
        source.explicit_rank = self._rank
        return source, stages
