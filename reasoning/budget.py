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


def answer_reserve(limit: int, setting: int | None = None) -> int:
    """Tokens of `limit` that reasoning may not use. `setting` replaces the default, and 0 is off."""
    return min(limit // 2, max(128, limit // 4) if setting is None else setting)
