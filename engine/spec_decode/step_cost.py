"""What a step costs at one batch size, as a linear model that is fitted to the steps that ran.

What has not been observed lately fades towards a hopeful prior, so it is tried again.
"""

from __future__ import annotations

from operator import mul
from typing import NamedTuple

import numpy as np

from thinkgate.engine.core.draft_window import DraftWindow

_MEMORY = 300  # Steps.
FIRST_DRAFTS = 5
"""Verifying so many hides behind the read of the weights, where later ones may not."""
_PRIOR = np.array([0.0, 0.04, 0.04, 0.0])  # For each field of `StepShape`, as a share of a plain step.
_PRIOR_WEIGHTS = np.array([0.02, 0.3, 0.3, 1.0])  # In steps.
_RESIDUALS = np.hstack((-_PRIOR[:, None], np.eye(len(_PRIOR))))
_RIDGE = _RESIDUALS.T @ np.diag(_PRIOR_WEIGHTS) @ _RESIDUALS


class StepShape(NamedTuple):
    drafting: float
    """1 if the drafter ran."""
    rounds: float
    """The longest draft that it made."""
    drafts: float
    """Verified for each sequence, from any source."""
    late_drafts: float = 0
    """Of those, the ones after a window's first few."""

    @classmethod
    def of_length(cls, length: int) -> StepShape:
        return cls(length > 0, length, length, max(length - FIRST_DRAFTS, 0))

    @classmethod
    def of_windows(cls, windows: list[DraftWindow]) -> StepShape:
        rounds = max([window.num_requested for window in windows])
        sizes = [window.num_drafts for window in windows]
        late = sum([size - FIRST_DRAFTS for size in sizes if size > FIRST_DRAFTS])
        return cls(rounds > 0, rounds, sum(sizes) / len(sizes), late / len(sizes))


class StepCost:
    def __init__(self) -> None:
        self.plain_seconds = 0.0
        """Of a step with no drafts. 0 until a step has been recorded."""
        self.shares = StepShape(*_PRIOR)
        """What a unit of each adds, as a share of that."""
        self._moments, self._products = np.zeros_like(_RIDGE), np.zeros(len(_RIDGE))

    def relative(self, shape: StepShape) -> float:
        """In plain steps."""
        return 1 + max(sum(map(mul, self.shares, shape)), 0.0)

    def record(self, shape: StepShape, seconds: float) -> None:
        if self.plain_seconds:  # A hiccup may raise an estimate only so far.
            seconds = min(seconds, 2 * self.plain_seconds * self.relative(shape))
        features, kept = np.array((1.0, *shape)), 1 - 1 / _MEMORY
        self._moments = kept * self._moments + features[:, None] * features
        self._products = kept * self._products + seconds * features
        plain, *added = np.linalg.solve(self._moments + _RIDGE, self._products).tolist()
        if plain > 0:
            self.plain_seconds = plain
            self.shares = StepShape(*(each / plain for each in added))
