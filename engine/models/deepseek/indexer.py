"""The indexer of V3.2 and V4, which picks the entries that each token attends to. Every rank runs all of it."""

from __future__ import annotations

import torch
from torch import Tensor

from thinkgate.engine.kernels.latent_types import PagedRows, RowSteps
from thinkgate.engine.layers.latent_cache import LatentView

_SCORES_AT_ONCE = 1 << 26
"""Each token has a row of scores as long as the longest context, so a prompt is scored a part at a time."""
_ALIGNED_TOKENS = 16


def select(
    queries: Tensor, weights: Tensor, keys: PagedRows, table: Tensor, budget: int, cache: LatentView
) -> Tensor:
    """[tokens, heads * size] and [tokens, heads] to [tokens, budget]. `table` is the queries' rotary table.

    The model's constant factors on the scores are left out, as they change no rank.
    """
    kernels, places = cache.kernels, cache.places
    queries = kernels.rotate_rows(queries.unflatten(1, (weights.shape[1], -1)), RowSteps(table=table), places)
    step = max(_SCORES_AT_ONCE // max(keys.capacity, 1) // _ALIGNED_TOKENS, 1) * _ALIGNED_TOKENS

    def select_for(tokens: slice) -> Tensor:
        own = places.part(tokens)
        scores = kernels.score_entries(queries[tokens], weights[tokens], keys, own)
        return kernels.select_entries(scores, own, keys.ratio, budget)

    parts = [select_for(slice(first, first + step)) for first in range(0, len(queries), step)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
