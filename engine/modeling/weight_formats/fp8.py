"""FP8 weights with a scale for each matrix, output or block; and beside them, DeepSeek-V4's MXFP4 experts."""

from __future__ import annotations

import math
from typing import Any

import torch

from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix
from thinkgate.engine.modeling.tensor_files import StoredModule
from thinkgate.engine.modeling.weight_formats.repack import (
    read_fp4,
)

_SCALES = ("weight_scale", "weight_scale_inv", "scale")


class Fp8:
    name = "FP8"

    def __init__(self, settings: dict[str, Any]) -> None:
        self._blocks: list[tuple[int, int]] = []
        match settings.get("weight_block_size"):
            case None:
                pass
            case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
                self._blocks.append((outputs, inputs))
            case block:
                raise ValueError(f"blocks of {block!r}")

    def holds(self, module: StoredModule) -> bool:
        return module.dtype("weight") == "F8_E4M3" or _is_fp4(module)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        outputs, columns = module.shape("weight")
        return outputs, 2 * columns if _is_fp4(module) else columns

    def read(self, module: StoredModule, outputs: range, inputs: range) -> AnyMatrix:
        key, shape = next((key for key in _SCALES if key in module), _SCALES[0]), self.shape(module)
        if _is_fp4(module):
            return read_fp4(module, ("weight", key), outputs, inputs)
        scales = module.on_host(key)
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        # The last block of either dimension may be short.
        blocks = [*self._blocks, (1, shape[1]), shape]
        grids = [[math.ceil(shape[0] / rows), math.ceil(shape[1] / columns)] for rows, columns in blocks]
        fitting = next((index for index, grid in enumerate(grids) if math.prod(grid) == scales.numel()), None)
        if fitting is None:
            raise module.files.misfit(module.full_name(key), scales.shape, grids[0])
        # Whatever the layout on disk, each output gets a row of scales, so that matrices merge and split.
        (block_rows, block_columns), grid = blocks[fitting], grids[fitting]
        run = len(inputs) if grid[1] == 1 else math.gcd(block_columns, inputs.start, len(inputs))
        rows = torch.arange(outputs.start, outputs.stop) // block_rows
        columns = torch.arange(inputs.start, inputs.stop, run) // block_columns
        by_output = scales.view(grid)[:, columns][rows].to(module.device)
        return Matrix(module.read("weight", None, outputs, inputs), by_output)


def _is_fp4(module: StoredModule) -> bool:
    return module.dtype("weight") == "I8" and any(module.dtype(key) in ("F8_E8M0", "U8") for key in _SCALES)
