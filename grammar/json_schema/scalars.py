"""The texts of strings and numbers that fit a variant."""

from __future__ import annotations

import json
import math
from decimal import Decimal
from fractions import Fraction

from thinkgate.grammar.ir import numbers
from thinkgate.grammar.ir.emptiness import compiles
from thinkgate.grammar.ir.expressions import ANY_TEXT, NOTHING, Expression, Text, both, concat, either, text
from thinkgate.grammar.ir.rules import RawLark, Rule, Symbol
from thinkgate.grammar.json_schema.normal_form import Literals, Number, Scalar, String, Variant
from thinkgate.grammar.json_schema.value_syntax import Texts, of_length

_MAX_LISTED = 256
_MAX_UNIT_PLACES = 20


def texts_of(variant: Variant) -> Texts:
    """The strings that the variant admits."""
    if isinstance(variant, Literals):
        return Texts(either(*(text(value) for value in variant.values if isinstance(value, str))))
    if not isinstance(variant, String):
        return Texts(NOTHING)
    length = (
        of_length(variant.min_count, variant.max_count)
        if variant.min_count or variant.max_count is not None
        else ANY_TEXT
    )
    unwanted = [pattern.wide.expression for pattern in variant.unwanted_patterns if pattern.wide.exact]
    unwanted.append(either(*map(text, variant.unwanted)))
    expression = both(
        [*(pattern.narrow.expression for pattern in variant.patterns), *variant.languages, length], unwanted
    )
    return Texts(expression, (variant.min_count, variant.max_count) if expression is length else None)


def literals(values: tuple[Scalar, ...]) -> Expression:
    """All but the strings."""
    others = [value for value in values if not isinstance(value, str)]
    texts: list[Expression] = [Text(json.dumps(value)) for value in others]
    floats = [value for value in others if isinstance(value, float)]
    texts += [
        Text(str(int(value))) for value in floats if value.is_integer() and abs(value) < numbers.EXACT_LIMIT
    ]
    # A list of integers keeps to plain digits, as the type `integer` does.
    if len(others) <= _MAX_LISTED and any(not value.is_integer() or abs(value) >= 2**53 for value in floats):
        small = [value for value in others if type(value) is int and abs(value) < numbers.EXACT_LIMIT]
        texts += [numbers.spellings(Decimal(repr(value))) for value in floats + small]
    return either(*texts)


def number(variant: Number) -> Symbol | None:
    """None where no mask can enforce the variant's divisor."""
    unit, low, high = variant.unit(), variant.low, variant.high
    whole = numbers.integers(
        None if low is None else math.ceil(low), None if high is None else math.floor(high)
    )
    if unit is None:
        return either(whole, numbers.decimals(low, high, _places(low, high)), numbers.scientific(low, high))
    if unit == 1 and variant.integer:
        return whole
    places = len(str(unit.denominator)) - 1
    if unit == Fraction(1, 10**places) and places <= _MAX_UNIT_PLACES:
        limit = Fraction(numbers.EXACT_LIMIT, 10**places)
        near = (-limit if low is None else max(low, -limit), limit if high is None else min(high, limit))
        pointed = numbers.decimals(*near, places) if places else _with_zero(*near)
        large = numbers.large_integers(low, high, limit)
        return either(whole, pointed, numbers.scientific(*near, places), large)
    return _multiples(variant, unit)


def _with_zero(low: Fraction, high: Fraction) -> Expression:
    return concat(numbers.integers(math.ceil(low), math.floor(high)), Text(".0"))


def _places(low: Fraction | None, high: Fraction | None) -> int:
    """Enough for the range to hold some numbers, however narrow it is."""
    if low is None or high is None:
        return numbers.MAX_DIGITS
    finest = (1 / (high - low)) if high > low else Fraction(low.denominator) ** 2
    return max(numbers.MAX_DIGITS, min(len(str(math.ceil(finest))) + 2, 340))


def _multiples(variant: Number, unit: Fraction) -> Symbol | None:
    # Few enough digits for a double to hold each multiple exactly as it is written.
    limit = Fraction(numbers.EXACT_LIMIT, 10 ** -min(_exponent(unit), 0))
    first = math.ceil((-limit if variant.low is None else max(variant.low, -limit)) / unit)
    last = math.floor((limit if variant.high is None else min(variant.high, limit)) / unit)
    if first > last or abs(unit) > limit:
        return None
    if last - first < _MAX_LISTED:
        values = [index * unit for index in range(first, last + 1)]
        texts = map(_decimal, values)
        return either(
            *(Text(each) if variant.integer else numbers.spellings(Decimal(each)) for each in texts)
        )
    # llguidance's lexer can divide, which it offers only through a schema.
    members = {
        "type": '"integer"' if variant.integer else '"number"',
        "multipleOf": _decimal(unit),
        "minimum": _decimal(first * unit),
        "maximum": _decimal(last * unit),
        "x-guidance": '{"whitespace_flexible": false}',
    }
    symbol = RawLark("%json {" + ", ".join(f'"{key}": {value}' for key, value in members.items()) + "}")
    if not compiles(symbol):
        return None
    if variant.integer:
        return symbol
    return Rule([(symbol,), (numbers.scientific_multiples(first * unit, last * unit, unit),)])


def _decimal(value: Fraction) -> str:
    return f"{Decimal(value.numerator) / value.denominator:f}"


def _exponent(value: Fraction) -> int:
    return int((Decimal(value.numerator) / value.denominator).as_tuple().exponent)
