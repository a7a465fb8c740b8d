"""Drafts with DFlash, DFlash 2 or DSpark, which guess a whole window in one forward.

The drafter's context is written in the target's own forward, so it never has a backlog. Windows that need no mask get
all their picks at once, unseen. Under a grammar the host follows the picks: a forced token takes a pick's place, and
a pick is made again under its mask if it is illegal, or if it was made after another token. With shared noise, a legal
pick is the one that the mask would have given, unless a filter such as top-k had dropped that.

In a tree, all nodes of a level get the same candidates: those that were ranked after the best pick before them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.modeling.config import Architecture
from thinkgate.engine.models.heads import load_block_model
from thinkgate.engine.models.heads.dflash import BlockModel
from thinkgate.engine.models.heads.dflash_config import DFlashSettings
from thinkgate.engine.spec_decode.base import (
    Candidates,
    DraftContext,
    Drafter,
    DraftLoader,
    Drafts,
    DraftSource,
)
from thinkgate.engine.spec_decode.block_sampler import BlockSampler, Picks
from thinkgate.engine.state.batch import Ints

_WEIGHT_BYTES = {None: 2.0, "int8": 1.0, "int4": 0.5}
"""The fewest bytes that a weight takes."""


class BlockDrafter(Drafter):
    max_tree_depth = 16
    _picks: Picks

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._model = cast(BlockModel, context.runner.model)
        context.target.after_forward = self._model.store_context
        self._sampler = BlockSampler(context)
        self.launchers, self.written_by_target, self.ranking = (
            [self._sampler],
            [context.runner],
            self._sampler.ranking,
        )
        self.has_confidence_head = self._model.confidence is not None
        self._columns = np.zeros(context.buffers.limits.max_num_seqs, np.intp)
        """Each row's index among the blocks of the last launch."""
        self._is_followed = False

    @classmethod
    def prepare(cls, source: DraftSource) -> DraftLoader:
        speculative, download_dir = source.speculative, source.config.download_dir
        checkpoint = Checkpoint.find(
            str(speculative.model), speculative.revision, weights=False, download_dir=download_dir
        )
        settings = DFlashSettings.read(checkpoint)
        settings.check(checkpoint, source.target.config.get_text_config())
        checkpoint.fetch_weights()
        options = replace(source.options, quantization=speculative.quantization)
        arch = Architecture.from_config(settings.config)
        weights = sum(tensor.numel for tensor in checkpoint.tensors.values())
        return DraftLoader(
            lambda target: load_block_model(checkpoint, target, options),
            int(weights * _WEIGHT_BYTES[options.quantization]),
            2 * len(arch.windows) * arch.kv_heads * arch.head_size * options.kv_dtype.itemsize,
        )

    def begin(self, rows: Ints, rounds: int) -> Ints:
        uses_gates = self._config.mask_drafts or self._config.forced_tokens
        self._is_followed = uses_gates and bool(self._buffers.gates.is_guided[rows].any())
        self._picks = self._sampler.launch(rows, self._sampler.num_drafts if self._is_followed else rounds)
        self._columns[rows] = np.arange(len(rows))
        return rows

    def propose(self, rows: Ints, masks: NDArray[np.integer], count: int) -> Candidates:
        picks, columns = self._picks, self._columns[rows]
        if self._is_followed:
            drafts = self._follow(rows, masks)
            return Candidates(1, lambda: drafts)

        def wait() -> Drafts:
            tokens, chances = picks.wait()
            return tokens[:count, columns].T, chances[:count, columns].T

        return Candidates(count, wait, on_device=True)

    def rank(self, rows: Ints, depth: int, width: int) -> Ints:
        return (depth * self._picks.stride + self._columns[rows, None]).repeat(width, 1)

    def _follow(self, rows: Ints, masks: NDArray[np.integer]) -> Drafts:
        """Returns each window's next pick. Only the picks that no longer serve cost a launch."""
        (picks, confidence), sizes, columns = (
            self._picks.wait(),
            self._windows.sizes[rows],
            self._columns[rows],
        )
        has_pick, indices = sizes < len(picks), np.minimum(sizes, len(picks) - 1)
        tokens, chances = picks[indices, columns], confidence[indices, columns] * has_pick
        serves = self._buffers.masks.allows(masks, tokens)
        if self._model.sequential:
            serves &= (sizes == 0) | (picks[indices - 1, columns] == self._windows.drafts[rows, sizes])
        if (again := has_pick & ~serves).any():
            repicked = self._sampler.repick(rows[again], columns[again], masks[again]).wait()
            tokens[again], chances[again] = (each[0, : again.sum()] for each in repicked)
        return tokens[:, None], chances[:, None]
