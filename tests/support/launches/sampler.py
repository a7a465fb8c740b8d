"""The sampler, at the size of Qwen3's vocabulary. Its tiles are the same on any GPU."""

import torch

from tests.support.launches import blank, indices
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata
from thinkgate.engine.kernels.reference.sampling import MaskReport, SamplingMetadata


def launch(kernels, tokens, share):
    if share.start:
        return
    integers, floats, table = (
        indices(tokens),
        blank(tokens, dtype=torch.float32),
        blank(64, 151936, dtype=torch.float32),
    )
    penalties = PenaltyMetadata(
        integers, indices(14, tokens), *[floats] * 3, table.short(), table, integers, table
    )
    logits, masks = blank(tokens, 151936), indices(tokens, 4748)
    rows = SamplingMetadata(*[integers] * 5, *[floats] * 3, masks, penalties, MaskReport(floats, integers))
    kernels.sample(logits, rows)
    kernels.rank(logits, rows, min(tokens, 8))
