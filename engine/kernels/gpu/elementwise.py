"""The small steps of a decoder layer, one launch each. `reference/elementwise.py` defines the results.

As in all our kernels, only a model's own sizes are compiled in: no size of a batch causes a compilation.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.types import SWIGLU, Activation, RMSNorm

_ACTIVATION_TILE = 1024


def add_norm(update: Tensor, residual: Tensor | None, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    update = update.contiguous()
    residual = None if residual is None else residual.contiguous()
    size = update.shape[-1]
    padded = triton.next_power_of_2(size)
    normed, stream = torch.empty_like(update), update if residual is None else torch.empty_like(update)
    _add_norm[(update.numel() // size,)](
        update, residual, norm.weight, normed, stream, norm.epsilon, size, padded,
        num_warps=min(max(padded // 512, 1), 16),
    )  # fmt: skip
    return normed, stream


@triton.jit
def _add_norm(
    update: tl.tensor, residual: tl.tensor, weight: tl.tensor, normed: tl.tensor, stream: tl.tensor,
    epsilon: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, PADDED)
    inside = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    values = tl.load(update + offsets, inside, 0.0)
    if residual is not None:
        values += tl.load(residual + offsets, inside, 0.0)
        tl.store(stream + offsets, values, inside)
    wide = values.to(tl.float32)
    tl.store(normed + offsets, wide * tl.rsqrt(tl.sum(wide * wide) / SIZE + epsilon) * gains, inside)


def silu_multiply(gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, size)
    grid = (tokens, triton.cdiv(size, _ACTIVATION_TILE))
    _silu_multiply[grid](
        gate_up.contiguous(),
        output,
        size,
        _ACTIVATION_TILE,
        activation.limit,
        activation.alpha,
        activation.up_offset,
    )
    return output


@triton.jit
def activated(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr
) -> tl.tensor:
    """The constants are the fields of an `Activation`."""
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    if UP_OFFSET != 0:
        up += UP_OFFSET
    return gate * tl.sigmoid(ALPHA * gate) * up


@triton.jit
def _silu_multiply(
    gate_up: tl.tensor, output: tl.tensor, size: tl.tensor, TILE: tl.constexpr,
    LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * size
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < size
    gate = tl.load(gate_up + 2 * start + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * start + size + columns, inside, 0.0).to(tl.float32)
    tl.store(output + start + columns, activated(gate, up, LIMIT, ALPHA, UP_OFFSET), inside)


def sigmoid_multiply(values: Tensor, gates: Tensor) -> Tensor:
    (tokens, size), output = values.shape, values.new_empty(values.shape)
    _sigmoid_multiply[(tokens, triton.cdiv(size, _ACTIVATION_TILE))](
        values.contiguous(), gates, output, size, gates.stride(0), gates.stride(1) * (gates.shape[1] > 1),
        _ACTIVATION_TILE,
    )  # fmt: skip
    return output


@triton.jit
def _sigmoid_multiply(
    values: tl.tensor, gates: tl.tensor, output: tl.tensor, size: tl.tensor,
    token_stride: tl.tensor, GATE_STRIDE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < size
    gate = tl.load(gates + token * token_stride + columns * GATE_STRIDE, inside, 0.0).to(tl.float32)
    value = tl.load(values + token * size + columns, inside, 0.0).to(tl.float32)
    tl.store(output + token * size + columns, value * tl.sigmoid(gate), inside)


@triton.jit
def ordered_bits(values: tl.tensor) -> tl.tensor:
    """Integers in the order of these floats. Unlike floats, they are in order even where one is NaN."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
