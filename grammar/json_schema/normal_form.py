"""A schema in normal form is a list of variants: a value fits the schema if it fits one of them.

A variant is of one JSON type and has no combinators. What it asks of items and properties stays a `Conjunction`,
to be normalised when it is needed, so that recursive schemas stay finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from thinkgate.grammar.ir.expressions import Expression
from thinkgate.grammar.ir.regex_lowering import Pattern
from thinkgate.grammar.json_schema.document import FALSE, TRUE, Node

Conjunction = tuple[Node, ...]
"""Subschemas that must all hold."""
Scalar = None | bool | int | float | str
Ordered = TypeVar("Ordered", int, Fraction)


def conjunction(nodes: Iterable[Node]) -> Conjunction:
    kept = tuple(dict.fromkeys(node for node in nodes if node.keywords))
    return (FALSE,) if FALSE in kept else kept


def exact(number: float) -> Fraction:
    """The decimal that was written, so that 0.07 is a multiple of 0.01."""
    return Fraction(repr(number)) if isinstance(number, float) and abs(number) < 2**53 else Fraction(number)


def identity(value: Scalar) -> tuple[bool, Scalar]:
    """Equal for values that JSON takes as equal: 1 and 1.0, but not 1 and true."""
    return isinstance(value, bool), value


@dataclass(frozen=True)
class Literals:
    values: tuple[Scalar, ...]


@dataclass(frozen=True)
class Number:
    low: Fraction | None = None
    high: Fraction | None = None
    """Both are inclusive: an exclusive bound has moved to the next number that a parser can tell from it."""
    divisor: Fraction | None = None
    integer: bool = False

    def unit(self) -> Fraction | None:
        """Every value is a multiple of this."""
        return _common_multiple(self.divisor, Fraction(1) if self.integer else None)

    def is_empty(self) -> bool:
        if self.low is None or self.high is None:
            return False
        unit = self.unit()
        return (math.ceil(self.low / unit) * unit if unit else self.low) > self.high


@dataclass(frozen=True)
class String:
    min_count: int = 0
    max_count: int | None = None
    patterns: tuple[Pattern, ...] = ()
    unwanted_patterns: tuple[Pattern, ...] = ()
    unwanted: tuple[str, ...] = ()
    languages: tuple[Expression, ...] = ()
    """Set only for a custom tool's input, which has no listed values to try against them."""


@dataclass(frozen=True)
class Array:
    prefix: tuple[Conjunction, ...] = ()
    rest: Conjunction = ()
    min_count: int = 0
    max_count: int | None = None
    unique: Conjunction = ()
    """The nodes that ask for unique items."""

    def item(self, index: int) -> Conjunction:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True, eq=False)
class PropertyRules:
    """What one subschema says about properties. `additional` depends on its own neighbours alone."""

    properties: dict[str, Node]
    patterns: tuple[tuple[Pattern, Node], ...] = ()
    additional: Node | None = None
    declares: bool = True
    """False where a negation made it: its properties are conditions, and no invitation to write them."""

    def applying(self, named: Node | None, matched: Iterable[Pattern]) -> list[Node]:
        nodes = [node for pattern, node in self.patterns if pattern in matched]
        return ([named] if named else []) + nodes or [self.additional or TRUE]


@dataclass(frozen=True)
class Object:
    property_rules: tuple[PropertyRules, ...] = ()
    required: tuple[str, ...] = ()
    min_count: int = 0
    max_count: int | None = None
    names: Conjunction = ()

    def patterns(self) -> list[Pattern]:
        return list(dict.fromkeys(pattern for rules in self.property_rules for pattern, _ in rules.patterns))

    def value(self, key: str) -> Conjunction:
        matched = [pattern for pattern in self.patterns() if pattern.matches(key)]
        return conjunction(
            node
            for rules in self.property_rules
            for node in rules.applying(rules.properties.get(key), matched)
        )

    def other_value(self, matched: tuple[Pattern, ...]) -> Conjunction:
        """For a key that no facet names, and that matches just these patterns."""
        return conjunction(node for rules in self.property_rules for node in rules.applying(None, matched))

    def declared(self) -> list[str]:
        named = (rules.properties.items() for rules in self.property_rules if rules.declares)
        return list(dict.fromkeys(key for items in named for key, node in items if node is not FALSE))


