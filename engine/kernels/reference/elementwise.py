"""The small steps of a decoder layer, in torch. These define what the Triton and C kernels compute."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.reference.cache import store
from thinkgate.engine.kernels.types import SWIGLU, Activation, LayerCache, RMSNorm, RotaryEmbedding


def add_norm(update: Tensor, residual: Tensor | None, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    """Add [tokens, hidden size] to the residual stream. Returns the new stream normed, and as it is."""
    stream = update if residual is None else update + residual
    return _normed(stream, norm), stream


def rotate_and_store(
    qkv: Tensor, rope: RotaryEmbedding, positions: Tensor, slot_mapping: Tensor, cache: LayerCache
) -> Tensor:
    """Store the keys and values of [tokens, heads + 2 * KV heads, head size], and return its queries."""
    kv_heads = cache.keys.shape[1]
    turning, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
    if rope.query_norm and rope.key_norm:
        queries = _normed(turning[:, :-kv_heads], rope.query_norm)
        turning = torch.cat([queries, _normed(turning[:, -kv_heads:], rope.key_norm)], 1)
    cos, sin = rope.table[positions.clamp_max(len(rope.table) - 1), None].chunk(2, -1)
    (low, high), rest = turning[..., : 2 * cos.shape[-1]].chunk(2, -1), turning[..., 2 * cos.shape[-1] :]
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)
    store(cache, slot_mapping, turned[:, -kv_heads:], values)
    return turned[:, :-kv_heads].to(qkv.dtype)


def silu_multiply(gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    """[tokens, 2 * intermediate size] to [tokens, intermediate size]."""
    gate, up = gate_up.chunk(2, -1)
    if activation == SWIGLU:
        return functional.silu(gate) * up
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (activation.alpha * gate).sigmoid() * (up + activation.up_offset)


def sigmoid_multiply(values: Tensor, gates: Tensor) -> Tensor:
    """[tokens, size], with a gate for each value or one for each token."""
    return values * gates.sigmoid()


def _normed(values: Tensor, norm: RMSNorm) -> Tensor:
    wide = values.to(torch.promote_types(values.dtype, norm.weight.dtype))
    return functional.rms_norm(wide, values.shape[-1:], norm.weight, norm.epsilon).to(values.dtype)
