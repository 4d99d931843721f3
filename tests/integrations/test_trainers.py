"""The checks are in lightning_jobs.py and transformers_jobs.py, which only the launcher process imports."""

from importlib import import_module

import pytest


def run_check(framework, name, *args):
    getattr(import_module(f"tests.integrations.{framework}_jobs"), name)(*args)


@pytest.mark.parametrize(
    ("mode", "has_length", "limit"),
    [
        (None, False, 3),
        ("max_size_cycle", False, None),
        pytest.param("max_size_cycle", False, 9, marks=pytest.mark.slow),
        pytest.param("max_size_cycle", True, None, marks=pytest.mark.slow),
        pytest.param("min_size", False, None, marks=pytest.mark.slow),
        pytest.param("max_size", False, None, marks=pytest.mark.slow),
    ],
)
def test_lightning_resumes_at_every_step(launch, tmp_path, mode, has_length, limit):
    launch(run_check, "lightning", "check_resume_at_every_step", tmp_path, mode, has_length, limit)


def test_fabric_splits_and_resumes(launch, tmp_path):
    launch(run_check, "lightning", "check_fabric", tmp_path)


def test_stock_trainer_reads_each_sample_once_in_both_dispatch_modes(launch, tmp_path):
    launch(run_check, "transformers", "check_stock_trainer", tmp_path)


def test_streaming_trainer_evaluates_each_sample_once(launch, tmp_path):
    launch(run_check, "transformers", "check_evaluation", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_epochs_with_length_stay_complete_after_layout_change(launch, tmp_path, framework):
    launch(run_check, framework, "check_epoch_length_after_layout_change", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_killed_job_on_packed_mix_resumes_on_two_and_three_ranks(launch, tmp_path, framework):
    launch(run_check, framework, "check_kill_and_restart", tmp_path)


def test_trainer_example_learns_and_resumes(launch, tmp_path):
    launch(run_check, "transformers", "check_example", tmp_path)
