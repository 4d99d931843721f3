"""Members that exceed a limit, and machines that lack memory, disk space or permissions.

Each case runs in a subprocess. The limits of tar files and brace patterns are tested in tests/tar/test_limits.py.
"""

import ctypes
import errno
import gzip
import io
import os
import resource
import shutil
import struct
import sys
import tempfile
import traceback
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest

import streamshard as ss
from streamshard.codecs import deflate
from tests.codecs.photographs import encode_image, load_photograph
from tests.ranks import FORKSERVER_CONTEXT
from tests.shards import collect_labels, write_shards
from tests.tar.helpers import EXHAUSTIVE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

NOBODY = 65534
CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000


def _run_child(function, args, pipe):
    try:
        function(*args)
        pipe.send((None, None))
    except pytest.skip.Exception as reason:
        pipe.send((str(reason), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def run_in_subprocess(function, *args):
    receiver, sender = FORKSERVER_CONTEXT.Pipe(duplex=False)
    process = FORKSERVER_CONTEXT.Process(target=_run_child, args=(function, args, sender))
    process.start()
    sender.close()
    try:
        assert receiver.poll(60), "the subprocess did not finish within 60 s"
        skip_reason, error = receiver.recv()
        process.join(20)
    finally:
        process.kill()
    assert error is None, error
    if skip_reason:
        pytest.skip(skip_reason)


def limit_resources(megabytes, seconds=20):
    """Limit this process to `megabytes` of additional address space, and `seconds` of CPU time."""
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (megabytes << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))


def mount_tmpfs(directory, size):
    """Mount a tmpfs of `size` bytes on `directory`, visible only to this process and its children."""
    libc = ctypes.CDLL(None, use_errno=True)
    if (
        libc.unshare(CLONE_NEWNS)
        or libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None)
        or libc.mount(b"tmpfs", os.fsencode(directory), b"tmpfs", ctypes.c_ulong(0), f"size={size}".encode())
    ):
        pytest.skip(f"needs a private mount namespace: {os.strerror(ctypes.get_errno())}")
    assert shutil.disk_usage(directory).total == size


def create_npy_prefix(length):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", length)


def create_huge_npy():
    text = b"{'descr': '<f8', 'fortran_order': False, 'shape': (1000000, 1000000)}\n"
    return create_npy_prefix(len(text)) + text


def create_huge_npz():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", create_huge_npy())
        archive.filelist[0].file_size = 1 << 40
    return file.getvalue()


def create_huge_image(image_format, side):
    data = bytearray(encode_image(load_photograph(16, 16), image_format))
    if image_format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    else:
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


def check_rejected(directory, megabytes, cases):
    warnings.simplefilter("ignore")
    for index, (field, data, _) in enumerate(cases):
        with ss.TarWriter(f"{directory}/{index}.tar", encoder=False) as writer:
            writer.write({"__key__": "bomb", field: data})
    limit_resources(megabytes)
    for index, (_, _, message) in enumerate(cases):
        for handler in ("rgb", ss.ImageDecoder(8)) if "pixels" in message else ("rgb",):
            with pytest.raises(ss.DecodingError, match=message) as caught:
                list(ss.WebDataset(f"{directory}/{index}.tar").decode(handler))
            assert f"{index}.tar" in str(caught.value) and "bomb" in str(caught.value)


def test_headers_over_a_limit_are_rejected_with_little_memory(tmp_path):
    cases = [
        ("npy", create_npy_prefix(2**32 - 1) + b" " * 1000, "65,536"),
        ("npy", create_npy_prefix(4 << 20) + b"(" * (4 << 20), "65,536"),
        ("npy", create_huge_npy(), "8,000,000,000,"),
        ("npz", create_huge_npz(), "limit of 1,073,741,824 bytes"),
    ]
    for image_format in ("JPEG", "PNG"):
        cases += [
            (image_format.lower(), create_huge_image(image_format, side), "175,000,000 pixels")
            for side in (13_300, 60_000)
        ]
    run_in_subprocess(check_rejected, tmp_path, 150, cases)


