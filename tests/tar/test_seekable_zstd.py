import io
import random
import shutil
import subprocess
import tarfile
from compression import zstd
from itertools import islice

import pytest

import streamshard as ss
from streamshard.storage.local import LocalBlob
from streamshard.tar.frames import MAX_FRAME_SIZE, read_seek_table
from tests.servers import HttpServer
from tests.tar.helpers import needs_gnu_tar, read_samples, read_with_skipping_handler, remove_url, sort_by_key

SAMPLE_COUNT = 600


def create_sample(number):
    """Most samples are small. Some span a frame interval, and two are larger than any frame."""
    size = {7: 3_000_000, 8: 1_100_000}.get(number, 50_000 if number % 100 == 50 else number % 300)
    return {"__key__": f"{number:04d}", "bin": random.Random(number).randbytes(size), "cls": b"%d" % number}


SAMPLES = list(map(create_sample, range(SAMPLE_COUNT)))


def write_samples(pattern, samples=SAMPLES):
    with ss.ShardWriter(pattern, maxcount=400) as writer:
        for sample in samples:
            writer.write(sample)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seekable")
    write_samples(directory / "zstd/part-%d.tar.zst")
    write_samples(directory / "plain/part-%d.tar")
    return directory


@pytest.fixture
def shard(directory, tmp_path):
    return shutil.copytree(directory / "zstd", tmp_path / "copy") / "part-0.tar.zst"


def create_loader(urls, **settings):
    return ss.WebLoader(ss.WebDataset(urls, shardshuffle=True, **settings).to_tuple("cls"), 10)


def collect_labels(batches):
    return [int(label) for (labels,) in batches for label in labels]


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def test_frames_start_at_samples_and_decompress_to_the_plain_tar(directory):
    path, plain_path = directory / "zstd/part-0.tar.zst", directory / "plain/part-0.tar"
    assert zstd.decompress(path.read_bytes()) == plain_path.read_bytes()
    with tarfile.open(plain_path) as tar:
        sample_starts = [member.offset for member in tar if member.name.endswith(".bin")]
    frame_starts = read_seek_table(LocalBlob(path)).tar_offsets[:-1]
    inner_starts = sorted(set(frame_starts) - set(sample_starts))
    assert len(frame_starts) > 25 and inner_starts == [1 << 20, 2 << 20, 3 << 20]
    assert sample_starts[7] < inner_starts[0] and inner_starts[-1] < sample_starts[9]


@needs_gnu_tar
@pytest.mark.skipif(not shutil.which("zstd"), reason="needs the zstd program")
def test_gnu_tar_extracts_the_shard(directory):
    command = ["tar", "--zstd", "-xOf", directory / "zstd/part-0.tar.zst"]
    expected = b"".join(sample["bin"] + sample["cls"] for sample in SAMPLES[:400])
    assert subprocess.run(command, check=True, capture_output=True).stdout == expected


def test_bytes_do_not_depend_on_the_destination(directory):
    with ss.TarWriter(stream := io.BytesIO(), compress="zst") as writer:
        for sample in SAMPLES[:400]:
            writer.write(sample)
    assert stream.getvalue() == (directory / "zstd/part-0.tar.zst").read_bytes()


@pytest.mark.parametrize("settings", [{}, {"split": "shard"}, {"select_files": bool}], ids=str)
def test_samples_are_read_locally_and_remotely(directory, settings):
    assert sort_by_key(read_samples(directory / "zstd", **settings)) == SAMPLES
    with HttpServer(directory) as server:
        assert sort_by_key(read_samples(f"{server.url}/zstd/part-{{0,1}}.tar.zst", **settings)) == SAMPLES


def test_shuffle_length_and_resume_equal_those_of_plain_shards(directory):
    with HttpServer(directory) as server:
        for root in (directory, server.url):
            expected = collect_labels(create_loader(f"{root}/plain/part-{{0,1}}.tar"))
            loader, resumed = (create_loader(f"{root}/zstd/part-{{0,1}}.tar.zst") for _ in range(2))
            assert len(loader) == SAMPLE_COUNT // 10 and expected != sorted(expected)
            assert collect_labels(islice(batches := iter(loader), 50)) == expected[:500]
            resumed.load_state_dict(loader.state_dict())
            assert collect_labels(resumed) == collect_labels(batches) == expected[500:]
            assert resumed.stats().samples < 120


