"""Decides whether the cache has a window group, and counts the blocks that a sequence then needs.

Both groups take their blocks from one pool, so their blocks should have the same bytes. The groups therefore differ in
how many tokens a block holds: with five windowed layers to each full one, a full block holds five times as many.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace

from thinkgate.engine.execution.buffers import BufferLimits
from thinkgate.engine.kernels.types import MAX_SKIPS
from thinkgate.engine.modeling.base import ModelTraits
from thinkgate.engine.modeling.cache_spec import CacheSpec, WindowLayout, block_bytes, group_bytes

_MAX_GROWTH = 8  # Times `--block-size`. A full block is also the step of the prefix cache.
_LARGEST_GROWN_BLOCK = 128  # Tokens. Every sequence holds window blocks for a few full blocks.
_GOOD_FILL, _LEAST_FILL = 0.9, 0.5
"""The share of a block that the smaller group fills. Short sequences pay for the rest."""
_REWOUND_TOKENS = 32
"""Kept beyond the window, so that its blocks outlast the closing of a thought, to which a reply may return."""


def with_window_group(limits: BufferLimits, models: Sequence[ModelTraits]) -> BufferLimits:
    """The first model is the target. A drafter may have to catch up on any token, so it keeps all of them."""
    specs = models[0].cache_specs
    if not (window := max((spec.window or 0 for spec in specs), default=0)):
        return limits
    largest = max(min(_MAX_GROWTH * limits.block_size, _LARGEST_GROWN_BLOCK), limits.block_size)
    sizes = range(limits.block_size, largest + 1, limits.block_size)
    pairs = [(full, small) for full in sizes for small in range(full, 0, -1) if full % small == 0]
    full, small = max(pairs, key=lambda pair: min(_fill(specs, *pair), _GOOD_FILL))
    # In a tree, the kernels read as far again as a token can skip.
    reach = window - 1 + MAX_SKIPS * (limits.tree_rows > 0)
    ahead = limits.prefill_tokens + 1 + 2 * (limits.window_size + limits.max_nodes)
    windows = WindowLayout(small, 1, reach, reach + _REWOUND_TOKENS, ahead)
    columns = _most_held(full, windows) * (full // small)
    grouped = replace(
        limits, block_size=full, windows=replace(windows, columns=1 << (columns - 1).bit_length())
    )
    before, after = (
        blocks_for(each, limits.max_model_len) * pool_block_bytes(each, models) for each in (limits, grouped)
    )
    return grouped if after < before and _fill(specs, full, small) >= _LEAST_FILL else limits


def pool_block_bytes(limits: BufferLimits, models: Sequence[ModelTraits]) -> int:
    """Of one block, in the target and the drafter together."""
    total, small = 0, limits.windows.block_size if limits.windows else None
    for traits in models:
        if traits.cache_specs:
            total += block_bytes(
                traits.cache_specs, limits.block_size, small if traits is models[0] else None
            )
        else:
            total += limits.block_size * traits.kv_bytes_per_token
    return max(total, limits.block_size)


def blocks_for(limits: BufferLimits, tokens: int) -> int:
    """The most blocks that a sequence of this length ever owns."""
    full = -(-tokens // limits.block_size)
    if not (windows := limits.windows):
        return full
    return full + min(full, _most_held(limits.block_size, windows)) * (
        limits.block_size // windows.block_size
    )


def tokens_in(limits: BufferLimits, blocks: int) -> int:
    """The longest sequence that so many blocks serve."""
    if windows := limits.windows:
        each = limits.block_size // windows.block_size
        blocks = max(blocks // (1 + each), blocks - each * _most_held(limits.block_size, windows))
    return blocks * limits.block_size


def addressable_blocks(limits: BufferLimits, target: ModelTraits) -> int:
    """Slots are 32-bit numbers, and with a window group they count through the gaps between blocks too."""
    heads = [spec.shape[1] * spec.dtype.itemsize for spec in target.cache_specs if spec.by_head]
    if not (limits.windows and heads):
        return sys.maxsize
    return 2**31 * min(heads) // pool_block_bytes(limits, [target]) - 1


def _most_held(block_size: int, windows: WindowLayout) -> int:
    """For how many full blocks a sequence can hold window blocks at once."""
    return -(-windows.behind // block_size) + -(-windows.ahead // block_size) + 1


def _fill(specs: Sequence[CacheSpec], full: int, small: int) -> float:
    sizes = group_bytes(specs, full, False), group_bytes(specs, small, True)
    return min(sizes) / max(sizes)
