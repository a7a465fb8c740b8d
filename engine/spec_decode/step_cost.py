"""What a step costs at one batch size, as a linear model that is fitted to the steps that ran.

What has not been observed lately fades towards a hopeful prior, so it is tried again.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinkgate.engine.state.batch import Ints

_MEMORY = 300  # Steps.
FIRST_DRAFTS = 5
"""Verifying so many hides behind the read of the weights, where later ones may not."""
_PRIOR = np.array([0.0, 0.04, 0.04, 0.0, 0.0])  # For each field of `StepShape`, as a share of a plain step.
_PRIOR_WEIGHTS = np.array([0.02, 0.3, 0.3, 1.0, 1.0])  # In steps.
_RESIDUALS = np.hstack((-_PRIOR[:, None], np.eye(len(_PRIOR))))
_RIDGE = _RESIDUALS.T @ np.diag(_PRIOR_WEIGHTS) @ _RESIDUALS


class StepShape(NamedTuple):
    drafting: float
    """1 if the drafter ran."""
    rounds: float
    """The most rounds that it spent on a window."""
    drafts: float
    """The drafts that were verified for each sequence, from any source."""
    late_drafts: float = 0
    """Of those, the ones after a window's first few."""
    tree_rounds: float = 0
    """The rounds for each sequence that grew a tree, and so fed the drafter several nodes."""

    @classmethod
    def of(cls, rounds: int, nodes: int = 0) -> StepShape:
        """Returns the shape of a step in which every window is a full chain, or a tree of so many `nodes`."""
        drafts = nodes or rounds
        return cls(rounds > 0, rounds, drafts, max(drafts - FIRST_DRAFTS, 0), rounds * (nodes > 0))

    @classmethod
    def of_windows(cls, rounds: Ints, drafts: Ints, tree_rounds: int) -> StepShape:
        """The arrays have an entry for each sequence, and `tree_rounds` is the sum over all."""
        most, late = int(rounds.max()), np.maximum(drafts - FIRST_DRAFTS, 0)
        return cls(
            most > 0, most, *(int(total) / len(drafts) for total in (drafts.sum(), late.sum(), tree_rounds))
        )


class StepCost:
    def __init__(self) -> None:
        self.plain_seconds = 0.0
        """The time of a step with no drafts. It is 0 until a step has been recorded."""
        self.shares = StepShape(*_PRIOR)
        """What a unit of each field adds, as a share of that time."""
        self._moments, self._products = np.zeros_like(_RIDGE), np.zeros(len(_RIDGE))

    def relative(self, shapes: ArrayLike) -> NDArray[np.float64]:
        """Returns the cost of one shape, or of each of several, in plain steps."""
        added: NDArray[np.float64] = np.maximum(np.dot(shapes, self.shares), 0.0)
        return 1 + added

    def record(self, shape: StepShape, seconds: float) -> None:
        if self.plain_seconds:  # A hiccup may raise an estimate only so far.
            seconds = min(seconds, 2 * self.plain_seconds * float(self.relative(shape)))
        features, kept = np.array((1.0, *shape)), 1 - 1 / _MEMORY
        self._moments = kept * self._moments + features[:, None] * features
        self._products = kept * self._products + seconds * features
        plain, *added = np.linalg.solve(self._moments + _RIDGE, self._products).tolist()
        if plain > 0:
            self.plain_seconds = plain
            self.shares = StepShape(*(each / plain for each in added))
