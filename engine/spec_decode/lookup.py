"""Prompt lookup: candidates that need no model, in place of any drafter's or after them.

Each commit shows whether a match would have been right, drafted or not. So its chances are known for free, by its
length, and apart for thoughts and answers.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.spec_decode.acceptance import Acceptance
from thinkgate.engine.spec_decode.matching import LONGEST_MATCH, Match, Matches
from thinkgate.engine.state.batch import Chances, Ints

MAX_LOOKUP_TOKENS = 15
"""How far a lookup may take a window past the draft length."""
_SIZES = (8, 4, 2, 1)
_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16, 24, LONGEST_MATCH])
"""The shortest match of each level. Level 0 is no match, and is never recorded."""
_MEMORY = 1000  # Matches.


class Lookup:
    def __init__(self, buffers: Buffers, sizes: tuple[int, ...] = _SIZES) -> None:
        self._table, self._windows, self._gates = buffers.requests, buffers.windows, buffers.gates
        self._matches = Matches(buffers.requests, sizes)
        self._acceptance = Acceptance(np.tile(_LEVELS / (_LEVELS + 5), 2), _MEMORY)
        # By a match's length and a draft's index after it. With no match, no draft has a chance.
        lengths = np.arange(LONGEST_MATCH + 1)[:, None]
        levels = (_LEVELS.searchsorted(lengths + np.arange(buffers.limits.window_size), "right") - 1) * (
            lengths > 0
        )
        self._levels = np.vstack([levels, levels + len(_LEVELS)])
        num_rows = buffers.limits.max_num_seqs
        self._last = Match(np.zeros(num_rows, np.intp), np.ones(num_rows, np.intp))
        """The match of each row's committed text."""

    def observe(self, rows: Ints, tokens: NDArray[np.integer], counts: Ints) -> None:
        """The rows are about to commit the first `counts` of [rows, count] tokens."""
        if (lengths := self._last.lengths[rows]).any():
            ends, width = self._table.lengths[rows], tokens.shape[1]
            guesses = self._matches.continuation(rows, ends, self._last.distances[rows], width)
            accepted = (guesses == tokens).cumprod(1).sum(1)
            self._acceptance.record(self._levels_of(rows, lengths, width), counts * (lengths > 0), accepted)

    def update(self, rows: Ints) -> None:
        """The rows have committed tokens."""
        self._last.lengths[rows], self._last.distances[rows] = self._matches.update(rows)

    def release(self, row: int) -> None:
        self._last.lengths[row], self._last.distances[row] = 0, 1

    def propose(self, rows: Ints, count: int) -> tuple[NDArray[np.int32], Chances]:
        """Returns [rows, count] tokens to follow the windows, whose drafts must all be known, and their chances."""
        sizes = self._windows.sizes[rows]
        ends = self._table.lengths[rows] + sizes
        if sizes.any():
            lengths, distances = self._matches.find(rows, ends)
        else:
            lengths, distances = self._last.lengths[rows], self._last.distances[rows]
        tokens = self._matches.continuation(rows, ends, distances, count)
        return tokens, self._acceptance.chances.take(self._levels_of(rows, lengths, count))

    def _levels_of(self, rows: Ints, lengths: Ints, count: int) -> Ints:
        return self._levels[lengths + (LONGEST_MATCH + 1) * self._gates.is_answering[rows], :count]
