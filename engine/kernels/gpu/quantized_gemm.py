"""A GEMM with int8 or int4 weights, with the norm before it and the activation or sum after it, in one launch.

A small draft at a small batch is bound by launches, and this takes three out of each layer. A norm can be fused
because it is a factor for each token: it is worked out beside the GEMM and applied at the end.
`reference/gemm.py` defines the result.
"""

from typing import cast

import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.cards import quantized_tile
from thinkgate.engine.kernels.types import Fusion, Int4Matrix, Matrix


def quantized_gemm(inputs: Tensor, matrix: Matrix | Int4Matrix, fusion: Fusion) -> Tensor:
    tokens, in_features = inputs.shape
    out_features = len(matrix.weight) // (2 if fusion.gated else 1)
    output = inputs.new_empty(tokens, out_features)
    tile = quantized_tile(tokens, out_features, inputs.element_size(), isinstance(matrix, Int4Matrix))
    step = tile.depth
    if isinstance(matrix, Int4Matrix):
        scales, group_size = matrix.parameters, 2 * matrix.weight.shape[1] // matrix.parameters.shape[1]
        step = max(step, group_size)
    else:
        scales, group_size = cast(Tensor, matrix.scales), 0
    _quantized_gemm[(triton.cdiv(tokens, tile.rows), triton.cdiv(out_features, tile.columns))](
        inputs.contiguous(), matrix.weight, scales, matrix.bias,
        fusion.norm and fusion.norm.weight, fusion.norm.epsilon if fusion.norm else 0.0,
        None if fusion.residual is None else fusion.residual.contiguous(), output, tokens, out_features, in_features,
        fusion.gated, tile.rows, tile.columns, step, group_size, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _quantized_gemm(
    inputs: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    gains: tl.tensor, epsilon: tl.tensor, residual: tl.tensor, output: tl.tensor,
    tokens: tl.tensor, out_features: tl.tensor, in_features: tl.tensor,
    GATED: tl.constexpr, TILE: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """GROUP is int4's group size, and 0 for int8."""
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_rows = tl.minimum(outputs, out_features - 1).to(tl.int64)
    total, up = tl.zeros([TILE, OUTPUTS], tl.float32), tl.zeros([TILE, OUTPUTS], tl.float32)
    squares = tl.zeros([TILE, STEP], tl.float32)
    for start in range(0, in_features, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        values = tl.load(
            inputs + rows * in_features + columns, (rows < tokens) & (columns < in_features), 0.0
        )
        if gains is not None:
            wide = values.to(tl.float32)
            squares += wide * wide
            wide *= tl.load(gains + columns, columns < in_features, 0.0).to(tl.float32)
            # Not yet normed, a value may pass the largest float16.
            values = (wide * (1 / 16)).to(values.dtype)
        total = _accumulate(total, values, weight, scales, weight_rows, start, in_features, GROUP)
        if GATED:
            up = _accumulate(
                up, values, weight, scales, weight_rows + out_features, start, in_features, GROUP
            )

    factors = tl.full([TILE, 1], 1.0, tl.float32)
    if gains is not None:
        factors = 16 * tl.rsqrt(tl.sum(squares, 1) / in_features + epsilon)[:, None]
    total = _scaled(total * factors, scales, bias, weight_rows, GROUP)
    if GATED:
        total *= tl.sigmoid(total) * _scaled(up * factors, scales, bias, weight_rows + out_features, GROUP)
    offsets, inside = (
        rows * out_features + outputs[None, :],
        (rows < tokens) & (outputs < out_features)[None, :],
    )
    if residual is not None:
        total += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    tl.store(output + offsets, total, inside)


@triton.jit
def _accumulate(
    total: tl.tensor, values: tl.tensor, weight: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    start: tl.tensor, in_features: tl.tensor, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    STEP: tl.constexpr = values.shape[1]
    if GROUP:
        weights = _load_int4(
            weight, scales, rows, start // GROUP, tl.cdiv(in_features, GROUP), STEP // GROUP, GROUP
        )
    else:
        columns = start + tl.arange(0, STEP)[None, :]
        weights = tl.load(weight + rows[:, None] * in_features + columns, columns < in_features, 0)
    return tl.dot(values, tl.trans(weights).to(values.dtype), total, input_precision="ieee")


@triton.jit
def _load_int4(
    weight: tl.tensor, parameters: tl.tensor, rows: tl.tensor, first: tl.tensor, groups: tl.tensor,
    COUNT: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, COUNT * GROUP] in float32: COUNT groups of each row, from `first` on, and zeros past the last."""
    numbers = first + tl.arange(0, COUNT)[None, :, None]
    at = rows[:, None, None] * groups + numbers
    words = tl.load(parameters + at, numbers < groups, 0)
    scales, zeros = (words & -256).to(tl.float32, bitcast=True), (words & 255).to(tl.float32) / 16
    pairs = tl.load(weight + at * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, None, :], numbers < groups, 0)
    low, high = ((pairs & 15).to(tl.float32) - zeros) * scales, ((pairs >> 4).to(tl.float32) - zeros) * scales
    return tl.join(low, high).permute(0, 1, 3, 2).reshape(rows.shape[0], COUNT * GROUP)


@triton.jit
def _scaled(
    total: tl.tensor, scales: tl.tensor, bias: tl.tensor, rows: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    if not GROUP:
        total *= tl.load(scales + rows)[None, :]
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[None, :]
    return total
