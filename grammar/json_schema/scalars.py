"""The texts of strings and numbers that fit a shape."""

from __future__ import annotations

import json
import math
from decimal import Decimal
from fractions import Fraction

from thinkgate.grammar.ir import numbers
from thinkgate.grammar.ir.emptiness import compiles
from thinkgate.grammar.ir.expressions import ANY_TEXT, NOTHING, Expression, Text, both, either, sequence, text
from thinkgate.grammar.ir.rules import Foreign, Symbol
from thinkgate.grammar.json_schema.normal_form import Literals, Number, Scalar, Shape, String
from thinkgate.grammar.json_schema.value_syntax import Texts, of_length

_MOST_LISTED_MULTIPLES = 256


def texts_of(shape: Shape) -> Texts:
    """The strings that the shape admits."""
    if isinstance(shape, Literals):
        return Texts(either(*(text(value) for value in shape.values if isinstance(value, str))))
    if not isinstance(shape, String):
        return Texts(NOTHING)
    length = of_length(shape.least, shape.most) if shape.least or shape.most is not None else ANY_TEXT
    unwanted = [pattern.wide.expression for pattern in shape.unwanted_patterns if pattern.wide.exact]
    unwanted.append(either(*map(text, shape.unwanted)))
    expression = both([*(pattern.narrow.expression for pattern in shape.patterns), length], unwanted)
    return Texts(expression, (shape.least, shape.most) if expression is length else None)


def literals(values: tuple[Scalar, ...]) -> Expression:
    """All but the strings."""
    spellings = []
    for value in values:
        if isinstance(value, float) and value.is_integer() and abs(value) < numbers.EXACT_LIMIT:
            spellings.append(Text(str(int(value))))
        if not isinstance(value, str):
            spellings.append(Text(json.dumps(value)))
    return either(*spellings)


def number(shape: Number) -> Symbol | None:
    """None where no mask can keep to the shape's step."""
    unit, low, high = shape.unit(), shape.low, shape.high
    whole = numbers.integers(
        None if low is None else math.ceil(low), None if high is None else math.floor(high)
    )
    if unit is None:
        return either(whole, numbers.decimals(low, high, _places(low, high)), numbers.scientific(low, high))
    if unit == 1:
        return whole if shape.integer else either(whole, _with_zero(low, high))
    places = len(str(unit.denominator)) - 1
    if unit == Fraction(1, 10**places) and places <= numbers.MOST_DIGITS:
        limit = Fraction(numbers.EXACT_LIMIT, 10**places)
        near = (-limit if low is None else max(low, -limit), limit if high is None else min(high, limit))
        return either(whole, numbers.decimals(*near, places))
    return _multiples(shape, unit)


def _with_zero(low: Fraction | None, high: Fraction | None) -> Expression:
    limit = numbers.EXACT_LIMIT
    first = -limit if low is None else max(math.ceil(low), -limit)
    last = limit if high is None else min(math.floor(high), limit)
    return sequence(numbers.integers(first, last), Text(".0"))


def _places(low: Fraction | None, high: Fraction | None) -> int:
    """Enough for the range to hold some numbers, however narrow it is."""
    if low is None or high is None:
        return numbers.MOST_DIGITS
    finest = (1 / (high - low)) if high > low else Fraction(low.denominator) ** 2
    return max(numbers.MOST_DIGITS, min(len(str(math.ceil(finest))) + 2, 340))


def _multiples(shape: Number, unit: Fraction) -> Symbol | None:
    # Few enough digits for a double to hold each multiple exactly as it is written.
    limit = Fraction(numbers.EXACT_LIMIT, 10 ** -min(_exponent(unit), 0))
    first = math.ceil((-limit if shape.low is None else max(shape.low, -limit)) / unit)
    last = math.floor((limit if shape.high is None else min(shape.high, limit)) / unit)
    if first > last or abs(unit) > limit:
        return None
    if last - first < _MOST_LISTED_MULTIPLES:
        values = [index * unit for index in range(first, last + 1)]
        pointed = [Text(f"{value}.0") for value in values if value.denominator == 1 and not shape.integer]
        return either(*(Text(_decimal(value)) for value in values), *pointed)
    # llguidance's lexer can divide, which it offers only through a schema.
    members = {
        "type": '"integer"' if shape.integer else '"number"',
        "multipleOf": _decimal(unit),
        "minimum": _decimal(first * unit),
        "maximum": _decimal(last * unit),
        "x-guidance": '{"whitespace_flexible": false}',
    }
    symbol = Foreign("%json {" + ", ".join(f'"{key}": {value}' for key, value in members.items()) + "}")
    return symbol if compiles(symbol) else None


def _decimal(value: Fraction) -> str:
    return f"{Decimal(value.numerator) / value.denominator:f}"


def _exponent(value: Fraction) -> int:
    return int((Decimal(value.numerator) / value.denominator).as_tuple().exponent)
