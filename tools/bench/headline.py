"""The most common workloads, compared with the fastest peers."""

from functools import partial

from tools.bench.baselines import read_with_checked_pread, read_with_pread, run_minimal_loader, time_jpeg_decoding
from tools.bench.consumer import time_epoch
from tools.bench.contenders import Workload, create_entry
from tools.bench.data import ARRAYS, IMAGES, PHOTOS, SMALL
from tools.bench.rows import FASTEST_PEER, Entry, Row, Target


def _create_row(name, workload, contenders, *targets, extra=()):
    return Row(
        name, [*(create_entry(contender, workload) for contender in contenders.split(", ")), *extra], list(targets)
    )


def _create_bytes_row(name, data):
    baselines = {"pread": read_with_pread, "checked pread": read_with_checked_pread}
    return _create_row(
        name,
        Workload(data),
        "streamshard, streamshard bare, streamshard PAX, webdataset, spdl, spdl mmap",
        Target("streamshard", FASTEST_PEER, 1),
        Target("streamshard", "pread", 0.85),
        Target("streamshard", "checked pread"),
        Target("checked pread", "pread"),
        Target("streamshard bare", FASTEST_PEER, 1),
        extra=[Entry(name, partial(time_epoch, read), data, "bare", ("xxhash",)) for name, read in baselines.items()],
    )


def _create_minimal_loader_entry(workload):
    return Entry("least loader", partial(time_epoch, partial(run_minimal_loader, workload)), workload.data, "bare")


ROWS = [
    _create_row(
        "Small, bare tar, one process",
        Workload(SMALL),
        "streamshard bare, streamshard PAX, webdataset, spdl, spdl mmap, spdl mmap PAX",
        Target("streamshard bare", FASTEST_PEER, 2),
        Target("streamshard PAX", "spdl mmap PAX", 2),
        Target("streamshard bare", "webdataset", 70),
        Target("streamshard PAX", "webdataset"),
    ),
    _create_row(
        "Small, indexed, shuffled, one process",
        Workload(SMALL, shuffle=True),
        "streamshard, webdataset, litdata, litdata windows",
        Target("streamshard", FASTEST_PEER, 2),
        Target("streamshard", "webdataset", 85),
    ),
    _create_row(
        "Small, decoded, two workers",
        Workload(SMALL, 2, decode=True),
        "streamshard, webdataset, spdl mmap, litdata windows",
        Target("streamshard", FASTEST_PEER, 2),
        Target("streamshard", "webdataset", 21),
    ),
    _create_row(
        "Array, decoded, two workers",
        Workload(ARRAYS, 2, decode=True),
        "streamshard, webdataset, spdl mmap, litdata, dali",
        Target("streamshard", FASTEST_PEER, 2),
        Target("streamshard", "webdataset", 8),
        Target("streamshard", "least loader"),
        extra=[_create_minimal_loader_entry(Workload(ARRAYS, 2, decode=True))],
    ),
    _create_row(
        "Image to 224 by 224, two workers",
        Workload(PHOTOS, 2, decode=True),
        "streamshard, webdataset, litdata, dali",
        Target("streamshard", FASTEST_PEER, 1.5),
        Target("streamshard", "litdata", 2),
        Target("streamshard", "webdataset"),
        Target("streamshard", "decoder and resize"),
        Target("decoder and resize", "litdata"),
        Target("decoder alone", "litdata"),
        extra=[
            Entry("decoder alone", time_jpeg_decoding, PHOTOS),
            Entry("decoder and resize", partial(time_jpeg_decoding, resized=True), PHOTOS),
        ],
    ),
    _create_row(
        "Image as bytes, two workers",
        Workload(IMAGES, 2),
        "streamshard, webdataset, litdata, dali, dali unmapped",
        Target("streamshard", FASTEST_PEER, 1),
        Target("streamshard", "dali unmapped"),
        Target("streamshard", "least loader"),
        extra=[_create_minimal_loader_entry(Workload(IMAGES, 2))],
    ),
    _create_bytes_row("Image as bytes, one process", IMAGES.with_copies(15)),
    _create_bytes_row("Array as bytes, one process", ARRAYS.with_copies(14)),
]
