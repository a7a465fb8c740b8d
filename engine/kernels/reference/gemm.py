"""GEMMs with quantized weights, in torch. These define what the Triton and C GEMMs compute."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix, Matrix4Bit
from thinkgate.engine.kernels.reference.elementwise import add_norm, silu_multiply
from thinkgate.engine.kernels.types import Fusion

FP8_LARGEST = 448.0
_SLICE_OUTPUTS = 4096


def gemm(inputs: Tensor, matrix: AnyMatrix) -> Tensor:
    """[tokens, inputs] to [tokens, outputs]. FP8 weights meet inputs that are rounded to FP8 too."""
    if isinstance(matrix, Matrix4Bit):
        return quantized_gemm(inputs, matrix, Fusion())
    if matrix.scales is None:
        return functional.linear(inputs, matrix.weight, matrix.bias)
    runs = inputs.float().unflatten(1, (matrix.scales.shape[-1], -1))
    scales = runs.abs().amax(-1, keepdim=True).clamp_min(1e-10) / FP8_LARGEST
    rounded = (runs / scales).to(torch.float8_e4m3fn).float() * scales
    output = (rounded.flatten(1) @ matrix.dequantized().T).to(inputs.dtype)
    return output if matrix.bias is None else output + matrix.bias


def quantized_gemm(inputs: Tensor, matrix: AnyMatrix, fusion: Fusion) -> Tensor:
    """A GEMM with 4-bit weights, or int8 ones that have a scale for each output, and the steps around it."""
    if fusion.norm:
        inputs, _ = add_norm(inputs, None, fusion.norm)
    if (
        isinstance(matrix, Matrix)
        and matrix.scales is not None
        and inputs.is_cpu
        and inputs.shape[1] % 32 == 0
    ):
        # Torch has a fast routine for int8, though only in bfloat16 and for whole vectors.
        ones = torch.ones(len(matrix.weight), dtype=torch.bfloat16)
        unscaled = torch._weight_int8pack_mm(inputs.bfloat16().contiguous(), matrix.weight, ones)
        output = unscaled * matrix.scales[:, 0]
    else:
        output = torch.cat([inputs.float() @ matrix.rows(part).T for part in _slices(matrix)], 1)
    if matrix.bias is not None:
        output += matrix.bias
    if fusion.gated:
        output = silu_multiply(output)
    return (output if fusion.residual is None else output + fusion.residual).to(inputs.dtype)


def _slices(matrix: AnyMatrix) -> list[slice]:
    """Of its outputs. An LM head, dequantized whole, would take gigabytes."""
    return [slice(first, first + _SLICE_OUTPUTS) for first in range(0, len(matrix.weight), _SLICE_OUTPUTS)]
