"""The transfer of batches from workers, statistics, and cleanup after errors."""

import _thread
import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from operator import methodcaller

import numpy as np
import psutil
import pytest
import torch

import streamshard as ss
from streamshard.executors import forks
from streamshard.storage.local import LocalBlob
from tests.ranks import FORKSERVER_CONTEXT
from tests.shards import collect_batches, flatten, get_labels, write_shards


@pytest.fixture(scope="module")
def array_urls(tmp_path_factory):
    def create_array_sample(n):
        return {"__key__": f"{n}", "cls": n, "npy": np.full((100, 200), n, np.float32), "bin": bytes([n]) * 70_000}

    return write_shards(tmp_path_factory.mktemp("arrays"), [60, 60, 80], sample_factory=create_array_sample)


def create_array_loader(urls, **options):
    return ss.WebLoader(
        ss.WebDataset(urls).shuffle(10).decode().to_tuple("cls", "npy", "bin"), 4, num_workers=2, **options
    )


def is_intact(batch):
    labels, values, blobs = batch
    return bool((values == labels[:, None, None]).all()) and list(blobs) == [bytes([n]) * 70_000 for n in labels]


def list_workers():
    return [child for child in psutil.Process().children() if "pt_data_worker" in child.name()]


@pytest.mark.parametrize("persistent", [False, True])
def test_retained_batches_are_never_overwritten(array_urls, persistent):
    with create_array_loader(array_urls, persistent_workers=persistent) as loader:
        retained = list(loader)
        views = [(int(labels[1]), values[1, 5:7].numpy()) for labels, values, _ in loader]
        assert all(map(is_intact, loader))
    assert len(retained) == 50 and all(map(is_intact, retained))
    assert all((view == label).all() for label, view in views)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no anonymous files")
def test_batches_use_shared_memory_without_memfd_create(array_urls, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    batch = next(iter(create_array_loader(array_urls)))
    shared_ranges = [
        region.addr.split("-") for region in psutil.Process().memory_maps(False) if "streamshard" in region.path
    ]
    assert any(int(start, 16) <= batch[1].data_ptr() < int(end, 16) for start, end in shared_ranges)


def test_batches_can_be_changed_in_place(array_urls):
    for dataset in (ss.WebDataset(array_urls).decode(), ss.WebDataset(array_urls).decode().batched(4)):
        for batch in ss.WebLoader(dataset, None, num_workers=2):
            batch["npy"] += 1
            assert batch["npy"].flatten()[0] == torch.as_tensor(batch["cls"]).flatten()[0] + 1


def read_with_limited_address_space(urls, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (4 << 30), -1))
    pipe.send([is_intact(batch) for batch in create_array_loader(urls, multiprocessing_context="fork")])


def test_batches_use_the_pipe_without_shared_memory(array_urls):
    receiver, sender = FORKSERVER_CONTEXT.Pipe(duplex=False)
    process = FORKSERVER_CONTEXT.Process(target=read_with_limited_address_space, args=(array_urls, sender))
    process.start()
    sender.close()
    assert receiver.recv() == [True] * 50
    process.join()


def test_batches_use_no_space_in_dev_shm(array_urls):
    def get_dev_shm_size(process):
        return sum(region.size for region in process.memory_maps() if region.path.startswith("/dev/shm"))

    before = get_dev_shm_size(psutil.Process())
    batches = iter(create_array_loader(array_urls))
    retained = [next(batches) for _ in range(20)]
    assert (
        max(map(get_dev_shm_size, [psutil.Process(), *list_workers()]))
        < before + (1 << 20)
        < sum(b[1].nbytes for b in retained) + before
    )


