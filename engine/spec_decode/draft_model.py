"""Drafts with a smaller model that has the target's tokenizer.

It shares the target's block table and has a computed length of its own. At draft length 0 it rests, prompts
included, and it works off the backlog in chunks once it is wanted again.
"""

from __future__ import annotations

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.execution.model_runner import ForwardRequest, ModelRunner
from thinkgate.engine.execution.sampler import Sampler
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.base import TargetOutput


class ModelDrafter(AutoregressiveDrafter):
    def __init__(
        self,
        config: SpeculativeConfig,
        runner: ModelRunner,
        sampler: Sampler,
        buffers: DeviceBuffers,
        scheduler: Scheduler,
    ) -> None:
        super().__init__(config, runner, sampler, buffers)
        self._scheduler = scheduler

    def catch_up(self, rows: list[TargetOutput], length: int) -> bool:
        budget = self._buffers.limits.prefill_tokens
        launched: dict[Sequence, ForwardRequest] = {}
        sampled: dict[Sequence, int] = {}
        for sequence, start, count, _, samples in rows if length else ():
            first = sequence.num_draft_computed_tokens
            tokens = sequence.tokens[first : min(start + count, first + budget)]
            if tokens:
                budget -= len(tokens)
                self._scheduler.advance_draft(sequence, first + len(tokens))
            if samples and sequence.num_draft_computed_tokens == len(sequence.tokens):
                tokens += self._buffers.samples.references(sequence.req_index, 0, samples)
                sampled[sequence] = samples
            if tokens:
                launched[sequence] = ForwardRequest(sequence.req_index, first, tokens)
        self._launch(launched, sampled)
        return budget == self._buffers.limits.prefill_tokens

    def propose(self, committed: dict[Sequence, int], length: int) -> None:
        for sequence in committed.keys() & self._first_lines:
            self._scheduler.advance_draft(sequence, len(sequence.tokens))
        super().propose(committed, length)
