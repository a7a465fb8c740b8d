"""NVIDIA Model Optimizer's NVFP4 and FP8. Its scales for activations and for the KV cache are not used."""

from __future__ import annotations

from typing import Any

from thinkgate.engine.kernels.matrices import AnyMatrix
from thinkgate.engine.modeling.tensor_files import StoredModule
from thinkgate.engine.modeling.weight_formats.fp8 import Fp8
from thinkgate.engine.modeling.weight_formats.repack import (
    read_fp4,
)

_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")


class ModelOpt:
    def __init__(self, settings: dict[str, Any]) -> None:
        algorithm = str((settings.get("quantization") or settings).get("quant_algo")).upper()
        if algorithm not in _ALGORITHMS:
            raise ValueError(algorithm)
        self.name, self._fp8 = f"ModelOpt {algorithm}", Fp8({})

    def holds(self, module: StoredModule) -> bool:
        return "weight_scale_2" in module or self._fp8.holds(module)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        if self._fp8.holds(module):
            return self._fp8.shape(module)
        outputs, pairs = module.shape("weight")
        return outputs, 2 * pairs

    def read(self, module: StoredModule, outputs: range, inputs: range) -> AnyMatrix:
        if "pre_quant_scale" in module:
            raise ValueError("a scale on its inputs")
        if self._fp8.holds(module):
            return self._fp8.read(module, outputs, inputs)
        return read_fp4(module, ("weight", "weight_scale"), outputs, inputs, module.read("weight_scale_2"))
