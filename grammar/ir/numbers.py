"""The JSON numbers in a range, as an expression. Digits are bounded, and every text is a finite double."""

from __future__ import annotations

import math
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

MAX_DIGITS = 20
"""On each side of the point, unless the bounds need more. Any 64-bit integer fits."""
EXACT_LIMIT = 10**15
"""Past this a double has no room for a fraction, and rounding could carry it over a bound."""

_DIGIT = Chars(((48, 57),))
_MAX_EXPONENT = 99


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
    edge = EXACT_LIMIT * scale - 1
    first = -edge if low is None else max(math.ceil(low * scale), -edge)
    last = edge if high is None else min(math.floor(high * scale), edge)
    negative = _pointed(max(-last, 0 if last >= 0 > first else 1), -first, places)
    return either(_pointed(max(first, 0), last, places), concat(Text("-"), negative))


@lru_cache(maxsize=256)
def scientific(low: Fraction | None, high: Fraction | None) -> Expression:
    """Numbers such as 1.5e-7, for each power of ten that lies wholly in the range."""
    negative = _powers(None if high is None else -high, None if low is None else -low)
    return either(_powers(low, high), concat(Text("-"), negative))


def _powers(low: Fraction | None, high: Fraction | None) -> Expression:
    if high is not None and high <= 0:
        return NOTHING
    min_count = -_MAX_EXPONENT if low is None or low <= 0 else max(-_floor_log(1 / low), -_MAX_EXPONENT)
    max_count = _MAX_EXPONENT if high is None else min(_floor_log(high) - 1, _MAX_EXPONENT)
    upward = concat(optional(Text("+")), _exponents(max(min_count, 0), max_count))
    downward = concat(Text("-"), _exponents(max(-max_count, 1), -min_count))
    fraction = optional(concat(Text("."), repeat(_DIGIT, 1, MAX_DIGITS)))
    return concat(_digit(1, 9), fraction, Chars(ranges_of("eE")), either(upward, downward))


def _floor_log(value: Fraction) -> int:
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess if Fraction(10) ** guess <= value else guess - 1


def _exponents(low: int, high: int) -> Expression:
    return either(_naturals(low, high), concat(Text("0"), _naturals(low, min(high, 9))))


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
