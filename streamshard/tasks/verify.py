"""Checking shards and reporting every error."""

import contextlib
import os
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streamshard.codecs.decode import Decoder
from streamshard.codecs.images import IMAGE_EXTENSIONS
from streamshard.codecs.media import torch_audio, torch_video
from streamshard.errors import ShardError
from streamshard.storage.completeness import describe_marker, describe_missing_shard, find_markers
from streamshard.storage.manifest_urls import group_by_manifest
from streamshard.storage.patterns import Urls, expand_urls
from streamshard.storage.store import Storage
from streamshard.storage.urls import get_basename, get_sibling_url, is_local, redact_url
from streamshard.tar.access import read_indexed_table
from streamshard.tar.catalog import read_index_headers
from streamshard.tar.index_builder import open_seekable_tar
from streamshard.tar.manifest import ShardMetadata, parse_manifest
from streamshard.tar.scan import scan_shard
from streamshard.tar.sidecars import find_declared_counts
from streamshard.tar.table import Table
from streamshard.tasks.index import open_shards
from streamshard.tasks.reading import SampleRange, normalize_field_names, read_shard
from streamshard.tasks.runner import Runner, open_runner

Layout = frozenset[str]


class Fault(NamedTuple):
    """An error that `verify` found: its `kind`, the `shard` and the sample `key` (if any), and a `message`."""

    kind: str
    """One of "structure", "index", "checksum", "count", "duplicate", "field", "decoding" or "incomplete"."""
    shard: str
    key: str | None
    message: str


@dataclass(frozen=True)
class VerifyResult:
    """The result of `verify`: the numbers of `shards` and `samples` that were read, and the `faults` found."""

    shards: int
    samples: int
    checksummed: int
    """The number of shards that had an index, and therefore checksums to compare."""
    faults: list[Fault]


@dataclass
class _ShardReport:
    url: str
    faults: list[Fault] = field(default_factory=list)
    manifest_entry: ShardMetadata | None = None
    """The actual counts, or None if the shard could not be read to its end."""
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    layouts: Counter[Layout] = field(default_factory=Counter)


def verify(
    urls: Urls,
    *,
    decode: bool = False,
    require: Sequence[str] | None = None,
    repeated_keys: bool = False,
    index_dir: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> VerifyResult:
    """Read shards completely, and check their structure, checksums, counts, keys and fields.

    Errors in the data are returned in the result's `faults`, not raised.

    Args:
        urls: Paths, URLs, directories, globs or brace patterns.
        decode: Whether to decode every member. Pickles are never loaded.
        require: The fields that every sample needs, with alternatives as in "jpg;png". The default is the fields that
            at least half of the samples have, plus a check for files merged by dots in their names.
        repeated_keys: Whether a key may occur in several shards.
        index_dir: The directory or URL of the indexes and manifests. The default is beside the shards.
        workers: The number of local processes. The default is one for each core, up to 32.
        executor: A `concurrent.futures.Executor` to use instead of local processes.
        storage_options: fsspec's options for remote URLs.
        progress: Whether to show progress bars.
    """
    urls = urls if isinstance(urls, (str, os.PathLike)) else list(urls)
    shards, storage = open_shards(urls, index_dir, storage_options, allow_incomplete=True)
    with open_runner(executor, workers, progress) as runner:
        reports = runner.map_shards("Verifying", partial(_check_shard, storage, decode), shards)
        faults = [fault for shard in reports for fault in shard.faults]
        faults += _check_counts(reports, storage)
        if all(fault.kind != "incomplete" for fault in faults):
            faults += _check_listing(urls, storage, shards[0])
        if require is None:
            faults += _check_dotted_names(reports, storage)
        faults += _check_samples(reports, storage, runner, require, repeated_keys)
    checksummed = sum(shard.manifest_entry is not None and shard.manifest_entry.digest is not None for shard in reports)
    return VerifyResult(len(shards), sum(len(shard.hashes) for shard in reports), checksummed, faults)


def _get_layouts(table: Table) -> list[Layout]:
    if common := table.common_fields:
        return [frozenset(common)] * len(table)
    names, bounds = [table.names[number] for number in table.fields.tolist()], table.bounds.tolist()
    return [frozenset(names[first:last]) for first, last in zip(bounds, bounds[1:])]


def _hash_keys(table: Table) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, table.keys.tolist()), np.uint64, len(table))


