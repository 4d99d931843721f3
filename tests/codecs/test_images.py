import random
import struct
import zlib

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from streamshard import Decoder, DecodingError, ImageDecoder
from streamshard.codecs.crops import choose_random_resized_crop
from tests.codecs.assertions import assert_identical
from tests.codecs.photographs import compute_difference, crop_centre_with_pillow, encode_image, load_photograph

# Mean difference from Pillow, in levels out of 255, as docs/decoding.md states them.
FULL_SIZE_TOLERANCE = 1
REDUCED_TOLERANCE = 4

IMAGE_ENCODERS = {
    "baseline": lambda image: encode_image(image),
    "progressive": lambda image: encode_image(image, progressive=True),
    "grey": lambda image: encode_image(image.convert("L")),
    "cmyk": lambda image: encode_image(image.convert("CMYK")),
    "rgb-jpeg": lambda image: encode_image(image, keep_rgb=True),
    "stray-bytes": lambda image: encode_image(image).replace(b"\xff\xda", b"\0\0\0\xff\xda", 1),
    "png": lambda image: encode_image(image, "PNG"),
    "alpha": lambda image: encode_image(Image.merge("RGBA", [*image.split(), image.convert("L")]), "PNG"),
    "palette": lambda image: encode_image(image.convert("P"), "GIF"),
    "webp": lambda image: encode_image(image, "WEBP"),
}


@pytest.mark.parametrize("mode", webdataset.autodecode.imagespecs)
def test_image_modes_match_webdataset(mode):
    sample = {f"{variant}.jpg": encode(load_photograph(24, 16)) for variant, encode in IMAGE_ENCODERS.items()}
    assert_identical(Decoder([mode])(sample), webdataset.Decoder([webdataset.imagehandler(mode)])(sample))


@pytest.mark.parametrize("variant", IMAGE_ENCODERS)
def test_any_image_format_named_jpg_matches_pillow(variant):
    data = IMAGE_ENCODERS[variant](load_photograph(125, 94))
    tensor = Decoder([ImageDecoder(56, resize=64)])({"jpg": data})["jpg"]
    assert (tensor.dtype, tensor.shape, tensor.stride()) == (torch.uint8, (3, 56, 56), (56 * 56, 56, 1))
    assert compute_difference(tensor, crop_centre_with_pillow(data, 56, 64)).mean() <= FULL_SIZE_TOLERANCE


@pytest.mark.parametrize("variant", IMAGE_ENCODERS)
def test_truncated_image_raises(variant):
    data = IMAGE_ENCODERS[variant](load_photograph(125, 94))
    for length in (0, 30, len(data) // 2, len(data) - 40):
        for handler in (ImageDecoder(8), ImageDecoder(80), "pil"):
            with pytest.raises(DecodingError):
                Decoder([handler])({"jpg": data[:length]})


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.integers(1, 150), st.integers(1, 150), st.integers(4, 64), st.integers(0, 16))
@example(63, 63, 40, 24)
@example(149, 63, 56, 8)
@example(76, 123, 56, 21)
@example(64, 64, 56, 8)
def test_centre_crop_matches_pillow_for_any_shape(width, height, size, margin):
    data = encode_image(load_photograph(150, 150).crop((0, 0, width, height)), "BMP")
    tensor = ImageDecoder(size, resize=size + margin).decode(data)
    # The documented tolerance applies from 32 pixels. Below that, a shift of 1/32 pixel is a larger part of the image.
    tolerance = FULL_SIZE_TOLERANCE if size >= 32 else 3
    assert compute_difference(tensor, crop_centre_with_pillow(data, size, size + margin)).mean() <= tolerance


@pytest.mark.parametrize(("resize", "reduction"), [(256, 1), (187, 2), (93, 4), (46, 8)])
def test_reduced_jpeg_is_within_tolerance(resize, reduction):
    data, size = encode_image(load_photograph(501, 375), quality=92), resize * 7 // 8
    tensor = ImageDecoder(size, resize).decode(data)
    error = compute_difference(tensor, crop_centre_with_pillow(data, size, resize)).mean()
    assert error <= (FULL_SIZE_TOLERANCE if reduction == 1 else REDUCED_TOLERANCE)


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"restart_marker_blocks": 3}]
)
@pytest.mark.parametrize("size", [9, 30, 100])
def test_partial_jpeg_decode_equals_whole_decode(options, size):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (203, 157, 3), np.uint8))
    # The comment holds the header of another JPEG, as an EXIF thumbnail does.
    data = encode_image(noise, comment=encode_image(load_photograph(8, 8)), **options)
    decoder = Decoder([ImageDecoder(size, crop="random-resized", flip=True)])
    for seed in range(30):
        # A file that does not end with its end marker is decoded whole.
        sample = decoder({"partial.jpg": data, "whole.jpg": data + b"\0"}, np.random.default_rng(seed))
        assert torch.equal(sample["partial.jpg"], sample["whole.jpg"])


def test_truncation_below_crop_raises():
    with pytest.raises(DecodingError, match="truncated"):
        Decoder([ImageDecoder(32)])({"jpg": encode_image(load_photograph(32, 320))[:-40]})


