import random
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import numpy as np

import streamshard as ss
from streamshard.order.partitioning import Layout, Partitioning, Reader
from streamshard.order.sample_order import choose_blocks
from streamshard.sources.reading import ReadSettings
from streamshard.tar.catalog import Catalog
from tests.ranks import FORKSERVER_CONTEXT
from tests.shards import write_shards


def partition(total, size, layout, members=0):
    catalog = Catalog(
        ["s3://b/a.tar"], np.array([total]), np.array([total * size]), remote=True, max_member_count=members
    )
    return Partitioning(total, layout, choose_blocks(catalog, total, layout, is_shuffled=True, has_buffer=False))


def test_any_partition_gives_diverse_batches_and_two_windows_fit_readahead():
    rng, long = random.Random(0), 0
    for _ in range(300):
        size = rng.choice([3000, 20_000, 100_000, 260_000])
        layout = Layout(rng.randint(1, 3), rng.randint(1, 3), rng.choice([32, 64, 256]))
        share = int(10 ** rng.uniform(7, 9)) // size
        partitioning = partition(share * layout.rank_count * layout.worker_count + rng.randrange(50), size, layout)
        reader, length = (
            Reader(rng.randrange(layout.rank_count), rng.randrange(layout.worker_count)),
            partitioning.blocks.length,
        )
        if length > 1:
            long += 1
            assert 2 * partitioning.compute_window_size(reader) * size <= ReadSettings().readahead
            count = min(partitioning.count_samples(reader) // layout.batch_size, 40) * layout.batch_size
            blocks = (
                partitioning.compute_positions(reader, partitioning.compute_slots(reader, np.arange(count))) // length
            )
            distinct = [len(set(batch)) for batch in blocks.reshape(-1, layout.batch_size).tolist()]
            assert np.mean(distinct) >= 0.95 * layout.batch_size
    assert long > 200


def test_large_datasets_are_read_in_long_ranges():
    for size, batch, least in ((3000, 256, 380_000), (100_000, 64, 1_500_000), (100_000, 1, 2_000_000)):
        assert partition(10**9, size, Layout(8, 4, batch)).blocks.length * size >= least


def batches_and_peak(url, readahead):
    dataset = ss.WebDataset(url, readahead=readahead).shuffle(10).batched(64)
    list(islice(ss.WebDataset(url, readahead=1 << 20), 1))  # The first use imports the HTTP client.
    tracemalloc.start()
    return sum(1 for _ in dataset), tracemalloc.get_traced_memory()[1]


def test_small_samples_are_read_in_long_ranges_and_still_fit_the_read_ahead(tmp_path, tmp_server):
    def make(n):
        return {"__key__": f"{n:06d}", "cls": n, "json": {"n": n}, "txt": "x" * 450}

    write_shards(tmp_path, [30_000], sample_factory=make)
    readahead = 12 << 20
    with ProcessPoolExecutor(1, FORKSERVER_CONTEXT) as pool:  # In this process, the server's memory would count too.
        count, peak = pool.submit(batches_and_peak, f"{tmp_server.url}/part-000.tar", readahead).result()
    ranges = [request.sent for request in tmp_server.requests if request.path.endswith(".tar")]
    assert count == 469 and np.median(ranges) > readahead / 2 / 64 * 2
    assert peak < 1.5 * readahead


def test_block_length_follows_memory_size_and_caps_member_count():
    def length(size, members):
        return partition(10**9, size, Layout(8, 4, 256), members).blocks.length

    assert [length(3072, 0), length(3072, 3), length(22_000, 2), length(22_000, 40)] == [128, 341, 18, 20]
