"""Fuzzed input must give a correct result or a `ShardError`. STREAMSHARD_FUZZ=100 runs 100 times as many examples."""

import json
import os
import struct
import tarfile
import zlib
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import streamshard as ss
from streamshard.pipeline.state_codec import compress_to_text, encode_integers
from streamshard.tar import scan, stream
from tests.servers import HttpServer
from tests.shards import collect_batches, collect_labels, flatten, write_shards
from tests.tar.helpers import (
    READ_MODES,
    create_index,
    create_link,
    create_members,
    create_tar_bytes,
    get_expected_samples,
    read_samples,
    read_with_skipping_handler,
    save_shard,
)

fuzz = settings(max_examples=60 * int(os.environ.get("STREAMSHARD_FUZZ") or 1))
EDGES = [-(2**63), -(2**40), -1, 0, 1, 2, 3, 7, 255, 257, 2**16, 2**22, 2**31, 2**33, 2**40, 2**62, 2**63, 2**64 - 1]
FORMATS = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
KEYS = st.tuples(st.sampled_from(["", "a/", "v1.0/", "é/" * 40]), st.text("ab_ é日", min_size=1, max_size=120))
VALUES = st.one_of(
    st.binary(max_size=20), st.sampled_from([bytes(512), b"x" * 13_000, create_tar_bytes({"a.b": b"c"})[:1024]])
)
SAMPLES = st.dictionaries(
    KEYS.map(lambda key: f"{key[0]}k{key[1]}"),
    st.dictionaries(st.sampled_from(["cls", "JPG", "seg.png", "a-very-long-field.json.gz"]), VALUES, min_size=1),
    max_size=8,
)
JSON = st.one_of(
    st.sampled_from(EDGES),
    st.integers(0, 50),
    st.sampled_from([None, True, 0.5, 1e300, "", "x", [], {}, [0], [0, 0], [[]], {"0": 0}]),
    st.lists(st.sampled_from([e for e in EDGES if e < 2**63]), max_size=3).map(
        lambda ids: compress_to_text(encode_integers(np.array(ids, np.int64)))
    ),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing")


def run_ignoring_shard_error(action):
    try:
        return action()
    except ss.ShardError:
        return None


@fuzz
@given(SAMPLES, FORMATS, st.sampled_from([0, 1.5]), st.sampled_from([10_240, 20_480, 1 << 20]))
def test_any_valid_tar_reads_as_written(directory, samples, format, mtime, window):
    files = {f"{key}.{field}": data for key, fields in samples.items() for field, data in fields.items()}
    data = create_tar_bytes(files, format, mtime)
    # Small windows put window boundaries at many offsets.
    with (
        mock.patch.object(scan, "WINDOW_SIZE", window),
        mock.patch.multiple(stream, WINDOW_SIZE=window, MAX_EXTENSION_SIZE=1024, _MAX_WINDOW_SIZE=window // 4),
    ):
        for read_mode in READ_MODES:
            assert read_samples(save_shard(directory, data, read_mode), empty_check=False) == get_expected_samples(
                files
            )


ODD_TAR = {
    **create_members(2),
    f"{'long' * 30}.cls": b"3",
    "hard.jpg": create_link(tarfile.LNKTYPE, "0000.jpg"),
    "soft.jpg": create_link(tarfile.SYMTYPE, f"{'long' * 30}.cls"),
    "last.cls": b"4",
}
SPLICES = st.one_of(
    st.binary(min_size=1, max_size=12),
    st.sampled_from([bytes([kind]) for kind in b"\x000125679xXgLKSMDV/._"]),
    st.sampled_from(EDGES).map(lambda n: b"%011o" % (n % 8**11)),
    st.sampled_from(EDGES).map(lambda n: b"\x80" + (n % 2**88).to_bytes(11, "big")),
    st.sampled_from([b"12 size=600\n", b"10 size=0\n", b"9 path=.\n", b"99 mtime=1\n", b"0 a=b\n", b"13 linkpath=\n"]),
)
OFFSETS = st.one_of(st.sampled_from([0, 99, 124, 156, 157, 257, 345]), st.integers(0, 499))


@fuzz
@given(FORMATS, st.lists(st.tuples(st.integers(0, 22), OFFSETS, SPLICES), min_size=1, max_size=3))
def test_fuzzed_headers_with_valid_checksums(directory, format, splices):
    data = bytearray(create_tar_bytes(ODD_TAR, format).ljust(24 * 512, b"\0"))
    for block, offset, text in splices:
        header_view = memoryview(data)[512 * block : 512 * block + 512]
        was_header = header_view[257:262] == b"ustar"
        header_view[offset : offset + len(text)] = text[: 512 - offset]
        if was_header:
            header_view[148:156] = b"%06o\0 " % (sum(header_view[:148]) + 256 + sum(header_view[156:]))
    unindexed, indexed, streamed = (
        run_ignoring_shard_error(
            lambda w=read_mode: read_samples(save_shard(directory, bytes(data), w), empty_check=False)
        )
        for read_mode in READ_MODES
    )
    assert unindexed == indexed == streamed
    for read_mode in ("unindexed", "stream"):
        read_with_skipping_handler(save_shard(directory, bytes(data), read_mode))
    if unindexed is not None:
        assert all(value in data for sample in unindexed for field, value in sample.items() if field != "__key__")


@fuzz
@given(st.lists(st.tuples(st.integers(2, 42), st.sampled_from(EDGES), st.booleans()), min_size=1, max_size=2))
def test_fuzzed_index_with_valid_checksums(directory, changes):
    files = create_members(4)
    path = save_shard(directory, create_tar_bytes(files), "indexed")
    words = np.frombuffer(Path(path + ".ssidx").read_bytes(), "<u8").copy()
    for word_index, value, added in changes:
        words[word_index] = (value + added * int(words[word_index])) % 2**64
    start = struct.unpack_from("<I", words, 12)[0] // 8
    rows = words[start:].reshape(4, -1)
    row_sums = np.arange(1, 5, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + words[6]  # See docs/formats.md.
    rows[:, -1] = row_sums - rows[:, :-1].sum(axis=1, dtype=np.uint64)
    words[start - 1] = xxh3_64_intdigest(words[: start - 1].tobytes())
    Path(path + ".ssidx").write_bytes(words.tobytes())
    # A forged index can rename members, but cannot produce data that is not in the shard.
    for samples in (run_ignoring_shard_error(lambda: read_samples(path)) or [], read_with_skipping_handler(path)[0]):
        assert all(v in files.values() for sample in samples for field, v in sample.items() if field != "__key__")


def list_json_paths(value, path=()):
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path, *(inner for name, part in parts for inner in list_json_paths(part, (*path, name)))]


def mutate_json(value, data):
    value = json.loads(json.dumps(value))
    for _ in range(data.draw(st.integers(1, 2))):
        *path, last = data.draw(st.sampled_from(list_json_paths(value)[1:]))
        parent = value
        for name in path:
            parent = parent[name]
        parent[last] = json.loads(json.dumps(data.draw(JSON)))
    return value


@pytest.fixture(scope="module")
def manifest_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("listed")
    create_index(write_shards(directory, [9, 20, 11]))
    with HttpServer(directory) as server:  # The manifest of a few local shards is not used for counts.
        yield directory, f"{server.url}/", json.loads((directory / "part.manifest.json").read_text())


@fuzz
@given(st.data())
def test_fuzzed_manifest(manifest_dataset, data):
    directory, url, manifest = manifest_dataset
    text = json.dumps(mutate_json(manifest, data))
    (directory / "part.manifest.json").write_text(text[: data.draw(st.sampled_from([None, None, None, 0, 50]))])
    result = run_ignoring_shard_error(lambda: sorted(collect_labels(ss.WebDataset(url).shuffle(5))))
    assert result in (None, list(range(40)))


def keep(samples):
    yield from samples


PIPELINES = {
    "arithmetic": lambda dataset: ss.WebLoader(dataset, 3, tail="uneven"),
    "record": lambda dataset: ss.WebLoader(dataset.select(bool), 3, tail="uneven"),
    "rebatched": lambda dataset: ss.WebLoader(dataset, 3, tail="uneven").rebatch(3, 7),
    "looped": lambda dataset: ss.WebLoader(dataset.repeat(2), 3, tail="uneven"),
    "replay": lambda dataset: ss.WebLoader(dataset.compose(keep), 3, tail="uneven"),
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return {kind: write_shards(tmp_path_factory.mktemp("s"), [9, 20, 11], indexed=kind) for kind in (True, False)}


@pytest.mark.filterwarnings("ignore")
@settings(fuzz, max_examples=2 * fuzz.max_examples)
@given(
    st.sampled_from(list(PIPELINES)),
    st.booleans(),
    st.lists(st.sampled_from([1, 2]), min_size=2, max_size=3),
    st.data(),
)
def test_a_hostile_state(shards, kind, with_index, sizes, data):
    def loader_of(rank, ranks, states):
        dataset = ss.WebDataset(shards[with_index], rank=rank, world_size=ranks).shuffle(6).decode().to_tuple("cls")
        loader = PIPELINES[kind](dataset)
        if states:
            loader.load_state_dict(states)
        return loader

    states = []
    for ranks in sizes[:-1] if kind != "replay" else sizes[:1]:
        loaders = [loader_of(rank, ranks, states) for rank in range(ranks)]
        passes = [iter(loader) for loader in loaders]
        assert sum(len(list(islice(batches, 2))) for batches in passes) >= 2
        states = [loader.state_dict() for loader in loaders]
    text = json.dumps(mutate_json(json.loads(states[0]["cursor"][8:]), data))
    resealed = {**states[0], "cursor": f"{zlib.crc32(text.encode()):08x}{text}"}
    torn = {**states[0], "cursor": states[0]["cursor"][:8] + text}
    with pytest.raises(ss.StateError):
        loader_of(0, sizes[-1], [torn, *states[1:]])

    def resume():
        loader = loader_of(0, sizes[-1], [resealed, *states[1:]])
        rest = flatten(collect_batches(loader))
        json.dumps(loader.state_dict())
        return rest

    # With a right checksum the state may describe any place, so only what holds from every place is checked.
    rest = run_ignoring_shard_error(resume) or []
    assert set(rest) <= set(range(40)) and len(rest) <= 80
