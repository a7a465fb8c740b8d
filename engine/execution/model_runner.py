"""Launches one model's forward pass: rows of tokens in one packed upload, hidden states in a static buffer."""

from __future__ import annotations

from collections.abc import Sequence as Listed
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.buffers import Tables
from thinkgate.engine.execution.cuda_graphs import Launching, Replay
from thinkgate.engine.models.base import Batch, Model

_COLUMNS = 4  # For each token: its id, position, slot and source.


class Row(NamedTuple):
    seat: int
    start: int
    """The position of the first token."""
    tokens: list[int]
    """Ids, or references into the sample table."""
    sources: Listed[int] = ()
    """For a draft head: each token's preceding state, as a line of `Runner.hidden`."""


class Runner:
    def __init__(
        self, model: Model, tables: Tables, launching: Launching, states: Tensor | None = None
    ) -> None:
        """`states` is [1, state width], a specimen of what a draft head reads."""
        self.model = model
        self._tables = tables
        self._is_head = states is not None
        capacity = max([tables.shape.batch_tokens, *launching.sizes])
        self.replay = Replay(self._run, _COLUMNS * capacity + 2 * tables.shape.seats + 1, launching)
        self._capacity = capacity
        self._hidden = None if states is None else states.new_zeros(capacity, states.shape[1])

    @property
    def hidden(self) -> Tensor:
        """[capacity, width]: the last forward's output, its rows end to end."""
        assert self._hidden is not None, "the width is known after the first forward"
        return self._hidden

    def forward(self, rows: list[Row], *, eager: bool = False, size: int = 0) -> list[int]:
        """Launch, and return the line of `hidden` at which each row will start. `size` asks for padding."""
        starts = [0]
        for row in rows:
            starts.append(starts[-1] + len(row.tokens))
        size = size or self.replay.padded(starts[-1])
        self._tables.blocks.flush()
        self.replay.run(self._pack(rows, starts, size), size, eager)
        return starts[:-1]

    def _pack(self, rows: list[Row], starts: list[int], size: int) -> NDArray[np.int32]:
        shape, count = self._tables.shape, starts[-1]
        row_count = min(size, shape.seats)
        packed = np.zeros(_COLUMNS * size + 2 * row_count + 1, np.int32)
        tokens, positions, slots, sources = packed[: _COLUMNS * size].reshape(_COLUMNS, size)[:, :count]
        row_starts, seats = packed[_COLUMNS * size : -row_count], packed[-row_count:][: len(rows)]
        row_starts[:] = count
        row_starts[: len(starts)] = starts
        seats[:] = [row.seat for row in rows]
        lengths = row_starts[1 : len(starts)] - row_starts[: len(rows)]
        tokens[:] = [token for row in rows for token in row.tokens]
        offsets = np.array([row.start - start for row, start in zip(rows, starts, strict=False)])
        positions[:] = np.arange(count) + offsets.repeat(lengths)
        blocks, within = np.divmod(positions, shape.block_size)
        slots[:] = self._tables.blocks.host[seats.repeat(lengths), blocks] * shape.block_size + within
        if self._is_head:
            sources[:] = [source for row in rows for source in row.sources]
        return packed

    def _run(self, inputs: Tensor, size: int) -> None:
        row_count = min(size, self._tables.shape.seats)
        lengths = [size] * _COLUMNS + [row_count + 1, row_count]
        tokens, positions, slots, sources, row_starts, seats = inputs[: sum(lengths)].split(lengths)
        # The target may sample a padding id that lies past a draft's embedding.
        tokens = self._tables.samples.resolve(tokens).clamp(max=self.model.traits.vocab_size - 1)
        states = self.hidden.index_select(0, sources) if self._is_head else None
        batch = Batch(tokens, positions, slots, row_starts, seats, self._tables.blocks.device, states)
        output = self.model.forward(batch)
        if self._hidden is None:
            self._hidden = output.new_zeros(self._capacity, output.shape[1])
        self._hidden[:size] = output
