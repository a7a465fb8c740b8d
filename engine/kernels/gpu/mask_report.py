"""The part of the sampler's two launches that fills a `MaskReport`.

The first launch leaves four parts for each chunk of a masked row: the log of the allowed tokens' mass, that of
the forbidden tokens' mass, the largest logit, and its id. The second joins them.
"""

import triton
import triton.language as tl

from thinkgate.engine.kernels.gpu.logit_rows import CHUNK, GROUP, INFINITY

REPORT_PARTS = tl.constexpr(4)
_NO_ID = tl.constexpr(2**24)
"""Ids are stored as float32, which is exact up to here."""


@triton.jit
def report_chunk(
    parts: tl.tensor, index: tl.tensor, chunk: tl.tensor, ids: tl.tensor, values: tl.tensor, allowed: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    own = parts + index * (REPORT_PARTS * CHUNKS) + chunk
    values = tl.where(values == values, values, -INFINITY)
    best = tl.max(values)
    tl.store(own, _log_mass(tl.where(allowed, values, -INFINITY)))
    tl.store(own + CHUNKS, _log_mass(tl.where(allowed, -INFINITY, values)))
    tl.store(own + 2 * CHUNKS, best)
    tl.store(own + 3 * CHUNKS, tl.min(tl.where(values == best, ids, _NO_ID)).to(tl.float32))


@triton.jit
def finish_report(
    parts: tl.tensor, index: tl.tensor, is_masked: tl.tensor, vocab_size: tl.tensor,
    allowed_logprobs: tl.tensor, unmasked_ids: tl.tensor, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    logprob, token = 0.0, 0
    if is_masked:
        chunks = tl.arange(0, CHUNKS)
        own, real = parts + index * (REPORT_PARTS * CHUNKS) + chunks, chunks * (CHUNK * GROUP) < vocab_size
        allowed = _log_mass(tl.load(own, real, -INFINITY))
        forbidden = _log_mass(tl.load(own + CHUNKS, real, -INFINITY))
        logprob = tl.minimum(allowed - forbidden, 0.0) - tl.log(1 + tl.exp(-tl.abs(allowed - forbidden)))
        maxima = tl.load(own + 2 * CHUNKS, real, -INFINITY)
        token = tl.min(
            tl.where(maxima == tl.max(maxima), tl.load(own + 3 * CHUNKS, real, _NO_ID), _NO_ID)
        ).to(tl.int32)
    tl.store(allowed_logprobs + index, logprob)
    tl.store(unmasked_ids + index, token)


@triton.jit
def _log_mass(values: tl.tensor) -> tl.tensor:
    """Returns the log of the sum of the exponentials, which is -inf if every value is."""
    best = tl.max(values)
    return best + tl.log(tl.maximum(tl.sum(tl.exp(values - tl.where(best > -INFINITY, best, 0.0))), 1.0))
