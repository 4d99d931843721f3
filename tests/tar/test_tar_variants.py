import bz2
import gzip
import lzma
import os
import random
import tarfile
import threading
from pathlib import Path

import pytest
import webdataset
from torch.utils.data import DataLoader

import streamshard as ss
from streamshard.storage.compression import zstd
from tests.tar.helpers import (
    create_index,
    create_link,
    create_members,
    create_tar_bytes,
    each_read_mode,
    each_size,
    get_expected_samples,
    needs_gnu_tar,
    read_samples,
    remove_url,
    run_gnu_tar,
    save_shard,
    sort_by_key,
    write_files,
)

PUBLIC = Path(__file__).parents[3] / "shared" / "shards"
ODD_NAMES = ["naïve/日本語", "with space/a#b", "v1.2/x", "n" * 96, "folder/" * 20 + "deep"]
LONG_NAMES = ["n" * 97, "é" * 110, "folder/" * 100 + "deeper"]


def create_named_members(keys):
    return {f"{key}.{field}": f"{key!a} {field}".encode() for key in keys for field in ("cls", "jpg")}


def assert_regrouped(tmp_path, data, read_mode, expected, cause):
    """Assert the `expected` samples. Only a stream larger than the window may raise, naming `cause`."""
    path = save_shard(tmp_path, data, read_mode)
    if read_mode == "stream" and len(data) > 2 << 20:
        with pytest.raises(ss.ShardError, match=f"stream-shard.tar .*{cause}.*local, uncompressed"):
            read_samples(path)
    else:
        assert sort_by_key(read_samples(path)) == sort_by_key(expected)


@each_read_mode
@each_size
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_format_of_tarfile(tmp_path, read_mode, filler, format):
    odd = create_named_members(ODD_NAMES + ["not utf8 \udce9"] + LONG_NAMES * (format != tarfile.USTAR_FORMAT))
    files = {**odd, **create_members(40, filler), **{f"z/{name}": data for name, data in odd.items() if len(name) < 50}}
    data = create_tar_bytes(files, format, mtime=1.5 if format == tarfile.PAX_FORMAT else 1)
    assert read_samples(save_shard(tmp_path, data, read_mode)) == get_expected_samples(files)


@needs_gnu_tar
@each_size
@pytest.mark.parametrize("format", ["v7", "oldgnu", "gnu", "ustar", "posix"])
def test_every_format_of_gnu_tar(tmp_path, filler, format):
    keys = {"v7": ODD_NAMES[:3], "ustar": [*ODD_NAMES[:3], ODD_NAMES[4]]}.get(format, ODD_NAMES + LONG_NAMES)
    files = {
        f"data/{name}": data for name, data in {**create_named_members(keys), **create_members(40, filler)}.items()
    }
    data = run_gnu_tar(write_files(tmp_path, files), f"--format={format}", "--sort=name", "data")
    for read_mode in ("unindexed", "indexed", "stream"):
        assert sort_by_key(read_samples(save_shard(tmp_path, data, read_mode))) == sort_by_key(
            get_expected_samples(files)
        )


@needs_gnu_tar
@each_read_mode
@pytest.mark.parametrize(
    "options",
    [["--label=disk.1"], ["--format=posix", "--pax-option=comment=made.here"], ["-b", "4096"], ["--incremental"]],
)
def test_volume_labels_global_headers_large_blocks_and_dumps(tmp_path, read_mode, options):
    files = create_members(5, prefix="data/")
    data = run_gnu_tar(write_files(tmp_path, files), *options, "--sort=name", "data")
    assert read_samples(save_shard(tmp_path, data, read_mode)) == get_expected_samples(files)


@each_read_mode
def test_members_larger_than_the_window(tmp_path, read_mode):
    rng = random.Random(0)
    sizes = [0, 9 << 20, 1, 17 << 20, 3 << 20, 0, 5, 600, 2 << 20, 9 << 20]
    files = {f"{n // 3}.f{n % 3}": rng.randbytes(size) for n, size in enumerate(sizes)}
    members = list(files.items())
    members.insert(5, ("no_extension", bytes(10 << 20)))
    assert read_samples(save_shard(tmp_path, create_tar_bytes(members), read_mode)) == get_expected_samples(files)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, lzma.compress, bz2.compress])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a"])
