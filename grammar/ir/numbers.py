"""The JSON numbers in a range, as an expression. Digits are bounded, and every text is a finite double.

A mask that lacked a spelling would not stop the model, but turn its number into another one. So a double in the
range can be written with or without an exponent, in any way that languages print one.
"""

from __future__ import annotations

import math
import sys
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from thinkgate.grammar.ir.expressions import (
    EMPTY,
    NOTHING,
    Chars,
    Expression,
    Text,
    concat,
    either,
    optional,
    ranges_of,
    repeat,
)

MAX_DIGITS = 32
"""On each side of the point, unless the bounds need more."""
EXACT_LIMIT = 10**15
"""Past this a double has no room for a fraction."""

_DIGIT, _ZERO, _POINT = Chars(((48, 57),)), Text("0"), Text(".")
_MANTISSA_PLACES = 20
_MANTISSAS = Fraction(1, 10), Fraction(1000)
"""A mantissa may be written as 0.25, 2.5, 25 or 250."""
_STANDARD_MANTISSAS = Fraction(1), Fraction(10)
_MIN_EXPONENT, _MAX_EXPONENT = -324, 308
_LARGEST = Fraction(repr(sys.float_info.max))
_ALWAYS_WHOLE = Fraction(10**16)
"""No double from here on has a fraction."""
_TRAILING_ZEROS = repeat(_ZERO, 0, _MANTISSA_PLACES)
_ZERO_FRACTION = optional(concat(_POINT, _ZERO, _TRAILING_ZEROS))


@lru_cache(maxsize=256)
def integers(low: int | None, high: int | None) -> Expression:
    nearest = max(low or 0, -(high or 0), 0)
    widest = 10 ** max(MAX_DIGITS, len(str(nearest))) - 1
    low, high = -widest if low is None else max(low, -widest), widest if high is None else min(high, widest)
    return either(_naturals(max(low, 0), high), concat(Text("-"), _naturals(max(-high, 1), -low)))


@lru_cache(maxsize=256)
def decimals(low: Fraction | None, high: Fraction | None, places: int) -> Expression:
    """Numbers with a point and at most `places` digits after it."""
    scale = 10**places
    edge = 10**MAX_DIGITS * scale - 1
    first = max(math.ceil(-_highest_text(None if low is None else -low) * scale), -edge)
    last = min(math.floor(_highest_text(high) * scale), edge)
    negative = _pointed(max(-last, 0 if last >= 0 > first else 1), -first, places)
    return either(_pointed(max(first, 0), last, places), concat(Text("-"), negative))


@lru_cache(maxsize=256)
def scientific(low: Fraction | None, high: Fraction | None, places: int | None = None) -> Expression:
    """Numbers such as 1.5e-7. With `places`, only the multiples of 10 to the power of minus that."""
    low, high = -_highest_text(None if low is None else -low), _highest_text(high)
    smallest = Fraction(10) ** (_MIN_EXPONENT - 1 if places is None else -places)
    negative = _positive_scientific(max(-high, smallest), -low, places)
    return either(_positive_scientific(max(low, smallest), high, places), concat(Text("-"), negative))


@lru_cache(maxsize=256)
def scientific_multiples(low: Fraction, high: Fraction, unit: Fraction) -> Expression:
    """The multiples of `unit` that have up to three digits, or are multiples of a power of ten that it divides."""
    negative = _short_multiples(max(-high, unit), -low, unit)
    short = either(_short_multiples(max(low, unit), high, unit), concat(Text("-"), negative))
    powers = range(_floor_log(unit), _floor_log(max(high, -low, unit)) + 1)
    power = next((each for each in powers if not Fraction(10) ** each % unit), None)
    return short if power is None else either(short, scientific(low, high, -power))


def large_integers(low: Fraction | None, high: Fraction | None, start: Fraction) -> Expression:
    """Whole numbers with an exponent, whose size is at least `start`."""
    low, high = -_highest_text(None if low is None else -low), _highest_text(high)

    def positive(low: Fraction, high: Fraction) -> Expression:
        below = _positive_scientific(max(low, start, Fraction(1)), min(high, _ALWAYS_WHOLE), 0)
        return either(below, _positive_scientific(max(low, _ALWAYS_WHOLE), high, None))

    return either(positive(low, high), concat(Text("-"), positive(-high, -low)))


