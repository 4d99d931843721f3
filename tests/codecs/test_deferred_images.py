"""`ImageDecoder(device="cuda")`. Without a GPU, torchcodec decodes on the CPU and Triton interprets the kernel."""

import os
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import streamshard as ss
from streamshard.codecs import deferred_images
from streamshard.codecs.deferred_images import DeferredImage, DeferredImageBatch
from streamshard.executors import device_decoding
from tests.codecs.photographs import compute_difference, crop_centre_with_pillow, encode_image, load_photograph
from tests.ranks import run_ranks
from tests.shards import write_shards

HAS_GPU = torch.cuda.is_available()
# Mean difference in levels out of 255. The GPU's decoder upsamples the chroma differently.
TOLERANCE = 3 if HAS_GPU else 0.5
RANDOM_CROP = {"size": 4, "crop": "random-resized", "flip": True}


def emulate_gpu(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(deferred_images, "resolve_device", lambda *_: torch.device("cpu"))
        monkeypatch.setattr(device_decoding, "run_on_stream", lambda *_: nullcontext())


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    emulate_gpu(monkeypatch)


def decode_sample(sample, seed=0, **options):
    return ss.Decoder([ss.ImageDecoder(**options)])(sample, np.random.default_rng(seed))


def measure_difference(actual, expected):
    assert (actual.dtype, actual.shape, actual.is_cuda) == (torch.uint8, expected.shape, HAS_GPU)
    assert actual.is_contiguous()
    return (actual.cpu().float() - expected.cpu().float()).abs().mean().item()


def create_sample(index):
    """Every fifth image is a JPEG, as the interpreter is slow."""
    image = load_photograph(6 + index % 2, 5, "flower").point(lambda level: (level + 9 * index) % 256)
    data = encode_image(image, "PNG") if index % 5 else encode_image(image, subsampling=0)
    return {"__key__": f"{index:03d}", "cls": index, "jpg": data}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("images"), [8, 7], sample_factory=create_sample)


def open_dataset(urls, device):
    return ss.WebDataset(urls).shuffle(5).decode(ss.ImageDecoder(**RANDOM_CROP, device=device)).to_tuple("cls", "jpg")


def check_same_batches(actual_batches, expected_batches):
    assert expected_batches
    for (labels, images), (expected_labels, expected_images) in zip(actual_batches, expected_batches, strict=True):
        assert np.array_equal(labels, expected_labels)
        assert measure_difference(images, expected_images) <= TOLERANCE


@pytest.mark.parametrize(
    ("width", "height", "options"),
    [
        (61, 45, {"size": (20, 35), "crop": "random-resized", "flip": True}),
        (20, 31, {"size": 18, "resize": 27, "crop": "random", "flip": True}),
        (50, 23, {"size": (9, 12), "resize": 13}),
        (1, 1, {"size": 3}),
    ],
)
def test_crops_and_flips_equal_those_of_the_cpu(width, height, options):
    sample = {"jpg": encode_image(load_photograph(width, height), subsampling=0)}
    batch = DeferredImageBatch(decode_sample(sample, seed, **options, device="cuda")["jpg"] for seed in range(3))
    expected = torch.stack([decode_sample(sample, seed, **options)["jpg"] for seed in range(3)])
    assert {image.content.is_flipped for image in batch} == {False, options.get("flip", False)}
    assert measure_difference(batch.decode(), expected) <= max(TOLERANCE, 1)


def test_large_reduction_is_antialiased():
    data = encode_image(load_photograph(60, 45), subsampling=0)
    image = decode_sample({"jpg": data}, size=8, device="cuda")["jpg"].to("cpu")
    assert compute_difference(image, crop_centre_with_pillow(data, 8, 8)).max() <= (4 if HAS_GPU else 1)


