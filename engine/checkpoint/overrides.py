"""Merges `--hf-overrides` into the fields of a config.json, before transformers derives anything from them.

As in vLLM, a key replaces the stored value, and a nested model's config, such as `text_config`, is merged.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thinkgate.engine.config import StartupError

Fields = dict[str, Any]

_SCALING_KEYS = ("rope_parameters", "rope_scaling")
_ROPE_KEYS = (*_SCALING_KEYS, "rope_theta")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
"""transformers 5 stores these beside the scaling, and a new scaling must not reset them."""


def apply_overrides(fields: Fields, overrides: Mapping[str, Any]) -> Fields:
    """A key that only a multimodal checkpoint's text model has goes to that model."""
    result, overrides = dict(fields), dict(overrides)
    if isinstance(text := fields.get("text_config"), dict):
        inner = [key for key in overrides if key in _ROPE_KEYS or (key in text and key not in fields)]
        result["text_config"] = apply_overrides(text, {key: overrides.pop(key) for key in inner})
    rope = {key: overrides.pop(key) for key in _ROPE_KEYS if key in overrides}
    for key, value in overrides.items():
        is_model = key.endswith("_config") and key != "quantization_config"
        if is_model and isinstance(value, dict) and isinstance(result.get(key), dict):
            value = apply_overrides(result[key], value)
        result[key] = value
    return _with_rope(result, rope) if rope else result


def _with_rope(fields: Fields, overrides: Fields) -> Fields:
    """Either name of the scaling overrides a file that uses either."""
    name = "rope_parameters" if fields.get("rope_parameters") else "rope_scaling"
    rope = fields.get(name) or {}
    result = {key: value for key, value in fields.items() if key not in _SCALING_KEYS}
    for key in _SCALING_KEYS:
        if key in overrides:
            if not isinstance(overrides[key], dict | None):
                raise StartupError(f"{key} in --hf-overrides must be a JSON object, not {overrides[key]!r}.")
            rope = _rescaled(rope, overrides[key] or {})
    if "rope_theta" in overrides:
        theta = {"rope_theta": overrides["rope_theta"]}
        if name == "rope_scaling":
            result |= theta
        elif _by_layer_type(rope):
            rope = _rescaled(rope, rope.get("full_attention", {}) | theta)
        else:
            rope = rope | theta
    return result | {"rope_parameters" if _by_layer_type(rope) else name: rope or None}


def _rescaled(stored: Fields, scaling: Fields) -> Fields:
    if not _by_layer_type(stored):
        return {key: stored[key] for key in _NOT_SCALING if key in stored} | scaling
    if not _by_layer_type(scaling):
        # Sliding windows never see the longer distances.
        if "full_attention" not in stored:
            raise StartupError(
                f"This model has RoPE parameters for each of {', '.join(stored)}; name one under "
                "rope_parameters in --hf-overrides."
            )
        scaling = {"full_attention": scaling}
    return stored | {kind: _rescaled(stored.get(kind) or {}, each or {}) for kind, each in scaling.items()}


def _by_layer_type(rope: Fields) -> bool:
    return any(isinstance(value, dict) for value in rope.values())
