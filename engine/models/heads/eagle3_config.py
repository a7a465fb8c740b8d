"""Reads an EAGLE-3 head's config, as EAGLE, SpecForge, DeepSpec or speculators write it, and checks it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError, first_line
from thinkgate.engine.modeling.config import FAMILIES, unsupported
from thinkgate.engine.models.heads.target import Target


@dataclass(frozen=True)
class Eagle3Settings:
    config: Any
    """transformers' config of the head's layers."""
    aux_layers: tuple[int, ...]
    """Empty if the head reads the target's final state as it is."""
    draft_vocab_size: int
    logit_scale: float
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint, target: Target) -> Eagle3Settings:
        document = checkpoint.document("config.json")
        try:
            return cls._parse(document, target)
        except Exception as error:
            raise misfit(checkpoint, first_line(error).rstrip(".")) from error

    @classmethod
    def _parse(cls, document: dict[str, Any], target: Target) -> Eagle3Settings:
        layers = document.get("transformer_layer_config") or document
        config, nested = layer_config(layers), document.get("eagle_config") or {}
        stated = {key: value for key, value in (layers | document | nested).items() if value is not None}
        hidden_size = stated.get("target_hidden_size", config.hidden_size)
        if hidden_size != target.config.hidden_size:
            raise ValueError(
                f"it reads a hidden size of {hidden_size}, and the target's is {target.config.hidden_size}"
            )
        if getattr(target.config, "hc_mult", 1) > 1:
            raise ValueError("the target has several residual streams")
        if config.vocab_size != target.traits.vocab_size:
            raise ValueError(
                f"it knows {config.vocab_size} tokens, and the target {target.traits.vocab_size}"
            )
        if stated.get("parallel_drafting") or stated.get("speculators_model_type", "eagle3") != "eagle3":
            raise ValueError("it is another kind of drafter than EAGLE-3")
        uses_aux = stated.get("use_aux_hidden_state", True)
        return cls(
            config,
            _aux_layers(document, nested, target.config.num_hidden_layers) if uses_aux else (),
            int(stated.get("draft_vocab_size", config.vocab_size)),
            float(stated.get("logit_scale", 1)),
            bool(stated.get("norm_before_residual", layers is not document)),
            bool(stated.get("norm_before_fc")),
            bool(stated.get("fc_norm")),
            bool(stated.get("norm_output")),
        )


def misfit(checkpoint: Checkpoint, reason: str) -> StartupError:
    return StartupError(f"Cannot use {checkpoint.name!r} as an EAGLE-3 head for this target: {reason}.")


def layer_config(layers: dict[str, Any]) -> Any:
    if "hidden_size" not in layers:
        raise ValueError("its config.json gives no hidden_size")
    settings: dict[str, Any] = {"num_hidden_layers": 1, **layers}
    family = settings.pop("model_type", "llama")
    if family not in FAMILIES:
        raise ValueError(f"its layers are of the type {family!r}, not one of {', '.join(FAMILIES)}")
    if kinds := settings.get("layer_types"):
        # Often copied whole from the target's config.
        settings["layer_types"] = kinds[: settings["num_hidden_layers"]]
    config = AutoConfig.for_model(family, **settings)
    if config.rope_parameters.get("rope_type", "default") == "default":
        # Also copied from the target. These layers are trained on a RoPE that ignores it and rotates the whole head.
        config.partial_rotary_factor = config.rope_parameters["partial_rotary_factor"] = 1.0
    if obstacle := unsupported(config):
        raise ValueError(f"it has {obstacle}, which is not supported")
    return config


def _aux_layers(document: dict[str, Any], nested: dict[str, Any], depth: int) -> tuple[int, ...]:
    """`key` at the top of the config names the layers that streams enter. The others name those that they leave."""
    key = "eagle_aux_hidden_state_layer_ids"
    left = nested.get(key) or document.get("target_layer_ids") or ()
    aux_layers = document.get(key) or [layer + 1 for layer in left] or [2, depth // 2, depth - 3]
    if not all(isinstance(layer, int) and 0 <= layer <= depth for layer in aux_layers):
        raise ValueError(f"it reads the layers {aux_layers}, and the target has {depth}")
    return tuple(sorted(aux_layers))
