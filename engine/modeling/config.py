"""The families of the native models, and their shapes as read from a transformers config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.types import SWIGLU, Activation, Routing, Scoring
from thinkgate.engine.modeling.base import LoadOptions

FAMILIES = ("gpt_oss", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3")
HYBRID_FAMILIES = ("qwen3_5", "qwen3_5_moe")
"""Each is a multimodal type. Its text model's has "_text" after it."""
LATENT_FAMILIES = ("deepseek_v3", "deepseek_v32", "deepseek_v4")
"""These have no `Architecture`: `models/deepseek` reads their configs."""
_HYBRID_TEXT = tuple(f"{family}_text" for family in HYBRID_FAMILIES)
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


@dataclass(frozen=True)
class MoeConfig:
    num_experts: int
    intermediate_size: int
    routing: Routing
    layers: frozenset[int]
    """The layers that have experts in place of one MLP."""
    shared_size: int = 0
    """The intermediate size of an expert that every token takes, behind a gate of its own."""
    activation: Activation = SWIGLU
    router: str = "gate"
    """The name of its module."""
    interleaved: bool = False
    """The experts are stacked as gpt-oss has them: each gate output is followed by the output that it multiplies."""


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int
    layers: tuple[int, ...]
    """The layers that have Gated DeltaNet in place of attention."""

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    windows: tuple[int | None, ...]
    """One for each layer."""
    no_rope_layers: frozenset[int]
    tied: bool
    moe: MoeConfig | None
    delta: DeltaConfig | None = None
    gated_attention: bool = False
    zero_centred_norms: bool = False
    attention_sinks: bool = False

    @property
    def attention_layers(self) -> list[int]:
        """Those with a KV cache."""
        return [n for n in range(len(self.windows)) if not (self.delta and n in self.delta.layers)]

    @classmethod
    def from_config(cls, config: Any) -> Architecture:
        tied, config = config.tie_word_embeddings, text_config(config)
        hybrid = config.model_type in _HYBRID_TEXT
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=getattr(config, "intermediate_size", 0),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads or config.num_attention_heads,
            head_size=_head_size(config),
            epsilon=config.rms_norm_eps,
            windows=_windows(config),
            no_rope_layers=frozenset(
                n for n, rope in enumerate(getattr(config, "no_rope_layers", ())) if not rope
            ),
            tied=bool(tied or config.tie_word_embeddings),
            moe=_moe_config(config),
            delta=_delta_config(config) if hybrid else None,
            gated_attention=hybrid,
            zero_centred_norms=hybrid,
            attention_sinks=config.model_type == "gpt_oss",
        )


def text_config(config: Any) -> Any:
    """Of a native family. A vision tower is loaded apart from it."""
    return config.text_config if config.model_type in (*HYBRID_FAMILIES, "idefics3", "kimi_k25") else config


def check_divisible(config: Any, ranks: int) -> None:
    """Ranks may share a KV head, but each needs the same number of whole query heads."""
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    sizes = [size for size in range(1, heads + 1) if heads % size == 0]
    sizes = [size for size in sizes if kv_heads % size == 0 or size % kv_heads == 0]
    key_heads = getattr(config, "linear_num_key_heads", None)
    sizes = [size for size in sizes if not key_heads or key_heads % size == 0]
    if ranks not in sizes:
        linear = f", with {key_heads} linear attention key heads" if key_heads else ""
        raise StartupError(
            f"--tensor-parallel-size {ranks} does not divide the model's {heads} attention heads and "
            f"{kv_heads} KV heads{linear}; use one of {', '.join(map(str, sizes))}."
        )


def unsupported(config: Any) -> str | None:
    """What keeps this model from running natively, if anything."""
    config = text_config(config)
    if config.model_type not in FAMILIES + _HYBRID_TEXT + LATENT_FAMILIES:
        return f"the model type {config.model_type!r}"
    if config.hidden_act != "silu":
        return f"the activation {config.hidden_act!r}"
    is_v4 = config.model_type == "deepseek_v4"
    for rope in config.rope_parameters.values() if is_v4 else [config.rope_parameters]:
        if (kind := rope.get("rope_type", "default")) not in _ROPE_TYPES:
            return f"the RoPE type {kind!r}"
    if is_v4:
        return None if config.scoring_func in list(Scoring) else f"the router {config.scoring_func!r}"
    if config.model_type in _HYBRID_TEXT:
        kinds = set(config.layer_types)
        return (
            None
            if kinds == {"linear_attention", "full_attention"}
            else f"layers of the types {sorted(kinds)}"
        )
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "a partial RoPE"
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", "mxfp4")
    if config.model_type == "gpt_oss" and method != "mxfp4":
        return f"gpt-oss's experts in the format {method!r}"
    return None


def is_native(config: Any, options: LoadOptions) -> bool:
    """Whether this model runs natively, and not on the Transformers backend."""
    return options.implementation != "transformers" and unsupported(config) is None


def rotary_table(config: Any, options: LoadOptions, name: str | None = None) -> Tensor:
    """[positions, rotary size]: cosines, then sines. `name` picks one of a config's several RoPEs.

    A scaling that follows the sequence's length is fixed at the longest allowed, as cached keys cannot be
    rotated again.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[name] if name else config.rope_parameters
    kind = rope.get("rope_type", "default")
    size = int(_head_size(config) * rope.get("partial_rotary_factor", 1))
    if kind == "default":
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        frequencies, gain = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=options.max_model_len, layer_type=name)
    positions = torch.arange(
        options.max_model_len + options.spare_positions, dtype=torch.float32, device=options.device
    )
    angles = torch.outer(positions, frequencies.to(options.device))
    return torch.cat([angles.cos(), angles.sin()], -1) * gain


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _windows(config: Any) -> tuple[int | None, ...]:
    window = (
        None if config.model_type in ("llama", *_HYBRID_TEXT) else getattr(config, "sliding_window", None)
    )
    if config.model_type in ("gpt_oss", "qwen2", "qwen3", "smollm3"):
        return tuple(window if kind == "sliding_attention" else None for kind in config.layer_types)
    return (window,) * config.num_hidden_layers


def _delta_config(config: Any) -> DeltaConfig:
    return DeltaConfig(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_taps=config.linear_conv_kernel_dim,
        layers=tuple(n for n, kind in enumerate(config.layer_types) if kind == "linear_attention"),
    )


def _moe_config(config: Any) -> MoeConfig | None:
    if config.model_type == "gpt_oss":
        return MoeConfig(
            num_experts=config.num_local_experts,
            intermediate_size=config.intermediate_size,
            routing=Routing(config.num_experts_per_tok, renormalize=True),
            layers=frozenset(range(config.num_hidden_layers)),
            activation=Activation(
                limit=getattr(config, "swiglu_limit", 7.0),
                alpha=getattr(config, "swiglu_alpha", 1.702),
                up_offset=1.0,
            ),
            router="router",
            interleaved=True,
        )
    if config.model_type == "qwen3_5_moe_text":
        return MoeConfig(
            num_experts=config.num_experts,
            intermediate_size=config.moe_intermediate_size,
            routing=Routing(config.num_experts_per_tok, renormalize=True),
            layers=frozenset(range(config.num_hidden_layers)),
            shared_size=config.shared_expert_intermediate_size,
        )
    if config.model_type != "qwen3_moe":
        return None
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers or ())
    return MoeConfig(
        num_experts=config.num_experts,
        intermediate_size=config.moe_intermediate_size,
        routing=Routing(config.num_experts_per_tok, config.norm_topk_prob),
        layers=layers if config.num_experts else frozenset(),
    )
