"""Which keys the masks offer for an object.

An object that declares properties and says nothing of others is written with the declared ones alone: that
is valid, and it is what was meant.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

from thinkgate.grammar.ir.expressions import ANY_TEXT, NOTHING, Expression, both, either, text
from thinkgate.grammar.ir.regex_lowering import Pattern
from thinkgate.grammar.json_schema.document import FALSE
from thinkgate.grammar.json_schema.normal_form import Conjunction, Literals, Object, Variant, admits
from thinkgate.grammar.json_schema.normaliser import Normaliser
from thinkgate.grammar.json_schema.scalars import texts_of

_MAX_COMBINED_PATTERNS = 3
"""With more, a key may match only one of them."""


@dataclass(frozen=True)
class Member:
    keys: Expression
    value: Conjunction
    required: bool = False
    name: str | None = None


def members(
    variant: Object, normaliser: Normaliser, closed: bool = False
) -> tuple[list[Member], list[Member]]:
    """The named members, each to be written at most once, and the kinds of any others."""
    names = normaliser.variants(variant.names)
    declared, required = variant.declared(), set(variant.required)
    keys = [*declared, *variant.required]
    listed = [value for option in names if isinstance(option, Literals) for value in option.values]
    only_listed = all(
        texts_of(option).expression is NOTHING or isinstance(option, Literals) for option in names
    )
    says_open = variant.min_count > len(required) or any(rules.additional for rules in variant.property_rules)
    is_open = says_open or not (closed or declared)
    keys += [value for value in listed if isinstance(value, str) and only_listed and is_open]
    keys += [key for rules in variant.property_rules for key in rules.properties if is_open]
    named = []
    for key in dict.fromkeys(keys):
        allowed = not variant.names or any(admits(option, key) for option in names)
        named.append(Member(text(key) if allowed else NOTHING, variant.value(key), key in required, key))
    taken = either(
        *map(text, {*keys, *(key for rules in variant.property_rules for key in rules.properties)})
    )
    return named, [] if only_listed else _others(variant, names, taken, is_open)


def _others(variant: Object, names: list[Variant], taken: Expression, is_open: bool) -> list[Member]:
    allowed = either(*(texts_of(option).expression for option in names)) if variant.names else ANY_TEXT
    patterns = variant.patterns()
    max_count = len(patterns) if len(patterns) <= _MAX_COMBINED_PATTERNS else 1
    others = []
    for count in range(0 if is_open else 1, max_count + 1):
        for matched in combinations(patterns, count):
            if (value := variant.other_value(matched)) != (FALSE,):
                unmatched = [_kept_out(pattern) for pattern in patterns if pattern not in matched]
                wanted = [allowed, *(pattern.narrow.expression for pattern in matched)]
                others.append(Member(both(wanted, [taken, *unmatched]), value))
    return others


def _kept_out(pattern: Pattern) -> Expression:
    return pattern.wide.expression if pattern.wide.exact else NOTHING
