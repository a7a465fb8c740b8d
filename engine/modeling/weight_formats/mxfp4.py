"""MXFP4 as gpt-oss stores its experts: [experts, outputs, groups, 16] bytes of codes, and a scale for each group."""

from __future__ import annotations

from typing import Any

from thinkgate.engine.kernels.matrices import Matrix4Bit
from thinkgate.engine.modeling.tensor_files import StoredModule
from thinkgate.engine.modeling.weight_formats.repack import (
    fp4_groups,
    from_fp4,
)


class Mxfp4:
    name = "MXFP4"

    def __init__(self, settings: dict[str, Any]) -> None:
        """It has no settings."""

    def holds(self, module: StoredModule) -> bool:
        return "blocks" in module

    def shape(self, module: StoredModule) -> tuple[int, int]:
        outputs, groups, _ = module.shape("blocks")
        return outputs, 32 * groups

    def read(self, module: StoredModule, outputs: range, inputs: range) -> Matrix4Bit:
        shape, groups = module.shape("blocks")[:2], fp4_groups(inputs, 32)
        codes = module.read("blocks", [*shape, 16], outputs, groups).flatten(1)
        return from_fp4(codes, module.read("scales", shape, outputs, groups))
