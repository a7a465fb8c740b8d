"""Unpacks a tile of 4-bit weights inside a GEMM's loop. `Matrix4Bit.dequantized` defines the result."""

import triton
import triton.language as tl

from thinkgate.engine.kernels.matrices import Encoding

_INT4, _MXFP4 = tl.constexpr(int(Encoding.INT4)), tl.constexpr(int(Encoding.MXFP4))


@triton.jit
def load_4bit(
    weight: tl.tensor, parameters: tl.tensor, rows: tl.tensor, start: tl.tensor, inputs: tl.tensor,
    STEP: tl.constexpr, GROUP: tl.constexpr, ENCODING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, STEP] in float32: whole groups from the column `start` on, and zeros past the last group."""
    groups = (inputs + GROUP - 1) // GROUP
    numbers = start // GROUP + tl.arange(0, STEP // GROUP)[None, :, None]
    at, inside = rows[:, None, None] * groups + numbers, numbers < groups
    pairs = tl.load(weight + at * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, None, :], inside, 0)
    if ENCODING == _INT4:
        words = tl.load(parameters + at, inside, 0)
        scales, zeros = (words & -256).to(tl.float32, bitcast=True), (words & 255).to(tl.float32) / 16
        low = ((pairs & 15).to(tl.float32) - zeros) * scales
        high = ((pairs >> 4).to(tl.float32) - zeros) * scales
    elif ENCODING == _MXFP4:
        scales = (tl.load(parameters + at, inside, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
        low, high = _from_e2m1(pairs & 15) * scales, _from_e2m1(pairs >> 4) * scales
    else:
        low = _from_e2m1(pairs & 15) * _from_e4m3(tl.load(parameters + 2 * at, inside, 0))
        high = _from_e2m1(pairs >> 4) * _from_e4m3(tl.load(parameters + 2 * at + 1, inside, 0))
    return tl.join(low, high).permute(0, 1, 3, 2).reshape(rows.shape[0], STEP)


# Both go through float16, whose subnormals line up with theirs, and which every GPU converts.
@triton.jit
def _from_e2m1(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint16)
    return ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint16)
    return ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256
