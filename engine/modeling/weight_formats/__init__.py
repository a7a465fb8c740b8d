"""The formats of quantized checkpoints. A format is one file and one row of `FORMATS`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.checkpoint.quantization import quantization_config
from thinkgate.engine.config import StartupError
from thinkgate.engine.modeling.weight_formats.auto_round import auto_round
from thinkgate.engine.modeling.weight_formats.awq import Awq
from thinkgate.engine.modeling.weight_formats.base import WeightFormat
from thinkgate.engine.modeling.weight_formats.compressed_tensors import CompressedTensors
from thinkgate.engine.modeling.weight_formats.fp8 import Fp8
from thinkgate.engine.modeling.weight_formats.gptq import Gptq
from thinkgate.engine.modeling.weight_formats.modelopt import ModelOpt
from thinkgate.engine.modeling.weight_formats.mxfp4 import Mxfp4

FORMATS: dict[str, Callable[[dict[str, Any]], WeightFormat]] = {
    "auto-round": auto_round,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
"""By `quant_method`."""


def weight_format(checkpoint: Checkpoint) -> WeightFormat | None:
    """None for an unquantized checkpoint. Any other that cannot be read is refused by name."""
    settings = quantization_config(checkpoint)
    if not settings:
        return None
    method = str(
        (settings.get("quant_method") if isinstance(settings, dict) else settings) or "an unnamed method"
    )
    if method.lower() in FORMATS and isinstance(settings, dict):
        try:
            return FORMATS[method.lower()](settings)
        except (ValueError, TypeError, AttributeError) as error:
            method = f"{method} ({error})"
    raise StartupError(
        f"The model {checkpoint.name!r} is quantized with {method}, which is not supported; use a checkpoint in "
        "FP8, AWQ, GPTQ, AutoRound, W4A16, MXFP4 or NVFP4, or the original with --quantization int4."
    )
