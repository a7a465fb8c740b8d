"""Drafts with a smaller model that has the target's tokenizer.

It shares the target's block table and has a computed length of its own. At draft length 0 it rests, prompts
included, and it works off the backlog in chunks once it is wanted again.
"""

from __future__ import annotations

from dataclasses import replace

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.model_runner import ForwardRequest
from thinkgate.engine.models.footprint import Footprint
from thinkgate.engine.models.loader import load_model
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.base import DraftContext, DraftLoader, DraftSource, TargetOutput


class ModelDrafter(AutoregressiveDrafter):
    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._scheduler = context.scheduler

    @classmethod
    def prepare(cls, source: DraftSource) -> DraftLoader:
        checkpoint = Checkpoint.find(
            str(source.speculative.model),
            source.speculative.revision,
            download_dir=source.config.download_dir,
        )
        if not checkpoint.shares_tokenizer(source.target):
            raise StartupError(
                f"The draft {checkpoint.name!r} has another tokenizer than {source.target.name!r}; choose a draft "
                'from the same family, or {"method": "ngram"}.'
            )
        options = replace(source.options, implementation="auto", quantization=source.speculative.quantization)
        footprint = Footprint(checkpoint, options)
        sizes = footprint.weight_bytes(options.quantization), footprint.kv_bytes_per_token
        return DraftLoader(lambda target: load_model(checkpoint, options), *sizes)

    def catch_up(self, outputs: list[TargetOutput], draft_length: int) -> bool:
        budget = self._buffers.limits.prefill_tokens
        requests: dict[Sequence, ForwardRequest] = {}
        num_samples: dict[Sequence, int] = {}
        for sequence, start, num_tokens, _, sampled in outputs if draft_length else ():
            first = sequence.num_draft_computed_tokens
            backlog = sequence.tokens[first : min(start + num_tokens, first + budget)]
            if backlog:
                budget -= len(backlog)
                self._scheduler.advance_draft(sequence, first + len(backlog))
            if sampled and sequence.num_draft_computed_tokens == len(sequence.tokens):
                num_samples[sequence] = sampled
                requests[sequence] = ForwardRequest(sequence.req_index, first, backlog, range(sampled))
            elif backlog:
                requests[sequence] = ForwardRequest(sequence.req_index, first, backlog)
        self._launch_catch_up(requests, num_samples)
        return budget == self._buffers.limits.prefill_tokens

    def observe(self, committed: dict[Sequence, int]) -> None:
        super().observe(committed)
        for sequence in committed.keys() & self._caught_up:
            self._scheduler.advance_draft(sequence, len(sequence.tokens))
