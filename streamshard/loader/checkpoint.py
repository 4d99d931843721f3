"""Writing and reading a loader's state. docs/formats.md describes it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import orjson

from streamshard.datasets.identity import STATE_VERSION, describe_datasets, describe_structure
from streamshard.errors import StateError
from streamshard.loader.loader_plan import LoaderPlan
from streamshard.loader.position import Position, compute_consumed_counts, count_emitted_items
from streamshard.order.ids import MAX_WORKERS
from streamshard.order.partitioning import Blocks, Layout
from streamshard.pipeline.context import Context
from streamshard.pipeline.keys import NO_KEYS
from streamshard.pipeline.state import INITIAL_STATE, InputState, LayoutSegment, SourceLayout
from streamshard.pipeline.state_codec import decode_states, encode_states

_MAX_READERS = 1 << 20
_MAX_BATCH_SIZE = 1 << 24
_MAX_COUNT = 1 << 48


@dataclass(frozen=True)
class Checkpoint:
    """One rank's saved state."""

    position: Position
    rank: int
    segment: LayoutSegment
    """Its layout and, for one repetition of a seekable pipeline, all that it has read."""
    step_config: dict[str, Any]
    structure: str
    emitted_counts: list[int] | None
    """For a seekable pipeline, how many items each worker has emitted."""
    ranks_per_node: int

    @property
    def layout(self) -> Layout:
        return self.segment.sources[""].layout


def save_checkpoint(position: Position, loader_plan: LoaderPlan, context: Context) -> dict[str, Any]:
    """Return the state. Its keys never vary, and all that differs between ranks is in one string.

    Checkpoint libraries rely on the first when they load, and keep one rank's value for each key when they save.
    """
    plan, is_seekable, step = loader_plan.plan, loader_plan.is_seekable(context), position.repetition_step
    is_single_pass = is_seekable and not plan.is_looped and not plan.source.is_infinite
    consumed_counts = compute_consumed_counts(loader_plan, context, step) if is_single_pass else (0, 0)
    padding = InputState(INITIAL_STATE, (position.padding_keys,))
    cursor = {
        **describe_datasets(plan),
        "structure": describe_structure(loader_plan.template),
        "step_config": loader_plan.get_step_config(),
        "ranks_per_node": plan.source.ranks_per_node,
        "rank": context.rank.rank,
        "epoch": position.epoch,
        "step": position.step,
        "is_finished": position.is_finished,
        "repetition": position.repetition,
        "repetition_step": step,
        "segment": _encode_segment(LayoutSegment(plan.get_source_layouts(context), (), consumed_counts)),
        "history": list(map(_encode_segment, position.history)),
        "item_limit": position.item_limit,
        "digest": position.digest,
        "emitted_counts": count_emitted_items(loader_plan, context, step) if is_seekable else None,
        "state": None if position.state is None or is_seekable else encode_states([position.state, padding]),
        "can_replay": position.can_replay,
    }
    text = orjson.dumps(cursor)
    cursor_text = f"{zlib.crc32(text):08x}{text.decode()}"
    return {"version": STATE_VERSION, "epoch": position.epoch, "step": position.step, "cursor": cursor_text}


def _encode_segment(segment: LayoutSegment) -> dict[str, Any]:
    sources = {
        path: [astuple(layout), blocks and astuple(blocks)] for path, (layout, blocks) in segment.sources.items()
    }
    states = encode_states(list(map(InputState, segment.states))) if segment.states else None
    return {"sources": sources, "states": states, "consumed_counts": segment.consumed_counts}


@contextmanager
def report_damage() -> Iterator[None]:
    try:
        yield
    except StateError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, zlib.error) as error:
        raise StateError(f"The state is damaged, or not a WebLoader's: {type(error).__name__}: {error}.") from error


def read_cursor(state: dict[str, Any]) -> dict[str, Any]:
    checksum, text = state["cursor"][:8], state["cursor"][8:].encode()
    if int(checksum, 16) != zlib.crc32(text):
        raise ValueError(f"its checksum is {checksum}, and that of its content {zlib.crc32(text):08x}")
    return orjson.loads(text)


def parse_checkpoint(cursor: dict[str, Any]) -> Checkpoint:
    """Raise ValueError for values that no loader could have saved: anyone can compute a new checksum."""
    state, padding = (None, None) if cursor["state"] is None else decode_states(cursor["state"])
    position = Position(
        check_count(cursor["epoch"], 1 << 63),
        check_count(cursor["step"]),
        bool(cursor["is_finished"]),
        check_count(cursor["repetition"]),
        check_count(cursor["repetition_step"]),
        tuple(map(_decode_segment, cursor["history"])),
        check_optional_count(cursor["item_limit"], 1 << 63),
        check_optional_count(cursor["digest"], 1 << 64),
        state,
        NO_KEYS if padding is None else padding.pending,
        bool(cursor["can_replay"]),
    )
    segment, counts = _decode_segment(cursor["segment"]), cursor["emitted_counts"]
    rank, ranks_per_node = check_count(cursor["rank"]), check_count(cursor["ranks_per_node"])
    counts = None if counts is None else list(map(check_count, counts))
    return check_checkpoint(
        Checkpoint(
            position, rank, segment, dict(cursor["step_config"]), str(cursor["structure"]), counts, ranks_per_node
        )
    )


def check_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    config, worker_count = checkpoint.step_config, checkpoint.layout.worker_count
    check_optional_count(config["with_epoch"], 1 << 63)
    if check_optional_count(config["batch size"]) == 0:
        raise ValueError("its batch size is 0")
    if checkpoint.emitted_counts is not None and len(checkpoint.emitted_counts) != worker_count:
        raise ValueError(f"it has {len(checkpoint.emitted_counts)} counts for {worker_count} workers")
    for segment in checkpoint.position.history:
        if segment.sources.keys() != checkpoint.segment.sources.keys():
            raise ValueError("its layouts are of different datasets")
        if len(segment.states) not in (0, reader_count := segment.sources[""].layout.reader_count):
            raise ValueError(f"it has {len(segment.states)} states for {reader_count} readers")
    return checkpoint


def _decode_segment(encoded: dict[str, Any]) -> LayoutSegment:
    sources = {path: parse_source_layout(*values) for path, values in encoded["sources"].items()}
    states = () if encoded["states"] is None else tuple(state.parent for state in decode_states(encoded["states"]))
    larger, smaller = map(check_count, encoded["consumed_counts"])
    return LayoutSegment(sources, states, (larger, smaller))


def parse_source_layout(layout_values: list[int], block_values: list[int] | None) -> SourceLayout:
    rank_count, worker_count, batch_size = layout_values
    if not all(check_count(value, _MAX_BATCH_SIZE + 1) for value in (*layout_values, *(block_values or ()))):
        raise ValueError(f"its layout {layout_values} or its blocks {block_values} contain 0")
    if worker_count > MAX_WORKERS or rank_count * worker_count > _MAX_READERS:
        raise ValueError(f"its layout has too many readers: {rank_count:,} ranks of {worker_count:,} workers")
    return SourceLayout(
        Layout(rank_count, worker_count, batch_size), None if block_values is None else Blocks(*block_values)
    )


def check_count(value: Any, limit: int = _MAX_COUNT) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"{value!r} is not a count below {limit:,}")
    return value


def check_optional_count(value: Any, limit: int = _MAX_COUNT) -> int | None:
    return None if value is None else check_count(value, limit)
