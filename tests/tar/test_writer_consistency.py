"""A directory reads back exactly the samples that were written, or writing or reading raises."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import webdataset

import streamshard as ss
from tests.servers import HttpServer, S3Server


def write_samples(writer, numbers):
    for number in numbers:
        writer.write({"__key__": f"{number:05d}", "cls": number})


def write_range(directory, numbers, name="t-%02d.tar", **options):
    with ss.ShardWriter(f"{directory}/{name}", maxcount=10, **options) as writer:
        write_samples(writer, numbers)


def read_labels(source):
    return sorted(int(sample["cls"]) for sample in ss.WebDataset(source))


def run_script(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)


UNCLOSED_WRITERS = """
import json, os, sys
import streamshard as ss

options = json.loads(sys.argv[2])
writers = [
    ss.ShardWriter(sys.argv[1] + "/t-%d.tar", maxcount=10, storage_options=options),
    ss.TarWriter(sys.argv[1] + "/single.tar.gz", storage_options=options),
]
for number in range(50):
    writers[number % 2].write({"__key__": str(number), "cls": number})
    if number == 44 and "://" not in sys.argv[1]:
        if os.fork() == 0:
            sys.exit()
        os.wait()
"""


def test_unclosed_writers_finish_at_exit_but_not_in_forked_child(tmp_path):
    assert run_script(UNCLOSED_WRITERS, tmp_path, "{}").stderr == ""
    assert read_labels(tmp_path) == list(range(50))


def test_unclosed_writers_upload_at_exit(tmp_path):
    with HttpServer(tmp_path) as server, S3Server() as s3:
        for url, options in ((server.url, {}), (f"{s3.url}/data", s3.options)):
            assert run_script(UNCLOSED_WRITERS, url, json.dumps(options)).stderr == ""
            assert ss.verify(f"{url}/", storage_options=options, workers=1).samples == 50


def test_unclosed_writer_finishes_when_garbage_collected(tmp_path):
    write_samples(ss.ShardWriter(tmp_path / "t-%d.tar", maxcount=10), range(25))
    write_samples(ss.TarWriter(tmp_path / "single.tar"), range(25, 30))
    assert read_labels(tmp_path) == list(range(30))


@pytest.mark.parametrize("name", ["t-%02d.tar", "t-%d.tar.gz", "t-%d-of-9.tar"])
def test_shorter_rewrite_deletes_stale_shards(tmp_path, name):
    write_range(tmp_path / "rewritten", range(100), name)
    for directory in ("rewritten", "new"):
        write_range(tmp_path / directory, range(500, 525), name)
    assert read_labels(tmp_path / "rewritten") == list(range(500, 525))
    assert not ss.verify(tmp_path / "rewritten", workers=1).faults
    assert {p.name for p in tmp_path.glob("rewritten/*.tar*")} == {p.name for p in tmp_path.glob("new/*.tar*")}


def test_shorter_rewrite_on_server_deletes_stale_shards(tmp_path):
    with HttpServer(tmp_path) as server:
        write_range(server.url, range(50))
        write_range(server.url, range(500, 515))
    assert read_labels(tmp_path) == list(range(500, 515))


def test_shorter_rewrite_over_another_tools_shards_raises_and_deletes_nothing(tmp_path):
    with webdataset.ShardWriter(f"{tmp_path}/t-%02d.tar", maxcount=10, verbose=0) as writer:
        write_samples(writer, range(50))
    with pytest.raises(FileExistsError, match=r"t-02\.tar to .*t-04\.tar remain"):
        write_range(tmp_path, range(500, 515))
    assert len(list(tmp_path.glob("*.tar"))) == 5
    with pytest.raises(ss.ShardError, match="interrupted"):
        read_labels(tmp_path)


def write_in_parallel(directory, numbers):
    source = ss.FunctionSource(lambda number: {"cls": number}, numbers)
    ss.write(source, directory / "t-%02d.tar", max_count=10, workers=1)


@pytest.mark.parametrize("write_first", [write_range, write_in_parallel])
@pytest.mark.parametrize("write_second", [write_range, write_in_parallel])
def test_rewrite_after_deleting_shards_removes_their_manifest_entries(tmp_path, write_first, write_second):
    write_first(tmp_path, range(50))
    for path in tmp_path.glob("*.tar"):
        path.unlink()
    write_second(tmp_path, range(15))
    assert read_labels(tmp_path) == list(range(15))


def test_range_of_deleted_shards_can_be_reused(tmp_path):
    write_range(tmp_path, range(5), start_shard=1)
    (tmp_path / "t-01.tar").unlink()
    for _ in range(2):
        write_range(tmp_path, range(30))
    assert read_labels(tmp_path) == list(range(30))


def test_failed_rewrite_is_unreadable_until_repeated(tmp_path):
    write_range(tmp_path, range(50))
    with pytest.raises(ZeroDivisionError):
        write_range(tmp_path, (number + 0 // (525 - number) for number in range(500, 550)))
    with pytest.raises(ss.ShardError, match="interrupted"):
        read_labels(tmp_path)
    write_range(tmp_path, range(15))
    assert read_labels(tmp_path) == list(range(15))


def test_killed_writer_is_reported_only_for_its_own_pattern(tmp_path):
    write_range(tmp_path, range(15), "val-%d.tar")
    script = UNCLOSED_WRITERS.replace("os.wait()", "os.wait(); os._exit(1)")
    assert run_script(script, tmp_path, "{}").returncode == 1
    for source in (tmp_path, f"{tmp_path}/t-*.tar"):
        with pytest.raises(ss.ShardError, match="interrupted"):
            read_labels(source)
        assert "incomplete" in [error.kind for error in ss.verify(source, workers=1).faults]
    assert read_labels(f"{tmp_path}/val-*.tar") == list(range(15))
    assert len(read_labels(f"{tmp_path}/t-{{0..1}}.tar")) == 20
    ss.write(f"{tmp_path}/val-*.tar", tmp_path / "t-%d.tar", overwrite=True, workers=1)
    assert read_labels(f"{tmp_path}/t-*.tar") == list(range(15))


@pytest.mark.parametrize("name", ["t-%02d.tar.gz", "t-%04d.tar"])
def test_rewrite_with_other_suffix_or_padding_is_not_read_as_one_dataset(tmp_path, name):
    write_range(tmp_path, range(30))
    write_range(tmp_path, range(15), name)
    with pytest.raises(ss.ShardError, match="from two writes"):
        read_labels(tmp_path)


def test_adjacent_ranges_can_be_written_concurrently_and_rewritten_separately(tmp_path):
    def write_part(index):
        write_range(tmp_path, range(20 * index, 20 * index + 20), start_shard=2 * index)

    with ThreadPoolExecutor(6) as executor:
        for _ in range(2):
            list(executor.map(write_part, range(6)))
    assert read_labels(tmp_path) == list(range(120))
    write_range(tmp_path, range(20, 25), start_shard=2)
    assert read_labels(tmp_path) == [*range(25), *range(40, 120)]
    assert not ss.verify(tmp_path, workers=1).faults


def test_patterns_that_differ_in_a_trailing_number_are_independent(tmp_path):
    with ss.ShardWriter(tmp_path / "t-%d-rank0.tar") as first, ss.ShardWriter(tmp_path / "t-%d-rank1.tar") as second:
        write_samples(first, [0])
        write_samples(second, [1])
    assert read_labels(tmp_path) == [0, 1]


def test_second_open_writer_on_one_pattern_raises(tmp_path):
    with ss.ShardWriter(tmp_path / "t-%02d.tar") as writer:
        write_samples(writer, range(5))
        with pytest.raises(FileExistsError, match="Another ShardWriter is open"):
            write_range(tmp_path, range(500, 505))
    assert read_labels(tmp_path) == list(range(5))


def test_second_tar_writer_to_close_raises(tmp_path):
    with pytest.raises(FileExistsError, match="Another writer wrote"), ss.TarWriter(tmp_path / "a.tar") as outer:
        write_samples(outer, [1])
        with ss.TarWriter(tmp_path / "a.tar") as inner:
            write_samples(inner, [2])
    assert read_labels(tmp_path) == [2]
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "a.tar.ssidx"]


@pytest.mark.parametrize(("first_start", "second_start"), [(0, 2), (2, 0)])
def test_overlap_with_closed_writer_raises_before_overwriting(tmp_path, first_start, second_start):
    write_range(tmp_path, range(30), start_shard=first_start)
    with pytest.raises(FileExistsError, match=f"start_shard={first_start}"):
        write_range(tmp_path, range(500, 530), start_shard=second_start)
    assert read_labels(tmp_path)[:30] == list(range(30))


def test_overlap_with_open_writer_raises_at_close(tmp_path):
    writer = ss.ShardWriter(tmp_path / "t-%02d.tar", maxcount=10)
    write_samples(writer, range(25))
    write_range(tmp_path, range(500, 505), start_shard=1)
    with pytest.raises(FileExistsError, match=r"also wrote .*t-01\.tar"):
        writer.close()
    with pytest.raises(ss.ShardError):
        read_labels(tmp_path)


@pytest.mark.parametrize("missing_name", ["t-00.tar", "t-02.tar"])
def test_shard_in_manifest_must_exist_for_directories_and_globs(tmp_path, missing_name):
    write_range(tmp_path, range(30))
    (tmp_path / missing_name).unlink()
    with HttpServer(tmp_path) as server:
        for source in (tmp_path, f"{tmp_path}/*.tar", f"{server.url}/", f"{server.url}/t-*.tar"):
            with pytest.raises(ss.MissingShardError, match=f"{missing_name} is listed in"):
                read_labels(source)
    with pytest.raises(ss.MissingShardError):
        ss.write(tmp_path, tmp_path / "copy/t-%d.tar", workers=1)
    assert read_labels(f"{tmp_path}/t-*1.tar") == list(range(10, 20))
    (tmp_path / "t.manifest.json").unlink()
    ss.index(tmp_path, workers=1)
    assert len(read_labels(tmp_path)) == 20


def test_manifest_without_any_shard_makes_directory_incomplete(tmp_path):
    write_range(tmp_path, range(5), "a-%d.tar")
    write_range(tmp_path, range(5, 10), "b-%d.tar")
    (tmp_path / "b-0.tar").unlink()
    with pytest.raises(ss.MissingShardError, match=r"b-0\.tar"):
        read_labels(tmp_path)
    assert [error.kind for error in ss.verify(tmp_path, workers=1).faults] == ["incomplete"]
