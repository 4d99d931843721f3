import gzip
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from streamshard import Decoder, ImageDecoder, ImageHandler, handle_extension, torch_audio
from tests.codecs.photographs import encode_image, load_photograph

RANDOM_OPTIONS = [{"crop": "random-resized", "flip": True}, {"crop": "random", "resize": 24}, {"flip": True}]


def create_png():
    return encode_image(load_photograph(64, 48), "PNG")


def decode_with_seed(decoder, seed):
    return decoder({"png": create_png()}, np.random.default_rng(seed))["png"].numpy().tobytes()


@pytest.mark.parametrize("options", RANDOM_OPTIONS)
def test_rng_determines_result_and_global_generator_is_untouched(options):
    decoder = Decoder([ImageDecoder(16, **options)])
    global_state = random.getstate()
    expected = [decode_with_seed(decoder, seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decode_with_seed, [decoder] * 40, range(40))) == expected
    assert len(set(expected)) > 1
    assert random.getstate() == global_state


@pytest.mark.parametrize("options", RANDOM_OPTIONS)
@pytest.mark.parametrize("rng", [None, np.random.default_rng(0)])
def test_fields_of_sample_share_crop_and_flip(options, rng):
    decoder = Decoder([lambda key, data: None, ImageDecoder(16, **options)])
    for _ in range(10):
        sample = decoder({"png": create_png(), "right.png.gz": gzip.compress(create_png())}, rng)
        assert torch.equal(sample["png"], sample["right.png.gz"])


def test_handler_that_decodes_twice_gets_two_crops_shared_between_fields():
    image_decoder = ImageDecoder(16, crop="random-resized")
    two_views = handle_extension("png", lambda data: torch.stack([image_decoder.decode(data) for _ in range(2)]))
    sample = Decoder([two_views])({"png": create_png(), "right.png": create_png()}, np.random.default_rng(0))
    assert not torch.equal(*sample["png"])
    assert torch.equal(sample["png"], sample["right.png"])


def test_takes_rng_and_has_user_code_are_independent():
    class UserHandler(ImageHandler):
        pass

    class UserDecoder(Decoder):
        pass

    user_function = handle_extension("csv", len)
    for decoder, expected in [
        (Decoder(["pil", "pickle", torch_audio, ImageDecoder(8)]), (False, False)),
        (Decoder([ImageDecoder(8, flip=True)]), (True, False)),
        (Decoder([ImageDecoder(8, crop="random"), user_function]), (True, True)),
        (Decoder(pre=[user_function]), (False, True)),
        (Decoder(post=[user_function]), (False, True)),
        (Decoder([UserHandler("l")]), (False, True)),
        (UserDecoder(), (False, True)),
    ]:
        assert (decoder.takes_rng, decoder.has_user_code) == expected
