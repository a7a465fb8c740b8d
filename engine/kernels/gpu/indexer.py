"""The indexer of sparse attention. `reference/latents.py` defines the results.

A row of scores has room for the longest context, and only a token's complete entries are written and read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.attention_kernel import padded_size
from thinkgate.engine.kernels.gpu.elementwise import ordered_bits
from thinkgate.engine.kernels.gpu.fp8_cache import widened
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.gpu.latent_rows import as_operand, as_read, row_offsets
from thinkgate.engine.kernels.latent_types import PagedRows, TokenPlaces

_FEWEST_SPLITS = 8
"""Even a full batch may hold one token whose context is far the longest."""
_SCORES_AT_ONCE = 2048


def score_entries(gpu: Gpu, queries: Tensor, weights: Tensor, keys: PagedRows, places: TokenPlaces) -> Tensor:
    (tokens, heads, size), (paged, factor) = queries.shape, as_read(keys, gpu)
    at_once = 64 if queries.itemsize == 2 else 16
    chunks = max(triton.cdiv(keys.capacity, at_once), 1)
    scores = queries.new_empty(tokens, chunks * at_once, dtype=torch.float32)
    splits = min(max(4 * gpu.multiprocessors // tokens, _FEWEST_SPLITS), chunks)
    _score[(tokens, splits)](
        queries.contiguous(), weights, weights.stride(0), places.lengths, places.table_rows, places.skips,
        scores, scores.stride(0), factor, *paged, heads, padded_size(heads), size, padded_size(size), at_once,
    )  # fmt: skip
    return scores


@triton.jit
def skipped(words: tl.tensor, lengths: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Whether tokens with these words of `Batch.skips` skip these entries. A word's last bit is never set."""
    return (words >> tl.minimum((lengths - 2 - entries).to(tl.uint32), 63)) & 1 != 0


@triton.jit(do_not_specialize=["lengths", "table_rows", "skips", "block_table", "table_stride"])
def _score(
    queries: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor,
    lengths: tl.tensor, table_rows: tl.tensor, skips: tl.tensor,
    scores: tl.tensor, score_stride: tl.tensor, factor: tl.tensor,
    pages: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    stride: tl.tensor, BLOCK_SIZE: tl.constexpr, COLUMN_MASK: tl.constexpr, RATIO: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A token's splits take its chunks of KEYS entries in turn."""
    token, heads, columns = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, PADDED_HEADS),
        tl.arange(0, PADDED)[None, :],
    )
    length = tl.load(lengths + token)
    count = length // RATIO
    if tl.program_id(1) * KEYS >= count:
        return
    used = (heads < HEADS)[:, None] & (columns < SIZE)
    query = as_operand(tl.load(queries + (token * HEADS + heads[:, None]) * SIZE + columns, used, 0.0), pages)
    weight = tl.load(weights + token * weight_stride + heads, heads < HEADS, 0.0).to(tl.float32) * factor
    blocks = block_table + tl.load(table_rows + token).to(tl.int64) * table_stride
    for first in tl.range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS, num_stages=3):
        entries = first + tl.arange(0, KEYS)
        exists = entries < count
        rows = row_offsets(blocks, entries, exists, stride, BLOCK_SIZE, COLUMN_MASK, RATIO, SIZE)
        keys = widened(
            tl.load(pages + rows[:, None] + columns, exists[:, None] & (columns < SIZE), 0.0), query.dtype
        )
        products = tl.dot(keys, tl.trans(query), input_precision="ieee")
        found = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1)
        if skips is not None:
            found = tl.where(skipped(tl.load(skips + token), length, entries), float("-inf"), found)
        tl.store(scores + token * score_stride + entries, found, exists)


def select_entries(scores: Tensor, places: TokenPlaces, ratio: int, budget: int) -> Tensor:
    selected = scores.new_empty(len(scores), budget, dtype=torch.int32)
    _select[(len(scores),)](
        scores, scores.stride(0), places.lengths, selected,
        ratio, budget, triton.next_power_of_2(budget), _SCORES_AT_ONCE, num_warps=8, maxnreg=255,
    )  # fmt: skip
    return selected


@triton.jit(do_not_specialize=["lengths"])
def _select(
    scores: tl.tensor, score_stride: tl.tensor, lengths: tl.tensor, selected: tl.tensor,
    RATIO: tl.constexpr, BUDGET: tl.constexpr, PADDED: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    """A radix select: each of four passes finds one more byte of the lowest score that is taken."""
    token, digits = tl.program_id(0).to(tl.int64), tl.arange(0, 256)
    scores, selected = scores + token * score_stride, selected + token * BUDGET
    count = tl.load(lengths + token) // RATIO
    # `wanted` is the number still to be taken among those that begin with the bytes found so far.
    wanted, lowest = tl.minimum(count, BUDGET), 0
    for shift in tl.static_range(24, -8, -8):
        histogram = tl.zeros([256], tl.int32)
        for first in range(0, count, AT_ONCE):
            entries = first + tl.arange(0, AT_ONCE)
            keys, counted = ordered_bits(tl.load(scores + entries, entries < count, 0.0)), entries < count
            if shift < 24:
                counted &= (keys ^ lowest) >> (shift + 8) == 0
            # The top byte has a sign.
            histogram += tl.histogram((keys >> shift) + 128 * (shift == 24) & 255, 256, counted)
        digit = tl.max(tl.where(tl.cumsum(histogram, 0, reverse=True) >= wanted, digits, 0))
        wanted -= tl.sum(tl.where(digits > digit, histogram, 0))
        lowest |= (digit - 128 * (shift == 24)) << shift
    written = 0
    for first in range(0, count, AT_ONCE):
        entries = first + tl.arange(0, AT_ONCE)
        keys = ordered_bits(tl.load(scores + entries, entries < count, 0.0))
        ties = ((entries < count) & (keys == lowest)).to(tl.int32)
        taken = ((entries < count) & (keys > lowest)) | ((ties > 0) & (tl.cumsum(ties, 0) <= wanted))
        tl.store(selected + written + tl.cumsum(taken.to(tl.int32), 0) - 1, entries, taken)
        written, wanted = written + tl.sum(taken.to(tl.int32)), wanted - tl.sum(ties)
    rest = tl.arange(0, PADDED)
    tl.store(selected + rest, -1, (rest >= written) & (rest < BUDGET))
