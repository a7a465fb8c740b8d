"""Paged attention in torch. This defines what the Triton and C kernels compute.

Requests of like shape are attended to in one call, so the Python work in a layer does not grow with the batch.
Only slots that a request has written are ever read: the rest of the cache may hold anything, NaN included.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from thinkgate.engine.kernels.reference.cache import load
from thinkgate.engine.kernels.reference.elementwise import rotate_and_store
from thinkgate.engine.kernels.types import (
    MAX_SKIPS,
    AttentionMetadata,
    AttentionParams,
    LayerCache,
    RotaryEmbedding,
)

_SHORT_CONTEXT = 256
"""Contexts up to this long are padded to each other; longer ones only within a factor of two."""
_MAX_QUERIES = 256
"""A longer request is cut into runs, which bounds the size of a mask and skips most of what it would hide."""
_GROUP_SCORES = 1 << 21
"""Runs are attended to together only up to so many pairs of a query and a key, which bounds the scratch memory."""
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN, which torch prefers on some GPUs. It compiles for each new shape, and a start meets dozens."""


@dataclass(frozen=True)
class _Run:
    first_token: int
    req_index: int
    context: int
    """The position after its last token."""
    request_context: int
    """The same for its whole request."""


@dataclass(frozen=True)
class _Group:
    """Runs with the same number of queries, and the keys that they see under one window."""

    tokens: Tensor
    """[runs, queries]"""
    slot_mapping: Tensor
    """[runs * keys]"""
    mask: Tensor
    """[runs, 1, queries * heads for each KV head, keys]: 0 or -inf."""


@dataclass(frozen=True)
class Plan:
    metadata: AttentionMetadata
    runs: list[tuple[int, list[_Run]]]
    """Runs with contexts of like length, and the number of queries that each has."""
    groups: dict[tuple[int | None, bool], list[_Group]] = field(default_factory=dict)
    """By window and causality, filled in by the first layer that has them."""


def plan_attention(metadata: AttentionMetadata, heads: int, kv_heads: int) -> Plan:
    """The work that all the layers of one forward share."""
    starts, positions = metadata.query_start_loc.tolist(), metadata.positions.tolist()
    runs = defaultdict(list)
    for start, end, req_index in zip(starts, starts[1:], metadata.req_indices.tolist(), strict=False):
        for first in range(start, end, _MAX_QUERIES):
            queries = min(end - first, _MAX_QUERIES)
            context = positions[first] + queries
            run = _Run(first, req_index, context, positions[end - 1] + 1)
            runs[queries, (context // _SHORT_CONTEXT).bit_length()].append(run)
    grouped = []
    for (queries, length_class), alike in runs.items():
        most = max(_GROUP_SCORES // (queries * _SHORT_CONTEXT << length_class), 1)
        grouped += [(queries, alike[first : first + most]) for first in range(0, len(alike), most)]
    return Plan(metadata, grouped)


def rotate_and_attend(
    qkv: Tensor, rope: RotaryEmbedding, positions: Tensor, slot_mapping: Tensor,
    cache: LayerCache, plan: Plan, params: AttentionParams, dependent: bool = False,
) -> Tensor:  # fmt: skip
    """Both steps in one. Padding tokens need not be stored. `dependent` allows a GPU a dependent launch."""
    return attend(rotate_and_store(qkv, rope, positions, slot_mapping, cache), cache, plan, params)


def attend(queries: Tensor, cache: LayerCache, plan: Plan, params: AttentionParams) -> Tensor:
    """[tokens, heads, head size] to the same shape. Padding tokens get zeros."""
    _, heads, size = queries.shape
    kv_heads = cache.keys.shape[1]
    if (reach := (params.window, params.causal)) not in plan.groups:
        plan.groups[reach] = [
            _group(plan.metadata, runs, length, heads // kv_heads, params, queries.dtype)
            for length, runs in plan.runs
        ]
    output = queries.new_zeros(queries.shape)
    for group in plan.groups[reach]:
        runs, length = group.tokens.shape
        seen = load(cache, group.slot_mapping, queries.dtype)
        keys, values = (each.view(runs, -1, kv_heads, size).transpose(1, 2) for each in seen)
        # The heads that share a KV head count as more queries, so that keys are not repeated.
        grouped = queries[group.tokens].unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
        mixed = _mix(grouped, keys, values, group.mask, params)
        output[group.tokens] = mixed.unflatten(2, (length, -1)).transpose(1, 2).flatten(2, 3)
    return output


def _group(
    metadata: AttentionMetadata,
    runs: list[_Run],
    length: int,
    queries_per_kv: int,
    params: AttentionParams,
    dtype: torch.dtype,
) -> _Group:
    device, window = metadata.positions.device, params.window
    rows = [
        (run.first_token, run.req_index, run.context, run.context if params.causal else run.request_context)
        for run in runs
    ]
    first_tokens, req_indices, contexts, ends = torch.tensor(rows, device=device)[:, :, None].unbind(1)
    longest = max(end for *_, end in rows)
    offsets = torch.arange(length, device=device)
    skips = None if metadata.skips is None else metadata.skips[first_tokens + offsets]
    if skips is not None and not skips.any():
        skips = None
    spare = 0 if skips is None else MAX_SKIPS
    span = min(longest, window + length - 1 + spare) if window and params.causal else longest
    key_positions = (ends - span).clamp_min(0) + torch.arange(span, device=device)
    distances = (contexts - length + offsets)[:, :, None] - key_positions[:, None]
    unseen = distances < 0 if params.causal else (key_positions >= ends)[:, None]
    if skips is not None:
        bit = (distances - 1).clamp(0, MAX_SKIPS)
        skipped = (distances > 0) & (skips[:, :, None] >> bit & 1).bool()
        unseen = unseen | skipped
        distances = distances - skipped.flip(-1).cumsum(-1).flip(-1)
    hidden = unseen | (distances.abs() >= (window or longest))
    mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
    written = key_positions.minimum(ends - 1)
    blocks = metadata.block_table[req_indices, (written // metadata.block_size) & metadata.column_mask]
    slot_mapping = blocks * metadata.block_stride + written % metadata.block_size
    return _Group(
        first_tokens + offsets, slot_mapping.flatten(), mask.repeat_interleave(queries_per_kv, 1)[:, None]
    )


def _mix(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    if params.softcap is None and params.sinks is None:
        with sdpa_kernel(_BACKENDS):
            return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=params.scale)
    scores = queries.float() @ keys.float().mT * params.scale
    if params.softcap:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    scores += mask
    total = scores.logsumexp(-1, keepdim=True)
    if params.sinks is not None:
        sinks = params.sinks.float().view(keys.shape[1], -1)
        total = total.logaddexp(sinks.repeat(1, queries.shape[2] // sinks.shape[1])[..., None])
    return (scores - total).exp().to(values.dtype) @ values
