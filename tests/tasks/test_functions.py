"""Functions and inputs that have state."""

import os
import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import pytest
import torch

import streamshard as ss

pytestmark = pytest.mark.slow

if TYPE_CHECKING:
    from collections.abc import Mapping

_MODULE_GENERATOR = np.random.default_rng()
_AUGMENT = SimpleNamespace(steps=[SimpleNamespace(generator=random.Random())])


def _sample_from_module(_, scale=1):
    return {"json": _MODULE_GENERATOR.random() * scale}


class _SampleFromObject:
    def __call__(self, _):
        return {"json": _AUGMENT.steps[0].generator.random()}


def _create_sampler(generate):
    return lambda _: {"json": float(generate())}


def _seed_module(seed):
    _MODULE_GENERATOR.bit_generator.state = np.random.PCG64(seed).state
    return _sample_from_module


def _create_torch_sampler(seed):
    generator = torch.Generator().manual_seed(seed)
    return _create_sampler(lambda: torch.rand((), generator=generator, dtype=torch.double))


FUNCTION_FACTORIES = {
    "random": lambda seed: (random.seed(seed), _create_sampler(lambda: random.random()))[1],
    "numpy": lambda seed: (np.random.seed(seed), _create_sampler(lambda: np.random.random()))[1],
    "torch": lambda seed: (torch.manual_seed(seed), _create_sampler(lambda: torch.rand((), dtype=torch.double)))[1],
    "a Random": lambda seed: _create_sampler(random.Random(seed).random),
    "a Generator": lambda seed: _create_sampler(np.random.default_rng(seed).random),
    "a RandomState": lambda seed: _create_sampler(np.random.RandomState(seed).rand),
    "a generator of torch": _create_torch_sampler,
    "a RandomState of PCG64": lambda seed: _create_sampler(np.random.RandomState(np.random.PCG64(seed)).rand),
    "spawned": lambda seed: _create_sampler(lambda parent=np.random.default_rng(seed): parent.spawn(1)[0].random()),  # noqa: B008
    "a module's": _seed_module,
    "a module's, through a partial": lambda seed: partial(_seed_module(seed), scale=2),
    "a module's, through a lambda": lambda seed: _seed_module(seed) and (lambda n: _sample_from_module(n)),
    "an object's in a module": lambda seed: _AUGMENT.steps[0].generator.seed(seed) or _SampleFromObject(),
}


def write_and_read(directory, make, inputs, field="json", workers=1):
    ss.write(ss.FunctionSource(make, inputs), directory / "t-%d.tar", shuffle=False, workers=workers)
    return [sample[field] for sample in ss.WebDataset(directory).decode()]


@pytest.mark.parametrize("name", FUNCTION_FACTORIES)
def test_random_values_are_distinct_and_determined_by_application_seed(tmp_path, name):
    make = FUNCTION_FACTORIES[name](1)
    train, validation = (write_and_read(tmp_path / part, make, range(260)) for part in ("train", "validation"))
    assert len({*train, *validation}) == 520
    assert write_and_read(tmp_path / "again", FUNCTION_FACTORIES[name](1), range(260), workers=2) == train
    assert write_and_read(tmp_path / "other", FUNCTION_FACTORIES[name](2), range(260)) != train


def test_application_random_state_is_independent_of_worker_count(tmp_path):
    def run(workers):
        random.seed(0)
        inputs = (n for n in range(300) if random.random() < 0.5)
        return write_and_read(
            tmp_path / f"{workers}", lambda n: {"json": [n, random.random()]}, inputs, workers=workers
        )

    assert (run(1), random.random()) == (run(2), random.random())


def test_interrupted_write_with_random_function_resumes_in_same_process(tmp_path, monkeypatch):
    def write(directory, make):
        ss.write(ss.FunctionSource(make, range(40)), directory / "t-%d.tar", max_count=10, workers=1)
        return [sample["json"] for sample in ss.WebDataset(directory)]

    def interrupt_at_manifest(source, destination, replace=os.replace):
        if str(destination).endswith(".manifest.json") and any((tmp_path / "twice").glob("*.tar")):
            raise KeyboardInterrupt
        replace(source, destination)

    make = FUNCTION_FACTORIES["a Generator"](1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupt_at_manifest)
        write(tmp_path / "twice", make)
    assert write(tmp_path / "twice", make) == write(tmp_path / "once", FUNCTION_FACTORIES["a Generator"](1))


def test_input_iterator_may_reuse_one_object(tmp_path):
    def inputs():
        row = {"values": np.zeros(1)}
        for row["values"][0] in range(200):
            yield row

    assert write_and_read(tmp_path, lambda row: {"cls": row["values"][0]}, inputs(), "cls") == list(range(200))


@pytest.mark.parametrize("kind", [list, torch.utils.data.TensorDataset])
def test_tensor_row_is_pickled_without_its_base_storage(tmp_path, kind):
    rows = kind(torch.zeros(20, 1, 100))
    assert write_and_read(tmp_path, lambda row: {"cls": row[0].untyped_storage().nbytes()}, rows, "cls") == [400] * 20


def test_shard_that_cannot_be_indexed_is_written_without_index(tmp_path):
    def make(number):
        return {"__key__": f"{number}"} | {f"{frame}.txt": "" for frame in range(1 if number else 400)}

    with (
        pytest.warns(UserWarning, match="without an index"),
        ss.ShardWriter(tmp_path / "a/%d.tar", maxcount=4000) as writer,
    ):
        for number in range(4010):
            writer.write(make(number))
    with pytest.warns(UserWarning, match="without an index"):
        ss.write(ss.FunctionSource(make, range(4010)), tmp_path / "b/%d.tar", max_count=4000, shuffle=False, workers=1)
    for directory in (tmp_path / "a", tmp_path / "b"):
        assert [sample["__key__"] for sample in ss.WebDataset(directory)] == list(map(str, range(4010)))
        assert not ss.verify(directory, require=[]).faults


def test_annotations_may_use_type_checking_imports(tmp_path):
    def function(n: int) -> Mapping:
        return {"cls": n}

    @dataclass
    class SampleFactory:
        table: Mapping

        def __call__(self, n):
            return function(self.table[n])

    ss.write(ss.FunctionSource(SampleFactory({0: 5, 1: 7}), range(2)), f"{tmp_path}/%d.tar", workers=2)
    assert sorted(sample["cls"] for sample in ss.WebDataset(tmp_path).decode()) == [5, 7]