def test_resize_is_antialiased():
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (110, 55)))
    assert (ImageDecoder(16).decode(encode_image(stripes, "PNG")).float() - 127.5).abs().max() < 8


def test_non_square_size_is_covered_and_centred():
    image = load_photograph(120, 90)
    data = encode_image(image, "PNG")
    wide = image.resize((60, 45), Image.BILINEAR).crop((0, 12, 60, 32))
    tall = image.resize((80, 60), Image.BILINEAR).crop((30, 0, 50, 60))
    assert compute_difference(ImageDecoder((20, 60)).decode(data), wide).mean() <= FULL_SIZE_TOLERANCE
    assert compute_difference(ImageDecoder((60, 20)).decode(data), tall).mean() <= FULL_SIZE_TOLERANCE


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled(format):
    grey = np.asarray(load_photograph(32, 32).convert("L"))
    wide = np.int32 if format == "PPM" else np.uint16  # Pillow 10 writes a 16-bit PPM only from 32-bit pixels.
    data = encode_image(Image.fromarray(grey.astype(wide) * 257), format)
    assert_identical(Decoder(["l8"])({"png": data})["png"], grey)
    assert_identical(ImageDecoder(32).decode(data), torch.tensor(grey).expand(3, 32, 32))


def test_random_crop_produces_every_offset_and_flip():
    pixels = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)
    data, decoder = encode_image(Image.fromarray(pixels), "PNG"), ImageDecoder(3, resize=4, crop="random", flip=True)
    random.seed(0)
    seen = {decoder.decode(data).permute(1, 2, 0).numpy().tobytes() for _ in range(200)}
    crops = [pixels[top : top + 3, left : left + 3] for top in range(2) for left in range(4)]
    assert seen == {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}


@pytest.mark.parametrize("seed", range(8))
def test_random_resized_crop_matches_chosen_box(seed):
    image = load_photograph(500, 375)
    random.seed(seed)
    rows, columns = choose_random_resized_crop((375, 500), (64, 64), random.random)
    box = (columns.start, rows.start, columns.start + columns.length, rows.start + rows.length)
    expected = image.crop(box).resize((64, 64), Image.BILINEAR)
    decoder = ImageDecoder(64, crop="random-resized")
    random.seed(seed)
    assert compute_difference(decoder.decode(encode_image(image, "BMP")), expected).mean() <= FULL_SIZE_TOLERANCE
    random.seed(seed)
    assert compute_difference(decoder.decode(encode_image(image, quality=95)), expected).mean() <= REDUCED_TOLERANCE


def test_random_resized_boxes_cover_area_and_aspect_ranges():
    random.seed(0)
    boxes = np.array(
        [[axis.length for axis in choose_random_resized_crop((1000, 1000), (8, 8), random.random)] for _ in range(2000)]
    )
    areas, aspects = boxes.prod(axis=1) / 1e6, boxes[:, 1] / boxes[:, 0]
    assert [areas.min(), areas.max(), aspects.min(), aspects.max()] == pytest.approx([0.08, 1, 0.75, 1.33], abs=0.03)
    for width, height in [(1, 1), (400, 1), (3, 400)]:
        assert ImageDecoder(8, crop="random-resized").decode(encode_image(load_photograph(width, height))).shape == (
            3,
            8,
            8,
        )


def test_only_random_options_use_global_random_module():
    def get_rng_states():
        return [random.getstate(), np.random.get_state()[1:3].__repr__(), torch.get_rng_state().tolist()]

    data, before = encode_image(load_photograph(40, 30)), get_rng_states()
    ImageDecoder(8).decode(data)
    assert get_rng_states() == before
    ImageDecoder(8, crop="random-resized", flip=True).decode(data)
    assert [now == then for now, then in zip(get_rng_states(), before)] == [False, True, True]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_image_over_pixel_limit_is_rejected_from_header(side):
    jpeg, png = (
        bytearray(encode_image(load_photograph(16, 16))),
        bytearray(encode_image(load_photograph(16, 16), "PNG")),
    )
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png):
        for handler in (ImageDecoder(8), "rgb"):
            with pytest.raises(DecodingError, match="limit of 175,000,000 pixels"):
                Decoder([handler])({"jpg": bytes(data)})


@pytest.mark.parametrize(
    "arguments", [(0,), (2.5,), ((1, 2, 3),), (224, 200), (224, None, "middle"), (224, 256, "random-resized")]
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(ValueError, match=r"size|crop"):
        ImageDecoder(*arguments)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("handler", [ImageDecoder(8), "rgb", "raw"])
def test_pillow_setting_lowers_pixel_limit(monkeypatch, format, handler):
    allowed, oversized = encode_image(load_photograph(20, 10), format), encode_image(load_photograph(20, 11), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert Decoder([handler])({"jpg": allowed})["jpg"].ndim == 3
    with pytest.raises(DecodingError, match=r"limit of 200 pixels.*MAX_IMAGE_PIXELS"):
        Decoder([handler])({"jpg": oversized})


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("setting", [None, 10**8])
def test_pillow_setting_raises_pixel_limit(monkeypatch, setting):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", setting)
    data = encode_image(Image.new("L", (13_400, 13_400), 80))
    assert ImageDecoder(8).decode(data).unique().tolist() == [80]
