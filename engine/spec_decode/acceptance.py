"""The one estimator of acceptance: how often drafts were right lately, for each level of some sign.

The sign may be a draft's depth, its drafter's confidence, or the length of a lookup's match.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from thinkgate.engine.state.batch import Chances, Ints

_PRIOR_TRIALS = 4  # A level's prior weighs as much as so many drafts.


class Acceptance:
    def __init__(self, priors: ArrayLike, memory: int) -> None:
        """There is a prior for each level. Counts fade over `memory` windows."""
        self.chances: Chances = np.array(priors, float)
        """For each level, the probability that a draft is accepted if those before it are."""
        self._priors, self._memory = self.chances, memory
        self._counts = np.zeros((len(self.chances), 2))
        """The misses and the hits of each level."""

    @property
    def overall(self) -> float:
        """The same probability over all levels."""
        misses, hits = self._counts.sum(0).tolist()
        return float(hits + _PRIOR_TRIALS * self._priors.mean()) / (misses + hits + _PRIOR_TRIALS)

    def record(self, levels: Ints, drafted: Ints, accepted: Ints, *, pooled: bool = False) -> None:
        """`levels` is [windows, drafts]. Only the drafts up to a window's first miss are trials.

        If `pooled`, levels with few trials lean on the overall rate, and not on their priors.
        """
        indices = np.arange(levels.shape[-1])
        tried = indices < np.minimum(drafted, accepted + 1)[:, None]
        outcomes = (2 * levels + (indices < accepted[:, None]))[tried]
        self._counts *= math.exp(-len(drafted) / self._memory)
        self._counts += np.bincount(outcomes, minlength=self._counts.size).reshape(-1, 2)
        misses, hits = self._counts.T
        priors = self.overall if pooled else self._priors
        self.chances = (hits + _PRIOR_TRIALS * priors) / (misses + hits + _PRIOR_TRIALS)
