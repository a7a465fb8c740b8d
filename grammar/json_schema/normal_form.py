"""A schema in normal form is a list of shapes: a value fits the schema if it fits one of them.

A shape is of one JSON type and has no combinators. What it asks of items and properties stays a `Goal`, to
be normalised when it is needed, so that recursive schemas stay finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

from thinkgate.grammar.ir.regex_lowering import Pattern
from thinkgate.grammar.json_schema.document import FALSE, TRUE, Node

Goal = tuple[Node, ...]
"""Subschemas that must all hold."""
Scalar = None | bool | int | float | str
Ordered = TypeVar("Ordered", int, Fraction)


def goal(nodes: Iterable[Node]) -> Goal:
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
    step: Fraction | None = None
    integer: bool = False

    def unit(self) -> Fraction | None:
        """Every value is a multiple of this."""
        return _common_multiple(self.step, Fraction(1) if self.integer else None)

    def is_empty(self) -> bool:
        if self.low is None or self.high is None:
            return False
        unit = self.unit()
        return (math.ceil(self.low / unit) * unit if unit else self.low) > self.high


@dataclass(frozen=True)
class String:
    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()
    unwanted_patterns: tuple[Pattern, ...] = ()
    unwanted: tuple[str, ...] = ()


@dataclass(frozen=True)
class Array:
    prefix: tuple[Goal, ...] = ()
    rest: Goal = ()
    least: int = 0
    most: int | None = None
    unique: Goal = ()
    """The nodes that ask for unique items."""

    def item(self, index: int) -> Goal:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True, eq=False)
class Facet:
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
    facets: tuple[Facet, ...] = ()
    required: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None
    names: Goal = ()
    counted_by: Goal = ()
    """The nodes that set `least` or `most`."""

    def patterns(self) -> list[Pattern]:
        return list(dict.fromkeys(pattern for facet in self.facets for pattern, _ in facet.patterns))

    def value(self, key: str) -> Goal:
        matched = [pattern for pattern in self.patterns() if pattern.matches(key)]
        return goal(
            node for facet in self.facets for node in facet.applying(facet.properties.get(key), matched)
        )

    def other_value(self, matched: tuple[Pattern, ...]) -> Goal:
        """For a key that no facet names, and that matches just these patterns."""
        return goal(node for facet in self.facets for node in facet.applying(None, matched))

    def declared(self) -> list[str]:
        named = (facet.properties.items() for facet in self.facets if facet.declares)
        return list(dict.fromkeys(key for items in named for key, node in items if node is not FALSE))


Shape = Literals | Number | String | Array | Object
EVERYTHING: tuple[Shape, ...] = (Object(), Array(), String(), Number(), Literals((True, False, None)))


def admits(shape: Shape, value: Scalar) -> bool:
    if isinstance(shape, Literals):
        return identity(value) in map(identity, shape.values)
    if isinstance(shape, String) and isinstance(value, str):
        return (
            shape.least <= len(value) <= (len(value) if shape.most is None else shape.most)
            and all(pattern.matches(value) for pattern in shape.patterns)
            and not any(pattern.matches(value) for pattern in shape.unwanted_patterns)
            and value not in shape.unwanted
        )
    if isinstance(shape, Number) and isinstance(value, int | float) and not isinstance(value, bool):
        return meet(shape, Number(exact(value), exact(value))) is not None
    return False


def meet(first: Shape, second: Shape) -> Shape | None:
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
            step, integer = _common_multiple(first.step, second.step), first.integer or second.integer
            number = Number(max(lows, default=None), _least(first.high, second.high), step, integer)
            return None if number.is_empty() else number
        case (String() | Array() | Object(), String() | Array() | Object()) if type(first) is type(second):
            least, most = max(first.least, second.least), _least(first.most, second.most)
            return None if most is not None and least > most else _meet_sized(first, second, least, most)
    return None


def _meet_sized(first: Shape, second: Shape, least: int, most: int | None) -> Shape | None:
    match first, second:
        case String(), String():
            patterns = tuple(dict.fromkeys(first.patterns + second.patterns))
            unwanted_patterns = tuple(dict.fromkeys(first.unwanted_patterns + second.unwanted_patterns))
            return String(least, most, patterns, unwanted_patterns, first.unwanted + second.unwanted)
        case Array(), Array():
            places = range(max(len(first.prefix), len(second.prefix)))
            prefix = tuple(goal(first.item(index) + second.item(index)) for index in places)
            return Array(
                prefix, goal(first.rest + second.rest), least, most, goal(first.unique + second.unique)
            )
        case Object(), Object():
            facets = tuple(dict.fromkeys(first.facets + second.facets))
            required = tuple(dict.fromkeys(first.required + second.required))
            names, counted_by = goal(first.names + second.names), goal(first.counted_by + second.counted_by)
            return Object(facets, required, least, most, names, counted_by)
    return None


def _least(first: Ordered | None, second: Ordered | None) -> Ordered | None:
    return second if first is None else first if second is None else min(first, second)


def _common_multiple(first: Fraction | None, second: Fraction | None) -> Fraction | None:
    if first is None or second is None:
        return first or second
    return Fraction(
        math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator)
    )
