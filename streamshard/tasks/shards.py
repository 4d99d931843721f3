"""Other shards as a source of samples: resharding, merging, filtering and shuffling."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import orjson
from xxhash import xxh3_128_hexdigest

from streamshard.codecs.json_text import decode_json_column
from streamshard.errors import ShardError
from streamshard.storage.patterns import Urls, expand_urls
from streamshard.storage.store import Storage
from streamshard.storage.urls import is_local, is_stream_url, redact_url
from streamshard.tar.records import Record, describe_invalid_key, encode_name, get_layout
from streamshard.tasks.output_pattern import OutputPattern, get_absolute_url, get_classes_url
from streamshard.tasks.reading import normalize_field_names, read_shard
from streamshard.tasks.runner import Runner
from streamshard.tasks.source import SourceSamples, WriteSource
from streamshard.tasks.spill import SpillDirectory, SpillIndex

_REKEY_REMEDY = "Pass --rekey (rekey=True) to name each sample by its shard number and its index in that shard."


@dataclass(frozen=True)
class ShardSource(WriteSource):
    """A source for `write` with the samples of other shards, of any format and size.

    Args:
        urls: Paths, URLs, directories, globs or brace patterns.
        fields: The fields to keep. The default is all.
        drop: The fields to remove.
        require: Keep only the samples that have all of these fields.
        where: Keep only the samples in which each field, or path into `json`, has one of the listed values, as in
            `{"cls": [0, 1], "json.lang": ["en"]}`.
        rekey: Whether to replace each key with the shard number and the sample index. Use it if keys repeat.
    """

    urls: Urls
    _: KW_ONLY
    fields: Sequence[str] = ()
    drop: Sequence[str] = ()
    require: Sequence[str] = ()
    where: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    rekey: bool = False

    duplicate_key_remedy = _REKEY_REMEDY

    def __post_init__(self) -> None:
        for name in ("fields", "drop", "require"):
            object.__setattr__(self, name, tuple(normalize_field_names(getattr(self, name))))
        where = {}
        for name, values in self.where.items():
            alternatives = values if isinstance(values, (list, tuple)) else [values]
            where[name] = tuple(map(_format_value, alternatives))
        object.__setattr__(self, "where", where)

    def spill_samples(self, spill: SpillDirectory, runner: Runner, target: OutputPattern) -> SourceSamples:
        """Read each shard in a separate task. See `WriteSource.spill_samples`."""
        urls = list(map(get_absolute_url, expand_urls(self.urls, spill.storage)))
        existing_shards = set(map(_get_canonical_url, target.list_existing_shards()))
        if overlap := existing_shards.intersection(map(_get_canonical_url, urls)):
            raise ValueError(f"{redact_url(min(overlap))} is both a source and a target. Write to another pattern.")
        classes = self._read_class_names(urls, spill.storage)
        task = partial(_spill_shard, replace(self, urls=()), spill)
        return SourceSamples(runner.map_shards("Reading", task, list(enumerate(urls))), classes)

    def _read_class_names(self, urls: list[str], storage: Storage) -> list[str] | None:
        """Return the class names stored beside `urls`. Raise if they differ between shards."""
        if not self._is_field_selected("cls"):
            return None
        classes_urls = list(filter(None, dict.fromkeys(map(get_classes_url, urls))))
        names_by_url = {
            classes_url: parse_class_names(data)
            for classes_url, data in zip(classes_urls, storage.read_optional_many(classes_urls))
        }
        name_lists = [(classes_url, names) for classes_url, names in names_by_url.items() if names is not None]
        for classes_url, names in name_lists:
            if names != name_lists[0][1]:
                raise ValueError(
                    f"{redact_url(name_lists[0][0])} and {redact_url(classes_url)} number their classes differently. "
                    "Write both from one directory, pass --drop cls, or delete one of the files."
                )
        return name_lists[0][1] if name_lists else None

    def _is_field_selected(self, name: str) -> bool:
        return name not in self.drop and (not self.fields or name in self.fields)

    def _matches_filters(self, sample: dict[str, bytes]) -> bool:
        return all(map(sample.__contains__, self.require)) and all(
            _get_field_text(sample, name) in values for name, values in self.where.items()
        )


def parse_class_names(data: bytes | None) -> list[str] | None:
    """Return the class names in `data`, or None if it is absent or another tool's file with the same name."""
    try:
        names = orjson.loads(data or b"null")
    except ValueError:
        return None
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


def _get_canonical_url(url: str) -> str:
    if is_local(url):
        return os.path.realpath(url)
    return url if is_stream_url(url) else redact_url(url)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _get_field_text(sample: dict[str, bytes], name: str) -> str | None:
    """Return the text of the field `name` of `sample`, or for `json.a.b` that of a nested value."""
    if name.lower() in sample:
        return sample[name.lower()].decode(errors="replace").strip()
    first, *path = name.split(".")
    if first != "json" or first not in sample:
        return None
    (value,) = decode_json_column([sample[first]])
    for name_part in path:
        if not isinstance(value, dict) or name_part not in value:
            return None
        value = value[name_part]
    return _format_value(value)


def _get_shard_version(url: str, storage: Storage) -> object:
    """Return a value that changes when the shard at `url` does, or None if there is none."""
    if is_local(url):
        return (os.path.getsize(url), os.stat(url).st_mtime_ns) if os.path.isfile(url) else None
    with storage.open(url) as blob:
        return blob.size and getattr(blob, "known", {}).get("version")


def _spill_shard(source: ShardSource, spill: SpillDirectory, item: tuple[int, str]) -> SpillIndex:
    shard_number, url = item
    version = _get_shard_version(url, spill.storage)
    config = ascii((source, shard_number, redact_url(url), version, spill.seed, spill.shuffle))
    name = xxh3_128_hexdigest(config.encode()) if version else None
    return spill.store_once(
        name, f"shard{shard_number}", partial(_generate_records, source, spill.storage, shard_number, url)
    )


def _generate_records(source: ShardSource, storage: Storage, shard_number: int, url: str) -> Iterator[Record | None]:
    samples = (sample for sample_range in read_shard(url, storage) for sample in sample_range.samples())
    has_filter, has_projection = bool(source.require or source.where), bool(source.fields or source.drop)
    for index, (key, sample) in enumerate(samples):
        try:
            names = tuple(filter(source._is_field_selected, sample) if has_projection else sample)
            if not names or (has_filter and not source._matches_filters(sample)):
                yield None
                continue
            field_order, layout = get_layout(names)
        except ValueError as error:
            raise ShardError(f"{redact_url(url)}: the sample {key} cannot be copied: {error}") from None
        new_key = b"%06d_%09d" % (shard_number, index) if source.rekey else encode_name(key)
        if problem := describe_invalid_key(new_key, layout):
            raise ShardError(f"{redact_url(url)} has the key {key[:200]!r}, and {problem}. {_REKEY_REMEDY}")
        yield [new_key, layout, *map(sample.__getitem__, field_order)]
