"""Adds known drafts to chains, for as long as the gate allows them and they are worth verifying.

A draft is worth verifying while the probability that it and all before it are accepted exceeds its cost.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.spec_decode.step_cost import FIRST_DRAFTS
from thinkgate.engine.state.batch import Chances, Flags, Ints
from thinkgate.engine.state.windows import Source


class Chains:
    def __init__(self, buffers: Buffers) -> None:
        self._windows, self._gates, self._max_drafts = (
            buffers.windows,
            buffers.gates,
            buffers.limits.max_drafts,
        )
        self.max_sizes = np.zeros(buffers.limits.max_num_seqs, np.intp)
        self.reach = np.ones(buffers.limits.max_num_seqs)
        """The probability that every known draft in a row's chain is accepted."""
        self.costs = np.zeros(2 * buffers.limits.window_size)
        """What it costs to verify a draft, in tokens, by its index in the window."""

    def set_costs(self, of_any: float, of_late: float) -> None:
        self.costs[:FIRST_DRAFTS], self.costs[FIRST_DRAFTS:] = of_any, of_any + of_late

    def room(self, rows: Ints) -> Ints:
        return self.max_sizes[rows] - self._windows.sizes[rows]

    def count_worthwhile(self, rows: Ints, chances: Chances, added_cost: float = 0) -> Ints:
        """Returns how many of the next [rows, count] drafts, with these chances, are worth verifying."""
        costs = self.costs.take(self._windows.known[rows, None] + np.arange(chances.shape[1])) + added_cost
        counts: Ints = (self.reach[rows, None] * chances.cumprod(1) > costs).sum(1)
        return counts

    def add(
        self,
        rows: Ints,
        tokens: NDArray[np.integer],
        counts: Ints,
        chances: Chances | None,
        sources: Ints | int,
    ) -> Ints:
        """Adds as many of the first `counts` of [rows, count] tokens as the gates allow, and returns how many."""
        taken = self._gates.push(rows, tokens, counts)
        self._windows.add_known(rows, tokens, taken, sources)
        if chances is not None:
            self.reach[rows] *= chances.prod(1, where=np.arange(chances.shape[1]) < taken[:, None])
        return taken

    def add_lookups(self, rows: Ints, tokens: NDArray[np.integer], chances: Chances) -> Flags:
        """Returns which rows got any."""
        counts = np.minimum(self.count_worthwhile(rows, chances), self.room(rows))
        return (self.add(rows, tokens, counts, chances, Source.LOOKUP) if counts.any() else counts) > 0

    def add_forced(self, rows: Ints) -> Flags:
        """Adds the tokens that the gates force, after drafts that are all known. Returns which rows got any."""
        windows, has_grown = self._windows, np.zeros(len(rows), np.bool_)
        lines = (self._gates.is_guided[rows] & (windows.sizes[rows] == windows.known[rows])).nonzero()[0]
        found = self._gates.forced_tokens(rows[lines].tolist())
        if width := min(max(map(len, found), default=0), self._max_drafts):
            lines, runs = lines[list(map(bool, found))], [run[:width] for run in found if run]
            rows, tokens = rows[lines], np.array([run + [0] * (width - len(run)) for run in runs])
            counts = np.minimum(list(map(len, runs)), self.room(rows))
            has_grown[lines] = self.add(rows, tokens, counts, None, Source.FORCED) > 0
        return has_grown
