"""Finding and seeding the random generators that the function of a `FunctionSource` may use.

Each chunk of inputs gets a copy of the function, and each forked worker gets a copy of the modules. Without reseeding,
all copies would generate the same numbers. The calling process therefore takes one seed from each generator, and each
chunk derives its seed from that.
"""

import copy
import io
import random
import site
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from streamshard.tasks.pickling import CodePickler

AttributePath = tuple[Any, ...]
"""A module's name, and the keys that lead from there to a generator."""

_SEED_LIMIT = 1 << 62
_GLOBAL_GENERATORS = [("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")]
_MAX_DEPTH, _MAX_CONTAINER_SIZE = 4, 64
"""The limits of the search in a module's objects. Larger containers are assumed to contain data."""


def _is_generator(value: Any) -> bool:
    generator_types = (random.Random, np.random.Generator, np.random.RandomState)
    is_known_type = issubclass(
        type(value), (*generator_types, getattr(sys.modules.get("torch"), "Generator", generator_types))
    )
    return is_known_type and type(value) is not random.SystemRandom


def _get_module_name(value: Any) -> str | None:
    if issubclass(type(value), ModuleType):
        return _get_children(value).get("__name__")
    return value.__module__ if issubclass(type(value), (FunctionType, type)) else None


def _get_children(value: Any) -> dict[Any, Any]:
    if type(value) in (dict, list, tuple):
        return (
            {} if len(value) > _MAX_CONTAINER_SIZE else dict(value.items() if type(value) is dict else enumerate(value))
        )
    with suppress(AttributeError):  # `vars` would trigger a lazy proxy.
        return dict(object.__getattribute__(value, "__dict__"))
    return {}


def find_generators(function: Any) -> tuple[list[Any], list[AttributePath]]:
    """Return the generators in the pickle of `function`, and the paths of global and module-level ones."""
    pickled_generators: dict[int, Any] = {}
    module_names: dict[str | None, None] = {}

    class Finder(CodePickler):
        def reducer_override(self, value: Any) -> Any:
            if _is_generator(value):
                pickled_generators[id(value)] = value
            module_names[_get_module_name(value)] = None
            return super().reducer_override(value)

    Finder(io.BytesIO()).dump(function)
    paths: dict[int, AttributePath] = {
        id(generator): path for path in _GLOBAL_GENERATORS if (generator := get_generator(path)) is not None
    }
    site_directories = (*site.getsitepackages(), site.getusersitepackages())
    for name in (pending_modules := list(module_names)):
        if name not in sys.modules or name == "__main__" or name.partition(".")[0] in sys.stdlib_module_names:
            continue
        namespace = _get_children(sys.modules[name])
        for path, value in _search_generators((name,), namespace):
            paths.setdefault(id(value), path)
        if not str(namespace.get("__file__")).startswith(site_directories):  # Imports are followed only in user code.
            pending_modules += [
                other
                for other in dict.fromkeys(map(_get_module_name, namespace.values()))
                if other not in pending_modules
            ]
    return list(pickled_generators.values()), list(paths.values())


def _search_generators(path: AttributePath, children: dict[Any, Any]) -> Iterator[tuple[AttributePath, Any]]:
    for key, value in children.items():
        if type(key) not in (str, int) or str(key).startswith("__") or _get_module_name(value):
            continue
        if _is_generator(value):
            yield (*path, key), value
        elif len(path) < _MAX_DEPTH and len(grandchildren := _get_children(value)) <= _MAX_CONTAINER_SIZE:
            yield from _search_generators((*path, key), grandchildren)


def get_generator(path: AttributePath) -> Any:
    """Return the generator at `path`, or None if this process has none there."""
    value: Any = sys.modules.get(path[0])
    for key in path[1:]:
        value = _get_children(value).get(key)
    return value if _is_generator(value) else None


def draw_seed(generator: Any) -> int:
    """Return a random seed from `generator`."""
    if isinstance(generator, random.Random):
        return generator.randrange(_SEED_LIMIT)
    if hasattr(generator, "manual_seed"):
        return int(sys.modules["torch"].randint(_SEED_LIMIT, (), generator=generator, device=generator.device))
    return int.from_bytes(generator.bytes(8), "little") % _SEED_LIMIT


def set_seed(generator: Any, seed: int) -> None:
    """Reset `generator` to `seed`."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):  # Unlike `state`, this includes the seed sequence for `spawn`.
        bit_generator: Any = generator.bit_generator
        bit_generator.__setstate__(type(bit_generator)(seed).__getstate__())
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(getattr(np.random, generator.get_state(legacy=False)["bit_generator"])(seed).state)
    else:
        generator.manual_seed(seed)


def save_state(generator: Any) -> Callable[[], object]:
    """Return a function that restores the current state of `generator`."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        bit_generator: Any = generator.bit_generator
        return partial(bit_generator.__setstate__, copy.deepcopy(bit_generator.__getstate__()))
    state = generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else generator.get_state()
    return partial(generator.set_state, state)
