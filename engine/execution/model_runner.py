"""Launches one model's forward pass: rows of tokens in one packed upload, hidden states in a static buffer."""

from __future__ import annotations

from collections.abc import Sequence as Listed
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner, GraphConfig
from thinkgate.engine.models.base import Batch, Model

_COLUMNS = 4  # For each token: its id, position, slot and source.


class ForwardRequest(NamedTuple):
    req_index: int
    start: int
    """The position of the first token."""
    tokens: list[int]
    """Ids, or references into the sample table."""
    sources: Listed[int] = ()
    """For a draft head: each token's preceding state, as a line of `ModelRunner.hidden`."""


class ModelRunner:
    def __init__(
        self, model: Model, buffers: DeviceBuffers, graph_config: GraphConfig, states: Tensor | None = None
    ) -> None:
        """`states` is [1, state width], a specimen of what a draft head reads."""
        self.model = model
        self._buffers = buffers
        self._is_head = states is not None
        capacity = max([buffers.limits.batch_tokens, *graph_config.sizes])
        self.replay = CudaGraphRunner(
            self._run, _COLUMNS * capacity + 2 * buffers.limits.max_num_seqs + 1, graph_config
        )
        self._capacity = capacity
        self._hidden = None if states is None else states.new_zeros(capacity, states.shape[1])

    @property
    def hidden(self) -> Tensor:
        """[capacity, width]: the last forward's output, its rows end to end."""
        assert self._hidden is not None, "the width is known after the first forward"
        return self._hidden

    def forward(self, rows: list[ForwardRequest], *, eager: bool = False, size: int = 0) -> list[int]:
        """Launch, and return the line of `hidden` at which each row will start. `size` asks for padding."""
        starts = [0]
        for row in rows:
            starts.append(starts[-1] + len(row.tokens))
        size = size or self.replay.padded(starts[-1])
        self._buffers.blocks.flush()
        self.replay.run(self._pack(rows, starts, size), size, eager)
        return starts[:-1]

    def _pack(self, rows: list[ForwardRequest], starts: list[int], size: int) -> NDArray[np.int32]:
        limits, count = self._buffers.limits, starts[-1]
        row_count = min(size, limits.max_num_seqs)
        packed = np.zeros(_COLUMNS * size + 2 * row_count + 1, np.int32)
        tokens, positions, slots, sources = packed[: _COLUMNS * size].reshape(_COLUMNS, size)[:, :count]
        query_start_loc, max_num_seqs = packed[_COLUMNS * size : -row_count], packed[-row_count:][: len(rows)]
        query_start_loc[:] = count
        query_start_loc[: len(starts)] = starts
        max_num_seqs[:] = [row.req_index for row in rows]
        lengths = query_start_loc[1 : len(starts)] - query_start_loc[: len(rows)]
        tokens[:] = [token for row in rows for token in row.tokens]
        offsets = np.array([row.start - start for row, start in zip(rows, starts, strict=False)])
        positions[:] = np.arange(count) + offsets.repeat(lengths)
        blocks, within = np.divmod(positions, limits.block_size)
        slots[:] = (
            self._buffers.blocks.host[max_num_seqs.repeat(lengths), blocks] * limits.block_size + within
        )
        if self._is_head:
            sources[:] = [source for row in rows for source in row.sources]
        return packed

    def _run(self, inputs: Tensor, size: int) -> None:
        row_count = min(size, self._buffers.limits.max_num_seqs)
        lengths = [size] * _COLUMNS + [row_count + 1, row_count]
        tokens, positions, slots, sources, query_start_loc, max_num_seqs = inputs[: sum(lengths)].split(
            lengths
        )
        # The target may sample a padding id that lies past a draft's embedding.
        tokens = self._buffers.samples.resolve(tokens).clamp(max=self.model.traits.vocab_size - 1)
        states = self.hidden.index_select(0, sources) if self._is_head else None
        batch = Batch(
            tokens, positions, slots, query_start_loc, max_num_seqs, self._buffers.blocks.device, states
        )
        output = self.model.forward(batch)
        if self._hidden is None:
            self._hidden = output.new_zeros(self._capacity, output.shape[1])
        self._hidden[:size] = output
