"""Picks a block drafter's tokens, each with the target's noise at the position that it predicts.

One graph runs the blocks' forward and every pick, with no masks. A smaller one makes a single pick again, under
a mask or after another token. Picks lie by draft index and then by sequence, so that the token before a pick is
always one batch size back.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.cuda_graphs import CudaGraphRunner
from thinkgate.engine.execution.sample_inputs import HIDDEN, MASK, MAX_SAMPLES, Fields, SamplePoints
from thinkgate.engine.execution.transfer import Download
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.reference.sampling import MAX_WIDTH
from thinkgate.engine.models.heads.dflash import BlockModel
from thinkgate.engine.spec_decode.base import DraftContext, Drafts, Ranking
from thinkgate.engine.state.batch import NO_ROWS, Ints, RowBatch


@dataclass(frozen=True)
class Picks:
    """Picks on their way to the host."""

    stride: int
    _token_ids: Download
    _chances: Download

    def wait(self) -> Drafts:
        """Returns the tokens and their chances, each [draft index, column]."""
        return self._token_ids.wait().reshape(-1, self.stride), self._chances.wait().reshape(-1, self.stride)


class BlockSampler:
    def __init__(self, context: DraftContext) -> None:
        self._runner, self._inputs, self._buffers = context.runner, context.inputs, context.buffers
        self._model, self._platform = (
            cast(BlockModel, context.runner.model),
            context.runner.graph_config.platform,
        )
        self.num_drafts = context.config.num_speculative_tokens
        self._block_size, most = (
            self._model.block.first_draft_row + self.num_drafts,
            self._buffers.limits.max_num_seqs,
        )
        self.graph_config = context.runner.graph_config.up_to(most)
        # The length and the batch size of the last blocks. A graph's length is always `num_drafts`.
        self._length, self._size = self.num_drafts, 1
        self._first_states = NO_ROWS
        """For each of those blocks, the index of the hidden state that predicts its first draft."""

        device, picks = self._platform.device, most * self.num_drafts
        self._kernels, self._width = kernels_for(device), MAX_WIDTH if self._buffers.limits.tree_rows else 1
        self._tokens = torch.zeros(most + picks, dtype=torch.int32, device=device)
        """The token before each sequence's first pick, and then the picks."""
        self._chances = torch.zeros(picks, dtype=torch.float32, device=device)
        self.ranking = Ranking(
            *(each.new_zeros(picks, self._width) for each in (self._tokens, self._chances))
        )
        example = self._model.draft_logits(self._runner.hidden[:1])
        self._logits = example.new_empty(min(picks, MAX_SAMPLES), example.shape[1])
        """The logits of every pick, if they fit, so that a repick need not read the output matrix again."""

        words = self._inputs.num_fields + 2
        forward_words = self._runner.num_words(most * self._block_size)
        self._blocks = CudaGraphRunner(self._run_blocks, forward_words + words * picks, self.graph_config)
        self._repicks = {
            stored: CudaGraphRunner(partial(self._run_repicks, stored), words * most, self.graph_config)
            for stored in (False, True)
        }

    def launch(self, rows: Ints, length: int) -> Picks:
        """Makes at least `length` picks for each row. They also go to the rows' chains in the draft table."""
        size = self._size = self._blocks.padded(len(rows))
        length = self._length = self.num_drafts if self.graph_config.sizes else length
        table, block = self._buffers.requests, self._model.block
        roots = table.lengths[rows] - 1
        # Past a reply's limit it owns no blocks.
        batch = RowBatch.of(rows, roots, np.minimum(table.max_lengths[rows] - roots, self._block_size))
        tokens = np.full(batch.counts.sum(), block.mask_token)
        tokens[batch.offsets] = table.tokens[rows, roots]
        self._first_states = batch.offsets + block.first_draft_row
        own_rows, depths = rows.repeat(length), np.tile(np.arange(length), len(rows))
        entries = self._buffers.drafts.chain_entries(own_rows, depths)
        points = SamplePoints(
            own_rows, depths, depths, self._first_states.repeat(length) + depths, entries=entries
        )
        self._launch_blocks(batch, tokens, self._pad(self._inputs.pack(points), size * length), size)
        return self._download(size, size * length)

    def repick(self, rows: Ints, columns: Ints, masks: NDArray[np.integer]) -> Picks:
        """Makes one pick for each row, which follows its window as that now is."""
        table, sizes, stored = (
            self._buffers.requests,
            self._buffers.windows.sizes[rows],
            self._stores(self._size),
        )
        size = self._repicks[stored].padded(len(rows))
        own = np.zeros((2, size), np.int32)
        own[:, : len(rows)] = (
            self._known(table.tokens[rows, table.lengths[rows] + sizes - 1]),
            sizes * self._size + columns,
        )
        fields = self._inputs.pack(
            SamplePoints(rows, sizes, sizes, self._first_states[columns] + sizes, masks)
        )
        self._repicks[stored].run(np.vstack([own, self._pad(fields, size)]).ravel(), size)
        return self._download(size, size)

    def dummy_run(self, size: int, *, eager: bool = False) -> list[Tensor]:
        self._length, count, num_states = self.num_drafts, size * self.num_drafts, len(self._runner.hidden)
        tokens = np.full(
            min(self._block_size, self._buffers.limits.max_model_len), self._model.block.mask_token
        )
        batch = RowBatch.single(0, 0, len(tokens))
        self._launch_blocks(batch, tokens, self._inputs.dummies(count, num_states), size, eager)
        results = [self._runner.hidden[: len(tokens)].clone(), self._tokens[size : size + count].clone()]
        packed = np.vstack(
            [np.tile(np.array([[1], [0]], np.int32), size), self._inputs.dummies(size, num_states)]
        ).ravel()
        for stored in dict.fromkeys((False, self._stores(size))):
            self._repicks[stored].run(packed, size, eager)
            results.append(self._tokens[size : 2 * size].clone())
        return results

    def capture(self, size: int) -> None:
        self._blocks.capture(size)
        for stored in dict.fromkeys((False, self._stores(size))):
            self._repicks[stored].capture(size)

    def _launch_blocks(
        self, batch: RowBatch, tokens: Ints, fields: Fields, size: int, eager: bool = False
    ) -> None:
        """`fields` lie by sequence and then by draft index."""
        anchors = np.zeros(size, np.int32)
        anchors[: len(batch)] = self._known(tokens[batch.offsets])
        by_index = fields.reshape(-1, size, self._length).transpose(0, 2, 1).ravel()
        forward = self._runner.pack(batch, tokens, size * self._block_size)
        self._blocks.run(np.concatenate([anchors, by_index, forward]), size, eager)

    def _pad(self, fields: Fields, size: int) -> Fields:
        return self._inputs.pad(fields, size, self._inputs.num_fields)

    def _known(self, tokens: NDArray[np.integer]) -> NDArray[np.integer]:
        """The target may sample a padding id that lies past the drafter's tables."""
        return np.minimum(tokens, self._model.traits.vocab_size - 1)

    def _stores(self, size: int) -> bool:
        return size * self._length <= len(self._logits)

    def _download(self, size: int, count: int) -> Picks:
        tokens, chances = self._tokens[size : size + count], self._chances[:count]
        return Picks(size, Download(tokens, self._platform), Download(chances, self._platform))

    def _run_blocks(self, inputs: Tensor, size: int) -> None:
        """This is what the large graph holds."""
        model, tokens, count = self._model, self._tokens, size * self._length
        fields = self._inputs.view(inputs[size:], count)
        self._runner.graphs.function(inputs[size + fields.numel() :], size * self._block_size)
        states = self._runner.hidden.index_select(0, fields[HIDDEN])
        tokens[:size] = inputs[:size]
        # The output matrix is read once for as many draft indices as the bound on logits allows.
        at_once = max(MAX_SAMPLES // size, 1) * size
        for first in range(0, count, at_once):
            logits = model.draft_logits(states[first : first + at_once])
            if self._stores(size):
                self._logits[:count] = logits
            score = model.scorer(states[first : first + at_once], logits)
            step = size if model.sequential else len(logits)
            for row in range(0, len(logits), step):
                own = slice(first + row, first + row + step)
                scores = score(slice(row, row + step), tokens[own])
                ranked = self._kernels.rank(scores, self._inputs.unpack(fields[:, own]), self._width)
                self.ranking.tokens[own], self.ranking.chances[own] = ranked
                tokens[size:][own] = ranked[0][:, 0]
        self._inputs.publish(tokens[size : size + count], fields)
        confidence = model.confidence
        self._chances[:count] = (
            confidence(states, tokens[:count]) if confidence else self.ranking.chances[:count, 0]
        )

    def _run_repicks(self, stored: bool, inputs: Tensor, size: int) -> None:
        """This is what a small graph holds."""
        model, fields = self._model, self._inputs.view(inputs[2 * size :], size)
        previous, stored_rows = inputs[: 2 * size].view(2, size)
        states = self._runner.hidden.index_select(0, fields[HIDDEN])
        logits = self._logits.index_select(0, stored_rows) if stored else model.draft_logits(states)
        if model.keeps_candidates:
            logits = _masked(logits, self._buffers.device_masks, fields[MASK])
        scores = model.scorer(states, logits)(slice(None), previous)
        tokens, chances = self._kernels.rank(scores, self._inputs.unpack(fields), 1)
        self._tokens[size : 2 * size] = tokens[:, 0]
        self._chances[:size] = model.confidence(states, previous) if model.confidence else chances[:, 0]


def _masked(logits: Tensor, masks: Tensor, mask_indices: Tensor) -> Tensor:
    """Returns [rows, vocabulary], with -inf for what each row's bitmask forbids."""
    words = torch.where(mask_indices[:, None] < 0, -1, masks.index_select(0, mask_indices.clamp(min=0)))
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = (words.view(torch.uint8)[:, :, None] & bits).flatten(1) == 0
    return logits.masked_fill(forbidden[:, : logits.shape[1]], -torch.inf)
