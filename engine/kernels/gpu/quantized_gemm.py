"""A GEMM with int8 or 4-bit weights, with the norm before it and the activation or sum after it, in one launch.

A small draft at a small batch is bound by launches, and this takes three out of each layer. A norm can be fused
because it is a factor for each token: it is worked out beside the GEMM and applied at the end.
`reference/gemm.py` defines the result.
"""

import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.four_bit import load_4bit
from thinkgate.engine.kernels.gpu.hardware import quantized_tile
from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix4Bit
from thinkgate.engine.kernels.types import Fusion


def quantized_gemm(inputs: Tensor, matrix: AnyMatrix, fusion: Fusion) -> Tensor:
    tokens, in_features = inputs.shape
    out_features = len(matrix.weight) // (2 if fusion.gated else 1)
    output = inputs.new_empty(tokens, out_features)
    if isinstance(matrix, Matrix4Bit):
        parameters, scales = matrix.parameters, matrix.output_scales
        group_size, encoding = matrix.group_size, int(matrix.encoding)
    else:
        parameters, scales, group_size, encoding = None, matrix.scales, 0, 0
    tile = quantized_tile(tokens, out_features, inputs.element_size(), group_size, fusion.gated)
    _quantized_gemm[(triton.cdiv(tokens, tile.rows), triton.cdiv(out_features, tile.columns))](
        inputs.contiguous(), matrix.weight, parameters, scales, matrix.bias,
        fusion.norm and fusion.norm.weight, fusion.norm.epsilon if fusion.norm else 0.0,
        None if fusion.residual is None else fusion.residual.contiguous(), output, tokens, out_features, in_features,
        fusion.gated, tile.rows, tile.columns, max(tile.depth, group_size), group_size, encoding,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _quantized_gemm(
    inputs: tl.tensor, weight: tl.tensor, parameters: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    gains: tl.tensor, epsilon: tl.tensor, residual: tl.tensor, output: tl.tensor,
    tokens: tl.tensor, out_features: tl.tensor, in_features: tl.tensor,
    GATED: tl.constexpr, TILE: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
    GROUP: tl.constexpr, ENCODING: tl.constexpr,
) -> None:  # fmt: skip
    """`parameters`, GROUP and ENCODING are for 4-bit weights. `scales`, if given, has one for each output."""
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
        total = _accumulate(
            total, values, weight, parameters, weight_rows, start, in_features, GROUP, ENCODING
        )
        if GATED:
            up = _accumulate(
                up,
                values,
                weight,
                parameters,
                weight_rows + out_features,
                start,
                in_features,
                GROUP,
                ENCODING,
            )

    factors = tl.full([TILE, 1], 1.0, tl.float32)
    if gains is not None:
        factors = 16 * tl.rsqrt(tl.sum(squares, 1) / in_features + epsilon)[:, None]
    total = _scaled(total * factors, scales, bias, weight_rows)
    if GATED:
        total *= tl.sigmoid(total) * _scaled(up * factors, scales, bias, weight_rows + out_features)
    offsets, inside = (
        rows * out_features + outputs[None, :],
        (rows < tokens) & (outputs < out_features)[None, :],
    )
    if residual is not None:
        total += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    tl.store(output + offsets, total, inside)


@triton.jit
def _accumulate(
    total: tl.tensor, values: tl.tensor, weight: tl.tensor, parameters: tl.tensor, rows: tl.tensor,
    start: tl.tensor, in_features: tl.tensor, GROUP: tl.constexpr, ENCODING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    STEP: tl.constexpr = values.shape[1]
    if GROUP:
        weights = load_4bit(weight, parameters, rows, start, in_features, STEP, GROUP, ENCODING)
    else:
        columns = start + tl.arange(0, STEP)[None, :]
        weights = tl.load(weight + rows[:, None] * in_features + columns, columns < in_features, 0)
    return tl.dot(values, tl.trans(weights).to(values.dtype), total, input_precision="ieee")


@triton.jit
def _scaled(total: tl.tensor, scales: tl.tensor, bias: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if scales is not None:
        total *= tl.load(scales + rows)[None, :]
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[None, :]
    return total
