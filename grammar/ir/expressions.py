"""Regular expressions over code points, with intersection and difference.

Build them with the functions, which keep `NOTHING` out of every larger expression. Nodes compare by
identity and may be shared.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

Ranges = tuple[tuple[int, int], ...]
"""Sorted, disjoint, inclusive ranges of code points."""

UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
MAX_REPEATS = 1 << 30
"""The libraries count in 32 bits. No answer is this long."""


@dataclass(frozen=True, eq=False, slots=True)
class Text:
    value: str


@dataclass(frozen=True, eq=False, slots=True)
class Control:
    """A control token, or the same text in ordinary tokens."""

    value: str


@dataclass(frozen=True, eq=False, slots=True)
class Chars:
    ranges: Ranges


@dataclass(frozen=True, eq=False, slots=True)
class Concat:
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Alternation:
    options: tuple[Expression, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Repeat:
    item: Expression
    min_count: int
    max_count: int | None


@dataclass(frozen=True, eq=False, slots=True)
class Intersection:
    """Whatever all of `include` match and none of `exclude`. Only llguidance has this."""

    include: tuple[Expression, ...]
    exclude: tuple[Expression, ...]


Expression = Text | Control | Chars | Concat | Alternation | Repeat | Intersection

EMPTY = Text("")
NOTHING = Alternation(())
ANY_CHAR = Chars(UNICODE)
ANY_TEXT = Repeat(ANY_CHAR, 0, None)


def text(value: str) -> Expression:
    if not value.isascii() and any(0xD800 <= ord(char) <= 0xDFFF for char in value):
        return NOTHING
    return Text(value) if value else EMPTY


def chars(ranges: Ranges) -> Expression:
    return Chars(ranges) if ranges else NOTHING


def concat(*items: Expression) -> Expression:
    if NOTHING in items:
        return NOTHING
    kept = tuple(item for item in items if item is not EMPTY)
    return Concat(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def either(*options: Expression) -> Expression:
    kept = tuple(dict.fromkeys(option for option in options if option is not NOTHING))
    return Alternation(kept) if len(kept) > 1 else kept[0] if kept else NOTHING


def repeat(item: Expression, min_count: int = 0, max_count: int | None = None) -> Expression:
    max_count = None if max_count is None else min(max_count, MAX_REPEATS)
    if min_count > (MAX_REPEATS if max_count is None else max_count):
        return NOTHING
    if item is NOTHING:
        return NOTHING if min_count else EMPTY
    if item is EMPTY or max_count == 0:
        return EMPTY
    return item if min_count == max_count == 1 else Repeat(item, min_count, max_count)


def optional(item: Expression) -> Expression:
    return repeat(item, 0, 1)


def both(include: Iterable[Expression], exclude: Iterable[Expression] = ()) -> Expression:
    wanted = tuple(dict.fromkeys(item for item in include if item is not ANY_TEXT)) or (ANY_TEXT,)
    unwanted = tuple(item for item in exclude if item is not NOTHING)
    if NOTHING in wanted or ANY_TEXT in unwanted:
        return NOTHING
    return wanted[0] if len(wanted) == 1 and not unwanted else Intersection(wanted, unwanted)


def without(markers: Iterable[str], within: Expression = ANY_TEXT) -> Expression:
    """The texts of `within` that hold none of `markers`."""
    markers = [marker for marker in markers if marker]
    holding = concat(ANY_TEXT, either(*map(text, markers)), ANY_TEXT)
    if within is not ANY_TEXT or not markers:
        return both([within], [holding])
    # Up to the first character that could start a marker this is a plain loop, which llguidance masks fast.
    starts = intersection(ranges_of("".join(marker[0] for marker in markers)), UNICODE)
    return concat(
        repeat(chars(complement(starts))), optional(both([concat(chars(starts), ANY_TEXT)], [holding]))
    )


def parts(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Concat(items) | Alternation(items):
            return items
        case Repeat(item):
            return (item,)
        case Intersection(include, exclude):
            return include + exclude
    return ()


def is_plain(expression: Expression) -> bool:
    """It has no intersection or difference, so it matches something unless it is `NOTHING`."""
    return isinstance(expression, Text | Chars | Control) or _has_plain_parts(expression)


@lru_cache(maxsize=8192)
def _has_plain_parts(expression: Expression) -> bool:
    return not isinstance(expression, Intersection) and all(map(is_plain, parts(expression)))


def ranges_of(characters: str) -> Ranges:
    return union((ord(char), ord(char)) for char in characters)


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    """Surrogates are in no complement: they have no UTF-8 form."""
    taken = union([(-1, -1), *ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)])
    return tuple((taken[index - 1][1] + 1, taken[index][0] - 1) for index in range(1, len(taken)))


def intersection(first: Ranges, second: Ranges) -> Ranges:
    return complement(complement(first) + complement(second))
