import json
import shlex
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streamshard import ShardError, WebDataset
from streamshard.tasks.function import FunctionSource
from streamshard.tasks.index import index
from streamshard.tasks.shards import ShardSource
from streamshard.tasks.verify import verify
from streamshard.tasks.write import write
from tests.servers import HttpServer, S3Server
from tests.tasks.data import (
    create_files,
    create_sample,
    create_tar,
    list_shards,
    read_directory,
    read_samples,
    write_numbered,
)


@pytest.mark.parametrize("name", ["t-%d.tar", "t-%d.tar.gz"])
def test_output_depends_on_seed_but_not_on_workers(tmp_path, name):
    write_numbered(tmp_path / "one" / name, 500)
    write_numbered(tmp_path / "three" / name, 500, workers=3)
    with ThreadPoolExecutor(2) as threads:
        write_numbered(tmp_path / "threads" / name, 500, executor=threads)
    write(FunctionSource(create_sample, iter(range(500))), tmp_path / "unsized" / name, max_count=30, workers=1)
    write_numbered(tmp_path / "other" / name, 500, seed=-1)
    assert all(
        read_directory(tmp_path / "one") == read_directory(tmp_path / variant)
        for variant in ("three", "threads", "unsized")
    )
    one, other = read_samples(tmp_path / "one"), read_samples(tmp_path / "other")
    assert one == other and list(one) != list(other) and sorted(one) == [f"{n:05d}" for n in range(500)]


def test_max_size_limits_shards_except_for_one_larger_sample(tmp_path):
    def make(number):
        return {"__key__": "k" * (number * 3) + str(number), "bin": bytes(50_000 if number == 7 else number * 37)}

    write(FunctionSource(make, range(60)), tmp_path / "t-%02d.tar", max_size=20_000, shuffle=False, workers=1)
    sizes = [(path.stat().st_size, len(read_samples(path))) for path in list_shards(tmp_path)]
    assert [count for size, count in sizes if size > 20_000] == [1]
    assert min(size for size, _ in sizes[2:-1]) > 20_000 - 4096
    assert list(read_samples(tmp_path)) == [make(number)["__key__"] for number in range(60)]


def test_function_may_return_none_or_several_samples_without_keys(tmp_path):
    def make(number):
        return None if number == 0 else {"cls": 1} if number == 1 else ({"cls": part} for part in range(number))

    result = write(FunctionSource(make, [0, 1, 2]), tmp_path / "t-%d.tar", shuffle=False, workers=2)
    assert list(read_samples(tmp_path)) == ["000000001", "000000002_000000", "000000002_000001"]
    assert (result.samples, result.skipped) == (3, 1)


