"""The tiles of our GEMM that are worth timing. They are those that did best in a sweep on an H100."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.matrix_spec import Format, MatrixSpec

MAX_FEW_TOKENS = 128
"""Above this a GEMM is bound by arithmetic, and it pays to unpack the weights only once."""
BANDS = (16, 32, 64, MAX_FEW_TOKENS, 256, 2048)
_SMALL_MATRIX = 1 << 22
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class GemmTile:
    """One program's share of a GEMM, and how it is launched."""

    rows: int
    outputs: int
    step: int
    """The inputs in each turn of the loop."""
    warps: int
    stages: int
    weights_left: bool = True
    """Hopper's matrix instruction wants 64 rows in its left operand, and only that one may be in registers."""
    splits: int = 1
    """The programs that share a tile's sum."""
    fp8_inputs: bool = False
    wgmma: bool = False
    """Whether Hopper's matrix instruction takes the weights, which changes how threads hold them."""

    @property
    def registers(self) -> int | None:
        """The most for a thread. Given no limit, ptxas may spill to stay under 128.

        That is left to it where two programs of eight warps can share a multiprocessor.
        """
        return None if self.rows == 16 and self.warps == 8 else 255

    def __str__(self) -> str:
        split, rounded = f"/{self.splits}" * (self.splits > 1), " in FP8" * self.fp8_inputs
        return f"Triton {self.rows}x{self.outputs}x{self.step}{split}{rounded}"


class _Shape(NamedTuple):
    outputs: int
    step: int
    warps: int
    stages: int
    weights_left: bool
    programs: float
    """For each multiprocessor. Sums are split until there are as many."""


# For tiles of 16 rows, and of more. Those for FP8 and FP4 were chosen by their instructions, and not swept.
_FEW_TOKENS = {
    Format.FLOATS: (
        [_Shape(64, 128, 4, 5, True, 0.7), _Shape(32, 256, 4, 3, False, 0.9)],
        [_Shape(64, 128, 4, 5, True, 0.7), _Shape(32, 128, 4, 6, False, 0.9)],
    ),
    Format.INT8: (
        [_Shape(32, 256, 4, 5, False, 0.9), _Shape(64, 128, 4, 4, True, 1.4)],
        [_Shape(64, 256, 4, 4, True, 0.7), _Shape(32, 256, 4, 3, False, 0.9)],
    ),
    Format.FP8: (
        [_Shape(64, 128, 4, 6, True, 1.4), _Shape(32, 128, 2, 8, False, 1.9)],
        [_Shape(64, 128, 4, 4, True, 1.4), _Shape(128, 128, 8, 4, True, 0.7)],
    ),
    Format.INT4: (
        [
            _Shape(128, 256, 8, 3, True, 1.4),
            _Shape(128, 256, 4, 4, False, 1.5),
            _Shape(32, 256, 4, 3, False, 0.9),
        ],
        [_Shape(128, 256, 8, 4, True, 0.7), _Shape(32, 256, 4, 3, False, 0.9)],
    ),
    Format.FP4: (
        [_Shape(128, 256, 4, 4, False, 1.5), _Shape(32, 256, 2, 3, False, 0.9)],
        [_Shape(128, 256, 8, 4, True, 0.7), _Shape(32, 256, 4, 3, False, 0.9)],
    ),
}
_FP8_ARITHMETIC = [
    GemmTile(128, 64, 128, 4, 4, fp8_inputs=True),
    GemmTile(128, 128, 128, 8, 4, fp8_inputs=True),
]
# By the bits of a weight: for a few rows of each expert, and for many. Only those for 16 bits were swept.
# Experts are never rounded to int8, so 8 bits are FP8.
_EXPERTS = {
    16: (
        [GemmTile(16, 64, 128, 4, 4), GemmTile(16, 64, 64, 4, 6)],
        [GemmTile(64, 256, 64, 8, 3), GemmTile(64, 128, 64, 4, 4), GemmTile(128, 128, 64, 8, 4)],
    ),
    8: (
        [GemmTile(16, 64, 128, 4, 4), GemmTile(16, 32, 128, 4, 6, False)],
        [GemmTile(64, 128, 128, 8, 4, fp8_inputs=True), *_FP8_ARITHMETIC],
    ),
    4: (
        [GemmTile(16, 128, 256, 8, 3), GemmTile(16, 64, 256, 4, 4)],
        [GemmTile(64, 128, 256, 8, 3), GemmTile(128, 128, 128, 8, 3)],
    ),
}


def dense_tiles(gpu: Gpu, spec: MatrixSpec, tokens: int) -> list[GemmTile]:
    """For at most `tokens`, by promise."""
    rounded = _FP8_ARITHMETIC if spec.format is Format.FP8 and tokens >= MAX_FEW_TOKENS else []
    if tokens > (MAX_FEW_TOKENS if spec.bits < 16 else 64):
        return [_fitted(tile, gpu, spec) for tile in rounded]
    rows = min(tokens, 64)
    shapes = _FEW_TOKENS[spec.format][rows > 16]
    if spec.outputs * spec.inputs <= _SMALL_MATRIX:
        shapes = sorted(shapes, key=lambda shape: shape.outputs)[:2]
    first, second = [], []
    for outputs, step, warps, stages, weights_left, programs in shapes:
        tile = _fitted(GemmTile(rows, outputs, step, warps, stages, weights_left), gpu, spec)
        tiles = math.ceil(tokens / tile.rows) * math.ceil(spec.outputs / tile.outputs)
        steps = spec.inputs // tile.step
        splits = [each for each in (1, 2, 4, 8) if each == 1 or 2 * each <= steps]
        enough = next((each for each in splits if tiles * each >= programs * gpu.multiprocessors), splits[-1])
        first.append(replace(tile, splits=enough))
        if 2 * enough in splits and tiles < 2 * gpu.multiprocessors:
            second.append(replace(tile, splits=2 * enough))
    return list(dict.fromkeys([*first, *(_fitted(tile, gpu, spec) for tile in rounded[:1]), *second]))


def expert_tiles(gpu: Gpu, spec: MatrixSpec, rows: int) -> list[GemmTile]:
    """For at most `rows` over all experts, by promise."""
    few, many = _EXPERTS[min(spec.bits, 16)]
    each = rows / spec.experts
    tiles = few if each <= 4 else [few[0], many[0]] if each <= 16 else many
    return list(dict.fromkeys(_fitted(tile, gpu, spec) for tile in tiles))


def _fitted(tile: GemmTile, gpu: Gpu, spec: MatrixSpec) -> GemmTile:
    """With as many stages as shared memory holds, and shorter steps if that is under three."""
    if spec.dtype.itemsize == 4 and not tile.fp8_inputs:
        # float32 has no matrix instruction, and its sums take far more registers.
        return replace(tile, rows=16, outputs=32, step=64, warps=4, stages=2, weights_left=False)
    input_bytes = tile.rows * (1 if tile.fp8_inputs else 2)
    scale_bytes = 4 / spec.group_size if spec.group_size else 0
    stage_bytes = tile.step * (input_bytes + tile.outputs * (spec.bits / 8 + scale_bytes))
    stages = int((gpu.shared_bytes - _RESERVED_SHARED_BYTES) / stage_bytes) + (not gpu.has_wide_mma)
    if stages < 3:
        return _fitted(replace(tile, step=tile.step // 2), gpu, spec)
    return replace(tile, stages=min(tile.stages, stages), wgmma=gpu.capability == 90 and tile.weights_left)
