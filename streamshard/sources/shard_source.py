"""The settings that a source takes from its shard list."""

from typing import Any

from streamshard.sources.shard_list import ShardList
from streamshard.sources.source import Source


class ShardListSource(Source):
    def __init__(self, shard_list: ShardList, seed: int) -> None:
        self.shard_list = shard_list
        self.seed, self.has_default_seed = seed, shard_list.seed is None
        self.explicit_rank = shard_list.explicit_rank
        self.splits = shard_list.split != "none"
        self.is_infinite = shard_list.split == "resample"
        self.is_shuffled = shard_list.shuffle or self.is_infinite or shard_list.sampler is not None
        self.ranks_per_node = shard_list.ranks_per_node

    def describe_data(self) -> dict[str, Any]:
        shard_list = self.shard_list
        return {"split": shard_list.split, "shardshuffle": self.is_shuffled, "node_affinity": shard_list.node_affinity}
