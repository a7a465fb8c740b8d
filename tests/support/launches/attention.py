"""Attention and the elementwise kernels, at the sizes of Qwen3-8B, and with a head as large as Gemma's."""

from dataclasses import replace
from functools import partial

import torch

from tests.support.launches import blank, indices
from thinkgate.engine.kernels.gpu.attention import Operands, PagedAttention
from thinkgate.engine.kernels.gpu.attention_kernel import Rotation
from thinkgate.engine.kernels.types import (
    FP8_CODES,
    AttentionMetadata,
    AttentionParams,
    LayerCache,
    RMSNorm,
    RotaryEmbedding,
)

LAYERS = [
    (32, 8, 128, AttentionParams(0.1), True),
    (8, 4, 256, AttentionParams(0.1, 1024, 50.0, blank(8)), True),
    (32, 8, 128, AttentionParams(0.1, causal=False), False),  # A block drafter's.
    (32, 8, 128, AttentionParams(0.1), True, FP8_CODES),
]
"""Heads, KV heads, head size, how they attend, whether to trees, and the cache's dtype."""
GPT_OSS = [
    (
        64,
        8,
        64,
        AttentionParams(0.1, window, sinks=blank(64, dtype=torch.float32)),
        True,
        torch.bfloat16,
        True,
    )
    for window in (128, None)
]
"""For a thorough run. Its cache has a window group."""


def attention(kernels, tokens, heads, kv_heads, size, params, trees, stored=torch.bfloat16, grouped=False):
    req_indices = min(tokens, 256)
    rows = AttentionMetadata(
        indices(tokens),
        indices(req_indices + 1),
        indices(req_indices),
        indices(256, 512),
        16,
        blank(tokens, dtype=torch.int64) if trees else None,
    )
    if grouped:
        rows = replace(rows, block_gap=368, column_mask=255 if params.window else -1, window=params.window)
    cache = LayerCache(*blank(2, 2**19, kv_heads, size, dtype=stored))
    rope = RotaryEmbedding(blank(8192, size, dtype=torch.float32), *[RMSNorm(blank(size), 1e-6)] * 2)
    qkv = blank(tokens, heads + 2 * kv_heads, size)
    if not params.causal:  # A block drafter's context has no queries.
        kernels.rotate_and_store(
            blank(tokens, 2 * kv_heads, size), rope, rows.positions, indices(tokens), cache
        )
    plan = kernels.plan_attention(rows, heads, kv_heads)
    kernels.rotate_and_attend(qkv, rope, rows.positions, indices(tokens), cache, plan, params)
    if tokens == 1 and params.causal and plan.gpu.capability >= 90:
        operands = Operands(qkv, cache, plan, params, Rotation(rope, rows.positions, indices(tokens)), True)
        operation = PagedAttention.of(operands)
        operation.run(operation.candidates(plan.gpu, operation.band(tokens))[1], operands)


def launch(kernels, tokens, share):
    hidden = blank(tokens, 4096)
    kernels.add_norm(hidden, hidden, RMSNorm(blank(4096), 1e-6))
    kernels.silu_multiply(blank(tokens, 2 * 12288))
    for layer in LAYERS + GPT_OSS if share.step is None else LAYERS[share]:
        attention(kernels, tokens, *layer)
    # Qwen3.5-27B's gate, and its RoPE, which turns a part of each head.
    wide = partial(blank, dtype=torch.float32)
    kernels.sigmoid_multiply(blank(tokens, 6144), blank(tokens, 14336)[:, -6144:])
    rope = RotaryEmbedding(wide(8192, 64), *[RMSNorm(wide(256), 1e-6)] * 2)
    cache = LayerCache(blank(2**19, 4, 256), blank(2**19, 4, 256))
    kernels.rotate_and_store(blank(tokens, 32, 256), rope, indices(tokens), indices(tokens), cache)
