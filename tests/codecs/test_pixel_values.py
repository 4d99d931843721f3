"""Images with more or fewer than 8 bits in a channel, and masks."""

import struct
import zlib

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from streamshard import Decoder, DecodingError, ImageDecoder, numpy_dumps
from tests.codecs.assertions import assert_identical
from tests.codecs.photographs import encode_image

LABELS = np.arange(16, dtype=np.uint8).reshape(4, 4)
RAMP = np.linspace(0, 1, 1024, dtype=np.float32).reshape(32, 32)


def decode_image(data, handler):
    return Decoder([handler])({"png": data})["png"]


def encode_array(values, format="TIFF", **options):
    return encode_image(Image.fromarray(values), format, **options)


def encode_png(rows, width, bit_depth, colour_type):
    """Write the layouts that Pillow cannot."""
    header = struct.pack(">IIBB3x", width, len(rows), bit_depth, colour_type)
    pixels = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    data = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + pixels, b"IEND"):
        data += (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return data


def encode_16_bit_png(values):
    colour_type = {2: 4, 3: 2, 4: 6}[values.shape[2]]
    return encode_png([row.astype(">u2").tobytes() for row in values], values.shape[1], 16, colour_type)


def encode_16_bit_rgb_tiff(values, byte_order, is_compressed):
    pixels = values.astype(f"{byte_order}u2").tobytes()
    pixels = zlib.compress(pixels) if is_compressed else pixels
    height, width, _ = values.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{byte_order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(f"{byte_order}HI", 42, 8 + len(pixels))
    return header + pixels + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4)


def create_palette_png(labels):
    image = Image.fromarray(labels).convert("P")
    image.putpalette(np.random.default_rng(0).bytes(768))
    return encode_image(image, "PNG")


@pytest.mark.parametrize("mode", ["l8", "rgb", "torchrgba", "pil"])
@pytest.mark.parametrize(
    "data",
    [
        encode_array(LABELS.astype(np.uint16), "PNG"),
        encode_array(np.where(LABELS == 3, 65_535, LABELS.astype(np.uint16)), "PNG"),
        encode_array(LABELS.astype(np.uint16), "PPM"),
        encode_array(LABELS.astype(np.int32)),
        encode_array(LABELS.astype(np.float32)),
    ],
    ids=["png", "ignored-pixels", "pgm", "int32", "float32"],
)
def test_small_labels_decode_as_in_webdataset(data, mode):
    assert_identical(decode_image(data, mode), webdataset.imagehandler(mode)(".png", data))


def test_16_bit_colour_keeps_small_values_and_scales_large_ones():
    colours = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    for factor in (1, 257):
        assert_identical(decode_image(encode_16_bit_png(colours * np.uint16(factor)), "rgb8"), colours)


@pytest.mark.parametrize("values", [RAMP, np.rint(RAMP * 65_535).astype(np.uint16)], ids=["float32", "uint16"])
def test_full_range_image_is_scaled(values):
    data = encode_array(values)
    np.testing.assert_allclose(decode_image(data, "l"), RAMP, atol=1e-5)
    np.testing.assert_allclose(decode_image(data, "torchrgb"), [RAMP] * 3, atol=1e-5)
    np.testing.assert_allclose(decode_image(data, "l8"), RAMP * 255, atol=1)
    np.testing.assert_allclose(decode_image(data, ImageDecoder(32)), [RAMP * 255] * 3, atol=1)


@pytest.mark.parametrize("handler", ["l8", "pil", ImageDecoder(8)])
@pytest.mark.parametrize(
    "values",
    [(RAMP * 847).astype(np.uint16), RAMP * 5, RAMP / 100, RAMP - 0.5, RAMP * np.nan, (RAMP * 1e5).astype(np.int32)],
    ids=["labels", "metres", "dark", "negative", "nan", "int32"],
)
def test_image_that_8_bits_would_flatten_raises(values, handler):
    with pytest.raises(DecodingError, match='"raw"'):
        decode_image(encode_array(values), handler)


def create_raw_cases():
    deep = np.random.default_rng(0).integers(0, 65_536, (5, 6, 4), np.uint16)
    for values in (LABELS, LABELS > 7, deep[:, :, 0], deep.astype(np.uint8)):
        yield encode_array(values, "PNG"), values
    for values in (RAMP - 0.5, LABELS * np.int32(-100_000)):
        yield encode_array(values), values
    for channel_count in (2, 3, 4):
        yield encode_16_bit_png(deep[:, :, :channel_count]), deep[:, :, :channel_count]
    for byte_order in "<>":
        for is_compressed in (False, True):
            yield encode_16_bit_rgb_tiff(deep[:, :, :3], byte_order, is_compressed), deep[:, :, :3]
    yield encode_array(deep[:, :, 0].astype(">u2")), deep[:, :, 0]
    yield create_palette_png(LABELS), LABELS
    yield encode_png([[0b00011011]], 4, 2, 0), np.uint8([[0, 1, 2, 3]])
    yield encode_png([[0x1F]], 2, 4, 0), np.uint8([[1, 15]])
    yield b"P5 2 1 20\n\x03\x14", np.uint8([[3, 20]])
    yield b"P6 1 1 65535\n\0\1\0\2\1\0", np.uint16([[[1, 2, 256]]])
    yield b"P2 2 1 4095\n7 4000\n", np.uint16([[7, 4000]])


@pytest.mark.parametrize(("data", "expected"), list(create_raw_cases()), ids=lambda _: "")
def test_raw_modes_return_stored_values(data, expected):
    values = decode_image(data, "raw")
    assert_identical(values, expected)
    assert values.flags.writeable
    expected_tensor = torch.tensor(expected)
    assert_identical(
        decode_image(data, "torchraw"), expected_tensor.movedim(2, 0) if values.ndim == 3 else expected_tensor
    )


def test_raw_mode_rejects_16_bit_colour_text_ppm():
    with pytest.raises(DecodingError, match="65,535"):
        decode_image(b"P3 1 1 65535\n1 2 3\n", "raw")


@pytest.mark.parametrize("options", [{}, {"crop": "random", "resize": 60}, {"crop": "random-resized"}])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize(("mask_step", "is_mask_first"), [(1, False), (1, True), (3, False), (3, True)])
def test_mask_is_aligned_with_image(options, format, mask_step, is_mask_first):
    labels = np.kron(np.random.default_rng(0).integers(0, 2, (7, 9), np.uint8), np.ones((63, 63), np.uint8))
    fields = [("jpg", encode_array(labels * 255, format))]
    fields.insert(0 if is_mask_first else 1, ("seg.png", create_palette_png(labels[::mask_step, ::mask_step])))
    decoder = Decoder([ImageDecoder(48, flip=True, masks="seg.png", **options)])
    for seed in range(10):
        sample = decoder(dict(fields), np.random.default_rng(seed))
        image, mask = sample["jpg"][0], sample["seg.png"]
        assert (mask.shape, mask.dtype) == ((48, 48), torch.uint8)
        assert image[mask == 1].min() > 10
        assert image[mask == 0].max() < 245


def test_masks_keep_values_dtype_and_channels():
    depth, flow = LABELS * np.uint16(4000), np.dstack([RAMP, -RAMP])[::8, ::8]
    sample = {"depth.png": encode_array(depth, "PNG"), "flow.npy": numpy_dumps(flow), "pose.npy": numpy_dumps(flow)}
    decoded = Decoder([ImageDecoder(8, masks=["depth.png", "flow.npy"])])(sample)
    assert_identical(decoded["depth.png"], torch.tensor(depth.repeat(2, 0).repeat(2, 1)))
    assert_identical(decoded["flow.npy"], torch.tensor(flow.repeat(2, 0).repeat(2, 1)).movedim(2, 0))
    assert_identical(decoded["pose.npy"], flow)


def test_mask_name_without_image_extension_is_rejected():
    with pytest.raises(ValueError, match="whole names"):
        ImageDecoder(8, masks=["seg"])
