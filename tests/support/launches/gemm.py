"""GEMMs and experts, at the sizes of Qwen3-8B, Qwen3-0.6B and Qwen3-30B-A3B."""

import torch

from tests.support.launches import blank, indices
from thinkgate.engine.kernels.matrices import Encoding, Matrix, Matrix4Bit
from thinkgate.engine.kernels.types import (
    Experts,
    Fusion,
    RMSNorm,
)

KINDS_OF_4_BITS = [(Encoding.INT4, 32), (Encoding.INT4, 128), (Encoding.MXFP4, 32), (Encoding.NVFP4, 32)]


def scaled(dtype, *shape, groups):
    return Matrix(blank(*shape, dtype=dtype), blank(*shape[:-1], groups, dtype=torch.float32))


def four_bits(encoding, group_size, *shape):
    *outputs, inputs = shape
    groups, nvfp4 = inputs // group_size, encoding is Encoding.NVFP4
    parameters = blank(
        *outputs, groups << nvfp4, dtype=torch.int32 if encoding is Encoding.INT4 else torch.uint8
    )
    output_scales = blank(*outputs, dtype=torch.float32) if nvfp4 else None
    return Matrix4Bit(
        blank(*outputs, inputs // 2, dtype=torch.uint8), parameters, inputs, None, encoding, output_scales
    )


def launch(kernels, tokens, share):
    hidden, fp8 = blank(tokens, 4096), torch.float8_e4m3fn
    experts = [(Matrix(blank(128, 2048, 2048)), Matrix(blank(128, 2048, 1024)))]
    if kernels.fp8_gemm:
        kernels.fp8_gemm(hidden, scaled(fp8, 6144, 4096, groups=1))
        experts.append((scaled(fp8, 128, 4096, 2048, groups=16), scaled(fp8, 128, 2048, 2048, groups=16)))
    for stacks in experts:
        kernels.fused_moe(blank(tokens, 2048), blank(tokens, 128), Experts(*stacks, 8, True))
    stream = blank(tokens, 1024)
    kernels.quantized_gemm(
        stream, scaled(torch.int8, 6144, 1024, groups=1), Fusion(RMSNorm(blank(1024), 1e-6), True)
    )
    kernels.quantized_gemm(stream, scaled(torch.int8, 1024, 1024, groups=1), Fusion(residual=stream))
    norm = RMSNorm(blank(4096), 1e-6)
    kernels.quantized_gemm(hidden, four_bits(Encoding.INT4, 64, 24576, 4096), Fusion(norm, True))
    kernels.quantized_gemm(hidden, four_bits(Encoding.INT4, 64, 24576, 4096), Fusion())
    for encoding, size in KINDS_OF_4_BITS[share]:
        kernels.quantized_gemm(hidden, four_bits(encoding, size, 24576, 4096), Fusion(norm, True))
        if share.step is None:
            kernels.quantized_gemm(stream, four_bits(encoding, size, 2048, 1024), Fusion())
        kernels.expert_gemm(hidden, four_bits(encoding, size, 128, 2048, 4096), indices(tokens, 8))
