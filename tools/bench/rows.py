"""The parts of a section: rows, their contenders and their targets."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tools.bench.data import Data

RATE = "samples/s"
PEERS = ("webdataset", "spdl", "litdata", "dali")
FASTEST_PEER = "the fastest peer"


@dataclass(frozen=True)
class Shards:
    """The location of the data, as passed to a measured process."""

    data: Data
    directory: str
    urls: list[str]
    presigned_urls: list[str]
    """The URLs for clients that do not sign their requests. They equal `urls` except on S3."""
    options: dict | None = None


@dataclass(frozen=True)
class Entry:
    """One contender in a row. The first word of its name is its library."""

    name: str
    measure: Callable[[Shards], dict[str, float]]
    """Runs in a new process, and returns figures by unit."""
    data: Data | None
    form: str = "indexed"
    imports: tuple[str, ...] = ("streamshard.api",)
    """Modules that are imported before timing starts."""
    server: str | None = None
    latency: float | None = None
    """Seconds added to each request. For S3, any value, including 0, routes requests through the delaying proxy."""
    cold: bool = False

    @property
    def peer(self):
        return next((peer for peer in PEERS if self.name.startswith(peer)), None)


@dataclass(frozen=True)
class Target:
    """A bound on the figure of `name`, or on its ratio to that of `against`. Without a bound it is only reported."""

    name: str
    against: str | None = None
    minimum: float | None = None
    maximum: float | None = None
    unit: str = RATE
    alternative: bool = False
    """Whether meeting either this target or the previous one is sufficient."""


@dataclass(frozen=True)
class Row:
    name: str
    entries: list[Entry]
    targets: list[Target] = field(default_factory=list)
