"""PTX that turns packed weights into 16-bit floats, two to an instruction, with no conversion instructions.

`$0` (and `$1`, for four bytes) are the results, and the operands follow them. Each register holds two 16-bit values.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch

from thinkgate.engine.kernels.matrix_spec import Format
from thinkgate.engine.kernels.planar import PLANES

_AND_OR = "0xea"  # lop3's table for (a & b) | c.
_SIGNS = "0x80008000"  # As floats, these are -0, which an FMA can add to any product without changing it.


@dataclass(frozen=True)
class _Float:
    fma: str
    fraction_bits: int
    bias: int

    def twice(self, value: int) -> str:
        """A register with this integer, as a float, in each half."""
        power = abs(value).bit_length() - 1
        fraction = (abs(value) << self.fraction_bits >> power) - (1 << self.fraction_bits)
        return _twice((value < 0) << 15 | (power + self.bias) << self.fraction_bits | fraction)


_FLOATS = {torch.bfloat16: _Float("fma.rn.bf16x2", 7, 127), torch.float16: _Float("fma.rn.f16x2", 10, 15)}


@cache
def unpacking_ptx(kind: Format, dtype: torch.dtype) -> str:
    """A line for each plane of 4-bit weights. For 8-bit ones, a line that takes four bytes, and one that takes two.

    It is empty where there is nothing to unpack, or `dtype` does not have 16 bits.
    """
    if kind is Format.FLOATS or dtype not in _FLOATS:
        return ""
    if kind in (Format.INT8, Format.FP8):
        blocks = [_bytes(kind, _FLOATS[dtype], pack) for pack in (4, 2)]
    else:
        blocks = [(_int4 if kind is Format.INT4 else _fp4)(_FLOATS[dtype], plane) for plane in range(PLANES)]
    return "\n".join(f"{{ {'; '.join(block)}; }}" for block in blocks)


def _twice(bits: int) -> str:
    return hex(bits * 0x10001)


def _int4(to: _Float, plane: int) -> list[str]:
    """Of words, scales and offsets. The last place of `base` is worth 1, so setting its low bits adds the code."""
    base = 2**to.fraction_bits
    return [
        ".reg .b32 t, one, centre",
        f"mov.b32 one, {to.twice(1)}",
        f"mov.b32 centre, {to.twice(-base - 8)}",
        f"shr.u32 t, $1, {4 * plane}",
        f"lop3.b32 t, t, {_twice(15)}, {to.twice(base)}, {_AND_OR}",
        f"{to.fma} t, t, one, centre",
        f"{to.fma} $0, t, $2, $3",
    ]


def _fp4(to: _Float, plane: int) -> list[str]:
    """Of words and scales."""
    lowest = 4 * (plane % 2)
    return [
        ".reg .b32 t, zero",
        f"mov.b32 zero, {_SIGNS}",
        f"shr.u32 t, $1, {8 * (plane // 2)}",
        f"and.b32 t, t, {_twice(15 << lowest)}",
        *_widen("t", 3, lowest, to.fraction_bits - 1),
        f"{to.fma} $0, t, $2, zero",
    ]


def _widen(register: str, bits: int, lowest: int, place: int) -> list[str]:
    """Move a narrow float, of a sign and so many bits, from bit `lowest` to where exponent and fraction meet.

    One multiply-add shifts it to `place`, and carries its sign up to the top.
    """
    return [
        f"mad.lo.u32 {register}, {register}, {1 << place - lowest}, {_twice(0x8000 - (1 << place + bits))}",
        f"and.b32 {register}, {register}, {_twice(0x8000 | (1 << bits) - 1 << place)}",
    ]


def _bytes(kind: Format, to: _Float, pack: int) -> list[str]:
    """Of two or four bytes. `prmt` gives each a half of a register, with `filler` above it."""
    filler = to.twice(2**to.fraction_bits) if kind is Format.INT8 else 0
    lines = [
        ".reg .b32 packed, t, other, factor",
        "mov.b32 packed, $2" if pack == 4 else "cvt.u32.u16 packed, $1",
    ]
    for pair, selector in enumerate(["0x5150", "0x5352"][: pack // 2]):
        lines.append(f"prmt.b32 t, packed, {filler}, {selector}")
        if kind is Format.INT8:
            # An int8 is (filler + its low seven bits) - (filler + its top bit).
            lines += [f"and.b32 other, t, {_twice(0xFF80)}", f"and.b32 t, t, {_twice(0xFF7F)}"]
            lines += [f"mov.b32 factor, {to.twice(-1)}", f"{to.fma} ${pair}, other, factor, t"]
        else:
            # The factor makes up for the smaller bias of E4M3's exponent.
            lines += [*_widen("t", 7, 0, to.fraction_bits - 3), f"mov.b32 other, {_SIGNS}"]
            lines += [
                f"mov.b32 factor, {to.twice(2 ** (to.bias - 7))}",
                f"{to.fma} ${pair}, t, factor, other",
            ]
    return lines
