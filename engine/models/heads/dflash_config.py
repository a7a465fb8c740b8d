"""Reads a block drafter's config, as z-lab and SpecForge, DeepSpec or speculators write it, and checks it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError, first_line
from thinkgate.engine.models.heads.eagle3_config import layer_config

_DEFAULTS: dict[str, Any] = {"block_size": 16, "markov_head_type": "vanilla"}
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
        "sliding_window_non_causal": True,
    },
    "dspark": {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True},
}
# Other drafters share these layouts, and would load and then guess badly.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "projector_type": ("dflash", "dflash2", "dspark"),
    "attention_mode": ("gqa", "mha"),
    "markov_head_type": ("vanilla", "gated"),
    "is_neox_style": (True,),
    "attention_value_scale": (1,),
}


@dataclass(frozen=True)
class Block:
    """What the drafter is fed: the anchor, which is the newest token, and then mask tokens."""

    size: int
    mask_token: int
    first_draft_row: int
    """The row that predicts the token after the anchor: 0 or 1."""

    @property
    def num_drafts(self) -> int:
        return self.size - self.first_draft_row


@dataclass(frozen=True)
class DFlash2Settings:
    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class DSparkSettings:
    markov_rank: int
    """0 for no Markov head."""
    gated: bool
    confidence: bool
    confidence_with_markov: bool


@dataclass(frozen=True)
class DFlashSettings:
    config: Any
    """transformers' config of the drafter's layers."""
    block: Block
    aux_layers: tuple[int, ...]
    """The target's layers whose input it reads."""
    windows: tuple[int | None, ...]
    causal: tuple[bool, ...]
    target_hidden_size: int
    draft_vocab_size: int
    embedding_scale: float
    logit_scale: float
    logit_softcap: float
    dflash2: DFlash2Settings | None
    dspark: DSparkSettings | None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> DFlashSettings:
        document = checkpoint.document("config.json")
        try:
            return cls._parse(document)
        except KeyError as error:
            raise misfit(checkpoint, f"its config.json gives no {error.args[0]}") from error
        except Exception as error:
            raise misfit(checkpoint, first_line(error).rstrip(".")) from error

    @property
    def name(self) -> str:
        return "DSpark" if self.dspark else "DFlash 2" if self.dflash2 else "DFlash"

    def check(self, checkpoint: Checkpoint, target: Any) -> None:
        """`target` is transformers' config of the target's text model."""
        if getattr(target, "hc_mult", 1) > 1:
            raise misfit(checkpoint, "the target has several residual streams")
        for what, own, theirs in (
            ("hidden size", self.target_hidden_size, target.hidden_size),
            ("vocabulary size", self.config.vocab_size, target.vocab_size),
        ):
            if own != theirs:
                raise misfit(checkpoint, f"it was made for a {what} of {own}, and the target's is {theirs}")
        if not all(0 <= layer <= target.num_hidden_layers for layer in self.aux_layers):
            read = [layer - 1 for layer in self.aux_layers]
            raise misfit(
                checkpoint,
                f"it reads the output of the layers {read}, and the target has {target.num_hidden_layers}",
            )

    @classmethod
    def _parse(cls, document: dict[str, Any]) -> DFlashSettings:
        if not is_block_drafter(document):
            raise ValueError("its config.json is not that of DFlash, DFlash 2 or DSpark")
        stated = _stated(document)
        for key, values in _SUPPORTED.items():
            if stated.get(key, values[0]) not in values:
                raise ValueError(f"its {key} is {stated[key]!r}, which is not supported")
        config = layer_config(
            {"model_type": "qwen3", **(document.get("transformer_layer_config") or document)}
        )
        windows, causal = _attention(stated, config.num_hidden_layers)
        return cls(
            config,
            _block(stated, config.vocab_size),
            _aux_layers(stated, config.num_hidden_layers),
            windows,
            causal,
            int(stated.get("target_hidden_size", config.hidden_size)),
            int(stated.get("draft_vocab_size", config.vocab_size)),
            float(stated.get("input_embedding_scale", 1)),
            float(stated.get("output_multiplier", 1)),
            float(stated.get("final_logit_softcapping", 0)),
            _dflash2(stated, config),
            _dspark(stated),
        )