def _check_shard(storage: Storage, decode: bool, url: str) -> _ShardReport:
    result, name = _ShardReport(url), redact_url(url)
    decoder = Decoder(["raw", torch_audio, torch_video]) if decode else None
    indexed = False
    hashes = [result.hashes]
    try:
        with storage.open(url) as blob:
            size = blob.size
        try:
            indexed = read_indexed_table(url, storage) is not None
        except ShardError as error:
            result.faults.append(Fault("index", name, None, str(error)))
        for sample_range in read_shard(url, storage, use_index=indexed):
            hashes.append(_hash_keys(sample_range.table))
            result.layouts.update(_get_layouts(sample_range.table))
            result.faults += _check_sample_range(sample_range, name, decoder)
        if indexed and is_local(url):
            # The checksums do not cover directory and link headers, whose damage would stop other readers.
            with storage.open(url) as blob:
                tar, _ = open_seekable_tar(blob)
                if (scan_error := scan_shard(tar).error) is not None:
                    raise scan_error
        header = read_index_headers([url], storage)[0] if indexed else None
        result.manifest_entry = ShardMetadata(sum(map(len, hashes)), size or 0, header.digest if header else None)
    except ShardError as error:
        result.faults.append(Fault("structure", name, None, str(error)))
    result.hashes = np.concatenate(hashes)
    return result


def _check_sample_range(sample_range: SampleRange, name: str, decoder: Decoder | None) -> Iterator[Fault]:
    table = sample_range.table
    keys = table.get_keys() if sample_range.faults or decoder else []
    for index, error in sorted(sample_range.faults.items()):
        yield Fault("checksum", name, keys[index], str(error))
    if decoder is None:
        return
    member_samples = np.repeat(np.arange(len(table)), table.counts).tolist()
    for index, number, data in zip(member_samples, table.fields.tolist(), sample_range.values):
        if index in sample_range.faults:
            continue
        try:
            decoder.decode1(table.names[number], data)
        except ImportError:
            raise
        except Exception as error:
            member = f"{keys[index]}.{table.names[number]}"
            yield Fault("decoding", name, keys[index], f"{name}: {member} cannot be decoded: {error}")


def _check_counts(reports: list[_ShardReport], storage: Storage) -> Iterator[Fault]:
    """Compare the counts in `reports` with the manifests and with the count files of other tools."""
    entries_by_url = {shard.url: shard.manifest_entry for shard in reports}
    for marker in find_markers(list(entries_by_url), storage):
        yield Fault("incomplete", redact_url(marker), None, describe_marker(marker))
    unlisted = dict(entries_by_url)
    for manifest, members in group_by_manifest(storage, entries_by_url).items():
        try:
            listed = {} if (data := storage.read_optional(manifest)) is None else parse_manifest(data, manifest)
        except ShardError as error:
            yield Fault("count", redact_url(manifest), None, str(error))
            for url in members:
                del unlisted[url]
            continue
        for url in members:
            if (expected := listed.pop(get_basename(url), None)) is not None and (
                entry := unlisted.pop(url)
            ) is not None:
                yield from _compare_with_manifest(redact_url(url), entry, expected, redact_url(manifest))
        for missing_url in (url for name in listed if not storage.exists(url := get_sibling_url(members[0], name))):
            yield Fault("incomplete", redact_url(missing_url), None, describe_missing_shard(missing_url, manifest))
    claims = find_declared_counts(list(unlisted), storage) if unlisted else None
    for number, (url, entry) in enumerate(unlisted.items()):
        try:
            if claims and entry:
                claims.check(number, redact_url(url), entry.samples)
        except ShardError as error:
            yield Fault("count", redact_url(url), None, str(error))