def test_compression_is_detected_by_content_with_one_or_more_frames(tmp_path, compress, name):
    files = create_members(30)
    data = create_tar_bytes(files)
    for parts in ([data], [data[:777], b"", data[777:9000], data[9000:]]):
        (tmp_path / name).write_bytes(b"".join(map(compress, parts)))
        assert read_samples(tmp_path / name) == get_expected_samples(files)


def test_member_name_is_not_mistaken_for_compression_signature(tmp_path):
    files = {"BZh91AY&SY.txt": b"plain"}
    (tmp_path / "a.tar.gz").write_bytes(create_tar_bytes(files))
    assert (
        read_samples(tmp_path / "a.tar.gz")
        == read_samples(f"pipe:cat {tmp_path}/a.tar.gz")
        == get_expected_samples(files)
    )


@needs_gnu_tar
@each_read_mode
@each_size
def test_members_in_directory_order_are_regrouped(tmp_path, read_mode, filler):
    files = create_members(40, filler, "data/")
    names = random.Random(0).sample(sorted(files), len(files))  # As a file system that hashes names lists them.
    data = run_gnu_tar(write_files(tmp_path, files), "--no-recursion", "data", *names)
    assert_regrouped(tmp_path, data, read_mode, get_expected_samples(files), "apart")


@each_read_mode
@each_size
def test_all_images_before_all_labels(tmp_path, read_mode, filler):
    files = create_members(40, filler)
    data = create_tar_bytes(sorted(files.items(), key=lambda member: member[0].endswith("cls")))
    assert_regrouped(tmp_path, data, read_mode, get_expected_samples(files), "apart")


@needs_gnu_tar
@each_read_mode
@each_size
def test_dot_slash_prefix_system_files_and_upper_case(tmp_path, read_mode, filler):
    files = {name.replace("1.jpg", "1.JPG"): data for name, data in create_members(40, filler).items()}
    system_files = [
        ".DS_Store",
        "Thumbs.db",
        "README",
        "__MACOSX/._0001.jpg",
        "0003.__url__",
        *(f"._{name}" for name in files),
    ]
    directory = write_files(tmp_path / "data", {**files, **dict.fromkeys(system_files, b"litter")})
    path = save_shard(tmp_path, run_gnu_tar(directory, "--sort=name", "."), read_mode)
    assert read_samples(path) == get_expected_samples(files)
    assert {sample["__url__"] for sample in ss.WebDataset(path)} == {path}


@needs_gnu_tar
@each_read_mode
@each_size
def test_hard_and_symbolic_links(tmp_path, read_mode, filler):
    files = {**create_members(10, filler, "a/"), f"a/{'long' * 40}.jpg": b"far"}
    directory = write_files(tmp_path / "data", files)
    (directory / "b").mkdir()
    os.link(directory / "a/0001.jpg", directory / "b/hard.jpg")
    symbolic = {"a/0000.png": "../b/up.jpg", "b/up.jpg": "../a/0002.jpg", "b/far.jpg": f"../a/{'long' * 40}.jpg"}
    for name, target in symbolic.items():
        (directory / name).symlink_to(target)
    files |= {name: (directory / name).read_bytes() for name in [*symbolic, "b/hard.jpg"]}
    assert_regrouped(
        tmp_path, run_gnu_tar(directory, "--sort=name", "."), read_mode, get_expected_samples(files), "link"
    )


@each_read_mode
@pytest.mark.parametrize("target", ["/elsewhere/0.jpg", "1.jpg"], ids=["outside", "loop"])
def test_dangling_link_error_names_the_link(tmp_path, read_mode, target):
    data = create_tar_bytes({"0.jpg": b"x", "1.jpg": create_link(tarfile.SYMTYPE, target)})
    with pytest.raises(ss.ShardError, match=r"shard\.tar stores 1\.jpg as a link"):
        read_samples(save_shard(tmp_path, data, read_mode))


@each_read_mode
@each_size
def test_concatenated_tars(tmp_path, read_mode, filler):
    parts = [create_members(9, filler), {}, create_members(3, prefix="b"), create_members(9, filler)]
    path = save_shard(tmp_path, b"".join(map(create_tar_bytes, parts)), read_mode)
    assert read_samples(path) == [sample for files in parts for sample in get_expected_samples(files)]


