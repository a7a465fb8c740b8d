"""Turns a sign of confidence into a chance, by counting how often guesses with that sign were right."""

from __future__ import annotations

from collections.abc import Iterable

_KEPT = 1 - 1 / 100  # With each guess of a level, of those before it.
_PRIOR_GUESSES = 4


class Calibration:
    def __init__(self, priors: Iterable[float]) -> None:
        """One for each level of the sign."""
        self.chances = list(priors)
        self._counts = [float(_PRIOR_GUESSES)] * len(self.chances)

    def record(self, level: int, right: bool) -> None:
        self._counts[level] = self._counts[level] * _KEPT + 1
        self.chances[level] += (right - self.chances[level]) / self._counts[level]
