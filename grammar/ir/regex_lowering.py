"""What a regular expression means: as an expression for masks, and as a test on finished text.

Clients validate with ECMA-262's reading of `\\w` or with Python's, so masks allow only what both match.
What is not regular, or depends on earlier text, is dropped from the expression, which is then not `exact`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import regex

from thinkgate.grammar.ir.emptiness import TooComplex, is_empty
from thinkgate.grammar.ir.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    UNICODE,
    Expression,
    Ranges,
    Sequence,
    Text,
    both,
    chars,
    either,
    intersection,
    optional,
    repeat,
    sequence,
    union,
)
from thinkgate.grammar.ir.regex_parser import Anchor, Backreference, Class, Counted, Group, Piece, parse


@dataclass(frozen=True)
class Reading:
    expression: Expression
    exact: bool


@dataclass(frozen=True, eq=False)
class Pattern:
    source: str
    tree: Group
    whole: bool
    """It must match the whole text. JSON Schema's patterns may match anywhere."""

    def matches(self, value: str) -> bool:
        return (self._compiled.fullmatch if self.whole else self._compiled.search)(value) is not None

    @cached_property
    def narrow(self) -> Reading:
        """The texts that every validator takes to match."""
        return _Reader(wide=False).read(self)

    @cached_property
    def wide(self) -> Reading:
        """The texts that some validator takes to match: what to keep out when it must not match."""
        return _Reader(wide=True).read(self)

    @cached_property
    def _compiled(self) -> regex.Pattern[str]:
        return regex.compile(_spell(self.tree), regex.ASCII, cache_pattern=False)


@lru_cache(maxsize=256)
def pattern(source: str, whole: bool = False) -> Pattern:
    """Raises PatternError."""
    return Pattern(source, parse(source), whole)


def are_disjoint(patterns: tuple[Pattern, ...]) -> bool:
    """True only where no text matches all of them."""
    # Unions are often told apart by patterns such as ^name$.
    for one in patterns:
        expression = one.wide.expression
        pieces = expression.items if isinstance(expression, Sequence) else (expression,)
        if len(letters := [piece.value for piece in pieces if isinstance(piece, Text)]) == len(pieces):
            return not all(other.matches("".join(letters)) for other in patterns)
    try:
        return is_empty(both(pattern.wide.expression for pattern in patterns))
    except TooComplex:
        return False


def _spell(piece: Piece) -> str:
    match piece:
        case Class(standard):
            inside = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in standard)
            return f"[{inside}]" if inside else "(?!)"
        case Group(branches, opener):
            return opener + "|".join("".join(map(_spell, branch)) for branch in branches) + ")"
        case Counted(inner, least, most):
            return f"(?:{_spell(inner)}){{{least},{'' if most is None else min(most, 1 << 30)}}}"
        case Anchor(kind):
            return {"^": "\\A", "$": "\\Z"}.get(kind, f"\\{kind}")
    return f"\\g<{piece.number}>"


def _is_lookaround(piece: Piece) -> bool:
    return isinstance(piece, Group) and piece.opener[-1] in "=!"


def _holds(piece: Piece, anchors: str, lookarounds: bool) -> bool:
    match piece:
        case Anchor(kind):
            return kind in anchors
        case Counted(inner):
            return _holds(inner, anchors, lookarounds)
        case Group(branches):
            inside = (_holds(inner, anchors, lookarounds) for branch in branches for inner in branch)
            return (lookarounds and _is_lookaround(piece)) or any(inside)
    return False


def _is_zero_width(piece: Piece) -> bool:
    if isinstance(piece, Group) and not _is_lookaround(piece):
        return all(_is_zero_width(inner) for branch in piece.branches for inner in branch)
    return isinstance(piece, Anchor | Group)


def _consumes(piece: Piece) -> bool:
    """It always takes at least one character."""
    if isinstance(piece, Group) and not _is_lookaround(piece):
        return all(any(map(_consumes, branch)) for branch in piece.branches)
    return isinstance(piece, Class) or (
        isinstance(piece, Counted) and piece.least > 0 and _consumes(piece.piece)
    )


@lru_cache(maxsize=512)
def _characters(members: Class, wide: bool) -> Expression:
    ranges: Ranges
    if wide:
        ranges = intersection(union(members.standard + members.python), UNICODE)
    else:
        ranges = intersection(members.standard, members.python)
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return Text(chr(ranges[0][0]))
    return ANY_CHAR if ranges == UNICODE else chars(ranges)


class _Reader:
    """Reads from right to left, since `$` and lookaheads are conditions on all that follows."""

    def __init__(self, wide: bool) -> None:
        self._wide = wide
        self._exact = True

    def read(self, pattern: Pattern) -> Reading:
        if pattern.whole:
            expression = self._followed(pattern.tree, EMPTY, True)
        elif _holds(pattern.tree, "^", lookarounds=False):
            later = sequence(repeat(ANY_CHAR, 1), self._followed(pattern.tree, ANY_TEXT, False))
            expression = either(self._followed(pattern.tree, ANY_TEXT, True), later)
        else:
            expression = sequence(ANY_TEXT, self._followed(pattern.tree, ANY_TEXT, None))
        return Reading(expression, self._exact)

    def _followed(self, piece: Piece, rest: Expression, at_start: bool | None) -> Expression:
        """`piece` and then `rest`. `at_start` says whether no text comes before, if that is known."""
        if not _holds(piece, "^$", lookarounds=True):
            return sequence(self._alone(piece), rest)
        match piece:
            case Anchor("^") if at_start is not None:
                return rest if at_start else NOTHING
            case Anchor("$"):
                return EMPTY if rest is ANY_TEXT else both([rest, EMPTY])
            case Group(branches, "(" | "(?:"):
                return either(*(self._branch(branch, rest, at_start) for branch in branches))
            case Group(branches, "(?=" | "(?!"):
                forbidden = piece.opener == "(?!"
                inner = _Reader(self._wide != forbidden)
                ahead = inner._followed(Group(branches), ANY_TEXT, at_start)
                if inner._exact:
                    return both([rest], [ahead]) if forbidden else both([rest, ahead])
                self._exact = False
                return rest
            case Counted(inner_piece, least, 1):
                return either(self._followed(inner_piece, rest, at_start), NOTHING if least else rest)
        return sequence(self._alone(piece), rest)

    def _branch(self, pieces: tuple[Piece, ...], rest: Expression, at_start: bool | None) -> Expression:
        starts = []
        for piece in pieces:
            starts.append(at_start)
            if _consumes(piece):
                at_start = False
            elif at_start and not _is_zero_width(piece):
                at_start = None
        run: list[Expression] = []
        for piece, start in zip(reversed(pieces), reversed(starts), strict=True):
            if _holds(piece, "^$", lookarounds=True):
                rest, run = self._followed(piece, sequence(*reversed(run), rest), start), []
            else:
                run.append(self._alone(piece))
        return sequence(*reversed(run), rest)

    def _alone(self, piece: Piece) -> Expression:
        match piece:
            case Class():
                return _characters(piece, self._wide)
            case Counted(inner, least, most):
                return repeat(self._alone(inner), least, most)
            case Group(branches, "(" | "(?:"):
                return either(*(sequence(*map(self._alone, branch)) for branch in branches))
        self._exact = False
        return optional(self._alone(piece.group)) if isinstance(piece, Backreference) else EMPTY
