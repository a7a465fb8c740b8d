"""The gates of a whole batch. A row enters its own gate only where a token could matter.

A row is *guided* while its gate needs masks. Its drafts are pushed as they are made, each after the mask before it,
and the gate is rolled back to those that the target accepts. Any other row is *free*: the gate sees none of its
drafts, and a commit stops at the first token after which a mask is needed. While a free row is *quiet*, its gate does
not even see the commits, and skips all those tokens at once when it is next needed.

An exception from a gate is kept in `errors`, to fail that request alone.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.state.batch import Flags, Ints
from thinkgate.engine.state.masks import NO_MASK, MaskTable
from thinkgate.engine.state.requests import RequestTable
from thinkgate.engine.state.windows import Windows
from thinkgate.grammar.backends.batch import MaskFiller
from thinkgate.grammar.gate import Gate
from thinkgate.grammar.matcher import Matcher
from thinkgate.reasoning.tracker import TokenState

_Batched = list[tuple[Gate, Matcher, int]]
"""Masks that are filled in one call, on other cores where there are some, each with its index."""


class BatchGate:
    def __init__(self, table: RequestTable, windows: Windows, masks: MaskTable, vocab_size: int) -> None:
        num_rows = len(table.lengths)
        self.is_guided = np.zeros(num_rows, np.bool_)
        self.is_answering = np.zeros(num_rows, np.bool_)
        self.errors: dict[Gate, Exception] = {}
        self._table, self._windows, self._masks = table, windows, masks
        self._filler = MaskFiller()
        self._gates: dict[int, Gate] = {}
        self._num_masked = [0] * num_rows
        """For a guided row, how many of its nodes the target can sample at."""
        self._quiet = np.zeros(num_rows, np.intp)
        """How many more tokens the row may commit unseen, if none of them is notable."""
        self._unseen = np.zeros(num_rows, np.intp)
        self._notable = np.zeros(vocab_size, np.int32)
        """For each token, how many of the rows' gates must see it."""

    def admit(self, row: int, gate: Gate) -> None:
        self._gates[row] = gate
        self._notable[list(gate.notable)] += 1
        self.classify(row)

    def release(self, row: int) -> None:
        """Drops the row's window, and leaves its gate at the last committed token."""
        gate = self._gates.pop(row)
        self._notable[list(gate.notable)] -= 1
        try:
            self._rewind(row, gate, 0)
        except Exception as error:
            self.errors.setdefault(gate, error)
        self._windows.clear(row)

    def classify(self, row: int, max_quiet: int = 0) -> bool:
        """Call this whenever the gate has moved for good. Returns whether the row is now quiet."""
        gate = self._gates[row]
        self.is_guided[row] = is_guided = gate.needs_mask or not gate.ready
        self.is_answering[row] = gate.answering
        self._quiet[row] = quiet = 0 if is_guided else min(gate.quiet_tokens, max_quiet)
        return quiet > 0

    def fill_masks(self, rows: Ints) -> Ints:
        """Fills the masks that follow the windows' known drafts. Returns how many nodes of each can be sampled."""
        counts = self._windows.known[rows] + 1
        if (guided := self.is_guided[rows].nonzero()[0]).size:
            gates, filled, batched = self._gates, self._num_masked, _Batched()
            guided_rows = rows[guided].tolist()
            for row, count in zip(guided_rows, counts[guided].tolist(), strict=True):
                if filled[row] < count:
                    self._fill_mask(row, gates[row], batched)
            if batched:
                own_gates, matchers, indices = zip(*batched, strict=True)
                for position, error in self._filler.fill(matchers, self._masks.words, indices).items():
                    self.errors.setdefault(own_gates[position], error)
            counts[guided] = [filled[row] for row in guided_rows]
        return counts

    def push(self, rows: Ints, tokens: NDArray[np.integer], counts: Ints) -> Ints:
        """Offers each row the first `counts` of [rows, count] drafts. Returns how many it takes.

        A draft that the gate forbids is an ordinary rejection. The caller adds the others to the windows.
        """
        guided = self.is_guided[rows].nonzero()[0]
        if not guided.size:
            return counts
        rows, taken = rows[guided], counts.copy()
        columns = rows, self._windows.known[rows], tokens[guided], counts[guided]
        taken[guided] = [
            self._push(row, known, drafts[:count])
            for row, known, drafts, count in zip(*(column.tolist() for column in columns), strict=True)
        ]
        return taken

    def forced_tokens(self, rows: Iterable[int]) -> list[list[int]]:
        """Returns the tokens that are all but certain to follow each guided row's window."""
        found: list[list[int]] = []
        for gate in map(self._gates.__getitem__, rows):
            try:
                found.append(gate.forced_tokens())
            except Exception as error:
                self.errors.setdefault(gate, error)
                found.append([])
        return found

    def pass_quietly(self, rows: Ints, tokens: NDArray[np.integer], counts: Ints) -> Flags:
        """Commits the first `counts` of [rows, count] tokens where they cannot matter. Returns where that is so."""
        notable = self._notable.take(tokens).astype(bool) & (np.arange(tokens.shape[1]) < counts[:, None])
        passed = (counts > 0) & (counts <= self._quiet[rows]) & ~notable.any(1)
        counts = counts * passed
        self._quiet[rows] -= counts
        self._unseen[rows] += counts
        return passed

    def commit(self, row: int, tokens: list[int]) -> list[TokenState]:
        """Takes the accepted drafts and the sample after them, as far as those were sampled under the right masks."""
        gate, num_pushed = self._gates[row], len(tokens) - 1 if self.is_guided[row] else 0
        try:
            self._rewind(row, gate, num_pushed)
            for token in tokens[num_pushed:]:
                if not gate.push(token):
                    # A gate that is not ready met the answer before its grammar. The token is sampled again later.
                    if gate.ready:
                        raise RuntimeError(
                            "the model gave no finite logit to any token that the constraint allows"
                        )
                    break
                if gate.needs_mask or gate.last.token != token or not gate.ready:
                    break
            return gate.commit()
        except Exception as error:
            self.errors.setdefault(gate, error)
            return []

    def _rewind(self, row: int, gate: Gate, num_kept: int) -> None:
        """Brings the gate to the last committed token and the first `num_kept` drafts."""
        if self.is_guided[row]:
            known, self._windows.known[row], self._num_masked[row] = self._windows.known.item(row), 0, 0
            gate.rollback(known - num_kept)
        elif unseen := self._unseen.item(row):
            self._unseen[row], length = 0, self._table.lengths[row]
            gate.skip(self._table.tokens[row, length - unseen : length].tolist())

    def _push(self, row: int, known: int, drafts: list[int]) -> int:
        gate, taken = self._gates[row], 0
        try:
            for token in drafts:
                if self._num_masked[row] == known + taken and not self._fill_mask(row, gate):
                    break
                if not gate.push(token):
                    break
                if gate.last.token != token:  # An end of turn became a closing, which the target was not fed.
                    gate.rollback(1)
                    break
                taken += 1
        except Exception as error:
            self.errors.setdefault(gate, error)
        return taken

    def _fill_mask(self, row: int, gate: Gate, batched: _Batched | None = None) -> bool:
        """Fills the mask after the row's last pushed token, or adds it to those that are `batched`.

        Returns False if nothing can be sampled there.
        """
        try:
            matcher = gate.plain_matcher
            if matcher is not None and (shared := matcher.shared_mask()) is not None:
                index = self._masks.share(shared)
            elif not gate.ready or gate in self.errors:
                return False
            elif gate.needs_mask:
                index, bitmask = self._masks.allocate()
                if matcher is None or batched is None:
                    gate.fill_mask(bitmask)
                else:
                    batched.append((gate, matcher, index))
            else:
                index = NO_MASK
        except Exception as error:
            self.errors.setdefault(gate, error)
            return False
        self._windows.masks[row, self._num_masked[row]] = index
        self._num_masked[row] += 1
        return True