def spellings(value: Decimal) -> Expression:
    """One number, with and without an exponent, and with any final zeros."""
    if not value:
        return concat(_ZERO, _ZERO_FRACTION)

    def padded(number: Decimal) -> Expression:
        written = f"{number.normalize():f}"
        return concat(Text(written), _TRAILING_ZEROS if "." in written else _ZERO_FRACTION)

    power = value.adjusted()
    with_exponent = concat(padded(value.scaleb(-power)), _exponents(power, power))
    return either(padded(value), with_exponent) if abs(power) < MAX_DIGITS else with_exponent


def _highest_text(bound: Fraction | None) -> Fraction:
    """The shortest text of the largest double that is at most `bound`. No lower text is parsed as more."""
    if bound is None or bound >= sys.float_info.max:
        return _LARGEST
    if abs(bound) < 2**53:
        return bound  # It was read from the shortest text of a double.
    nearest = float(max(bound, -_LARGEST))
    below = nearest if nearest <= bound else math.nextafter(nearest, -math.inf)
    return Fraction(repr(below)) if math.isfinite(below) else -2 * _LARGEST


@lru_cache(maxsize=256)
def _positive_scientific(low: Fraction, high: Fraction, places: int | None) -> Expression:
    if low > high:
        return NOTHING
    if places is not None:
        powers = range(_floor_log(low), _floor_log(high) + 1)
        return either(*(_multiples_in_decade(low, high, power, places + power) for power in powers))
    first, last = max(_floor_log(low) - 2, _MIN_EXPONENT), min(_floor_log(high) + 1, _MAX_EXPONENT)
    # Only the first and the last few exponents can have a part of their mantissas outside the range.
    spans: dict[tuple[int, int], list[int]] = {}
    for exponent in (*range(first, last + 1)[:5], *range(first, last + 1)[-5:]):
        # Near the largest double only the standard form is offered, which keeps every grammar smaller.
        mantissas = _STANDARD_MANTISSAS if exponent > _MAX_EXPONENT - 3 else _MANTISSAS
        spans.setdefault(_mantissa_range(low, high, exponent, mantissas, _MANTISSA_PLACES), []).append(
            exponent
        )
    return either(
        *(concat(_mantissas(*bounds), _exponents(min(each), max(each))) for bounds, each in spans.items())
    )


