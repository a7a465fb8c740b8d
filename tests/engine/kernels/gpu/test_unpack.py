"""Every code of every format, through the inline PTX and through plain Triton, bit for bit."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.support.inline_ptx import inline_ptx, rounded
from tests.support.kernels import DEVICE
from tests.support.operands import matrix_4bit
from thinkgate.engine.kernels.gpu.unpack import Weights, as_floats, input_columns, load_stored, unpacked
from thinkgate.engine.kernels.matrices import Encoding, Matrix, Matrix4Bit, int4_parameters
from thinkgate.engine.kernels.planar import arranged

KINDS = [
    (Encoding.INT4, 32),
    (Encoding.INT4, 64),
    (Encoding.INT4, 128),
    (Encoding.MXFP4, 32),
    (Encoding.NVFP4, 32),
]
# The interpreter has no bfloat16 arithmetic, which only plain Triton needs.
WAYS = pytest.mark.parametrize(
    ("dtype", "way"),
    [(torch.bfloat16, inline_ptx), (torch.float16, inline_ptx), (torch.float16, nullcontext)],
    ids=["bfloat16 in PTX", "float16 in PTX", "float16"],
)


@triton.jit
def _as_a_gemm_sees(
    weight, parameters, result, ROW: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, PLANE: tl.constexpr,
    PTX: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    outputs, start = tl.arange(0, WIDTH), tl.program_id(0) * 256
    stored = load_stored(weight + outputs[:, None] * ROW, start, ROW, 256, PLANE, False)
    for plane in tl.static_range(4 if PLANE else 1):
        values = as_floats(
            stored, parameters, outputs, WIDTH, ROW, start, plane, FORMAT, GROUP, PLANE, result.dtype.element_ty,
            False, PTX, PAIRS,
        )  # fmt: skip
        tl.store(result + outputs[:, None] * 256 + input_columns(start, plane, 256, PLANE)[None, :], values)


def assert_same_bits(matrix, dtype, exact, pairs=False):
    """`matrix` has 256 inputs, and `exact` is its weights in float64, without the scales of its outputs."""
    weights = Weights.of(matrix)
    result = torch.empty(len(exact), 256, dtype=dtype, device=DEVICE)
    _as_a_gemm_sees[(1,)](
        weights.values, weights.parameters, result, weights.values.shape[1], weights.format, weights.group_size,
        weights.plane_size, weights.ptx(dtype), pairs, len(exact),
    )  # fmt: skip
    expected = rounded(exact.cpu().numpy(), "f16" if dtype == torch.float16 else "bf16")
    np.testing.assert_array_equal(result.cpu().view(torch.uint16).numpy(), expected)


@WAYS
@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_byte_is_unpacked_exactly_in_every_place(dtype, way, pairs, stored):
    codes = ((torch.arange(256) * 7 + torch.arange(256)[:, None]) % 256).to(DEVICE, torch.uint8).view(stored)
    codes.view(torch.uint8)[codes.float().isnan()] = 0
    with way():
        assert_same_bits(Matrix(codes, torch.ones(256, 1, device=DEVICE)), dtype, codes.double(), pairs)


@WAYS
@pytest.mark.parametrize("group_size", [32, 128])
def test_integer_codes_are_scaled_with_one_rounding(dtype, way, group_size):
    matrix = matrix_4bit(Encoding.INT4, 64, 256, group_size=group_size)
    ones = torch.full_like(matrix.parameters, 0x3F800000)
    codes = replace(matrix, parameters=ones).dequantized().double()
    scales, zeros = (each.repeat_interleave(group_size, 1) for each in int4_parameters(matrix.parameters))
    scales = scales.to(dtype)
    with way():
        exact = (codes - 8) * scales.double() + ((8 - zeros) * scales).to(dtype).double()
        assert_same_bits(arranged(matrix, dtype), dtype, exact)


@WAYS
@pytest.mark.parametrize("encoding", [Encoding.MXFP4, Encoding.NVFP4])
def test_fp4_codes_meet_every_scale(dtype, way, encoding):
    weight = torch.randint(256, (256, 128), dtype=torch.uint8, device=DEVICE)
    if encoding is Encoding.MXFP4:
        scales = torch.randint(30, (256, 8)) + torch.randint(20, 200, (256, 1))
    else:
        scales = torch.randint(1, 127, (256, 16))
    matrix = Matrix4Bit(weight, scales.to(DEVICE, torch.uint8), 256, None, encoding)
    planar = arranged(matrix, dtype)
    assert planar.dequantized().equal(matrix.dequantized())
    with way():
        assert_same_bits(planar, dtype, matrix.dequantized().double() / planar.output_scales[:, None])


@pytest.mark.parametrize("inputs", [72, 384, 512, 704])
@pytest.mark.parametrize(("encoding", "group_size"), KINDS)
def test_any_number_of_inputs_keeps_its_weights_and_wastes_no_memory(encoding, group_size, inputs):
    stack = matrix_4bit(encoding, 2, 20, inputs, group_size=group_size)
    planar, expected = arranged(stack, torch.float32), stack.dequantized()
    assert planar.weight.nbytes == stack.weight.nbytes or inputs % 64
    torch.testing.assert_close(planar.dequantized(), expected, atol=1e-7, rtol=1e-5)
    actual = unpacked(planar.select(1), inputs, range(3, 20), torch.float32)
    torch.testing.assert_close(actual, expected[1, 3:], atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("encoding", [Encoding.MXFP4, Encoding.NVFP4])
def test_an_fp4_matrix_of_zeros_stays_zero(encoding):
    matrix = matrix_4bit(encoding, 4, 64)
    planar = arranged(replace(matrix, parameters=torch.zeros_like(matrix.parameters)), torch.float16)
    assert unpacked(planar, 64, range(4), torch.float16).count_nonzero() == 0
