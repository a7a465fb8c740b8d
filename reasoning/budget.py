"""How many tokens a reply may think for, and how many are kept for its answer."""

from __future__ import annotations

EFFORT_BUDGETS: dict[str, int | None] = {
    "none": 0,
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": 16384,
    "xhigh": None,
    "max": None,
}

DEFAULT_BUDGET_MESSAGE = "Time to answer."
"""Every token of it is one less of the thought, and longer messages measured no better."""
_MAX_GRACE = 32
_MIN_ROOM = 8  # Tokens: the markers, and the shortest of answers.


def answer_reserve(limit: int, setting: int | None = None) -> int:
    """Tokens of `limit` that reasoning may not use. `setting` replaces the default, and 0 is off."""
    return min(limit // 2, max(128, limit // 4) if setting is None else setting)


def needs_reserve(limit: int, budget: int | None, setting: int | None = None) -> bool:
    """False if the client's own `budget` leaves room for an answer, however little: then it knows best."""
    return budget is None or budget + _MIN_ROOM > limit


def grace_tokens(room: int) -> int:
    """How long before the end of its `room` a thought is closed at the end of a sentence. More costs accuracy."""
    return min(room // 32, _MAX_GRACE)
