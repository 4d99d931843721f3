import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamshard.errors import RankError
from streamshard.order.buffer import BufferPolicy
from streamshard.order.hashing import derive_seed, permute
from streamshard.order.partitioning import Blocks, Layout, Reader
from streamshard.order.progress import Progress
from streamshard.order.remainder import RemainderPartitioning, SourceSegment
from streamshard.order.sample_order import shuffle_blocks
from streamshard.order.tails import RankInventory, plan_step
from streamshard.pipeline.state_codec import decode_integers, encode_integers
from streamshard.tar.catalog import Catalog

seeds = st.integers(0, 2**64 - 1)
layouts = st.builds(Layout, st.integers(1, 5), st.integers(1, 4), st.integers(1, 9))
blocks = st.none() | st.builds(Blocks, st.integers(1, 5), st.integers(1, 6))


@given(seeds, st.integers(0, 20_000), st.integers(1, 9))
def test_orders_are_permutations(seed, size, length):
    assert np.array_equal(np.sort(shuffle_blocks(seed, size, length)(np.arange(size))), np.arange(size))


def test_large_permutations_scatter_adjacent_positions_uniformly():
    indices = np.array([permute(derive_seed(seed), 10**6, np.arange(100)) for seed in range(200)])
    for values in (indices, np.diff(indices) % 10**6, indices % 1000 * 1000):
        counts = np.histogram(values, 20, (0, 10**6))[0]
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 50


def test_seed_and_epoch_are_not_interchangeable():
    assert derive_seed(1, 0, "order") != derive_seed(0, 1, "order") != derive_seed(0, 1, "shuffle")


@given(st.integers(0, 300), layouts, blocks)
def test_partitioning_assigns_every_position_to_one_reader(total, layout, blocks):
    plan = RemainderPartitioning(total, layout, blocks, [])
    positions_by_reader = {
        reader: plan.compute_positions(reader, np.arange(plan.partitioning.count_samples(reader)))
        for reader in layout.iterate_readers()
    }
    assert sorted(np.concatenate(list(positions_by_reader.values()))) == list(range(total))
    counts_by_rank = [
        sum(len(positions) for reader, positions in positions_by_reader.items() if reader.rank == rank)
        for rank in range(layout.rank_count)
    ]
    assert max(counts_by_rank) - min(counts_by_rank) <= 1


@given(st.integers(0, 300), st.lists(layouts, min_size=2, max_size=4), blocks, st.randoms(use_true_random=False))
def test_later_layouts_read_exactly_the_remaining_positions(total, layouts, blocks, random):
    history, consumed = [], []
    for layout in layouts:
        plan, progress = RemainderPartitioning(total, layout, blocks, history), []
        for reader in layout.iterate_readers():
            count = plan.partitioning.count_samples(reader)
            ordinals = np.arange(count if layout is layouts[-1] else random.randint(0, count))
            is_pending = ordinals % 5 == (5 if layout is layouts[-1] else random.randint(0, 9))
            consumed += plan.compute_positions(reader, ordinals[~is_pending]).tolist()
            progress.append(Progress(0, {0: len(ordinals)}, ordinals[is_pending]))
        history.append(SourceSegment(layout, blocks, tuple(progress)))
    assert sorted(consumed) == list(range(total))


@given(st.lists(st.integers(-(2**63), 2**63 - 1)))
def test_integer_encoding_round_trips(ids):
    assert decode_integers(encode_integers(np.array(ids, np.int64))).tolist() == ids


def shuffle_items(buffer, items, chunk_size):
    output = []
    for start in range(0, len(items), chunk_size):
        buffer.add_slots(items[start : start + chunk_size])
        output += buffer.pop_slots(buffer.count_ready()).tolist()
    return output + buffer.pop_slots(len(buffer)).tolist()


@given(seeds, st.integers(1, 30), st.none() | st.integers(1, 30), st.integers(0, 80), st.integers(1, 20), st.data())
def test_buffer_order_is_independent_of_chunk_size_and_resumes(seed, size, initial, count, chunk_size, data):
    output = shuffle_items(BufferPolicy(seed, size, initial), np.arange(count), 1)
    assert sorted(output) == list(range(count))
    emitted_count = data.draw(st.integers(0, count))
    assert (
        shuffle_items(
            BufferPolicy(seed, size, initial, emitted_count),
            np.array(sorted(output[emitted_count:]), np.int64),
            chunk_size,
        )
        == output[emitted_count:]
    )


def test_large_buffer_order_is_independent_of_chunk_size():
    assert (
        shuffle_items(BufferPolicy(1, 40_000), np.arange(44_000), 50)[:4000]
        == shuffle_items(BufferPolicy(1, 40_000), np.arange(44_000), 999)[:4000]
    )


@given(
    st.lists(st.integers(0, 60), min_size=1, max_size=6), st.integers(2, 6), st.sampled_from(["exact", "drop", "pad"])
)
def test_plans_use_every_sample_once_in_equal_steps(counts, size, tail):
    rank_count, total = len(counts), sum(counts)
    ready = [max(count // size - 1, 0) for count in counts]
    uncollated = [count - batches * size for count, batches in zip(counts, ready)]
    consumed_count = step_count = 0
    while True:
        try:
            plan = plan_step(
                [RankInventory(ready_count, True, n, size) for ready_count, n in zip(ready, uncollated)],
                tail,
                step_count,
            )
        except RankError:
            assert (tail == "exact" and 0 in counts) or min(counts) < size
            return
        if plan.step_count == 0:
            break
        sizes = [size * (batches > 0) for batches in ready]
        ready = [max(batches - 1, 0) for batches in ready]
        for rank, local_count in plan.local_counts.items():
            sizes[rank], uncollated[rank] = local_count, uncollated[rank] - local_count
        for transfer in (transfer for transfer in plan.transfers if not transfer.is_padding):
            sizes[transfer.target] += transfer.sample_count or size
            ready[transfer.source] -= not transfer.sample_count
            uncollated[transfer.source] -= transfer.sample_count
        assert min(ready + uncollated) >= 0 and max(sizes) <= size
        assert min(sizes) >= {"exact": 1, "drop": size, "pad": 0}[tail]
        consumed_count, step_count = consumed_count + sum(sizes), step_count + 1
        if plan.is_last:
            break
    assert step_count == (total // (size * rank_count) if tail == "drop" else -(-total // (size * rank_count)))
    assert consumed_count == (step_count * size * rank_count if tail == "drop" else total)


def test_planning_for_ten_billion_samples_takes_little_memory():
    tracemalloc.start()
    catalog = Catalog(["shard"] * 10**6, np.full(10**6, 10_000), np.full(10**6, 10**9), np.zeros(10**6, np.uint64))
    layout = Layout(4096, 8, 256)
    plan = RemainderPartitioning(
        catalog.total, layout, None, [SourceSegment(Layout(1000, 4, 64), None, (), (640, 640))]
    )
    samples = shuffle_blocks(7, catalog.total, 1)(plan.compute_positions(Reader(4095, 7), np.arange(4096)))
    shards, ordinals = catalog.locate(samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.partitioning.total == 10**10 - 640_000 and len(set(samples.tolist())) == 4096
    assert shards.mean() == pytest.approx(5e5, rel=0.05) and ordinals.max() < 10_000
    assert peak < 100e6


def test_buffer_accepts_large_slot_numbers():
    slots = np.arange(65_000, 66_000)
    assert shuffle_items(BufferPolicy(1, 100), slots, 70) == [
        65_000 + n for n in shuffle_items(BufferPolicy(1, 100), np.arange(1000), 70)
    ]