def test_kernel_compiles_for_a_gpu(tmp_path):
    program = """
import triton
from triton.backends.compiler import GPUTarget
from streamshard.codecs.resize_kernel import _resize_tile

types = ["*i64", "i32", "*u8", "i32", "i32", "constexpr", "constexpr"]
constants = {"TILE_HEIGHT": 8, "TILE_WIDTH": 32}
source = triton.compiler.ASTSource(_resize_tile, dict(zip(_resize_tile.arg_names, types)), constants)
assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_one_batch_mixes_formats_and_ignores_exif_orientation(monkeypatch):
    monkeypatch.setattr(deferred_images, "_MAX_GROUP_PIXELS", 500)
    image, exif = load_photograph(20, 16), Image.Exif()
    exif[0x0112] = 3  # Rotated by 180 degrees.
    baseline = encode_image(image)
    files_and_uses_gpu = [
        (encode_image(image, "PNG"), False),
        (encode_image(image, exif=exif), True),
        (encode_image(image, progressive=True), False),
        (encode_image(image.convert("L")), True),
        (encode_image(image.convert("CMYK")), False),
        (encode_image(image, keep_rgb=True), False),
        (baseline.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1), False),
        (baseline, True),
    ]
    batch = DeferredImageBatch()
    for data, uses_gpu in files_and_uses_gpu:
        batch.append(decode_sample({"jpg": data}, size=12, device="cuda")["jpg"])
        assert isinstance(batch[-1].content, np.ndarray) != uses_gpu
    for actual, (data, _) in zip(batch.decode(), files_and_uses_gpu, strict=True):
        assert measure_difference(actual, decode_sample({"jpg": data}, size=12)["jpg"]) <= max(TOLERANCE, 1)


def test_mask_shares_the_crop():
    image = load_photograph(24, 16)
    sample = {"jpg": encode_image(image, subsampling=0), "seg.png": encode_image(image.convert("L"), "PNG")}
    options = {"size": 8, "crop": "random-resized", "flip": True, "masks": "seg.png"}
    actual, expected = decode_sample(sample, 3, **options, device="cuda"), decode_sample(sample, 3, **options)
    assert torch.equal(actual["seg.png"], expected["seg.png"])
    assert measure_difference(actual["jpg"].decode(), expected["jpg"]) <= TOLERANCE


LOADERS = {
    "workers": lambda dataset: ss.WebLoader(dataset, 4, num_workers=2),
    "batched dataset": lambda dataset: ss.WebLoader(dataset.batched(4), None),
    "single samples": lambda dataset: ss.WebLoader(dataset, None),
    "rebatch": lambda dataset: ss.WebLoader(dataset, 4).rebatch(6, 5),
    "unbatched": lambda dataset: ss.WebLoader(dataset, 4).unbatched().shuffle(5).batched(6),
    "pad": lambda dataset: ss.WebLoader(dataset, 4, tail="pad"),
    "final map": lambda dataset: ss.WebLoader(dataset, 4).map_tuple(None, lambda images: 255 - images),
    "opaque dataset": lambda dataset: ss.WebLoader(list(dataset), 4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loader_yields_the_batches_of_the_cpu(urls, name):
    actual, expected = (list(LOADERS[name](open_dataset(urls, device))) for device in ("cuda", None))
    check_same_batches(actual, expected)


def test_stock_data_loader_decodes_in_to(urls):
    actual, expected = (torch.utils.data.DataLoader(open_dataset(urls, device), 8) for device in ("cuda", None))
    device = "cuda" if HAS_GPU else "cpu"
    check_same_batches([(labels, images.to(device)) for labels, images in actual], list(expected))


@pytest.mark.parametrize("name", ["batched dataset", "rebatch"])
def test_batches_that_are_decoded_ahead_stay_pending_in_the_state(urls, name):
    def create_loader():
        return LOADERS[name](open_dataset(urls, "cuda").select(lambda sample: sample[0] != 5))

    loader = create_loader()
    batches, states = zip(*[(batch, loader.state_dict()) for batch in loader])
    for step_count, state in enumerate(states, 1):
        loader = create_loader()
        loader.load_state_dict(state)
        for actual, expected in zip(loader, batches[step_count:], strict=True):
            assert np.array_equal(actual[0], expected[0]) and torch.equal(actual[1], expected[1])


def read_balanced_epoch(urls):
    emulate_gpu(pytest.MonkeyPatch())

    def read_epoch(device):
        # The filter leaves the ranks 8 and 2 samples.
        dataset = ss.WebDataset(urls).decode(ss.ImageDecoder(**RANDOM_CROP, device=device)).to_tuple("cls", "jpg")
        return list(ss.WebLoader(dataset.select(lambda sample: sample[0] % 2 == 0 or sample[0] < 4), 2))

    batches = read_epoch("cuda")
    check_same_batches(batches, read_epoch(None))
    return [labels.tolist() for labels, _ in batches]


def test_ranks_exchange_batches_before_they_are_decoded(urls):
    first, second = run_ranks(2, read_balanced_epoch, urls)
    assert len(first) == len(second)
    assert sorted(label for labels in first + second for label in labels) == [0, 1, 2, 3, 4, 6, 8, 10, 12, 14]


def test_truncated_jpeg_raises_in_its_turn_and_can_be_skipped(tmp_path):
    def create_damaged_sample(index):
        sample = create_sample(index)
        return sample | {"jpg": sample["jpg"][:-20]} if index == 5 else sample

    urls = write_shards(tmp_path, [8], sample_factory=create_damaged_sample)

    def create_loader(**options):
        return ss.WebLoader(ss.WebDataset(urls).decode(ss.ImageDecoder(4, device="cuda"), **options), 2)

    labels = []
    with pytest.raises(ss.DecodingError, match=r"005\.jpg in .*part-000\.tar"):
        for batch in create_loader():
            labels += batch["cls"].tolist()
    assert labels == [0, 1, 2, 3]
    assert torch.cat([batch["cls"] for batch in create_loader(handler=ss.ignore_and_continue)]).tolist() == [
        *range(5),
        6,
        7,
    ]


def test_jpeg_that_the_gpu_rejects_is_decoded_on_the_cpu_or_named(tmp_path, monkeypatch):
    from torchcodec import decoders

    decode_jpeg, rejected_files = decoders.decode_jpeg, [create_sample(5)["jpg"]]

    def decode_or_reject(sources, device):
        if any(source.numpy().tobytes() in rejected_files for source in sources):
            raise RuntimeError("Failed to decode batch: 3")
        return decode_jpeg(sources, device=device)

    monkeypatch.setattr(decoders, "decode_jpeg", decode_or_reject)
    urls = write_shards(tmp_path, [6], sample_factory=create_sample)
    check_same_batches(*(list(ss.WebLoader(open_dataset(urls, device), 6)) for device in ("cuda", None)))

    # The header is intact, but the scan refers to a Huffman table that does not exist.
    data = bytearray(create_sample(0)["jpg"])
    data[data.index(b"\xff\xda") + 6] = 0x33
    rejected_files.append(bytes(data))
    urls = write_shards(
        tmp_path, [2], sample_factory=lambda index: create_sample(0) | {"__key__": f"k{index}", "jpg": bytes(data)}
    )
    with pytest.raises(ss.DecodingError, match=r"k0\.jpg in .*part-000\.tar.*Repair or remove"):
        list(ss.WebLoader(ss.WebDataset(urls).decode(ss.ImageDecoder(4, device="cuda")), 2))


def test_rejection_messages_are_those_of_the_installed_torchcodec():
    library = (Path(find_spec("torchcodec").origin).parent / "libtorchcodec_image.so").read_bytes()
    assert [message for message in deferred_images._REJECTION_MESSAGES if message.encode() not in library] == []


def test_other_errors_of_the_gpu_decoder_are_raised(urls, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("torchcodec was not compiled with nvJPEG support")

    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", fail)
    with pytest.raises(RuntimeError, match="nvJPEG"):
        list(ss.WebLoader(open_dataset(urls, "cuda"), 4))


def test_batch_of_different_sizes_raises():
    batch = DeferredImageBatch(decode_sample(create_sample(0), size=size, device="cuda")["jpg"] for size in (3, 4))
    with pytest.raises(ValueError, match="same size and device"):
        batch.decode()


def test_device_argument():
    data = create_sample(0)["jpg"]
    for device in ("cuda:1", 1, torch.device("cuda", 1)):
        image = ss.ImageDecoder(4, device=device).decode(data)
        assert isinstance(image, DeferredImage) and image.device == "cuda:1"
    assert torch.is_tensor(ss.ImageDecoder(4, device="cpu").decode(data))
    with pytest.raises(ValueError, match="device must be"):
        ss.ImageDecoder(4, device="mps")
