"""AutoRound's own `quant_method`, under which the tensors are those of another format, named by `packing_format`."""

from __future__ import annotations

from typing import Any

from thinkgate.engine.modeling.weight_formats.awq import Awq
from thinkgate.engine.modeling.weight_formats.base import WeightFormat
from thinkgate.engine.modeling.weight_formats.gptq import Gptq

_LAYOUTS: dict[str, tuple[type[WeightFormat], str]] = {
    "auto": (Gptq, "gptq"),
    "auto_round:auto_gptq": (Gptq, "gptq"),
    "auto_round:gptq": (Gptq, "gptq"),
    # These two store a zero point as it is, and not less one.
    "auto_round": (Gptq, "gptq_v2"),
    "auto_round:gptqmodel": (Gptq, "gptq_v2"),
    "auto_round:auto_awq": (Awq, "gemm"),
    "auto_round:awq": (Awq, "gemm"),
}


def auto_round(settings: dict[str, Any]) -> WeightFormat:
    # Early versions called the key `backend`, which now names a kernel.
    backend = str(settings.get("backend"))
    packing = settings.get("packing_format") or (backend if backend.startswith("auto_round") else "auto")
    if packing not in _LAYOUTS:
        raise ValueError(f"the packing format {packing!r}")
    if any(settings.get(f"{kind}_config") for kind in ("rotation", "hadamard", "spinquant")):
        raise ValueError("with rotations")
    for layer in (settings, *(settings.get("extra_config") or {}).values()):
        bits, kind = layer.get("bits") or 4, str(layer.get("data_type") or "int")
        if bits < 16 and (bits not in (4, 8) or not kind.startswith("int")):
            raise ValueError(f"{bits} bits of {kind}")
    reader, layout = _LAYOUTS[packing]
    return reader(
        {"bits": settings.get("bits", 4), "group_size": settings.get("group_size"), "format": layout}
    )
