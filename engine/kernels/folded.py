"""A product with int8 weights, with the norm before it and the activation or sum after it, in one launch.

A small draft at a small batch is bound by launches, and this takes three out of each layer. A norm folds in
because it is a factor for each token: it is worked out beside the product and applied at the end.
`products_twin` defines the result.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.operands import Fold, Matrix


def folded_product(inputs: Tensor, matrix: Matrix, fold: Fold) -> Tensor:
    tokens, width = inputs.shape
    height = len(matrix.weight) // (2 if fold.gated else 1)
    output = inputs.new_empty(tokens, height)
    if tokens <= 16:
        # Narrow tiles give a small matrix enough programs to draw the memory's bandwidth.
        tile, outputs, step_bytes = 16, 16 if height <= 2048 else 32, 512
    else:
        tile, outputs, step_bytes = 64, 64, 128
    _folded_product[(triton.cdiv(tokens, tile), triton.cdiv(height, outputs))](
        inputs.contiguous(), matrix.weight, matrix.scales, matrix.bias,
        fold.norm and fold.norm.weight, fold.norm.epsilon if fold.norm else 0.0,
        None if fold.residual is None else fold.residual.contiguous(), output, tokens, height, width,
        fold.gated, tile, outputs, step_bytes // inputs.element_size(),
        num_warps=2 if outputs == 16 else 4, num_stages=4,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _folded_product(
    inputs: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    gains: tl.tensor, epsilon: tl.tensor, residual: tl.tensor, output: tl.tensor,
    tokens: tl.tensor, height: tl.tensor, width: tl.tensor,
    GATED: tl.constexpr, TILE: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    lines = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_lines = tl.minimum(outputs, height - 1).to(tl.int64)
    total, up = tl.zeros([TILE, OUTPUTS], tl.float32), tl.zeros([TILE, OUTPUTS], tl.float32)
    squares = tl.zeros([TILE, STEP], tl.float32)
    for start in range(0, width, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        values = tl.load(inputs + lines * width + columns, (lines < tokens) & (columns < width), 0.0)
        if gains is not None:
            wide = values.to(tl.float32)
            squares += wide * wide
            wide *= tl.load(gains + columns, columns < width, 0.0).to(tl.float32)
            # Not yet normed, a value may pass the largest float16.
            values = (wide * (1 / 16)).to(values.dtype)
        total = _add_product(total, values, weight, weight_lines, columns, width)
        if GATED:
            up = _add_product(up, values, weight, weight_lines + height, columns, width)

    factors = tl.full([TILE, 1], 1.0, tl.float32)
    if gains is not None:
        factors = 16 * tl.rsqrt(tl.sum(squares, 1) / width + epsilon)[:, None]
    total = _scaled(total * factors, scales, bias, weight_lines)
    if GATED:
        total *= tl.sigmoid(total) * _scaled(up * factors, scales, bias, weight_lines + height)
    places, inside = lines * height + outputs[None, :], (lines < tokens) & (outputs < height)[None, :]
    if residual is not None:
        total += tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(output + places, total, inside)


@triton.jit
def _add_product(
    total: tl.tensor, values: tl.tensor, weight: tl.tensor, lines: tl.tensor, columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    weights = tl.load(weight + lines[:, None] * width + columns, columns < width, 0)
    return tl.dot(values, tl.trans(weights).to(values.dtype), total, input_precision="ieee")


@triton.jit
def _scaled(total: tl.tensor, scales: tl.tensor, bias: tl.tensor, lines: tl.tensor) -> tl.tensor:
    total *= tl.load(scales + lines)[None, :]
    if bias is not None:
        total += tl.load(bias + lines).to(tl.float32)[None, :]
    return total