def test_worker_error_keeps_its_type_and_position(indexed):
    def check(sample):
        return {"cls": 1 // (sample["cls"] - 100)} and sample

    actual_labels = []
    with pytest.raises(ZeroDivisionError) as caught:
        for batch in ss.WebLoader(
            ss.WebDataset(indexed).decode().map(check), 10, num_workers=2, persistent_workers=True
        ):
            actual_labels += get_labels(batch)
    assert actual_labels == list(range(100))
    assert "in check" in str(caught.value.__cause__)
    assert list_workers() == []


def test_killed_worker_raises_and_the_next_iteration_works(indexed, tmp_path):
    def kill_worker_once(sample):
        if sample["cls"] == 300 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    with ss.WebLoader(
        ss.WebDataset(indexed).decode().map(kill_worker_once), 10, num_workers=2, persistent_workers=True
    ) as loader:
        with pytest.raises(RuntimeError, match=r"worker.*(killed|exited)"):
            collect_batches(loader)
        assert list_workers() == []
        assert flatten(collect_batches(loader)) == list(range(641))


def test_worker_exit_with_code_0_raises(indexed):
    loader = ss.WebLoader(ss.WebDataset(indexed).map(lambda _: os._exit(0)), 10, num_workers=2)
    with pytest.raises(RuntimeError, match=r"worker 0 .* exited unexpectedly, with code 0"):
        list(loader)
    assert list_workers() == []


def test_worker_start_and_pickling_errors_are_reported(indexed):
    with pytest.raises(KeyError, match="no such setting"):
        list(ss.WebLoader(ss.WebDataset(indexed), 10, num_workers=2, worker_init_fn=lambda _: {}["no such setting"]))
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        list(ss.WebLoader(ss.WebDataset(indexed).map(lambda sample: (n for n in sample)), None, num_workers=2))
    assert list_workers() == []


def test_timeout_limits_the_wait_for_a_batch(indexed):
    loader = ss.WebLoader(ss.WebDataset(indexed).map(lambda _: time.sleep(1) or 0), None, num_workers=1, timeout=0.2)
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader)
    assert list_workers() == []


@pytest.mark.parametrize("persistent", [False, True])
def test_blocked_workers_exit_an_abandoned_iteration_promptly(indexed, persistent):
    dataset = ss.WebDataset(indexed, resampled=True).decode().to_tuple("cls")
    loader = ss.WebLoader(dataset, 10, num_workers=2, prefetch_factor=100_000, persistent_workers=persistent)
    first_batches, processes = [], []
    for _ in range(2):
        loader.set_epoch(0)
        batches = iter(loader)
        first_batches.append([get_labels(next(batches)) for _ in range(5)])
        processes += multiprocessing.active_children()
        time.sleep(0.3)
        batches.close()
    loader.close()
    assert first_batches[0] == first_batches[1]
    assert {process.exitcode for process in processes if process.daemon} == {0}  # None had to be terminated.


INFINITE_JOB = """
import sys, time, streamshard as ss
loader = ss.WebLoader(ss.WebDataset(sys.argv[1:], resampled=True), 4, num_workers=2, persistent_workers=True)
for step, _ in enumerate(loader):
    if step == 5:
        print("running", flush=True)
"""