def is_block_drafter(document: dict[str, Any]) -> bool:
    if kind := document.get("speculators_model_type"):
        return str(kind) in _SPECULATORS_DEFAULTS
    names = _architectures(document)
    return "dflash_config" in document or "dflash" in names or "dspark" in names


def misfit(checkpoint: Checkpoint, reason: str) -> StartupError:
    return StartupError(f"Cannot use {checkpoint.name!r} as a block drafter for this target: {reason}.")


def _architectures(document: dict[str, Any]) -> str:
    return str(document.get("architectures")).lower()


def _stated(document: dict[str, Any]) -> dict[str, Any]:
    """The keys of every layout, side by side, over that layout's defaults."""
    defaults = _DEFAULTS | {"sample_from_anchor": "dspark" in _architectures(document)}
    if kind := document.get("speculators_model_type"):
        # speculators writes the key since it can train that way, so a DSpark without it was not.
        defaults |= {"block_size": 8, "sample_from_anchor": False} | _SPECULATORS_DEFAULTS[kind]
    parts = document.get("transformer_layer_config") or {}, document, document.get("dflash_config") or {}
    return defaults | {key: value for part in parts for key, value in part.items() if value is not None}


def _block(stated: dict[str, Any], vocab_size: int) -> Block:
    block = Block(
        int(stated["block_size"]), int(stated["mask_token_id"]), int(not stated["sample_from_anchor"])
    )
    if block.num_drafts < 1:
        raise ValueError(f"its block_size of {block.size} leaves no room for a draft")
    if not 0 <= block.mask_token < vocab_size:
        raise ValueError(f"its mask_token_id {block.mask_token} is not among its {vocab_size} tokens")
    return block


def _aux_layers(stated: dict[str, Any], depth: int) -> tuple[int, ...]:
    """speculators names the layer that a stream enters, and the others the one that it leaves."""
    if entered := stated.get("aux_hidden_state_layer_ids"):
        return tuple(map(int, entered))
    if not stated.get("target_layer_ids") and (targets := stated.get("num_target_layers")):
        # z-lab's default: evenly spread from the second layer to the third from last.
        spread = [round(1 + index * (targets - 4) / (depth - 1)) for index in range(depth) if depth > 1]
        return tuple(layer + 1 for layer in spread or [targets // 2])
    return tuple(int(layer) + 1 for layer in stated["target_layer_ids"])


def _attention(stated: dict[str, Any], depth: int) -> tuple[tuple[int | None, ...], tuple[bool, ...]]:
    """Each layer's window and causality. Unless the config says otherwise, only sliding layers are causal."""
    kinds = stated.get("layer_types") or ["full_attention"] * depth
    sliding = [kind == "sliding_attention" for kind in kinds[:depth]]
    causal = stated.get(
        "is_causal", stated.get("causal", False if stated.get("sliding_window_non_causal") else None)
    )
    windowed = [True] * depth if stated.get("use_swa") and not any(sliding) else sliding
    windows = (
        int(stated.get("swa_window_size") or stated["sliding_window"]) if each else None for each in windowed
    )
    return tuple(windows), tuple(each if causal is None else bool(causal) for each in sliding)


def _dflash2(stated: dict[str, Any], config: Any) -> DFlash2Settings | None:
    if "selector_rank" not in stated and "dflash2" not in _architectures(stated):
        return None
    keys = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    settings = DFlash2Settings(*(int(stated[key]) for key in keys))
    if settings.conv_group_size < 1 or config.hidden_size % settings.conv_group_size:
        raise ValueError(f"its conv_group_size of {settings.conv_group_size} does not divide its hidden size")
    if not 1 <= settings.selector_top_k <= config.vocab_size:
        raise ValueError(f"its selector_top_k of {settings.selector_top_k} is not within its vocabulary")
    if stated.get("draft_vocab_size", config.vocab_size) != config.vocab_size or stated.get("markov_rank"):
        raise ValueError("it has a candidate selector beside a reduced vocabulary or a Markov head")
    return settings


def _dspark(stated: dict[str, Any]) -> DSparkSettings | None:
    rank, confidence = int(stated.get("markov_rank", 0)), bool(stated.get("enable_confidence_head"))
    with_markov = bool(rank and stated.get("confidence_head_with_markov"))
    gated = stated["markov_head_type"] == "gated"
    return DSparkSettings(rank, gated, confidence, with_markov) if rank or confidence else None
