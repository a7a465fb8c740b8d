"""Context-free rules whose terminals are regular expressions.

llguidance's lexer is greedy and never backs up. So whoever writes rules keeps one thing true: terminals
that can start at the same place also end at the same place, or part ways before the shorter one ends.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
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


Symbol = Rule | Many | RawLark | Expression


def reachable(start: Rule) -> list[Rule]:
    found, seen = [start], {start}
    for rule in found:
        for alternative in rule.alternatives:
            for symbol in alternative:
                inner = symbol.rule if isinstance(symbol, Many) else symbol
                if isinstance(inner, Rule) and inner not in seen:
                    seen.add(inner)
                    found.append(inner)
    return found


def prune(start: Rule) -> None:
    """Drop every alternative that cannot be finished, so that no mask leads into a dead end.

    A rule that has no finite text is left without alternatives.
    """
    rules = reachable(start)
    finite = _finite(rules)
    for rule in rules:
        rule.alternatives = [
            tuple(symbol for symbol in symbols if not isinstance(symbol, Many) or symbol.rule in finite)
            for symbols in rule.alternatives
            if NOTHING not in symbols and finite.issuperset(_needs(symbols))
        ]


def _needs(alternative: tuple[Symbol, ...]) -> Iterator[Rule]:
    for symbol in alternative:
        if isinstance(symbol, Rule):
            yield symbol
        elif isinstance(symbol, Many) and symbol.min_count:
            yield symbol.rule


def _finite(rules: list[Rule]) -> set[Rule]:
    waiting: dict[Rule, list[tuple[Rule, set[Rule]]]] = defaultdict(list)
    ready: list[Rule] = []
    for rule in rules:
        for alternative in rule.alternatives:
            if NOTHING not in alternative:
                missing = set(_needs(alternative))
                if not missing:
                    ready.append(rule)
                for needed in missing:
                    waiting[needed].append((rule, missing))
    for done in ready:
        for rule, missing in waiting.pop(done, ()):
            missing.remove(done)
            if not missing:
                ready.append(rule)
    return set(ready)
