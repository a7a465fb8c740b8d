"""Ends a request whose masks keep the whole batch waiting."""

from __future__ import annotations

import time

from thinkgate.grammar.matcher import MatcherError

SLOW_SECONDS = 0.02
MAX_DELAY_SECONDS = 2.0
"""What one answer's masks may take in all, counting only each one's time past `SLOW_SECONDS`."""


class Pace:
    """Time a call with `clock`, and `charge` it if it took longer than `SLOW_SECONDS`."""

    __slots__ = ("_delay", "clock")

    def __init__(self) -> None:
        self.clock = time.perf_counter
        self._delay = 0.0

    def charge(self, seconds: float) -> None:
        # The wall clock is cheap but blames a busy machine on the grammar, so it only raises the suspicion.
        if self.clock is not time.thread_time:
            self.clock = time.thread_time
            return
        self._delay += seconds - SLOW_SECONDS
        if self._delay > MAX_DELAY_SECONDS:
            raise MatcherError(
                f"The constraint's masks are too slow (the last took {seconds * 1000:.0f} ms); "
                "simplify its patterns or its grammar."
            )