def _check_listing(urls: Urls, storage: Storage, first_shard: str) -> Iterator[Fault]:
    """Report what makes a reader reject `urls`, such as a manifest none of whose shards exist."""
    try:
        expand_urls(urls, storage)
    except ShardError as error:
        yield Fault("incomplete", redact_url(first_shard), None, str(error))


def _check_dotted_names(reports: list[_ShardReport], storage: Storage) -> Iterator[Fault]:
    """Report each shard in which dots in file names have merged unrelated files into one sample."""
    field_counts: Counter[str] = Counter()
    for shard in reports:
        for layout, sample_count in shard.layouts.items():
            field_counts.update(dict.fromkeys(layout, sample_count))
    total_count = sum(shard.layouts.total() for shard in reports)
    for shard in reports:
        merged_layouts = {layout for layout in shard.layouts if _is_merged(layout, field_counts, total_count)}
        if not merged_layouts:
            continue
        samples = (
            pair for table in _read_tables(shard.url, storage) for pair in zip(table.get_keys(), _get_layouts(table))
        )
        key, layout = next(pair for pair in samples if pair[1] in merged_layouts)
        examples = " and ".join(f"{key}.{name}" for name in sorted(layout)[:2])
        message = (
            f"{redact_url(shard.url)}: {len(layout):,} files, such as {examples}, form the one sample {key}, because a "
            "key ends at the first dot of a file name. Extract the files and run `streamshard write` on their "
            "directory, or pass --require if this is intended."
        )
        yield Fault("field", redact_url(shard.url), key, message)


def _is_merged(layout: Layout, field_counts: Counter[str], total_count: int) -> bool:
    """Return whether `layout` has many dotted fields with one extension that few of `total_count` samples share.

    Intended fields such as `left.jpg` and `right.jpg` recur in many samples. Parts of file names do not.
    """
    counts_by_extension: dict[str, list[int]] = {}
    for name in layout:
        prefix, _, extension = name.removesuffix(".gz").rpartition(".")
        if prefix:
            counts_by_extension.setdefault(extension, []).append(field_counts[name])
    for sample_counts in counts_by_extension.values():
        median_count = statistics.median(sample_counts)
        if len(sample_counts) >= max(8, 4 * median_count):
            return True
        if len(sample_counts) > 1 and max(sample_counts) == 1 and total_count > 1:
            return True
    return False


def _compare_with_manifest(name: str, entry: ShardMetadata, expected: ShardMetadata, manifest: str) -> Iterator[Fault]:
    if entry.samples != expected.samples:
        problem = f"has {entry.samples:,} samples, and {manifest} says {expected.samples:,}"
    elif entry.size and expected.size and entry.size != expected.size:
        problem = f"has {entry.size:,} bytes, and {manifest} says {expected.size:,}"
    elif None not in (entry.digest, expected.digest) and entry.digest != expected.digest:
        problem = f"is not the shard that {manifest} lists"
    else:
        return
    yield Fault("count", name, None, f"{name} {problem}. Copy it again, or run `streamshard index` on it.")


def _find_common_fields(layouts: Counter[Layout]) -> list[list[str]]:
    """Return the fields that at least half of the samples have. Image formats can be alternatives."""
    field_counts: Counter[str] = Counter()
    for layout, sample_count in layouts.items():
        field_counts.update(dict.fromkeys(layout, sample_count))
    images = sorted(field_counts.keys() & IMAGE_EXTENSIONS)
    alternatives = len(images) > 1 and all(len(layout & IMAGE_EXTENSIONS) <= 1 for layout in layouts)
    groups = [[name] for name in sorted(field_counts) if not (alternatives and name in images)]
    if alternatives:
        groups.append(images)
    return [group for group in groups if 2 * sum(field_counts[name] for name in group) >= layouts.total()]


