"""Stages that rename or select the fields of samples."""

from collections.abc import Container, Sequence
from typing import Any

from streamshard.codecs.views import ViewColumn
from streamshard.errors import MissingFieldError
from streamshard.pipeline.chunks import Chunk, Columns
from streamshard.pipeline.handlers import Handler, reraise_exception
from streamshard.stages.sample_stage import SampleStage

FieldSpec = str | Sequence[str]
"""A field, or alternatives of which the first that is present counts: "jpg;png" or ["jpg", "png"]."""


def _parse_alternatives(spec: FieldSpec) -> list[str]:
    return spec.split(";") if isinstance(spec, str) else list(spec)


def _find_first_present(sample: Container[str], alternatives: list[str]) -> str | None:
    for name in alternatives:
        if name in sample:
            return name
    return None


def create_missing_field_error(sample: Any, alternatives: list[str]) -> Exception:
    if not isinstance(sample, dict):
        return TypeError(f"Fields are selected from dict samples, and this one is a {type(sample).__name__}.")
    return MissingFieldError(
        f"The sample {sample.get('__key__')!r} of {sample.get('__url__')} has no {' or '.join(alternatives)}; it has "
        f"{[name for name in sample if not str(name).startswith('__')]}. Check the name, or pass "
        "handler=warn_and_continue to skip such samples. (In a compressed or remote tar, a sample's members must be "
        "next to each other.)"
    )


class Rename(SampleStage):
    """Give fields new names: `rename(image="jpg;png")`.

    Args:
        handler: Receives the error for a missing field, and returns true to skip the sample.
        keep: Whether to keep the fields that are not named.
        **fields: For each new name, the old name or its alternatives.
    """

    name = "rename"

    def __init__(self, handler: Handler = reraise_exception, keep: bool = True, **fields: FieldSpec) -> None:
        super().__init__(handler)
        self.fields = {name: _parse_alternatives(spec) for name, spec in fields.items()}
        self.keep = keep
        self._old_names = {old_name for alternatives in self.fields.values() for old_name in alternatives}

    def process_sample(self, sample: Any) -> Any:
        result = {name: value for name, value in sample.items() if name not in self._old_names} if self.keep else {}
        for name, alternatives in self.fields.items():
            if (old_name := _find_first_present(sample, alternatives)) is None:
                raise create_missing_field_error(sample, alternatives)
            result[name] = sample[old_name]
        return result

    def process_columns(self, columns: Columns) -> Chunk | None:
        renamed = self.process_sample(dict(zip(columns.names or (), columns.values)))
        return Columns(tuple(renamed), list(renamed.values()), columns.keys) if renamed else None


class ToTuple(SampleStage):
    """Turn each dict into a tuple of the named fields: `to_tuple("jpg;png", "cls")` or `to_tuple("jpg;png cls")`.

    Args:
        *fields: For each element, a field or its alternatives.
        handler: Receives the error for a missing field, and returns true to skip the sample.
        missing_is_error: If false, a missing field becomes None.
        none_is_error: Whether a value of None is an error. By default it equals `missing_is_error`.
    """

    name = "to_tuple"

    def __init__(
        self,
        *fields: FieldSpec,
        handler: Handler = reraise_exception,
        missing_is_error: bool = True,
        none_is_error: bool | None = None,
    ) -> None:
        super().__init__(handler)
        specs = fields[0].split() if len(fields) == 1 and isinstance(fields[0], str) else fields
        self.fields = [_parse_alternatives(spec) for spec in specs]
        self.missing_is_error = missing_is_error
        self.none_is_error = missing_is_error if none_is_error is None else none_is_error

    def process_sample(self, sample: Any) -> Any:
        values = []
        for alternatives in self.fields:
            if type(sample) is dict and (value := sample.get(alternatives[0])) is not None:
                values.append(value)
                continue
            name = _find_first_present(sample, alternatives)
            if name is None and self.missing_is_error:
                raise create_missing_field_error(sample, alternatives)
            values.append(None if name is None else sample[name])
            if values[-1] is None and self.none_is_error:
                raise MissingFieldError(
                    f"The {alternatives[0]} of the sample {sample.get('__key__')!r} of {sample.get('__url__')} is "
                    "None. Pass none_is_error=False to allow that."
                )
        return tuple(values)

    def process_columns(self, columns: Columns) -> Chunk | None:
        values = list(self.process_sample(dict(zip(columns.names or (), columns.values))))
        if not values or any(map(_contains_none, values)):
            return None
        return Columns(None, values, columns.keys)


def _contains_none(column: list[Any] | None) -> bool:
    return column is None or (not isinstance(column, ViewColumn) and type(None) in set(map(type, column)))
