"""The fields of packed rows: how they are taken from the samples, and how the rows are filled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from streamshard.codecs.views import ViewColumn, materialize_column
from streamshard.order.packing import Packing
from streamshard.pipeline.chunks import Chunk, Columns
from streamshard.pipeline.keys import Keys
from streamshard.pipeline.lazy_columns import LazyColumn
from streamshard.stages.sample_stage import DROP, SampleStage
from streamshard.tar.table import concatenate_ranges

Field = str | int


class SegmentValues(list):
    """One value for each segment of a row. Rows have different numbers of segments, so a batch has a list for each."""


default_collate_fn_map[SegmentValues] = lambda batch, **_: list(map(list, batch))


@dataclass(frozen=True)
class TokenField:
    """A field with one value for each token. The type of `pad` decides the dtype of its rows."""

    source: Field | None
    name: Field
    pad: float
    eos: float | None

    @property
    def dtype(self) -> type[np.generic]:
        if isinstance(self.pad, (bool, np.bool_)):
            return np.bool_
        return np.int64 if isinstance(self.pad, (int, np.integer)) else np.float32

    def check_values(self, values: np.ndarray) -> np.ndarray:
        if values.ndim != 1 or (values.dtype.kind not in "iu" and len(values) and not self._accepts(values.dtype)):
            raise ValueError(
                f"packed needs sequences of integers in {self.name!r}, not {values.dtype} of shape {values.shape}. "
                "A parallel field may have floats if its padding value is a float."
            )
        return values

    def _accepts(self, dtype: np.dtype) -> bool:
        return dtype.kind == "b" or (dtype.kind == "f" and self.dtype is np.float32)

    def fill_rows(self, sequences: Sequence[np.ndarray], packing: Packing, row_length: int) -> np.ndarray:
        indices, offsets, sizes = packing.segments
        terminator, padding = np.array([self.eos or 0], self.dtype), np.full(row_length, self.pad, self.dtype)
        padding_counts = np.zeros_like(sizes)
        padding_counts[packing.bounds[1:] - 1] = row_length - packing.sum_rows(sizes)
        parts = []
        for index, start, stop, padding_count in zip(
            indices.tolist(), offsets.tolist(), (offsets + sizes).tolist(), padding_counts.tolist()
        ):
            values = sequences[index]
            parts.append(values[start:stop])
            if stop > len(values):
                parts.append(terminator)
            if padding_count:
                parts.append(padding[:padding_count])
        return np.concatenate(parts, dtype=self.dtype, casting="unsafe").reshape(-1, row_length)


class RowFormat:
    """The fields of a row. The arguments are those of `packed`.

    A *document* is a tuple: an array for each of `token_fields`, and then a value for each of `kept_fields`.
    """

    def __init__(
        self,
        length: int,
        field: Field | None,
        eos: int | Mapping[Field, float] | None,
        pad: int,
        parallel: Mapping[Field, float],
        keep: Sequence[Field],
        *,
        has_positions: bool,
    ) -> None:
        if not isinstance(parallel, Mapping):
            raise TypeError(
                f'parallel={parallel!r} must map each field to its padding value, as in {{"labels": -100}}.'
            )
        if field is None and (parallel or keep):
            raise ValueError("With parallel or keep, packed needs the field that has the tokens.")
        sources = [field, *parallel]
        if eos is not None and (set(eos) != set(sources) if isinstance(eos, Mapping) else parallel):
            raise ValueError(f"eos={eos!r} must map each of the fields {sources} to the value that is appended to it.")
        terminators = [eos[source] if isinstance(eos, Mapping) else eos for source in sources]  # type: ignore[index]
        names = [field if isinstance(field, str) else "tokens", *parallel]
        self.token_fields = list(map(TokenField, sources, names, [int(pad), *parallel.values()], terminators))
        self.length, self.has_positions, self.has_eos = length, has_positions, eos is not None
        self.kept_fields = [keep] if isinstance(keep, (str, int)) else list(keep)
        self.names = (*names, "segments", *(["position_ids"] if has_positions else []), *self.kept_fields)
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"The rows of packed would have the fields {list(self.names)}, and each must come once.")

    def measure_lengths(self, documents: Columns) -> np.ndarray:
        """Return the number of tokens of each document, including `eos`."""
        return np.fromiter(map(len, documents.values[0]), np.int64, len(documents)) + self.has_eos

    def skip_tokens(self, documents: Columns, offsets: np.ndarray) -> Columns:
        """Return the documents without their first `offsets` tokens."""
        values = list(map(list, documents.values))
        for index in np.flatnonzero(offsets).tolist():
            for column in values[: len(self.token_fields)]:
                column[index] = column[index][offsets[index] :]
        return Columns(None, values, documents.keys)

    def create_rows(self, documents: Columns, packing: Packing, keys: Keys) -> Columns:
        columns = [
            list(field.fill_rows(sequences, packing, self.length))
            for field, sequences in zip(self.token_fields, documents.values)
        ]
        sizes, row_ends, counts = packing.segments.sizes, packing.bounds[1:], np.diff(packing.bounds)
        padded_sizes = np.insert(sizes, row_ends, self.length - packing.sum_rows(sizes))
        numbers = np.insert(concatenate_ranges(np.ones_like(counts), counts), row_ends, 0)
        columns.append(list(np.repeat(numbers, padded_sizes).reshape(-1, self.length)))
        if self.has_positions:
            columns.append(list(concatenate_ranges(np.zeros_like(numbers), padded_sizes).reshape(-1, self.length)))
        for values in documents.values[len(self.token_fields) :]:
            rows = np.split(packing.segments.indices, row_ends[:-1])
            columns.append([SegmentValues(values[index] for index in row.tolist()) for row in rows])
        return Columns(self.names, columns, keys)


class ExtractDocuments(SampleStage):
    """Turns each sample into a document of `row_format`, and applies the rule `overlong` of `packed`."""

    name = "packed"

    def __init__(self, row_format: RowFormat, overlong: str) -> None:
        super().__init__()
        self.row_format, self.overlong = row_format, overlong

    def _is_rejected(self, token_count: int) -> bool:
        return self.overlong != "split" and token_count + self.row_format.has_eos > self.row_format.length

    def process_sample(self, sample: Any) -> Any:
        fields = self.row_format.token_fields
        if fields[0].source is None and isinstance(sample, dict):
            raise ValueError(f"Tell packed which field has the tokens: the samples have {list(sample)}.")
        # Copies, because user code may fill the same arrays for the next sample.
        arrays = [
            field.check_values(np.array(sample if field.source is None else sample[field.source])) for field in fields
        ]
        if len(set(map(len, arrays))) > 1:
            lengths = {field.name: len(values) for field, values in zip(fields, arrays)}
            raise ValueError(f"The parallel fields of {describe_sample(sample)} have different lengths: {lengths}.")
        if not self._is_rejected(len(arrays[0])):
            return (*arrays, *[sample[name] for name in self.row_format.kept_fields])
        if self.overlong == "drop":
            return DROP
        raise ValueError(
            f"A row has {self.row_format.length:,} tokens, and {describe_sample(sample)} needs "
            f'{len(arrays[0]) + self.row_format.has_eos:,}. Truncate it first, or pass overlong="split" or "drop".'
        )

    def process_columns(self, columns: Columns) -> Chunk | None:
        fields = self.row_format.token_fields
        if fields[0].source is None:
            return None
        values = [list(map(field.check_values, _get_arrays(_get_column(columns, field.source)))) for field in fields]
        lengths, *parallel_lengths = (list(map(len, column)) for column in values)
        if self._is_rejected(max(lengths)) or any(others != lengths for others in parallel_lengths):
            return None
        kept_values = [materialize_column(_get_column(columns, name)) for name in self.row_format.kept_fields]
        return Columns(None, values + kept_values, columns.keys)


def describe_sample(sample: Any) -> str:
    has_key = isinstance(sample, dict) and "__key__" in sample
    return f"the sample {sample['__key__']!r} of {sample.get('__url__')}" if has_key else "a sample"


def _get_column(columns: Columns, field: Any) -> list[Any]:
    return columns.values[field if columns.names is None else columns.names.index(field)]


def _get_arrays(column: list[Any]) -> list[np.ndarray]:
    if isinstance(column, LazyColumn):
        return column.materialize()
    return column if isinstance(column, ViewColumn) else list(map(np.asarray, column))


def compute_cu_seqlens(segments: Any) -> torch.Tensor:
    """Return the int32 offsets of the sequences in a flattened batch, for variable-length attention kernels.

    The result begins with 0 and ends with the number of elements. The padding of a row counts as one sequence.

    Args:
        segments: The field "segments" of a packed row or of a batch of rows, as an array or a tensor on any device.
    """
    segments = torch.as_tensor(segments)
    is_start = torch.ones_like(segments, dtype=torch.bool)
    is_start[..., 1:] = segments[..., 1:] != segments[..., :-1]
    return torch.cat([is_start.flatten(), is_start.new_ones(1)]).nonzero().flatten().int()
