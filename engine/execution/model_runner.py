"""Launches one model's forward pass: a batch in one packed upload, and its hidden states in a static buffer.

In that upload, and nowhere else, a negative token id `~i` stands for entry i of the sample table.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.buffers import NONE_PENDING, DeviceBuffers
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner, GraphConfig
from thinkgate.engine.modeling.base import Batch, Model

_TOKEN_FIELDS = 4  # Its id, position, KV slot and state index.


class ForwardRequest(NamedTuple):
    """Consecutive tokens of one sequence."""

    req_index: int
    start: int
    """The position of the first."""
    token_ids: list[int]
    pending: range = NONE_PENDING
    """After those come this request's entries of the sample table, at these draft indices."""
    state_indices: list[int] | range = NONE_PENDING
    """For a draft head: each token's preceding state, as an index into `ModelRunner.hidden`."""

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + len(self.pending)


class ModelRunner:
    def __init__(
        self,
        model: Model,
        buffers: DeviceBuffers,
        graph_config: GraphConfig,
        example_state: Tensor | None = None,
    ) -> None:
        """`example_state` is [1, state size], for a draft head."""
        self.model = model
        self.after_forward: Callable[[Batch, Tensor], None] | None = None
        """Takes each batch and its output, inside the same graph."""
        self._buffers = buffers
        self._is_head = example_state is not None
        self._capacity = max([buffers.limits.batch_tokens, *graph_config.sizes])
        words = _TOKEN_FIELDS * self._capacity + 2 * buffers.limits.max_num_seqs + 1
        self.graphs = CudaGraphRunner(self._run, words, graph_config)
        self._hidden = (
            None if example_state is None else example_state.new_zeros(self._capacity, example_state.shape[1])
        )

    @property
    def hidden(self) -> Tensor:
        """[capacity, hidden size]: the last forward's output, its requests end to end."""
        assert self._hidden is not None, "the hidden size is known after the first forward"
        return self._hidden

    def forward(self, requests: list[ForwardRequest], *, eager: bool = False, size: int = 0) -> list[int]:
        """Launch, and return the index in `hidden` at which each request will start. `size` asks for padding."""
        token_ids, starts = self._token_ids(requests)
        if requests:
            size = size or self.graphs.padded(len(token_ids))
            self.graphs.run(self._pack(requests, token_ids, starts, size), size, eager)
        return starts[:-1]

    def pack(self, requests: list[ForwardRequest], size: int) -> NDArray[np.int32]:
        """The inputs of `graphs.function`, for a larger graph that holds it."""
        return self._pack(requests, *self._token_ids(requests), size)

    def _token_ids(self, requests: list[ForwardRequest]) -> tuple[list[int], list[int]]:
        """End to end, and the bounds of each request in them."""
        token_ids, starts, index_of = list[int](), [0], self._buffers.samples.index_of
        for req_index, _, known, pending, _ in requests:
            token_ids += known
            if pending:
                token_ids += range(
                    ~index_of(req_index, pending.start), ~index_of(req_index, pending.stop), -1
                )
            starts.append(len(token_ids))
        return token_ids, starts

    def _pack(
        self, requests: list[ForwardRequest], token_ids: list[int], starts: list[int], size: int
    ) -> NDArray[np.int32]:
        self._buffers.blocks.flush()
        limits, count = self._buffers.limits, len(token_ids)
        num_reqs, split = min(size, limits.max_num_seqs), _TOKEN_FIELDS * size
        packed = np.zeros(split + 2 * num_reqs + 1, np.int32)
        tokens, positions, slot_mapping, state_indices = packed[:split].reshape(_TOKEN_FIELDS, size)[
            :, :count
        ]
        query_start_loc, req_indices = packed[split:-num_reqs], packed[-num_reqs:][: len(requests)]
        query_start_loc[:] = count
        query_start_loc[: len(starts)] = starts
        req_indices[:] = [request.req_index for request in requests]
        lengths = query_start_loc[1 : len(starts)] - query_start_loc[: len(requests)]
        tokens[:] = token_ids
        offsets = np.array([request.start - start for request, start in zip(requests, starts, strict=False)])
        positions[:] = np.arange(count) + offsets.repeat(lengths)
        blocks, within = np.divmod(positions, limits.block_size)
        slot_mapping[:] = (
            self._buffers.blocks.host[req_indices.repeat(lengths), blocks] * limits.block_size + within
        )
        if self._is_head:
            state_indices[:] = [index for request in requests for index in request.state_indices]
        return packed

    def _run(self, inputs: Tensor, size: int) -> None:
        """What a graph holds."""
        num_reqs = min(size, self._buffers.limits.max_num_seqs)
        lengths = [size] * _TOKEN_FIELDS + [num_reqs + 1, num_reqs]
        tokens, positions, slot_mapping, state_indices, *by_request = inputs[: sum(lengths)].split(lengths)
        sampled = self._buffers.samples.device.index_select(0, (~tokens).clamp(min=0))
        # The target may sample a padding id that lies past a draft's embedding.
        tokens = torch.where(tokens < 0, sampled, tokens).clamp(max=self.model.traits.vocab_size - 1)
        states = self.hidden.index_select(0, state_indices) if self._is_head else None
        query_start_loc, req_indices = by_request
        block_table = self._buffers.blocks.device
        batch = Batch(tokens, positions, slot_mapping, query_start_loc, req_indices, block_table, states)
        output = self.model.forward(batch)
        if self.after_forward:
            self.after_forward(batch, output)
        if self._hidden is None:
            self._hidden = output.new_zeros(self._capacity, output.shape[1])
        self._hidden[:size] = output