def _multiples_in_decade(low: Fraction, high: Fraction, power: int, places: int) -> Expression:
    first, last = _mantissa_range(low, high, power, _STANDARD_MANTISSAS, places)
    whole = concat(_naturals(-(-first // 10**places), last // 10**places), _ZERO_FRACTION)
    pointed = concat(_pointed(first, last, places), _TRAILING_ZEROS) if places else NOTHING
    return concat(either(whole, pointed), _exponents_or_none([power]))


def _short_multiples(low: Fraction, high: Fraction, unit: Fraction) -> Expression:
    """Of the decades in which only some mantissas of three digits are multiples. These are listed."""
    powers: dict[range, list[int]] = {}
    for power in range(_floor_log(low), _floor_log(high) + 1) if low <= high else ():
        first, last = _mantissa_range(low, high, power, _STANDARD_MANTISSAS, 2)
        if (step := (Fraction(10) ** (power - 2) / unit).denominator) > 1:
            powers.setdefault(range(first + -first % step, last + 1, step), []).append(power)

    def listed(hundredths: range) -> Expression:
        texts = [f"{Decimal(each) / 100}" for each in hundredths]
        whole = either(*(Text(each) for each in texts if "." not in each))
        pointed = either(*(Text(each) for each in texts if "." in each))
        return either(concat(whole, _ZERO_FRACTION), concat(pointed, _TRAILING_ZEROS))

    return either(
        *(concat(listed(mantissas), _exponents_or_none(each)) for mantissas, each in powers.items())
    )


def _exponents_or_none(powers: list[int]) -> Expression:
    """A mantissa such as 2.50 may be meant as the whole number, and must then not be forced to go on."""
    exponents = either(*(_exponents(power, power) for power in powers))
    return optional(exponents) if 0 in powers else exponents


def _mantissa_range(
    low: Fraction, high: Fraction, exponent: int, mantissas: tuple[Fraction, Fraction], places: int
) -> tuple[int, int]:
    """Those of `mantissas` that give a number in the range, in units of their last place."""
    unit, (start, stop) = Fraction(10) ** (exponent - places), (int(each * 10**places) for each in mantissas)
    return max(math.ceil(low / unit), start), min(math.floor(high / unit), stop - 1)


@lru_cache(maxsize=256)
def _mantissas(first: int, last: int) -> Expression:
    scale = 10**_MANTISSA_PLACES
    return either(_naturals(-(-first // scale), last // scale), _pointed(first, last, _MANTISSA_PLACES))


def _floor_log(value: Fraction) -> int:
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess if Fraction(10) ** guess <= value else guess - 1


@lru_cache(maxsize=1024)
def _exponents(low: int, high: int) -> Expression:
    zeros = repeat(_ZERO, 0, 2)
    upward = concat(optional(Text("+")), zeros, _naturals(max(low, 0), high))
    downward = concat(Text("-"), zeros, _naturals(max(-high, 0), -low))
    return concat(Chars(ranges_of("eE")), either(upward, downward))


def _digit(low: int, high: int) -> Expression:
    return NOTHING if low > high else Text(str(low)) if low == high else Chars(((48 + low, 48 + high),))


def _naturals(low: int, high: int) -> Expression:
    if low > high:
        return NOTHING
    first, last = str(low), str(high)
    if len(first) == len(last):
        return _between(first, last, cut=False)
    between = concat(_digit(1, 9), repeat(_DIGIT, len(first), len(last) - 2))
    longest = _between("1".ljust(len(last), "0"), last, cut=False)
    return either(_between(first, "9" * len(first), cut=False), between, longest)


def _pointed(first: int, last: int, places: int) -> Expression:
    """The bounds are in units of the last place."""
    if first > last:
        return NOTHING

    def fractions(low: int, high: int) -> Expression:
        return concat(Text("."), _between(str(low).zfill(places), str(high).zfill(places), cut=True))

    (start, start_fraction), (end, end_fraction) = divmod(first, 10**places), divmod(last, 10**places)
    if start == end:
        return concat(Text(str(start)), fractions(start_fraction, end_fraction))
    nines = 10**places - 1
    return either(
        concat(Text(str(start)), fractions(start_fraction, nines)) if start_fraction else NOTHING,
        concat(_naturals(start + (start_fraction > 0), end - (end_fraction < nines)), fractions(0, nines)),
        concat(Text(str(end)), fractions(0, end_fraction)) if end_fraction < nines else NOTHING,
    )


def _between(low: str, high: str, cut: bool) -> Expression:
    """Digit strings from `low` to `high`, which are equally long. With `cut`, final zeros may be left off."""
    size = len(low)
    if not low.strip("0") and (not high.strip("9") or not high.strip("0")):
        return repeat(_digit(0, int(high[0])), 1 if cut else size, size)

    def after(digits: Expression, low: str, high: str) -> Expression:
        rest = _between(low, high, cut) if low and digits is not NOTHING else EMPTY
        return concat(digits, optional(rest) if cut and not low.strip("0") else rest)

    first, last, zeros, nines = int(low[0]), int(high[0]), "0" * (size - 1), "9" * (size - 1)
    if first == last:
        return after(_digit(first, first), low[1:], high[1:])
    from_zero, to_nine = low[1:] == zeros, high[1:] == nines
    return either(
        NOTHING if from_zero else after(_digit(first, first), low[1:], nines),
        after(_digit(first + (not from_zero), last - (not to_nine)), zeros, nines),
        NOTHING if to_nine else after(_digit(last, last), zeros, high[1:]),
    )
