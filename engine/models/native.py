"""What every native model does alike: finding its tensors, reading its LM head, and describing itself."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.layers.decoder_layer import Embedding
from thinkgate.engine.layers.linear import Linear, linear
from thinkgate.engine.modeling.weights import Weights

# Of a bare model without its head, and of a multimodal one's text. A plain checkpoint has "model.".
_ROOTS = ("", "model.language_model.", "language_model.", "language_model.model.", "model.text_model.")


def find_root(weights: Weights) -> str:
    return next((root for root in _ROOTS if weights.has_matrix(f"{root}embed_tokens")), "model.")


def read_head(weights: Weights, module: str, embedding: Embedding, tied: bool) -> Linear:
    """As in transformers, a head that is stored wins over a config that calls it tied."""
    options, shape = weights.options, embedding.shape
    if tied and not weights.has_matrix(module):
        return embedding.table
    ids = options.shard.part(shape[0])
    head = weights.matrix(module, shape, ids)
    if tied and head.dequantized().equal(weights.matrix(embedding.module, shape, ids).dequantized()):
        return embedding.table
    # Errors in the head go straight into the logits, so it keeps 8 bits, as the embedding does.
    return linear([head], replace(options, quantization="int8" if options.quantization else None))


def describe(config: Any, weights: Weights, has_experts: bool) -> str:
    """For the start-up line."""
    kernels = kernels_for(weights.options.device)
    words = f"thinkgate's {config.model_type} decoder, {kernels.name} kernels{weights.describe()}"
    if scheme := weights.options.quantization:
        return f"{words}, rounded to {scheme}{' outside the experts' if has_experts and not kernels.pack else ''}"
    return words
