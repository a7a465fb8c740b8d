"""Latent attention, its compressor and its indexer, in torch. These define what the Triton kernels compute.

Only entries that a token can see are ever read: the rest of the cache may hold anything, NaN included.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.latent_types import LatentKeys, PagedRows, RowSteps, TokenPlaces
from thinkgate.engine.kernels.reference.cache import decoded, encoded
from thinkgate.engine.kernels.types import MAX_SKIPS

_RUN_TOKENS = 64
"""A request's tokens are scored so many at a time, which bounds the scratch memory."""


def rotate_rows(values: Tensor, steps: RowSteps, places: TokenPlaces) -> Tensor:
    """[tokens, heads, size] to the same shape."""
    return _rotated(values, steps, places.rope_positions).to(values.dtype)


def store_rows(values: Tensor, steps: RowSteps, places: TokenPlaces, target: PagedRows) -> None:
    """Of [tokens, size], store the rows of the tokens that complete an entry. It turns as its first token does."""
    (tokens,) = torch.where((places.lengths > 0) & (places.lengths % target.ratio == 0))
    rows = _rotated(values[tokens, None], steps, places.rope_positions[tokens] + 1 - target.ratio)[:, 0]
    entries = places.lengths[tokens] // target.ratio - 1
    target.pages[_locate(target, places.table_rows[tokens], entries)] = encoded(
        rows, target.pages.dtype, target.scale
    )


