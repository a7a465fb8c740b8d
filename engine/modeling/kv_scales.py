"""Reads the scales that a checkpoint was calibrated with for an FP8 KV cache."""

from __future__ import annotations

import math
import re

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.modeling.tensor_files import TensorFiles

# compressed-tensors has self_attn.k_scale, ModelOpt has self_attn.k_proj.k_scale, and AutoFP8 has one kv_scale.
_SCALE = re.compile(
    r"(?:(?:language_)?model\.)*layers\.(\d+)\.self_attn\.(?:[kv]_proj\.|attn\.)?(k|v|kv)_scale"
)


def read_kv_scales(checkpoint: Checkpoint) -> dict[int, tuple[float, float]]:
    """By layer, for keys and for values. Of scales for each head, the largest serves them all."""
    files = TensorFiles(checkpoint.name, checkpoint.tensors)
    found: dict[int, dict[str, float]] = {}
    for match in filter(None, map(_SCALE.fullmatch, files.headers)):
        scale = float(files.read(match[0]).float().max())
        if not 0 < scale < math.inf:
            raise StartupError(
                f"The model {checkpoint.name!r} has {scale} as {match[0]}, which is no scale; "
                "use --kv-cache-dtype auto."
            )
        found.setdefault(int(match[1]), {}).update(dict.fromkeys(match[2], scale))
    return {layer: (scales.get("k", 1.0), scales.get("v", 1.0)) for layer, scales in found.items()}
