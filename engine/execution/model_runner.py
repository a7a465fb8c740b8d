"""Launches one model's forward pass: a batch in one packed upload, and its hidden states in a static buffer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner, GraphConfig
from thinkgate.engine.execution.transfer import to_device
from thinkgate.engine.modeling.base import Batch, Model
from thinkgate.engine.state.batch import Ints, RowBatch

TREE_GRAPH_TOKENS = 1024
"""A graph of up to this size takes trees. Larger ones are for prompts, whose fastest kernels take none."""
_TOKEN_FIELDS = 4  # Its id, place, KV slot and state index.


class ModelRunner:
    def __init__(
        self,
        model: Model,
        buffers: Buffers,
        graph_config: GraphConfig,
        example_state: Tensor | None = None,
        takes_trees: bool = False,
    ) -> None:
        """`example_state` is [1, state size], for a draft head."""
        self.model, self.graph_config = model, graph_config
        self.after_forward: Callable[[Batch, Tensor], None] | None = None
        """Takes each batch and its output, inside the same graph."""
        self._buffers = buffers
        self._is_head = example_state is not None
        self._takes_trees, self._holds_tree = takes_trees, False
        self._capacity = max([graph_config.largest, *graph_config.sizes])
        self.graphs = CudaGraphRunner(self._run, self.num_words(self._capacity), graph_config)
        self._hidden = (
            None if example_state is None else example_state.new_zeros(self._capacity, example_state.shape[1])
        )

    @property
    def hidden(self) -> Tensor:
        """[capacity, hidden size]: the last forward's output, with each row's at its offset in the batch."""
        assert self._hidden is not None, "the hidden size is known after the first forward"
        return self._hidden

    def forward(
        self,
        batch: RowBatch,
        tokens: NDArray[np.integer],
        states: Ints | int = 0,
        *,
        eager: bool = False,
        size: int = 0,
    ) -> None:
        """Launches a pass over `tokens`, in which `~entry` stands for an entry of the draft table.

        For a draft head, `states` has the index in `hidden` of each token's preceding state. `size` asks for padding.
        """
        size = size or self.graphs.padded(len(tokens))
        if self._takes_trees and not self._always_branches(size):
            self._holds_tree = tokens.min() <= ~self._buffers.drafts.first_tree_entry
        self.graphs.run(self.pack(batch, tokens, size, states), size, eager or self._holds_tree)
        self._holds_tree = False

    def move_kv(self, rows: Ints, sources: Ints, destinations: Ints) -> None:
        """Launches a copy of KV from some places of rows to others."""
        slots = self._buffers.blocks.slots_by_group(rows, np.stack([sources, destinations]))
        self.model.move_kv(*to_device(slots, np.int32, self.graph_config.platform))

    def num_words(self, size: int) -> int:
        return _TOKEN_FIELDS * size + 2 * min(size, self._buffers.limits.max_num_seqs) + 1

    def pack(
        self, batch: RowBatch, tokens: NDArray[np.integer], size: int, states: Ints | int = 0
    ) -> NDArray[np.int32]:
        """Returns the inputs of `graphs.function`."""
        blocks, count, num_rows = self._buffers.blocks, len(tokens), len(batch)
        blocks.flush()
        packed = np.zeros(self.num_words(size), np.int32)
        rows, places = batch.flat
        packed[:count], packed[size : size + count] = tokens, places
        packed[2 * size : 2 * size + count] = blocks.slots(rows, places)
        if not isinstance(states, int):
            packed[3 * size : 3 * size + count] = states
        bounds = _TOKEN_FIELDS * size
        indices = (bounds + len(packed) + 1) // 2
        packed[bounds : bounds + num_rows], packed[bounds + num_rows : indices] = batch.offsets, count
        packed[indices : indices + num_rows] = batch.rows
        return packed

    def pack_rounds(self, batch: RowBatch, tokens: Ints, size: int, states: Ints) -> NDArray[np.int32]:
        """Packs passes that each feed a row its next place. `tokens` and `states` are [passes, rows]."""
        packed = self.pack(batch, tokens[0], size)[None].repeat(len(tokens), 0)
        places = batch.starts + np.arange(len(tokens))[:, None]
        for index, field in enumerate(
            (tokens, places, self._buffers.blocks.slots(batch.rows, places), states)
        ):
            packed[:, index * size : index * size + len(batch)] = field
        return packed

    def _always_branches(self, size: int) -> bool:
        """A CPU has no graphs to keep alike, so its chains need not pay for trees."""
        return self._takes_trees and self.graph_config.platform.asynchronous and size <= TREE_GRAPH_TOKENS

    def _run(self, inputs: Tensor, size: int) -> None:
        """This is what a graph holds."""
        num_reqs, drafts = min(size, self._buffers.limits.max_num_seqs), self._buffers.drafts
        lengths = [size] * _TOKEN_FIELDS + [num_reqs + 1, num_reqs]
        tokens, places, slots, state_indices, bounds, rows = inputs[: sum(lengths)].split(lengths)
        entries = (~tokens).clamp(min=0)
        tokens = torch.where(tokens < 0, drafts.tokens.index_select(0, entries), tokens)
        # The target may sample a padding id that lies past a draft's embedding.
        tokens = tokens.clamp(max=self.model.traits.vocab_size - 1)
        batch = Batch(tokens, places, slots, bounds, rows, self._buffers.blocks.device)
        if may_branch := self._holds_tree or self._always_branches(size):
            positions = places - drafts.num_skipped.index_select(0, entries)
            batch = replace(batch, skips=drafts.skips.index_select(0, entries), rope_positions=positions)
        if self._is_head:
            if may_branch:
                state_indices = state_indices + drafts.parent_ranks.index_select(0, entries)
            batch = replace(batch, states=self.hidden.index_select(0, state_indices))
        output = self._run_model(batch, state_indices)
        if self.after_forward:
            self.after_forward(batch, output)
        if self._hidden is None:
            self._hidden = output.new_zeros(self._capacity, output.shape[1])
        self._hidden[:size] = output

    def _run_model(self, batch: Batch, extra: Tensor) -> Tensor:
        """`extra` is what `pack` was given as `states`. The runners of models that see add images here."""
        return self.model.forward(batch)
