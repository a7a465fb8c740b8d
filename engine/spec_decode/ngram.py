"""Guesses that the text goes on as it did the last time that its latest tokens occurred, whatever that costs."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.spec_decode.base import Candidates, DraftContext, Drafter
from thinkgate.engine.spec_decode.matching import LONGEST_MATCH, Matches
from thinkgate.engine.state.batch import Ints

_NUM_SIZES = 4


class NgramDrafter(Drafter):
    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        longest, shortest = np.minimum(
            (self._config.prompt_lookup_max, self._config.prompt_lookup_min), LONGEST_MATCH
        )
        sizes = np.geomspace(longest, shortest, _NUM_SIZES).round().astype(int).tolist()
        self._matches = Matches(self._table, list(dict.fromkeys(sizes)))

    def begin(self, rows: Ints, rounds: int) -> Ints:
        self._matches.update(rows)
        return rows

    def propose(self, rows: Ints, masks: NDArray[np.integer], count: int) -> Candidates:
        ends = self._table.lengths[rows] + self._windows.sizes[rows]
        lengths, distances = self._matches.find(rows, ends)
        tokens = self._matches.continuation(rows, ends, distances, count)
        lengths = (lengths[:, None] + np.arange(count)) * (lengths[:, None] > 0)
        return Candidates(count, lambda: (tokens, lengths / (lengths + 2)))
