"""Packing token sequences into rows of a fixed length. `order.packing` has the arithmetic."""

from collections.abc import Mapping, Sequence

import numpy as np

from streamshard.order.ids import create_child_ids
from streamshard.order.packing import Packing, Segments, count_pool_sequences, pack_by_best_fit, pack_by_concatenation
from streamshard.order.planned_rows import RowPlan
from streamshard.pipeline.chunks import Chunk, Columns, concatenate_chunks
from streamshard.pipeline.keys import Keys, concatenate_keys
from streamshard.pipeline.stage import Stage
from streamshard.pipeline.stream import Stream, check_restored_count
from streamshard.stages.packed_rows import ExtractDocuments, Field, RowFormat
from streamshard.tar.table import compute_bounds

STRATEGIES = ("concatenate", "best_fit")
OVERLONG_RULES = ("split", "drop", "error")
_MAX_LAZY_SEQUENCE_COUNT = 64
"""How many sequences user code creates for each request."""


def convert_to_columns(documents: Chunk) -> Columns:
    columns = documents.to_columns()
    assert columns is not None
    return columns


class SuffixesStream(Stream["Suffixes"]):
    def read(self, count: int) -> Chunk | None:
        chunk = self.get_input().read(count)
        return chunk and convert_to_columns(chunk).with_keys(chunk.keys.annotate(0))

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        row_format, (_, indices) = self.stage.row_format, keys.remove_annotation().deduplicate()
        documents = convert_to_columns(parent_chunks[0]).take(indices)
        has_offset = keys.get_detail() <= row_format.measure_lengths(documents) - row_format.has_eos
        check_restored_count(self.stage.name, int(has_offset.sum()), len(keys))
        return row_format.skip_tokens(documents, keys.get_detail())


class Suffixes(Stage):
    """Gives each document's key a start offset as its detail, so that the rest of a document can be pending."""

    name = "packed"
    stream_type = SuffixesStream

    def __init__(self, row_format: RowFormat) -> None:
        self.row_format = row_format

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {0: keys.remove_annotation().deduplicate()[0]}

    def is_reversible(self, keys: Keys) -> np.ndarray:
        return keys.get_detail() == 0


def _create_suffix_keys(keys: Keys, segments: Segments) -> Keys:
    """Return the key of the suffix that begins with each segment."""
    suffix_keys = keys.take(segments.indices)
    suffix_keys.table[:, 2] += segments.offsets
    return suffix_keys


class PackedStream(Stream["Packed"]):
    """A row's members are the suffixes from which it is cut, and its detail is the number of its tokens."""

    def read(self, count: int) -> Chunk | None:
        stage, stage_input, row_format = self.stage, self.get_input(), self.stage.row_format
        chunks, length_parts, token_count = [], [], 0
        try:
            while token_count < stage.pool_tokens and (chunk := stage_input.read(_MAX_LAZY_SEQUENCE_COUNT)) is not None:
                chunks.append(chunk)
                length_parts.append(row_format.measure_lengths(convert_to_columns(chunk)))
                token_count += int(length_parts[-1].sum())
        except Exception:
            stage_input.push(concatenate_chunks(chunks))
            raise
        if not token_count:
            return None
        documents = convert_to_columns(concatenate_chunks(chunks))
        packing, remaining, used_count = stage.pack_pool(np.concatenate(length_parts))
        stage_input.push(documents.slice(used_count, len(documents)))
        suffixes = documents.take(remaining.indices).with_keys(_create_suffix_keys(documents.keys, remaining))
        stage_input.push(row_format.skip_tokens(convert_to_columns(suffixes), remaining.offsets))
        return row_format.create_rows(documents, packing, self._create_keys(documents.keys, packing))

    def _create_keys(self, document_keys: Keys, packing: Packing) -> Keys:
        keys, bounds = _create_suffix_keys(document_keys, packing.segments), packing.bounds.tolist()
        first_row = self.counters.get("row_count", 0)
        self.counters["row_count"] = first_row + packing.row_count
        row_numbers = np.arange(first_row, first_row + packing.row_count)
        ids = create_child_ids(keys.ids[bounds[:-1]] ^ (row_numbers << 24), np.ones_like(row_numbers))
        token_counts = packing.sum_rows(packing.segments.sizes)
        return Keys.create(ids, self.context.origin, token_counts, members=map(keys.slice, bounds, bounds[1:]))

    def rebuild(self, keys: Keys, parent_chunks: dict[int, Chunk]) -> Chunk:
        row_format, documents = self.stage.row_format, convert_to_columns(parent_chunks[0])
        sizes, bounds = (
            row_format.measure_lengths(documents),
            compute_bounds(np.array(list(map(len, keys.get_members())))),
        )
        packing = Packing(Segments(np.arange(len(sizes)), np.zeros_like(sizes), sizes), bounds)
        token_counts, available_counts = keys.get_detail(), packing.sum_rows(sizes)
        # Only the last member of a full row may continue in another row.
        sizes[bounds[1:] - 1] -= np.where(token_counts == row_format.length, available_counts - token_counts, 0).clip(0)
        is_changed = (packing.sum_rows(sizes) != token_counts) | (packing.sum_rows(sizes <= 0) > 0)
        if is_changed.any():
            row = is_changed.argmax()
            check_restored_count("before packed", int(available_counts[row]), int(token_counts[row]))
        return row_format.create_rows(documents, packing, keys)