def test_one_remote_sample_fetches_one_frame_whether_or_not_the_frame_table_is_cached(directory):
    with HttpServer(directory) as server:
        url = f"{server.url}/zstd/part-0.tar.zst"
        dataset = ss.IndexedDataset(url)
        dataset[0]
        server.reset()
        assert remove_url(dataset[222]) == SAMPLES[222]
        assert [request.path for request in server.requests] == ["zstd/part-0.tar.zst"]
        assert server.requests[0].sent < 5000
        # A rank with a tiny share of the data reads only the entries that it needs.
        for rank in range(0, 400, 57):
            assert read_samples(url, rank=rank, world_size=400) == [SAMPLES[rank]]


def test_plain_and_compressed_shards_mix_in_one_dataset(directory):
    dataset = ss.IndexedDataset([directory / "plain/part-0.tar", directory / "zstd/part-1.tar.zst"])
    indices = random.Random(0).sample(range(SAMPLE_COUNT), SAMPLE_COUNT)
    assert list(map(remove_url, dataset.__getitems__(indices))) == [SAMPLES[index] for index in indices]


def test_damaged_frame_costs_only_its_samples(shard):
    frames = read_seek_table(LocalBlob(shard))
    flip_bit(shard, frames.file_offsets[12] + 100)
    with pytest.raises(
        ss.ShardError, match=rf"part-0.tar.zst has a damaged zstd frame at byte {frames.file_offsets[12]:,}"
    ):
        read_samples(shard)
    samples, errors, skipped = read_with_skipping_handler(shard)
    lost = [number for number, sample in enumerate(SAMPLES[:400]) if sample not in samples]
    assert 0 < len(lost) == len(errors) == sum(skipped.values()) == 400 - len(samples) <= 17
    assert lost == list(range(lost[0], lost[-1] + 1))
    faults = ss.verify(shard, workers=1).faults
    assert [int(fault.key) for fault in faults if fault.kind == "checksum"] == lost


def test_truncated_shard_is_rejected_when_opened(shard):
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ss.ShardError, match="truncated or replaced"):
        ss.WebDataset(shard)


def test_damaged_frame_table_is_reported_as_a_damaged_index(directory):
    index_path = directory / "small.tar.zst.ssidx"
    with ss.TarWriter(directory / "small.tar.zst") as writer:
        writer.write(SAMPLES[1])
    for offset in range(-48, 0, 5):
        flip_bit(index_path, offset)
        with pytest.raises(ss.ShardError, match=r"The index of .*small.tar.zst is damaged"):
            read_samples(directory / "small.tar.zst")
        flip_bit(index_path, offset)


@pytest.mark.parametrize("samples", [SAMPLES, []], ids=["mixed sizes", "empty"])
def test_indexing_reproduces_the_index_of_the_writer(tmp_path, samples):
    write_samples(tmp_path / "part-%d.tar.zst", samples)
    indexes = {path: path.read_bytes() for path in tmp_path.glob("*.ssidx")}
    for path in indexes:
        path.unlink()
    assert sort_by_key(read_samples(tmp_path, empty_check=False)) == samples
    assert ss.index(tmp_path, workers=1).faults == []
    assert {path: path.read_bytes() for path in tmp_path.glob("*.ssidx")} == indexes != {}


@pytest.mark.parametrize("frame_size", [512, 2 * MAX_FRAME_SIZE])
def test_seekable_file_with_unsupported_frames_is_streamed(directory, tmp_path, frame_size):
    tar = (directory / "plain/part-0.tar").read_bytes()
    contents = [tar[:frame_size], tar[frame_size:][:MAX_FRAME_SIZE]]
    contents += [tar[start:][:MAX_FRAME_SIZE] for start in range(frame_size + MAX_FRAME_SIZE, len(tar), MAX_FRAME_SIZE)]
    frames = list(map(zstd.compress, contents))
    sizes = [len(part) for pair in zip(frames, contents) for part in pair]
    words = [0x184D2A5E, 4 * len(sizes) + 9, *sizes, len(frames)]
    seek_table = b"".join(word.to_bytes(4, "little") for word in words) + b"\0\xb1\xea\x92\x8f"
    (tmp_path / "a.tar.zst").write_bytes(b"".join(frames) + seek_table)
    (entry,) = ss.index(tmp_path, workers=1).shards.values()
    assert (entry.samples, entry.digest) == (400, None)
