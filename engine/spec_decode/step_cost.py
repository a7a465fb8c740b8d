"""What a step costs at one batch size, as a linear model that is fitted to the steps that ran.

What has not been observed lately fades towards a hopeful prior, so it is tried again.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from thinkgate.engine.core.draft_window import DraftWindow

_MEMORY = 300  # Steps.
# As shares of a plain step: drafting at all, one round of the drafter, and one more draft for each sequence.
_PRIOR = np.array([0.0, 0.04, 0.04])
_PRIOR_WEIGHTS = np.array([0.02, 0.3, 0.3])  # In steps.
_RESIDUALS = np.hstack((-_PRIOR[:, None], np.eye(3)))
_RIDGE = _RESIDUALS.T @ np.diag(_PRIOR_WEIGHTS) @ _RESIDUALS


class StepShape(NamedTuple):
    drafting: float
    """1 if the drafter ran."""
    rounds: float
    """The longest draft that it made."""
    drafts: float
    """Verified for each sequence, from any source."""

    @classmethod
    def of_length(cls, length: int) -> StepShape:
        return cls(length > 0, length, length)

    @classmethod
    def of_windows(cls, windows: list[DraftWindow]) -> StepShape:
        rounds = max([window.num_requested for window in windows])
        return cls(rounds > 0, rounds, sum([window.num_drafts for window in windows]) / len(windows))


class StepCost:
    def __init__(self) -> None:
        self.plain_seconds = 0.0
        """Of a step with no drafts. 0 until a step has been recorded."""
        self.shares = StepShape(*_PRIOR)
        """What a unit of each adds, as a share of that."""
        self._moments, self._products = np.zeros((4, 4)), np.zeros(4)

    def relative(self, shape: StepShape) -> float:
        """In plain steps."""
        shares = self.shares
        added = shares.drafting * shape.drafting + shares.rounds * shape.rounds + shares.drafts * shape.drafts
        return 1 + max(added, 0)

    def record(self, shape: StepShape, seconds: float) -> None:
        if self.plain_seconds:  # A hiccup may raise an estimate only so far.
            seconds = min(seconds, 2 * self.plain_seconds * self.relative(shape))
        features, kept = np.array((1.0, *shape)), 1 - 1 / _MEMORY
        self._moments = kept * self._moments + features[:, None] * features
        self._products = kept * self._products + seconds * features
        plain, drafting, rounds, drafts = np.linalg.solve(self._moments + _RIDGE, self._products).tolist()
        if plain > 0:
            self.plain_seconds = plain
            self.shares = StepShape(drafting / plain, rounds / plain, drafts / plain)
