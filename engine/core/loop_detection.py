"""Notices an answer that repeats itself without end."""

from __future__ import annotations

_SPAN = 256
_LONGEST_PERIOD = 64
_CHECK_EVERY = 32


def is_looping(committed: list[int], fresh: list[int], answer_tokens: int) -> bool:
    """The last `_SPAN` tokens, all in the answer, are one short run over and over."""
    if answer_tokens < _SPAN or answer_tokens % _CHECK_EVERY:
        return False
    tail = (committed[-_SPAN:] + fresh)[-_SPAN:]
    return any(tail[period:] == tail[:-period] for period in range(1, _LONGEST_PERIOD + 1))
