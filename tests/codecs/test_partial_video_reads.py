"""`VideoClipDecoder` in a pipeline reads only parts of large members."""

import shutil

import numpy as np
import pytest
import torch

import streamshard as ss
from streamshard.pipeline import member_files
from streamshard.tar.indexed import IndexedShards
from tests.codecs.recordings import encode_with_ffmpeg
from tests.loader.resuming import check_resumes_at_every_step
from tests.servers import HttpServer

CLIP = ss.VideoClipDecoder(8, stride=2, size=4)


def encode_noise(format, frame_count):
    frames = list(np.random.default_rng(0).integers(0, 256, (frame_count, 64, 96, 3), np.uint8))
    return encode_with_ffmpeg(
        format, "h264", frames=frames, codec_options={"g": "12", "qp": "5", "preset": "ultrafast"}
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """In videos.tar, all videos but the second are large. mixed.tar has samples with different fields."""
    root, large, small = tmp_path_factory.mktemp("videos"), encode_noise("mp4", 400), encode_noise("mp4", 20)
    with ss.TarWriter(root / "videos.tar") as writer:
        for index, data in enumerate([large, small, large, large]):
            writer.write({"__key__": f"{index}", "bin": bytes([index]) * 20_000, "mp4": data, "cls": index})
    with ss.TarWriter(root / "mixed.tar") as writer:
        writer.write({"__key__": "0", "mkv": encode_noise("matroska", 120)})
        writer.write({"__key__": "1", "mp4": large, "cls": 1})
    return root


def read_clips(url, *, reads_whole=False, **options):
    # A stage before `decode` needs the bytes.
    dataset = ss.WebDataset(str(url), seed=1, **options)
    return list((dataset.map(dict) if reads_whole else dataset.rsample(1.0)).decode(CLIP))


def check_same_samples(samples, expected_samples):
    for sample, expected in zip(samples, expected_samples, strict=True):
        assert sample.keys() == expected.keys()
        for field in sample.keys() - {"__url__"}:
            value = sample[field]
            assert torch.equal(value, expected[field]) if torch.is_tensor(value) else value == expected[field]


@pytest.fixture
def opened_keys(monkeypatch):
    """The keys of the members that are opened as files."""
    keys, open_member = [], member_files.UnreadMember.open

    def record_and_open(member):
        keys.append(member.table.get_member_name(member.member_index).partition(".")[0])
        return open_member(member)

    monkeypatch.setattr(member_files.UnreadMember, "open", record_and_open)
    return keys


@pytest.mark.parametrize(("name", "expected_keys"), [("videos.tar", ["0", "2", "3"]), ("mixed.tar", ["0", "1"])])
def test_clips_equal_those_of_whole_members(directory, opened_keys, monkeypatch, name, expected_keys):
    monkeypatch.setattr(member_files, "_MAX_CACHED_BLOCKS", 24)
    monkeypatch.setattr(member_files, "_MAX_FETCH_BLOCKS", 8)
    expected = read_clips(directory / name, reads_whole=True)
    assert opened_keys == []
    check_same_samples(read_clips(directory / name), expected)
    assert opened_keys == expected_keys


def test_less_than_a_fifth_of_a_remote_shard_is_fetched(directory):
    with HttpServer(directory) as server:
        check_same_samples(read_clips(f"{server.url}/videos.tar"), read_clips(directory / "videos.tar"))
        assert sum(server.sent.values()) < (directory / "videos.tar").stat().st_size / 5


def test_unread_members_in_a_buffer_resume(directory):
    def create_loader():
        dataset = ss.WebDataset(str(directory / "videos.tar"), sampler=[3, 2, 1, 0]).shuffle(3).decode(CLIP)
        return ss.WebLoader(dataset.to_tuple("cls", "mp4"), 2)

    check_resumes_at_every_step(create_loader, epochs=1)


@pytest.fixture
def damaged_shard(directory, tmp_path):
    """One byte differs in every block of the first video's packets."""
    for path in directory.glob("videos.tar*"):
        shutil.copy(path, tmp_path)
    data = np.fromfile(tmp_path / "videos.tar", np.uint8)
    data[200_000 : len(data) // 3 - 200_000 : 20_000] ^= 1
    data.tofile(tmp_path / "videos.tar")
    return str(tmp_path / "videos.tar")


@pytest.mark.parametrize("handler", [ss.reraise_exception, ss.ignore_and_continue])
def test_damaged_block_raises_whatever_the_handler_of_decode(damaged_shard, opened_keys, handler):
    with pytest.raises(ss.ShardError, match=r"videos\.tar: 0\.mp4 does not match its checksum") as raised:
        list(ss.WebDataset(damaged_shard).decode(ss.VideoClipDecoder(4, sampling="center"), handler=handler))
    assert opened_keys == ["0"] and not isinstance(raised.value, ss.DecodingError)


def test_source_with_a_handler_skips_a_damaged_member(damaged_shard):
    assert [sample["cls"] for sample in read_clips(damaged_shard, handler=ss.ignore_and_continue)] == [1, 2, 3]


def test_member_without_block_checksums_is_read_whole(directory, opened_keys, monkeypatch):
    monkeypatch.setattr(IndexedShards, "read_block_checksums", lambda *_: np.empty(0, np.uint64))  # As in version 1.
    assert len(read_clips(directory / "videos.tar")) == 4 and opened_keys == []
