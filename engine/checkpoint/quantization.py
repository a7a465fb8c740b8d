"""Finds what a checkpoint says of its own quantization, wherever the tool that made it wrote that."""

from __future__ import annotations

from typing import Any

from thinkgate.engine.checkpoint import Checkpoint

_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
"""Where some tools write their settings in place of config.json."""


def quantization_config(checkpoint: Checkpoint) -> Any:
    """Unchecked, and empty or None for an unquantized checkpoint."""
    config = checkpoint.config_fields
    stated = (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or config.get("compression_config")
    )
    for file, method in _SIDE_FILES.items():
        if (
            isinstance(stated or {}, dict)
            and "quant_method" not in (stated or {})
            and (side := checkpoint.document(file))
        ):
            return {"quant_method": method} | side
    return stated
