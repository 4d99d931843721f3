"""Pipelines in which other stages see the URLs of the shards: the source of those, and the stage that reads them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamshard.order import purposes
from streamshard.order.hashing import derive_seed
from streamshard.order.ids import create_ids, get_ordinals
from streamshard.order.partitioning import Layout, Reader
from streamshard.order.progress import ALL, Progress
from streamshard.order.shard_order import ShardSlice
from streamshard.pipeline.chunks import EMPTY_CHUNK, Chunk, Rows, concatenate_chunks
from streamshard.pipeline.context import Context
from streamshard.pipeline.handlers import Handler, reraise_exception, translate_handler
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.lazy_columns import READ_STAGE_NAME
from streamshard.pipeline.nesting import PlanOptions
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.state import State
from streamshard.pipeline.stream import Node, Stream, check_restored_count
from streamshard.sources.interleave import read_groups
from streamshard.sources.reading import MemberFilter, ReadSettings
from streamshard.sources.shard_list import ShardList
from streamshard.sources.shard_reader import ReaderEnvironment, ShardReader
from streamshard.sources.shard_source import ShardListSource
from streamshard.stages.generator import compute_content_ids
from streamshard.storage.store import Storage

_MAX_CONSECUTIVE_EMPTY_SHARDS = 10_000
_PARTITIONS_PER_REPETITION = 1 << 16
_STORAGE_FIELDS = {"storage_options": "options"} | {
    name: name for name in ("cache_dir", "cache_size", "index_dir", "timeout", "retries")
}


class UrlStream(Stream["UrlSource"]):
    """The detail of a key is the shard's index."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        source = self.stage
        layout, reader = (context.layout, context.reader) if source.is_partitioned else (Layout(), Reader())
        seed = derive_seed(source.seed, context.iteration_seed) if context.iteration_seed else source.seed
        epoch = context.order_epoch + (context.repetition << 32 if source.shard_list.split == "resample" else 0)
        start = self.counters.setdefault("emitted_count", 0)
        self._urls = source.shard_list.get_urls(Storage())
        self._slices = source.shard_list.iterate_whole_shards(seed, layout, reader, epoch, context.repetition, start)

    def read(self, count: int) -> Chunk | None:
        ordinal = self.counters["emitted_count"]
        if ordinal == self.stage.limit or (shard_slice := next(self._slices, None)) is None:
            return None
        self.counters["emitted_count"] += 1
        items = [{"url": self._urls[shard_slice.shard]}]
        ids = compute_content_ids(self.derive_seed(purposes.GENERATOR_IDS), ordinal, items)
        return Rows(items, Keys.create(ids, self.context.origin, shard_slice.shard))

    def restore(self, keys: Keys) -> Chunk:
        return (
            Rows([{"url": self._urls[shard]} for shard in keys.get_detail().tolist()], keys)
            if len(keys)
            else EMPTY_CHUNK
        )


class UrlSource(ShardListSource):
    """The shards of a list as `{"url": ...}`."""

    name = "shard list"
    stream_type = UrlStream
    can_change_layout = False

    def __init__(
        self, shard_list: ShardList, options: PlanOptions, *, is_partitioned: bool, limit: int | None = None
    ) -> None:
        super().__init__(shard_list, shard_list.resolve_url_seed(options))
        self.is_partitioned, self.limit = is_partitioned, limit
        self.is_infinite &= limit is None

    def compute_fingerprint(self) -> str:
        return purposes.URL_FINGERPRINT

    def describe_data(self) -> dict[str, Any]:
        return {"shard count": len(self.shard_list.get_urls(Storage())), **super().describe_data()}