def check_decompression_limit(directory, bomb):
    if not EXHAUSTIVE:  # Filling a gigabyte takes seconds.
        deflate.MAX_DECOMPRESSED_BYTES = 64 << 20
    limit = deflate.MAX_DECOMPRESSED_BYTES
    check_rejected(directory, (limit >> 20) * 5 // 4 + 150, [("bin.gz", bomb, f"limit of {limit:,} bytes")])


def test_16_gb_gzip_member_is_rejected_at_the_limit(tmp_path):
    run_in_subprocess(check_decompression_limit, tmp_path, gzip.compress(bytes(16 << 20)) * 1024)


def check_worker_memory_error(urls):
    def allocate_too_much(sample):
        return {"cls": sample["cls"], "size": len(bytearray(1 << 30 if sample["cls"] == 300 else 1))}

    dataset = ss.WebDataset(urls).decode().map(allocate_too_much)
    settings = {
        "worker_init_fn": lambda _: limit_resources(200),
        "multiprocessing_context": "fork",
        "persistent_workers": True,
    }
    actual_labels = []
    with pytest.raises(MemoryError):
        for batch in ss.WebLoader(dataset, 10, num_workers=2, **settings):
            actual_labels += batch["cls"].tolist()
    assert actual_labels == list(range(300))
    assert psutil.Process().children() == []


def test_worker_memory_error_is_raised_after_the_preceding_batches(indexed):
    run_in_subprocess(check_worker_memory_error, indexed)


def check_small_dev_shm(directory):
    def add_large_array(sample):
        return sample["cls"], np.full(20 << 20, sample["cls"], np.uint8)

    dataset = ss.WebDataset(write_shards(directory, [8])).decode().map(add_large_array)
    mount_tmpfs("/dev/shm", 64 << 20)
    batches = list(ss.WebLoader(dataset, 4, num_workers=2, multiprocessing_context="fork"))
    assert [batch_labels.tolist() for batch_labels, _ in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    for batch_labels, values in batches:
        assert values.nbytes > 64 << 20
        assert values.numpy().min(1).tolist() == values.numpy().max(1).tolist() == batch_labels.tolist()
    assert os.listdir("/dev/shm") == []


def test_batches_larger_than_a_dev_shm_of_64_mb(tmp_path):
    run_in_subprocess(check_small_dev_shm, tmp_path)


def check_full_disk(directory):
    def create_large_sample(n):
        return {"__key__": str(n), "bin": bytes(100_000)}

    def write_with_shard_writer(pattern):
        with ss.ShardWriter(pattern) as writer:
            for n in range(40):
                writer.write(create_large_sample(n))

    def write_with_task(pattern):
        ss.write(ss.FunctionSource(create_large_sample, range(40)), pattern, workers=1)

    def write_with_separate_work_directory(pattern):
        ss.write(ss.FunctionSource(create_large_sample, range(40)), pattern, workers=1, work_dir=directory)

    (disk := directory / "disk").mkdir()
    mount_tmpfs(disk, 1 << 20)
    for write in (write_with_shard_writer, write_with_task, write_with_separate_work_directory):
        with pytest.raises(OSError) as caught:
            write(f"{disk}/%d.tar")
        assert caught.value.errno == errno.ENOSPC
        assert os.listdir(disk) == [] and os.listdir(directory) == ["disk"]


def test_full_disk_raises_and_leaves_no_file(tmp_path):
    run_in_subprocess(check_full_disk, tmp_path)


def check_read_only_directory(directory):
    def check_commands(name):
        data, indexes = directory / "data", directory / "open" / name
        settings = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
        assert (
            collect_labels(ss.WebDataset(data))
            == collect_labels(ss.WebLoader(ss.WebDataset(data), **settings))
            == list(range(7))
        )
        assert not ss.index(data, index_dir=indexes, workers=1).faults
        dataset = ss.WebDataset(data, index_dir=indexes)
        loader = ss.WebLoader(dataset, **settings)
        assert len(loader) == 7 and collect_labels(dataset) == collect_labels(loader) == list(range(7))
        assert not ss.verify(data, workers=1).faults

    write_shards(directory / "data", [3, 4], indexed=False)
    (directory / "open").mkdir()
    for name, mode in ((".", 0o755), ("open", 0o777), ("data", 0o555)):
        (directory / name).chmod(mode)
    if os.getuid() == 0:
        check_commands("root")  # Imports the required modules while Python's files are still readable.
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    with pytest.raises(PermissionError):
        (directory / "data" / "probe").touch()
    check_commands("user")
    with pytest.raises(OSError, match="Pass --index-dir"):
        ss.index(directory / "data", workers=1)


def test_read_only_data_directory():
    with tempfile.TemporaryDirectory() as directory:  # Only its owner can access tmp_path.
        run_in_subprocess(check_read_only_directory, Path(directory))