def test_existing_shards_require_overwrite_which_removes_all_of_them(tmp_path):
    write(create_files(tmp_path / "in", ["a/1.jpg", "b/2.jpg"]), tmp_path / "out/t-%02d.tar", max_count=1, workers=1)
    create_files(tmp_path / "out", ["t-000007.tar", "t-val-00.tar"])
    before = read_directory(tmp_path / "out")
    with pytest.raises(FileExistsError, match="3 shards"):
        write_numbered(tmp_path / "out/t-%02d.tar", 10)
    with pytest.raises(ZeroDivisionError):
        write(FunctionSource(lambda n: {"cls": 1 // n}, [1, 0]), tmp_path / "out/t-%02d.tar", overwrite=True, workers=2)
    assert read_directory(tmp_path / "out") == before
    write_numbered(tmp_path / "out/t-%02d.tar", 10, overwrite=True)
    write_numbered(tmp_path / "fresh/t-%02d.tar", 10)
    assert read_directory(tmp_path / "out") == {**read_directory(tmp_path / "fresh"), "t-val-00.tar": b"t-val-00.tar"}


def test_global_shuffle_uses_bounded_memory(tmp_path):
    source = FunctionSource(lambda n: {"__key__": f"{n:05d}", "bin": bytes(120_000)}, range(3000))
    write(source, tmp_path / "in/t-%d.tar.gz", max_count=3000, shuffle=False, workers=1)

    tracemalloc.start()
    write(tmp_path / "in", tmp_path / "out/t-%d.tar.zst", max_count=3000, workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    order = np.array([int(sample["__key__"]) for sample in WebDataset(tmp_path / "out")])
    assert peak < 200e6  # The one shard has 360 MB.
    assert sorted(order) == list(range(3000))
    assert abs(np.corrcoef(order, np.arange(3000))[0, 1]) < 0.06
    assert abs(np.abs(np.diff(order)).mean() / 1000 - 1) < 0.05


def test_large_samples_after_small_ones_use_bounded_memory(tmp_path):
    source = FunctionSource(lambda _: ({"bin": bytes(1 if n < 2000 else 1_200_000)} for n in range(2300)), [0])

    tracemalloc.start()
    written = write(source, tmp_path / "t-%d.tar.zst", workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert written.samples == 2300 and peak < 200e6  # The data is 360 MB.


def test_local_pipe_and_http_sources_merge_to_identical_output(tmp_path):
    write_numbered(tmp_path / "direct/t-%d.tar", seed=5)
    write_numbered(tmp_path / "in/t-%d.tar", shuffle=False)
    (tmp_path / "in/t-1.tar.ssidx").unlink()
    with HttpServer(tmp_path / "in") as server:
        piped = f"pipe:gzip < {shlex.quote(str(tmp_path))}/in/t-2.tar"
        sources = [f"{server.url}/t-{{0..1}}.tar", piped, tmp_path / "in/t-3.tar"]
        write(sources, tmp_path / "out/t-%d.tar", max_count=30, seed=5, workers=2)
    assert read_directory(tmp_path / "out") == read_directory(tmp_path / "direct")


def test_filters_select_samples_and_fields(tmp_path):
    write_numbered(tmp_path / "in/t-%d.tar", 20)
    create_tar(tmp_path / "in/other.tar", {"x.cls": b"2", "x.json": b'{"even": true}'})
    source = ShardSource(tmp_path / "in", require=["txt"], where={"cls": [2, 3], "json.even": True}, drop=["json"])
    assert write(source, tmp_path / "out/t-%d.tar", workers=1).skipped == 19
    assert read_samples(tmp_path / "out") == {f"{n:05d}": {"cls": b"2", "txt": b"text %d" % n} for n in (2, 12)}


def test_duplicate_keys_are_rejected_unless_rekeyed(tmp_path):
    shards = [create_tar(tmp_path / f"{text}.tar", {"0.txt": text.encode()}) for text in "ab"]
    with pytest.raises(ValueError, match=r"key '0'.*--rekey"):
        write(shards, tmp_path / "out/t-%d.tar", workers=1)
    write(ShardSource(shards, rekey=True), tmp_path / "out/t-%d.tar", workers=1)
    assert sorted(sample["txt"] for sample in read_samples(tmp_path / "out").values()) == [b"a", b"b"]


def test_class_names_are_copied_and_must_match(tmp_path):
    for name, files in (("one", ["a/1.jpg", "b/1.jpg"]), ("two", ["b/2.jpg", "c/2.jpg"])):
        write(create_files(tmp_path / f"{name}-files", files), tmp_path / name / "t-%d.tar", workers=1)
    write(tmp_path / "one", tmp_path / "out/u-%d.tar", workers=1)
    assert json.loads((tmp_path / "out/u.classes.json").read_text()) == ["a", "b"]
    with pytest.raises(ValueError, match="number their classes differently"):
        write([tmp_path / "one", tmp_path / "two"], tmp_path / "out/v-%d.tar", workers=1)


def test_source_cannot_be_target_and_damaged_source_is_rejected(tmp_path):
    write_numbered(tmp_path / "in/t-%d.tar")
    (tmp_path / "alias").symlink_to("in")
    with pytest.raises(ValueError, match="both a source and a target"):
        write(tmp_path / "alias", tmp_path / "in/t-%d.tar", overwrite=True, workers=1)
    path = tmp_path / "in/t-0.tar"
    path.write_bytes(path.read_bytes().replace(b"text", b"test", 1))
    with pytest.raises(ShardError, match=r"t-0\.tar.*checksum"):
        write(tmp_path / "in", tmp_path / "out/t-%d.tar", workers=1)
    assert read_directory(tmp_path / "out") == {}


def test_http_and_pipe_targets_get_identical_shards(tmp_path):
    write_numbered(tmp_path / "local/t-%d.tar")
    local = read_directory(tmp_path / "local")
    for name in ("served", "piped"):
        (tmp_path / name).mkdir()
    with HttpServer(tmp_path / "served") as server:
        write_numbered(f"{server.url}/t-%d.tar", 200)
        with pytest.raises(FileExistsError):
            write_numbered(f"{server.url}/t-%d.tar")
        write_numbered(f"{server.url}/t-%d.tar", overwrite=True)
    write_numbered(f"pipe:cat > {shlex.quote(str(tmp_path))}/piped/t-%d.tar")
    assert read_directory(tmp_path / "served") == local
    assert read_directory(tmp_path / "piped") == {name: data for name, data in local.items() if name.endswith(".tar")}


def test_memory_url_is_written_in_calling_process(tmp_path):
    write_numbered(f"memory://{tmp_path.name}/t-%d.tar", workers=2)
    report = verify(f"memory://{tmp_path.name}/", workers=1)
    assert (report.samples, report.checksummed, report.faults) == (100, 4, [])


def test_s3_write_index_and_verify_with_remote_work_directory(tmp_path):
    table = "txt,cls\na,1\nb,2\nc,3\n"
    write(create_files(tmp_path, {"t.csv": table}) / "t.csv", tmp_path / "local/t-%d.tar", max_count=2, workers=1)
    with S3Server() as s3, ThreadPoolExecutor(2) as threads:
        options = {"storage_options": s3.options, "executor": threads}
        source = s3.put("t.csv", table.encode())
        write(source, f"{s3.url}/d/t-%d.tar", max_count=1, **options)
        write(source, f"{s3.url}/d/t-%d.tar", max_count=2, overwrite=True, **options)
        s3.client.delete_object(Bucket=s3.bucket, Key="d/t-1.tar.ssidx")
        assert not index(f"{s3.url}/d/", **options).faults and not verify(f"{s3.url}/d/", **options).faults
        keys = [entry["Key"] for entry in s3.client.list_objects_v2(Bucket=s3.bucket, Prefix="d/")["Contents"]]
        stored = {key[2:]: s3.client.get_object(Bucket=s3.bucket, Key=key)["Body"].read() for key in keys}
    assert stored == read_directory(tmp_path / "local")