Variant = Literals | Number | String | Array | Object
EVERYTHING: tuple[Variant, ...] = (Object(), Array(), String(), Number(), Literals((True, False, None)))


def admits(variant: Variant, value: Scalar) -> bool:
    if isinstance(variant, Literals):
        return identity(value) in map(identity, variant.values)
    if isinstance(variant, String) and isinstance(value, str):
        return (
            variant.min_count
            <= len(value)
            <= (len(value) if variant.max_count is None else variant.max_count)
            and all(pattern.matches(value) for pattern in variant.patterns)
            and not any(pattern.matches(value) for pattern in variant.unwanted_patterns)
            and value not in variant.unwanted
        )
    if isinstance(variant, Number) and isinstance(value, int | float) and not isinstance(value, bool):
        return meet(variant, Number(exact(value), exact(value))) is not None
    return False


def meet(first: Variant, second: Variant) -> Variant | None:
    """The values that fit both, or None if there plainly are none."""
    match first, second:
        case Literals(), Literals():
            others = set(map(identity, second.values))
            values = tuple(value for value in first.values if identity(value) in others)
            return Literals(values) if values else None
        case (Literals(values), other) | (other, Literals(values)):
            values = tuple(value for value in values if admits(other, value))
            if isinstance(other, Number) and other.integer:
                # Draft 4 takes 2.0 for no integer.
                values = tuple(int(value) if isinstance(value, float) else value for value in values)
            return Literals(values) if values else None
        case Number(), Number():
            lows = [low for low in (first.low, second.low) if low is not None]
            divisor, integer = (
                _common_multiple(first.divisor, second.divisor),
                first.integer or second.integer,
            )
            number = Number(max(lows, default=None), _least(first.high, second.high), divisor, integer)
            return None if number.is_empty() else number
        case (String() | Array() | Object(), String() | Array() | Object()) if type(first) is type(second):
            min_count, max_count = (
                max(first.min_count, second.min_count),
                _least(first.max_count, second.max_count),
            )
            return (
                None
                if max_count is not None and min_count > max_count
                else _meet_sized(first, second, min_count, max_count)
            )
    return None


def _meet_sized(first: Variant, second: Variant, min_count: int, max_count: int | None) -> Variant | None:
    match first, second:
        case String(), String():
            patterns = tuple(dict.fromkeys(first.patterns + second.patterns))
            unwanted_patterns = tuple(dict.fromkeys(first.unwanted_patterns + second.unwanted_patterns))
            unwanted, languages = first.unwanted + second.unwanted, first.languages + second.languages
            return String(min_count, max_count, patterns, unwanted_patterns, unwanted, languages)
        case Array(), Array():
            indices = range(max(len(first.prefix), len(second.prefix)))
            prefix = tuple(conjunction(first.item(index) + second.item(index)) for index in indices)
            return Array(
                prefix,
                conjunction(first.rest + second.rest),
                min_count,
                max_count,
                conjunction(first.unique + second.unique),
            )
        case Object(), Object():
            property_rules = tuple(dict.fromkeys(first.property_rules + second.property_rules))
            required = tuple(dict.fromkeys(first.required + second.required))
            return Object(
                property_rules, required, min_count, max_count, conjunction(first.names + second.names)
            )
    return None


def _least(first: Ordered | None, second: Ordered | None) -> Ordered | None:
    return second if first is None else first if second is None else min(first, second)


def _common_multiple(first: Fraction | None, second: Fraction | None) -> Fraction | None:
    if first is None or second is None:
        return first or second
    return Fraction(
        math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator)
    )
