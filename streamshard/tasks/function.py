"""A user-defined function as a source of samples."""

import contextlib
import inspect
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from xxhash import xxh3_128

from streamshard.codecs.tensors import compact_tensors
from streamshard.tar.records import Record, create_record_encoder
from streamshard.tasks.generators import AttributePath, draw_seed, find_generators, get_generator, save_state, set_seed
from streamshard.tasks.output_pattern import OutputPattern
from streamshard.tasks.pickling import CodePickler, pickle_code
from streamshard.tasks.runner import Runner
from streamshard.tasks.source import SourceSamples, WriteSource
from streamshard.tasks.spill import TASK_MEMORY_BYTES, SpillDirectory, SpillIndex

_MAX_CHUNK_SIZE = 16384


@dataclass(frozen=True)
class FunctionSource(WriteSource):
    """A source for `write` that calls a function on each input, in the workers.

        write(FunctionSource(lambda n: {"txt": str(n), "cls": n % 10}, range(1000)), "out/train-%06d.tar")

    Args:
        make: A function from an input to a sample as `TarWriter` takes it, an iterable of samples, or None. It may be a
            lambda or a closure. A sample without `__key__` is named by the index of its input.
        inputs: The picklable inputs.
    """

    make: Callable[[Any], dict[str, Any] | Iterable[dict[str, Any]] | None]
    inputs: Iterable[Any]

    @contextlib.contextmanager
    def restore_on_failure(self) -> Iterator[None]:
        """Restore the state of the function's random generators if the write fails."""
        # The generators are part of the function's pickle, whose hash lets a retry reuse spilled samples.
        with contextlib.ExitStack() as on_failure:
            for generator in find_generators(self.make)[0]:
                on_failure.callback(save_state(generator))
            yield
            on_failure.pop_all()

    def spill_samples(self, spill: SpillDirectory, runner: Runner, target: OutputPattern) -> SourceSamples:
        """Call the function on chunks of the inputs in parallel. See `WriteSource.spill_samples`."""
        pickled_generators, paths = find_generators(self.make)
        code = pickle_code((self.make, pickled_generators))
        seeds = _Seeds(
            list(map(draw_seed, pickled_generators)),
            {path: draw_seed(get_generator(path)) for path in paths},
            _get_thread_id(),
        )
        config_hash = xxh3_128(code + repr((spill.seed, spill.shuffle)).encode())
        # A function from a module is pickled by its name alone.
        with contextlib.suppress(OSError, TypeError):
            config_hash.update(inspect.getsource(inspect.getmodule(self.make) or self.make).encode())
        total = len(self.inputs) if isinstance(self.inputs, Sized) else None

        def create_tasks() -> Iterator[_InputTask]:
            for first_index, count, inputs in _pickle_chunks(self.inputs, total):
                name = config_hash.copy()
                name.update(b"%d;" % first_index + inputs)
                yield _InputTask(spill, name.hexdigest(), code, seeds, first_index, count, inputs)

        with runner.create_progress_bar("Making", "inputs", total) as progress_bar:
            results = runner.map(_spill_inputs, create_tasks(), lambda result: progress_bar.update(result[0]))
        return SourceSamples([part for _, part in results])


class _Seeds(NamedTuple):
    pickled: list[int]
    by_path: dict[AttributePath, int]
    caller: tuple[int, int]


def _get_thread_id() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


class _InputTask(NamedTuple):
    spill: SpillDirectory
    name: str
    code: bytes
    seeds: _Seeds
    first_index: int
    size: int
    inputs: bytes


def _pickle_chunks(inputs: Iterable[Any], total: int | None) -> Iterator[tuple[int, int, bytes]]:
    """Yield the first index, the length and the pickle of each chunk of `inputs`.

    There are enough chunks to keep a cluster busy if each input is slow, and few enough if each is fast.
    """
    input_iterator = iter(inputs)
    first_index, max_chunk_size = 0, 1
    while True:
        preferred_size = first_index // 16 if total is None else total // 128
        chunk_size = max(min(preferred_size, max_chunk_size), 1)
        stream, input_count = io.BytesIO(), 0
        pickler = _InputPickler(stream)
        groups: Iterable[Any]
        if isinstance(inputs, (range, list, tuple)):
            groups = [inputs[first_index : first_index + chunk_size]]
        else:  # An iterator may modify an item when it is advanced, so each item is pickled immediately.
            groups = zip(islice(input_iterator, chunk_size))
        for group in groups:
            pickler.dump(group)
            pickler.clear_memo()
            input_count += len(group)
        if not input_count:
            return
        yield first_index, input_count, stream.getvalue()
        first_index += input_count
        max_chunk_size = min(input_count * TASK_MEMORY_BYTES // (4 * stream.tell()), _MAX_CHUNK_SIZE)


class _InputPickler(CodePickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
            return compact_tensors(value).__reduce_ex__(self.proto)
        return super().reducer_override(value)


def _unpickle_inputs(inputs: bytes) -> Iterator[Any]:
    stream = io.BytesIO(inputs)
    while stream.tell() < len(inputs):
        yield from pickle.load(stream)


def _spill_inputs(task: _InputTask) -> tuple[int, SpillIndex]:
    with contextlib.ExitStack() as stack:
        # Other threads share the generators, and restoring a state there would repeat random numbers.
        if task.seeds.caller == _get_thread_id():
            for generator in filter(None, map(get_generator, task.seeds.by_path)):
                stack.callback(save_state(generator))
        return task.size, task.spill.store_once(task.name, task.name, lambda: _generate_records(task))


def _generate_records(task: _InputTask) -> Iterator[Record | None]:
    (make, pickled_generators), encode_record, seeds = pickle.loads(task.code), create_record_encoder(), task.seeds
    for generator, seed in zip(
        [*pickled_generators, *map(get_generator, seeds.by_path)], [*seeds.pickled, *seeds.by_path.values()]
    ):
        if generator is not None:
            set_seed(generator, seed + task.first_index)
    for index, item in enumerate(_unpickle_inputs(task.inputs), task.first_index):
        result = make(item)
        if isinstance(result, dict):
            yield encode_record(result if "__key__" in result else {**result, "__key__": f"{index:09d}"})
        elif result is None:
            yield None
        else:
            for number, sample in enumerate(result if isinstance(result, Iterable) else [result]):
                if not isinstance(sample, dict):
                    raise ValueError(f"make returned a {type(sample).__name__} for input {index}, not a dict.")
                yield encode_record({"__key__": f"{index:09d}_{number:06d}", **sample})