@pytest.mark.parametrize("interruption", ["ctrl-c", "kill"])
def test_interrupted_job_leaves_no_process_or_file(array_urls, tmp_path, interruption):
    command, environment = [sys.executable, "-c", INFINITE_JOB, *array_urls], {**os.environ, "TMPDIR": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, env=environment, start_new_session=True, text=True) as job:
        assert job.stdout.readline() == "running\n"
        processes = psutil.Process(job.pid).children()
        dev_shm_paths = [
            region.path for p in processes for region in p.memory_maps() if region.path.startswith("/dev/shm")
        ]
        if interruption == "ctrl-c":
            os.killpg(job.pid, signal.SIGINT)
        else:
            job.kill()
        errors = job.communicate(timeout=30)[1]
    assert interruption == "kill" or errors.rstrip().endswith("KeyboardInterrupt")
    assert len(processes) == 2
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(processes, timeout=0.5)[1])
    assert not any(map(os.path.exists, dev_shm_paths))
    assert [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")] == []


@pytest.mark.parametrize("resource_type", ["batch", "shard"])
def test_ctrl_c_is_not_lost_in_finalizers(array_urls, resource_type):
    batches = iter(create_array_loader(array_urls))
    references = [next(batches) if resource_type == "batch" else LocalBlob(array_urls[0])]
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        # No Python code runs between the two, so the signal is still pending when the finalizers start.
        list(map(methodcaller("__call__"), [_thread.interrupt_main, references.clear]))
    batches.close()


def test_ctrl_c_is_not_lost_while_workers_are_forked(array_urls):
    script = """if True:
        import multiprocessing, os, signal, sys, streamshard as ss

        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        try:
            next(iter(ss.WebLoader(ss.WebDataset(sys.argv[1:]), 4, num_workers=2, multiprocessing_context="fork")))
        except KeyboardInterrupt:
            print("interrupted", multiprocessing.active_children())
    """
    assert subprocess.check_output([sys.executable, "-c", script, *array_urls], text=True) == "interrupted []\n"


def test_persistent_workers_survive_ctrl_c_between_epochs(array_urls):
    loader = create_array_loader(array_urls, persistent_workers=True)
    existing_children = set(multiprocessing.active_children())
    batch_count, workers = len(list(loader)), set(multiprocessing.active_children()) - existing_children
    time.sleep(0.5)  # The workers finish the iteration asynchronously.
    for worker in workers:
        os.kill(worker.pid, signal.SIGINT)
    assert len(list(loader)) == batch_count and len(workers) == 2 and all(worker.is_alive() for worker in workers)
    loader.close()


@pytest.mark.parametrize(("persistent", "epochs"), [(True, 200), (False, 20)])
@pytest.mark.slow
def test_resource_usage_is_constant_over_many_epochs(array_urls, persistent, epochs):
    def measure_usage():
        gc.collect()
        processes = [psutil.Process(), *list_workers()]
        return (
            len(processes),
            sum(p.num_fds() for p in processes),
            processes[0].num_threads(),
            sum(p.memory_info().rss for p in processes),
        )

    with create_array_loader(array_urls[:1], persistent_workers=persistent).rebatch(4, buffer=8) as loader:
        for epoch in range(epochs):
            for _ in zip(range(5 if epoch % 3 else 100), loader):
                pass
            if epoch == epochs // 4:
                early_usage = measure_usage()
        final_usage = measure_usage()
    assert final_usage[0] == early_usage[0] == 1 + 2 * persistent
    # Background threads close their pipes a little later.
    assert final_usage[1] <= early_usage[1] + 4 and final_usage[2] <= early_usage[2] + 2
    assert final_usage[3] < early_usage[3] + 60e6
    assert list_workers() == []


def test_two_concurrent_loaders_do_not_interfere(array_urls, indexed):
    other = ss.WebLoader(ss.WebDataset(indexed).decode(), 13, num_workers=2)
    pairs = [(is_intact(one), get_labels(two)) for one, two in zip(create_array_loader(array_urls), other, strict=True)]
    assert all(is_correct for is_correct, _ in pairs) and flatten(batch for _, batch in pairs) == list(range(641))


def test_worker_init_fn_and_worker_info_match_torch(indexed):
    def record_worker_id(worker):
        torch.utils.data.get_worker_info().dataset.tags.append(worker)

    tags = []
    dataset = ss.WebDataset(indexed).map(lambda sample: tags[0])
    dataset.tags = tags
    loader = ss.WebLoader(dataset, 2, num_workers=2, worker_init_fn=record_worker_id)
    assert [batch.tolist() for batch in loader][:3] == [[0, 0], [1, 1], [0, 0]]


def test_worker_seed_depends_on_seed_epoch_and_rank(indexed):
    def get_worker_seed(seed=0, epoch=0, rank=0):
        dataset = ss.WebDataset(indexed, seed=seed, rank=rank, world_size=2)
        loader = ss.WebLoader(
            dataset.map(lambda _: torch.utils.data.get_worker_info().seed), None, num_workers=1, tail="uneven"
        )
        loader.set_epoch(epoch)
        return next(iter(loader))

    assert get_worker_seed() == get_worker_seed()
    assert len({get_worker_seed(), get_worker_seed(seed=1), get_worker_seed(epoch=1), get_worker_seed(rank=1)}) == 4


def delay_sample(sample):
    time.sleep(0.001)
    return sample


def is_odd(sample):
    return sample["cls"] % 2


def fail_on_some_labels(sample):
    if sample["cls"] % 10 == 1:
        raise KeyError(sample["cls"])
    return sample


@pytest.mark.parametrize("worker_count", [0, 2])
def test_stats_sum_over_workers_and_name_the_bottleneck(indexed, worker_count):
    dataset = (
        ss.WebDataset(indexed)
        .decode()
        .select(is_odd)
        .map(fail_on_some_labels, handler=ss.ignore_and_continue)
        .map(delay_sample)
    )
    loader = ss.WebLoader(dataset, 16, num_workers=worker_count)
    collect_batches(loader)
    stats = loader.stats()
    assert (stats.samples, stats.steps) == (641, 16)
    assert stats.bytes == sum(
        len(sample[field]) for sample in ss.WebDataset(indexed) for field in ("cls", "txt", "json")
    )
    assert stats.skipped == {"select(is_odd)": 321, "map(fail_on_some_labels): KeyError": 64}
    assert stats.seconds["map(delay_sample)"] >= 0.256 and 0 < stats.waited <= stats.elapsed
    assert "Bottleneck: map(delay_sample)" in str(stats)


@pytest.mark.parametrize("shard_format", ["indexed", "unindexed"])
@pytest.mark.slow
def test_filter_that_drops_all_samples_raises_and_lists_the_fields(request, shard_format):
    urls = request.getfixturevalue(shard_format)
    finite, infinite = (ss.WebDataset(urls, resampled=r).select(lambda sample: "jpg" in sample) for r in (False, True))
    for dataset in (finite, infinite, finite.repeat(), finite.with_epoch(5)):
        for iterable in (dataset, ss.WebLoader(dataset, 4, num_workers=2)):
            with pytest.raises(ss.ShardError, match=r"select\(<lambda>\) saw the fields.*'cls', 'json', 'txt'"):
                next(iter(iterable))


def create_unusual_tensors(sample):
    grid = torch.arange(6000).reshape(60, 100) % 7 + int(sample["cls"])
    dtypes = (torch.bool, torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64)
    return [*map(grid.to, dtypes), grid[3, 4], grid[:0], grid[:2, :3], grid.T, grid[::2, 1::3], grid[0].expand(3, 100)]


def test_tensors_of_any_dtype_and_layout_are_transferred_intact(indexed):
    dataset = ss.WebDataset(indexed[1]).map(create_unusual_tensors)
    for actual, expected in zip(ss.WebLoader(dataset, None, num_workers=1), dataset, strict=True):
        assert [(t.dtype, t.shape, t.tolist()) for t in actual] == [(t.dtype, t.shape, t.tolist()) for t in expected]


@pytest.mark.parametrize("persistent", [False, True])
def test_batch_stays_valid_in_a_forked_process(array_urls, persistent):
    context = multiprocessing.get_context("fork")
    epoch_over = context.Event()

    def check(labels, values):
        epoch_over.wait(60)
        sys.exit(not (values.numpy() == labels.numpy()[:, None, None]).all())

    with create_array_loader(array_urls, persistent_workers=persistent) as loader:
        for step, (labels, values, _) in enumerate(loader):
            if step == 3:
                child = context.Process(target=check, args=(labels, values))
                child.start()
        assert all(map(is_intact, loader))
        epoch_over.set()
        child.join()
        assert child.exitcode == 0 and forks._reserved
        assert all(map(is_intact, loader)) and not forks._reserved


def test_retained_labels_do_not_retain_their_images():
    def get_rss():
        return psutil.Process().memory_info().rss

    batches = ss.FluidWrapper(range(80)).map(lambda n: (np.full(4 << 20, n, np.uint8), np.full(600, n)))
    loader, before = ss.WebLoader(batches, None, num_workers=1), get_rss()
    retained = [labels for images, labels in loader if images.numpy()[::4096].max() == labels[0]]
    assert [int(labels[-1]) for labels in retained] == list(range(80)) and get_rss() - before < 60 << 20


def test_deleting_a_batch_in_a_fork_does_not_free_it(array_urls):
    batches = iter(create_array_loader(array_urls))
    retained = [next(batches) for _ in range(4)]
    child = multiprocessing.get_context("fork").Process(target=retained.clear)
    child.start()
    child.join()
    assert all(map(is_intact, batches)) and all(map(is_intact, retained))


@pytest.mark.parametrize("persistent", [False, True])
def test_unconsumed_batches_release_their_memory(array_urls, persistent):
    with create_array_loader(array_urls, persistent_workers=persistent) as loader:
        addresses = set()
        for _ in range(12):
            addresses.add(next(iter(loader))[1].data_ptr())
            time.sleep(0.02)
    assert len(addresses) <= 2
