"""Drafts with an MTP or EAGLE-3 head, which reads the target's hidden states.

The head runs at the target's own positions, each paired with the token that follows it. Those states exist for
one step only, so a head keeps up even at draft length 0. The last position of a shared prefix keeps the KV of
whichever token followed it first, which can cost acceptance and nothing else.
"""

from __future__ import annotations

from typing import cast

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.execution.model_runner import ForwardRequest, ModelRunner
from thinkgate.engine.execution.sampler import Sampler
from thinkgate.engine.models.base import DraftHead
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.base import TargetOutput


class EagleDrafter(AutoregressiveDrafter):
    lag = 1

    def __init__(
        self,
        config: SpeculativeConfig,
        runner: ModelRunner,
        sampler: Sampler,
        buffers: DeviceBuffers,
        target: ModelRunner,
    ) -> None:
        super().__init__(config, runner, sampler, buffers)
        self._target = target

    def catch_up(self, rows: list[TargetOutput], length: int) -> bool:
        launched: dict[Sequence, ForwardRequest] = {}
        for sequence, start, count, line, samples in rows:
            tokens = sequence.tokens[start + 1 : start + count + 1]
            tokens += self._buffers.samples.references(sequence.req_index, 0, samples)
            if tokens:
                launched[sequence] = ForwardRequest(
                    sequence.req_index, start, tokens, range(line, line + len(tokens))
                )
        if launched:
            used = rows[-1].line + rows[-1].length
            self._runner.hidden[:used] = cast(DraftHead, self._runner.model).project(
                self._target.hidden[:used]
            )
        self._launch(launched, {row.sequence: row.sampled for row in rows if row.sampled})
        return True
