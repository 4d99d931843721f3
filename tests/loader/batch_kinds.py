"""Types that collation functions return. Each has a function that wraps a matrix, and one that gets its tensor."""

from collections import OrderedDict, UserDict
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import torch
from torch.nn.utils.rnn import pack_sequence


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str = "record"


class Graph:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return Graph(self.x.pin_memory())

    def to(self, device):
        return Graph(self.x.to(device))


BATCH_TYPES = {
    "OrderedDict": (lambda x: OrderedDict(x=x), itemgetter("x")),
    "UserDict": (lambda x: UserDict(x=x), itemgetter("x")),
    "dataclass": (Record, attrgetter("x")),
    "custom methods": (Graph, attrgetter("x")),
    "nested containers": (lambda x: [{"a": (Record(x), x.shape, None)}], lambda batch: batch[0]["a"][0].x),
    "PackedSequence": (lambda x: pack_sequence(list(x)), attrgetter("data")),
    "sparse": (torch.Tensor.to_sparse, lambda batch: batch),
    "expanded": (lambda x: x[:1].expand(4, 3), lambda batch: batch),
}
