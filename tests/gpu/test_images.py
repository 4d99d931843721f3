"""Decoding at the sizes of real training. tests/codecs/test_deferred_images.py also uses the GPU where there is one."""

import pytest
import torch

import streamshard as ss
from tests.codecs.photographs import encode_image, load_photograph
from tests.shards import write_shards

SHAPES = [(500, 375), (333, 500), (640, 427), (97, 61), (1601, 1203)]


def create_sample(index):
    image = load_photograph(*SHAPES[index % 5], ["china", "flower"][index % 2])
    data = encode_image(image.convert("L") if index % 7 == 0 else image, quality=90, subsampling=index % 3)
    return {"__key__": f"{index}", "cls": index, "jpg": data}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("photographs"), [100, 110], sample_factory=create_sample)


def create_loader(urls, device, **options):
    handler = ss.ImageDecoder(224, crop="random-resized", flip=True, device=device)
    return ss.WebLoader(ss.WebDataset(urls).decode(handler).to_tuple("jpg", "cls"), 16, num_workers=2, **options)


def test_images_match_the_cpu_when_a_busy_gpu_reads_them_late(urls):
    copies = []
    for images, labels in create_loader(urls, "cuda", pin_memory=True):
        assert images.is_cuda and labels.is_pinned()
        torch.cuda._sleep(30_000_000)
        copies.append(images.clone())
    expected = torch.cat([images for images, _ in create_loader(urls, None)])
    differences = (torch.cat(copies).cpu().float() - expected).abs().mean((1, 2, 3))
    assert differences.max() <= 4 and differences.mean() <= 2


def test_epochs_do_not_add_to_the_gpus_memory(urls):
    loader, allocated = create_loader(urls, "cuda"), []
    for _ in range(4):
        assert sum(len(images) for images, _ in loader) == 210
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[-1] == allocated[0]