class ReadShardsStream(Stream["ReadShards"]):
    """A sample's key wraps the key of its URL. The open shards stay pending, with a cursor in the first."""

    def __init__(self, node: Node, context: Context, state: State) -> None:
        super().__init__(node, context, state)
        if self.stage.settings.domain is not None:
            raise ValueError("A domain split needs its reader right after a shard list, and the default splitters.")
        # The previous stage may overwrite a shard as soon as it is asked for the next, so no field stays unread.
        settings = replace(self.stage.settings.bind(context), lazy_stats=None)
        first_partition = context.repetition * _PARTITIONS_PER_REPETITION
        self._environment = ReaderEnvironment(settings, context, context.origin, context.reader.worker, first_partition)
        self._open_shards: deque[tuple[int, Keys]] = deque()
        self._chunks: Generator[tuple[range, Chunk]] | None = None

    def _iterate_readers(self) -> Iterator[tuple[range, list[ShardReader]]]:
        partition = self.counters.get("partition", 0)
        progress = Progress(cursors={partition: self.counters.get("cursor", 0)})
        while (chunk := self.get_input().read(1, 1)) is not None:
            self._open_shards.append((partition, chunk.keys))
            url = str(chunk.to_rows()[0]["url"])
            yield (
                range(partition, partition + 1),
                [ShardReader(url, ShardSlice(partition, 0), progress, self._environment)],
            )
            partition += 1

    def read(self, count: int) -> Chunk | None:
        if self._chunks is None:
            max_empty_count = _MAX_CONSECUTIVE_EMPTY_SHARDS if self.context.is_infinite else None
            self._chunks = read_groups(self._iterate_readers(), max_empty_count)
        for group, chunk in self._chunks:
            while self._open_shards[0][0] < group.start:
                self._open_shards.popleft()
            self.counters.update(partition=group.start, cursor=int(get_ordinals(chunk.keys.ids[-1])) + 1)
            url_keys = self._open_shards[0][1].take(np.zeros(len(chunk), np.int64))
            return chunk.with_keys(url_keys.wrap(chunk.keys.ids, chunk.keys.origins, 0))
        self._open_shards.clear()
        return None

    def get_retained_keys(self) -> Sequence[Keys]:
        return [keys for _, keys in self._open_shards]

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        _, shard_indices = keys.unwrap().deduplicate()
        ordinals, chunks = get_ordinals(keys.ids), list[Chunk]()
        for index, shard in enumerate(parent_chunks[0].to_rows()):
            progress = Progress(ALL, pending_ids=create_ids(0, 0, np.sort(ordinals[shard_indices == index])))
            reader = ShardReader(str(shard["url"]), ShardSlice(0, 0), progress, self._environment)
            chunks += (chunk for _, chunk in read_groups([(range(1), [reader])], None))
        samples = concatenate_chunks(chunks)
        check_restored_count(self.stage.name, len(samples), len(keys))
        return samples.take(np.argsort(np.lexsort((ordinals, shard_indices))))

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        super().close()


class ReadShards(Stage):
    """Turn each `{"url": ...}` into the samples of that shard. Right after a shard list, the two become one source.

    Args:
        handler: Receives each `ShardError`, and returns true to skip what is damaged.
        select_files: A predicate on a member's name.
        rename_files: A function from a member's name to a new name.
        **settings: As for `WebDataset`: `cache_dir`, `cache_size`, `storage_options`, `index_dir`, `timeout`,
            `retries`, `readahead` and `domain`.
    """

    name = READ_STAGE_NAME
    stream_type = ReadShardsStream
    changes_count = regroups = True
    can_change_layout = False

    def __init__(
        self,
        handler: Handler = reraise_exception,
        select_files: Callable[[str], object] | None = None,
        rename_files: Callable[[str], str] | None = None,
        **settings: Any,
    ) -> None:
        storage_settings = {field: settings.pop(name) for name, field in _STORAGE_FIELDS.items() if name in settings}
        settings["storage"] = replace(settings.get("storage", Storage()), **storage_settings)
        member_filter = MemberFilter(select_files, rename_files) if select_files or rename_files else None
        self.settings = ReadSettings(handler=translate_handler(handler), member_filter=member_filter, **settings)
        self.uses_global_rng = member_filter is not None

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {0: keys.unwrap().deduplicate()[0]}


def tarfile_samples(src: Iterable[dict[str, Any]], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Return the samples of shards. It is `tarfile_to_samples` as a function of an iterator.

    Args:
        src: The shards, each as `{"url": ...}`.
        *args, **kwargs: The arguments of `tarfile_to_samples`.
    """
    return ReadShards(*args, **kwargs)(src)
