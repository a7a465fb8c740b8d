"""Multiple-choice questions. Data sets name the right choice by its label, by its text, or by its index from 0.

A `ValueError` completes the sentence "Line N ...".
"""

from __future__ import annotations

from collections.abc import Iterable
from string import ascii_uppercase
from typing import Any

from thinkgate.server.bench.scoring import matches

Choices = dict[str, Any]
"""By label."""

_READINGS = frozenset({"label", "text", "index"})


def read_choices(given: Any) -> Choices:
    """From a list, from an object by label, or from ARC's lists of labels and of texts."""
    match given:
        case None:
            return {}
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return dict(zip(map(str, labels), texts, strict=True))
        case dict():
            return given
        case list():
            labels = list(ascii_uppercase) if len(given) <= 26 else [str(n + 1) for n in range(len(given))]
            return dict(zip(labels, given, strict=False))
    raise ValueError("has choices that are neither a list nor an object")


def shared_readings(questions: Iterable[tuple[Choices, Any]]) -> frozenset[str]:
    """The ways of naming a choice that fit the expected answer of every question in a file."""
    return _READINGS.intersection(*(_readings(choices, expected) for choices, expected in questions))


def label_of(choices: Choices, expected: Any, shared: frozenset[str]) -> str:
    found = {
        way: label for way, label in _readings(choices, expected).items() if way in (shared or _READINGS)
    }
    if not found:
        raise ValueError(f"expects {expected!r:.80}, which is no choice's label, text or index from 0")
    if len(set(found.values())) > 1:
        ways = " and ".join(f"{label} by its {way}" for way, label in found.items())
        raise ValueError(
            f"expects {expected!r:.80}, which may be choice {ways}; give an answer that is only one"
        )
    return next(iter(found.values()))


def spellings(choices: Choices, label: str) -> list[Any]:
    """The answers that name this choice. Its text alone does not, if that is another's label."""
    text = choices[label]
    forms = [label, f"({label})", f"{label})", f"{label}. {text}"]
    return forms if any(matches(text, other) for other in choices) else [*forms, text]


def _readings(choices: Choices, expected: Any) -> dict[str, str]:
    labels, index = list(choices), str(expected)
    found = {
        "label": [label for label in labels if matches(label, expected)],
        # Choices may differ in their case alone.
        "text": [label for label in labels if choices[label] == expected]
        or [label for label in labels if matches(choices[label], expected)],
        "index": labels[int(index) : int(index) + 1] if index.isdecimal() else [],
    }
    return {way: fitting[0] for way, fitting in found.items() if fitting}
