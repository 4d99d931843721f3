"""Brace expansion, with a limit that is checked before any name is generated."""

import re
from dataclasses import dataclass
from itertools import accumulate

from braceexpand import braceexpand

from streamshard.errors import ShardError
from streamshard.storage.urls import redact_url

MAX_NAME_COUNT = 10_000_000
_MAX_NESTING_DEPTH = 100
_OVERLONG_BOUND = re.compile(r"(?:\{|\.\.)-?\d{100}")
_RANGE = re.compile(
    r"(?:(?P<first>-?\d+)\.\.(?P<last>-?\d+)|(?P<first_letter>[A-Za-z])\.\.(?P<last_letter>[A-Za-z]))"
    r"(?:\.\.-?(?P<step>\d+))?"
)


def expand_braces(pattern: str) -> list[str]:
    """Return the names that `pattern` expands to. Raise `ShardError` if there are too many or a brace is unbalanced."""
    is_too_complex = _get_nesting_depth(pattern) > _MAX_NESTING_DEPTH or _OVERLONG_BOUND.search(pattern)
    if is_too_complex or count_expansions(pattern) > MAX_NAME_COUNT:
        raise ShardError(
            f"{redact_url(pattern)} names more than {MAX_NAME_COUNT:,} shards, or nests over {_MAX_NESTING_DEPTH} "
            "braces. Check the ranges in its braces."
        )
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise ShardError(f"{redact_url(pattern)} has unbalanced braces. Write a range as {{000..127}}.") from None


def _get_nesting_depth(pattern: str) -> int:
    return max(accumulate(1 if brace == "{" else -1 for brace in re.findall("[{}]", pattern)), default=0)


@dataclass
class _OpenBrace:
    index: int
    finished_count: int = 0  # The names from the alternatives before the last comma.
    current_count: int = 1


def count_expansions(pattern: str) -> int:
    """Return the number of names that `pattern` expands to, without generating them."""
    stack = [_OpenBrace(0)]
    for index, character in enumerate(pattern):
        if character == "{":
            stack.append(_OpenBrace(index))
        elif character == "," and len(stack) > 1:
            stack[-1].finished_count += stack[-1].current_count
            stack[-1].current_count = 1
        elif character == "}" and len(stack) > 1:
            brace = stack.pop()
            if match := _RANGE.fullmatch(pattern, brace.index + 1, index):
                brace.current_count = _count_range(match)
            stack[-1].current_count *= brace.finished_count + brace.current_count
    return stack[0].current_count


def _count_range(match: re.Match[str]) -> int:
    if match["first"]:
        distance = int(match["last"]) - int(match["first"])
    else:
        distance = ord(match["last_letter"]) - ord(match["first_letter"])
    step = max(int(match["step"] or 1), 1)
    return abs(distance) // step + 1
