"""The part of the sampler's second launch that ranks a drafter's candidates. `reference/sampling.py` defines it."""

import triton
import triton.language as tl

from thinkgate.engine.kernels.gpu.logit_rows import (
    CHUNK,
    INFINITY,
    gumbel_noise,
    noisy_scores,
    read,
    read_listed,
)
from thinkgate.engine.kernels.reference.sampling import MAX_WIDTH, NOISE_SHARE, UNLISTED_WEIGHT

WIDTH = tl.constexpr(MAX_WIDTH)
_NOISE_SHARE = tl.constexpr(NOISE_SHARE)
_UNLISTED_WEIGHT = tl.constexpr(UNLISTED_WEIGHT)
_LAST_ID = tl.constexpr(2**31 - 1)
_KEY_LIMIT = tl.constexpr(2**63 - 1)


@triton.jit
def best_candidates(
    row: tl.tuple, listing: tl.tuple, lowest: tl.tensor, temperature: tl.tensor, keys: tl.tuple
) -> tl.tensor:
    """Returns the 8 ids with the best noisy scores among the listed logits from `lowest` up, padded with -1."""
    slots, kept = tl.arange(0, WIDTH), tl.full([WIDTH], -_KEY_LIMIT, tl.int64)
    for first in range(0, listing[1], CHUNK):
        ids, values = read_listed(row, listing, first)
        fresh = _order_keys(noisy_scores(values, ids, temperature, keys), ids)
        fresh = tl.where((values >= lowest) & (values > -INFINITY), fresh, -_KEY_LIMIT)
        earlier, bar = kept, tl.full([], _KEY_LIMIT, tl.int64)
        for slot in range(WIDTH):
            bar = tl.maximum(_largest_below(fresh, bar), _largest_below(earlier, bar))
            kept = tl.where(slots == slot, bar, kept)
    return tl.where(kept > -_KEY_LIMIT, ~kept.to(tl.int32) & _LAST_ID, -1)


@triton.jit
def store_ranking(
    results: tl.tuple, row: tl.tuple, token: tl.tensor, ids: tl.tensor, temperature: tl.tensor, keys: tl.tuple
) -> None:
    """Stores the sampled `token`, then the other candidates in `ids` by their chances."""
    tokens, chances, width = results
    slots = tl.arange(0, WIDTH)
    ids = tl.where((slots == WIDTH - 1) & (tl.max((ids == token).to(tl.int32)) == 0), token, ids)
    scores = read(row, ids, ids >= 0) + temperature * _NOISE_SHARE * gumbel_noise(ids, keys)
    weights = tl.exp(scores - tl.max(scores))
    estimates = weights / (tl.sum(weights) + tl.min(weights) * _UNLISTED_WEIGHT)
    estimates = tl.where(estimates > 0, estimates, 0.0)  # A padding row may hold NaN.
    estimates = tl.minimum(estimates, tl.max(tl.where(ids == token, estimates, 0.0)))
    order = tl.where(ids >= 0, _order_keys(scores, ids), slots.to(tl.int64) - _KEY_LIMIT)
    order = tl.where(ids == token, _KEY_LIMIT, order)
    places = tl.sum((order[None, :] > order[:, None]).to(tl.int32), 1)
    tl.store(tokens + places, tl.where(ids >= 0, ids, token), places < width)
    tl.store(chances + places, estimates, places < width)


@triton.jit
def _order_keys(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Returns distinct int64 keys, which are larger for a larger score and, among equal scores, for a smaller id."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered.to(tl.int64) << 31) | (~ids & _LAST_ID).to(tl.int64)


@triton.jit
def _largest_below(keys: tl.tensor, bar: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(keys < bar, keys, -_KEY_LIMIT))
