"""Joins regular text and nested rules into rules that a greedy lexer can follow.

All the text between one nested rule and the next becomes a single terminal. So free text, a trigger and a
tool's name are never separate lexemes that would have to guess where each of them ends.
"""

from __future__ import annotations

from dataclasses import dataclass

from thinkgate.grammar.ir.emptiness import is_empty
from thinkgate.grammar.ir.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Alternation,
    Chars,
    Concat,
    Expression,
    Intersection,
    Repeat,
    both,
    concat,
    either,
    ranges_of,
    repeat,
)
from thinkgate.grammar.ir.rules import Rule, Symbol


@dataclass(frozen=True)
class Fragment:
    """Each is used once: joining it to another writes into its rules."""

    through: Expression = NOTHING
    """Its texts that hold no nested rule."""
    entries: tuple[tuple[Expression, Rule], ...] = ()
    """The text up to a first nested rule, and the rule that goes on from there."""
    exits: tuple[tuple[Rule, Expression], ...] = ()
    """The rule for what follows a last nested rule, still open, and the text since then."""


class Joiner:
    def __init__(self) -> None:
        self._concatenations: dict[tuple[Expression, Expression], Expression] = {}

    def nested(self, symbol: Symbol) -> Fragment:
        after = Rule()
        return Fragment(NOTHING, ((EMPTY, Rule([(symbol, after)])),), ((after, EMPTY),))

    def concat(self, *fragments: Fragment) -> Fragment:
        joined = Fragment(EMPTY)
        for fragment in fragments:
            self._link(joined, fragment)
            entries = [(self._join(joined.through, before), rule) for before, rule in fragment.entries]
            exits = [(rule, self._join(since, fragment.through)) for rule, since in joined.exits]
            joined = Fragment(
                self._join(joined.through, fragment.through),
                joined.entries + tuple(entry for entry in entries if entry[0] is not NOTHING),
                fragment.exits + tuple(way for way in exits if way[1] is not NOTHING),
            )
        return joined

    def either(self, *fragments: Fragment) -> Fragment:
        # Exits with the same text share one rule, or n tools in a loop would need n * n terminals.
        shared: dict[Expression, Rule] = {}
        for rule, since in (way for fragment in fragments for way in fragment.exits):
            rule.alternatives.append((shared.setdefault(since, Rule()),))
        entries = tuple(entry for fragment in fragments for entry in fragment.entries)
        exits = tuple((rule, since) for since, rule in shared.items())
        return Fragment(either(*(fragment.through for fragment in fragments)), entries, exits)

    def optional(self, fragment: Fragment) -> Fragment:
        return self.either(fragment, Fragment(EMPTY))

    def plus(self, fragment: Fragment) -> Fragment:
        filler = Fragment(repeat(fragment.through))
        rounds = self.concat(Fragment(NOTHING, fragment.entries, fragment.exits), filler)
        self._link(rounds, rounds)
        return self.either(self.concat(filler, rounds), Fragment(repeat(fragment.through, 1)))

    def close(self, fragment: Fragment) -> Rule:
        for rule, since in fragment.exits:
            rule.alternatives.append(_terminal(since))
        entries = [(*_leading(before), rule) for before, rule in fragment.entries]
        return Rule([_terminal(fragment.through), *entries])

    def _link(self, first: Fragment, second: Fragment) -> None:
        for rule, since in first.exits:
            rule.alternatives += [
                (*_leading(self._join(since, before)), then) for before, then in second.entries
            ]

    def _join(self, first: Expression, second: Expression) -> Expression:
        return self._concatenations.setdefault((first, second), concat(first, second))


def _terminal(expression: Expression) -> tuple[Expression, ...]:
    return () if expression is EMPTY else (expression,)


def _leading(expression: Expression) -> tuple[Expression, ...]:
    """Free text right before a value would swallow it, so there the first bracket starts the value."""
    if _ends_freely(expression):
        overrun = concat(expression, Chars(ranges_of("{[")), ANY_TEXT)
        if not is_empty(both([expression, overrun])):
            expression = both([expression], [overrun])
    return _terminal(expression)


def _ends_freely(expression: Expression) -> bool:
    match expression:
        case Concat(items):
            return _ends_freely(items[-1])
        case Alternation(options):
            return any(map(_ends_freely, options))
        case Repeat(item, _, max_count):
            return max_count is None or _ends_freely(item)
    return isinstance(expression, Intersection)
