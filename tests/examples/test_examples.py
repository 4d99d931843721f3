import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "tools" / "examples"


@pytest.fixture
def run_example(tmp_path):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda name: runpy.run_path(str(EXAMPLES / name))["main"](str(tmp_path))
    torch.set_num_threads(thread_count)


def test_image_classifier_reaches_expected_accuracy(run_example):
    assert run_example("image_classifier.py") > 0.85


def test_contrastive_encoders_reach_expected_accuracy_on_a_mix(run_example):
    assert run_example("contrastive_mix.py") > 0.7


def test_language_model_reaches_expected_perplexity_on_packed_rows(run_example):
    assert run_example("packed_language_model.py") < 1.5
