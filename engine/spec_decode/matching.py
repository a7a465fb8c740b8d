"""Finds where a row's latest tokens occurred before, in its prompt or its reply, at a cost that no length changes.

Each row has a hash table of where its n-grams last ended. An entry may be stale or another n-gram's, so every find
compares the tokens themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.state.batch import Ints, RowBatch
from thinkgate.engine.state.requests import RequestTable

LONGEST_MATCH = 32
"""A longer match counts as one of this length."""
_REACH = 0xFFFF  # A table keeps the low 16 bits of a place, so it looks back this far.
_MAX_TABLE_BITS = 17
_BACK = np.arange(1, LONGEST_MATCH + 2)


class Match(NamedTuple):
    lengths: Ints
    """The length of each text's longest end that was found before, or 0."""
    distances: Ints
    """How many tokens before, at least 1."""


class Matches:
    def __init__(self, table: RequestTable, sizes: Sequence[int]) -> None:
        """`sizes` are the lengths of the n-grams, the longest first. A shorter match than the last does not count."""
        self._table, self._shortest, self._back = table, sizes[-1], _BACK[: sizes[0]]
        num_rows, num_places = table.tokens.shape
        self._bits = min((4 * len(sizes) * num_places).bit_length(), _MAX_TABLE_BITS)
        self._ends = np.zeros(num_rows << self._bits, np.uint16)
        factors = np.random.default_rng(0).integers(1 << 63, size=(sizes[0], len(sizes)))
        self._factors = factors * (self._back[:, None] <= np.array(sizes))
        self._indexed, self._epochs = np.zeros(num_rows, np.intp), np.full(num_rows, -1)
        self._distances = np.ones(num_rows, np.intp)

    def update(self, rows: Ints) -> Match:
        """Takes in the rows' new tokens, and returns the matches of their committed texts."""
        lengths, epochs = self._table.lengths[rows], self._table.epochs[rows]
        starts = np.maximum(self._indexed[rows] * (self._epochs[rows] == epochs), lengths - _REACH)
        own_rows, ends = RowBatch.of(rows, starts, lengths - starts).flat
        self._ends[self._slots(own_rows, ends)] = ends[:, None]
        self._indexed[rows], self._epochs[rows] = lengths, epochs
        match = self.find(rows, lengths)
        self._distances[rows] = match.distances
        return match

    def find(self, rows: Ints, ends: Ints) -> Match:
        """Returns the matches of the rows' first `ends` tokens, which may reach into their windows."""
        # The last match may simply go on. It comes first, and so wins a tie.
        distances = np.empty((len(rows), 1 + self._factors.shape[1]), np.intp)
        distances[:, 0] = self._distances[rows]
        distances[:, 1:] = (ends[:, None] - self._ends.take(self._slots(rows, ends))) & _REACH
        earlier = np.maximum(ends[:, None] - distances, 0) * (distances > 0)
        own = self._table.read(rows, ends[:, None, None] - _BACK)
        equal = self._table.read(rows, earlier[:, :, None] - _BACK) == own
        equal[:, :, -1] = False
        lengths = np.minimum(equal.argmin(2), earlier)
        best = np.arange(len(rows)), lengths.argmax(1)
        lengths = lengths[best]
        lengths *= lengths >= self._shortest
        return Match(lengths, np.where(lengths, distances[best], 1))

    def continuation(self, rows: Ints, ends: Ints, distances: Ints, count: int) -> NDArray[np.int32]:
        """Returns [rows, count]: what followed each match. One that is close to the end is likely to repeat."""
        return self._table.read(rows, (ends - distances)[:, None] + np.arange(count) % distances[:, None])

    def _slots(self, rows: Ints, ends: Ints) -> Ints:
        """Returns [texts, sizes]: the table entries of the n-grams that end there."""
        hashes = self._table.read(rows, ends[:, None] - self._back) @ self._factors
        slots: Ints = (hashes >> 64 - self._bits) + (2 * rows[:, None] + 1 << self._bits - 1)
        return slots
