"""The C sampler behind the signatures of `reference/sampling.py`. It reads the logits in their own type."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from thinkgate.engine.kernels.cpu import abi
from thinkgate.engine.kernels.cpu.ops import Arguments
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata
from thinkgate.engine.kernels.reference.sampling import SamplingMetadata, vocab_size_of


@dataclass(frozen=True)
class Sampling:
    backend: abi.Backend

    def sample(self, logits: Tensor, rows: SamplingMetadata) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int32)
        results = abi.Samples(ids=tokens.data_ptr(), width=1)
        if rows.report:
            results.allowed_logprobs = rows.report.allowed_logprobs.data_ptr()
            results.unmasked_ids = rows.report.unmasked_ids.data_ptr()
        self._run(logits, rows, results)
        return tokens

    def rank(self, logits: Tensor, rows: SamplingMetadata, width: int) -> tuple[Tensor, Tensor]:
        ids = torch.empty(len(logits), width, dtype=torch.int32)
        chances = torch.empty(len(logits), width, dtype=torch.float32)
        self._run(logits, rows, abi.Samples(ids=ids.data_ptr(), chances=chances.data_ptr(), width=width))
        return ids, chances

    def _run(self, logits: Tensor, rows: SamplingMetadata, results: abi.Samples) -> None:
        arguments, logits = Arguments(), logits if logits.stride(1) == 1 else logits.contiguous()
        source = abi.Logits(
            logits.data_ptr(),
            logits.stride(0),
            abi.FORMATS[logits.dtype],
            len(logits),
            vocab_size_of(logits, rows),
        )
        integers = rows.key_low, rows.key_high, rows.positions, rows.top_k, rows.mask_indices
        settings = abi.SamplingRows(
            *map(arguments.ints, integers),
            *map(arguments.floats, (rows.temperature, rows.top_p, rows.min_p)),
            masks=arguments.ints(rows.masks),
            mask_words=rows.masks.shape[1],
        )
        penalties = _penalties(rows.penalties, arguments) if rows.penalties else None
        abi.check(self.backend.sample(source, settings, penalties, results))


def _penalties(rows: PenaltyMetadata, arguments: Arguments) -> abi.Penalties:
    return abi.Penalties(
        *map(arguments.ints, (rows.table_indices, rows.raw_indices, rows.drafts)),
        *map(arguments.floats, (rows.repetition, rows.presence, rows.frequency)),
        counts=rows.counts.data_ptr(),
        biases=rows.biases.data_ptr(),
        raw=rows.raw.data_ptr(),
        max_drafts=len(rows.drafts),
        vocab_size=rows.counts.shape[1],
    )