def pool_entries(inputs: PagedRows, biases: Tensor, size: int, places: TokenPlaces) -> Tensor:
    """[tokens, size]: the entry that each token completes, or zeros.

    A token's row of `inputs` is its values and then their gates, and `biases` is [ratio, width of either]. An entry
    is the mean of its tokens' values under a softmax of their biased gates, column by column. If the width is twice
    `size`, it takes the second halves of its own tokens, and the first halves of the previous entry's.
    """
    ratio, halves = len(biases), biases.shape[1] // size
    (tokens,) = torch.where((places.lengths > 0) & (places.lengths % ratio == 0))
    span = torch.arange(halves * ratio, device=tokens.device)
    positions = places.lengths[tokens, None] - len(span) + span
    rows = _read(inputs, places.table_rows[tokens, None], positions.clamp_min(0)).unflatten(
        2, (2, halves, size)
    )
    values, gates = (part[:, span, span // ratio] for part in rows.unbind(2))
    gates = gates + biases.unflatten(1, (halves, size))[span % ratio, span // ratio]
    shares = gates.masked_fill(positions[..., None] < 0, -torch.inf).softmax(1)
    output = inputs.pages.new_zeros(len(places.lengths), size)
    output[tokens] = (values * shares).sum(1).to(output.dtype)
    return output


def score_entries(queries: Tensor, weights: Tensor, keys: PagedRows, places: TokenPlaces) -> Tensor:
    """[tokens, entries or more] in float32: over the heads, the sum of weight * ReLU(query . key).

    `queries` is [tokens, heads, size] and `weights` is [tokens, heads]. A skipped entry scores -inf, and one that is
    not yet complete has no defined score: here it is NaN.
    """
    counts = places.lengths // keys.ratio
    scores = queries.new_full((len(queries), max(int(counts.max()), 1)), torch.nan, dtype=torch.float32)
    for tokens, table_row, _, longest in _runs(places):
        entries = torch.arange(longest // keys.ratio, device=queries.device)
        products = (queries[tokens].float() @ _read(keys, table_row, entries).T).relu()
        found = (weights[tokens, None].float() @ products)[:, 0]
        found = found.masked_fill(_skipped(places, tokens, entries), -torch.inf)
        scores[tokens, : len(entries)] = found.masked_fill(entries >= counts[tokens, None], torch.nan)
    return scores


def select_entries(scores: Tensor, places: TokenPlaces, ratio: int, budget: int) -> Tensor:
    """[tokens, budget] in int32: each token's best complete entries, in their order, and then -1.

    A tie goes to the earlier entry.
    """
    counts, width = places.lengths[:, None] // ratio, scores.shape[1]
    unseen = torch.arange(width, device=scores.device) >= counts
    best = scores.masked_fill(unseen, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :budget]
    best = best.sort(1).values.int()
    return functional.pad(best.masked_fill(best >= counts, -1), (0, budget - best.shape[1]), value=-1)


def attend_latents(
    queries: Tensor, rotary_queries: Tensor | None, keys: LatentKeys, places: TokenPlaces,
    scale: float, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """[tokens, heads, value size] to the same shape. Padding tokens get zeros.

    `rotary_queries` is the rest of each query, for keys that are longer than their values. `sinks` is [heads]: the
    score of one more key, whose value is zero.
    """
    output = queries.new_zeros(queries.shape)
    whole = queries if rotary_queries is None else torch.cat([queries, rotary_queries], 2)
    for tokens, table_row, shortest, longest in _runs(places):
        rows, hidden, lengths = [], [], places.lengths[tokens, None]
        if keys.recent:
            positions = torch.arange(max(shortest - keys.window, 0), longest, device=queries.device)
            rows.append(_read(keys.recent, table_row, positions))
            hidden.append((positions >= lengths) | (positions < lengths - keys.window))
        if keys.entries:
            entries = torch.arange(longest // keys.entries.ratio, device=queries.device)
            unseen = (entries >= lengths // keys.entries.ratio) | _skipped(places, tokens, entries)
            if keys.selected is not None:
                # The last column takes the selections of -1.
                unselected = unseen.new_ones(len(unseen), len(entries) + 1)
                unselected[
                    torch.arange(len(unseen), device=unseen.device)[:, None], keys.selected[tokens]
                ] = False
                unseen |= unselected[:, :-1]
                entries, unseen = entries[~unseen.all(0)], unseen[:, ~unseen.all(0)]
            rows.append(_read(keys.entries, table_row, entries))
            hidden.append(unseen)
        seen = torch.cat(rows)
        scores = (whole[tokens].float() @ seen.T * scale).masked_fill(
            torch.cat(hidden, 1)[:, None], -torch.inf
        )
        total = scores.logsumexp(2, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks[:, None])
        output[tokens] = ((scores - total).exp() @ seen[:, : queries.shape[2]]).to(output.dtype)
    return output


def _rotated(values: Tensor, steps: RowSteps, positions: Tensor) -> Tensor:
    """In float32."""
    wide = values.to(torch.float32, copy=True)
    if size := steps.norm_size:
        if steps.biases is None:
            wide[..., :size] = functional.rms_norm(wide[..., :size], [size], steps.gains, steps.epsilon)
        else:
            wide[..., :size] = functional.layer_norm(
                wide[..., :size], [size], steps.gains, steps.biases, steps.epsilon
            )
    if steps.table is not None:
        cos, sin = steps.table[positions.clamp(0, len(steps.table) - 1), None].chunk(2, -1)
        sin, pairs = -sin if steps.inverse else sin, wide[..., -steps.table.shape[1] :].unflatten(2, (-1, 2))
        even, odd = pairs.unbind(3)
        pairs.copy_(torch.stack([even * cos - odd * sin, odd * cos + even * sin], 3))
    return wide


def _runs(places: TokenPlaces) -> Iterator[tuple[slice, int, int, int]]:
    """Runs of one request's tokens, each with its request index, and its first and last length."""
    lengths, start = places.lengths.tolist(), 0
    for table_row, own in groupby(places.table_rows.tolist()[: len(lengths) - lengths.count(0)]):
        end = start + len(list(own))
        for first in range(start, end, _RUN_TOKENS):
            stop = min(first + _RUN_TOKENS, end)
            yield slice(first, stop), table_row, lengths[first], lengths[stop - 1]
        start = end


def _skipped(places: TokenPlaces, tokens: slice, entries: Tensor) -> Tensor:
    """[tokens, entries], or what broadcasts to it. Only a model whose entries are single tokens takes trees."""
    if places.skips is None:
        return torch.zeros_like(entries, dtype=torch.bool)
    bits = places.lengths[tokens, None] - 2 - entries
    return (bits >= 0) & (places.skips[tokens, None] >> bits.clamp(0, MAX_SKIPS) & 1).bool()


def _locate(rows: PagedRows, table_rows: Tensor | int, entries: Tensor) -> tuple[Tensor, Tensor]:
    last = (entries + 1) * rows.ratio - 1
    blocks = rows.block_table[table_rows, last // rows.block_size & rows.column_mask]
    return blocks, last % rows.block_size // rows.ratio


def _read(rows: PagedRows, table_rows: Tensor | int, entries: Tensor) -> Tensor:
    """In float32."""
    return decoded(rows.pages[_locate(rows, table_rows, entries)], rows.scale).float()
