"""Finding the samples of indexed shards by key."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from streamshard.errors import ShardError
from streamshard.storage.urls import redact_url
from streamshard.tar.catalog import Catalog
from streamshard.tar.indexed import IndexedShards

NOT_FOUND = -1


def hash_keys(keys: Sequence[str]) -> np.ndarray:
    """Return a 64-bit hash of each of `keys`."""
    return np.fromiter((xxh3_64_intdigest(key.encode(errors="surrogatepass")) for key in keys), np.uint64, len(keys))


class KeyIndex:
    """The catalog positions of the keys in the consecutive `shards`, at 16 bytes for each. Only indexes are read."""

    def __init__(self, catalog: Catalog, indexed_shards: IndexedShards, shards: range) -> None:
        hashes = np.concatenate([hash_keys(indexed_shards.read_shard_table(shard).get_keys()) for shard in shards])
        self._positions = np.argsort(hashes)
        self._positions += catalog.firsts[shards.start]
        hashes.sort()
        self._hashes = hashes
        self._colliding_keys: dict[str, int] = {}
        repeats = np.flatnonzero(hashes[1:] == hashes[:-1])
        for index in np.union1d(repeats, repeats + 1):
            position = int(self._positions[index])
            (key,) = indexed_shards.read_table(*catalog.locate(np.array([position]))).get_keys()
            if (other_position := self._colliding_keys.setdefault(key, position)) != position:
                numbers = np.unique(catalog.locate(np.array([position, other_position]))[0]).tolist()
                urls = " and ".join(redact_url(catalog.urls[number]) for number in numbers)
                raise ShardError(
                    f"The joined shards have the key {key!r} twice, in {urls}, so they cannot be joined by key. "
                    'Write each sample once; a loader with tail="pad" repeats some.'
                )

    def find_positions(self, keys: Sequence[str]) -> np.ndarray:
        """Return the position of each of `keys`, or `NOT_FOUND`. An absent key may get the position of another key."""
        hashes = hash_keys(keys)
        indices = self._hashes.searchsorted(hashes)
        is_found = self._hashes.searchsorted(hashes, "right") > indices
        positions = np.full(len(keys), NOT_FOUND)
        positions[is_found] = self._positions[indices[is_found]]
        if self._colliding_keys:
            return np.array([self._colliding_keys.get(key, position) for key, position in zip(keys, positions)])
        return positions
