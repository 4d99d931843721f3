"""Shuffled epochs through two workers, from nginx and from MinIO's S3 on loopback. The servers share the cores.

litdata reads object stores, but not plain HTTP. webdataset and curl get presigned URLs of the S3 objects.
"""

from dataclasses import replace
from functools import partial

from tools.bench.baselines import time_curl
from tools.bench.contenders import Workload, create_entry
from tools.bench.data import ARRAYS, IMAGES, SMALL, ZIPPED, ZIPPED_IMAGES
from tools.bench.rows import FASTEST_PEER, Entry, Row, Target

LATENCY_SECONDS = 0.03
_WORKLOADS = [("Small, decoded", SMALL, True), ("Image as bytes", IMAGES, False), ("Array, decoded", ARRAYS, True)]


def _create_row(name, data, server, decode):
    # An S3 server would store each hard-linked copy separately.
    workload = Workload(data if server == "http" else data.with_copies(1), 2, decode, shuffle=True)
    indexed = create_entry("streamshard", workload, server=server)
    unindexed = create_entry("streamshard bare", workload, server=server)
    entries = [indexed, unindexed, create_entry("webdataset", workload, server=server)]
    if server == "s3":
        entries.append(create_entry("litdata windows" if data is SMALL else "litdata", workload, server=server))
    entries.append(Entry("curl", time_curl, workload.data, imports=(), server=server))
    targets = []
    for contender in (indexed, unindexed):
        targets += [Target(contender.name, FASTEST_PEER, 2), Target(contender.name, "curl", 0.8, alternative=True)]
    if server == "http":
        latency_baselines = [(indexed.name, indexed), (unindexed.name, unindexed)]
    else:
        # The proxy that adds the latency takes CPU too, so the baseline also passes through it.
        proxied = replace(indexed, name=f"{indexed.name} proxied", latency=0)
        entries.append(proxied)
        latency_baselines = [(indexed.name, proxied)]
    for contender_name, baseline in latency_baselines:
        delayed = replace(baseline, name=f"{contender_name} +30 ms", latency=LATENCY_SECONDS)
        entries.append(delayed)
        targets.append(Target(delayed.name, baseline.name, 0.8))
    if server == "s3" and data is SMALL:
        range_count = workload.worker_count * workload.batch_size // data.shard_count
        entries.append(
            Entry(
                "curl in ranges", partial(time_curl, range_count=range_count), workload.data, imports=(), server=server
            )
        )
        entries.append(replace(create_entry("streamshard", workload), name="streamshard local"))
    return Row(f"{name}, {server.upper()}", entries, targets)


def _create_compressed_row(name, data, decode):
    workload = Workload(data, 2, decode, shuffle=True)
    entries = [
        create_entry("streamshard", workload, server="http", form="gz"),
        create_entry("webdataset", workload, server="http", form="pax-gz"),
    ]
    return Row(f"{name}, .tar.gz, HTTP", entries, [Target("streamshard", "webdataset", 3)])


ROWS = [
    *(_create_row(name, data, "http", decode) for name, data, decode in _WORKLOADS),
    _create_compressed_row("Small, decoded", ZIPPED, True),
    _create_compressed_row("Image as bytes", ZIPPED_IMAGES.with_copies(16), False),
    *(_create_row(name, data, "s3", decode) for name, data, decode in _WORKLOADS),
]
