"""Watches the processor time that one grammar's masks take, over all the choices and requests that use it."""

from __future__ import annotations

import time
from collections.abc import Callable

from thinkgate.grammar.matcher import MatcherError

QUICK_SECONDS = 0.002
"""A mask that takes longer holds up the engine's step."""
SLOW_SECONDS = 0.02
MAX_DELAY_SECONDS = 2.0
"""What a grammar's masks may take in all, counting only each one's time past `SLOW_SECONDS`."""
RECOVERY_RATE = 0.1
"""Seconds of that budget that come back in each second."""
_MAX_OVERRUN_SECONDS = 0.025
_MAX_PAUSE_SECONDS = 0.2
_FORGIVEN_SECONDS = 0.0002
_MAX_SHARE = 1 / 3
"""Of the engine's time, for masks that are each quick but not ordinary. Many choices can share one grammar."""
_ORDINARY_SECONDS = 0.0003


class MaskTimer:
    """Call `check` before a mask, and `record` after it."""

    __slots__ = ("_clock", "_delay", "_delay_at", "_last", "_load", "_load_at", "_overrun", "slow")

    def __init__(self, slow: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        self.slow = slow
        """Masks should be filled off the engine's thread. Once true, it stays so."""
        self._clock = clock
        self._overrun = self._delay = self._delay_at = self._last = self._load = self._load_at = 0.0

    def check(self) -> None:
        if self._delay > MAX_DELAY_SECONDS and self._recovered() > MAX_DELAY_SECONDS:
            raise MatcherError(
                f"The constraint's masks are too slow (the last took {self._last * 1000:.0f} ms); "
                "simplify its patterns or its grammar."
            )

    def record(self, seconds: float) -> None:
        if seconds <= _ORDINARY_SECONDS and not self._overrun:
            return
        if seconds > _ORDINARY_SECONDS:
            now = self._clock()
            self._load = max(self._load - (now - self._load_at) * _MAX_SHARE, 0.0) + min(
                seconds, QUICK_SECONDS
            )
            self._load_at = now
            self.slow |= self._load > _MAX_OVERRUN_SECONDS
        # Any lexer's first masks take a few milliseconds, so quick masks make up for a few such.
        if seconds <= QUICK_SECONDS:
            self._overrun = max(self._overrun - _FORGIVEN_SECONDS, 0.0)
            return
        # One pause of the whole machine must not cost a grammar its drafts for good.
        self._overrun += (
            seconds if seconds > _MAX_PAUSE_SECONDS else min(seconds, SLOW_SECONDS) - QUICK_SECONDS
        )
        self.slow |= self._overrun > _MAX_OVERRUN_SECONDS
        if seconds > SLOW_SECONDS:
            self._delay, self._last = self._recovered() + seconds - SLOW_SECONDS, seconds

    def _recovered(self) -> float:
        now = self._clock()
        self._delay, self._delay_at = max(self._delay - (now - self._delay_at) * RECOVERY_RATE, 0.0), now
        return self._delay
