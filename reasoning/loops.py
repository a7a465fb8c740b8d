"""Notices a text that repeats itself exactly, at a cost that does not depend on its length."""

from __future__ import annotations

from array import array
from typing import NamedTuple

CHECK_EVERY = 32
"""Tokens."""
_MIN_COPIES = 3
_ID_BYTES = array("i").itemsize


class LoopRule(NamedTuple):
    min_span: int
    """Tokens that must repeat, however short the period."""
    max_period: int

    @property
    def reach(self) -> int:
        """How many of the latest tokens it looks at."""
        return max(self.min_span, _MIN_COPIES * self.max_period)

    def matches(self, tokens: list[int]) -> bool:
        """`tokens` end in one passage over and over."""
        text = array("i", tokens[-self.reach :]).tobytes()
        ending = text[-(self.min_span // 2) * _ID_BYTES :]
        last = len(text) - len(ending)
        found = text.rfind(ending, max(last - self.max_period * _ID_BYTES, 0), len(text) - _ID_BYTES)
        period = last - found
        span = max(self.min_span * _ID_BYTES, _MIN_COPIES * period)
        return found >= 0 and span <= len(text) and text[-span:-period] == text[period - span :]


# Rows of a table differ somewhere, and a grid of equal cells, as a thought might draw one, is shorter than this.
THOUGHT_LOOP = LoopRule(min_span=512, max_period=512)
ANSWER_LOOP = LoopRule(min_span=256, max_period=64)