@each_read_mode
@each_size
def test_nested_tar_is_a_member_value(tmp_path, read_mode, filler):
    inner = create_tar_bytes(create_members(6, prefix="inner"))
    files = {"a.tar": inner, "b.tar": inner[:1024], **create_members(5, filler), "c.bin": bytes(4096), "d.tar": inner}
    assert read_samples(save_shard(tmp_path, create_tar_bytes(files), read_mode)) == get_expected_samples(files)


@each_read_mode
def test_same_key_in_adjacent_shards_gives_separate_samples(tmp_path, read_mode):
    parts = [{"0.jpg": b"a", "1.jpg": b"b"}, {"1.cls": b"c"}, {}, {"1.jpg": b"d"}]
    paths = [
        save_shard(write_files(tmp_path / str(n), {"x": b""}), create_tar_bytes(files), read_mode)
        for n, files in enumerate(parts)
    ]
    assert read_samples(paths) == [sample for files in parts for sample in get_expected_samples(files)]


@each_read_mode
@pytest.mark.parametrize("directory", ["my data", "a#b", "C:", "100%25", "what?", "[x]", "{a,b}"])
def test_special_characters_in_paths_are_literal(tmp_path, monkeypatch, read_mode, directory):
    monkeypatch.chdir(tmp_path)
    os.mkdir(directory)
    path = save_shard(directory, create_tar_bytes(create_members(3)), read_mode)
    assert (
        read_samples(path)
        == read_samples([path])
        == read_samples(Path(path))
        == read_samples(directory)
        == get_expected_samples(create_members(3))
    )


def test_named_pipe_is_read_once(tmp_path):
    os.mkfifo(tmp_path / "a.tar")
    threading.Thread(
        target=(tmp_path / "a.tar").write_bytes, args=[create_tar_bytes(create_members(3))], daemon=True
    ).start()
    assert read_samples(tmp_path / "a.tar") == get_expected_samples(create_members(3))


@needs_gnu_tar
@each_read_mode
@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_sparse_member_is_rejected(tmp_path, read_mode, format):
    os.truncate(write_files(tmp_path, {"0.bin": b"x"}) / "0.bin", 1 << 20)
    with pytest.raises(ss.ShardError, match=r"shard\.tar stores .*0\.bin as a sparse"):
        read_samples(save_shard(tmp_path, run_gnu_tar(tmp_path, "--sparse", f"--format={format}", "0.bin"), read_mode))


def test_indexed_dataset_by_position_and_key(tmp_path):
    files = {**create_members(30), **create_named_members(ODD_NAMES + LONG_NAMES)}
    scattered = sorted(files.items(), key=lambda member: member[0].endswith("cls"))
    dataset = ss.IndexedDataset(save_shard(tmp_path, create_tar_bytes(scattered, tarfile.PAX_FORMAT), "indexed"))
    expected = get_expected_samples(files)
    assert [remove_url(dataset[n]) for n in range(-1, len(dataset))] == expected[-1:] + expected
    assert [remove_url(dataset[sample["__key__"]]) for sample in expected] == expected
    batches = DataLoader(dataset, batch_sampler=[[5, 2, 5, 37]], collate_fn=list)
    assert [remove_url(sample) for sample in next(iter(batches))] == [expected[n] for n in (5, 2, 5, 37)]
    with pytest.raises(IndexError):
        dataset[len(expected)]
    with pytest.raises(ss.ShardError, match=r"unindexed-shard\.tar.*streamshard index"):
        ss.IndexedDataset(save_shard(tmp_path, create_tar_bytes(create_members(3)), "unindexed"))


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs ../shared/shards")
@pytest.mark.parametrize("project", ["webdataset", "clip-retrieval", "vla_foundry"])
def test_public_shards_read_as_in_webdataset(tmp_path, project):
    paths = sorted(str(path) for path in (PUBLIC / project).iterdir() if path.suffix in (".tar", ".tgz"))
    expected = [
        {field: value for field, value in sample.items() if field != "__local_path__"}
        for sample in webdataset.WebDataset(paths, shardshuffle=False)
    ]
    assert len(expected) > len(paths)
    assert list(ss.WebDataset(PUBLIC / project)) == expected
    assert read_samples([f"pipe:cat '{path}'" for path in paths]) == list(map(remove_url, expected))
    create_index(paths, index_dir=tmp_path)
    assert list(ss.WebDataset(paths, index_dir=tmp_path)) == expected
