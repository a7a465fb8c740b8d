"""Sizes prefill chunks by measured time, so that streams keep moving on a slow or busy machine."""

from __future__ import annotations

_BESIDE_STREAMS_SECONDS = 1.0
_ALONE_SECONDS = 4.0  # No stream waits, but arrivals and aborts do.
_MIN_TOKENS = 16  # Fewer would take almost as long, since every step reads all the weights.
_MAX_GROWTH = 4


class PrefillPacer:
    def __init__(self, max_tokens: int, first_tokens: int) -> None:
        """`first_tokens` is the size of a chunk until one has been timed."""
        self._max_tokens = max_tokens
        self._tokens_per_second = first_tokens / _ALONE_SECONDS

    def budget(self, streaming: bool) -> int:
        """The most tokens for the next step."""
        seconds = _BESIDE_STREAMS_SECONDS if streaming else _ALONE_SECONDS
        return min(max(int(self._tokens_per_second * seconds), _MIN_TOKENS), self._max_tokens)

    def record(self, tokens: int, seconds: float) -> None:
        """A step that ran a prompt took this long for this many tokens in all."""
        rate, before = tokens / max(seconds, 1e-6), self._tokens_per_second
        # A short step is mostly fixed cost, and says only that the rate is at least this.
        if rate > before or (tokens >= _MIN_TOKENS and seconds > _BESIDE_STREAMS_SECONDS):
            self._tokens_per_second = min(rate, _MAX_GROWTH * before, float(self._max_tokens))
