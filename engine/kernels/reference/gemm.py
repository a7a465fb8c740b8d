"""GEMMs with weights in any format, in torch. These define what the Triton and C GEMMs compute."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.matrices import Matrix
from thinkgate.engine.kernels.planar import GemmMatrix
from thinkgate.engine.kernels.reference.elementwise import add_norm, silu_multiply
from thinkgate.engine.kernels.types import Launch, RMSNorm, Stream

_FEW_TOKENS = range(1, 65)
_SLICE_OUTPUTS = 4096


def gemm(
    inputs: Tensor | Stream, matrix: GemmMatrix, gated: bool = False, launch: Launch = Launch.IN_TURN
) -> Tensor:
    """[tokens, inputs] to [tokens, outputs]. A stream is normed first.

    If `gated`, the result is SiLU of the first half of the outputs, times the second half. For many tokens, a kernel
    may round the inputs of FP8 weights to FP8 too.
    """
    if isinstance(inputs, Stream):
        inputs, _ = add_norm(inputs.values, None, inputs.norm)
    if isinstance(matrix, Matrix) and matrix.scales is None:
        output = _float_gemm(inputs, matrix.weight, matrix.bias)
    else:
        output = _packed_gemm(inputs, matrix)
        output = output if matrix.bias is None else output + matrix.bias
    return (silu_multiply(output) if gated else output).to(inputs.dtype)


def gemm_add_norm(
    inputs: Tensor, matrix: GemmMatrix, residual: Tensor, norm: RMSNorm, launch: Launch = Launch.IN_TURN
) -> Stream:
    """Add a GEMM's result to the residual stream, which `norm` comes to next."""
    normed, values = add_norm(gemm(inputs, matrix), residual, norm)
    return Stream(values, norm, normed)


def _float_gemm(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few tokens, BLAS is up to twice as fast with the weights on the left."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and len(inputs) in _FEW_TOKENS):
        return functional.linear(inputs, weight, bias)
    columns, parts = inputs.contiguous().T, math.gcd(len(weight), torch.get_num_threads())
    if len(inputs) == 1 and parts > 1:
        # BLAS may leave a matrix times a vector to one thread, but a batch of them is shared out.
        output = torch.bmm(weight.unflatten(0, (parts, -1)), columns.expand(parts, -1, -1)).view(1, -1)
    else:
        output = torch.mm(weight, columns).T.contiguous()
    return output if bias is None else output.add_(bias)


def _packed_gemm(inputs: Tensor, matrix: GemmMatrix) -> Tensor:
    """In float32, without the bias."""
    is_int8 = isinstance(matrix, Matrix) and matrix.weight.dtype == torch.int8
    if is_int8 and inputs.is_cpu and inputs.shape[1] % 32 == 0:
        assert isinstance(matrix, Matrix) and matrix.scales is not None
        # Torch has a fast routine for int8, though only in bfloat16 and for whole vectors.
        ones = torch.ones(len(matrix.weight), dtype=torch.bfloat16)
        return (
            torch._weight_int8pack_mm(inputs.bfloat16().contiguous(), matrix.weight, ones)
            * matrix.scales[:, 0]
        )
    # An LM head, dequantized whole, would take gigabytes.
    firsts = range(0, len(matrix.weight), _SLICE_OUTPUTS)
    return torch.cat([inputs.float() @ matrix.rows(slice(at, at + _SLICE_OUTPUTS)).T for at in firsts], 1)
