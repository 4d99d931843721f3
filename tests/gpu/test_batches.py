import numpy as np
import pytest
import torch

import streamshard as ss
from tests.loader.batch_kinds import BATCH_TYPES
from tests.shards import collect_batches, flatten, write_shards

ALL_LABELS = list(range(200))
TRANSFER_OPTIONS = {"device": {"device": "cuda"}, "pin_memory": {"pin_memory": True}}


def open_dataset(urls):
    return ss.WebDataset(urls).shuffle(10).decode().to_tuple("cls", "npy")


def occupy_gpu(milliseconds):
    torch.cuda._sleep(milliseconds * 1_500_000)


def is_transferred(tensor, transfer):
    return tensor.is_cuda if transfer == "device" else tensor.is_pinned()


@pytest.mark.parametrize("transfer", TRANSFER_OPTIONS)
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("after", ["nothing", "map", "rebatch"])
def test_batches_stay_intact_until_a_busy_gpu_reads_them(arrays, transfer, workers, after):
    def create_loader(**keywords):
        loader = ss.WebLoader(open_dataset(arrays), 4, num_workers=workers, **keywords)
        return {"nothing": loader, "map": loader.map(check_on_cpu), "rebatch": loader.rebatch(6, 30)}[after]

    def check_on_cpu(batch):
        assert batch[1].is_cpu
        return batch

    checked = []
    for labels, values in create_loader(**TRANSFER_OPTIONS[transfer]):
        assert is_transferred(labels, transfer) and is_transferred(values, transfer)
        occupy_gpu(10)
        # A slice, as the allocator of pinned memory must know it for part of its block.
        labels, values = labels.to("cuda", non_blocking=True), values[1:].to("cuda", non_blocking=True)
        checked.append((labels.clone(), (values == labels[1:, None, None]).all()))
    assert all(is_intact for _, is_intact in checked) and collect_batches(checked) == collect_batches(create_loader())


@pytest.mark.parametrize("transfer", TRANSFER_OPTIONS)
@pytest.mark.parametrize("kind", BATCH_TYPES)
def test_any_kind_of_batch_arrives(arrays, transfer, kind):
    make, find = BATCH_TYPES[kind]
    original = make(torch.rand(4, 3))
    batch = next(
        iter(ss.WebLoader(open_dataset(arrays), 4, collate_fn=lambda _: original, **TRANSFER_OPTIONS[transfer]))
    )
    assert is_transferred(find(batch), transfer) and torch.equal(
        find(batch).cpu().to_dense(), find(original).to_dense()
    )


@pytest.mark.parametrize("transfer", TRANSFER_OPTIONS)
def test_a_map_style_dataset_arrives(transfer):
    batches = list(
        ss.WebLoader(torch.utils.data.TensorDataset(torch.arange(200)), 8, num_workers=2, **TRANSFER_OPTIONS[transfer])
    )
    assert (
        all(is_transferred(labels, transfer) for (labels,) in batches)
        and flatten(collect_batches(batches)) == ALL_LABELS
    )


def test_types_that_numpy_lacks_pass_the_rebatcher(arrays):
    halves = open_dataset(arrays).map_tuple(None, lambda values: torch.from_numpy(values).bfloat16())
    batches = list(ss.WebLoader(halves, 4, num_workers=2, device="cuda").rebatch(8, 30))
    assert all(v.dtype is torch.bfloat16 and (v == labels[:, None, None]).all() for labels, v in batches)
    assert sorted(flatten(collect_batches(batches))) == ALL_LABELS


def test_epochs_do_not_add_to_the_gpus_memory(arrays):
    loader, reserved = ss.WebLoader(open_dataset(arrays), 50, device="cuda"), []
    for _ in range(12):
        assert sum(values[:, 0, 0].sum().item() for _, values in loader) == sum(ALL_LABELS)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


def test_batches_do_not_accumulate_before_a_slow_gpu(arrays):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in ss.WebLoader(open_dataset(arrays).repeat(6), 40, num_workers=2, device="cuda"):
        occupy_gpu(100)
    assert torch.cuda.memory_reserved() - before <= 8 * (40 << 19)


def copy_to_gpu(values):
    return torch.as_tensor(values, device="cuda")


@pytest.mark.parametrize("transfer", TRANSFER_OPTIONS)
def test_samples_that_a_function_has_put_on_the_gpu_are_batched_and_mixed(arrays, transfer):
    loader = ss.WebLoader(
        open_dataset(arrays).map_tuple(copy_to_gpu, copy_to_gpu).shuffle(20), 4, **TRANSFER_OPTIONS[transfer]
    )
    for batches in map(list, (loader, loader.unbatched().shuffle(20).batched(6))):
        assert all(values.is_cuda and (values == labels[:, None, None]).all() for labels, values in batches)
        assert sorted(flatten(collect_batches(batches))) == ALL_LABELS


def test_the_gpus_generator_is_untouched(arrays):
    before = torch.cuda.get_rng_state()
    for workers in (0, 1):
        assert len(list(ss.WebLoader(open_dataset(arrays).map(lambda _: torch.rand(1)), 4, num_workers=workers))) == 50
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("field", ["npy", "pth", "png", "npz", "safetensors"])
def test_a_gpus_tensors_are_written_and_a_forked_worker_reads_them(tmp_path, field):
    pixels, named = np.arange(48, dtype=np.uint8).reshape(4, 4, 3), field in ("npz", "safetensors")
    value = {"x": copy_to_gpu(pixels)} if named else copy_to_gpu(pixels)
    urls = write_shards(tmp_path, [1], sample_factory=lambda n: {"__key__": f"{n}", field: value})
    (sample,) = ss.WebLoader(ss.WebDataset(urls).decode("rgb8"), None, num_workers=1)
    assert np.array_equal(sample[field]["x"] if named else sample[field], pixels)
