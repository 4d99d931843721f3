"""The decode stage."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from streamshard.codecs.decode import Decoder, HandlerSpec
from streamshard.codecs.views import ViewColumn
from streamshard.errors import DecodingError, ShardError
from streamshard.pipeline.chunks import Chunk, Columns
from streamshard.pipeline.handlers import Handler, reraise_exception
from streamshard.pipeline.lazy_columns import LazyArrayColumn, LazyBytesColumn
from streamshard.pipeline.member_files import UnreadMember
from streamshard.stages.sample_stage import SampleStage


class Decode(SampleStage):
    """Decode fields by their extensions.

    Args:
        *handlers: Image modes such as "rgb8", `ImageDecoder`s, or functions `f(".ext", data)` that return None to pass.
        pre: The handlers that are tried first. See `Decoder`.
        post: The handlers that are tried last.
        only: The fields to decode. By default, all.
        partial: Accepted for compatibility: values that are not bytes are always left unchanged.
        handler: Receives each `DecodingError`, and returns true to skip the sample.
        uses_rng: False promises that user-defined handlers do not use the global random generators.
    """

    name = "decode"
    may_grow = True

    def __init__(
        self,
        *handlers: HandlerSpec,
        pre: Iterable[HandlerSpec] | None = None,
        post: Iterable[HandlerSpec] | None = None,
        only: str | Iterable[str] | None = None,
        partial: bool = False,
        handler: Handler = reraise_exception,
        uses_rng: bool = True,
    ) -> None:
        super().__init__(handler)
        self.decoder = Decoder(list(handlers), pre=pre, post=post, only=only, partial=partial)
        self.takes_rng = self.decoder.takes_rng
        self.opens_members = self.decoder.accepts_any_file
        if self.opens_members and self.changes_count:
            self.handler = functools.partial(_handle_all_but_read_errors, self.handler)
        if self.decoder.has_user_code:
            self.declare_user_code(uses_rng)

    def process_sample(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        if not self.opens_members or not isinstance(sample, dict):
            return self.decoder(sample, rng)
        files = {field: value.open() for field, value in sample.items() if type(value) is UnreadMember}
        try:
            return self.decoder(sample | files, rng)
        finally:
            for file in files.values():
                file.close()
                if file.error is not None:
                    raise file.error from None

    def process_columns(self, columns: Columns) -> Chunk | None:
        if columns.names is None or self.decoder.defers_images or self.opens_members:
            return None
        return Columns(columns.names, list(map(self._decode_column, columns.names, columns.values)), columns.keys)

    def _decode_column(self, name: str, column: list[Any]) -> list[Any]:
        if type(column) is not LazyBytesColumn:
            # Any other column of views contains arrays, which an earlier stage has decoded.
            return column if isinstance(column, ViewColumn) else self.decoder.decode_column(name, column)
        if self.decoder.keeps_bytes(name):
            return column
        # The error of an array that is decoded later would not reach the handler.
        if self.decoder.decodes_as_npy(name) and self.handler is reraise_exception:
            return LazyArrayColumn(column, column.rows)
        return self.decoder.decode_column(name, column.materialize())


def _handle_all_but_read_errors(handler: Handler, error: Exception) -> Any:
    """A failure to read an `UnreadMember` is the source's, and a source that leaves members unread skips nothing."""
    if isinstance(error, ShardError) and not isinstance(error, DecodingError):
        raise error
    return handler(error)
