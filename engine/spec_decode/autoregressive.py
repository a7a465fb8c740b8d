"""Drafting with one forward pass for each level: what draft models, the self draft and draft heads share."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.execution.sample_inputs import SamplePoints
from thinkgate.engine.execution.warm_up import Forwards
from thinkgate.engine.kernels.reference.sampling import MAX_WIDTH
from thinkgate.engine.spec_decode.base import Candidates, DraftContext, Drafter
from thinkgate.engine.spec_decode.draft_loop import DraftLoop
from thinkgate.engine.spec_decode.ranker import Ranker
from thinkgate.engine.state.batch import Ints, RowBatch


class AutoregressiveDrafter(Drafter):
    max_tree_depth = 8
    """The levels that it is fed take up to 8 places each, and a token can skip only the last 63."""
    is_autoregressive = True
    tokens_ahead = 0
    """How far the tokens that its model is fed are ahead of the places at which they run."""

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._runner, limits = context.runner, context.buffers.limits
        self._loop = DraftLoop(
            context.runner, context.inputs, max(self._config.num_speculative_tokens, 2), limits.max_num_seqs
        )
        self.launchers = [self._loop, Forwards(context.runner, limits)]
        if limits.tree_rows:
            self._tree_ranker = Ranker(
                context.runner, context.inputs, MAX_WIDTH, limits.tree_rows * MAX_WIDTH
            )
            self.launchers, self.ranking = [self._tree_ranker, *self.launchers], self._tree_ranker.ranking
        self._fed_from, self._fed_to, self._hidden_base = np.zeros((3, limits.max_num_seqs), np.intp)
        """The places of the tokens that each row was last fed, and the index of the hidden state of its place 0."""
        self._newest = np.zeros(limits.max_num_seqs, np.intp)
        """The index of the state from which each row's newest drafts were predicted, or that of the first node's."""

    def begin(self, rows: Ints, rounds: int) -> Ints:
        """A gate may have committed fewer tokens than the catch-up ran, or that may have had no room for them."""
        lengths = self._table.lengths[rows]
        is_ready = (self._fed_from[rows] < lengths) & (lengths <= self._fed_to[rows])
        rows, lengths = rows[is_ready], lengths[is_ready]
        self._fed_to[rows], self._newest[rows] = lengths, self._hidden_base[rows] + lengths - 1
        return rows

    def feed(self, rows: Ints) -> None:
        starts = self._fed_to[rows]
        counts = self._table.lengths[rows] + self._windows.sizes[rows] - starts
        if counts.any():
            # A head has no state of its own between forced tokens, so each is given the last one that there is.
            batch = RowBatch.of(rows, starts - self.tokens_ahead, counts)
            self._forward(batch, self._newest[rows].repeat(counts) if self.tokens_ahead else 0)
            self._newest[rows] = batch.offsets + counts - 1

    def propose(self, rows: Ints, masks: NDArray[np.integer], count: int) -> Candidates:
        sizes = self._windows.sizes[rows]
        entries = self._buffers.drafts.chain_entries(rows, sizes)
        points = SamplePoints(rows, sizes, sizes, self._newest[rows], masks, entries)
        if count == 1 or len(rows) > self._loop.graph_config.largest:
            return self._loop.propose(points)
        places = self._fed_to[rows]
        self._fed_to[rows] = places + (count - 1)
        return self._loop.propose_all(points, places - self.tokens_ahead, count)

    def rank(self, rows: Ints, depth: int, width: int) -> Ints:
        self._newest[rows] = firsts = self._newest[rows] - (width - 1)
        hidden = (firsts[:, None] + np.arange(width)).ravel()
        self._tree_ranker.rank(SamplePoints(rows.repeat(width), np.zeros_like(hidden), depth, hidden))
        return np.arange(len(hidden)).reshape(-1, width)

    def release(self, row: int) -> None:
        self._fed_to[row] = 0
        self._runner.model.release(row)

    def _forward(self, batch: RowBatch, states: Ints | int = 0) -> None:
        self._runner.forward(batch, self._table.gather(batch, self.tokens_ahead), states)
        starts = batch.starts + self.tokens_ahead
        self._fed_from[batch.rows], self._fed_to[batch.rows] = starts, starts + batch.counts
        self._hidden_base[batch.rows] = batch.offsets - starts
