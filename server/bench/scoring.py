"""Whether an answer is right, and what a set of answers says about accuracy. It knows nothing of HTTP."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_Z_95 = 1.959964
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?<![\w.])([-\u2212]?)\\?[$€£]?({_DIGITS})(?:/([1-9]\d*))?%?")
_CURRENCY = re.compile("[$€£]")
_FLOAT_ERROR = Fraction(1, 10**14)
_ABSENT = object()
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_FINAL = re.compile(r"(?:^####|\banswer(?: is\b:?|\**:))[ \t*]*(\S.*)", re.IGNORECASE | re.MULTILINE)


def as_number(value: Any) -> Fraction | None:
    """A JSON number, or text that is one number, such as "$1,200.50" or "3/4". "02134" is a code, and no number."""
    try:
        if type(value) in (int, float):
            return Fraction(str(value))
        if not (isinstance(value, str) and (found := _NUMBER.fullmatch(value.strip().removesuffix(".")))):
            return None
        size = Fraction(found[2].replace(",", "")) / int(found[3] or 1)
        return None if re.match(r"0\d", found[2]) else -size if found[1] else size
    except ValueError:
        return None


def matches(given: Any, expected: Any) -> bool:
    """Numbers match by value, and text whatever its case and spacing. An object may have further keys."""
    if isinstance(expected, dict):
        return isinstance(given, dict) and all(
            k in given and matches(given[k], v) for k, v in expected.items()
        )
    if isinstance(expected, list):
        return isinstance(given, list) and len(given) == len(expected) and all(map(matches, given, expected))
    if expected is None or given is None:
        return given is expected
    wanted, number = as_number(expected), as_number(given)
    if wanted is None or number is None:
        return wanted is number and _plain(given) == _plain(expected)
    if len(set(_CURRENCY.findall(f"{given}{expected}"))) > 1:
        return False
    rounded = any(isinstance(value, float) and not value.is_integer() for value in (given, expected))
    return abs(number - wanted) <= abs(wanted) * (_FLOAT_ERROR if rounded else 0)


def _plain(value: Any) -> str:
    text = unicodedata.normalize("NFD", value if isinstance(value, str) else json.dumps(value))
    return " ".join(unicodedata.normalize("NFD", text.casefold()).split()).removesuffix(".")


def is_right(reply: str, expected: Any, key: str = "answer") -> bool:
    return matches(answer_in(reply, expected, key), expected)


def answer_in(reply: str, expected: Any, key: str) -> Any:
    """Of a reply's `content`: the value under `key` if it is JSON, else its final answer in prose."""
    try:
        value = json.loads(reply)
    except (ValueError, RecursionError):
        digits = as_number(expected) is not None or (isinstance(expected, str) and expected.isdecimal())
        return _final_answer(reply, digits)
    keyed = isinstance(value, dict) and key in value and not (isinstance(expected, dict) and key in expected)
    return value[key] if keyed else value


def score_fields(given: Any, expected: Any, path: str = "") -> Iterator[tuple[str, bool]]:
    """Each field of an expected object, and whether it is right. The objects of a list share their paths."""
    if isinstance(expected, dict) and expected:
        for key, value in expected.items():
            own = given.get(key, _ABSENT) if isinstance(given, dict) else _ABSENT
            yield from score_fields(own, value, f"{path}.{key}" if path else key)
    elif isinstance(expected, list) and any(isinstance(item, dict) for item in expected):
        items = given if isinstance(given, list) else []
        yield f"{path}[] (count)", len(items) == len(expected)
        for index, value in enumerate(expected):
            yield from score_fields(items[index] if index < len(items) else _ABSENT, value, f"{path}[]")
    elif path:
        yield path, given is not _ABSENT and matches(given, expected)


def _final_answer(text: str, numeric: bool) -> str:
    """What the last box holds, or what follows the last "answer is", or else the last number or the whole."""
    marked: list[str] = _BOXED.findall(text) or _FINAL.findall(text)
    if not numeric:
        return (marked[-1] if marked else text).strip().removesuffix(".").strip("*")
    numbers = [found[0] for found in _NUMBER.finditer(marked[-1].replace("{,}", ","))] if marked else []
    return numbers[0] if numbers else next(reversed([found[0] for found in _NUMBER.finditer(text)]), "")


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% interval of a share of `count` trials. Unlike the normal one, it holds near 0 and 1."""
    weight = _Z_95**2 / count
    centre = (share + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(centre - radius, 0.0), min(centre + radius, 1.0)


@dataclass(frozen=True)
class Accuracy:
    answers: int
    right: int
    share: float
    low: float
    high: float
    """With `low`, the share's 95% interval."""
    tokens_per_answer: float
    seconds_per_answer: float
    seconds_per_right: float | None
    """All of the time, wrong answers included, over the right answers. None if there are none."""

    @classmethod
    def of(cls, right: Sequence[bool], tokens: float, seconds: float, rounds: int = 1) -> Accuracy:
        """`tokens` and `seconds` are totals. Asking the same questions for more `rounds` narrows nothing."""
        answers, hits = len(right), sum(right)
        low, high = wilson_interval(hits / answers, answers // rounds)
        return cls(
            answers=answers,
            right=hits,
            share=hits / answers,
            low=round(low, 4),
            high=round(high, 4),
            tokens_per_answer=round(tokens / answers, 1),
            seconds_per_answer=round(seconds / answers, 4),
            seconds_per_right=round(seconds / hits, 4) if hits else None,
        )