class Packed(Stage):
    """Pack token sequences into rows of `length` tokens.

        dataset.packed(4096, "npy", eos=2)
        dataset.packed(4096, "input_ids", strategy="best_fit", parallel={"labels": -100}, positions=True)

    A row is a dict of `field` and "segments", which numbers the sequences within the row from 1.

    Args:
        length: The number of tokens in a row.
        field: The field or tuple position of the tokens. With None the samples are the sequences themselves. Unless it
            is a string, the rows have the field "tokens".
        strategy: "concatenate" keeps the order, and continues a sequence in the next row. "best_fit" reorders the
            sequences of a pool, so that each is whole and little padding is needed.
        column: The metadata column with the length of each sequence, from which all rows are planned before reading.
        eos: A token to append to each sequence. With `parallel`, it maps `field` and each parallel field to a value.
        pad: The token that fills the rest of a row, under segment 0.
        parallel: Maps other fields with one value for each token, such as labels, to their padding values. They are
            packed like the tokens, as int64, or as float32 or bool if the padding value is a float or a bool.
        keep: Other fields, such as "__key__" or images. A row has each as a list with one value for each segment.
        positions: Whether rows have "position_ids", which count from 0 in each segment and in the padding.
        overlong: What "best_fit" does with a sequence that is longer than a row: "split" it, "drop" it and count that
            in `stats()`, or raise an "error".
        pool: For "best_fit", how many rows of tokens are packed at a time.
    """

    name = "packed"
    stream_type = PackedStream
    changes_count = regroups = True

    def __init__(
        self,
        length: int,
        field: Field | None = None,
        *,
        strategy: str = "concatenate",
        column: str | None = None,
        eos: int | Mapping[Field, float] | None = None,
        pad: int = 0,
        parallel: Mapping[Field, float] | None = None,
        keep: Sequence[Field] = (),
        positions: bool = False,
        overlong: str = "split",
        pool: int = 64,
    ) -> None:
        if length < 1 or pool < 1:
            raise ValueError(f"length={length} and pool={pool} must be at least 1.")
        for name, value, choices in (("strategy", strategy, STRATEGIES), ("overlong", overlong, OVERLONG_RULES)):
            if value not in choices:
                raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
        if strategy == "concatenate" and overlong != "split":
            raise ValueError(f'overlong={overlong!r} needs strategy="best_fit": concatenation splits any sequence.')
        if column is not None and overlong == "drop":
            raise ValueError(f'With column={column!r}, leave long sequences out with where=, not with overlong="drop".')
        self.column = column
        self.row_plans: dict[str, RowPlan] = {}
        """By the fingerprint of their data, because a pipeline is compiled several times."""
        self.row_format = RowFormat(length, field, eos, pad, parallel or {}, keep, has_positions=positions)
        self.length, self.strategy, self.overlong = length, strategy, overlong
        self.pool_tokens = length * pool if strategy == "best_fit" else length

    def pack_pool(self, lengths: np.ndarray) -> tuple[Packing, Segments, int]:
        """Return rows from the first `lengths`, the segments of those that remain, and the number of those sequences.

        `lengths` must have at least `pool_tokens` tokens, unless they are the last.
        """
        if self.strategy == "concatenate":
            return *pack_by_concatenation(lengths, self.length), len(lengths)
        # The pool must not depend on the sizes of the input's chunks, which differ after a resume.
        count = count_pool_sequences(lengths, self.pool_tokens)
        return *pack_by_best_fit(lengths[:count], self.length, is_last=lengths.sum() < self.pool_tokens), count

    def describe_structure(self) -> str:
        settings = f"{self.strategy}, {self.pool_tokens}, {self.overlong}, eos={self.row_format.has_eos}"
        return f"packed({self.length}, {settings})"

    def expand(self) -> list[Stage]:
        if self.column is not None:
            raise ValueError(f"packed(column={self.column!r}) must be a stage of a dataset that reads indexed shards.")
        return [ExtractDocuments(self.row_format, self.overlong), Suffixes(self.row_format), self]

    def trace(self, keys: Keys) -> dict[int, Keys]:
        return {0: concatenate_keys(keys.get_members())}

    def is_reversible(self, keys: Keys) -> np.ndarray:
        return np.zeros(len(keys), bool)
