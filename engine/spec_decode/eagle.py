"""Drafts with an MTP or EAGLE-3 head, which reads the target's hidden states.

The head runs at the target's own positions, each paired with the token that follows it. Those states exist for
one step only, so a head keeps up even at draft length 0. The last position of a shared prefix keeps the KV of
whichever token followed it first, which can cost acceptance and nothing else.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, cast

import numpy as np
from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.modeling.base import DraftHead, Model
from thinkgate.engine.models.footprint import MtpFootprint
from thinkgate.engine.models.heads import load_head
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.base import DraftContext, DraftLoader, DraftSource
from thinkgate.engine.state.batch import EMPTY, RowBatch
from thinkgate.engine.state.windows import Paths


class EagleDrafter(AutoregressiveDrafter):
    tokens_ahead = 1

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._target = context.target

    @classmethod
    def prepare(cls, source: DraftSource) -> DraftLoader:
        speculative, options = source.speculative, replace(source.options, quantization=None)
        method = cast(Literal["mtp", "eagle3"], speculative.method)
        checkpoint = (
            Checkpoint.find(speculative.model, speculative.revision, download_dir=source.config.download_dir)
            if speculative.model
            else source.target
        )
        size = MtpFootprint(checkpoint, options).weight_bytes(None) if checkpoint is source.target else 0
        return DraftLoader(lambda target: load_head(method, checkpoint, target, options), size)

    @classmethod
    def example_state(cls, model: Model, target: ModelRunner) -> Tensor:
        return cast(DraftHead, model).project(target.hidden[:1])

    def read_target(self, batch: RowBatch) -> None:
        used, head = batch.offsets[-1] + batch.counts[-1], cast(DraftHead, self._runner.model)
        self._runner.hidden[:used] = head.project(self._target.hidden[:used])

    def catch_up(self, batch: RowBatch, paths: Paths, rounds: int) -> RowBatch:
        """Runs each of the target's places that is kept, and whose next token is known."""
        self._fed_to[batch.rows], roots = 0, self._table.lengths[batch.rows] - 1
        counts = (np.minimum(batch.ends, roots) + paths.counts - batch.starts) * ~paths.is_void
        lines = (counts > 0).nonzero()[0]
        if lines.size:
            kept = RowBatch.of(batch.rows[lines], batch.starts[lines], counts[lines])
            lines, places = lines.repeat(kept.counts), kept.flat[1]
            # From its root on, a row's states are those of the nodes on its path.
            depths = np.maximum(places - roots[lines], 0)
            places = places - depths + paths.nodes[lines, depths] * (depths > 0)
            self._forward(kept, (batch.offsets - batch.starts)[lines] + places)
        return EMPTY
