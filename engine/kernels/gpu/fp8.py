"""FP8 arithmetic, for many tokens: the inputs are rounded to FP8 too, with a scale for each token and group."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.matrices import Matrix

_LARGEST = tl.constexpr(448.0)
_ROW_MULTIPLE = 4  # cuBLAS asks this of tokens that have scales by block.


def to_fp8(inputs: Tensor, groups: int, rows: int) -> tuple[Tensor, Tensor]:
    """[rows, inputs] and its [groups, rows] scales. Rows past the last token are zeros."""
    rounded = inputs.new_empty(rows, inputs.shape[1], dtype=torch.float8_e4m3fn)
    scales = inputs.new_empty(groups, rows, dtype=torch.float32)
    run = inputs.shape[1] // groups
    padded = triton.next_power_of_2(run)
    runs = max(2048 // padded, 1)
    _round_to_fp8[(triton.cdiv(scales.numel(), runs),)](
        inputs, rounded, scales, len(inputs), rows, groups, run, padded, runs, num_warps=4 if padded <= 4096 else 16
    )  # fmt: skip
    return rounded, scales


@triton.jit(do_not_specialize=["tokens", "rows"])
def _round_to_fp8(
    inputs: tl.tensor, rounded: tl.tensor, scales: tl.tensor, tokens: tl.tensor, rows: tl.tensor,
    GROUPS: tl.constexpr, RUN: tl.constexpr, PADDED: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    runs, columns = tl.program_id(0) * RUNS + tl.arange(0, RUNS), tl.arange(0, PADDED)[None, :]
    offsets, row = runs.to(tl.int64)[:, None] * RUN + columns, runs // GROUPS
    values = tl.load(inputs + offsets, (row < tokens)[:, None] & (columns < RUN), 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / _LARGEST
    tl.store(
        rounded + offsets,
        (values / scale[:, None]).to(tl.float8e4nv),
        (row < rows)[:, None] & (columns < RUN),
    )
    tl.store(scales + runs % GROUPS * rows + row, scale, row < rows)


def scaled_mm(inputs: Tensor, matrix: Matrix) -> Tensor:
    """torch's FP8 GEMM, for a scale for each output, or for each output and 128 inputs."""
    assert matrix.scales is not None
    tokens = len(inputs)
    rounded, scales = to_fp8(inputs.contiguous(), matrix.scales.shape[1], tokens + -tokens % _ROW_MULTIPLE)
    # With one group, torch checks strides that a transpose would not have.
    scales = scales.view(-1, 1) if len(scales) == 1 else scales.T
    weight_scales = matrix.scales.T.contiguous().view(-1, len(matrix.weight))
    output = torch._scaled_mm(rounded, matrix.weight.T, scales, weight_scales, out_dtype=inputs.dtype)[
        :tokens
    ]
    return output if matrix.bias is None else output.add_(matrix.bias)
