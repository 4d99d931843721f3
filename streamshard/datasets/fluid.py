"""The chained methods that datasets and loaders share. Each returns a new object, and leaves the old one unchanged."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from streamshard.codecs.decode import HandlerSpec
from streamshard.pipeline.handlers import Handler, reraise_exception
from streamshard.sources.join import Join
from streamshard.stages.batch import Batched, CollationFn
from streamshard.stages.bucket import Bucketed
from streamshard.stages.collate import default_collation_fn
from streamshard.stages.decode import Decode
from streamshard.stages.fields import FieldSpec, Rename, ToTuple
from streamshard.stages.flatten import FlatMap, Unbatched, Unlisted
from streamshard.stages.map import Map, MapDict, MapTuple, RandomMap, Select
from streamshard.stages.pack import Packed
from streamshard.stages.shuffle import Shuffle
from streamshard.stages.subsample import RandomSample, Slice
from streamshard.storage.patterns import Urls


def _create_webdataset_stage(name: str, *args: Any, **kwargs: Any) -> Any:
    from webdataset import filters

    return getattr(filters, name)(*args, **kwargs)


class FluidInterface:
    """Gives a class with `compose` the chained methods. Each takes the arguments of the stage of the same name."""

    def compose(self, *stages: Any) -> Self:
        raise NotImplementedError

    def shuffle(self, size: int, **kw: Any) -> Self:
        """Mix samples through a buffer of `size`. See `streamshard.shuffle`."""
        return self.compose(Shuffle(size, **kw)) if size >= 1 else self.compose()

    def decode(self, *handlers: HandlerSpec, **kw: Any) -> Self:
        """Decode fields by their extensions. See `streamshard.decode`."""
        return self.compose(Decode(*handlers, **kw))

    def map(
        self,
        f: Callable[[Any], Any],
        handler: Handler = reraise_exception,
        *,
        drops: bool = False,
        uses_rng: bool = True,
    ) -> Self:
        """Replace each sample with `f(sample)`. See `streamshard.map`."""
        return self.compose(Map(f, handler, drops=drops, uses_rng=uses_rng))

    def random_map(
        self, f: Callable[[Any, np.random.Generator], Any], handler: Handler = reraise_exception, *, drops: bool = False
    ) -> Self:
        """Replace each sample with `f(sample, rng)`. See `streamshard.random_map`."""
        return self.compose(RandomMap(f, handler, drops=drops))

    def map_dict(
        self, handler: Handler = reraise_exception, *, uses_rng: bool = True, **functions: Callable[[Any], Any]
    ) -> Self:
        """Apply a function to each named field. See `streamshard.map_dict`."""
        return self.compose(MapDict(handler, uses_rng=uses_rng, **functions))

    def map_tuple(
        self, *functions: Callable[[Any], Any] | None, handler: Handler = reraise_exception, uses_rng: bool = True
    ) -> Self:
        """Apply a function to each element. See `streamshard.map_tuple`."""
        return self.compose(MapTuple(*functions, handler=handler, uses_rng=uses_rng))

    def flat_map(
        self, f: Callable[[Any], Iterable[Any]], handler: Handler = reraise_exception, *, uses_rng: bool = True
    ) -> Self:
        """Replace each sample with all that `f` returns or yields. See `streamshard.flat_map`."""
        return self.compose(FlatMap(f, handler, uses_rng=uses_rng))

    def select(
        self, predicate: Callable[[Any], object], handler: Handler = reraise_exception, *, uses_rng: bool = True
    ) -> Self:
        """Keep the samples for which `predicate` is true. See `streamshard.select`."""
        return self.compose(Select(predicate, handler, uses_rng=uses_rng))

    def rename(self, **kw: Any) -> Self:
        """Give fields new names. See `streamshard.rename`."""
        return self.compose(Rename(**kw))

    def to_tuple(self, *fields: FieldSpec, **kw: Any) -> Self:
        """Turn each dict into a tuple of `fields`. See `streamshard.to_tuple`."""
        return self.compose(ToTuple(*fields, **kw))

    def slice(self, *bounds: int | None) -> Self:
        """Apply `itertools.islice` with `bounds` in each worker."""
        return self.compose(Slice(*bounds))

    def rsample(self, p: float = 0.5) -> Self:
        """Keep each sample with probability `p`."""
        return self.compose(RandomSample(p))

    def join(self, urls: Urls) -> Self:
        """Add the fields of the parallel shards `urls`, by key. See `streamshard.join`."""
        return self.compose(Join(urls))

    def batched(
        self,
        batchsize: int,
        collation_fn: CollationFn = default_collation_fn,
        partial: bool = True,
        *,
        uses_rng: bool = True,
    ) -> Self:
        """Make batches of `batchsize` samples. See `streamshard.batched`."""
        return self.compose(Batched(batchsize, collation_fn, partial, uses_rng=uses_rng))

    def unbatched(self) -> Self:
        """Split batches into tuples or dicts."""
        return self.compose(Unbatched())

    def listed(self, batchsize: int, partial: bool = True) -> Self:
        """Make lists of `batchsize` samples. With `partial`, the last list may be shorter."""
        return self.compose(Batched(batchsize, None, partial))

    def unlisted(self) -> Self:
        """Split lists of samples into samples."""
        return self.compose(Unlisted())

    def bucketed(self, budget: float, *args: Any, **kw: Any) -> Self:
        """Make batches of samples of similar length, within `budget`. See `streamshard.bucketed`."""
        return self.compose(Bucketed(budget, *args, **kw))

    def packed(self, length: int, field: str | int | None = None, **kw: Any) -> Self:
        """Pack the token sequences in `field` into rows of `length`. See `streamshard.packed`."""
        return self.compose(Packed(length, field, **kw))

    def rename_keys(self, *args: Any, **kw: Any) -> Self:
        """Add webdataset's `rename_keys` stage, which receives `*args` and `**kw`."""
        return self.compose(_create_webdataset_stage("rename_keys", *args, **kw))

    def extract_keys(self, *args: Any, **kw: Any) -> Self:
        """Add webdataset's `extract_keys` stage, which receives `*args` and `**kw`."""
        return self.compose(_create_webdataset_stage("extract_keys", *args, **kw))

    def xdecode(self, *args: Any, **kw: Any) -> Self:
        """Add webdataset's `xdecode` stage, which receives `*args` and `**kw`."""
        return self.compose(_create_webdataset_stage("xdecode", *args, **kw))

    def log_keys(self, logfile: str | None = None) -> Self:
        """Add webdataset's `log_keys` stage, which writes the keys to `logfile`."""
        return self.compose(_create_webdataset_stage("log_keys", logfile))

    def mcached(self) -> Self:
        """Add webdataset's in-memory cache."""
        return self.compose(_create_webdataset_stage("Cached"))

    def lmdb_cached(self, *args: Any, **kw: Any) -> Self:
        """Add webdataset's LMDB cache, which receives `*args` and `**kw`."""
        return self.compose(_create_webdataset_stage("LMDBCached", *args, **kw))
