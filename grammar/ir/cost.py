"""What can be foreseen of the cost of an expression's masks.

llguidance's lexer checks its fuel only between derivatives. One derivative takes time and memory that are
quadratic in a run of optional parts, such as `a?b?a?b?`, so long runs are refused before it sees them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from thinkgate.grammar.ir.expressions import EMPTY, Concat, Expression, Intersection, Repeat, parts
from thinkgate.grammar.ir.regex_lowering import Pattern
from thinkgate.grammar.ir.regex_parser import Anchor, Counted, Group, Term

MAX_OPTIONAL_RUN = 500
_MAX_PREDICTABLE_LENGTH = 200
_MAX_PREDICTABLE_COUNT = 16
_MAX_PREDICTABLE_LOOKAROUNDS = 2


class _Runs(NamedTuple):
    """The optional parts in a row at an expression's start, at its end, and anywhere."""

    nullable: bool = False
    first: int = 0
    last: int = 0
    longest: int = 0


def excess(expressions: Iterable[Expression]) -> str | None:
    """Why one of the expressions cannot be masked in bounded time, as a predicate."""

    @cache
    def runs(expression: Expression) -> _Runs:
        inner = [runs(part) for part in parts(expression)]
        if isinstance(expression, Concat):
            return _joined(inner)
        if not inner:
            return _Runs(expression is EMPTY)
        nullable, first, last, longest = (max(column) for column in zip(*inner, strict=True))
        if isinstance(expression, Repeat):
            nullable = nullable or not expression.min_count
        own = int(nullable and not isinstance(expression, Intersection))
        return _Runs(bool(nullable), max(first, own), max(last, own), max(longest, own))

    longest = max((runs(expression).longest for expression in expressions), default=0)
    if longest <= MAX_OPTIONAL_RUN:
        return None
    return f"has {longest} optional parts in a row; the limit is {MAX_OPTIONAL_RUN}, so write a count instead"


def _joined(items: list[_Runs]) -> _Runs:
    nullable, first, last, longest = True, 0, 0, 0
    for item in items:
        first += item.first * nullable
        longest = max(longest, item.longest, last + item.first)
        last = max(item.last, (last + item.first) * item.nullable)
        nullable &= item.nullable
    return _Runs(nullable, first, last, longest)


def is_predictable(pattern: Pattern) -> bool:
    """The pattern is short, and has none of what makes an automaton large.

    That is many lookarounds, a count inside a count, or a long count that can start at several positions.
    """
    if len(pattern.source) > _MAX_PREDICTABLE_LENGTH:
        return False
    terms = list(_terms(pattern.tree))
    loops = [term for term in terms if isinstance(term, Counted) and term.max_count not in (0, 1)]
    variable = [loop for loop in loops if loop.min_count != loop.max_count]
    counts = {loop: count for loop in loops if (count := max(loop.min_count, loop.max_count or 0)) > 1}
    is_anchored = pattern.whole or Anchor("^") in terms
    for loop, count in counts.items():
        total = count * max(
            counts.get(inner, 1) if isinstance(inner, Counted) else 1 for inner in _terms(loop.term)
        )
        is_alone = is_anchored and total == count and all(other == loop for other in variable)
        if total > _MAX_PREDICTABLE_COUNT and not is_alone:
            return False
    lookarounds = sum(isinstance(term, Group) and term.opener[-1] in "=!" for term in terms)
    return lookarounds <= _MAX_PREDICTABLE_LOOKAROUNDS


def _terms(term: Term) -> Iterator[Term]:
    yield term
    if isinstance(term, Counted):
        yield from _terms(term.term)
    elif isinstance(term, Group):
        yield from (found for branch in term.branches for inner in branch for found in _terms(inner))
