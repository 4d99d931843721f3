import queue
import threading

import pytest
import torch.distributed as dist
from accelerate import ParallelismConfig, PartialState, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, IterableDataset

import streamshard as ss
from tests.shards import flatten, write_shards

ALL_LABELS = list(range(48))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), [30, 18])


@pytest.fixture(autouse=True)
def accelerate_state():
    PartialState(cpu=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def prepare(monkeypatch):
    def prepare_as_rank(rank, dataset, **keywords):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        return prepare_data_loader(DataLoader(dataset, 4, **keywords), num_processes=2, process_index=rank)

    return prepare_as_rank


def create_dataset(urls, **keywords):
    return ss.WebDataset(urls, **keywords).shuffle(10).decode().to_tuple("cls")


def collect_labels(loader):
    return flatten(labels.tolist() for (labels,) in loader)


class LazyWrapper(IterableDataset):
    def __init__(self, create_iterable):
        self.create_iterable = create_iterable

    def __iter__(self):
        yield from self.create_iterable()


class ThreadWrapper(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        results = queue.Queue()

        def read_all():
            try:
                results.put(list(self.dataset))
            except RuntimeError as error:
                results.put(error)

        threading.Thread(target=read_all).start()
        if isinstance(result := results.get(), RuntimeError):
            raise result
        return iter(result)


@pytest.mark.filterwarnings("ignore:Every epoch has the same order")
@pytest.mark.parametrize(
    "keywords", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}], ids=["inline", "fork"]
)
@pytest.mark.parametrize(
    "create",
    [
        create_dataset,
        lambda urls: create_dataset(urls, split="none"),
        lambda urls: ThreadWrapper(create_dataset(urls)),
        lambda urls: LazyWrapper(lambda: create_dataset(urls)),
    ],
    ids=["plain", "unsplit", "thread", "built_in_iter"],
)
def test_prepared_loader_yields_each_sample_once(urls, prepare, create, keywords):
    labels = flatten(collect_labels(prepare(rank, create(urls), **keywords)) for rank in range(2))
    assert sorted(labels) == ALL_LABELS


def test_prepared_loader_yields_each_sample_once_from_unforked_workers(urls, prepare):
    keywords = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    labels = flatten(collect_labels(prepare(rank, create_dataset(urls), **keywords)) for rank in range(2))
    assert sorted(labels) == ALL_LABELS


def test_dataset_splits_itself_within_the_loop_over_a_prepared_loader(urls, prepare):
    dataset = create_dataset(urls)
    batches = iter(prepare(1, dataset))
    next(batches)
    assert len(list(dataset)) == len(collect_labels(ss.WebLoader(dataset, 4))) == 24


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda urls: create_dataset(urls, rank=0, world_size=2), "its own rank"),
        (lambda urls: LazyWrapper(lambda: ss.WebLoader(create_dataset(urls), 4)), "iterates a WebLoader"),
        (lambda urls: ThreadWrapper(ss.WebLoader(create_dataset(urls), 4)), "iterates a WebLoader"),
        (lambda urls: ThreadWrapper(LazyWrapper(lambda: create_dataset(urls))), "rank=0, world_size=1"),
    ],
)
def test_double_split_is_rejected(urls, prepare, create, message):
    with pytest.raises(RuntimeError, match=message):
        next(iter(prepare(0, create(urls))))


def test_explicit_single_rank_is_read_through_any_wrapper(urls, prepare):
    wrapper = ThreadWrapper(LazyWrapper(lambda: create_dataset(urls, rank=0, world_size=1)))
    assert sorted(flatten(collect_labels(prepare(rank, wrapper)) for rank in range(2))) == ALL_LABELS


def test_skip_first_batches_continues_a_prepared_loader(urls, prepare):
    loader, restarted = (prepare(1, create_dataset(urls)) for _ in range(2))
    loader.set_epoch(3)
    restarted.set_epoch(3)
    assert collect_labels(skip_first_batches(restarted, 2)) == collect_labels(loader)[8:]


@pytest.mark.parametrize("batch_size", [4, None])
def test_skip_first_batches_rejects_a_web_loader(urls, batch_size):
    with pytest.raises(RuntimeError, match="load_state_dict"):
        next(iter(skip_first_batches(ss.WebLoader(create_dataset(urls), batch_size), 2)))


def test_parallelism_config_mesh_splits_by_data_dimensions_and_flattened_one_is_rejected(urls):
    dist.init_process_group("fake", rank=5, world_size=16, store=FakeStore())
    try:
        mesh = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2, cp_size=2, tp_size=2).build_device_mesh("cpu")
        expected = list(create_dataset(urls, rank=1, world_size=4))
        assert list(create_dataset(urls, mesh=mesh)) == list(create_dataset(urls, mesh=mesh["dp"])) == expected
        for name in ("dp_shard_cp", "dp_cp"):
            with pytest.raises(ValueError, match=name):
                create_dataset(urls, mesh=mesh[name])
    finally:
        dist.destroy_process_group()
