"""The load that step balancing puts on the store, with ranks simulated by threads."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from streamshard.distributed import channel
from streamshard.distributed.ranks import Rank

ROUND_COUNT = 3


class CountingStore:
    """Counts the requests to a real store, and their bytes. Polls count apart: their number depends on the wait."""

    def __init__(self):
        self.store, self.counts, self.lock = dist.HashStore(), Counter(), threading.Lock()

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.store, name)(*arguments)
            byte_count = sum(len(value) for value in (*arguments, result) if isinstance(value, (str, bytes)))
            with self.lock:
                self.counts.update({"polls": 1} if name == "check" else {"requests": 1, "bytes": byte_count})
            return result

        return call


def measure_load(monkeypatch, rank_count):
    store, channels = CountingStore(), []
    monkeypatch.setattr(dist, "get_world_size", lambda: rank_count)
    for rank in range(rank_count):
        monkeypatch.setattr(channel, "_get_record", lambda: channel._ProcessRecord(store, "job"))
        channels.append(channel.Channel(Rank(rank, rank_count), "config", timeout=100))

    def run_rounds(own):
        own.commit()
        for step in range(ROUND_COUNT):
            own.post(step, "4", "")
            assert own.gather(step, "4", "to reach the step") == {}

    with ThreadPoolExecutor(rank_count) as pool:
        list(pool.map(run_rounds, channels))
    return store.counts


def test_the_load_grows_no_faster_than_the_number_of_ranks(monkeypatch):
    small, large = measure_load(monkeypatch, 16), measure_load(monkeypatch, 256)
    assert large["requests"] <= 16 * small["requests"]
    assert large["bytes"] <= 17 * small["bytes"]  # The rank numbers in keys and messages are longer.
