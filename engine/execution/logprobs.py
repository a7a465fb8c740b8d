"""Log-probabilities, worked out after the sampler's graph from the logits that it saved, for those who ask."""

from __future__ import annotations

from torch import Tensor

from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import Download
from thinkgate.engine.protocol import Logprobs

_MIN_LOGPROB = -9999.0


class LogprobBatch:
    def __init__(self, logits: Tensor, chosen: Tensor, alternatives: int, platform: Platform) -> None:
        """`logits` is [samples, vocabulary], and `chosen` is [samples]."""
        values = logits.log_softmax(-1).nan_to_num_(_MIN_LOGPROB).clamp_(min=_MIN_LOGPROB)
        top = values.topk(min(alternatives, values.shape[1]))
        parts = values.gather(1, chosen.long()[:, None]), top.indices, top.values
        self._parts = [Download(part, platform) for part in parts]

    def wait(self) -> list[Logprobs]:
        return [
            Logprobs(chosen, list(zip(ids, values, strict=True)))
            for (chosen,), ids, values in zip(*(part.wait().tolist() for part in self._parts), strict=True)
        ]
