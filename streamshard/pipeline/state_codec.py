"""Encoding states as short text. docs/formats.md describes the format."""

import base64
import json
import zlib
from typing import Any

import numpy as np

from streamshard.pipeline.keys import NO_KEYS, Keys, concatenate_keys
from streamshard.pipeline.state import InputState, State

_MAX_DECOMPRESSED_SIZE = 1 << 28
_NO_MEMBERS = -1


def compress_to_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def decompress_text(text: str) -> bytes:
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(base64.b64decode(text, validate=True), _MAX_DECOMPRESSED_SIZE)
    if text and not decompressor.eof:
        raise ValueError(f"compressed data is truncated or exceeds {_MAX_DECOMPRESSED_SIZE:,} bytes")
    return data


def encode_integers(values: np.ndarray) -> bytes:
    """Return the differences between consecutive values, one byte plane after the other, which compresses well."""
    return np.diff(values, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes()


def decode_integers(data: bytes) -> np.ndarray:
    planes = np.frombuffer(data, np.uint8).reshape(8, -1)
    return np.cumsum(np.ascontiguousarray(planes.T).view("<i8").reshape(-1))


def encode_states(states: list[InputState]) -> str:
    """Return a tree in JSON, a newline, and the integers that the tree refers to; compressed, and in base64."""
    encoder = _Encoder()
    tree = json.dumps([encoder.encode_input(state) for state in states], separators=(",", ":"))
    integers = np.concatenate([np.empty(0, np.int64), *encoder.arrays])
    return compress_to_text(tree.encode() + b"\n" + encode_integers(integers))


def decode_states(text: str) -> list[InputState]:
    tree, _, integers = decompress_text(text).partition(b"\n")
    decoder = _Decoder(decode_integers(integers))
    return [decoder.decode_input(item) for item in json.loads(tree)]


class _Encoder:
    """Arrays are stored in the order of traversal, and the tree has only their shapes."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def encode_input(self, state: InputState) -> list[Any]:
        return [self._encode_state(state.parent), self._encode_keys(state.pending), state.is_exhausted]

    def _encode_state(self, state: State) -> list[Any]:
        counters = {name: self._encode_counter(value) for name, value in state.counters.items()}
        return [counters, {str(label): self.encode_input(item) for label, item in state.inputs.items()}]

    def _encode_counter(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return {"array": self._encode_array(value)}
        return {"state": self._encode_state(value)} if isinstance(value, State) else value

    def _encode_array(self, values: np.ndarray) -> int:
        self.arrays.append(values.reshape(-1))
        return values.size

    def _encode_keys(self, keys: Keys) -> list[Any] | None:
        if not len(keys):
            return None
        self._encode_array(keys.table.T)
        if keys.members is None:
            return list(keys.table.shape)
        # Many keys may share their members, as the samples of one batch do.
        distinct = {id(members): members for members in keys.get_members() if members is not None}
        groups = {identity: members for identity, members in distinct.items() if isinstance(members, Keys)}
        states = {identity: members for identity, members in distinct.items() if identity not in groups}
        indices = {identity: index for index, identity in enumerate([*groups, *states])}
        self._encode_array(np.array([indices.get(id(members), _NO_MEMBERS) for members in keys.get_members()]))
        self._encode_array(np.array([len(group) for group in groups.values()], np.int64))
        encoded_groups = self._encode_keys(concatenate_keys(groups.values()))
        return [*keys.table.shape, len(groups), encoded_groups, [self._encode_state(item) for item in states.values()]]


class _Decoder:
    def __init__(self, integers: np.ndarray) -> None:
        self._integers = integers

    def decode_input(self, encoded: list[Any]) -> InputState:
        parent, pending, is_exhausted = encoded
        return InputState(self._decode_state(parent), (self._decode_keys(pending),), bool(is_exhausted))

    def _decode_state(self, encoded: list[Any]) -> State:
        counters, inputs = encoded
        counters = {name: self._decode_counter(value) for name, value in counters.items()}
        return State(counters, {int(label): self.decode_input(item) for label, item in inputs.items()})

    def _decode_counter(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return self._decode_array(value["array"]) if "array" in value else self._decode_state(value["state"])

    def _decode_array(self, size: int) -> np.ndarray:
        if not 0 <= size <= len(self._integers):
            raise ValueError(f"it refers to {size:,} integers, and {len(self._integers):,} are left")
        values, self._integers = self._integers[:size], self._integers[size:]
        return values

    def _decode_keys(self, encoded: list[Any] | None) -> Keys:
        if encoded is None:
            return NO_KEYS
        count, width, *members = encoded
        table = np.ascontiguousarray(self._decode_array(count * width).reshape(width, count).T)
        if not members:
            return Keys(table)
        group_count, encoded_groups, states = members
        indices, ends = self._decode_array(count), np.cumsum(self._decode_array(group_count)).tolist()
        grouped = self._decode_keys(encoded_groups)
        distinct = [*map(grouped.slice, [0, *ends], ends), *map(self._decode_state, states), None]
        return Keys(table, np.fromiter(distinct, object, len(distinct))[indices])