def _find_missing_fields(layout: Layout, required_fields: list[list[str]]) -> list[str]:
    return [" or ".join(group) for group in required_fields if layout.isdisjoint(group)]


def _find_duplicates(hashes: np.ndarray) -> np.ndarray:
    sorted_hashes = np.sort(hashes)
    repeats = sorted_hashes[1:] == sorted_hashes[:-1]
    return sorted_hashes[1:][repeats]


def _check_samples(
    reports: list[_ShardReport], storage: Storage, runner: Runner, require: Sequence[str] | None, repeated_keys: bool
) -> Iterator[Fault]:
    """Find missing fields and duplicate keys by hash, then read the affected shards again for the keys."""
    layouts: Counter[Layout] = Counter()
    for shard in reports:
        layouts.update(shard.layouts)
    required_fields = (
        _find_common_fields(layouts)
        if require is None
        else [normalize_field_names(name.split(";")) for name in normalize_field_names(require)]
    )
    global_duplicates = None if repeated_keys else _find_duplicates(np.concatenate([shard.hashes for shard in reports]))
    suspects = []
    for shard in reports:
        repeated = (
            _find_duplicates(shard.hashes)
            if global_duplicates is None
            else _select_present(shard.hashes, global_duplicates)
        )
        if len(repeated) or any(_find_missing_fields(layout, required_fields) for layout in shard.layouts):
            suspects.append((shard.url, repeated))
    invalid_samples = (
        runner.map_shards("Naming", partial(_find_invalid_samples, storage, required_fields), suspects)
        if suspects
        else []
    )
    first_shards: dict[tuple[str, str], str] = {}
    for (url, _), samples in zip(suspects, invalid_samples):
        name = redact_url(url)
        for key, missing_fields in samples:
            if missing_fields:
                yield Fault("field", name, key, f"{name}: the sample {key} has no {' and no '.join(missing_fields)}.")
            elif (scope := (url if repeated_keys else "", key)) in first_shards:
                location = "earlier in it" if first_shards[scope] == name else f"in {first_shards[scope]}"
                yield Fault("duplicate", name, key, f"{name}: the key {key} is also {location}.")
            else:
                first_shards[scope] = name


def _select_present(hashes: np.ndarray, sorted_hashes: np.ndarray) -> np.ndarray:
    return (
        hashes[sorted_hashes.take(sorted_hashes.searchsorted(hashes), mode="clip") == hashes]
        if len(sorted_hashes)
        else sorted_hashes
    )


def _find_invalid_samples(
    storage: Storage, required_fields: list[list[str]], suspect: tuple[str, np.ndarray]
) -> list[tuple[str, list[str]]]:
    """Return the keys of the samples with missing fields, with those fields, and of possible duplicates."""
    url, repeated = suspect
    repeated = np.sort(repeated)
    invalid_samples: list[tuple[str, list[str]]] = []
    # Damage has been reported already.
    with contextlib.suppress(ShardError):
        for table in _read_tables(url, storage):
            keys, layouts, hashes = table.get_keys(), _get_layouts(table), _hash_keys(table)
            missing_fields = {layout: _find_missing_fields(layout, required_fields) for layout in set(layouts)}
            invalid_samples += [
                (key, missing_fields[layout]) for key, layout in zip(keys, layouts) if missing_fields[layout]
            ]
            invalid_samples += [
                (keys[sample_index], [])
                for sample_index in np.flatnonzero(np.isin(hashes, _select_present(hashes, repeated)))
            ]
    return invalid_samples


def _read_tables(url: str, storage: Storage) -> Iterator[Table]:
    with contextlib.suppress(ShardError):
        if (table := read_indexed_table(url, storage)) is not None:
            yield table
            return
    yield from (sample_range.table for sample_range in read_shard(url, storage, data=False, use_index=False))
