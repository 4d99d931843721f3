"""Truncated compressed shards, and files that are not tars."""

import gzip
import io
import random
import tarfile
import zipfile
import zlib
from pathlib import Path

import pytest

import streamshard as ss
from tests.shards import collect_labels, write_shards

SAMPLE_SIZE = 512 + 512 + 512 + 5120


def create_sample(index):
    return {"__key__": f"{index:04d}", "bin": random.Random(index).randbytes(5000), "cls": index}


@pytest.mark.parametrize(("sample_count", "fraction"), [(10, 0.5), (100, 0.9), (1000, 0.77)])
def test_truncated_gzip_yields_intact_samples(tmp_path, sample_count, fraction):
    path = Path(write_shards(tmp_path, [sample_count], suffix=".tar.gz", sample_factory=create_sample)[0])
    truncated = path.read_bytes()[: int(path.stat().st_size * fraction)]
    path.write_bytes(truncated)
    # A sample is known to be complete once the next sample's first header is.
    expected_count = (len(zlib.decompressobj(31).decompress(truncated)) - 512) // SAMPLE_SIZE
    errors = []
    dataset = ss.WebDataset(path, handler=lambda error: errors.append(error) or True)
    assert collect_labels(dataset) == list(range(expected_count))
    assert len(errors) == 1 and "ends inside its gz stream" in str(errors[0])


@pytest.mark.parametrize("suffix", [".tar.gz", ".tar.zst", ".tar.xz", ".tar.bz2"])
def test_truncated_trailer_yields_all_samples_and_is_an_error(tmp_path, suffix):
    path = Path(write_shards(tmp_path, [20], suffix=suffix, sample_factory=create_sample)[0])
    path.write_bytes(path.read_bytes()[:-2])
    Path(f"{path}.ssidx").unlink(missing_ok=True)
    assert collect_labels(ss.WebDataset(path, handler=ss.ignore_and_continue)) == list(range(20))
    with pytest.raises(ss.ShardError, match="ends inside"):
        collect_labels(ss.WebDataset(path))


def test_gzip_members_with_long_headers_are_read(tmp_path):
    tar = Path(write_shards(tmp_path, [200], sample_factory=create_sample)[0]).read_bytes()
    with (tmp_path / "members.tar.gz").open("wb") as file:
        for offset in range(0, len(tar), 7001):
            with gzip.GzipFile("n" * 3000, "wb", fileobj=file) as member:
                member.write(tar[offset : offset + 7001])
    assert collect_labels(ss.WebDataset(tmp_path / "members.tar.gz")) == list(range(200))


def create_zip():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("a.txt", "text" * 500)
    return archive.getvalue()


@pytest.mark.parametrize("prefix", ["", "pipe:cat "])
@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (create_zip(), "zip archive"),
        (b"data/a.tar", "list of URLs"),
        (b"https://host/a?signature=hush\r\n" * 100, "list of URLs"),
        ("a.tar\r\nb.tar\r\n".encode("utf-16"), "list of URLs"),
        (gzip.compress(b"s3://bucket/a.tar\n"), "list of URLs"),
        (b"path,label\na.jpg,1\n", "text file"),
        (tarfile.TarInfo("a.txt").tobuf()[:200], "ends at byte 200"),
    ],
    ids=["zip", "one path", "URLs", "UTF-16", "compressed list", "table", "truncated tar"],
)
def test_other_format_is_named(tmp_path, prefix, content, expected_message):
    (tmp_path / "shard").write_bytes(content)
    with pytest.raises(ss.ShardError, match=expected_message) as caught:
        list(ss.WebDataset(f"{prefix}{tmp_path}/shard"))
    assert "hush" not in str(caught.value)
