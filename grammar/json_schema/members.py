"""Which keys the masks offer for an object, and in what order.

Named keys come in the schema's order, then any others. An object that declares properties and says
nothing of others is written with the declared ones alone: that is valid, and it is what was meant.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

from thinkgate.grammar.ir.expressions import ANY_TEXT, NOTHING, Expression, both, either, text
from thinkgate.grammar.ir.regex_lowering import Pattern
from thinkgate.grammar.json_schema.document import FALSE
from thinkgate.grammar.json_schema.normal_form import Goal, Literals, Object, Shape, admits
from thinkgate.grammar.json_schema.normaliser import Normaliser
from thinkgate.grammar.json_schema.scalars import texts_of

_MOST_COMBINED_PATTERNS = 3
"""With more, a key may match only one of them."""


@dataclass(frozen=True)
class Member:
    keys: Expression
    value: Goal
    required: bool = False


def members(shape: Object, normaliser: Normaliser, closed: bool = False) -> tuple[list[Member], list[Member]]:
    """The named members, each to be written at most once, and the kinds of member that may follow."""
    names = normaliser.shapes(shape.names)
    declared, required = shape.declared(), set(shape.required)
    keys = [*declared, *shape.required]
    listed = [value for option in names if isinstance(option, Literals) for value in option.values]
    only_listed = all(
        texts_of(option).expression is NOTHING or isinstance(option, Literals) for option in names
    )
    says_open = shape.least > len(required) or any(facet.additional for facet in shape.facets)
    is_open = says_open or not (closed or declared)
    keys += [value for value in listed if isinstance(value, str) and only_listed and is_open]
    keys += [key for facet in shape.facets for key in facet.properties if is_open]
    named = []
    for key in dict.fromkeys(keys):
        allowed = not shape.names or any(admits(option, key) for option in names)
        named.append(Member(text(key) if allowed else NOTHING, shape.value(key), key in required))
    taken = either(*map(text, {*keys, *(key for facet in shape.facets for key in facet.properties)}))
    return named, [] if only_listed else _others(shape, names, taken, is_open)


def _others(shape: Object, names: list[Shape], taken: Expression, is_open: bool) -> list[Member]:
    allowed = either(*(texts_of(option).expression for option in names)) if shape.names else ANY_TEXT
    patterns = shape.patterns()
    most = len(patterns) if len(patterns) <= _MOST_COMBINED_PATTERNS else 1
    others = []
    for count in range(0 if is_open else 1, most + 1):
        for matched in combinations(patterns, count):
            if (value := shape.other_value(matched)) != (FALSE,):
                unmatched = [_kept_out(pattern) for pattern in patterns if pattern not in matched]
                wanted = [allowed, *(pattern.narrow.expression for pattern in matched)]
                others.append(Member(both(wanted, [taken, *unmatched]), value))
    return others


def _kept_out(pattern: Pattern) -> Expression:
    return pattern.wide.expression if pattern.wide.exact else NOTHING
