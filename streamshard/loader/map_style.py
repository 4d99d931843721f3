"""Map-style datasets other than IndexedDataset. torch's DataLoader runs them, as the source of a pipeline."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from streamshard.executors.executor import WorkerSettings
from streamshard.executors.process import get_start_context
from streamshard.order.hashing import derive_seed
from streamshard.pipeline.nesting import get_current_context


class MapStyleSource:
    """Each iteration depends only on its epoch, because a resumed job has not made the earlier iterations."""

    def __init__(self, dataset: Any, settings: WorkerSettings, **keywords: Any) -> None:
        keywords |= vars(settings)
        keywords["multiprocessing_context"] = get_start_context(settings) if settings.num_workers else None
        keywords["persistent_workers"] = False  # They would be seeded only in their first iteration.
        self._torch_loader = torch_loader = DataLoader(dataset, **keywords)
        self._samplers: list[Any] = [
            torch_loader.sampler if torch_loader.batch_sampler is None else torch_loader.batch_sampler
        ]
        while (inner := getattr(self._samplers[-1], "sampler", None)) is not None and inner is not self._samplers[-1]:
            self._samplers.append(inner)
        generators = [getattr(sampler, "generator", None) for sampler in (torch_loader, *self._samplers)]
        self._seeders = list(
            {
                id(generator): _GeneratorSeeder(generator)
                for generator in generators
                if isinstance(generator, torch.Generator)
            }.values()
        )
        self._explicit_epoch: int | None = None

    def __len__(self) -> int:
        return len(self._torch_loader)

    def set_epoch(self, epoch: int) -> None:
        """An epoch that was set once must not undo the application's later calls to the sampler."""
        if epoch != self._explicit_epoch:
            self._explicit_epoch = epoch
            for sampler in self._samplers:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        states, batches = [seeder.create_state(get_current_context().epoch) for seeder in self._seeders], None
        while True:
            with ExitStack() as stack:
                for seeder, state in zip(self._seeders, states):
                    stack.enter_context(seeder.install(state))
                batches = iter(self._torch_loader) if batches is None else batches
                results = list(islice(batches, 1))
            if not results:
                return
            yield results.pop()


class _GeneratorSeeder:
    """Installs a state in a user's generator for each iteration, and keeps its seed: other loaders may share it."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._latest: tuple[int, int] | None = None
        """The seed and the epoch of the latest iteration."""

    def create_state(self, epoch: int) -> torch.Tensor:
        generator, seed = self._generator, self._generator.initial_seed()
        scratch = torch.Generator(generator.device)
        just_seeded = torch.equal(generator.get_state(), scratch.manual_seed(seed).get_state())
        torch.rand((), generator=generator, device=generator.device)
        # An application that gives it the same seed again wants the same iteration again.
        if not (just_seeded and self._latest is not None and self._latest[0] == seed):
            self._latest = seed, epoch
        return scratch.manual_seed(derive_seed(*self._latest)).get_state()

    @contextmanager
    def install(self, state: torch.Tensor) -> Iterator[None]:
        outer = self._generator.get_state()
        self._generator.set_state(state)
        try:
            yield
        finally:
            state.copy_(self._generator.get_state())
            self._generator.set_state(outer)
