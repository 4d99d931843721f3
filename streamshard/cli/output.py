"""Terminal output. Names come from untrusted shards, so their control characters are escaped."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def escape_control_characters(text: str) -> str:
    """Return `text` with its non-printable characters as escape sequences."""
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    )


def print_line(line: str = "") -> None:
    """Print `line` to stdout."""
    print(escape_control_characters(line))


def print_error(line: str) -> None:
    """Print `line` to stderr."""
    print(escape_control_characters(line), file=sys.stderr)


def print_json(data: Any) -> None:
    """Print `data` as JSON."""
    print(json.dumps(data))


def print_json_array(items: Iterable[Any]) -> None:
    """Print `items` as a JSON array, streaming one item per line."""
    separator = "["
    for item in items:
        print(separator + json.dumps(item))
        separator = ","
    print("]" if separator == "," else "[]")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` with the first column left-aligned and the others right-aligned."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for first, *rest in rows:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by the singular or plural of `noun`."""
    if number != 1:
        noun += "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{number:,} {noun}"


def format_size(size: float) -> str:
    """Return `size` in bytes as text with a decimal unit, such as "8.19 kB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:,.0f} {unit}"
