"""compressed-tensors, as llm-compressor writes it: integers of 4 or 8 bits, FP8, NVFP4 and MXFP4, in any mix.

Activations and the KV cache keep the model's dtype, whatever a checkpoint says of them.
"""

from __future__ import annotations

from typing import Any

import torch

from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix4Bit
from thinkgate.engine.modeling.tensor_files import StoredModule
from thinkgate.engine.modeling.weight_formats.fp8 import Fp8
from thinkgate.engine.modeling.weight_formats.repack import (
    from_integers,
    read_fp4,
    runs_of_inputs,
    trim,
    unpack,
    words_of,
)

_STRATEGIES = {
    "int4": ("group", "channel"),
    "int8": ("group", "channel"),
    "float4": ("group", "tensor_group"),
    "float8": ("tensor", "channel", "block"),
}


class CompressedTensors:
    def __init__(self, settings: dict[str, Any]) -> None:
        if settings.get("transform_config"):
            raise ValueError("with transforms")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise ValueError(sparsity)
        groups = (settings.get("config_groups") or {}).values()
        schemes = [group["weights"] for group in groups if group.get("weights")]
        kinds = [f"{scheme.get('type')}{scheme.get('num_bits')}" for scheme in schemes]
        for kind, scheme in zip(kinds, schemes, strict=True):
            if scheme.get("strategy") not in _STRATEGIES.get(kind, ()):
                raise ValueError(f"{kind} by {scheme.get('strategy')}")
        self.name = " ".join(["compressed-tensors", " and ".join(sorted(set(kinds)))]).strip()
        self._group_sizes = [scheme.get("group_size") for scheme in schemes]
        block = next(filter(None, (scheme.get("block_structure") for scheme in schemes)), None)
        self._fp8 = Fp8({"weight_block_size": block})

    def holds(self, module: StoredModule) -> bool:
        return "weight_packed" in module or module.dtype("weight") in ("I8", "F8_E4M3")

    def shape(self, module: StoredModule) -> tuple[int, int]:
        if "weight_packed" not in module:
            return self._fp8.shape(module)
        if module.dtype("weight_packed") == "U8":
            outputs, pairs = module.shape("weight_packed")
            return outputs, 2 * pairs
        outputs, inputs = module.on_host("weight_shape", [2]).tolist()
        return int(outputs), int(inputs)

    def read(self, module: StoredModule, outputs: range, inputs: range) -> AnyMatrix:
        if self._fp8.holds(module):
            return self._fp8.read(module, outputs, inputs)
        if module.dtype("weight_packed") != "U8":
            return self._read_integers(module, outputs, inputs)
        # Its global scale is the reciprocal of ModelOpt's.
        scale = 1 / module.read("weight_global_scale").float() if "weight_global_scale" in module else None
        return read_fp4(module, ("weight_packed", "weight_scale"), outputs, inputs, scale)

    def _read_integers(self, module: StoredModule, outputs: range, inputs: range) -> Matrix4Bit:
        """Packed values are stored unsigned, with half their range added. Unpacked ones are signed."""
        (all_outputs, all_inputs), count = self.shape(module), module.shape("weight_scale")[-1]
        if "weight_packed" in module:
            words = module.shape("weight_packed")[1]
            bits = 32 * words // all_inputs
            packed = module.read("weight_packed", [all_outputs, words], outputs, words_of(inputs, bits))
            codes = trim(unpack(packed, bits), inputs, bits)
        else:
            bits, codes = 8, module.read("weight", None, outputs, inputs).view(torch.uint8) ^ 128
        scales = module.read("weight_scale", [all_outputs, count], outputs)
        zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.int32)
        if module.dtype("weight_zero_point") == "I32":
            shape = [len(words_of(range(all_outputs), bits)), count]
            packed = module.read("weight_zero_point", shape, words_of(outputs, bits))
            zeros = trim(unpack(packed.T, bits), outputs, bits).T
        elif "weight_zero_point" in module:
            zeros += module.read("weight_zero_point", [all_outputs, count], outputs).int()
        groups = module.on_host("weight_g_idx", [all_inputs]) if "weight_g_idx" in module else None
        if groups is None or int(groups.max()) < 0:  # It is -1 throughout where no order was chosen.
            groups = runs_of_inputs(all_inputs, count, self._group_sizes)
        return from_integers(codes, scales, zeros, groups[inputs.start : inputs.stop], bits)
