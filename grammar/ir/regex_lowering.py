"""What a regular expression means: as an expression for masks, and as a test on finished text.

Clients validate with ECMA-262's reading of `\\w` or with Python's, so masks allow only what both match.
What is not regular, or depends on earlier text, is dropped from the expression, which is then not `exact`.
"""

from __future__ import annotations

from collections.abc import Callable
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
    Concat,
    Expression,
    Ranges,
    Text,
    both,
    chars,
    concat,
    either,
    intersection,
    optional,
    repeat,
    union,
)
from thinkgate.grammar.ir.regex_parser import Anchor, Backreference, Class, Counted, Group, Term, parse


@dataclass(frozen=True)
class Approximation:
    """An expression for a pattern. Unless it is `exact`, it matches more."""

    expression: Expression
    exact: bool


@dataclass(frozen=True, eq=False)
class Pattern:
    source: str
    tree: Group
    whole: bool
    """It must match the whole text. JSON Schema's patterns may match anywhere."""
    test: Callable[[str], bool] | None = None
    """Decides `matches` for a format whose pattern describes only the texts that can be masked."""

    def matches(self, value: str) -> bool:
        if self.test:
            return self.test(value)
        return (self._compiled.fullmatch if self.whole else self._compiled.search)(value) is not None

    @cached_property
    def narrow(self) -> Approximation:
        """The texts that every validator takes to match."""
        return _Lowering(wide=False).read(self)

    @cached_property
    def wide(self) -> Approximation:
        """The texts that some validator takes to match: what to keep out when it must not match."""
        return _Lowering(wide=True).read(self)

    @cached_property
    def _compiled(self) -> regex.Pattern[str]:
        return regex.compile(_serialize(self.tree), regex.ASCII, cache_pattern=False)


@lru_cache(maxsize=256)
def pattern(source: str, whole: bool = False) -> Pattern:
    """Raises PatternError."""
    return Pattern(source, parse(source), whole)


def are_disjoint(patterns: tuple[Pattern, ...]) -> bool:
    """True only where no text matches all of them."""
    # Unions are often told apart by patterns such as ^name$.
    for one in patterns:
        expression = one.wide.expression
        terms = expression.items if isinstance(expression, Concat) else (expression,)
        if len(letters := [term.value for term in terms if isinstance(term, Text)]) == len(terms):
            return not all(other.matches("".join(letters)) for other in patterns)
    try:
        return is_empty(both(pattern.wide.expression for pattern in patterns))
    except TooComplex:
        return False


def _serialize(term: Term) -> str:
    match term:
        case Class(standard):
            inside = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in standard)
            return f"[{inside}]" if inside else "(?!)"
        case Group(branches, opener):
            return opener + "|".join("".join(map(_serialize, branch)) for branch in branches) + ")"
        case Counted(inner, min_count, max_count):
            return f"(?:{_serialize(inner)}){{{min_count},{'' if max_count is None else min(max_count, 1 << 30)}}}"
        case Anchor(kind):
            return {"^": "\\A", "$": "\\Z"}.get(kind, f"\\{kind}")
    return f"\\g<{term.number}>"


def _is_lookaround(term: Term) -> bool:
    return isinstance(term, Group) and term.opener[-1] in "=!"


def _holds(term: Term, anchors: str, lookarounds: bool) -> bool:
    match term:
        case Anchor(kind):
            return kind in anchors
        case Counted(inner):
            return _holds(inner, anchors, lookarounds)
        case Group(branches):
            inside = (_holds(inner, anchors, lookarounds) for branch in branches for inner in branch)
            return (lookarounds and _is_lookaround(term)) or any(inside)
    return False


def _is_zero_width(term: Term) -> bool:
    if isinstance(term, Group) and not _is_lookaround(term):
        return all(_is_zero_width(inner) for branch in term.branches for inner in branch)
    return isinstance(term, Anchor | Group)


def _consumes(term: Term) -> bool:
    """It always takes at least one character."""
    if isinstance(term, Group) and not _is_lookaround(term):
        return all(any(map(_consumes, branch)) for branch in term.branches)
    return isinstance(term, Class) or (
        isinstance(term, Counted) and term.min_count > 0 and _consumes(term.term)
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


class _Lowering:
    """Reads from right to left, since `$` and lookaheads are conditions on all that follows."""

    def __init__(self, wide: bool) -> None:
        self._wide = wide
        self._exact = True

    def read(self, pattern: Pattern) -> Approximation:
        if pattern.whole:
            expression = self._followed(pattern.tree, EMPTY, True)
        elif _holds(pattern.tree, "^", lookarounds=False):
            later = concat(repeat(ANY_CHAR, 1), self._followed(pattern.tree, ANY_TEXT, False))
            expression = either(self._followed(pattern.tree, ANY_TEXT, True), later)
        else:
            expression = concat(ANY_TEXT, self._followed(pattern.tree, ANY_TEXT, None))
        return Approximation(expression, self._exact)

    def _followed(self, term: Term, rest: Expression, at_start: bool | None) -> Expression:
        """`term` and then `rest`. `at_start` says whether no text comes before, if that is known."""
        if not _holds(term, "^$", lookarounds=True):
            return concat(self._alone(term), rest)
        match term:
            case Anchor("^") if at_start is not None:
                return rest if at_start else NOTHING
            case Anchor("$"):
                return EMPTY if rest is ANY_TEXT else both([rest, EMPTY])
            case Group(branches, "(" | "(?:"):
                return either(*(self._branch(branch, rest, at_start) for branch in branches))
            case Group(branches, "(?=" | "(?!"):
                forbidden = term.opener == "(?!"
                inner = _Lowering(self._wide != forbidden)
                ahead = inner._followed(Group(branches), ANY_TEXT, at_start)
                if inner._exact:
                    return both([rest], [ahead]) if forbidden else both([rest, ahead])
                self._exact = False
                return rest
            case Counted(inner_term, min_count, 1):
                return either(self._followed(inner_term, rest, at_start), NOTHING if min_count else rest)
        return concat(self._alone(term), rest)

    def _branch(self, terms: tuple[Term, ...], rest: Expression, at_start: bool | None) -> Expression:
        starts = []
        for term in terms:
            starts.append(at_start)
            if _consumes(term):
                at_start = False
            elif at_start and not _is_zero_width(term):
                at_start = None
        run: list[Expression] = []
        for term, start in zip(reversed(terms), reversed(starts), strict=True):
            if _holds(term, "^$", lookarounds=True):
                rest, run = self._followed(term, concat(*reversed(run), rest), start), []
            else:
                run.append(self._alone(term))
        return concat(*reversed(run), rest)

    def _alone(self, term: Term) -> Expression:
        match term:
            case Class():
                return _characters(term, self._wide)
            case Counted(inner, min_count, max_count):
                return repeat(self._alone(inner), min_count, max_count)
            case Group(branches, "(" | "(?:"):
                return either(*(concat(*map(self._alone, branch)) for branch in branches))
        self._exact = False
        return optional(self._alone(term.group)) if isinstance(term, Backreference) else EMPTY
