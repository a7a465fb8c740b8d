"""Log-probabilities, worked out after the sampler's graph from the logits that it saved, for those who ask."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import Download
from thinkgate.engine.protocol import Logprobs

_MIN_LOGPROB = -9999.0
_NUM_ALLOWED = 16


class SampleLogprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]
    allowed: list[tuple[int, float]]
    """The likeliest tokens under the sample's mask, with their probabilities, if an early exit needs them."""

    def report(self, alternatives: int) -> Logprobs:
        return Logprobs(self.chosen, self.top[:alternatives])


class LogprobBatch:
    def __init__(
        self, logits: Tensor, chosen: Tensor, alternatives: int, masks: Tensor | None, platform: Platform
    ) -> None:
        """`logits` is [samples, vocabulary], `chosen` is [samples], and `masks` is [samples, words]."""
        values = logits.log_softmax(-1).nan_to_num_(_MIN_LOGPROB).clamp_(min=_MIN_LOGPROB)
        top = values.topk(min(alternatives, values.shape[1]))
        parts = [values.gather(1, chosen.long()[:, None]), top.indices, top.values]
        if masks is not None:
            bits = masks[:, :, None] >> torch.arange(32, dtype=masks.dtype, device=masks.device) & 1
            forbidden = bits.flatten(1)[:, : values.shape[1]] == 0
            allowed = values.masked_fill_(forbidden, -torch.inf).softmax(-1).topk(_NUM_ALLOWED)
            parts += [allowed.indices, allowed.values]
        self._parts = [Download(part, platform) for part in parts]

    def wait(self) -> list[SampleLogprobs]:
        return [
            SampleLogprobs(chosen, list(zip(ids, values, strict=True)), list(zip(*allowed, strict=True)))
            for (chosen,), ids, values, *allowed in zip(*(part.wait() for part in self._parts), strict=True)
        ]
