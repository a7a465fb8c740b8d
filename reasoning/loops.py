"""Notices a text that repeats itself exactly, at a cost that does not depend on its length.

A real loop never ends, so waiting costs only some tokens, while a false alarm costs the thought.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Sequence
from typing import NamedTuple

CHECK_EVERY = 128
"""Tokens between two checks."""
_MIN_COPIES = 4
_ID_BYTES = array("i").itemsize
_WORD = r"\b(?![a-fA-F]+\b)[^\W\d_]{2,}\b"  # Not a cell of a grid, nor of a hex dump.
_PROSE = re.compile(rf"{_WORD} {_WORD}|[^\W\d_a-zA-Z]{{4}}")
"""Two words in a row, or a few letters of a script that may not space its words."""
_CELL = re.compile(r"[a-zA-Z]+|[^\W\d_]")
_VALUES = frozenset(("blank", "empty", "false", "inf", "nan", "nil", "none", "null", "true"))


class LoopRule(NamedTuple):
    prose_span: int
    """How many tokens must repeat when the passage is prose."""
    data_span: int
    """The same for any other. A blank grid or a recurring decimal repeats for a long time, and then ends."""
    max_period: int

    def matches(self, tokens: list[int], pieces: Sequence[bytes]) -> bool:
        """Whether `tokens` end in one passage over and over. `pieces` has the text of each token id."""
        if len(tokens) < self.prose_span:
            return False
        period = _last_period(tokens[-self.max_period - self.prose_span // 2 :], self.prose_span // 2)
        if not period:
            return False
        thrice = b"".join([pieces[token] for token in tokens[-3 * period :]]).decode(errors="replace")
        span = max(self.prose_span if _is_prose(thrice) else self.data_span, _MIN_COPIES * period)
        return span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]


def _is_prose(passage: str) -> bool:
    """Words are data in a table's rows, in a grid with one or two kinds of cell, and where they name values."""
    cells = set(_CELL.findall(passage.lower())[1:-1])  # The outer two may be parts of words.
    is_rows = "\n" in passage and (len(cells) <= 2 or "|" in passage or "\t" in passage)
    return bool(_PROSE.search(passage)) and not is_rows and not cells <= _VALUES


def _last_period(tokens: list[int], size: int) -> int:
    """How far back the last `size` tokens stood before, or 0 if they did not."""
    text = array("i", tokens).tobytes()
    ending = text[-size * _ID_BYTES :]
    found = text.rfind(ending, 0, len(text) - _ID_BYTES)
    return 0 if found < 0 else (len(text) - len(ending) - found) // _ID_BYTES


THOUGHT_LOOP = LoopRule(prose_span=512, data_span=4096, max_period=512)
ANSWER_LOOP = LoopRule(prose_span=1024, data_span=4096, max_period=512)
"""An answer that is taken for a loop is lost, so it gets longer."""
FREE_ANSWER_LOOP = LoopRule(prose_span=4096, data_span=4096, max_period=512)
"""With no constraint, a user may well have asked for one line a few hundred times."""
