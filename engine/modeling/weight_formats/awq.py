"""AutoAWQ's GEMM layout: [inputs, outputs], with eight outputs in each word, the even ones first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.kernels.matrices import Matrix4Bit
from thinkgate.engine.modeling.tensor_files import StoredModule
from thinkgate.engine.modeling.weight_formats.repack import (
    from_integers,
    runs_of_inputs,
    trim,
    unpack,
    words_of,
)


class Awq:
    name = "AWQ"

    def __init__(self, settings: dict[str, Any]) -> None:
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if layout != "gemm":
            raise ValueError(f"the layout {layout!r}")
        if (bits := settings.get("bits", 4)) != 4:
            raise ValueError(f"{bits} bits")
        self._group_size = settings.get("group_size")

    def holds(self, module: StoredModule) -> bool:
        return "qweight" in module

    def shape(self, module: StoredModule) -> tuple[int, int]:
        inputs, words = module.shape("qweight")
        return 8 * words, inputs

    def read(self, module: StoredModule, outputs: range, inputs: range) -> Matrix4Bit:
        (all_outputs, all_inputs), count = self.shape(module), module.shape("scales")[0]
        words = words_of(outputs, 4)
        codes = _by_output(module.read("qweight", None, inputs, words), outputs)
        scales = module.read("scales", [count, all_outputs], range(count), outputs).T
        if "qzeros" in module:
            zeros = _by_output(module.read("qzeros", [count, all_outputs // 8], range(count), words), outputs)
        else:
            zeros = torch.full_like(scales, 8)
        groups = runs_of_inputs(all_inputs, count, [self._group_size])
        return from_integers(codes, scales, zeros, groups[inputs.start : inputs.stop], 4)


def _by_output(words: Tensor, outputs: range) -> Tensor:
    """[rows, words] to [outputs, rows]."""
    codes = unpack(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1)
    return trim(codes, outputs, 4).T.contiguous()
