"""Gated DeltaNet in torch. This defines what the Triton and C kernels compute.

Each value head has a state S of [key size, value size]. A token's query, key and value pass a causal convolution
and SiLU, q and k are scaled to a fixed length, and then:

    S <- decay * S;    u = strength * (v - k @ S);    S <- S + outer(k, u);    output = q @ S

A slot holds S at one position, its checkpoint, and a log of the inputs since. A pass starts from the checkpoint and
runs the logged tokens again before its own, so it may start anywhere in the log: rollback is only a length.
The C kernels log each token's k, u and decay too, and so need not run it again.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.types import DeltaParams, LayerState, StateMetadata

_MAX_SPAN = 64  # Tokens that are solved for at once.


def delta_rule(
    projected: Tensor, gates: Tensor, params: DeltaParams, cache: LayerState, metadata: StateMetadata
) -> Tensor:
    """All that lies between a layer's projections: [tokens, value heads * value size]. Padding tokens get zeros.

    `projected` is [tokens, queries + keys + values + output gates], and `gates` is [tokens, 2 * value heads]: the
    logits of the strengths, then the steps of the decay.
    """
    (history, channels), (_, heads, _, size) = params.conv[1:].shape, cache.states.shape
    inputs, mixed = (
        torch.cat([projected[:, :channels], gates], 1),
        projected.new_zeros(len(gates), heads, size).float(),
    )
    log = cache.log[:, :, : inputs.shape[1]]
    for first, start, end, slot, checkpoint, next_checkpoint in metadata.requests.tolist():
        if start == end:
            continue
        own = slice(first, first + end - start)
        earlier = torch.arange(checkpoint - history, start, device=log.device)
        logged = log[slot, earlier % log.shape[1]].masked_fill((earlier < 0)[:, None], 0)
        terms = _terms(torch.cat([logged, inputs[own]]).float(), params, cache)
        state = cache.states[slot] if checkpoint else torch.zeros_like(cache.states[slot])
        outputs = []
        for low, high in pairwise(sorted({*range(checkpoint, end, _MAX_SPAN), next_checkpoint, end})):
            output, state = _span(state, *(term[:, low - checkpoint : high - checkpoint] for term in terms))
            outputs.append(output)
            if high == next_checkpoint:
                cache.states[slot] = state
        mixed[own] = torch.cat(outputs, 1)[:, start - checkpoint :].transpose(0, 1)
    written = metadata.log_rows >= 0
    cache.log.flatten(0, 1)[metadata.log_rows[written], : inputs.shape[1]] = inputs[written]
    normed = functional.rms_norm(mixed, [size], params.norm.weight.float(), params.norm.epsilon)
    return (normed.flatten(1) * functional.silu(projected[:, channels:].float())).to(projected.dtype)


def _terms(inputs: Tensor, params: DeltaParams, cache: LayerState) -> list[Tensor]:
    """Queries, keys, values, strengths and log decays as [value heads, tokens, size], after the convolution."""
    (taps, channels), (_, heads, key_size, value_size) = params.conv.shape, cache.states.shape
    convolved = functional.silu((inputs[:, :channels].unfold(0, taps, 1) * params.conv.T).sum(-1))
    pairs = convolved[:, : -heads * value_size].unflatten(1, (2, -1, key_size))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = pairs.repeat_interleave(heads // pairs.shape[2], 2).unbind(1)
    values = convolved[:, -heads * value_size :].unflatten(1, (heads, -1))
    logits, steps = inputs[taps - 1 :, channels:].chunk(2, 1)
    decays = -params.decay_rates * functional.softplus(steps + params.step_biases)
    terms = queries * key_size**-0.5, keys, values, logits.sigmoid()[..., None], decays[..., None]
    return [term.transpose(0, 1) for term in terms]


def _span(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, decays: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs, and the state after them. Each u depends on the earlier ones, which is a triangular system."""
    totals = decays.cumsum(1)
    kept, left = totals.exp(), (totals - totals.mT).tril().exp().tril()
    system, known = strengths * left * (keys @ keys.mT), strengths * (values - kept * (keys @ state))
    updates = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    outputs = kept * (queries @ state) + (left * (queries @ keys.mT)) @ updates
    return outputs, kept[:, -1:] * state + (keys.mT * left[:, -1:]) @ updates
