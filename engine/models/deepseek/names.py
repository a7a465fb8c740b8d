"""V4's tensors go by DeepSeek's names. A checkpoint that transformers has saved has some or all of its own."""

from __future__ import annotations

from thinkgate.engine.modeling.weights import Weights

_RENAMINGS = {
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "hc_head.hc_": "hc_head_",
    ".attn_hc.": ".hc_attn_",
    ".ffn_hc.": ".hc_ffn_",
    ".input_layernorm.": ".attn_norm.",
    ".post_attention_layernorm.": ".ffn_norm.",
    ".self_attn.": ".attn.",
    ".mlp.": ".ffn.",
    ".e_score_correction_bias": ".bias",
    ".sinks": ".attn_sink",
    ".q_a_proj.": ".wq_a.",
    ".q_b_proj.": ".wq_b.",
    ".q_a_norm.": ".q_norm.",
    ".kv_proj.": ".wkv.",
    ".o_a_proj.": ".wo_a.",
    ".o_b_proj.": ".wo_b.",
    ".position_bias": ".ape",
    ".attn.norm.": ".attn.kv_norm.",
    ".compressor.indexer.scorer.": ".indexer.",
    ".compressor.indexer.wq_b.": ".indexer.wq_b.",
    ".compressor.indexer.": ".indexer.compressor.",
    ".compressor.gate_proj.": ".compressor.wgate.",
    ".compressor.kv_norm.": ".compressor.norm.",
}
"""Applied in turn."""


def with_published_names(weights: Weights) -> Weights:
    return weights.renamed({_published(name): name for name in weights.files.headers})


def _published(name: str) -> str:
    for theirs, published in _RENAMINGS.items():
        name = name.replace(theirs, published)
    return name.removeprefix("model.")
