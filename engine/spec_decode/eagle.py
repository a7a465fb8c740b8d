"""Drafts with an MTP or EAGLE-3 head, which reads the target's hidden states.

The head runs at the target's own positions, each paired with the token that follows it. Those states exist for
one step only, so a head keeps up even at draft length 0. The last position of a shared prefix keeps the KV of
whichever token followed it first, which can cost acceptance and nothing else.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, cast

from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.model_runner import ForwardRequest, ModelRunner
from thinkgate.engine.modeling.base import DraftHead, Model
from thinkgate.engine.models.footprint import MtpFootprint
from thinkgate.engine.models.heads import load_head
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.base import DraftContext, DraftLoader, DraftSource, TargetOutput


class EagleDrafter(AutoregressiveDrafter):
    position_lag = 1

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

    def catch_up(self, outputs: list[TargetOutput], draft_length: int) -> bool:
        requests: dict[Sequence, ForwardRequest] = {}
        for sequence, start, num_tokens, hidden_index, num_samples in outputs:
            token_ids = sequence.tokens[start + 1 : start + num_tokens + 1]
            if states := range(hidden_index, hidden_index + len(token_ids) + num_samples):
                requests[sequence] = ForwardRequest(
                    sequence.req_index, start, token_ids, range(num_samples), states
                )
        if requests:
            used = outputs[-1].hidden_index + outputs[-1].num_tokens
            self._runner.hidden[:used] = cast(DraftHead, self._runner.model).project(
                self._target.hidden[:used]
            )
        self._launch_catch_up(
            requests, {each.sequence: each.num_samples for each in outputs if each.num_samples}
        )
        return True
