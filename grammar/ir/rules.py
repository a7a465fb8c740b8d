"""Context-free rules whose terminals are regular expressions.

llguidance's lexer is greedy and never backs up. So whoever writes rules keeps one thing true: terminals
that can start at the same place also end at the same place, or part ways before the shorter one ends.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from thinkgate.grammar.ir.expressions import NOTHING, Expression


@dataclass(eq=False, slots=True)
class Rule:
    alternatives: list[tuple[Symbol, ...]] = field(default_factory=list)
    capture: str | None = None
    """A name under which the text that the rule matched can be read back."""


@dataclass(frozen=True, eq=False, slots=True)
class Many:
    rule: Rule
    min_count: int
    max_count: int | None


@dataclass(frozen=True, eq=False, slots=True)
class RawLark:
    """A symbol in llguidance's own Lark syntax, such as a nested grammar or a range of token ids."""

    lark: str


@dataclass(eq=False, slots=True)
class Unordered:
    """One or more members in any order, with `separator` between them, and then `close`.

    Each of `required` comes once, each of `optional` at most once, and `others` any number of times.
    """

    required: list[Rule]
    optional: list[Rule]
    others: Rule
    separator: tuple[Expression, ...]
    close: tuple[Expression, ...]
    keeps_order: bool = False
    """The required members come in their listed order. The rest may still stand anywhere."""
    min_extra: int = 0
    max_extra: int | None = None
    """Bounds on the number of members that are not required."""


Symbol = Rule | Many | Unordered | RawLark | Expression
Symbols = tuple[Symbol, ...]


def rules_in(symbol: Symbol) -> list[Rule]:
    if isinstance(symbol, Unordered):
        return [*symbol.required, *symbol.optional, *[symbol.others] * bool(symbol.others.alternatives)]
    return [symbol] if isinstance(symbol, Rule) else [symbol.rule] if isinstance(symbol, Many) else []


def reachable(start: Rule, stop_at: Collection[Rule] = ()) -> list[Rule]:
    found, seen = [start], {start, *stop_at}
    for rule in found:
        for alternative in rule.alternatives:
            for symbol in alternative:
                for inner in rules_in(symbol):
                    if inner not in seen:
                        seen.add(inner)
                        found.append(inner)
    return found


def prune(start: Rule, pruned: Collection[Rule] = ()) -> None:
    """Drop every alternative that cannot be finished, so that no mask leads into a dead end.

    A rule that has no finite text is left without alternatives. `pruned` are rules that have been through this
    already, and have some.
    """
    rules = reachable(start, pruned)
    finite = _finite(rules, set(pruned))
    for rule in rules:
        rule.alternatives = [
            tuple(symbol for symbol in symbols if not isinstance(symbol, Many) or symbol.rule in finite)
            for symbols in rule.alternatives
            if NOTHING not in symbols and finite.issuperset(_needs(symbols)) and _has_enough(symbols, finite)
        ]
        for symbols in rule.alternatives:
            for symbol in symbols:
                if isinstance(symbol, Unordered):
                    symbol.optional = [member for member in symbol.optional if member in finite]


def _needs(alternative: Symbols) -> Iterator[Rule]:
    for symbol in alternative:
        if isinstance(symbol, Rule):
            yield symbol
        elif isinstance(symbol, Many) and symbol.min_count:
            yield symbol.rule
        elif isinstance(symbol, Unordered):
            yield from symbol.required


def _has_enough(alternative: Symbols, finite: set[Rule]) -> bool:
    """Each `Unordered` can reach its minimum of members with these rules."""
    return all(
        symbol.others in finite
        or len(finite.intersection(symbol.optional)) >= max(symbol.min_extra, not symbol.required)
        for symbol in alternative
        if isinstance(symbol, Unordered)
    )


def _finite(rules: list[Rule], finite: set[Rule]) -> set[Rule]:
    waiting: dict[Rule, list[tuple[Rule, Symbols, set[Rule]]]] = defaultdict(list)
    candidates: list[tuple[Rule, Symbols]] = []
    for rule in rules:
        for alternative in rule.alternatives:
            if NOTHING not in alternative:
                missing = set(_needs(alternative)) - finite
                if not missing:
                    candidates.append((rule, alternative))
                for needed in missing:
                    waiting[needed].append((rule, alternative, missing))
    while True:
        known, short_of_members = len(finite), []
        for rule, alternative in candidates:
            if rule in finite:
                continue
            if not _has_enough(alternative, finite):
                short_of_members.append((rule, alternative))
                continue
            finite.add(rule)
            for outer, symbols, missing in waiting.pop(rule, ()):
                missing.remove(rule)
                if not missing:
                    candidates.append((outer, symbols))
        if len(finite) == known:
            return finite
        candidates = short_of_members
