"""Type inference for CSV columns. A column is numeric only if all of its cells are."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

MISSING_VALUES = frozenset(("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"))

# Digits with a leading zero, or too many for 64 bits, are an identifier.
_INTEGER = r"-?(?:0|[1-9]\d{0,17})"
_FRACTION = r"(?:%s\d+)?(?:[eE][-+]?\d{1,3})?"
_GROUPED = r"-?[1-9]\d{0,2}(?:[%s '’\u00a0\u202f]\d{3})+"
_PATTERNS = {
    "boolean": r"(?i:true|false)",
    "integer": _INTEGER,
    "plain": _INTEGER + _FRACTION % r"\.",
    ".": f"(?:{_INTEGER}|{_GROUPED % ','})" + _FRACTION % r"\.",
    ",": f"(?:{_INTEGER}|{_GROUPED % '.'})" + _FRACTION % ",",
}
_MATCHERS = {cell_type: re.compile(pattern, re.ASCII).fullmatch for cell_type, pattern in _PATTERNS.items()}
_match_number_like = re.compile(r"[-+]?[\d.,'’\s]*\d(?:[eE][-+]?\d+)?").fullmatch
_MAX_STRAY_WORD_COUNT = 64


@dataclass
class TypeInference:
    """The types that match every cell of a column so far."""

    candidates: tuple[str, ...] = tuple(_MATCHERS)
    example: tuple[int, str] | None = None
    """The row number and the text of the first cell, or of the first that is not a plain integer."""

    number_count: int = 0
    word_count: int = 0
    first_word: tuple[int, str] | None = None

    @property
    def is_undecided(self) -> bool:
        """Whether further cells can change the result."""
        return bool(self.candidates) or 0 < self.word_count <= _MAX_STRAY_WORD_COUNT

    @property
    def stray_word(self) -> tuple[int, str] | None:
        """The row number and the text of a cell such as "#DIV/0!" in a mostly numeric column."""
        return self.first_word if self.is_undecided and self.number_count > self.word_count else None

    def add_cell(self, row_number: int, cell: str) -> None:
        """Update the inference with the text `cell` from the row `row_number`."""
        cell = cell.strip()
        if cell in MISSING_VALUES:
            return
        if _MATCHERS["integer"](cell):
            self.number_count += 1
            self.example = self.example or (row_number, cell)
            if self.candidates[:1] == ("boolean",):  # An integer matches every other type.
                self.candidates = self.candidates[1:]
            return
        if _match_number_like(cell):
            self.number_count += 1
        else:
            self.word_count += 1
            self.first_word = self.first_word or (row_number, cell)
        if self.example is None or "integer" in self.candidates:
            self.example = row_number, cell
        self.candidates = tuple(cell_type for cell_type in self.candidates if _MATCHERS[cell_type](cell))

    def create_parser(self, decimal: str | None, delimiter: str) -> Callable[[str], Any] | None:
        """Return the cell parser for a file with `delimiter`, or None if `decimal` must be specified."""
        candidates = self.candidates if self.example else ()
        if "boolean" in candidates:
            return _parse_boolean
        if "integer" in candidates:
            return partial(_parse_number, ".")
        marks = [mark for mark in ".," if mark in candidates]
        if not marks:
            return _parse_text
        if decimal is not None:
            return partial(_parse_number, decimal) if decimal in marks else None
        # Locales that separate cells with semicolons write 1.234 for 1234, and 1,5 for 1.5.
        if marks == ["."] or (delimiter == ";" and marks == [","]):
            return partial(_parse_number, marks[0])
        return partial(_parse_number, ".") if "plain" in candidates and delimiter != ";" else None


def _parse_text(cell: str) -> str | None:
    return cell or None


def _parse_boolean(cell: str) -> bool | None:
    return None if (cell := cell.strip()) in MISSING_VALUES else cell.lower() == "true"


def _parse_number(decimal: str, cell: str) -> int | float | None:
    if (cell := cell.strip()) in MISSING_VALUES:
        return None
    if not cell.isdecimal():
        cell = re.sub(rf"[^-+\deE{decimal}]", "", cell).replace(",", ".")
    return int(cell) if cell.lstrip("-").isdecimal() else float(cell)
