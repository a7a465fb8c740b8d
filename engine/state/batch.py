"""The one record that describes a batch, to the scheduler, the models, the sampler and the drafters."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.intp]
Flags = NDArray[np.bool_]
Chances = NDArray[np.floating]
NO_ROWS: Ints = np.zeros(0, np.intp)


@dataclass(slots=True)
class RowBatch:
    """A run of consecutive places in each of some rows. Every field has one entry for each row."""

    rows: Ints
    starts: Ints
    counts: Ints
    offsets: Ints
    """Where each run begins once the runs are laid end to end, as a model's hidden states are."""
    _flat: tuple[Ints, Ints] | None = None

    @classmethod
    def of(cls, rows: Ints, starts: Ints, counts: Ints) -> RowBatch:
        return cls(rows, starts, counts, counts.cumsum() - counts)

    @classmethod
    def single(cls, row: int, start: int, count: int) -> RowBatch:
        return cls.of(np.array([row]), np.array([start]), np.array([count]))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def ends(self) -> Ints:
        return self.starts + self.counts

    @property
    def flat(self) -> tuple[Ints, Ints]:
        """The row and the place of every entry, end to end. The batch must not come from `select`."""
        if self._flat is None:
            places = (self.starts - self.offsets).repeat(self.counts)
            self._flat = self.rows.repeat(self.counts), places + np.arange(len(places))
        return self._flat

    def select(self, kept: Flags) -> RowBatch:
        """Returns some of the runs, with the offsets that they had."""
        if kept.all():
            return self
        return RowBatch(self.rows[kept], self.starts[kept], self.counts[kept], self.offsets[kept])


EMPTY = RowBatch.of(NO_ROWS, NO_ROWS, NO_ROWS)
