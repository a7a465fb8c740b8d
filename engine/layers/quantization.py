"""Says whether a checkpoint's weights are stored in a way that we read: unquantized, or FP8."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError


@dataclass(frozen=True)
class Fp8Format:
    block: tuple[int, int] | None
    """The outputs and inputs that share a scale. None if a scale serves a whole output or a whole matrix."""


def fp8_format(checkpoint: Checkpoint) -> Fp8Format | None:
    """None for an unquantized checkpoint. Any quantization but FP8 is refused by name."""
    config = checkpoint.config_fields
    settings = (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or config.get("compression_config")
    )
    if not settings:
        if modelopt := checkpoint.document("hf_quant_config.json"):
            algorithm = (modelopt.get("quantization") or {}).get("quant_algo")
            raise _refusal(checkpoint, f"modelopt ({algorithm})")
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if method in ("fp8", "fbgemm_fp8") and isinstance(settings, dict):
        return _with_block(checkpoint, settings.get("weight_block_size"))
    if method == "compressed-tensors" and isinstance(settings, dict):
        return _compressed_tensors(checkpoint, settings)
    raise _refusal(checkpoint, str(method or "an unnamed method"))


def _compressed_tensors(checkpoint: Checkpoint, settings: dict[str, Any]) -> Fp8Format:
    if settings.get("transform_config"):
        raise _refusal(checkpoint, "compressed-tensors (with transforms)")
    block = None
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        kind, strategy = f"{weights.get('type')}{weights.get('num_bits')}", weights.get("strategy")
        if kind != "float8" or strategy not in ("tensor", "channel", "block"):
            raise _refusal(checkpoint, f"compressed-tensors ({kind} by {strategy})")
        block = weights.get("block_structure") or block
    return _with_block(checkpoint, block)


def _with_block(checkpoint: Checkpoint, block: Any) -> Fp8Format:
    match block:
        case None:
            return Fp8Format(None)
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return Fp8Format((outputs, inputs))
    raise _refusal(checkpoint, f"fp8 in blocks of {block!r}")


def _refusal(checkpoint: Checkpoint, method: str) -> StartupError:
    return StartupError(
        f"The model {checkpoint.name!r} is quantized with {method}, which is not supported; "
        "use an unquantized or an FP8 checkpoint."
    )
